"""The slips of someone who writes a first task file."""

from pathlib import Path

import pytest

from tests.helpers import CUSTOM, QUIET, error_of, eval_json, run_script

FLAGS = (
    f"--task mine.py --model_name gpt-nano --max_steps 1 --batch_size 2 --output_dir run {QUIET}"
)
RIGHT = {
    "source": "__file__",
    "fields": '("word",)',
    "generate": 'lambda seed: [{"word": f"w{n}"} for n in range(20)]',
    "prompt": 'lambda row: row["word"]',
    "solution": 'lambda row: row["word"]',
    "reward": "lambda row, text: 1",
    "max_new_tokens": "4",
}


def write(top="", **changes):
    given = [f"    {name}={x},\n" for name, x in {**RIGHT, **changes}.items() if x is not None]
    Path("mine.py").write_text(f"import trierl\n{top}\nTASK = trierl.Task(\n{''.join(given)})\n")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top": "import no_such_package"}, "at line 2 (ModuleNotFoundError"),
        ({"top": "raise SystemExit(0)"}, "at line 2 (SystemExit"),
        ({"prompt": None}, "'prompt'"),
        ({"source": "None"}, "`source` must be __file__"),
        ({"fields": "3"}, "`fields` must be column names"),
        ({"prompt": '"Sort {word}"'}, "`prompt` must be a function"),
        ({"prompt": 'lambda row: row["name"]'}, "KeyError: 'name' (mine.py, line 7)"),
        ({"reward": "lambda row, text: 1 / 0"}, "(mine.py, line 9), given the completion 'w"),
        ({"generate": "lambda seed: [1 / 0]"}, "`generate` raised ZeroDivisionError"),
        ({"reward": "None"}, "`reward` must be a function"),
        ({"reward": "lambda text: 1"}, "TypeError"),
        ({"max_new_tokens": '"10"'}, "`max_new_tokens` must be a whole number"),
        ({"special_tokens": '{"sep": "<s>"}'}, "`special_tokens` must be like"),
        ({"special_tokens": '["<s>"]'}, "`special_tokens` must be like"),
        ({"generate": None}, "pass --data"),
        ({"generate": None, "default_data": '"words.txt"'}, "words.txt, is not in this folder"),
        ({"generate": "lambda: []"}, "must take a seed"),
        ({"generate": "lambda seed: None"}, "return a list of rows"),
        ({"generate": "lambda seed: []"}, "made no rows"),
        ({"generate": 'lambda seed: {"word": "a"}'}, "not train, dev and test"),
        ({"generate": 'lambda seed: ["a", "b"]'}, "on the row 'a'"),
        ({"generate": 'lambda seed: [{"word": "a", "x": {1}}]'}, "JSON cannot hold"),
    ],
)
def test_a_slip_is_one_line_that_names_it(changes, message, capsys):
    write(**changes)
    assert message in error_of(capsys, CUSTOM, FLAGS)


@pytest.mark.parametrize(
    "changes",
    [
        {"fields": '("word")', "generate": None, "default_data": '"words.txt"'},
        {"generate": 'lambda seed: ({"word": str(n)} for n in range(20))'},
        {"generate": 'lambda seed: {"train": [{"word": "a"}], "test": [{"word": "b"}]}'},
        {"source": None, "fields": None},
        {"generate": None, "rows": '[{"word": f"w{n}"} for n in range(20)]'},
        {"generate": None, "rows": '"words.txt"'},
        {"top": "async def pay(row, text): return 1", "reward": "pay"},
        {"reward": "lambda completions, word, **kwargs: [1] * len(word)"},
        {"top": "from next_door import pay", "reward": "pay"},
    ],
)
def test_what_was_plainly_meant_works(changes, capsys):
    Path("words.txt").write_text("\n".join("abcdefghij"))
    Path("next_door.py").write_text("def pay(row, text):\n    return 1\n")
    write(**changes)
    run_script(CUSTOM, FLAGS)
    assert eval_json(capsys, "run")[0]["accuracy"] == 1


@pytest.mark.parametrize("solution", ['row["word"]', 'list(row["word"])'])
def test_sft_warns_of_solutions_that_the_tasks_own_reward_rejects(solution, capsys):
    write(solution=f"lambda row: {solution}", reward='lambda row, text: text == row["word"]')
    run_script("sft_train.py", FLAGS)
    is_warned = "the task's solution 'w' earns 0" in capsys.readouterr().err
    assert is_warned == ("list" in solution)


def test_resuming_a_finished_run_says_how_to_go_on(capsys):
    write()
    run_script("sft_train.py", FLAGS)
    run_script("sft_train.py", "--resume --output_dir run")
    assert "after step 1, the last: raise --max_steps" in capsys.readouterr().err
