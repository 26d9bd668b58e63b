"""Time whole GRPO steps here and in TRL's GRPOTrainer, from one checkpoint and the same prompts.

    pip install -e ".[trl]"
    python benchmarks/against_trl.py --sft_model_path checkpoints/sft --json
    python benchmarks/against_trl.py --shape long_completion --precision fp32
    python benchmarks/against_trl.py --shape images
    python benchmarks/against_trl.py --shape maths --checkout ../trierl-release
    python benchmarks/against_trl.py --shape balanced --random_weights Qwen3.5-0.8B --layers 4

A step samples 8 completions of each prompt, scores them and updates. Each side is timed in every
precision that the hardware has, and keeps its faster one, unless --precision names one. Our side is
grpo_name_reversal.py as users run it. It also runs with --packing none, and with samples of zero
advantage kept in, to show where the gain comes from.

With --shape images, each prompt has a new picture, and both sides train LoRA on the language model.
With --shape maths, a chat model answers word problems and stops by itself, also under LoRA.
"""

import json
import math
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import torch
import workloads
from measuring import (
    SCRIPT,
    Result,
    Trial,
    drop_our_environment,
    matrix_rate,
    measure,
    run_checkout,
    run_command,
    run_trierl,
    table,
)
from workloads import GROUP, LEARNING_RATE, SHAPES

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least
from trierl.core.extras import require
from trierl.engine.cpu_linear import has_bf16
from trierl.engine.layers import language_model
from trierl.engine.precision import DTYPES
from trierl.model.devices import choose_device, choose_precision
from trierl.run.order import order_of

SFT_FLAGS = ["--max_steps", "400", "--learning_rate", "2e-4", "--eval_interval", "0"]
# The fastest that were found on a CPU; see docs/results.md.
TRL_MICRO_BATCH = {
    "names": 128,
    "long_prompt": 2,
    "balanced": 4,
    "long_completion": 2,
    "maths": 2,
    "images": 8,
}
TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolVLM-256M-Instruct"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parse_flags() -> Namespace:
    parser = Parser(__doc__)
    add, count = parser.add_argument, at_least(1)
    lengths = [f"{name} {x.prompt_tokens}/{x.completion_tokens}" for name, x in SHAPES.items()]
    add("--shape", choices=SHAPES, default="names", help=f"tokens in/out: {', '.join(lengths)}")
    add("--sft_model_path", help="the checkpoint (default: --model_name, after SFT for names)")
    add(
        "--model_name",
        help="hub id, folder or preset (default: SmolLM2-135M[-Instruct], or SmolVLM-256M)",
    )
    add("--max_image_tokens", type=at_least(0), default=64, help="0 is the processor's own tiling")
    sizes = [*workloads.MODELS, *workloads.HYBRIDS, workloads.VISION_MODEL]
    add("--random_weights", choices=sizes, help="a model of these sizes, in place of --model_name")
    add("--layers", type=count, help="of that model to keep; its vocabulary shrinks in proportion")
    add("--data", help="names (default: the checkpoint's, else the bundled ones)")
    add(
        "--batch_size",
        type=count,
        help="prompts per step (default: 16 for names, 8 for maths and images, else 2)",
    )
    add("--precision", choices=["best", "fp32", "bf16"], default="best", help="of both sides")
    add("--steps", type=count, default=3, help="timed steps")
    add("--warmup_steps", type=at_least(0), default=1, help="steps before those, not timed")
    add("--trl_micro_batch", type=count, help="samples per backward pass (default: its fastest)")
    add("--trl_cache", choices=["dynamic", "static"], default="static", help="of its `generate`")
    add("--checkout", type=Path, help="another checkout of trierl, to time as a further side")
    add("--kernels", choices=["auto", "fused", "plain"], default="auto", help="of our side")
    add("--no_trl", action="store_true", help="leave TRL out, as it takes the longest")
    add("--no_breakdown", action="store_true", help="run only our default and TRL")
    has_cuda = torch.cuda.is_available()
    add("--device", default="cuda" if has_cuda else "cpu", choices=["cpu", "cuda"], help="of both")
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    has_images = SHAPES[args.shape].has_images
    usual = {"images": VISION_MODEL, "maths": CHAT_MODEL}.get(args.shape, TEXT_MODEL)
    args.model_name = args.model_name or usual
    if args.checkout and not (args.checkout / SCRIPT).is_file():
        raise trierl.UserError(f"--checkout {args.checkout}: it has no {SCRIPT}")
    if args.checkout and args.random_weights:
        raise trierl.UserError("--checkout needs a model's weights: drop --random_weights")
    if args.random_weights and has_images != (args.random_weights == workloads.VISION_MODEL):
        raise trierl.UserError(
            f"--shape images goes with --random_weights {workloads.VISION_MODEL}"
        )
    if args.layers and not args.random_weights:
        raise trierl.UserError("--layers needs --random_weights")
    if args.random_weights and (args.shape in ("names", "maths") or args.sft_model_path):
        raise trierl.UserError(
            "--random_weights needs a --shape other than names and maths, and no checkpoint"
        )
    return args


