"""Run the GPU tests, and time GRPO steps against `generate` plus a plain padded update.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --layers 1 --batch_size 2 --steps 1   # only to try it

It needs no network: the model is of SmolLM2-135M's size, with random weights. So samples share
their prompts and nothing else, and all run to their length limit. No advantage is zero.
"""

import copy
import json
import os
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import torch
import transformers
import workloads
from measuring import Result, Trial, measure, run_command, run_trierl, table
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from workloads import GROUP, LEARNING_RATE, SHAPES

import trierl
from trierl import flags
from trierl.core.extras import require
from trierl.model.loading import choose_device
from trierl.model.policy import ATTENTION_KERNELS
from trierl.training.order import rows_for_step

SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
TESTS = Path(__file__).resolve().parents[1] / "tests"


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--device", default="cuda", choices=["cuda", "cpu"], help="cpu skips the GPU tests")
    add("--shape", nargs="+", choices=SHAPES, default=["names", "long_completion"], help="to time")
    add("--batch_size", type=count, default=16, help="prompts per step")
    add("--steps", type=count, help="timed steps (default: 10 for names, else 2)")
    add("--warmup_steps", type=flags.at_least(0), default=2, help="steps before those, not timed")
    add("--layers", type=count, default=30, help="of the model")
    add("--vocabulary", type=flags.at_least(100), default=49152, help="of the model")
    add("--only", choices=["tests", "benchmark"], help="(default: both)")
    add("--json", action="store_true", help="print one JSON object")
    return parser.parse_args()


def word_tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """Each token is a space and a made-up word."""
    letters = str.maketrans("0123456789", "abcdefghij")
    words = {f" {number}".translate(letters): number for number in range(size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token=" a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(" [a-z]+"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def run_plain(trial: Trial) -> Result:
    """The same step with no trie: the same precision, kernels and fused AdamW, in one batch."""
    shape, device, task = trial.shape, torch.device(trial.device), workloads.TASK
    train = trierl.load_splits(task, str(trial.folder / "rows.json")).train
    tokenizer = transformers.AutoTokenizer.from_pretrained(trial.folder / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(trial.folder / "model")
    is_bf16, length = trial.precision == "bf16", shape.completion_tokens
    torch.nn.Module.to(model, device)
    old = copy.deepcopy(model).to(torch.bfloat16 if is_bf16 else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def update(ids: torch.Tensor, advantages: torch.Tensor) -> None:
        old_logprobs = None  # the first pass gives them
        for _ in range(shape.passes):
            with torch.autocast(device.type, torch.bfloat16, enabled=is_bf16):
                logits = model(ids[:, :-1], use_cache=False, logits_to_keep=length).logits
            logprobs = logits.float().log_softmax(-1).gather(2, ids[:, -length:, None])[:, :, 0]
            old_logprobs = logprobs.detach() if old_logprobs is None else old_logprobs
            ratio = (logprobs - old_logprobs).exp()
            (-torch.minimum(ratio * advantages, ratio.clamp(0.8, 2) * advantages)).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    clock = []
    with torch.nn.attention.sdpa_kernel(ATTENTION_KERNELS):
        for step in range(1, trial.all_steps + 1):
            start, rows = now(), rows_for_step(train, shape.prompts, 0, step)
            torch._foreach_copy_(
                [x.data for x in old.parameters()], [x.data for x in model.parameters()]
            )
            prompts = tokenizer(task.prompts(rows), return_tensors="pt").to(device)
            sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP}
            ids = old.generate(**prompts, **sampling, max_new_tokens=length)
            texts, sampled = tokenizer.batch_decode(ids[:, -length:].tolist()), now()
            rewards = torch.tensor([task.reward({}, text) for text in texts]).view(-1, GROUP)
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std() + 1e-4)
            scored = now()
            update(ids, advantages.view(-1, 1).to(device))
            clock.append([start, sampled, scored, now()])
    spans = torch.tensor(clock, dtype=torch.float64).diff()
    return {
        "seconds": spans.sum(1).tolist(),
        "phases": dict(zip(("sample", "reward", "update"), spans.T.tolist(), strict=True)),
        "prompt_tokens": ids.shape[1] - length,
        "completion_tokens": length,
    }


@contextmanager
def going_on(problems: list[str]) -> Iterator[None]:
    """Time on a GPU is dear, so a part that fails does not cost the rest."""
    try:
        yield
    except trierl.UserError as error:
        problems.append(str(error))


def compare(args: Namespace, name: str, folder: Path, problems: list[str]) -> dict[str, Result]:
    torch.manual_seed(0)
    shape = replace(SHAPES[name], prompts=args.batch_size)
    sizes = {"num_hidden_layers": args.layers, "vocab_size": args.vocabulary}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict({**SMOLLM2, **sizes}))
    workloads.write_workload(folder, model, word_tokenizer(args.vocabulary), shape)
    steps, precision = args.steps or (10 if name == "names" else 2), "fp32"
    if args.device == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
        precision = "bf16"
    trial = Trial(
        folder, workloads.__file__, shape, args.device, steps, args.warmup_steps, precision
    )
    sides = {"plain": measure(run_plain, trial)}
    sides["eager"] = measure(run_trierl, trial, flags=["--no-cuda_graphs"])
    if args.device == "cuda":
        with going_on(problems):
            replayed = measure(run_trierl, trial, flags=["--cuda_graphs"])
            if not replayed["used_graphs"]:
                raise trierl.UserError(f"{name} fell back from CUDA graphs")
            sides["graphs"] = replayed
    return sides


def main() -> None:
    args, start = parse_flags(), time.perf_counter()
    choose_device(args.device)
    problems: list[str] = []
    os.environ["HF_HUB_OFFLINE"] = "1"
    if args.only != "benchmark":
        require("pytest", "the GPU tests")
        workers = ["-n", "6"] if args.device == "cuda" and find_spec("xdist") else []
        chosen = "gpu" if args.device == "cuda" else "fixed_steps"
        with going_on(problems):
            run_command("-m", "pytest", TESTS, "-q", "--tb=short", "-k", chosen, *workers)
    results = {}
    for name in args.shape if args.only != "tests" else ():
        with tempfile.TemporaryDirectory() as folder:
            sides = compare(args, name, Path(folder), problems)
        seconds = {side: result["seconds_per_step"] for side, result in sides.items()}
        speedups = {f"speedup_{x}": seconds["plain"] / seconds[x] for x in [*sides][1:]}
        results[name] = {**speedups, **sides}
        if not args.json:
            print(name, table(sides, speedups), sep="\n", flush=True)
    about = {
        "device": torch.cuda.get_device_name() if args.device == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "minutes": round((time.perf_counter() - start) / 60, 1),
    }
    print(json.dumps({**results, **about}) if args.json else about)
    if problems:
        raise trierl.UserError("; ".join(problems))


if __name__ == "__main__":
    trierl.run_script(main)
