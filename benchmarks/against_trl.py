"""Time GRPO steps here and in TRL's GRPOTrainer, from one checkpoint, each in its own process.

    pip install -e ".[trl]"
    python benchmarks/against_trl.py --sft_model_path checkpoints/sft --json

A step samples 8 completions of each of 16 names, scores them, and makes 3 updates. Both sides
get the same names in the same order, in fp32. Our side is grpo_name_reversal.py, as users run it.
"""

import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from argparse import SUPPRESS, Namespace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import torch

import trierl
from trierl import flags
from trierl.core.run_folder import read_origin
from trierl.model.loading import choose_device
from trierl.training.run import rows_for_step

PROMPTS, GROUP, PASSES, MAX_NEW_TOKENS, LEARNING_RATE = 16, 8, 3, 10, 1e-5
SFT_FLAGS = ["--max_steps", "400", "--learning_rate", "2e-4", "--eval_interval", "0"]


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add(
        "--sft_model_path", help="the checkpoint (default: 400 SFT steps of --model_name, made now)"
    )
    add("--model_name", default="HuggingFaceTB/SmolLM2-135M", help="hub id, folder or preset")
    add("--data", help="names (default: the checkpoint's, else the bundled ones)")
    add("--steps", type=flags.at_least(1), default=3, help="timed steps")
    add("--warmup_steps", type=flags.at_least(0), default=1, help="steps before those, not timed")
    has_cuda = torch.cuda.is_available()
    add("--device", default="cuda" if has_cuda else "cpu", choices=["cpu", "cuda"], help="of both")
    add("--json", action="store_true", help="print one JSON object")
    add("--side", choices=["trierl", "trl"], help=SUPPRESS)
    add("--workdir", type=Path, help=SUPPRESS)
    return parser.parse_args()


def run_trierl(args: Namespace, steps: int) -> dict[str, list[float]]:
    script = str(trierl.bundled("grpo_name_reversal.py"))
    settings = {
        "sft_model_path": args.workdir / "model",
        "output_dir": args.workdir / "trierl",
        "data": args.data,
        "device": args.device,
        "precision": "fp32",
        "max_steps": steps,
        "batch_size": PROMPTS,
        "num_samples_per_prompt": GROUP,
        "ppo_epochs": PASSES,
        "max_new_tokens": MAX_NEW_TOKENS,
        "learning_rate": LEARNING_RATE,
        "eval_interval": 0,
        "report_to": "none",
    }
    sys.argv = [script, *(f"--{flag}={value}" for flag, value in settings.items())]
    runpy.run_path(script, run_name="__main__")
    lines = (args.workdir / "trierl/metrics.jsonl").read_text().splitlines()
    metrics = [json.loads(line) for line in lines]
    return {
        "seconds": [step["time/step"] for step in metrics],
        "rewards": [step["train/reward"] for step in metrics],
        "no_signal_share": [step["train/no_signal_share"] for step in metrics],  # these are not run
    }