def adapter_for(model: Any, rank: int) -> Any:
    """The layers and the scale of our --lora_rank."""
    from peft import LoraConfig

    own = set(language_model(model).modules()) - {model.get_output_embeddings()}
    names = [name for name, x in model.named_modules() if x in own and type(x) is torch.nn.Linear]
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names, task_type="CAUSAL_LM")


def trl_row(task: trierl.Task, row: trierl.Row) -> dict[str, Any]:
    prompt = task.prompt(row)
    if isinstance(prompt, str) or isinstance(prompt[0]["content"], str):
        return {"prompt": prompt, "row": row}
    picture, text = prompt[0]["content"]
    messages = [{"role": "user", "content": text["text"]}]
    return {"prompt": messages, "image": trierl.open_image(picture), "row": row}


def run_trl(
    trial: Trial, *, micro_batch: int, callbacks: tuple = (), data_seed: int = 0, **options: Any
) -> Result:
    from datasets import Dataset
    from transformers import AutoProcessor, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    drop_our_environment()
    shape, task, model = trial.shape, trierl.load_task(trial.task), trial.folder / "model"
    train = trierl.load_splits(task, str(trial.folder / "rows.json")).train
    steps = range(1, trial.all_steps + 1)
    order = order_of(task, train, seed=data_seed)
    take = partial(order.rows_for_step, shape.prompts, full_batches=False)
    rows = [row for step in steps for row in take(step)]
    rewards: list[float] = []
    lengths: list[float] = []
    step_ends: list[float] = []
    phases: dict[str, list[float]] = {"sample": [], "reward": []}

    def now() -> float:
        if trial.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(phase: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start, result = now(), work(*args, **kwargs)
            phases[phase].append(now() - start)
            return result

        return run

    def reward(completions: list[Any], row: list[trierl.Row], **others: Any) -> list[float]:
        lengths.append(fmean(map(len, others["completion_ids"])))
        texts = [x if isinstance(x, str) else x[0]["content"] for x in completions]
        scores = [task.reward(*pair) for pair in zip(row, texts, strict=True)]
        rewards.append(fmean(scores))
        return scores

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step % shape.passes == 0:  # TRL counts each pass as a step
                step_ends.append(now())

        on_train_begin = on_step_end

    settings = partial(
        GRPOConfig,
        output_dir=str(trial.folder / "trl"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=shape.prompts * GROUP // micro_batch,
        num_generations=GROUP,
        num_iterations=shape.passes,
        max_steps=trial.all_steps * shape.passes,
        max_completion_length=shape.completion_tokens,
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
        bf16=trial.precision == "bf16",
        fp16=trial.precision == "fp16",
        use_cpu=trial.device == "cpu",
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    # Frozen weights are in the precision of compute, as ours are.
    dtype = DTYPES[trial.precision] if trial.lora_rank else torch.float32
    policy = trial.model_class.from_pretrained(model, dtype=dtype)
    reader = AutoProcessor if shape.has_images else AutoTokenizer
    trainer = GRPOTrainer(
        model=policy,
        peft_config=adapter_for(policy, trial.lora_rank) if trial.lora_rank else None,
        processing_class=reader.from_pretrained(model, padding_side="left"),
        reward_funcs=timed("reward", reward),
        args=settings(**options),
        train_dataset=Dataset.from_list([trl_row(task, row) for row in rows]),
        callbacks=[Clock(), *callbacks],
    )
    trainer._generate = timed("sample", trainer._generate)
    trainer.train()
    seconds = torch.tensor(step_ends, dtype=torch.float64).diff().tolist()
    phases["update"] = [a - b - c for a, b, c in zip(seconds, *phases.values(), strict=True)]
    return {"seconds": seconds, "phases": phases, "rewards": rewards, "completion_lengths": lengths}


def make_sft(args: Namespace, folder: Path) -> str:
    """Without SFT nearly every reward is 0, and we would skip nearly all of the update."""
    where = [f"--model_name={args.model_name}", f"--output_dir={folder}", "--report_to=none"]
    where += [f"--data={args.data}"] if args.data else []
    run_command(trierl.bundled("sft_train.py"), *SFT_FLAGS, *where, f"--device={args.device}")
    return str(folder)


def prepare_trial(args: Namespace, folder: Path) -> Trial:
    shape = replace(SHAPES[args.shape], prompts=args.batch_size or SHAPES[args.shape].prompts)
    if args.shape == "names":
        source = args.sft_model_path or make_sft(args, folder / "sft")
        # Names that SFT has seen would give more groups that are all right, which only we skip.
        workloads.write_names(folder, source, "test", args.model_name, args.data)
    elif args.random_weights:
        config = workloads.shortened_config(args.random_weights, args.layers)
        workloads.write_random_workload(folder, config, shape)
    else:
        source = args.sft_model_path or args.model_name
        limit = args.max_image_tokens if shape.has_images else 0
        policy = trierl.load_policy(
            source, model_name=args.model_name, device="cpu", max_image_tokens=limit or None
        )
        parts = folder, policy.model, policy.tokenizer, shape
        if shape.stops_itself:
            workloads.write_word_problems(*parts)
        else:
            workloads.write_workload(*parts, policy.processor_files)
    task = "name_reversal" if args.shape == "names" else workloads.__file__
    how = args.device, args.steps, args.warmup_steps
    rank = workloads.LORA_RANK if shape.has_images or shape.stops_itself else 0
    return Trial(
        folder, task, shape, *how, random_weights=bool(args.random_weights), lora_rank=rank
    )


def precisions_to_try(args: Namespace) -> list[str]:
    if args.precision != "best":
        return [args.precision]
    if args.device == "cuda":
        return [choose_precision("auto", torch.device("cuda")), "fp32"]
    return ["bf16", "fp32"] if has_bf16() else ["fp32"]


def fastest(side: Callable[..., Result], trials: list[Trial], **options: Any) -> Result:
    results = [measure(side, trial, **options) for trial in trials]
    tried = {result["precision"]: result["seconds_per_step"] for result in results}
    return {**min(results, key=itemgetter("seconds_per_step")), "seconds_by_precision": tried}


def processor(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name", "a CPU")
    return f"{name}, {torch.get_num_threads()} threads, {'with' if has_bf16() else 'no'} bf16"


def compare(args: Namespace, trial: Trial, micro_batch: int) -> tuple[Result, dict[str, Result]]:
    """The ratios, and each side's own figures."""
    trials = [replace(trial, precision=precision) for precision in precisions_to_try(args)]
    options = {} if args.kernels == "auto" else {"flags": [f"--kernels={args.kernels}"]}
    ours = fastest(run_trierl, trials, **options)
    trial = replace(trial, precision=ours["precision"])
    rate = matrix_rate(trial.device, trial.precision)
    sides, seconds, ratios = {"trierl": ours}, ours["seconds_per_step"], {"matrix_gflops": rate}
    if args.checkout:
        other = sides["checkout"] = fastest(run_checkout, trials, checkout=args.checkout.resolve())
        ratios["speedup_over_checkout"] = other["seconds_per_step"] / seconds
    if not args.no_trl:
        how = {"micro_batch": micro_batch, "cache_implementation": args.trl_cache}
        trl = sides["trl"] = fastest(run_trl, trials, **how)
        ratios["speedup"] = trl["seconds_per_step"] / seconds
        ratios["memory_ratio"] = ours["peak_memory_gb"] / trl["peak_memory_gb"]
    if not trial.shape.has_images:  # the count leaves out a tower
        ratios["share_of_matrix_rate"] = trial.mean(ours["needed_gflop"]) / seconds / rate
    if not args.no_breakdown:
        sides["packing_none"] = measure(run_trierl, trial, flags=["--packing=none"])
        if any(ours["no_signal_share"]):  # or else it would be the same run
            sides["no_skipping"] = measure(run_trierl, trial, skip=False, **options)
        ratios["gain_from_sharing"] = sides["packing_none"]["seconds_per_step"] / seconds
        ratios["gain_from_skipping"] = sides.get("no_skipping", ours)["seconds_per_step"] / seconds
    return ratios, sides


def main() -> None:
    args = parse_flags()
    if not args.no_trl:
        require("trl", "this benchmark")
    choose_device(args.device)
    samples = (args.batch_size or SHAPES[args.shape].prompts) * GROUP
    tuned = samples if args.device == "cuda" else math.gcd(samples, TRL_MICRO_BATCH[args.shape])
    micro_batch = args.trl_micro_batch or tuned
    if samples % micro_batch:
        raise trierl.UserError(f"--trl_micro_batch must divide a step's {samples} samples")
    with tempfile.TemporaryDirectory() as folder:
        trial = prepare_trial(args, Path(folder))
        ratios, sides = compare(args, trial, micro_batch)
    if args.json:
        packages = ["torch", "transformers"] + ["trl"] * (not args.no_trl)
        setting = {
            "shape": {"name": args.shape, **asdict(trial.shape)},
            "random_weights": args.random_weights,
            "layers": args.layers,
            "trl_micro_batch": micro_batch,
            "device": args.device,
            "processor": processor(args.device),
            "threads": torch.get_num_threads(),
            "versions": {package: version(package) for package in packages},
        }
        print(json.dumps({**ratios, **sides, **setting}))
    else:
        print(f"{processor(args.device)}\n{table(sides, ratios)}")


if __name__ == "__main__":
    trierl.run_script(main)
