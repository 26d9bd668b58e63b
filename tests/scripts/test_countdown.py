import ast
import json
import operator
import runpy
from fractions import Fraction
from pathlib import Path
from random import Random

import pytest

import trierl
from tests.helpers import COUNTDOWN, QUIET, ROOT, error_of, eval_json, read_jsonl, run_script
from trierl import arithmetic

script = runpy.run_path(str(ROOT / COUNTDOWN))
TASK = script["TASK"]


def pay(numbers, target, expression):
    return TASK.reward({"numbers": numbers, "target": target}, f"<answer>{expression}</answer>")


@pytest.mark.parametrize(
    ("numbers", "target", "expression", "expected"),
    [
        ([3, 3, 8, 8], 24, "8/(3-8/3)", 1),
        ([44, 19, 35], 98, "\n (44 +\n19) + 35 \n", 1),
        ([8, 4, 2], 1, "8 / 4 / 2", 1),
        ([8, 4, 2], 2, "8 - 4 - 2", 1),
        ([2, 3, 4], 10, "-2 + 3 * 4", 1),
        ([2, 3, 4], 20, "2 + 3 * 4", 0.1),
        ([2, 3, 3], 24, "2**3*3", 0.1),
        ([7, 2, 8], 24, "7//2*8", 0.1),
        ([7, 2, 8], 28, "7//2*8", 0.1),
        ([5, 48], 24, ".5*48", 0.1),
        ([49, 2], 24, "49/2", 0.1),
        ([1, 81, 1, 1], 81, "81*1", 0.1),
        ([99, 98, 97], 24, "99**98**97", 0.1),
        ([4, 2, 2], 0, "4/(2-2)", 0.1),
        ([1, 2], 12, "1 2", 0.1),
        ([3, 4], 12, "3(4)", 0.1),
        ([3, 4], 7, "3+4=7", 0.1),
        ([3, 4], 7, "(3+4", 0.1),
        ([3, 4], 7, "3+4)", 0.1),
        ([3, 4], 7, "٣+4", 0.1),
        ([3, 4], 7, "", 0.1),
        ([3, 4], 7, "open('ran', 'w') and 3+4", 0.1),
        pytest.param([3, 4], 7, "(" * 400 + "3+4" + ")" * 400, 1, id="400 brackets"),
        pytest.param([3, 4], 7, "(" * 10_000 + "3+4" + ")" * 10_000, 0.1, id="10,000 brackets"),
        pytest.param([3, 4], 7, "9" * 100_000, 0.1, id="long number"),
    ],
)
def test_the_checker(numbers, target, expression, expected):
    assert pay(numbers, target, expression) == expected
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>hm</think>\n<answer>3+4</answer>\n", 1),
        ("<answer>3*4</answer> or <answer>3+4</answer>", 1),
        ("<answer>3+4</answer> or <answer>3*4</answer>", 0.1),
        ("I use <answer> tags: <answer>3+4</answer> <answer>", 1),
        ("<answer>3+4", 0),
        ("3+4</answer>", 0),
        pytest.param("<answer>" * 50_000, 0, id="many tags"),
    ],
)
def test_the_last_whole_answer_counts(completion, expected):
    assert TASK.reward({"numbers": [3, 4], "target": 7}, completion) == expected


def value_by_python(node):
    signs = {
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Mult: operator.mul,
        ast.Div: Fraction,
    }
    match node:
        case ast.Constant(value=int(value)):
            return Fraction(value)
        case ast.UnaryOp(op=ast.USub()):
            return -value_by_python(node.operand)
        case ast.BinOp() if type(node.op) in signs:
            return signs[type(node.op)](value_by_python(node.left), value_by_python(node.right))
    raise SyntaxError


def test_random_text_is_read_as_pythons_parser_reads_it():
    rng, valid = Random(0), 0
    for _ in range(30_000):
        words = rng.choices(["2", "3", "7", "12", *"+-*/()"], k=rng.randint(1, 9))
        numbers, text = [int(word) for word in words if word.isdigit()], " ".join(words)
        try:
            value = value_by_python(ast.parse(text, mode="eval").body)
        except (SyntaxError, ZeroDivisionError):
            assert not any(arithmetic.expression_reaches(numbers, t, text) for t in (2, 3, 7, 12))
        else:
            valid += 1
            assert arithmetic.expression_reaches(numbers, value, text), text
            assert not arithmetic.expression_reaches(numbers, value + 1, text)
    assert valid > 1000


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_the_solver_solves_random_puzzles_and_the_checker_pays_each_solution(size):
    rng = Random(size)
    for _ in range(30 if size < 6 else 3):
        numbers = [rng.randint(1, 30) for _ in range(size)]
        row = {"numbers": numbers, "target": arithmetic.random_target(numbers, rng)}
        assert {TASK.reward(row, answer) for answer in TASK.right_answers(row)} == {1}


