"""Mixtures: their rows, splits, order, rewards and flags. test_mixture_runs.py trains on them."""

import json
import math
import runpy
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import trierl
from tests.helpers import CUSTOM, ROOT, tiny_policy
from trierl import Task, UserError, mixture
from trierl.config import RLConfig
from trierl.core.run_folder import Origin
from trierl.data.file_lists import joined_files, named_files
from trierl.evaluation import format_table, score_completions, score_policy, summarize_items
from trierl.rewards.scores import Scores
from trierl.run.order import MixedOrder, apportion
from trierl.tasks.sources import SourceLimits, tagged
from trierl.tasks.trained_rows import seen_by, unseen_rows


def task_of(words, reward=lambda row, text: float(text == row["word"]), **fields):
    rows = [{"word": word, "source": "a column of its own"} for word in words]
    return Task(rows=rows, prompt=lambda row: f"Say {row['word']}", reward=reward, **fields)


def words(letter, count):
    return [f"{letter}{n}" for n in range(count)]


def two(**options):
    return mixture({"a": task_of(words("a", 30)), "b": task_of(words("b", 70))}, **options)


def flags_of(script, line):
    return runpy.run_path(str(ROOT / script))["parse_flags"]([script, *line.split()])


@pytest.mark.parametrize("seed", range(5))
def test_every_stretch_of_the_order_keeps_to_the_weights(seed):
    rng = np.random.default_rng(seed)
    weights = {str(n): float(x) for n, x in enumerate(rng.random(rng.integers(1, 6)) + 0.01)}
    plain = dict.fromkeys(weights, 0)  # one row at a time, from the start
    for total in range(200):
        assert apportion(weights, total) == plain
        for name, weight in weights.items():
            assert abs(plain[name] - total * weight / sum(weights.values())) < 1.5
        plain[min(plain, key=lambda name: (plain[name] + 0.5) / weights[name])] += 1


def test_each_step_has_its_shares_and_a_source_repeats_no_row_within_its_epoch():
    task = two(weights={"b": 1, "a": 3})
    train = trierl.load_splits(task).train
    order = MixedOrder(task, train, seed=0)
    steps = [order.rows_for_step(8, step, full_batches=True) for step in range(1, 9)]
    assert {"".join(row["source"] for row in rows) for rows in steps} == {"aaaaaabb"}
    seen = [row["row"]["word"] for rows in steps for row in rows if row["source"] == "a"]
    assert len(set(seen[:24])) == len(set(seen[24:])) == 24 and seen[:24] != seen[24:]
    assert MixedOrder(task, train, seed=0).rows_for_step(8, 7, full_batches=True) == steps[6]
    assert MixedOrder(task, train, seed=1).rows_for_step(8, 7, full_batches=True) != steps[6]
    drawn = Counter(row["source"] for row in order.random_rows(2000, np.random.default_rng(0)))
    assert drawn["a"] / 2000 == pytest.approx(0.75, abs=0.04)


def test_with_no_weights_an_epoch_has_every_row_once():
    train = trierl.load_splits(task := two()).train
    order = MixedOrder(task, train, seed=0)
    for steps in (range(1, 13), range(13, 25)):
        rows = [row for step in steps for row in order.rows_for_step(7, step, full_batches=False)]
        assert sorted(map(json.dumps, rows)) == sorted(map(json.dumps, train))


def test_a_source_is_split_as_it_is_alone_and_the_first_rows_are_from_all():
    splits = trierl.load_splits(task := two(), split_seed=3)
    for name, source in task.sources.items():
        alone = trierl.load_splits(source, split_seed=3)
        for split in ("train", "dev", "test"):
            assert task.split(getattr(splits, split))[name] == getattr(alone, split)
    assert [row["source"] for row in splits.dev[:4]] == ["a", "b", "a", "b"]


