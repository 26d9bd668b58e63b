import json
import sys
from pathlib import Path

import pytest

from tests.helpers import GRPO, QUIET, ROOT, read_jsonl, write_noisy_task
from trierl.cli import launcher
from trierl.core import extras

TINY = f"--model_name gpt-nano --max_steps 1 --batch_size 2 --eval_interval 0 {QUIET}"


@pytest.fixture
def trierl_command(monkeypatch):
    def run(words):
        monkeypatch.setattr(sys, "argv", ["trierl", *words.split()])
        monkeypatch.setattr(sys, "path", sys.path[:])
        launcher.main()

    return run


def test_help_lists_every_script(trierl_command, capsys):
    trierl_command("")
    listed = capsys.readouterr().out.partition("scripts:\n")[2].splitlines()
    assert {line.split()[0] for line in listed} == {path.stem for path in ROOT.glob("*.py")}


@pytest.mark.slow
def test_a_copy_runs_as_the_original_does_and_replaces_nothing(trierl_command):
    trierl_command(f"grpo_name_reversal {TINY}")
    trierl_command("copy grpo_name_reversal")
    trierl_command(f"my_grpo_name_reversal.py {TINY}")
    original, copied = (read_jsonl(run / "samples.jsonl") for run in Path("checkpoints").iterdir())
    assert original == copied
    text = Path("my_grpo_name_reversal.py").read_text()
    assert "trierl my_grpo_name_reversal.py --" in text and "python " not in text

    trierl_command(f"copy {GRPO} tasks/mine")
    Path("tasks/mine.py").write_text("edited")
    with pytest.raises(SystemExit, match=r"tasks/mine\.py exists"):
        trierl_command("copy eval tasks/mine.py")
    assert Path("tasks/mine.py").read_text() == "edited"


def test_each_seed_of_the_demo_has_its_own_folder(trierl_command, monkeypatch, capsys):
    from trierl.cli import launcher

    Path("names.txt").write_text("\n".join(a + b for a in "abcdef" for b in "abcdef"))
    for command in ("DEMO_SFT", "DEMO_RL"):
        shorter = f"{getattr(launcher, command)} --max_steps 1 --batch_size 2 --data names.txt"
        monkeypatch.setattr(launcher, command, shorter)
    trierl_command("demo")
    trierl_command("demo --seed=2")
    runs = [Path("checkpoints", x, y) for x in ("demo", "demo-2") for y in ("sft", "grpo")]
    assert [json.loads((x / "run.json").read_text())["flags"]["seed"] for x in runs] == [0, 0, 2, 2]
    assert "checkpoints/demo-2/grpo" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("grpo_name_reverse", "did you mean grpo_name_reversal?"),
        ("missing.py", "no such script or file"),
        ("task.py", "as --task task.py"),
        ("broken.py", "not valid Python"),
        ("copy", "copy takes a script"),
        ("copy ../README.md", "no such script"),
        ("demo --max_steps 1", "takes only --seed"),
        ("demo --seed -1", "takes only --seed"),
    ],
)
def test_a_wrong_command_is_one_line(trierl_command, words, message):
    write_noisy_task()
    Path("broken.py").write_text("x = (")
    with pytest.raises(SystemExit) as stop:
        trierl_command(words)
    assert message in stop.value.code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "package"),
    [
        ("--lora_rank 2", "peft"),
        ("--report_to tensorboard", "tensorboard"),
        ("--data hf:nobody/rows", "datasets"),
        ("--data rows.parquet", "pyarrow"),
    ],
)
def test_a_missing_extra_names_its_install_command(trierl_command, monkeypatch, flags, package):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=f'needs a package: pip install "{package}>=[^ ]+"$'):
        trierl_command(f"sft_train {TINY} {flags}")
    assert not list(Path().iterdir())
