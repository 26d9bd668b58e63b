"""The rollout worker, as a real process."""

import copy
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import trierl
from tests.every_script import train
from tests.helpers import (
    COUNTDOWN,
    CUSTOM,
    GAME,
    GRPO,
    QUIET,
    ROOT,
    WORD,
    assert_same_run,
    command,
    full_rows_for_step,
    packed_logprobs,
    read_jsonl,
    run_script,
    stock_logprobs,
    tiny_policy,
    weights_of,
    write_noisy_task,
)
from trierl.calls.batch import Calls
from trierl.rewards import placement
from trierl.rollouts.worker.process import WorkerProcess

FLAGS = (
    f"--task task.py --model_name gpt-nano {QUIET} --batch_size 2 --num_samples_per_prompt 4 "
    "--max_new_tokens 5 --learning_rate 3e-3 --lr_schedule constant --eval_limit 2"
)
# The worker is `python -c`. From its 25th call, which is in step 4, the fault strikes.
FROM_STEP_4 = """reward.calls = getattr(reward, "calls", 0) + 1
    if sys.argv[0] == "-c" and reward.calls > 24:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
        Path("pids.part").rename("pids")
        """
HOLDS_THE_LOCK = 're.match("(a+)+b", "a" * 99)'


def assert_no_process_is_left():
    for pid in map(int, Path("pids").read_text().split()):
        deadline = time.monotonic() + 30
        try:
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass


def textbook_async_grpo(steps, staleness, epochs, cap):
    """One process that keeps every version of the weights, and scores a padded row at a time."""
    task = trierl.load_task("task.py")
    train_rows = trierl.load_splits(task).train
    policy = trierl.load_policy("gpt-nano", device="cpu", packing="none")
    optimizer = torch.optim.AdamW(policy.model.parameters(), lr=3e-3, weight_decay=0.01)
    history, dropped = [copy.deepcopy(policy)], 0
    for step in range(1, steps + 1):
        rows = full_rows_for_step(train_rows, 2, 0, step)
        behaviour, proximal = history[max(0, step - 1 - staleness)], history[-1]
        samples = trierl.sample(
            behaviour, task.prompts(rows), samples_per_prompt=4, max_new_tokens=5, step=step
        )
        rewards = task.score(rows, samples)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        tokens = sum(len(sample.completion_ids) for sample in samples)
        for _ in range(epochs):
            for sample, advantage in zip(samples, advantages.flatten().tolist(), strict=True):
                with torch.no_grad():
                    near = stock_logprobs(proximal.model, sample)
                    w = (near - stock_logprobs(behaviour.model, sample)).exp()
                r = (stock_logprobs(policy.model, sample) - near).exp()
                loss = -w * torch.minimum(r * advantage, r.clamp(0.8, 1.2) * advantage)
                (loss[w <= cap].sum() / tokens).backward()
                dropped += int((w > cap).sum()) * bool(advantage)
            torch.nn.utils.clip_grad_norm_(policy.model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        history.append(copy.deepcopy(policy))
    assert dropped
    return history[0].model.state_dict(), policy.model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (COUNTDOWN, ""),
        (CUSTOM, "--algorithm dapo --resample_rounds 0 --overlong_share 0 --clip_high 0.2"),
    ],
)
def test_async_training_equals_the_textbook_and_resumes_with_rollouts_in_flight(script, flags):
    write_noisy_task()
    flags += " --max_steps 6 --max_staleness 2 --ppo_epochs 2 --max_behaviour_weight 1.3"
    run_script(script, FLAGS, flags, "--save_interval 3 --output_dir straight")
    start, expected = textbook_async_grpo(steps=6, staleness=2, epochs=2, cap=1.3)
    found = weights_of("straight/final")
    error = torch.cat([(found[name] - expected[name]).flatten() for name in found])
    moved = torch.cat([(start[name] - expected[name]).flatten() for name in found])
    assert error.norm() < 1e-3 * moved.norm()
    log = read_jsonl("straight/metrics.jsonl")
    assert [line["train/staleness"] for line in log] == [0, 1, 2, 2, 2, 2]
    assert {"time/trainer_idle", "time/worker_idle", "time/sample", "time/reward"} <= log[3].keys()
    assert not any(
        "rollouts.worker" in " ".join(x.cmdline())
        for x in psutil.Process().children()
        if x.status() != psutil.STATUS_ZOMBIE
    )

    for name in ("resumed", "in_turn"):
        shutil.copytree("straight", name, ignore=shutil.ignore_patterns("*-6", "final", "best"))
    if script == COUNTDOWN:
        assert log[3]["train/version_lag"] == 4.5  # two steps of two updates, then 0 and 1 more
        run_script(script, "--resume --output_dir resumed")
        assert_same_run(Path("straight"), Path("resumed"))
    run_script(script, "--resume --output_dir in_turn --max_staleness 0")
    assert [x["train/staleness"] for x in read_jsonl("in_turn/metrics.jsonl")] == [0, 1, 2, 0, 0, 0]


