"""Compare each algorithm's gradient with that of TRL's trainers, on the same samples.

    pip install -e ".[trl]"
    python benchmarks/gradients_against_trl.py

grpo_custom.py makes one step of two updates on a tiny Llama, as users run it. TRL is handed the
same samples and reward function, and at the same weights computes its own advantages and loss.
The second update is compared too, as only there do ratios leave 1, clips bind and KL act.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import trierl
from trierl import Sample
from trierl.cli.parser import Parser
from trierl.core.extras import require
from trierl.model.presets import character_tokenizer

PROMPTS, GROUP, LIMIT, TOLERANCE = 4, 4, 8, 1e-5
DAPO = {"loss_type": "dapo", "epsilon_high": 0.28}
DAPO_FLAGS = "--algorithm dapo --resample_rounds 0 --overlong_share 0"
GSPO = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
Case = tuple[str, dict[str, Any]]  # our flags, and TRL's settings
CASES: dict[str, Case] = {
    "grpo": ("--algorithm grpo", {"loss_type": "grpo"}),
    "grpo, KL 0.1": ("--algorithm grpo --kl_coef 0.1", {"loss_type": "grpo", "beta": 0.1}),
    "dr_grpo": ("--algorithm dr_grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": (DAPO_FLAGS, DAPO),
    "dapo, masked": (
        f"{DAPO_FLAGS} --mask_truncated",
        {**DAPO, "mask_truncated_completions": True},
    ),
    "gspo": ("--algorithm gspo", {"loss_type": "grpo", **GSPO}),
    "cispo": ("--algorithm cispo --clip_high 0.1", {"loss_type": "cispo", "epsilon_high": 1.1}),
    "rloo": ("--algorithm rloo", {}),
}


class Differences(NamedTuple):
    """How far each update's gradient is from TRL's, relative to the norm of TRL's."""

    first: float
    second: float
    clipped_share: float  # of our trained tokens


def reward(completion_ids: list[list[int]], **unused: Any) -> list[float | None]:
    """Arbitrary, so that every sample has its own advantage, and now and then None."""
    return [None if ids[0] % 9 == 0 else sum(ids) % 7 / 7 for ids in completion_ids]


def write_start(folder: Path) -> None:
    """A model that often stops, so that lengths differ and some are cut off."""
    torch.manual_seed(0)
    tokenizer = character_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    shape = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    tokens = {"vocab_size": 257, "eos_token_id": 256, "bos_token_id": None}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", **shape, **tokens, initializer_range=0.1)
    )
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 2
        model.lm_head.weight[256, 0] = 1.0
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "rows.txt").write_text("\n".join("ab" * n for n in range(1, 11)))


def run_ours(folder: Path, options: str) -> tuple[list[Sample], list[tuple[Any, Tensor]], float]:
    """The step's samples, each update's weights and gradient, and the share of clipped tokens."""
    samples: list[Sample] = []
    updates = []
    real_collect, real_step = trierl.Collector.collect, trierl.Optimizer.step

    def collect(*args: Any, **kwargs: Any) -> trierl.Trajectories:
        trajectories = real_collect(*args, **kwargs)
        samples.extend(trajectories.samples)
        return trajectories

    def step(optimizer: trierl.Optimizer, learning_rate: float) -> float:
        model = optimizer.policy.model
        updates.append(({k: v.clone() for k, v in model.state_dict().items()}, gradient_of(model)))
        return real_step(optimizer, learning_rate)

    script = str(trierl.bundled("grpo_custom.py"))
    settings = (
        f"--max_steps 1 --ppo_epochs 2 --batch_size {PROMPTS} --num_samples_per_prompt {GROUP} "
        f"--max_new_tokens {LIMIT} --learning_rate 3e-3 --token_budget 40 --eval_interval 0 "
        f"--test_limit 0 --device cpu --report_to none --overwrite {options}"
    )
    paths = {"model_name": "model", "data": "rows.txt", "output_dir": "run"}
    argv = [script, *settings.split(), f"--reward={__file__}:reward"]
    argv += [f"--{flag}={folder / name}" for flag, name in paths.items()]
    with (
        patch("sys.argv", argv),
        patch("trierl.Collector.collect", collect),
        patch("trierl.Optimizer.step", step),
    ):
        runpy.run_path(script, run_name="__main__")
    metrics = json.loads((folder / "run/metrics.jsonl").read_text())
    return samples, updates, metrics["train/clip_fraction"]


def gradient_of(model: torch.nn.Module) -> Tensor:
    return torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None])


def trl_gradients(
    folder: Path, name: str, settings: dict[str, Any], samples: list[Sample], weights: list[Any]
) -> list[Tensor]:
    import trl
    from datasets import Dataset

    kind, tokenizer = (
        "RLOO" if name == "rloo" else "GRPO",
        AutoTokenizer.from_pretrained(folder / "model"),
    )
    common = {
        "output_dir": str(folder / "trl"),
        "per_device_train_batch_size": PROMPTS * GROUP,
        "num_generations": GROUP,
        "num_iterations": 2,
        "max_completion_length": LIMIT,
        "beta": 0.0,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
    }
    rows = [{"prompt": tokenizer.decode(list(sample.prompt_ids))} for sample in samples]
    trainer = getattr(trl, f"{kind}Trainer")(
        model=AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32),
        processing_class=tokenizer,
        reward_funcs=reward,
        args=getattr(trl, f"{kind}Config")(**{**common, **settings}),
        train_dataset=Dataset.from_list(rows),
    )
    completions = [list(sample.completion_ids) for sample in samples]
    trainer._generate_single_turn = lambda *_: (
        completions if kind == "RLOO" else (completions, None, None)
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions(rows)
    gradients = []
    for state in weights:
        trainer.model.load_state_dict(state)
        trainer.model.zero_grad()
        trainer.compute_loss(trainer.model, inputs).backward()
        gradients.append(gradient_of(trainer.model))
    return gradients


def compare(cases: dict[str, Case]) -> dict[str, Differences]:
    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_start(folder)
        for name, (options, settings) in cases.items():
            samples, updates, clipped_share = run_ours(folder, options)
            theirs = trl_gradients(folder, name, settings, samples, [state for state, _ in updates])
            first, second = (
                ((ours - trls).norm() / trls.norm()).item()
                for (_, ours), trls in zip(updates, theirs, strict=True)
            )
            results[name] = Differences(first, second, clipped_share)
    return results


def main() -> None:
    Parser(__doc__).parse_args()
    require("trl", "this comparison")
    results = compare(CASES)
    print("norm of the gradients' difference, over the norm of TRL's")
    print(f"{'':14}{'first update':>14}{'second update':>15}{'clipped':>9}")
    for name, result in results.items():
        print(f"{name:14}{result.first:14.1e}{result.second:15.1e}{result.clipped_share:9.0%}")
    worst = torch.tensor([[x.first, x.second] for x in results.values()]).max().item()
    if not worst <= TOLERANCE:  # so a NaN fails too
        raise trierl.UserError(f"a gradient differs from TRL's by {worst:.1e}")


if __name__ == "__main__":
    trierl.run_script(main)
