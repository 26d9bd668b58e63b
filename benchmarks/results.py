"""Run the bundled tasks' recipes for a CPU. Stop it at any time: the same command resumes.

    python benchmarks/results.py demo taxi
    python benchmarks/results.py names --data names.txt --device cuda

A row is an SFT start, the RL runs from it, and a control: more SFT from that start, for as long as
the first RL run took. Dev rows choose each run's checkpoint, and the test rows are scored once.
"""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import trierl
from trierl.cli.launcher import DEMO_RL, DEMO_SFT, launch
from trierl.cli.parser import Parser
from trierl.config import at_least
from trierl.core.run_folder import RUN_FILE
from trierl.evaluation.report import format_table


@dataclass(frozen=True)
class Recipe:
    """Commands of `trierl`. In an RL run's, {teacher} is the teacher's folder."""

    sft: str  # or nothing, where RL starts from `base`
    rl: dict[str, str]
    control: str = ""  # it is given its start and its number of steps
    seeds: int = 3  # where a run takes under 15 minutes on two cores
    teacher: str = ""
    base: str = ""
    scoring: dict[str, Any] = field(default_factory=dict)  # flags of eval.py


EXAMPLES = shlex.quote(str(trierl.bundled("examples")))
STEADY = "--lr_schedule linear --adam_beta2 0.99"
TAXI = (
    "ppo_taxi --max_steps 300 --learning_rate 5e-4 --warmup_steps 5 --entropy_coef 0.1 "
    f"--clip_low 0.2 --clip_high 0.3 --replay_size 0 --eval_interval 10 {STEADY}"
)
GPT2 = "openai-community/gpt2"
WORD = (
    f"ppo_target_word --model_name {GPT2} --batch_size 32 --minibatch_size 16 --ppo_epochs 1 "
    "--learning_rate 2e-5 --max_steps 50 --eval_interval 0"
)
TOOLS = "sft_train --task tools --eval_limit 100 --max_new_tokens 14 --max_turns 5"
ROWS = {
    "names": Recipe(
        sft="sft_train --spell_answers --max_steps 400 --learning_rate 2e-4 "
        "--stop_at_accuracy 0.55 --eval_interval 10 --eval_limit 200",
        rl={"maxrl": f"grpo_name_reversal --config {EXAMPLES}/names_preset.yaml"},
        control="sft_train --learning_rate 1e-4 --warmup_steps 10",
        seeds=1,
        scoring={"num_samples": 0},
    ),
    "demo": Recipe(
        sft=DEMO_SFT,
        rl={
            "maxrl": DEMO_RL,
            "distill": f"{EXAMPLES}/distill.py --teacher {{teacher}} --max_steps 450 "
            f"--learning_rate 2e-3 --warmup_steps 20 {STEADY}",
        },
        control="sft_train --batch_size 32 --learning_rate 3e-3 --warmup_steps 20",
        teacher="sft_train --model_name gpt-micro --data bundled:data/names.txt --max_steps 1200 "
        "--batch_size 32 --learning_rate 2e-3 --warmup_steps 20",
        scoring={"num_samples": 0},
    ),
    "24game": Recipe(
        sft="sft_train --task 24game",
        rl={
            "ppo": "ppo_24game --max_steps 600 --ppo_epochs 1 --learning_rate 2e-4 "
            "--warmup_steps 10 --value_head_lr_scale 2"
        },
        control="sft_train --task 24game",
        seeds=1,
    ),
    "taxi": Recipe(
        sft="sft_train --task taxi --max_steps 50",
        rl={"curriculum": f"{TAXI} --curriculum steps --stage_steps 10 80", "plain": TAXI},
        control="sft_train --task taxi",
    ),
    "word": Recipe(
        sft="",
        base=GPT2,
        rl={"ppo": WORD, "baseline": f"{WORD} --algorithm baseline"},
        seeds=1,
        scoring={"limit": 400, "num_samples": 1, "top_k": 50, "reference": GPT2},
    ),
    "countdown": Recipe(
        sft="sft_train --task countdown --stop_at_accuracy 0.3 --eval_interval 50",
        rl={"grpo": f"grpo_countdown --config {EXAMPLES}/countdown_preset.yaml"},
        control="sft_train --task countdown",
        scoring={"max_new_tokens": 32},
    ),
    "tools": Recipe(
        sft=f"{TOOLS} --stop_at_accuracy 0.3 --eval_interval 25",
        rl={"grpo": f"grpo_tools --config {EXAMPLES}/tools_preset.yaml"},
        control=f"{TOOLS} --eval_interval 250",
        scoring={"limit": 500, "num_samples": 0},
    ),
}


