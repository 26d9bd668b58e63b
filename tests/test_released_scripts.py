"""The releases' scripts, names, flags and runs, on today's package. See released/README.md."""

import hashlib
import inspect
import json
import runpy
from pathlib import Path
from zipfile import ZipFile

import pytest
import test_stored_runs
import torch
from every_script import TOOLS, TRAINING, flags_of, train, write_model, write_model_for, write_task
from helpers import GRPO, QUIET, ROOT, read_jsonl, run_script, weights_of
from interface import arguments_of, broken_calls, broken_flags, broken_names
from test_memory import run_out_above

import trierl

RELEASED = ROOT / "tests/released"
RELEASES = FIRST, SECOND = ["a7691d6", "87cfa63"]
TINY = f"{QUIET} --model_name gpt-nano --max_steps 1 --batch_size 2 --eval_limit 2"
STEPS = "--max_steps 2 --learning_rate 1e-3"
# What 87cfa63 had already changed in a7691d6's interface. Nothing may be added.
CHANGED_IN_SECOND = {
    # New defaults, which change speed and memory alone. For --num_epochs, None means 1.
    *(f"--{no}cuda_graphs: its default was False, and is True" for no in ("", "no-")),
    *(f"--{no}gradient_checkpointing: its default was False, and is None" for no in ("", "no-")),
    "trierl.Policy: the default of cuda_graphs was False, and is True",
    "trierl.load_policy: the default of cuda_graphs was False, and is True",
    "--num_epochs: its default was 1, and is None",
    # Other modules' constants, which `flags` had only imported.
    *(f"trierl.flags.{name} is gone" for name in ("CRITIC_MODES", "PRESETS", "VALUE_HEADS")),
    # It is private, and eval.py passes that argument by position.
    "trierl.evaluation.subjects.choose_rows: its positional arguments were "
    "['args', 'task', 'origins'], and are ['config', 'task', 'origins']",
}


def assert_unbroken(release, problems):
    new = [x for x in problems if not (release == FIRST and x in CHANGED_IN_SECOND)]
    assert not new, "\n".join([f"since {release}:", *new])


def releases_with(script):
    return [release for release in RELEASES if (RELEASED / release / script).exists()]


RELEASED_TRAINING = [script for script in TRAINING if releases_with(script)]


def train_released(release, script):
    """Into a folder that is named after the release."""
    write_task(script)
    write_model_for(script)
    run_script(RELEASED / release / script, *flags_of(script, STEPS, run=release))
    return read_jsonl(f"{release}/metrics.jsonl")


def interface_of(release):
    return json.loads((RELEASED / f"{release}.interface.json").read_text())


def test_the_files_are_unedited():
    sums = dict(x.split()[::-1] for x in (RELEASED / "SHA256SUMS").read_text().splitlines())
    assert len(sums) == 14 + 18 + 3 * len(RELEASES)  # scripts and examples, and records
    for name, digest in sums.items():
        assert hashlib.sha256((RELEASED / name).read_bytes()).hexdigest() == digest, name


@pytest.mark.parametrize("script", RELEASED_TRAINING)
def test_a_released_script_logs_what_it_logged_then_and_trains_as_its_successor_does(
    script, capsys
):
    train(script, STEPS, run="today")
    for release in releases_with(script):
        then = json.loads((RELEASED / f"{release}.json").read_text())[script]
        for new, old in zip(train_released(release, script), then, strict=True):
            assert {x: new[x] for x in old} == pytest.approx(old, rel=1e-3, abs=1e-4), release
        start, released, ours = map(weights_of, ["model", f"{release}/final", "today/final"])
        moved, apart = (
            torch.cat([(other[name] - x).flatten() for name, x in released.items()]).norm()
            for other in (start, ours)
        )
        assert apart < 0.01 * moved, release  # Adam makes whole steps of a zero gradient's rounding
        capsys.readouterr()
        run_script(RELEASED / release / "eval.py", release, "--task task.py --json --device cpu")
        assert json.loads(capsys.readouterr().out)["step"] == 2


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_eval_prints_what_todays_does_in_each_mode(release, capsys):
    train(GRPO)
    answers = [{"name": "emma", "completion": text} for text in ("amme", "emma")]
    Path("answers.jsonl").write_text("\n".join(map(json.dumps, answers)))
    for words, expected in [
        ("model run --task task.py --reference model --failures 1 --examples 1", "accuracy"),
        ("run --task task.py --ask n1", "n1"),
        ("--task name_reversal --completions answers.jsonl", "50.0"),
    ]:
        capsys.readouterr()
        run_script(RELEASED / release / "eval.py", words, "--device cpu")
        released = capsys.readouterr().out
        run_script("eval.py", words, "--device cpu")
        assert expected in released and released == capsys.readouterr().out


def test_the_released_eval_writes_its_report_and_items():
    train(GRPO)
    words = "run --task task.py --report page.html --items items.jsonl --device cpu"
    run_script(RELEASED / SECOND / "eval.py", words)
    assert "<html" in Path("page.html").read_text()
    assert len(read_jsonl("items.jsonl")) == 2 * 4  # the test rows, of the start and of the run


