"""`trierl.train` frees what it made when it ends, with no help from the garbage collector."""

import gc
import signal
import threading
import weakref
from pathlib import Path

import pytest

import trierl
from tests.cli.test_api import ROWS, noisy, train
from tests.every_script import write_model
from tests.helpers import tiny_model


@pytest.fixture
def live_weights(monkeypatch):
    """A function that counts the policies' weights that are still in memory."""
    weights, start = [], trierl.Policy.__init__

    def watched(policy, model, *args, **options):
        weights.extend(weakref.ref(weight.untyped_storage()) for weight in model.parameters())
        start(policy, model, *args, **options)

    def count():
        assert weights
        return sum(weight() is not None for weight in weights)

    monkeypatch.setattr(trierl.Policy, "__init__", watched)
    gc.collect()
    gc.disable()
    yield count
    gc.enable()


@pytest.mark.slow
def test_ten_calls_hold_no_more_than_two(live_weights):
    process = pytest.importorskip("psutil").Process()
    pytest.importorskip("math_verify"), pytest.importorskip("peft")
    most_children = []

    async def judge(row, completion):
        return noisy(row, completion)

    def count_children(completions, **columns):
        most_children.append(len(process.children(recursive=True)))
        return [0] * len(completions)

    def held():
        return {
            "weights": live_weights(),
            "files": process.num_fds(),
            "threads": threading.active_count(),
            "processes": len(process.children(recursive=True)),
        }

    # The first two calls use all that the later ones do, so that imports are not counted.
    with_lora = {"lora_rank": 2, "kl_coef": 0.1, "reward": [judge, noisy], "reward_workers": 2}
    roots = [{**row, "answer": rf"\sqrt{{{row['answer']}}}"} for row in ROWS]
    with_maths = {"reward": ["math", count_children], "data": roots, "max_new_tokens": 12}
    counts = []
    for call in range(1, 11):
        own = with_maths if call in (2, 9) else with_lora
        train(max_steps=1, eval_interval=0, test_limit=1, output_dir=f"run-{call}", **own)
        counts.append(held())
    assert max(most_children) > counts[0]["processes"]  # the maths reward did start one
    assert [count["weights"] for count in counts] == [0] * 10
    assert counts[1]["processes"] == counts[0]["processes"]
    assert all(counts[9][name] <= counts[1][name] for name in counts[1]), counts


def test_a_model_that_another_librarys_cycles_hold_is_freed_too(live_weights):
    pytest.importorskip("bitsandbytes")
    write_model(tiny_model("llama", hidden_size=64, num_hidden_layers=1))
    in_4_bits = {"model_name": "model", "lora_rank": 2, "load_in_4bit": True}
    train(max_steps=1, eval_interval=0, test_limit=1, **in_4_bits)
    assert live_weights() == 0


@pytest.mark.parametrize("raised", [KeyboardInterrupt, trierl.UserError])
def test_an_error_that_is_kept_does_not_keep_the_model(raised, live_weights):
    def reward(row, completion):
        if Path("run/metrics.jsonl").exists() and not Path("sent").exists():
            Path("sent").touch()
            if raised is trierl.UserError:
                raise KeyError("broken")
            signal.raise_signal(signal.SIGINT)
        return noisy(row, completion)

    with pytest.raises(raised) as kept:  # as a notebook keeps its last one
        train(reward=reward, eval_interval=0)
    assert kept.value.__traceback__ and live_weights() == 0