@pytest.mark.parametrize("seed", range(3))
def test_a_question_that_two_sources_share_is_on_one_side_of_the_split(seed):
    shared = words("w", 60)
    task = mixture({"few": task_of(shared), "many": task_of(shared + words("x", 20) * 2)})
    task = mixture({**task.sources, "some": task_of(shared[::4])})
    splits = trierl.load_splits(task, split_seed=seed)
    train, dev, test = ({*task.prompts(rows)} for rows in (splits.train, splits.dev, splits.test))
    assert not (train & dev or train & test or dev & test)
    assert len(train | dev | test) == 80


def test_rows_that_a_source_was_trained_on_alone_are_found():
    task = two()
    alone = trierl.load_splits(task.sources["b"], split_seed=1)
    recipe = {"data": alone.source, "split_seed": 1, "data_hash": alone.hash}
    splits = trierl.load_splits(task, split_seed=0)
    expected = [row for row in splits.test if row["row"] not in alone.train]
    seen = seen_by(task, Origin(**recipe), splits)
    assert unseen_rows(task, splits.test, seen) == expected != splits.test


def test_each_reward_sees_only_its_own_rows_and_decides_what_is_correct():
    def lengths(completions, source, log_extra, log_metric, **_):
        assert set(source) == {"a column of its own"}
        log_extra("upper", [text.upper() for text in completions])
        log_metric("calls", 1)
        return [len(text) or None for text in completions]

    task = mixture({"a": task_of(["x"]), "b": task_of(["y"], lengths, correct_reward=3)})
    a, b = (trierl.load_splits(x).train[0] for x in task.sources.values())
    rows = [*tagged("b", [b]), *tagged("a", [a]), *tagged("b", [b])]
    scores = task.assess(rows, ["yy", "yyy", "x", "z", "", "yyyy"])
    scores = Scores.from_records([json.loads(json.dumps(scores.to_record()))])
    assert scores.rewards.nan_to_num(-1).tolist() == [[2, 3], [1, 0], [-1, 4]]
    assert scores.correct.tolist() == [[False, True], [True, False], [False, True]]
    assert [x["extra"].get("upper") for x in scores.logged] == ["YY", "YYY", None, None, "", "YYYY"]
    assert (task.reward(rows[1], "x"), task.reward(rows[0], "")) == (1, None)


def test_an_error_names_its_source():
    task = mixture({"a": task_of(["x"]), "b": task_of(["y"], lambda row, text: 1 / 0)})
    with pytest.raises(UserError, match=r"^source b: on the row \{'word': 'y'.*ZeroDivision"):
        task.assess(trierl.load_splits(task).train, ["x", "y"])


def test_samples_are_those_of_one_plain_batch_cut_at_each_limit():
    policy, task = tiny_policy(), mixture({x: task_of(words(x, 3)) for x in "abc"})
    rows = sorted(trierl.load_splits(task).all, key=lambda row: row["source"])
    how = {"samples_per_prompt": 2, "seed": 1, "step": 2}
    limits = SourceLimits({"a": 3, "b": 3, "c": 7})
    made = trierl.roll_out(policy, task, rows, max_new_tokens=limits, **how)
    plain = trierl.sample(policy, task.prompts(rows), max_new_tokens=7, **how)
    assert made.rows == rows and not made.rewards.isnan().any()
    assert made.lengths.amax(1).tolist() == [3] * 6 + [7] * 3
    for trajectory, sample in zip(made, plain, strict=True):
        limit = limits.by_source[trajectory.row["source"]]
        assert trajectory.turns[0].sample.completion_ids == sample.completion_ids[:limit]


def test_a_source_with_tools_scores_as_it_does_alone_beside_one_of_one_turn():
    sources = {"tools": trierl.load_task("tools"), "words": task_of(words("w", 20))}
    task, limits = mixture(sources), SourceLimits({"tools": 2, "words": 5})
    policy = trierl.build_policy(RLConfig(device="cpu"), task, "gpt-nano")
    rows = trierl.load_splits(task).test[:4]
    items = score_policy(task, rows, policy, max_new_tokens=limits, num_samples=2)
    summary = summarize_items(items, baseline=items)
    for name, own in task.split(rows).items():
        limit = limits.by_source[name]
        alone = score_policy(sources[name], own, policy, max_new_tokens=limit, num_samples=2)
        assert [replace(x, source=None) for x in items if x.source == name] == alone
        assert summary["sources"][name] == summarize_items(alone, baseline=alone)
    assert summary["n"] == 4 and "tool_calls" not in summary


