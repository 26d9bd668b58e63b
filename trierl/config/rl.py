"""Settings of RL runs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from trierl.config.fields import (
    BaseConfig,
    at_least,
    flag,
    fraction,
    non_negative,
    positive,
    ranged,
)
from trierl.config.inputs import ReflectionConfig, RewardConfig, SamplingConfig
from trierl.config.training import TrainConfig
from trierl.core.algorithms import ALGORITHMS, Algorithm
from trierl.core.errors import UserError

_setting = partial(flag, None, unset="the algorithm's own")


# fmt: off
@dataclass(frozen=True)
class WorkerConfig(BaseConfig):
    """Asynchronous rollouts, in a worker process"""

    max_staleness: int = flag(
        0, "let a worker sample this many steps ahead of training; 0 samples and trains in turn",
        ranged(int, "a whole number from 0 to 64", lambda value: 0 <= value <= 64))
    max_behaviour_weight: float = flag(
        5.0, "do not train on a stale token that has become this many times as likely",
        ranged(float, "a number above 1", lambda value: value > 1))
    rollout_device: str | None = flag(None, "the worker's device", unset="--device")
    rollout_timeout: float = flag(
        3600.0, "seconds to wait for the worker before the run saves and stops", positive)

    @property
    def has_worker(self) -> bool:
        return bool(self.max_staleness or self.rollout_device)


@dataclass(frozen=True)
class RLConfig(TrainConfig, SamplingConfig, RewardConfig, WorkerConfig):
    """Reinforcement learning"""

    needs_sft: ClassVar[bool] = True  # if so, --sft_model_path or --model_name must be given
    default_sft_file: ClassVar[str | None] = None  # for --sft_model_path, if the file exists

    sft_model_path: str | None = flag(
        None, "the checkpoint to start from: a run folder, a transformers folder, a hub id or a "
        "raw .pt", unset="--model_name")
    num_samples_per_prompt: int = flag(1, "samples of each prompt", at_least(1))
    ppo_epochs: int = flag(1, "training passes over each step's samples", at_least(1))
    dev_decoding: str = flag("greedy", "how dev rows are answered", ["sampled", "greedy"])

    @property
    def starting_model(self) -> str:
        return self.sft_model_path or str(self.model_name)


@dataclass(frozen=True)
class GRPOConfig(RLConfig):
    """GRPO"""

    num_samples_per_prompt: int = flag(
        8, "samples of each prompt: GRPO's group size",
        at_least(2, "a sample is judged against the rest of its group"))


@dataclass(frozen=True)
class SignalConfig(BaseConfig):
    """Choosing prompts"""

    choose_by_signal: bool = flag(
        False, "draw a row less often when its groups' rewards were all equal, and when such "
        "groups are the rule, come back to the other rows sooner", fixed=True)


@dataclass(frozen=True)
class AlgorithmConfig(BaseConfig):
    """The algorithm"""

    algorithm: str = flag("grpo", "the advantage, loss and mean to use", ALGORITHMS)
    kl_coef: float = flag(0.0, "weight of a KL penalty from the starting model", non_negative)
    clip_low: float | None = _setting("the ratio's lower clip is 1 minus this", fraction)
    clip_high: float | None = _setting("the ratio's upper clip is 1 plus this", non_negative)
    resample_rounds: int | None = _setting("tries to replace groups of equal rewards", at_least(0))
    overlong_share: float | None = _setting("last share of --max_new_tokens to penalise", fraction)
    mask_truncated: bool | None = _setting("do not train on attempts that a limit cut off")

    def chosen_algorithm(self) -> Algorithm:
        """That of --algorithm, with the settings that flags have changed."""
        names = "clip_low", "clip_high", "resample_rounds", "overlong_share", "mask_truncated"
        settings = {name: getattr(self, name) for name in names}
        changed = {name: value for name, value in settings.items() if value is not None}
        return replace(ALGORITHMS[self.algorithm], **changed)


@dataclass(frozen=True)
class ClipConfig(BaseConfig):
    """PPO's clip"""

    clip_low: float = flag(0.2, "the ratio's lower clip is 1 minus this", fraction)
    clip_high: float = flag(0.2, "the ratio's upper clip is 1 plus this", non_negative)


@dataclass(frozen=True)
class CriticConfig(BaseConfig):
    """The critic"""

    critic: str = flag(
        "shared", "no critic, a value head on the policy, or one on a copy of the model",
        ["off", "shared", "separate"], fixed=True)
    value_head: str = flag(
        "linear", "the value head; mlp has one hidden layer", ["linear", "mlp"], fixed=True)
    value_coef: float = flag(1.0, "weight of the value loss", non_negative)
    value_head_lr_scale: float = flag(
        10.0, "the value head's learning rate, as a multiple of --learning_rate", positive)


@dataclass(frozen=True)
class PPOConfig(RLConfig, ClipConfig, CriticConfig):
    """PPO"""

    minibatch_size: int = flag(128, "most samples in one update", at_least(1))
    stop_kl: float | None = flag(
        None, "end a step's updates once a minibatch's KL from the old policy, per token, is "
        "above this", positive, unset="never")
    entropy_coef: float = flag(0.0, "weight of the entropy bonus", non_negative)
    whiten: bool = flag(True, "give each step's advantages mean 0 and variance 1")
    gamma: float = flag(1.0, "discount per token", fraction)
    gae_lambda: float = flag(0.95, "GAE's lambda; with no critic, 1 is used", fraction)
    value_clip: float = flag(
        0.2, "the value loss gains nothing from moving a value further than this in one step; 0 "
        "is no limit", non_negative)
    kl_coef: float = flag(
        0.0, "reward lost per nat of KL from the starting model; if adaptive, its first value",
        non_negative)
    kl_control: str = flag(
        "fixed", "adaptive steers --kl_coef towards --kl_target", ["fixed", "adaptive"])
    kl_target: float = flag(6.0, "KL that adaptive control aims at, per completion", positive)
    kl_horizon: int = flag(
        10_000, "samples over which adaptive control changes --kl_coef by up to a fifth",
        at_least(1))

    def validate(self) -> None:
        if self.whiten and self.batch_size * self.num_samples_per_prompt == 1:
            raise UserError("whitening a single sample removes its reward: raise --batch_size, or "
                            "pass --no-whiten")


@dataclass(frozen=True)
class EnvironmentConfig(RLConfig, ReflectionConfig):
    """The environment"""

    task: str | None = flag(
        None, "a bundled environment's name, or FILE.py", unset="this script's own",
        alias="environment env")
    curriculum: str = flag(
        "off", "what begins the environment's next stage; off trains on the last stage alone",
        ["off", "steps", "success"], fixed=True)
    stage_steps: list[int] | None = flag(
        None, "for --curriculum steps, the step at which each later stage begins", at_least(2))
    stage_thresholds: list[float] | None = flag(
        None, "for --curriculum success, the success rate that ends each stage but the last",
        fraction, unset="0.8 each")
    stage_share: float = flag(
        0.5, "under a curriculum, the share of episodes in the current stage; the rest are of "
        "earlier stages and of the last", fraction)
