import json
import random
import runpy
from fractions import Fraction
from itertools import combinations_with_replacement, permutations
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import trierl
from tests.helpers import GAME, QUIET, ROOT, error_of, eval_json, read_jsonl, run_script
from trierl.core.arithmetic import reaches, solve

script = runpy.run_path(str(ROOT / GAME))
TASK = script["TASK"]


@pytest.mark.parametrize(
    ("numbers", "trace"),
    [
        ([4, 8, 9, 3], "8 + 4 = 12, 9 + 3 = 12, 12 + 12 = 24"),
        ([4, 8, 9, 3], " 4+8=12,\n3 +9\t=\n12 ,12+12=24\r\n"),
        ([3, 3, 8, 8], "8 / 3 = 8/3, 3 - 8/3 = 1/3, 8 / 1/3 = 24"),
        ([3, 3, 8, 8], "8/3=8/3,3-8/3=1/3,8/1/3=24"),
        ([3, 3, 8, 8], "8 / 3 = (16 / 6), 3 - (8/3) = 1 / 3, 8 / (1/3) = 24"),
        ([1, 4, 9, 5], "1 - 4 = -3, 9 - -3 = 12, 12 + 5 = 17"),
        ([8, 2, 1, 6], "2 * 1 = 2, 8/2/1 = 4, 4 * 6 = 24"),  # 8 over 2/1, and not 8/2 over 1
        ([0, 0, 4, 6], "0 * 0 = 0, 6 - 0 = 6, 6 * 4 = 24"),
    ],
)
def test_right_traces(numbers, trace):
    assert reaches(numbers, int(trace.split("=")[-1]), trace)


@pytest.mark.parametrize(
    ("numbers", "trace"),
    [
        ([4, 8, 9, 3], "8 + 4 = 12, 8 + 4 = 12, 12 + 12 = 24"),  # numbers used twice
        ([4, 8, 9, 3], "8 + 4 = 12, 9 + 3 = 12, 12 * 2 = 24"),  # a number from nowhere
        ([4, 8, 9, 3], "8 + 4 = 13, 9 + 3 = 11, 13 + 11 = 24"),
        ([4, 8, 9, 3], "8 * 3 = 24"),  # numbers left over
        ([4, 8, 9, 3], "8 * 3 = 24, 9 - 4 = 5, 24 - 5 = 19"),
        ([4, 8, 9, 3], "12 + 12 = 24, 8 + 4 = 12, 9 + 3 = 12"),
        ([4, 8, 9, 3], "8 + 4 = 12, 9 + 3 = 12, 12 + 12 = 24, 24 + 0 = 24"),
        ([4, 8, 9, 3], "8 + 4 = 12, 9 + 3 = 12, 12 + 12 = 2 4"),
        ([4, 8, 9, 3], "8 + 4 = 12, 9 + 3 = 12, 12 + 12 = 24 = 25"),
        ([4, 8, 9, 3], "8 + 4 = 12, 9 + 3 = 12, 12 + 12 = \u0662\u0664"),
        ([4, 1, 1, 6], "4 * 6 = 24, 24 * 1 = 24, 24 * 24/24 = 25"),
        ([12, 1, 1, 1], "1 * 1 = 1, 1 * 1 = 1, 12 + 12 = 24"),  # numbers are a multiset
        ([2, 3, 3, 1], "2 ** 3 = 8, 8 * 3 = 24, 24 * 1 = 24"),
        ([7, 2, 8, 1], "7 // 2 = 3, 3 * 8 = 24, 24 * 1 = 24"),
        ([7, 2, 8, 1], "7 / 2 = 3, 3 * 8 = 24, 24 * 1 = 24"),
        ([3, 3, 8, 8], "8 / 3 = 2.67, 3 - 2.67 = 0.33, 8 / 0.33 = 24"),
        ([1, 1, 4, 6], "1 - 1 = 0, 4 / 0 = 4, 4 * 6 = 24"),
        ([1, 1, 4, 6], "1 - 1 = 0, 4 / 0 = 4/0, 4/0 * 6 = 24"),
        pytest.param([1, 1, 4, 6], "(" * 10_000 + "1 * 1 = 1,,", id="brackets"),
        pytest.param([1, 1, 4, 6], "9" * 10_000 + " * 1 = 1,,", id="digits"),
        ([1, 1, 4, 6], ""),
    ],
)
def test_wrong_traces(numbers, trace):
    assert not reaches(numbers, 24, trace)
    assert TASK.reward({"numbers": numbers}, trace) < TASK.correct_reward


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        ("8 + 4 = 12, 9 + 3 = 12, 12 + 12 = 24", 1),
        ("8 + 4 = 12, 9 + 3 = 12, 12 - 12 = 0", -1 + 4 * 0.4),
        ("8 + 4 = 12, 8 + 3 = 11, 12 + 11 = 23", -1 + 2 * 0.4),  # 8 twice, and 9 never
        ("8 - 4 = 4, 4 * 3 = 12, 12 + 9 = 21", -1 + 4 * 0.4),  # the second 4 is a result
        ("8 + 4 = 12, 9 +, 12 + 12 = 24", -1 - 0.2 + 2 * 0.4),
        ("8 * 3 = 24", -2 + 2 * 0.4),
        ("", -2.2),
    ],
)
def test_the_shaped_and_the_plain_reward(trace, expected):
    row = {"numbers": [4, 8, 9, 3]}
    assert script["shaped_reward"](row, trace) == pytest.approx(expected)
    assert script["plain_reward"](row, trace) == (expected == 1)


