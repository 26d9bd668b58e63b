"""--reward json_schema: is a reply JSON that the row's schema accepts, with something in it?"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from trierl.data.columns import Row
from trierl.data.criteria import Criterion
from trierl.data.values import has, lookup, name_list
from trierl.rewards.attempt import Attempt
from trierl.rewards.maths.answers import visible_answer

COLUMNS = ("schema", "json_schema")
# A schema with none of these keywords accepts any value.
_ASSERTION = re.compile(
    r"type|enum|const|format|pattern|multipleOf|required|not|if|(?:all|any|one)Of|contains"
    r"|\$(?:ref|dynamicRef|recursiveRef)|(?:min|max|exclusiveM|dependen|propert)\w+"
    r"|items|\w+(?:Items|Properties)"
)
_NEWER_FORMATS = ("uuid", "duration")  # drafts before 2019-09 would skip them in silence
_OPENING_FENCE = re.compile(r"`{3,} *(?:[\w+-]+[ \t\r]*\n|json)?", re.I)
_NOT_JSON = object()


class Schema(NamedTuple):
    content: dict[str, Any]
    validator: Any
    names: frozenset[str]  # the properties, of which an object must fill one
    implied_type: type  # dict for a schema with `properties` and no `type`


class SchemaColumn(Criterion):
    columns = COLUMNS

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
        parsed = json.loads(schema)
        shown = _unspaced(context + request)
        if _unspaced(schema) in shown or _unspaced(repr(parsed)) in shown:
            return request
        wanted = "JSON that fits the schema"
        keys = parsed.get("required")
        if parsed.get("type") == "object" and keys:
            # Without its keys spelled out, a small model only ever copies the schema.
            listed = json.dumps(keys, ensure_ascii=False)[1:-1]
            wanted = f"a JSON object with the keys {listed}"
        return f"Schema: {schema}\n\n{request}\n\nReply with only {wanted}."

    def question(self, row: Row, request: str) -> str:
        """Rows with one request and different schemas are different questions."""
        return f"{request}\n\n{self.read(row)}"


def fits_schema(attempt: Attempt, text: str) -> bool:
    """The reply is one JSON value that the schema accepts. It equals the row's answer, if any."""
    schema = _compiled(text)
    value = _json_in(attempt.text)
    try:
        if value is _NOT_JSON or not schema.validator.is_valid(value):
            return False
        expected = _expected_values(attempt.answers, schema)
        if expected:  # by JSON's equality, where 1.0 is 1 and true is not
            return _validator({"enum": expected}).is_valid(value)
        return declined_because(value, text) is None
    except (ValueError, RecursionError):  # half of a surrogate pair, or very deep nesting
        return False


def declined_because(value: Any, text: str) -> str | None:
    """Why a value that the schema accepts is still not paid, in a row with no answer."""
    schema = _compiled(text)
    if schema.content.keys() & {"const", "enum"} or schema.content.get("type") == "null":
        return None  # the schema lists this very value
    if not _has_content(value):
        return "it is empty"
    if not isinstance(value, schema.implied_type):
        return "it is not the object or list that the schema describes"
    if schema.names and not _fills_any(value, schema.names):
        return "it fills none of the schema's properties"
    if _is_echo(value, schema.content):
        return "it is a copy of the schema"
    return None


def _json_in(completion: str) -> Any:
    """The value after any reasoning: bare, or alone in <answer> tags or a code block."""
    value = _parsed(completion)  # first as it is, since its strings may hold tags
    if value is not _NOT_JSON:
        return value
    reply = visible_answer(completion)
    fence = _OPENING_FENCE.match(reply)
    return _parsed(reply[fence.end() :].rstrip("`") if fence else reply)


def _parsed(text: str) -> Any:
    try:
        return json.loads(
            text, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite
        )
    except (ValueError, RecursionError):
        return _NOT_JSON


def _expected_values(answers: Sequence[str], schema: Schema) -> list[Any]:
    """The row's answers as JSON values. Empty if they are plain text, meant for another reward."""
    if not answers:
        return []
    parsed = [_json_in(answer) for answer in answers]
    values = [text if x is _NOT_JSON else x for text, x in zip(answers, parsed, strict=True)]
    # An answer that is a list comes as its members, and one that is a string has no quotes.
    for reading in (values, answers, [values], [list(answers)]):
        accepted = list(filter(schema.validator.is_valid, reading))
        if accepted:
            return accepted
    return [x for x in values if isinstance(x, dict | list)]  # which no valid reply can equal