def test_the_solver_uses_fractions_when_it_must_and_admits_defeat():
    (answer,) = TASK.right_answers({"numbers": [3, 3, 8, 8], "target": 24})
    assert answer.endswith("<answer>8 / (3 - (8 / 3))</answer>")
    assert TASK.right_answers({"numbers": [1, 1, 1], "target": 9}) == []


def puzzles_of(splits):
    parts = splits.train, splits.dev, splits.test
    return [{(*sorted(row["numbers"]), row["target"]) for row in part} for part in parts]


def test_splits_share_no_puzzle_in_any_order_or_wording():
    rows = [
        {"query": f"{wording} {numbers}", "numbers": numbers, "target": n}
        for n in range(3, 60)
        for wording, numbers in [("Use", [1, n - 1]), ("Take", [n - 1, 1])]
    ]
    Path("areal.json").write_text(json.dumps(rows))
    for data in ("areal.json", None):
        train, dev, test = puzzles_of(trierl.load_splits(TASK, data))
        assert dev and test
        assert not (train & dev or train & test or dev & test)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"target": 98, "nums": [44, 19, 35]}\n'),
        ("a.jsonl", '{"query": null, "numbers": [44, 19, 35], "target": "98"}\n'),
        ("a.jsonl", '{"question": "?", "metadata": {"numbers": [44, 19, 35], "target": 98}}\n'),
        ("a.json", '{"train": [{"nums": [44.0, 19, 35], "target": 98.0}]}'),
        ("a.csv", 'Target,Nums\n98,"[44, 19, 35]"\n'),
        ("a.csv", "target,nums\n98,[44 19 35]\n"),
    ],
)
def test_public_shapes(name, text):
    Path(name).write_text(text)
    (row,) = trierl.load_splits(TASK, name).all
    assert (row["numbers"], row["target"]) == ([44, 19, 35], 98)
    assert TASK.prompts([row])[0].endswith("Numbers: [44, 19, 35]\nTarget: 98\n")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"nums": [1, 2]}, "'target' is missing"),
        ({"nums": [1, 2.5], "target": 3}, "two or more whole numbers"),
        ({"nums": [1, 2], "target": [3, 4]}, "a whole number as the target"),
        ({"nums": [1, 2], "target": 3, "query": 5}, "text as the query"),
    ],
)
def test_a_bad_row_is_named(capsys, row, cause):
    Path("a.jsonl").write_text('{"nums": [1, 2], "target": 3}\n' + json.dumps(row))
    message = error_of(capsys, COUNTDOWN, "--model_name gpt-nano --data a.jsonl")
    assert "a.jsonl, line 2" in message
    assert cause in message


def test_a_query_is_read_as_it_is_and_other_rows_get_the_chat_template():
    policy = trierl.load_policy("gpt-nano", device="cpu")
    policy.tokenizer.chat_template = "[user]{{ messages[0].content }}[assistant]"
    row = {"numbers": [1, 2], "target": 3}
    ready = {**row, "query": " Reach 3.\n<think>\n"}
    texts = [policy.tokenizer.decode(ids) for ids in policy.encode(TASK.prompts([ready, row]))]
    assert texts[0] == ready["query"]
    assert texts[1].startswith("[user]Combine") and "<think>" in texts[1]
    assert TASK.right_answers(ready) == ["2 + 1 = 3</think>\n<answer>2 + 1</answer>"]


@pytest.mark.slow
def test_sft_then_grpo_then_eval(capsys):
    rows = [{"nums": [a, b], "target": a + b} for a in range(1, 7) for b in range(1, a + 1)]
    Path("sums.json").write_text(json.dumps(rows))
    sft = "--model_name gpt-nano --max_steps 140 --batch_size 16 --warmup_steps 5 --data sums.json"
    run_script(
        "sft_train.py", "--task countdown", sft, "--learning_rate 1e-2 --output_dir sft", QUIET
    )
    grpo = (
        "--sft_model_path sft --max_steps 30 --batch_size 8 --learning_rate 5e-4 --max_staleness 0"
    )
    run_script(
        COUNTDOWN,
        "--config",
        ROOT / "examples/countdown_preset.yaml",
        grpo,
        "--output_dir rl",
        QUIET,
    )
    assert all(line["train/staleness"] == 0 for line in read_jsonl("rl/metrics.jsonl"))
    before, after = eval_json(
        capsys, "sft rl/final --split train --num_samples 32 --max_new_tokens 20"
    )
    run_script("eval.py", "sft --split train --max_new_tokens 2 --num_samples 0 --device cpu")
    assert "\\nTarget: " in capsys.readouterr().out  # a wrong answer is shown with its puzzle
    assert after["task"] == "countdown"
    assert after["sampled_accuracy"] > before["sampled_accuracy"] + 0.05