def values_of(numbers):
    """Another solver, which keeps no traces and allows negative steps."""
    if len(numbers) == 1:
        return set(numbers)
    pairs = {
        (a, b)
        for order in set(permutations(numbers))
        for cut in range(1, len(numbers))
        for a in values_of(order[:cut])
        for b in values_of(order[cut:])
    }
    return {x for a, b in pairs for x in (a + b, a - b, a * b, Fraction(a, b) if b else a + b)}


def test_the_solver_finds_the_known_counts_and_only_right_traces():
    traces = {hand: solve(hand, 24) for hand in combinations_with_replacement(range(1, 14), 4)}
    assert sum(map(bool, traces.values())) == 1362
    assert sum(bool(found) for hand, found in traces.items() if max(hand) <= 9) == 404
    assert all(reaches(hand, 24, trace) for hand, found in traces.items() for trace in found[:3])
    assert traces[3, 3, 8, 8] == ["8 / 3 = 8/3, 3 - (8/3) = 1/3, 8 / (1/3) = 24"]
    for hand in random.Random(0).sample(sorted(traces), 8):
        assert bool(traces[hand]) == (24 in values_of(hand))


def test_a_changed_trace_is_right_only_if_it_is_still_true():
    rng = random.Random(0)
    for _ in range(2000):
        hand = [rng.randint(1, 9) for _ in range(4)]
        for trace in solve(hand, 24, fractions=False)[:1]:
            at = rng.choice([i for i, character in enumerate(trace) if character.isdigit()])
            changed = trace[:at] + rng.choice("0123456789") + trace[at + 1 :]
            assert reaches(hand, 24, changed) == (changed == trace), changed


def test_generated_splits_share_no_hand():
    splits = trierl.load_splits(TASK)
    hands = [tuple(sorted(row["numbers"])) for row in splits.all]
    assert len(set(hands)) == len(hands)
    assert (len(splits.train), len(splits.dev), len(splits.test)) == (5975, 60, 80)
    assert {n for row in splits.dev + splits.test for n in row["numbers"]} == set(range(1, 10))
    assert trierl.load_splits(TASK, split_seed=1).test != splits.test


def test_a_file_is_split_by_hand_whatever_the_order():
    hands = list(combinations_with_replacement(range(1, 5), 4))
    Path("hands.txt").write_text("".join(f"{x}\n" for hand in hands for x in permutations(hand)))
    splits = trierl.load_splits(TASK, "hands.txt")
    parts = splits.train, splits.dev, splits.test
    assert sum(len({tuple(sorted(row["numbers"])) for row in rows}) for rows in parts) == len(hands)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Rank,Puzzles,AMT (s),Solved rate\n1,1 1 4 6,4.4,99.20%\n2,3 3 8 8,9,1%\n"),
        ("a.csv", 'numbers\n"[1, 1, 4, 6]"\n"3,3,8,8"\n'),
        ("a.txt", "1 1 4 6\r\n\r\n3, 3, 8, 8"),
        ("a.json", "[[1, 1, 4, 6], [3, 3, 8, 8]]"),
        ("a.jsonl", "[1, 1, 4, 6]\n[3, 3, 8, 8]\n"),
        ("a.jsonl", '{"nums": ["1", "1", "4", "6"]}\n{"Numbers": [3.0, 3, 8, 8]}\n'),
    ],
)
def test_hands_as_people_save_them(name, content):
    Path(name).write_text(content)
    rows = trierl.load_splits(TASK, name).all
    assert sorted(row["numbers"] for row in rows) == [[1, 1, 4, 6], [3, 3, 8, 8]]


