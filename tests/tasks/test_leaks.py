"""No question that a model was trained on is scored as held out."""

import json
import random
from pathlib import Path

import pytest

import trierl
from tests.helpers import CUSTOM, QUIET, eval_json, read_jsonl, run_script
from trierl.config import EvalConfig
from trierl.config.evaluation import DefaultSplit
from trierl.core.run_folder import Origin
from trierl.evaluation import choose_rows
from trierl.tasks.mixture import over_files
from trierl.tasks.reading import read_source
from trierl.tasks.splits import Rules, _divide
from trierl.tasks.trained_rows import record_of_training

CODE = """
def agent(client, row): ...

def ping() -> str:
    "Ping."

class Room:
    def reset(self, **row): ...
    def look(self) -> str:
        "Look."
    def get_reward(self): ...
"""
TASKS = {
    "one turn": lambda: trierl.custom_task(reward=["exact"]),
    "own": lambda: trierl.Task(prompt=lambda row: row["question"], reward=lambda row, text: 0),
    "tools": lambda: trierl.custom_task(reward=["exact"], tools=["mine.py:ping"]),
    "environment": lambda: trierl.custom_task(reward=[], environment="mine.py:Room"),
    "agent": lambda: trierl.custom_task(reward=[], agent="mine.py:agent"),
    "agent_task": lambda: trierl.agent_task(lambda client, row: 0),
    "game": lambda: trierl.environment_task("", object, rows="rows.jsonl"),
}
TINY = f"--model_name gpt-nano --reward exact --max_steps 1 --max_new_tokens 2 {QUIET}"


