"""Choosing rows by signal."""

import io
import shutil
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import trierl
from tests.helpers import (
    CUSTOM,
    GRPO,
    QUIET,
    assert_same_run,
    error_of,
    read_jsonl,
    run_script,
    write_noisy_task,
)
from tests.run.test_ranks import run_on_two_ranks
from trierl.core.images import DIGEST_LENGTH, mark_of
from trierl.run.order import order_of
from trierl.run.row_choice import REVISIT_GAP

FLAGS = (
    f"--task task.py --model_name gpt-nano {QUIET} --batch_size 8 --num_samples_per_prompt 4 "
    "--max_new_tokens 3 --ppo_epochs 1 --max_steps 10 --save_interval 5 --keep_checkpoints 2 "
    "--eval_limit 2 --log_samples all"
)
MOSTLY_FLAT = "if row['name'].startswith('n'): return 0.0"  # four rows in five


def task_of(count, **fields):
    rows = [{"n": n} for n in range(count)]
    fields.setdefault("prompt", lambda row: f"Say {row['n']}")
    return trierl.Task(rows=rows, reward=lambda row, text: 0.0, **fields), rows


def one_in(count):
    return lambda row: row["n"] % count == 0


def play(order, steps, has_signal, batch_size=8, ahead=0, first=1):
    """Each step's rows. As a worker does, it asks for them `ahead` steps early."""
    drawn = []
    for step in range(first, first + steps):
        for later in range(step, step + ahead + 1):
            order.rows_for_step(batch_size, later, full_batches=True)
        rows = order.rows_for_step(batch_size, step, full_batches=True)
        signals = has_signal and list(map(has_signal, rows))
        order.end_step(batch_size, step, signals, full_batches=True)
        drawn.append(rows)
    return drawn


def numbers(steps):
    return [row["n"] for rows in steps for row in rows]


def test_rows_that_all_have_a_signal_keep_the_order_of_plain_epochs():
    task, rows = task_of(50)
    plain = play(order_of(task, rows, 0), 40, None)
    assert play(order_of(task, rows, 0), 40, lambda row: True) == plain
    assert sorted(numbers(plain)[50:100]) == list(range(50))


def test_the_first_epoch_is_unchanged_while_half_the_groups_have_a_signal():
    task, rows = task_of(800)
    plain = play(order_of(task, rows, 0), 100, None)
    assert play(order_of(task, rows, 0), 100, one_in(2)) == plain


def test_a_flat_row_is_drawn_one_time_in_sixteen_and_comes_back_when_it_has_a_signal():
    task, rows = task_of(50)
    order = order_of(task, rows, 0)
    play(order, 50, one_in(5))
    counts = Counter(numbers(play(order, 400, one_in(5), first=51)))
    assert len(counts) == 50
    flat, other = ([counts[n] for n in range(50) if bool(n % 5) == x] for x in (True, False))
    assert np.mean(flat) / np.mean(other) == pytest.approx(1 / 16, rel=0.15)

    play(order, 800, lambda row: True, first=451)
    counts = Counter(numbers(play(order, 50, lambda row: True, first=1251)))
    assert {counts[n] for n in range(50)} <= {7, 8, 9}


def test_in_data_larger_than_the_run_rare_rows_with_a_signal_come_back_after_a_gap():
    task, rows = task_of(100_000)
    steps = play(order_of(task, rows, 0), 300, one_in(10))
    assert np.mean([n % 10 == 0 for n in numbers(steps[200:])]) > 0.7
    assert np.mean([n % 10 != 0 for n in numbers(steps[200:])]) > 0.2  # new rows still come
    seen_at = {}
    for step, own in enumerate(steps):
        for row in own:
            seen_at.setdefault(row["n"], []).append(step)
    assert all(len(own) == 1 for n, own in seen_at.items() if n % 10)
    assert min(b - a for own in seen_at.values() for a, b in pairwise(own)) == REVISIT_GAP + 1


def test_a_row_that_goes_flat_is_revisited_twice_more():
    task, rows = task_of(100_000)
    visits = Counter()

    def only_at_first(row):
        visits[row["n"]] += 1
        return row["n"] % 10 == 0 and visits[row["n"]] == 1

    play(order_of(task, rows, 0), 200, only_at_first)
    assert max(visits.values()) == 3


@pytest.mark.parametrize("count", [1, 3])
def test_a_batch_is_full_when_its_few_rows_are_all_flat(count):
    task, rows = task_of(count)
    assert {len(x) for x in play(order_of(task, rows, 0), 20, lambda row: False)} == {8}