def run_trl(args: Namespace, steps: int) -> dict[str, list[float]]:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    task = trierl.load_task("name_reversal")
    train = trierl.load_splits(task, args.data).train
    rows = [row for i in range(steps) for row in rows_for_step(train, PROMPTS, seed=0, step=i + 1)]
    rewards: list[float] = []
    clock: list[float] = []

    def reward(completions: list[str], name: list[str], **unused: Any) -> list[float]:
        scores = [task.reward({"name": n}, text) for n, text in zip(name, completions, strict=True)]
        rewards.append(fmean(scores))
        return scores

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step % PASSES == 0:  # TRL counts each pass as a step
                if not args.use_cpu:
                    torch.accelerator.synchronize()
                clock.append(time.perf_counter())

        on_train_begin = on_step_end

    config = GRPOConfig(
        output_dir=str(args.workdir / "trl"),
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        num_iterations=PASSES,
        max_steps=steps * PASSES,
        max_completion_length=MAX_NEW_TOKENS,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="cosine",
        weight_decay=0.01,
        epsilon=0.2,
        epsilon_high=1.0,
        loss_type="grpo",
        scale_rewards="batch",
        beta=0.0,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        disable_dropout=True,
        bf16=False,
        use_cpu=args.device == "cpu",
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(args.workdir / "model", dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(args.workdir / "model", padding_side="left"),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(
            [{"prompt": task.prompt(r), "name": r["name"]} for r in rows]
        ),
        callbacks=[Clock()],
    ).train()
    return {"seconds": torch.tensor(clock, dtype=torch.float64).diff().tolist(), "rewards": rewards}


def measure_side(args: Namespace) -> None:
    run = run_trierl if args.side == "trierl" else run_trl
    measured = run(args, args.warmup_steps + args.steps)
    if args.device == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    result = {
        "seconds_per_step": fmean(measured["seconds"][args.warmup_steps :]),
        "peak_memory_gb": peak_bytes / 1e9,
        **measured,
    }
    (args.workdir / f"{args.side}.json").write_text(json.dumps(result))


def run_process(*command: str | Path) -> None:
    # One GPU for both sides: TRL would spread over all that it sees.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": first_gpu}
    if subprocess.run([sys.executable, *command], stdout=sys.stderr, env=environment).returncode:
        raise trierl.UserError(f"{Path(command[0]).name} failed; its output is above")


def write_start(args: Namespace, workdir: Path) -> None:
    """Put the one checkpoint and the one split that both sides read in `workdir`."""
    source = args.sft_model_path
    if source is None:
        # Without SFT nearly every reward is 0, and we would skip nearly all of the update.
        source = str(workdir / "sft")
        where = [f"--model_name={args.model_name}", f"--output_dir={source}", "--report_to=none"]
        data = [f"--data={args.data}"] if args.data else []
        run_process(
            trierl.bundled("sft_train.py"), *SFT_FLAGS, *where, *data, f"--device={args.device}"
        )
    task, origin = trierl.load_task("name_reversal"), read_origin(source)
    splits = trierl.load_splits(task, args.data or origin.data, origin.split_seed or 0)
    (workdir / "names.json").write_text(json.dumps({"train": splits.train}))
    policy = trierl.load_policy(
        source, model_name=args.model_name, special_tokens=task.special_tokens, device="cpu"
    )
    policy.model.save_pretrained(workdir / "model")
    policy.tokenizer.save_pretrained(workdir / "model")


def main() -> None:
    args = parse_flags()
    if args.side:
        return measure_side(args)
    if not find_spec("trl"):
        raise trierl.UserError('this benchmark needs TRL: pip install -e ".[trl]"')
    device, sides = choose_device(args.device).type, {}
    with tempfile.TemporaryDirectory() as folder:
        workdir = Path(folder)
        write_start(args, workdir)
        shared = [f"--workdir={workdir}", f"--data={workdir / 'names.json'}", f"--device={device}"]
        shared += [f"--steps={args.steps}", f"--warmup_steps={args.warmup_steps}"]
        for side in ("trierl", "trl"):
            run_process(__file__, f"--side={side}", *shared)
            sides[side] = json.loads((workdir / f"{side}.json").read_text())
    ours, theirs = sides["trierl"], sides["trl"]
    speedup = theirs["seconds_per_step"] / ours["seconds_per_step"]
    memory_ratio = ours["peak_memory_gb"] / theirs["peak_memory_gb"]
    if args.json:
        versions = {package: version(package) for package in ("torch", "transformers", "trl")}
        setting = {"device": device, "threads": torch.get_num_threads(), "versions": versions}
        print(json.dumps({"speedup": speedup, "memory_ratio": memory_ratio, **sides, **setting}))
        return
    for side, result in sides.items():
        seconds, memory = result["seconds_per_step"], result["peak_memory_gb"]
        print(
            f"{side:7}{seconds:7.2f} s/step{memory:6.2f} GB  reward {fmean(result['rewards']):.2f}"
        )
    print(f"{speedup:.1f} times TRL's speed, in {memory_ratio:.2f} of its peak memory")


if __name__ == "__main__":
    trierl.run_script(main)