@pytest.mark.slow
def test_a_worker_at_staleness_0_is_the_synchronous_loop_with_lora_too():
    write_noisy_task()
    flags = f"{FLAGS} --max_steps 3 --max_staleness 0 --lora_rank 2 --temperature 0.7"
    run_script(COUNTDOWN, flags, "--output_dir here")
    run_script(COUNTDOWN, flags, "--output_dir there --rollout_device cpu")
    assert "time/worker_idle" in read_jsonl("there/metrics.jsonl")[0]
    assert_same_run(Path("here"), Path("there"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "the rollout worker died (it was killed"),
        ("raise KeyError('oops')", "function `reward` raised KeyError: 'oops'"),
        (HOLDS_THE_LOCK, "the rollout worker sent nothing for 2 s"),
    ],
)
def test_a_failing_worker_ends_the_run_with_its_error_and_a_checkpoint(fault, message, monkeypatch):
    write_noisy_task(FROM_STEP_4 + fault)
    receive = WorkerProcess.receive

    def impatient_after_step_3(
        self, timeout, last_moment
    ):  # so that a slow start is not taken for the hang
        return receive(
            self, 2 if len(read_jsonl("run/metrics.jsonl")) == 3 else timeout, last_moment
        )

    monkeypatch.setattr(WorkerProcess, "receive", impatient_after_step_3)
    with pytest.raises(SystemExit) as stop:
        run_script(COUNTDOWN, FLAGS, "--max_steps 8 --reward_workers 1 --output_dir run")
    assert message in stop.value.code
    assert Path("run/checkpoint-3/state.pt").is_file()
    assert_no_process_is_left()
    saved = torch.load("run/checkpoint-3/state.pt")["saved"]["rollouts"]["in_flight"]
    assert list(saved) == ([4, 5, 6] if "KeyError" in message else [])
    run_script(COUNTDOWN, "--resume --output_dir run --max_staleness 0")
    assert [line["step"] for line in read_jsonl("run/metrics.jsonl")] == list(range(1, 9))


@pytest.mark.slow
def test_a_stop_signal_does_not_wait_long_for_a_hung_worker(monkeypatch, capsys):
    write_noisy_task(FROM_STEP_4 + f"os.kill({os.getpid()}, signal.SIGTERM); time.sleep(600)")
    monkeypatch.setattr(trierl.rollouts.collector, "GRACE_SECONDS", 0.1)
    with pytest.raises(SystemExit):
        run_script(COUNTDOWN, FLAGS, "--max_steps 8 --reward_workers 1 --output_dir run")
    assert "rollouts in flight are not saved" in capsys.readouterr().err
    assert Path(f"run/checkpoint-{len(read_jsonl('run/metrics.jsonl'))}/state.pt").is_file()
    assert_no_process_is_left()


def test_a_replaced_reward_is_told_from_that_of_the_task_file():
    task = trierl.load_task("countdown")
    assert task.is_as_defined and replace(task, correct_reward=0.1).is_as_defined
    rewards = [partial(task.reward), trierl.load_task("countdown").reward, len]
    assert not any(replace(task, reward=reward).is_as_defined for reward in rewards)


CLOSURES = """
def paying(amount):
    return lambda row, completion: amount

TASK = replace(TASK, reward=paying(0.5))
mine = replace(TASK, reward=paying(1.0))
"""


@pytest.mark.slow
def test_two_closures_of_one_function_pay_their_own_rewards_beside_a_worker():
    text = (
        (ROOT / COUNTDOWN).read_text().replace("choose_task(args, TASK)", "choose_task(args, mine)")
    )
    text = text.replace("import dataclass", "import dataclass, replace")
    Path("mine.py").write_text(text.replace("\n@dataclass", CLOSURES + "\n@dataclass"))
    Path("rows.json").write_text(
        str([{"numbers": [1, n], "target": 1} for n in range(9)]).replace("'", '"')
    )
    flags = FLAGS.replace("--task task.py", "--data rows.json")
    run_script(Path("mine.py").resolve(), flags, "--max_steps 2 --output_dir run")
    assert [line["train/reward"] for line in read_jsonl("run/metrics.jsonl")] == [1.0, 1.0]


