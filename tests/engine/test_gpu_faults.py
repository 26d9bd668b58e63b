"""TF32, failed captures and crashed kernels, on the pretend GPU."""

import pytest
import torch

import trierl
from tests.engine.test_pretend_gpu import gpu_policy, sampling_error
from tests.every_script import SFT, flags_of, write_model, write_task
from tests.helpers import error_of, tiny_model, tiny_policy
from tests.pretend_gpu import A100, T4, pretend_gpu
from trierl.engine import kernels, probe, triton_launch
from trierl.engine.kernels import DECODE, DRAW, GRAPHS, TRIE
from trierl.engine.precision import product_dtype


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def test_tf32_keeps_the_trie_and_every_fused_part(tf32, capsys):
    write_model(tiny_model("llama", hidden_size=128, num_hidden_layers=4))
    with pretend_gpu(A100):
        policy = trierl.load_policy("model", device="cuda", precision="fp32")
        assert sampling_error(policy) < 0.05
    assert policy.uses_trie
    assert {DECODE, TRIE, DRAW, GRAPHS} <= set(policy.kernels.parts)
    assert "warning" not in capsys.readouterr().err


def test_tf32_still_keeps_a_model_that_differs_off_the_trie(tf32, capsys):
    with pretend_gpu(A100):
        model = tiny_model("granite", logits_scaling=4.0).to("cuda")
        assert not trierl.Policy(model, tiny_policy().tokenizer).uses_trie
    assert "logits on a trie are off" in capsys.readouterr().err


def test_tf32_loosens_no_check_where_it_does_not_apply(tf32):
    assert product_dtype(torch.float32, torch.device("cpu")) == torch.float32
    with pretend_gpu(T4):
        assert product_dtype(torch.float32, torch.device("cuda")) == torch.float32


def test_a_failed_capture_stops_the_run(capsys):
    def wait_in_a_capture(module, inputs, output):
        if torch.cuda.is_current_stream_capturing():
            output.sum().item()

    model = tiny_model("llama")
    model.model.norm.register_forward_hook(wait_in_a_capture)
    stops = pytest.raises(trierl.UserError, match=r"capture of a CUDA graph .* --kernels plain")
    with pretend_gpu(A100), stops:
        sampling_error(gpu_policy(model))
    assert "going on" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "function", "flag"),
    [
        (kernels, "_check_draw", "--kernels plain"),
        (triton_launch, "launch", "--kernels plain"),
        (probe, "trie_layout", "--packing none"),
    ],
)
def test_an_illegal_access_is_no_reason_to_fall_back(module, function, flag, capsys):
    with pretend_gpu(A100) as gpu, pytest.MonkeyPatch.context() as patch:

        def crash(*args, **kwargs):
            gpu.has_crashed = True
            raise RuntimeError("unknown error")

        patch.setattr(module, function, crash)
        with pytest.raises(trierl.UserError, match=f"illegal memory access.* with {flag},"):
            gpu_policy(tiny_model("llama"))
    assert "warning" not in capsys.readouterr().err


def test_an_illegal_access_in_mid_run_is_one_message(capsys, monkeypatch):
    write_model(tiny_model("llama"))
    write_task(SFT)
    step = trierl.Optimizer.step
    with pretend_gpu(A100) as gpu:

        def crash_at_the_second(optimizer, rate):
            gpu.has_crashed = optimizer.policy.version == 1
            return step(optimizer, rate)

        monkeypatch.setattr(trierl.Optimizer, "step", crash_at_the_second)
        message = error_of(capsys, SFT, *flags_of(SFT, "--device cuda --max_steps 3"))
    assert "illegal memory access" in message and "--kernels plain" in message