def test_the_table_has_a_line_for_each_source():
    task = two()
    rows = trierl.load_splits(task).test
    texts = [row["row"]["word"] if row["source"] == "a" else "?" for row in rows]
    summary = {"completions": "file", **summarize_items(score_completions(task, rows, texts))}
    lines = [line.split()[:4] for line in format_table([summary]).splitlines()]
    assert math.isclose(summary["accuracy"], 0.3)
    assert ["a", "file", "3", "100.0%"] in lines and ["b", "file", "7", "0.0%"] in lines


A = task_of(["x"])


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: mixture([A]), "takes a dict"),
        (lambda: mixture({"a/b": A}), "needs a name of letters"),
        (lambda: mixture({"a": "a.jsonl"}), "must be a trierl.Task"),
        (lambda: mixture({"a": two()}), "is a mixture"),
        (lambda: mixture({"a": trierl.load_task("taxi")}), "cannot be mixed"),
        (lambda: two(weights={"a": 1}), "a number for each of a, b"),
        (lambda: two(weights=[3, 1]), "a number for each of a, b"),
        (lambda: two(weights={"a": 1, "b": -1}), "weight of b is -1"),
        (lambda: two(weights={"a": 1, "b": math.nan}), "weight of b is nan"),
        (lambda: two(weights={"a": 0, "b": 0}), "nothing to train on"),
        (lambda: replace(two(), reward=len), "no rows, prompt or reward of its own"),
        (lambda: two().prompts([{"word": "x"}]), "a row of a mixture is"),
        (lambda: trierl.load_splits(two(), "a.csv"), "have their own rows"),
        (lambda: trierl.load_splits(two(), joined_files(["a.csv", "c.csv"])), "their own rows"),
        (lambda: trierl.load_splits(two(), eval_data="a.csv"), "--eval_data is for one source"),
        (lambda: trierl.load_splits(A, joined_files(["a.csv", "b.csv"])), "this script takes one"),
        (lambda: joined_files(["a.csv", "./a.csv"]), "a.csv twice"),
        (
            lambda: mixture({x: replace(A, special_tokens={"sep_token": x}) for x in "ab"}),
            "a and b must have the same sep_token",
        ),
        (
            lambda: mixture({"a": A, "b": replace(A, chat_template_kwargs={"chat_template": "x"})}),
            "the same chat template",
        ),
    ],
)
def test_what_cannot_be_mixed_is_refused(make, said):
    with pytest.raises(UserError, match=said):
        make()


def test_sources_are_named_after_their_files():
    files = [
        "my maths.v2.JSONL.gz",
        "x/train.csv",
        "y/train.csv",
        "hf:openai/gsm8k",
        "z.csv",
        "z.txt",
    ]
    names = ["my_maths.v2", "x_train", "y_train", "gsm8k"]
    assert list(named_files(joined_files(files)))[:4] == names
    assert list(named_files(joined_files(files)).values()) == files


def test_data_stays_one_string_however_its_files_are_given():
    several = joined_files(["a.csv", "b.jsonl"])
    Path("flags.yaml").write_text("data: [a.csv, b.jsonl]\ndata_weights: [3, 1]\n")
    for line in ("--data a.csv b.jsonl --data_weights 3 1", "--config flags.yaml"):
        args = flags_of(CUSTOM, line)
        assert (args.data, args.data_weights) == (several, [3, 1])
    assert flags_of(CUSTOM, "--config flags.yaml --data c.csv").data == "c.csv"
    for line, data in [("a.csv", "a.csv"), ("a.csv b.jsonl", several)]:
        args = flags_of("eval.py", f"--data {line} run model.pt")
        assert (args.data, args.checkpoints) == (data, ["run", "model.pt"])
