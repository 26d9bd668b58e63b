"""--reward json_schema: is a reply JSON that the row's schema accepts, with something in it?"""

import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from trierl.chat.reasoning import split_reasoning
from trierl.data.columns import Row
from trierl.data.criteria import Criterion
from trierl.data.values import has, lookup, name_list
from trierl.rewards.code_blocks import split_blocks

COLUMNS = ("schema", "json_schema")
# jsonschema skips these in silence unless other packages are installed.
OPTIONAL_FORMATS = {"date-time", "time", "duration", "hostname", "uri", "uri-reference"}


class Schema(NamedTuple):
    validator: Any
    names: frozenset[str]  # the properties, of which an answer must fill one


class SchemaColumn(Criterion):
    def is_in(self, row: Row) -> bool:
        return any(has(row, column) for column in COLUMNS)

    def read(self, row: Row) -> str:
        if not self.is_in(row):
            raise ValueError(
                f"--reward json_schema needs a schema column, and the row has {name_list(row)}"
            )
        value = next(lookup(row, column) for column in COLUMNS if has(row, column))
        try:
            schema = json.loads(value) if isinstance(value, str) else value
        except ValueError as error:
            raise ValueError(f"the schema is not JSON ({error}): {value!r:.60}") from error
        text = json.dumps(schema, ensure_ascii=False)
        _compiled(text)
        return text

    def ask(self, row: Row, request: str, context: str) -> str:
        schema = self.read(row)
        parsed, shown = json.loads(schema), _unspaced(context + request)
        if _unspaced(schema) in shown or _unspaced(repr(parsed)) in shown:
            return request
        wanted = "JSON that fits the schema"
        if parsed.get("type") == "object" and isinstance(keys := parsed.get("required"), list):
            # Without its keys spelled out, a small model only ever copies the schema.
            listed = json.dumps(keys, ensure_ascii=False)[1:-1]
            wanted = f"a JSON object with the keys {listed}" if keys else wanted
        return f"Schema: {schema}\n\n{request}\n\nReply with only {wanted}."

    def question(self, row: Row, request: str) -> str:
        """Many rows may make one request, each of another schema."""
        return f"{request}\n\n{self.read(row)}"


def fits_schema(completion: str, schema: str) -> bool:
    """After any reasoning, the reply is one JSON value, bare or alone in a code block."""
    reply = split_reasoning(completion)[1]
    blocks, outside = split_blocks(reply)
    if len(blocks) == 1 and not outside.strip():
        reply = blocks[0].text
    validator, names = _compiled(schema)
    try:
        value = json.loads(
            reply, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite
        )
        is_hollow = not _has_content(value) or bool(names and not _fills_any(value, names))
        return not is_hollow and not _is_echo(value, validator.schema) and validator.is_valid(value)
    except (ValueError, RecursionError, OverflowError):
        return False


@lru_cache(maxsize=4096)
def _compiled(text: str) -> Schema:
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    schema = json.loads(text)
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ValueError(f"the schema is not a JSON Schema object: {text:.60}")
    draft = validator_for(schema, default=Draft202012Validator)
    try:
        draft.check_schema(schema)
    except SchemaError as error:
        hint = "; Parquet and `datasets` add nulls to objects, so store it as JSON text"
        raise ValueError(
            f"the schema is not valid at {error.json_path}: {error.message:.100}"
            + (hint if error.instance is None else "")
        ) from error
    if not schema.keys() & draft.VALIDATORS.keys():
        raise ValueError(
            f"the schema would accept anything, as it has no keyword such as type: {text:.60}"
        )
    registry: Any = Registry()  # the default one would fetch a $ref from the network
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    parts = list(_subschemas(root, registry.resolver_with_root(root)))
    formats = {part.get("format") for part in parts} & OPTIONAL_FORMATS
    if unchecked := formats - Draft202012Validator.FORMAT_CHECKER.checkers.keys():
        raise ValueError(
            f"checking the schema's format {min(unchecked)} needs packages: "
            'pip install "jsonschema[format-nongpl]"'
        )
    names = frozenset(name for part in parts for name in part.get("properties", ()))
    if "properties" not in schema and any(map(_takes_any_key, parts)):
        names = frozenset()
    checker = Draft202012Validator.FORMAT_CHECKER
    return Schema(draft(schema, registry=registry, format_checker=checker), names)


def _subschemas(resource: Any, resolver: Any) -> Iterator[dict[str, Any]]:
    """The schema and each one inside it, once their references are known to resolve."""
    from referencing.exceptions import Unresolvable

    if not isinstance(contents := resource.contents, dict):
        return
    for reference in filter(None, map(contents.get, ("$ref", "$dynamicRef"))):
        try:
            resolver.lookup(reference)
        except Unresolvable as error:
            raise ValueError(
                f"the schema refers to {reference!r:.100}, which is not inside it: nothing is "
                "fetched, so put that under $defs"
            ) from error
    yield contents
    for inner in resource.subresources():
        yield from _subschemas(inner, resolver.in_subresource(inner))


def _takes_any_key(schema: dict[str, Any]) -> bool:
    return "patternProperties" in schema or isinstance(schema.get("additionalProperties"), dict)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")  # parsers differ on which value counts
    return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no JSON number")
    return number


def _has_content(value: Any) -> bool:
    """Is there anything in it but nulls, blank strings, and empty objects and arrays?"""
    if isinstance(value, dict | list):
        return any(map(_has_content, value.values() if isinstance(value, dict) else value))
    return bool(value.strip()) if isinstance(value, str) else value is not None


def _fills_any(value: Any, names: frozenset[str]) -> bool:
    """A schema that requires nothing accepts any object with other keys than its own."""
    if isinstance(value, list):
        return any(_fills_any(member, names) for member in value)
    return isinstance(value, dict) and any(_has_content(value[x]) for x in names & value.keys())


def _is_echo(value: Any, schema: dict[str, Any]) -> bool:
    """A lax schema accepts itself, a loose copy, and its `properties`."""
    properties = schema.get("properties")
    if properties and "properties" not in properties and isinstance(value, dict):
        return "properties" in value or value == properties
    return value == schema


def _unspaced(text: str) -> str:
    return re.sub(r"\s", "", text)
