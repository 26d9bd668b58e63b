"""Run folders that earlier releases wrote. tests/stored/README.md says how they were made."""

import hashlib
import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch
from transformers import AutoModelForCausalLM

import trierl
from tests.helpers import ROOT, eval_json, read_jsonl, run_script, weights_of

STORED = ROOT / "tests/stored"
ARCHIVES = sorted(STORED.glob("*.zip"))
SCRIPT_OF_RUN = {"mixture": "grpo_custom", "agent": "grpo_tools"}  # the rest are named after theirs


def runs_in(archive):
    with ZipFile(archive) as stored:
        return [Path(name).parent.name for name in stored.namelist() if name.endswith("/run.json")]


def unpack(archive):
    """Into the current folder. A run names its task and data files by absolute paths."""
    with ZipFile(archive) as stored:
        stored.extractall()
    own_files = [*Path().glob("*.py"), *Path().glob("*.jsonl")]

    def with_absolute_paths(text):
        for file in own_files:
            text = text.replace(f'"{file}', f'"{file.resolve()}')
        return text

    for path in Path().rglob("*.json"):
        path.write_text(with_absolute_paths(path.read_text()))
    for path in Path().rglob("state.pt"):
        state = torch.load(path, weights_only=True)
        rollouts = state["saved"].get("rollouts")
        if rollouts:
            rollouts["settings"] = with_absolute_paths(rollouts["settings"])
            torch.save(state, path)


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_archives_are_unedited():
    sums = [f"{hashlib.sha256(x.read_bytes()).hexdigest()}  {x.name}" for x in ARCHIVES]
    assert sorted(sums) == sorted((STORED / "SHA256SUMS").read_text().splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("archive", "name"), [(x.name, name) for x in ARCHIVES for name in runs_in(x)]
)
def test_a_stored_run_is_scored_and_resumes_to_the_end_that_it_had(archive, name, capsys):
    unpack(STORED / archive)
    run, then = Path(name), Path(shutil.copytree(name, "then"))
    stored = contents_of(run)
    AutoModelForCausalLM.from_pretrained(run / "final")
    (scored,) = eval_json(capsys, run / "final", "--limit 8 --num_samples 0")
    expected = json.loads(Path("scores.json").read_text())[name]
    assert scored["task"] == expected["task"]
    assert scored["reward"] == pytest.approx(expected["reward"])
    assert contents_of(run) == stored

    run_script(f"{SCRIPT_OF_RUN.get(name, name)}.py", "--resume --output_dir", run)
    said = capsys.readouterr().err
    assert "resuming after step 2" in said
    changes = [line for line in said.splitlines() if "from here on" in line]
    assert all("--model_name was" in line for line in changes)  # its path is now absolute
    start = trierl.load_policy(str(run / "checkpoint-2")).model.state_dict()
    ours, theirs = map(weights_of, [run / "final", then / "final"])
    moved, apart = (
        torch.cat([(other[key] - weight).flatten() for key, weight in theirs.items()]).norm()
        for other in (start, ours)
    )
    assert apart < 0.01 * moved  # another CPU rounds differently
    for new, old in zip(*(read_jsonl(x / "metrics.jsonl") for x in (run, then)), strict=True):
        for metric in (x for x in old if not x.startswith("time/")):
            assert new[metric] == pytest.approx(old[metric], rel=1e-3, abs=1e-4), metric