@pytest.mark.parametrize("minibatches", [False, True])
def test_the_proximal_policy_is_the_one_before_the_steps_first_update(minibatches):
    policy = tiny_policy(token_budget=12)
    optimizer = trierl.Optimizer(policy, grad_clip=1, weight_decay=0)
    samples = trierl.sample(policy, ["a", "bc"], samples_per_prompt=3, max_new_tokens=5)
    (-packed_logprobs(policy, samples)).sum().backward()
    optimizer.step(0.003)
    near = [stock_logprobs(policy.model, sample).detach() for sample in samples]
    proximal, dropped = trierl.ProximalPolicy(policy, samples, 1.5, minibatches=minibatches), 0
    for keep in trierl.minibatches(6, 2 if minibatches else 6, 2, seed=0, step=1):
        for batch in policy.pack(samples, keep):
            logprobs = policy.logprobs(batch)
            decoupled = proximal.decouple(batch, logprobs)
            expected = torch.cat([near[i] for i in batch.sample_index.unique_consecutive()])
            weight = (expected - batch.old_logprobs).exp()
            torch.testing.assert_close(decoupled.old_logprobs, expected, atol=1e-4, rtol=0)
            torch.testing.assert_close(
                decoupled.behaviour_weight, weight * (weight <= 1.5), atol=1e-3, rtol=0
            )
            dropped += (weight > 1.5).sum()
            logprobs.sum().backward()
        optimizer.step(0.003)
    assert dropped


@pytest.mark.slow
@pytest.mark.parametrize("script", [GRPO, GAME, WORD])
def test_every_script_corrects_for_stale_samples(script, monkeypatch):
    """With a cap that drops every token, the policy gets no gradient."""
    monkeypatch.setattr("trierl.core.algorithms.behaviour_weight", lambda near, *_: 0 * near)
    flags = "--max_steps 2 --max_staleness 1" + " --critic off" * (script != GRPO)
    fresh, stale = train(script, flags)
    assert (fresh["train/staleness"], stale["train/staleness"]) == (0, 1)
    assert fresh["train/grad_norm"] > 0 == stale["train/grad_norm"]


# In both processes: a fork that is terminated, as sandboxes do. In the trainer: one that lingers.
FORKS = """import multiprocessing
    if not hasattr(reward, "calls"):
        Process = multiprocessing.get_context("fork").Process
        forks = [Process(target=time.sleep, args=(40,)) for _ in "ab"]
        [fork.start() for fork in forks]
        time.sleep(0.5), forks[0].terminate(), forks[0].join()
        assert forks[0].exitcode == -signal.SIGTERM
        if sys.argv[0] != "-c" and os.getsid(0) != os.getpid():  # the trainer, and no fork of it
            Path(f"lingers-{forks[1].pid}").touch()
    """


@pytest.mark.slow
def test_a_hung_worker_and_its_children_end_when_the_trainer_is_killed():
    write_noisy_task(FORKS + FROM_STEP_4 + HOLDS_THE_LOCK)
    words = command(COUNTDOWN, FLAGS, "--max_steps 8 --reward_workers 1 --output_dir run")
    with subprocess.Popen([sys.executable, *words], stderr=subprocess.DEVNULL) as trainer:
        while not Path("pids").exists():
            assert trainer.poll() is None
            time.sleep(0.01)
        trainer.send_signal(signal.SIGKILL)
    assert_no_process_is_left()
    (mark,) = Path().glob("lingers-*")
    os.kill(int(mark.name.partition("-")[2]), signal.SIGKILL)


def reward_set(source, **calls):
    Path("rewards.py").write_text(source)
    task = trierl.custom_task(str(ROOT / CUSTOM), reward=["rewards.py:slow"])
    return trierl.Task(**{**vars(task), "reward_calls": Calls(**calls)})


ROWS = [{"prompt": f"p{n}"} for n in range(4)]


@pytest.mark.parametrize(
    ("source", "calls"),
    [
        ("def slow(row, text):\n  gate.wait(60)\n  return int(text)", 8),
        (
            "def slow(completions, log_extra, **_):\n  gate.wait(60)\n"
            "  log_extra('seen', completions)\n  return [int(x) for x in completions]",
            4,
        ),
    ],
)
def test_slow_rewards_overlap_and_keep_their_order(source, calls, monkeypatch):
    """The gate opens only when every call is waiting at it, so the calls cannot be checked."""
    monkeypatch.setattr(Calls, "can_fork", False)
    monkeypatch.setitem(placement.MOST_CHECKED, "threads", 0)
    task = reward_set(f"import threading\ngate = threading.Barrier({calls})\n{source}", workers=8)
    scores = task.assess(ROWS, list("01234567"))
    assert scores.rewards.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert scores.extras in ({}, {"seen": list("01234567")})


def test_a_reward_that_needs_the_main_thread_keeps_it(capsys):
    source = "import signal\nSEEN = []\ndef slow(row, text):\n  SEEN.append(text)\n"  # so, threads
    source += "  signal.signal(10, signal.SIG_DFL)\n  return 1"
    for workers in (1, 2):
        assert reward_set(source, workers=workers).assess(ROWS, list("abcd")).rewards.sum() == 4
    assert "it gives other scores in a thread" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_gpu_trains_beside_a_worker(device):
    write_noisy_task()
    flags = f"--max_steps 4 --device cuda --rollout_device {device} --output_dir run"
    run_script(COUNTDOWN, FLAGS, flags)
    log = read_jsonl("run/metrics.jsonl")
    assert [line["train/staleness"] for line in log] == [0, 1, 2, 2]
    assert log[0]["train/kl"] < 1e-3
