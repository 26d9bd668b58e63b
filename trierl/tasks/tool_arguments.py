"""A tool's arguments: the schema that the model reads, and the checks on what it writes."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError
from transformers.utils import TypeHintParsingException, get_json_schema

from trierl.core.errors import UserError, summarize

JSON_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list}


class WrongArguments(TypeError):
    """Its message tells the model what is wrong with a call."""


class Arguments:
    """Those of one tool. Unchecked, "3" * 4 would give "3333"."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self.schema = _schema(function)
            self._properties = self.schema["function"]["parameters"]["properties"]
            hints = get_type_hints(function, include_extras=True)
            self._adapters = {name: _adapter(hints[name]) for name in self._properties}
        except Exception as error:  # transformers has a type of its own for each omission
            raise UserError(
                f"the tool {getattr(function, '__name__', function)!r:.60} must be a function with "
                f"type hints, and a docstring with each argument under `Args:` ({summarize(error)})"
            ) from error

    def converted(self, function: Callable[..., Any], given: Any) -> dict[str, Any]:
        """The arguments as the types that the tool asks for. `function` is the tool, once bound."""
        if not isinstance(given, dict):
            raise WrongArguments("the arguments must be a JSON object")
        signature = inspect.signature(function)
        try:
            signature.bind(**given)
        except TypeError as error:
            raise WrongArguments(str(error)) from error
        arguments = dict(given)
        for name in filter(given.__contains__, self._properties):
            is_default_none = given[name] is None and signature.parameters[name].default is None
            if not is_default_none:
                arguments[name] = self._convert(name, given[name])
        return arguments

    def _convert(self, name: str, value: Any) -> Any:
        about = self._properties[name]
        try:
            # As JSON, strict mode makes an Enum, a tuple or a date, and no number of a string.
            converted = self._adapters[name].validate_json(json.dumps(value), strict=True)
        except ValidationError as error:
            raise WrongArguments(_problem(name, value, about, error)) from error
        # A docstring's "(choices: [...])" is in the schema alone. For a list, it is of the items.
        is_one = value is not None and not isinstance(value, list | dict)
        if is_one and value not in about.get("enum", [value]):
            raise WrongArguments(f"{name} must be one of {json.dumps(about['enum'])}")
        return _with_whole_numbers(converted, value)


def _problem(name: str, value: Any, about: Mapping[str, Any], error: ValidationError) -> str:
    kind = JSON_TYPES.get(str(about.get("type")))
    if kind and (not isinstance(value, kind) or isinstance(value, bool) != (kind is bool)):
        return f"{name} must be of type {about['type']}"
    problems = error.errors()[:3]
    return "; ".join(f"{'.'.join(map(str, (name, *x['loc'])))}: {x['msg']}" for x in problems)


def _with_whole_numbers(converted: Any, given: Any) -> Any:
    """An int is a valid float, and stays an int: a tool should return 12 for 3 * 4, not 12.0."""
    if type(converted) is float and type(given) is int and converted == float(given):
        return given
    if type(converted) in (list, tuple) and type(given) is list and len(converted) == len(given):
        return type(converted)(map(_with_whole_numbers, converted, given))
    if type(converted) is dict and type(given) is dict:
        return {key: _with_whole_numbers(x, given.get(key)) for key, x in converted.items()}
    return converted


def _adapter(hint: Any) -> TypeAdapter:
    try:
        return TypeAdapter(hint)
    except PydanticSchemaGenerationError:  # a tensor or an image, which transformers describes
        return TypeAdapter(Any)


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    """That of transformers, as in TRL. Pydantic describes the types that transformers cannot."""
    try:
        return get_json_schema(function)
    except TypeHintParsingException:
        hints = get_type_hints(function, include_extras=True)
    hints.pop("return", None)
    unknown = {name: hint for name, hint in hints.items() if not _is_known(hint)}
    schema = get_json_schema(_with_hints(function, hints | dict.fromkeys(unknown, Any)))
    properties = schema["function"]["parameters"]["properties"]
    for name, hint in unknown.items():
        described = TypeAdapter(hint).json_schema()
        properties[name] = _inlined(described, described.pop("$defs", {})) | properties[name]
    return schema


def _is_known(hint: Any) -> bool:
    def probe(value: Any) -> None:
        """Probe.

        Args:
            value: Anything.
        """

    try:
        get_json_schema(_with_hints(probe, {"value": hint}))
    except TypeHintParsingException:
        return False
    return True


def _with_hints(function: Callable[..., Any], hints: dict[str, Any]) -> Callable[..., Any]:
    """A stand-in with the function's name, docstring and parameters, and these type hints."""

    def stand_in() -> None: ...

    stand_in.__name__, stand_in.__doc__ = function.__name__, inspect.getdoc(function)
    stand_in.__annotations__ = hints
    vars(stand_in)["__signature__"] = inspect.signature(function)
    return stand_in


def _inlined(schema: Any, definitions: Mapping[str, Any]) -> Any:
    """With each $ref written out, as chat templates follow none. One to itself is any object."""
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    own = {key: _inlined(item, definitions) for key, item in schema.items() if key != "$ref"}
    if "$ref" not in schema:
        return own
    others = dict(definitions)
    target = others.pop(schema["$ref"].rpartition("/")[2], {"type": "object"})
    return _inlined(target, others) | own
