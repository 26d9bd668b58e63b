"""Run folders that earlier releases wrote. stored/README.md says how they were made."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import trierl
from tests.helpers import ROOT, eval_json, read_jsonl, run_script, weights_of
from trierl.core.run_folder import FORMAT_VERSION

ARCHIVES = [ROOT / f"tests/stored/format-{n}.zip" for n in range(1, FORMAT_VERSION + 1)]
SCRIPTS = ["sft_train", "grpo_custom", "ppo_target_word", "ppo_taxi"]


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_a_stored_run_opens_and_resumes_to_the_end_that_it_had(archive, script, capsys):
    with zipfile.ZipFile(archive) as stored:
        stored.extractall()
    run, then = Path(script), Path(shutil.copytree(script, "then"))
    AutoModelForCausalLM.from_pretrained(run / "final")
    (scored,) = eval_json(capsys, run / "final", "--limit 8 --num_samples 0")
    expected = json.loads(Path("scores.json").read_text())[script]
    assert (scored["task"], scored["reward"]) == (
        expected["task"],
        pytest.approx(expected["reward"]),
    )

    run_script(f"{script}.py", "--resume --output_dir", run)
    assert "resuming after step 2" in capsys.readouterr().err
    start = trierl.load_policy(str(run / "checkpoint-2")).model.state_dict()
    ours, theirs = map(weights_of, [run / "final", then / "final"])
    moved, apart = (
        torch.cat([(other[name] - weight).flatten() for name, weight in theirs.items()]).norm()
        for other in (start, ours)
    )
    assert apart < 0.01 * moved
    for new, old in zip(*(read_jsonl(x / "metrics.jsonl") for x in (run, then)), strict=True):
        for name in (name for name in old if not name.startswith("time/")):
            assert new[name] == pytest.approx(old[name], rel=1e-3, abs=1e-4), name