@pytest.mark.parametrize("hand", ["1 2 3", "1 2 3 4 5", "1 2 3 x", "1 2 3 4.5", "1 2 3 -4"])
def test_a_bad_hand_is_named(hand):
    Path("hands.txt").write_text(f"1 1 4 6\n{hand}\n")
    with pytest.raises(trierl.UserError, match=r"hands\.txt, line 2: expected four whole numbers"):
        trierl.load_splits(TASK, "hands.txt")


def test_completions_are_checked_by_arithmetic_also_for_hands_that_have_no_answer(capsys):
    rows = [
        {"numbers": [25, 1, 50, 50], "completion": "50/50=1, 1*1=1, 25-1=24"},
        {"numbers": "1 1 1 1", "completion": "1+1=2, 1+1=2, 2*2=24"},
    ]
    Path("answers.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (result,) = eval_json(capsys, "--task 24game --completions answers.jsonl")
    assert result["correct"] == [True, False]


def test_sft_names_a_hand_that_has_no_answer_before_it_trains(capsys):
    Path("hands.txt").write_text("1 1 4 6\n1 1 1 1")
    error = error_of(capsys, "sft_train.py", "--task 24game --data hands.txt", QUIET)
    assert "[1, 1, 1, 1]" in error
    assert not Path("checkpoints").exists()


@pytest.mark.slow
def test_sft_uses_the_tasks_defaults_and_its_vocabulary_is_saved(game_sft):
    flags = json.loads((game_sft / "run.json").read_text())["flags"]
    assert (flags["weight_decay"], flags["model_name"]) == (0.1, "gpt-nano")
    tokenizer, text = AutoTokenizer.from_pretrained(game_sft / "final"), "12 * 13 = 156, 8/3 é"
    assert tokenizer.tokenize(text)[:6] == ["12", " * ", "13", " = 15", "6", ", 8"]
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_help_shows_the_tasks_defaults(capsys):
    with pytest.raises(SystemExit):
        run_script("sft_train.py", "--task 24game --help")
    assert "(default: gpt-micro)" in " ".join(capsys.readouterr().out.split())


def test_eval_samples_each_order_once(game_sft, capsys):
    (result,) = eval_json(capsys, game_sft, "--split train --items items.jsonl")
    items = read_jsonl("items.jsonl")
    verdicts = [
        [reaches(item["row"]["numbers"], 24, text) for text in item["sampled"]] for item in items
    ]
    assert {len(row) for row in verdicts} == {24}
    assert 0 < result["sampled_accuracy"] < result["pass_at_k"]["24"]
    assert result["pass_at_k"]["24"] == pytest.approx(sum(map(any, verdicts)) / len(items))

    policy, row = trierl.load_policy(str(game_sft), device="cpu"), items[0]["row"]
    prompts = [f"{list(order)}: " for order in permutations(row["numbers"])]
    limit = json.loads((game_sft / "best/trierl.json").read_text())["max_new_tokens"]
    sampled = trierl.sample(policy, prompts, max_new_tokens=limit)
    assert items[0]["sampled"] == [sample.text for sample in sampled]
    greedy = trierl.sample(policy, prompts, max_new_tokens=limit, greedy=True)
    right = sum(reaches(row["numbers"], 24, sample.text) for sample in greedy)
    assert items[0]["variant_accuracy"] == pytest.approx(right / 24)


def test_asking_one_question(game_sft, capsys):
    (answer,) = eval_json(capsys, game_sft, "--ask 6,4,1,1")
    assert answer["prompt"] == "[6, 4, 1, 1]: "
    assert answer["correct"] == reaches([6, 4, 1, 1], 24, answer["completion"])
    run_script("eval.py", game_sft, "--device cpu --ask", Path('{"numbers": [1, 1, 1, 1]}'))
    assert "verdict: wrong" in capsys.readouterr().out
    assert "--ask: expected four" in error_of(capsys, "eval.py", game_sft, "--ask 6,4")