def _validator(schema: dict[str, Any], **options: Any) -> Any:
    import jsonschema_rs

    # Without `offline`, it would fetch a $ref from the network or from a file.
    return jsonschema_rs.validator_for(schema, offline=True, validate_formats=True, **options)


@lru_cache(maxsize=4096)
def _compiled(text: str) -> Schema:
    from jsonschema_rs import ValidationError

    schema = json.loads(text)
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ValueError(f"the schema is not a JSON Schema object: {text:.60}")
    formats = {x: _validator({"format": x}).is_valid for x in _NEWER_FORMATS if f'"{x}"' in text}
    try:
        validator = _validator(schema, formats=formats)
    except ValidationError as error:
        raise ValueError(_why_invalid(error)) from error
    if not any(map(_ASSERTION.fullmatch, schema)):
        raise ValueError(
            f"the schema would accept anything, as it has no keyword such as type: {text:.60}"
        )

    parts = list(_subschemas(schema))
    names = frozenset(name for part in parts for name in _names_in(part))
    implied_type: type = object
    leaves_type_open = all(map(validator.is_valid, (0.5, "text", True, None)))
    if leaves_type_open and "items" in schema:
        implied_type = list
    elif leaves_type_open and names:
        implied_type = dict
    if "properties" not in schema and any(map(_takes_any_key, parts)):
        names = frozenset()
    return Schema(schema, validator, names, implied_type)


def _why_invalid(error: Any) -> str:
    from jsonschema_rs import ValidationErrorKind

    if isinstance(error.kind, ValidationErrorKind.Referencing):
        return (
            f"the schema refers to something that is not inside it ({error.message:.200}): nothing "
            "is fetched, so put that under $defs, and name draft 4 or later in $schema"
        )
    path = ".".join(["$", *map(str, error.instance_path)])
    problem = f"the schema is not valid at {path}: {error.message:.100}"
    if error.instance is None:
        problem += "; Parquet and `datasets` add nulls to objects, so store it as JSON text"
    return problem


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and each one inside it that says what a value may hold."""
    if isinstance(schema, list):
        for member in schema:
            yield from _subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for keyword, inner in schema.items():
            if keyword == "properties" and isinstance(inner, dict):
                yield from _subschemas(list(inner.values()))
            elif keyword not in ("const", "enum", "default", "examples", "not", "if"):
                yield from _subschemas(inner)


def _names_in(schema: dict[str, Any]) -> list[str]:
    lists = (schema.get(keyword) for keyword in ("properties", "required"))
    return [x for names in lists if isinstance(names, dict | list) for x in map(str, names)]


def _takes_any_key(schema: dict[str, Any]) -> bool:
    return "patternProperties" in schema or isinstance(schema.get("additionalProperties"), dict)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key is repeated")  # parsers differ on which value counts
    return members


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is no JSON number")
    return number


def _has_content(value: Any) -> bool:
    """Is there anything in it but nulls, blank strings, and empty objects and lists?"""
    if isinstance(value, dict):
        return any(map(_is_filled, value.values()))
    if isinstance(value, list):
        return any(map(_has_content, value))
    return bool(value.strip()) if isinstance(value, str) else value is not None


def _is_filled(member: Any) -> bool:
    """Under a key, [] and null are answers: {"people": []} says that there are none."""
    return member is None or member == [] or _has_content(member)


def _fills_any(value: Any, names: frozenset[str]) -> bool:
    """A schema that requires nothing accepts an object with only unknown keys."""
    if isinstance(value, list):
        return any(_fills_any(member, names) for member in value)
    if isinstance(value, dict):
        return any(_is_filled(value[name]) for name in names & value.keys())
    return True


def _is_echo(value: Any, schema: dict[str, Any]) -> bool:
    """A lax schema accepts itself, a loose copy, and its `properties`."""
    properties = schema.get("properties")
    if properties and "properties" not in properties and isinstance(value, dict):
        return "properties" in value or value == properties
    return value == schema


def _unspaced(text: str) -> str:
    return re.sub(r"\s", "", text)