@pytest.mark.parametrize("seed", range(6))
def test_a_mixture_keeps_its_weights_and_its_order_resumes_at_any_step(seed):
    rng = np.random.default_rng(seed)
    weights = {"a": 1, "b": int(rng.integers(1, 20))}
    sources = {"a": task_of(40)[0], "b": task_of(3000, prompt=lambda row: f"Do {row['n']}")[0]}
    task = trierl.mixture(sources, weights=weights)
    rows = trierl.load_splits(task).train
    how = {"batch_size": int(rng.integers(5, 12)), "ahead": seed % 3}

    def has_signal(row):
        return row["row"]["n"] % 9 == 0

    straight = play(order_of(task, rows, seed), 120, has_signal, **how)
    plain = play(order_of(task, rows, seed), 120, None, **how)
    assert straight != plain
    for ours, theirs in zip(straight, plain, strict=True):
        assert [row["source"] for row in ours] == [row["source"] for row in theirs]

    stop, file = int(rng.integers(60, 110)), io.BytesIO()
    stopped, resumed = order_of(task, rows, seed), order_of(task, rows, seed)
    play(stopped, stop, has_signal, **how)
    torch.save(stopped.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert play(resumed, 120 - stop, has_signal, first=stop + 1, **how) == straight[stop:]


def test_a_resume_with_a_smaller_batch_goes_on():
    task, rows = task_of(100_000)
    order = order_of(task, rows, 0)
    play(order, 100, one_in(10), batch_size=32, ahead=2)
    assert {len(x) for x in play(order, 20, one_in(10), batch_size=2, first=101)} == {2}


def test_rows_about_one_image_stay_together():
    task, rows = task_of(64, prompt=lambda row: f"{row['n']} " + mark(row["n"] // 4))
    order = order_of(task, rows, 0, rows_per_image=4)
    steps = play(order, 100, lambda row: row["n"] % 4 < 2)
    images = [n // 4 for n in numbers(steps[50:])]
    assert np.mean([a == b for a, b in pairwise(images)]) >= 0.5  # by chance it would be 1/16


def mark(number):
    return mark_of(f"{number:0{DIGEST_LENGTH}x}")


def flat_share(folder):
    return np.mean([x["train/no_signal_share"] for x in read_jsonl(f"{folder}/metrics.jsonl")[5:]])


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (GRPO, ""),
        (CUSTOM, "--algorithm dapo --test_limit 0"),
        pytest.param(CUSTOM, "--max_staleness 2 --test_limit 0", marks=pytest.mark.slow),
    ],
)
def test_a_script_has_fewer_flat_groups_and_resumes_exactly(script, flags, capsys):
    write_noisy_task(MOSTLY_FLAT)
    run_script(script, FLAGS, flags, "--choose_by_signal --output_dir straight")
    run_script(script, FLAGS, flags, "--no-choose_by_signal --output_dir plain")
    assert flat_share("straight") < flat_share("plain") - 0.1

    shutil.copytree("straight", "resumed", ignore=shutil.ignore_patterns("*-10", "final", "best"))
    message = error_of(capsys, script, "--resume --output_dir resumed --no-choose_by_signal")
    assert "cannot change" in message
    run_script(script, "--resume --output_dir resumed")
    assert_same_run(Path("straight"), Path("resumed"))


def test_an_error_within_a_step_saves_no_signal_of_that_step(monkeypatch, capsys):
    write_noisy_task(MOSTLY_FLAT)
    run_script(GRPO, FLAGS, "--choose_by_signal --output_dir straight")
    log_advantages = trierl.TrainingRun.log_advantages

    def failing(run, *args):
        if run.step == 3:
            raise trierl.UserError("no good")
        log_advantages(run, *args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(trierl.TrainingRun, "log_advantages", failing)
        run_script(GRPO, FLAGS, "--choose_by_signal --output_dir resumed")
    assert Path("resumed/checkpoint-3").is_dir()
    run_script(GRPO, "--resume --output_dir resumed")
    assert_same_run(Path("straight"), Path("resumed"))


@pytest.mark.slow
def test_two_ranks_choose_the_rows_that_one_does():
    write_noisy_task(MOSTLY_FLAT)
    flags = f"{FLAGS} --choose_by_signal --output_dir"
    run_script(GRPO, flags, "alone")
    run_on_two_ranks({"shared": (GRPO, f"{flags} shared --fsdp")})
    assert read_jsonl("shared/samples.jsonl") == read_jsonl("alone/samples.jsonl")
