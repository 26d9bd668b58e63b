"""The released paths of modules that have moved."""

import sys
from importlib import import_module
from types import ModuleType

# Each released module, and those that now hold its names.
MOVED = {
    "launcher": "cli.launcher",
    "core.episode": "core.trajectory core.curriculum compat",
    **{f"data.{x}": f"tasks.{x}" for x in ("calls", "code_files", "custom", "environments")},
    "data.matching": "tasks.matching",
    **{f"data.{x}": f"tasks.{x}" for x in ("rewards", "scores", "splits")},
    "data.options": "compat.training tasks.options",
    "data.task_checks": "tasks.checks",
    "data.tasks": "tasks.task",
    "evaluation.stats": "core.stats",
    "episodes": "",
    "episodes.playing": "compat.training",
    "episodes.tasks": "compat.training rollouts.environment_task",
    "episodes.expert": "rollouts.expert rollouts.rollout",
    **{f"episodes.{x}": f"rollouts.{x}" for x in ("reflection", "transcript")},
    "rollouts.schedule": "compat.training rollouts.collector",
    "training": "",
    **{f"training.{x}": f"run.{x}" for x in ("checkpoints", "lifecycle", "metrics", "order")},
    **{f"training.{x}": "compat.flags" for x in ("flags", "parser", "parsing")},
    "training.policies": "compat.training",
    "training.reference": "compat.training run.reference",
    "training.run": "compat.training run.training_run",
    "training.setup": "compat.training run.setup",
}


def _joined(name: str, parts: list[ModuleType]) -> ModuleType:
    def find(attribute: str) -> object:
        for part in parts:
            if not attribute.startswith("__") and hasattr(part, attribute):
                return getattr(part, attribute)
        raise AttributeError(f"module {name!r} has no attribute {attribute!r}")

    module = ModuleType(name)
    vars(module).update(__getattr__=find, __path__=[])
    return module


def install() -> None:
    for old, new in MOVED.items():
        name, parts = f"trierl.{old}", [import_module(f"trierl.{x}") for x in new.split()]
        module = sys.modules[name] = parts[0] if len(parts) == 1 else _joined(name, parts)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