def write(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path


def rows_of(rng, numbers):
    """Each question comes several times, with its own id and notes, and in either case."""
    rows = [
        {"question": rng.choice(["What is  {}?", "what is {}?"]).format(n), "answer": str(n)}
        for n in numbers
        for _ in range(rng.randint(1, 3))
    ]
    return [{**row, "id": rng.random(), "seen": rng.random()} for row in rows]


def numbers_in(rows):
    return {row.get("row", row)["answer"] for row in rows}


def origin_after(task, splits):
    about = {"task": task.name, "data": splits.source, "data_hash": splits.hash, "split_seed": 0}
    return Origin(**about, trained_questions=record_of_training(task, splits))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", ["list", "own split", "eval_data", "mixture"])
@pytest.mark.parametrize("kind", TASKS)
def test_no_trained_question_is_held_out(kind, layout, seed):
    if (kind, layout) == ("game", "mixture"):
        pytest.skip("a game cannot be mixed")
    Path("mine.py").write_text(CODE)
    rng, task = random.Random(seed), TASKS[kind]()
    data, eval_data = write("rows.jsonl", rows_of(rng, range(60))), None
    if layout == "own split":
        own = {x: rows_of(rng, rng.sample(range(80), 30)) for x in ("train", "dev", "test")}
        Path(data := "own.json").write_text(json.dumps(own))
    if layout == "eval_data":
        eval_data = write("dev.jsonl", rows_of(rng, rng.sample(range(80), 20)))
    if layout == "mixture":
        data = json.dumps({"a": data, "b": write("more.jsonl", rows_of(rng, range(30, 90)))})
        task = over_files(task, data)
    splits = trierl.load_splits(task, data, eval_data=eval_data)
    train, dev, test = map(numbers_in, (splits.train, splits.dev, splits.test))
    assert train and dev and test
    assert train.isdisjoint(dev | test) and dev.isdisjoint(test)
    assert (splits.overlapping > 0) == (layout != "list")

    # The file then grows, and is scored under another seed.
    write("rows.jsonl", rows_of(rng, range(150)))
    data = data if layout == "mixture" else "rows.jsonl"
    origins = {"run": origin_after(task, splits)}
    scored = choose_rows(EvalConfig(data=data, split_seed=1, split="test"), task, origins)
    tested = trierl.load_splits(task, data, 1).test
    assert scored and numbers_in(scored) == numbers_in(tested) - train
    assert scored.seen_left_out == len(tested) - len(scored)


def test_rows_with_one_prompt_are_told_apart_by_their_state_or_else_by_their_id():
    task = TASKS["agent_task"]()
    states = [{"prompt": "Go.", "target": n % 20, "id": n} for n in range(60)]
    splits = trierl.load_splits(task, write("rows.jsonl", states))
    assert len(splits.test) == 6
    assert {x["target"] for x in splits.test}.isdisjoint(x["target"] for x in splits.train)
    ids = [{"prompt": "Go.", "task_id": n} for n in range(60)]
    assert len(trierl.load_splits(task, write("rows.jsonl", ids)).test) == 6


def test_a_stored_split_by_whole_rows_is_kept_and_scored_without_its_leaks():
    task = TASKS["agent_task"]()
    data = write("rows.jsonl", rows_of(random.Random(0), range(100)))
    stored = _divide(task, read_source(task, data, 0, None, 2), 0, Rules(is_leak_free=False))
    assert numbers_in(stored.train) & numbers_in(stored.test)
    assert trierl.load_splits(task, data, known_hash=stored.hash).train == stored.train
    origin = Origin(task=task.name, data=stored.source, data_hash=stored.hash, split_seed=0)
    scored = choose_rows(EvalConfig(split=DefaultSplit("test")), task, {"run": origin})
    assert numbers_in(scored) == numbers_in(stored.test) - numbers_in(stored.train)


def test_after_sft_a_file_may_grow_and_a_new_file_is_scored_whole(capsys):
    def sums(numbers):
        return [{"question": f"Add {n}.", "answer": str(n)} for n in numbers]

    write("rows.jsonl", sums(range(50)))
    run_script("sft_train.py", "--task custom --data rows.jsonl", TINY, "--output_dir sft")
    trained = numbers_in(trierl.load_splits(TASKS["one turn"](), "rows.jsonl").train)
    write("rows.jsonl", sums(range(100)))
    flags = f"--sft_model_path sft --split_seed 1 --max_steps 1 --max_new_tokens 2 {QUIET}"
    run_script(CUSTOM, flags, "--output_dir run")
    assert "dev and test rows are left out, as sft" in capsys.readouterr().err

    (grown,) = eval_json(capsys, "run --num_samples 0 --items items.jsonl")
    assert trained.isdisjoint(numbers_in(read_jsonl("items.jsonl")))
    assert (grown["split"], grown["n"] + grown["seen_rows_left_out"]) == ("test", 10)
    assert json.loads(Path("run/result.json").read_text())["after"]["n"] == grown["n"]

    write("new.jsonl", sums([*range(200, 240), int(min(trained))]))
    (new,) = eval_json(capsys, "run --num_samples 0 --data new.jsonl")
    assert (new["split"], new["n"], new["seen_rows_left_out"]) == ("all", 40, 1)
    (part,) = eval_json(capsys, "run --num_samples 0 --data new.jsonl --split test")
    assert part["n"] <= 4


def test_training_on_the_dev_file_is_refused():
    write("rows.jsonl", rows_of(random.Random(0), range(20)))
    with pytest.raises(SystemExit, match="each question is also among the dev or test rows"):
        run_script(CUSTOM, TINY, "--data rows.jsonl --eval_data rows.jsonl")


def test_a_stored_run_with_fixed_fields_keeps_a_row_that_is_now_refused():
    task = trierl.Task(fields=("item", "n"), prompt=lambda row: row["item"], reward=lambda *_: 0)
    Path("rows.csv").write_text(
        "item,n\n" + "".join(f"w{n},{n}\n" for n in range(9)) + "x,#DIV/0!\n"
    )
    stored = _divide(task, read_source(task, "rows.csv", 0, None, 2), 0, Rules())
    with pytest.raises(trierl.UserError, match="DIV/0"):
        trierl.load_splits(task, "rows.csv")
    assert len(trierl.load_splits(task, "rows.csv", known_hash=stored.hash).all) == 10


def test_a_row_that_one_source_holds_out_is_not_trained_in_other_words_by_another():
    rows = [{"answer": str(n)} for n in range(60)]

    def asking(words):
        return trierl.Task(rows=rows, prompt=lambda row: words + row["answer"], reward=lambda *_: 0)

    splits = trierl.load_splits(trierl.mixture({"a": asking("Say "), "b": asking("Write ")}))
    assert len(splits.test) == 12
    assert numbers_in(splits.train).isdisjoint(numbers_in(splits.dev + splits.test))
