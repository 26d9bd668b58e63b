"""What the curriculum, replay, critic and reflection each add to ppo_taxi.py, at a small budget.

    python sft_train.py --task taxi --output_dir checkpoints/taxi_sft
    python sft_train.py --task taxi --role reflection --max_steps 400 \\
        --output_dir checkpoints/mirror
    python benchmarks/taxi_ablation.py checkpoints/taxi_sft checkpoints/mirror

Each run's last model plays whole trips from the test starts, which choose nothing.
"""

import json
import runpy
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least

BARE = {"curriculum": "off", "replay_size": 0, "critic": "off"}


def run(script: str, *words: str) -> str:
    path, printed = str(trierl.bundled(script)), StringIO()
    with (
        patch.object(sys, "argv", [path, *words]),
        redirect_stdout(printed),
        redirect_stderr(StringIO()),
    ):
        runpy.run_path(path, run_name="__main__")
    return printed.getvalue()


def train_and_score(settings: dict[str, object]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"eval_interval": 0, "save_interval": 0, "report_to": "none", "output_dir": folder}
        config = Path(folder) / "config.yaml"
        config.write_text(json.dumps({**settings, **quiet}))  # JSON is YAML
        run("ppo_taxi.py", "--config", str(config))
        return json.loads(run("eval.py", folder, "--json"))


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("sft_model_path")
    add("reflect_model_path")
    add("--seeds", nargs="+", type=at_least(0), default=[0, 1, 2], help="of the RL runs")
    add("--max_steps", type=at_least(8), default=40, help="of each run")
    add("--batch_size", type=at_least(1), default=32, help="episodes per step")
    add("--only", nargs="+", help="names of the rows to run (default: all)")
    args = parser.parse_args()
    parts: dict[str, dict[str, object]] = {
        "curriculum": {"curriculum": "success"},
        "replay": {"replay_size": 50},
        "critic": {"critic": "shared"},
        "reflection": {"reflect_model_path": args.reflect_model_path},
    }
    everything = {flag: x for part in parts.values() for flag, x in part.items()}
    common = {name: getattr(args, name) for name in ("sft_model_path", "max_steps", "batch_size")}
    by_step: dict[str, object] = {
        "curriculum": "steps",
        "stage_steps": [args.max_steps // n + 1 for n in (8, 4)],
    }
    for name, added in {"none": {}, "by_step": by_step, **parts, "all": everything}.items():
        if name in (args.only or [name]):
            results = [train_and_score({**common, **BARE, **added, "seed": x}) for x in args.seeds]
            cells = []
            for key in ("accuracy", "sampled_accuracy"):
                each = ", ".join(f"{100 * result[key]:.0f}" for result in results)
                cells.append(f"{key} {100 * fmean(result[key] for result in results):.0f} ({each})")
            print(f"{name:12}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    trierl.run_script(main)
