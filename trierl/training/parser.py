"""The argument parser of every script."""

import argparse
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from trierl.core import ranks
from trierl.core.errors import exit_with
from trierl.engine.kernels import MODES
from trierl.training.config import expand_config

_SWITCH = argparse.BooleanOptionalAction
# For any script that loads a model.
MODEL_FLAGS: dict[str, dict[str, Any]] = {
    "--kernels": {
        "choices": MODES,
        "default": "auto",
        "help": "fused is Triton attention, and on CUDA compiled layers and graphs; auto is fused "
        "on CUDA, and plain elsewhere",
    },
    "--cuda_graphs": {
        "action": _SWITCH,
        "default": True,
        "help": "with fused kernels, replay each decoding step as a CUDA graph",
    },
    "--load_in_4bit": {
        "action": _SWITCH,
        "default": False,
        "help": "keep frozen weights in 4 bits; training then needs --lora_rank",
    },
    "--fsdp": {
        "action": _SWITCH,
        "default": False,
        "help": "under torchrun, shard the weights and optimizer state over the ranks",
    },
}


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        if "default:" in text or action.default is argparse.SUPPRESS or not action.option_strings:
            return text
        return f"{text} (default: %(default)s)"


class _Unrecorded(argparse.Action):
    """A run records the file's flags, and not its name: a resume must not need the file."""

    def __call__(self, *_: Any, **__: Any) -> None:
        pass


class Parser(ArgumentParser):
    """Shows every default in --help, reports a bad flag in one line, and reads --config."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=_Help, allow_abbrev=False)
        self.checks: list[Callable[[Namespace], None]] = []  # across flags, for `parse_training`
        self.fixed: list[str] = []  # flags that a resume may not change
        self.lora_learning_rate: float | None = None
        self._reads_config: bool | None = None  # settled by the first parse

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_args(self.with_config(args), namespace)

    def parse_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_intermixed_args(self.with_config(args), namespace)

    def with_config(self, argv: Sequence[str] | None = None) -> list[str]:
        """The command line, with the flags of the --config file added."""
        words = list(sys.argv[1:] if argv is None else argv)
        if self._reads_config is None:
            self._add_common_flags()
        return expand_config(self, words) if self._reads_config else words

    def _add_common_flags(self) -> None:
        """Added last, as a script that has its own flag of such a name keeps it."""
        declared = self._option_string_actions
        self._reads_config = "--config" not in declared
        if self._reads_config:
            about = "a YAML file of flags, which the command line overrides (default: none)"
            self.add_argument("--config", action=_Unrecorded, default=argparse.SUPPRESS, help=about)
        for flag, settings in MODEL_FLAGS.items():
            if "--token_budget" in declared and flag not in declared:
                self.add_argument(flag, **settings)
        if "--resume" in declared and "--load_in_4bit" in declared:
            self.fixed.append("load_in_4bit")
        if "--resume" in declared and "--check" not in declared:
            about = "check the data and model, print the memory plan, and stop (default: False)"
            unrecorded: dict[str, Any] = {"dest": "plan_only", "default": argparse.SUPPRESS}
            self.add_argument("--check", action="store_true", help=about, **unrecorded)

    def error(self, message: str) -> NoReturn:
        if ranks.count() > 1:
            exit_with(f"{message} (see --help)")
        self.exit(2, f"error: {message} (see --help)\n")