TASKS = [
    ("grpo_name_reversal.py", ""),
    ("ppo_24game.py", "--data hands.txt"),
    ("ppo_target_word.py", ""),
    ("ppo_taxi.py", ""),
    ("ppo_taxi.py", "--curriculum success"),
    ("ppo_taxi.py", "--env EXAMPLES/file_tree.py"),
    ("grpo_countdown.py", "--config EXAMPLES/countdown_preset.yaml --data puzzles.jsonl"),
    ("grpo_custom.py", "--task EXAMPLES/gsm8k.py --data sums.jsonl"),
    ("grpo_custom.py", "--data orders.csv --reward EXAMPLES/orders_reward.py:short_answer"),
]
COUNTER = "EXAMPLES/counter_tools.py"
LATER_TASKS = [
    (TOOLS, "--config EXAMPLES/tools_preset.yaml --test_limit 2"),
    (TOOLS, f"--data counts.jsonl --tools {COUNTER}:multiply --environment {COUNTER}:Counter"),
    ("examples/distill.py", "--teacher model"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "script", "more"),
    [*((FIRST, *x) for x in TASKS), *((SECOND, *x) for x in TASKS + LATER_TASKS)],
    ids=lambda words: Path(words.split(" --")[0]).stem,
)
def test_a_released_task_trains(release, script, more):
    examples = RELEASED / release / "examples"
    Path("hands.txt").write_text("\n".join(f"1 2 3 {n}" for n in range(20)))
    puzzles = [{"numbers": [1, 2, n], "target": 3 + n} for n in range(20)]
    sums = [{"question": f"{n} + 1?", "answer": f"So\n#### {n + 1}"} for n in range(20)]
    counts = [{"prompt": f"Count {n}.", "target": n} for n in range(20)]
    for name, rows in [("puzzles", puzzles), ("sums", sums), ("counts", counts)]:
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_model()
    run_script(examples / "make_orders.py")
    more = more.replace("EXAMPLES", str(examples))
    run_script(RELEASED / release / script, more, TINY, "--max_new_tokens 4 --output_dir run")
    (metrics,) = read_jsonl("run/metrics.jsonl")
    assert {"train/reward", "dev/accuracy"} <= metrics.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "script"),
    [*((x, y) for x in RELEASES for y in test_stored_runs.SCRIPTS), (SECOND, "grpo_tools")],
)
def test_a_run_that_a_release_wrote_opens_and_resumes(release, script, capsys):
    # A run records its task file by an absolute path, which the archive cannot know.
    task = json.dumps(str(Path("task.py").resolve())).encode()
    with ZipFile(RELEASED / f"{release}.runs.zip") as stored, ZipFile("here.zip", "w") as here:
        for name in stored.namelist():
            here.writestr(name, stored.read(name).replace(b'"task.py"', task))
    check = test_stored_runs.test_a_stored_run_opens_and_resumes_to_the_end_that_it_had
    check("here.zip", script, capsys)


@pytest.mark.parametrize("release", RELEASES)
def test_released_names_still_take_their_arguments(release):
    assert_unbroken(release, broken_names(interface_of(release)["names"]))


@pytest.mark.parametrize("script", [*RELEASED_TRAINING, "eval.py"])
def test_a_script_still_has_its_released_functions_flags_and_defaults(script):
    now = runpy.run_path(str(ROOT / script))
    for release in releases_with(script):
        for name, function in runpy.run_path(str(RELEASED / release / script)).items():
            if inspect.isfunction(function) and function.__module__ == "<run_path>":
                problems = broken_calls(arguments_of(function), now[name])
                assert_unbroken(release, (f"{name}: {problem}" for problem in problems))
        assert_unbroken(release, broken_flags(interface_of(release)[script], ROOT / script))


@pytest.mark.parametrize(
    ("today", "is_broken"),
    [
        (lambda a, b=1, more=0, *, c=2, **rest: 0, False),
        (lambda a, b=1, **rest: 0, False),
        (lambda b, a=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=1, *, c=3: 0, True),
        (lambda a, b=1, *, c=2, more: 0, True),
        (lambda a, b, *, c=2: 0, True),
    ],
)
def test_a_change_of_arguments_is_a_break_if_an_old_call_would_notice(today, is_broken):
    assert any(broken_calls(arguments_of(lambda a, b=1, *, c=2: 0), today)) == is_broken


def test_a_missing_name_or_flag_is_a_break():
    names = {"trierl.Task.gone": None, "trierl.gone.name": None, "trierl.Task.prompt": None}
    assert list(broken_names(names)) == ["trierl.Task.gone is gone", "trierl.gone.name is gone"]
    flags = {"--gone": {}, "--seed": {"nargs": None, "choices": None, "default": 5}}
    assert list(broken_flags(flags, ROOT / GRPO)) == [
        "--gone is gone",
        "--seed: its default was 5, and is 0",
    ]


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_script_goes_on_when_it_runs_out_of_memory(release, monkeypatch, capsys):
    run_out_above(monkeypatch, 40)
    assert len(train_released(release, GRPO)) == 2
    assert "out of memory: going on" in capsys.readouterr().err
    assert not trierl.flags.restart_flags


def test_released_module_paths_still_import():
    from trierl.data.tasks import Task
    from trierl.training.order import rows_for_step
    from trierl.training.run import Run

    assert (Task, Run) == (trierl.Task, trierl.Run)
    assert rows_for_step([{"a": 1}], 1, 0, 1) == [{"a": 1}]


@pytest.mark.parametrize("release", RELEASES)
def test_the_released_generated_task_pays_its_own_solutions(release):
    pytest.importorskip("reasoning_gym")
    task = trierl.load_task(str(RELEASED / release / "examples/leg_counting.py"))
    rows = trierl.load_splits(task).test
    assert task.assess(rows, task.solutions(rows)).correct.all()
