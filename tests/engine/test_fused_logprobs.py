"""The Triton kernel for log-probs: on a GPU if there is one, and else in the interpreter."""

import pytest
import torch

from tests.helpers import assert_matches_stock, random_samples, stopping_policy
from trierl.engine import kernels, triton_launch
from trierl.engine.fused_logprobs import BLOCK, FusedScorer
from trierl.engine.logprobs import PlainScorer

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter


def scorers(rows, targets, temperature=1.0, softcap=None, entropy=True):
    picks = [torch.tensor(x, device=DEVICE) for x in (rows, targets)]
    return [kind(*picks, temperature, softcap, entropy) for kind in (FusedScorer, PlainScorer)]


@pytest.mark.parametrize(
    ("vocabulary", "temperature", "softcap"),
    [(5, 1.0, None), (BLOCK, 0.3, None), (BLOCK + 1, 2.0, None), (3 * BLOCK - 7, 0.8, 6.0)],
)
@pytest.mark.parametrize("entropy", [False, True])
def test_it_has_the_plain_values_and_gradient(vocabulary, temperature, softcap, entropy):
    logits, last = 4 * torch.randn(4, vocabulary, device=DEVICE), vocabulary - 1
    logits[0] -= 0 if softcap else 100  # as GPT-2's are
    logits[2, : vocabulary // 2] = logits[3, vocabulary // 2 :] = -torch.inf
    # Samples that share a node go on with the same token, or with others.
    rows, targets = [0, 1, 1, 1, 2, 3], [3, last, 0, last, last, 1]
    fused, plain = scorers(rows, targets, temperature, softcap, entropy)
    torch.testing.assert_close(fused.scores(logits), plain.scores(logits), atol=1e-4, rtol=1e-5)
    upstream = torch.randn(2, len(rows), device=DEVICE)
    slopes = (x.slopes(logits, upstream, torch.float32) for x in (fused, plain))
    torch.testing.assert_close(*slopes, atol=2e-5, rtol=1e-4)


def test_a_likely_tokens_small_gradient_is_not_rounded_away():
    logits = torch.tensor([[9.0, 0.0]], device=DEVICE)
    fused, _ = scorers([0], [0], entropy=False)
    slopes = fused.slopes(logits, torch.ones(2, 1, device=DEVICE), torch.float16)
    assert slopes[0].tolist() == pytest.approx([1.234e-4, -1.234e-4], rel=0.01)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_the_logprob_and_the_gradient(bad):
    logits = torch.zeros(1, 2 * BLOCK, device=DEVICE)
    logits[0, 7] = bad
    fused, _ = scorers([0], [BLOCK])
    assert fused.scores(logits).isnan().all()
    assert fused.slopes(logits, torch.ones(2, 1, device=DEVICE), torch.float32).isnan().any()


@pytest.mark.parametrize("wrong", ["scores", "slopes"])
def test_a_kernel_that_differs_is_dropped_in_one_line(wrong, monkeypatch, capsys):
    launch = triton_launch.launch

    def faulty(name, grid, *args, **options):
        launch(name, grid, *args, **options)
        if name == "logprobs_kernel" and (args[4] is None) == (wrong == "scores"):
            args[3 if wrong == "scores" else 4].mul_(1.1)

    monkeypatch.setattr(triton_launch, "launch", faulty)
    monkeypatch.setattr("trierl.engine.layers.COMPILE", "left out")
    for name in ("_check_decode", "_check_trie"):  # slow in the interpreter
        monkeypatch.setattr(kernels, name, lambda *args: None)
    policy = stopping_policy(device=DEVICE, kernels="fused")
    assert_matches_stock(policy, random_samples(0, count=2))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"warning: going on without {kernels.LOGPROBS}")
