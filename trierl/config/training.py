"""Settings of any training run."""

from dataclasses import dataclass, field
from typing import ClassVar

from trierl.config.fields import (
    NOT_A_FLAG,
    BaseConfig,
    at_least,
    flag,
    fraction,
    non_negative,
    positive,
    ranged,
)
from trierl.config.inputs import DataConfig, MixtureConfig, ModelConfig

_beta = ranged(float, "a number of at least 0 and below 1", lambda value: 0 <= value < 1)


# fmt: off
@dataclass(frozen=True)
class LoRAConfig(BaseConfig):
    """LoRA and memory"""

    # The default of --learning_rate under LoRA: adapters start at zero, and need larger steps.
    lora_learning_rate: ClassVar[float | None] = None
    learns_from_rewards: ClassVar[bool] = True  # if not, equal rewards are no cause for a warning

    lora_rank: int = flag(
        0, "train LoRA adapters of this rank; 0 trains every weight", at_least(0), fixed=True)
    lora_alpha: float | None = flag(
        None, "adapters are scaled by alpha / rank", positive, unset="2 x rank", fixed=True)
    lora_targets: list[str] = flag(
        [], "names of the layers to adapt", unset="every linear layer but the output", fixed=True)
    continue_adapter: bool = flag(
        True, "when the start is an adapter folder of the same shape, train that adapter further; "
        "otherwise it is merged, under a new one", fixed=True)
    gradient_checkpointing: bool | None = flag(
        None, "save memory by running each layer again in the backward pass",
        unset="only if the update would not fit without it")


@dataclass(frozen=True)
class OptimizerConfig(BaseConfig):
    """Optimization"""

    batch_size: int = flag(16, "prompts per step", at_least(1))
    rows_per_image: int = flag(
        1, "put up to this many rows about one image in a step together, so that they share its "
        "tokens", at_least(1))
    train_limit: int | None = flag(
        None, "train on only this many of the training rows", at_least(1), unset="all", fixed=True)
    learning_rate: float = flag(1e-5, "peak learning rate", positive)
    lr_schedule: str = flag(
        "cosine", "learning rate after the warm-up", ["cosine", "linear", "constant"])
    num_epochs: int | None = flag(
        None, "passes over the training rows", at_least(1), unset="as --max_steps takes, else 1")
    max_steps: int | None = flag(None, "number of steps", at_least(1), unset="from --num_epochs")
    warmup_steps: int = flag(0, "steps of linear learning-rate warm-up", at_least(0))
    grad_clip: float = flag(1.0, "largest gradient norm; 0 is no limit", non_negative)
    weight_decay: float = flag(0.01, "AdamW's weight decay", non_negative)
    adam_beta1: float = flag(0.9, "AdamW's decay rate of the mean gradient", _beta)
    adam_beta2: float = flag(0.999, "AdamW's decay rate of the mean squared gradient", _beta)
    adam_epsilon: float = flag(1e-8, "AdamW's epsilon", positive)


_SWITCH = {"action": "store_true"}


@dataclass(frozen=True)
class RunConfig(BaseConfig):
    """Checkpoints, evaluation and logs"""

    output_dir: str = flag(
        None, "the run folder", unset="checkpoints/SCRIPT, numbered if that is taken")
    check: bool = flag(
        False, "check the data and the model, print the memory plan, and stop", options=_SWITCH)
    resume: bool = flag(
        False, "continue the run in --output_dir, with its saved flags", options=_SWITCH)
    overwrite: bool = flag(
        False, "replace an earlier run in --output_dir, and --save_path", options=_SWITCH)
    save_interval: int = flag(
        100, "steps between checkpoints; 0 saves only at the end", at_least(0))
    keep_checkpoints: int = flag(2, "how many of the latest checkpoints to keep", at_least(1))
    save_path: str | None = flag(
        None, "also write the weights to this file at each save, as a raw state dict")
    save_dtype: str = flag(
        "fp32", "precision of best/ and final/; bf16 halves their size, and rounds away small "
        "updates", ["fp32", "bf16", "fp16"])
    best_metric: str = flag(
        "accuracy", "the dev score that chooses best/: accuracy, reward, or one --reward's name")
    log_samples: str = flag(
        "first", "which of a step's groups go to samples.jsonl", ["first", "all"])
    eval_interval: int = flag(
        100, "steps between evaluations on dev rows, which choose best/; 0 is never", at_least(0))
    eval_limit: int = flag(256, "dev rows in each evaluation", at_least(1))
    stop_at_accuracy: float | None = flag(
        None, "end the run once dev accuracy reaches this", fraction, unset="never")
    report_to: str = flag(
        "wandb", "where metrics go besides metrics.jsonl; wandb is skipped unless you are logged "
        "in", ["wandb", "tensorboard", "none"])
    wandb_project: str = flag("trierl", "wandb project")
    wandb_run_name: str | None = flag(None, "wandb run name", unset="the run folder's name")
# fmt: on


@dataclass(frozen=True)
class TrainConfig(DataConfig, MixtureConfig, ModelConfig, LoRAConfig, OptimizerConfig, RunConfig):
    """Everything that supervised training needs"""

    main_flags = (
        *("task", "data", "sft_model_path", "model_name", "reward", "algorithm", "lora_rank"),
        *("tools", "environment"),
        *("max_steps", "batch_size", "num_samples_per_prompt", "max_new_tokens", "learning_rate"),
        *("output_dir", "check", "resume"),
    )

    script: str = field(default="", compare=False, metadata=NOT_A_FLAG)  # its file's name

    @property
    def starting_model(self) -> str:
        return str(self.model_name)

    @property
    def token_limit(self) -> int:
        """`max_new_tokens`, once `trierl.setup` has settled it."""
        assert self.max_new_tokens, "use the config that trierl.setup returns"
        return self.max_new_tokens
