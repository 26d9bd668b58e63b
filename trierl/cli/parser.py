"""From a config's fields to an argument parser."""

import argparse
import re
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import MISSING, Field
from itertools import takewhile
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from trierl.cli.config_file import actions_by_name, expand_config, takes_files
from trierl.cli.hints import suggestion
from trierl.config import BaseConfig, number
from trierl.config.fields import Flag
from trierl.core.errors import UsageError
from trierl.data.file_lists import joined_files, looks_like_data


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        if "default:" in text or action.default is argparse.SUPPRESS or not action.option_strings:
            return text
        unset = getattr(action, "unset", "") if action.default in (None, [], "") else ""
        return f"{text} (default: {unset or '%(default)s'})"


class _Unrecorded(argparse.Action):
    """The action of --config. The file's name is not stored, so a resume does not need the file."""

    def __call__(self, *_: Any, **__: Any) -> None:
        pass


class Parser(ArgumentParser):
    """Shows every default in --help, reports a bad flag in one line, and reads --config."""

    def __init__(self, description: str | None, script: str | None = None) -> None:
        name = Path(script or sys.argv[0]).name
        usage = "%(prog)s [arguments]"  # argparse's own would list every flag
        super().__init__(name, usage, description, formatter_class=_Help, allow_abbrev=False)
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
            self._add_config_flag()
        words = self._with_files_joined(words)
        return expand_config(self, words) if self._reads_config else words

    def _with_files_joined(self, words: list[str]) -> list[str]:
        """`--data a b` as one value. With nargs="+", `--data a CHECKPOINT` would break."""
        positionals = {action.dest for action in self._actions if not action.option_strings}
        if positionals - {"checkpoints"}:  # a script's own, which may be any word
            return words

        def is_another_file(word: str) -> bool:
            return not word.startswith("-") and (not positionals or looks_like_data(word))

        joined, rest = [], words[:]
        while rest and rest[0] != "--":
            joined.append(rest.pop(0))
            action = self._option_string_actions.get(joined[-1])
            if action and takes_files(action) and rest and not rest[0].startswith("-"):
                files = [rest[0], *takewhile(is_another_file, rest[1:])]
                joined.append(joined_files(files))
                del rest[: len(files)]
        return joined + rest

    def _add_config_flag(self) -> None:
        """Add --config, unless the script has its own flag of that name."""
        self._reads_config = "--config" not in self._option_string_actions
        if self._reads_config:
            about = "a YAML file of flags, which the command line overrides (default: none)"
            self.add_argument("--config", action=_Unrecorded, default=argparse.SUPPRESS, help=about)

    def error(self, message: str) -> NoReturn:
        unknown = re.findall(r" --([\w-]+)", message)
        if unknown and message.startswith("unrecognized arguments:"):
            hints = [suggestion(name, actions_by_name(self), "--") for name in unknown]
            raise UsageError("; ".join([message, *dict.fromkeys(hints)]))
        raise UsageError(f"{message} (see --help)")


def parser_for(kind: type[BaseConfig], description: str | None, script: str) -> Parser:
    """A flag for each field: the main ones first, and the rest by the class that declares them."""
    parser, names = Parser(description, script), kind.flag_names()
    parser.lora_learning_rate = getattr(kind, "lora_learning_rate", None)
    groups = {"Main flags": [name for name in kind.main_flags if name in names]}
    for owner in kind.__mro__:
        title = "This script" if owner is kind else owner.__doc__ or ""
        own = [x for x in names if x not in kind.main_flags and _declaration(kind, x)[0] is owner]
        groups.setdefault(title, []).extend(own)
    hints = get_type_hints(kind)
    for title, members in groups.items():
        if members:
            group = parser.add_argument_group(title)
            for name in members:
                _add_flag(parser, group, kind, name, hints[name])
    sft_file = getattr(kind, "default_sft_file", None)
    if sft_file:
        _prefer_sft_file(parser, sft_file)
    return parser


def _prefer_sft_file(parser: ArgumentParser, file: str) -> None:
    """Make the file the default of --sft_model_path, if it exists."""
    action = parser._option_string_actions["--sft_model_path"]
    action.default = file if Path(file).is_file() else None
    action.help = f"{action.help} (default: {file} if it exists, else --model_name)"


def _declaration(kind: type, name: str) -> tuple[type, Field]:
    """The class and the field that have the help. A subclass may restate just the default."""
    owners = [x for x in kind.__mro__ if name in vars(x).get("__annotations__", ())]
    declared = [(owner, vars(owner)["__dataclass_fields__"][name]) for owner in owners]
    return next((pair for pair in declared if pair[1].metadata), declared[0])


def _add_flag(parser: Parser, group: Any, kind: type[BaseConfig], name: str, hint: Any) -> None:
    """Add a field of `kind`, whose type is `hint`, to a group of the parser."""
    _, field = _declaration(kind, name)
    about: Flag = field.metadata.get("flag", Flag(name.replace("_", " ")))
    text = about.help
    if name == "lora_rank" and parser.lora_learning_rate:
        text += f"; --learning_rate then defaults to {parser.lora_learning_rate}"
    factory = field.default_factory
    default = getattr(kind, name, None if factory is MISSING else factory())
    spellings = [name] if about.positional else [f"--{x}" for x in (name, *about.alias.split())]
    options = {**_value_options(hint, about), **about.options}
    action = group.add_argument(*spellings, default=default, help=text, **options)
    action.unset = about.unset
    if about.fixed:
        parser.fixed.append(name)


def _value_options(hint: Any, about: Flag) -> dict[str, Any]:
    """What `add_argument` needs to read a value of this type."""
    if isinstance(hint, UnionType):
        hint = next(kind for kind in get_args(hint) if kind is not NoneType)
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    options: dict[str, Any] = {}
    if get_origin(hint) is list:
        options["nargs"] = "+"
        (hint,) = get_args(hint)
    if about.accepts is not None and not callable(about.accepts):
        return {**options, "choices": list(about.accepts)}
    return {**options, "type": about.accepts or {str: None, float: number}.get(hint, hint)}
