"""`trierl.train` frees what it made when it ends, with no help from the garbage collector."""

import gc
import signal
import threading
import weakref
from pathlib import Path

import pytest
from test_api import ROWS, noisy, train

import trierl


@pytest.fixture
def live_models(monkeypatch):
    """A function that counts the policies' models that are still in memory."""
    models, start = [], trierl.Policy.__init__

    def watched(policy, model, *args, **options):
        models.append(weakref.ref(next(model.parameters()).untyped_storage()))
        start(policy, model, *args, **options)

    def count():
        assert models
        return sum(model() is not None for model in models)

    monkeypatch.setattr(trierl.Policy, "__init__", watched)
    gc.collect()
    gc.disable()
    yield count
    gc.enable()


def test_ten_calls_hold_no_more_than_two(live_models):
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
            "models": live_models(),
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
    assert [count["models"] for count in counts] == [0] * 10
    assert counts[1]["processes"] == counts[0]["processes"]
    assert all(counts[9][name] <= counts[1][name] for name in counts[1]), counts


@pytest.mark.parametrize("raised", [KeyboardInterrupt, trierl.UserError])
def test_an_error_that_is_kept_does_not_keep_the_model(raised, live_models):
    def reward(row, completion):
        if Path("run/metrics.jsonl").exists() and not Path("sent").exists():
            Path("sent").touch()
            if raised is trierl.UserError:
                raise KeyError("broken")
            signal.raise_signal(signal.SIGINT)
        return noisy(row, completion)

    with pytest.raises(raised) as kept:  # as a notebook keeps its last one
        train(reward=reward, eval_interval=0)
    assert kept.value.__traceback__ and live_models() == 0
