import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
from helpers import command, run_script


@pytest.mark.skipif(not find_spec("trl"), reason="needs the trl extra")
def test_both_sides_do_the_same_work(sft_run):
    flags = ["--sft_model_path", sft_run, "--steps 3 --device cpu --json"]
    argv = [sys.executable, *command("benchmarks/against_trl.py", *flags)]
    result = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)
    ours, theirs = result["trierl"], result["trl"]
    assert [len(side[key]) for side in (ours, theirs) for key in ("seconds", "rewards")] == [4] * 4
    assert min(ours["rewards"]) > 0
    assert sum(ours["rewards"]) / 4 == pytest.approx(sum(theirs["rewards"]) / 4, abs=0.1)
    assert result["speedup"] == theirs["seconds_per_step"] / ours["seconds_per_step"]
    assert result["memory_ratio"] == ours["peak_memory_gb"] / theirs["peak_memory_gb"]


def test_gradients_equal_trls(capsys):
    pytest.importorskip("trl")
    run_script("benchmarks/gradients_against_trl.py")  # it fails on a difference over 1e-5
    lines = capsys.readouterr().out.splitlines()[-8:]
    assert all(float(line.split()[-2]) < 1e-5 and line.split()[-1] != "0%" for line in lines)
