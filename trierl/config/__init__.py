"""Settings, as frozen dataclasses. Each field is declared once, and becomes a flag."""

from trierl.config.evaluation import EvalConfig
from trierl.config.fields import (
    BaseConfig,
    at_least,
    flag,
    fraction,
    non_negative,
    number,
    positive,
)
from trierl.config.inputs import (
    CustomTaskConfig,
    DataConfig,
    ModelConfig,
    ReflectionConfig,
    RewardConfig,
    SamplingConfig,
    ToolConfig,
)
from trierl.config.rl import (
    AlgorithmConfig,
    ClipConfig,
    CriticConfig,
    EnvironmentConfig,
    GRPOConfig,
    PPOConfig,
    RLConfig,
    SignalConfig,
    WorkerConfig,
)
from trierl.config.training import LoRAConfig, OptimizerConfig, RunConfig, TrainConfig

__all__ = [
    "AlgorithmConfig",
    "BaseConfig",
    "ClipConfig",
    "CriticConfig",
    "CustomTaskConfig",
    "DataConfig",
    "EnvironmentConfig",
    "EvalConfig",
    "GRPOConfig",
    "LoRAConfig",
    "ModelConfig",
    "OptimizerConfig",
    "PPOConfig",
    "RLConfig",
    "ReflectionConfig",
    "RewardConfig",
    "RunConfig",
    "SamplingConfig",
    "SignalConfig",
    "ToolConfig",
    "TrainConfig",
    "WorkerConfig",
    "at_least",
    "flag",
    "fraction",
    "non_negative",
    "number",
    "positive",
]
