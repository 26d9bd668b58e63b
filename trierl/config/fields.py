"""How a setting is declared: its default, its help, and the values that it accepts."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeVar

Converter = Callable[[str], Any]  # from what was typed to a value, or else ArgumentTypeError
Kind = TypeVar("Kind", bound="BaseConfig")
NOT_A_FLAG = {"flag": None}  # as a field's metadata


@dataclass(frozen=True)
class Flag:
    """What the command line needs to know of a field, besides its type and default."""

    help: str = ""
    accepts: Converter | Iterable[str] | None = None  # a converter, or the choices
    unset: str = ""  # what the default means, for --help, when it is None or empty
    alias: str = ""  # other names, with spaces between them
    fixed: bool = False  # a resume may not change it
    options: dict[str, Any] = field(default_factory=dict)  # for `add_argument`
    positional: bool = False


def flag(default: Any, help: str, accepts: Any = None, **more: Any) -> Any:
    """A field of a config. The arguments after `default` are those of `Flag`."""
    metadata = {"flag": Flag(help, accepts, **more)}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class BaseConfig:
    """A script's config inherits the groups that it needs, and restates a field for a new default.

    So a function that takes a `ModelConfig` can be given the script's whole config.
    """

    main_flags: ClassVar[tuple[str, ...]] = ()  # --help leads with these

    def part(self, kind: type[Kind]) -> Kind:
        """This config if it has that group of settings, or else the group's defaults."""
        return self if isinstance(self, kind) else kind()

    @classmethod
    def flag_names(cls) -> list[str]:
        return [own.name for own in fields(cls) if own.metadata != NOT_A_FLAG]

    def as_flags(self) -> dict[str, Any]:
        """By name, as a run records them."""
        return {name: getattr(self, name) for name in self.flag_names()}

    def validate(self) -> None:
        """Raise a UserError for settings that are valid alone, and not together."""


def ranged(kind: type, expected: str, is_valid: Callable[[Any], bool]) -> Converter:
    def convert(text: str) -> Any:
        try:
            value = kind(text)
            if math.isfinite(value) and is_valid(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise ArgumentTypeError(f"expected {expected}, got {text!r}")

    return convert


def at_least(minimum: int, why: str = "") -> Callable[[str], int]:
    expected = f"a whole number of at least {minimum}" + (f" ({why})" if why else "")
    return ranged(int, expected, lambda value: minimum <= value < 2**63)


positive = ranged(float, "a number above 0", lambda value: value > 0)
number = ranged(float, "a number", lambda value: True)
non_negative = ranged(float, "a number of at least 0", lambda value: value >= 0)
fraction = ranged(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