def train(command: str, folder: Path, shared: list[str]) -> None:
    """A finished run is left as it is, and a stopped one goes on."""
    if (folder / "final").is_dir():
        return
    words = [*shlex.split(command), *shared, "--report_to", "none", "--output_dir", str(folder)]
    if (folder / RUN_FILE).is_file():
        words = [words[0], "--resume", "--output_dir", str(folder)]
    trierl.note(f"\n$ trierl {shlex.join(words)}")
    launch(words)


def step_seconds(folder: Path) -> list[float]:
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["time/step"] for line in lines]


def run_seed(recipe: Recipe, folder: Path, seed: int, shared: list[str]) -> None:
    start, shared = folder / f"sft-{seed}", [*shared, "--seed", str(seed)]
    if recipe.sft:
        train(recipe.sft, start, shared)
        shared += ["--sft_model_path", str(start)]
    for name, command in recipe.rl.items():
        command = command.replace("{teacher}", shlex.quote(str(folder / "teacher")))
        train(command, folder / f"{name}-{seed}", shared)


def run_controls(recipe: Recipe, folder: Path, seeds: list[int], shared: list[str]) -> None:
    """All take the same steps, so that they are one recipe."""
    seconds = fmean(sum(step_seconds(folder / f"{next(iter(recipe.rl))}-{x}")) for x in seeds)
    steps = round(seconds / fmean(y for x in seeds for y in step_seconds(folder / f"sft-{x}")))
    for seed in seeds:
        flags = ["--model_name", str(folder / f"sft-{seed}"), "--max_steps", str(max(1, steps))]
        flags += ["--seed", str(1000 + seed)]  # or it would repeat the start's batches
        train(recipe.control, folder / f"more_sft-{seed}", [*shared, *flags])


def record_or_check(folder: Path, seeds: list[int], shared: list[str]) -> None:
    """Finished runs are reused, so a folder keeps the seeds and flags that it began with."""
    path, given = folder / "command.txt", shlex.join(["--seeds", *map(str, seeds), *shared])
    first = path.read_text() if path.exists() else given
    if first != given:
        raise trierl.UserError(
            f"{folder} was begun with {first}: give those, or a new --output_dir"
        )
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(given)


def run_row(recipe: Recipe, folder: Path, seeds: list[int], shared: list[str]) -> str:
    record_or_check(folder, seeds, shared)
    if recipe.teacher:
        train(recipe.teacher, folder / "teacher", shared)
    for seed in seeds:
        run_seed(recipe, folder, seed, shared)
    if recipe.control:
        run_controls(recipe, folder, seeds, shared)
    names = ["sft"] * bool(recipe.sft) + [*recipe.rl] + ["more_sft"] * bool(recipe.control)
    runs = {name: [folder / f"{name}-{seed}" for seed in seeds] for name in names}
    runs |= {"teacher": [folder / "teacher"]} if recipe.teacher else {}
    scored = [recipe.base] * bool(recipe.base) + [str(x) for own in runs.values() for x in own]
    summaries = trierl.evaluate(scored, **recipe.scoring)
    (folder / "scores.json").write_text(json.dumps(summaries, indent=1))
    minutes = (
        f"{x} {fmean(sum(step_seconds(y)) for y in own) / 60:.1f}" for x, own in runs.items()
    )
    return f"{format_table(summaries)}\n\nminutes in training steps, a run: {', '.join(minutes)}"


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("rows", nargs="+", choices=ROWS)
    add("--seeds", nargs="+", type=at_least(0), help="default: 0 1 2, or 0 for a long row")
    add("--output_dir", default="checkpoints/results", help="it gets a folder for each row")
    add("--data", help="in place of the task's own rows")
    add("--device", help="for training")
    args = parser.parse_args()
    given = {"--data": args.data, "--device": args.device}
    shared = [word for flag, value in given.items() if value for word in (flag, value)]
    for name in args.rows:
        seeds = sorted(set(args.seeds or range(ROWS[name].seeds)))
        table = run_row(ROWS[name], Path(args.output_dir, name), seeds, shared)
        print(f"\n{name}\n{table}", flush=True)


if __name__ == "__main__":
    trierl.run_script(main)
