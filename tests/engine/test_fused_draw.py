"""The Triton kernel that draws tokens: on a GPU if there is one, and else in the interpreter."""

import pytest
import torch

import trierl
from tests.helpers import Operations, assert_same_samples, stopping_policy
from trierl.engine import kernels, triton_launch
from trierl.engine.attention import softcapped
from trierl.engine.draws import draw
from trierl.engine.fused_draw import BLOCK, GREEDY, fused_draw

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter


@pytest.mark.parametrize(
    ("vocabulary", "temperature", "softcap"),
    [(5, 1.0, None), (BLOCK, 0.3, None), (BLOCK + 1, 2.0, None), (5 * BLOCK - 7, 0.8, 6.0)],
)
@pytest.mark.parametrize("is_greedy", [False, True])
def test_it_draws_what_the_plain_path_draws(vocabulary, temperature, softcap, is_greedy):
    logits, rows = 4 * torch.randn(6, vocabulary), torch.arange(6, device=DEVICE)
    logits[0] -= 0 if softcap else 100  # as GPT-2's are
    logits[1, -1] = logits[2, -1] = logits[2, 1] = 25  # the last token, and a tie
    logits[3, : vocabulary // 2] = logits[4, vocabulary // 2 :] = -torch.inf
    uniforms = torch.tensor([0.3, 0.5, 0.75, 0.0, 0.999, 0.6], device=DEVICE)
    logits, params = logits.to(DEVICE), trierl.SamplingParams(1, temperature)
    plain = draw(softcapped(logits, softcap), rows, params, None if is_greedy else uniforms)
    fused = fused_draw(
        logits, uniforms.fill_(GREEDY) if is_greedy else uniforms, temperature, softcap
    )
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-5)


def test_a_token_with_no_probability_is_never_drawn():
    logits = torch.full((3, 3 * BLOCK), -torch.inf, device=DEVICE)
    logits[:, BLOCK + 5] = logits[:, BLOCK + 9] = 0
    uniforms = torch.tensor([0, 0.5, 1 - 2**-24], device=DEVICE)
    assert (fused_draw(logits, uniforms, 1.0, None).tokens - BLOCK).tolist() == [5, 5, 9]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_a_real_token_and_show_in_its_logprob(bad):
    logits = torch.zeros(4, 100, device=DEVICE)
    logits[:2, 7] = logits[2:] = bad
    drawn = fused_draw(logits, torch.tensor([0.5, GREEDY] * 2, device=DEVICE), 1.0, None)
    assert drawn.logprobs.isnan().all() and all(0 <= x < 100 for x in drawn.tokens.tolist())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it counts in the interpreter")
def test_256_draws_from_151936_tokens_move_under_a_fifth_of_a_gigabyte(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    loaded, load = [], InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *rest):
        loaded.append(4 * int(mask.data.sum()))
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    logits = torch.randn(1, 151_936)  # each row is a program of its own
    with Operations() as operations:
        fused_draw(logits, torch.tensor([0.5]), 0.7, None)
    assert operations.names.count("draw") == 1 and operations.largest_made <= 1
    assert 256 * logits.nbytes < 256 * sum(loaded) < 0.2e9


def test_a_kernel_that_draws_other_tokens_is_dropped_in_one_line(monkeypatch, capsys):
    launch = triton_launch.launch

    def faulty(name, grid, *args, **options):
        launch(name, grid, *args, **options)
        if name == "draw_kernel":
            args[2].add_(1)

    monkeypatch.setattr(triton_launch, "launch", faulty)
    monkeypatch.setattr("trierl.engine.layers.COMPILE", "left out")
    for name in ("_check_decode", "_check_trie"):  # slow in the interpreter
        monkeypatch.setattr(kernels, name, lambda *args: None)
    policies = [stopping_policy(device=DEVICE, kernels=x) for x in ("fused", "plain")]
    assert_same_samples(*(trierl.sample(x, ["ab"], max_new_tokens=2) for x in policies))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"warning: going on without {kernels.DRAW}")
