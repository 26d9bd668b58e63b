"""Partial credit for --reward json_schema, for a model that starts with no valid answer.

python grpo_custom.py --data schemas.json --reward json_schema examples/schema_credit.py:fields

It suits an object whose properties each have a `type`, and a row whose schema is not text.
"""

import json
import re
from typing import Any

import jsonschema_rs

KEY = re.compile(r'"([^"\n]*)"\s*:\s*')


def fields(row: dict[str, Any], completion: str) -> float:
    """From 0 to 1. Each of the schema's keys earns credit, even in broken JSON. Others cost."""
    properties = row["schema"]["properties"]
    keys = list(KEY.finditer(completion))
    credits = {
        key[1]: credit(properties[key[1]], completion[key.end() :], row["prompt"])
        for key in keys
        if key[1] in properties
    }
    strays = len(keys) - len(credits)
    share = sum(credits.values()) / (len(properties) + strays)
    return share if completion.lstrip().startswith("{") else share / 2


def credit(schema: dict[str, Any], text: str, request: str) -> float:
    """Credit for the value that starts the text: 1 if it is valid and comes from the request."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text)
    except ValueError:
        return 0.0
    if not jsonschema_rs.is_valid(schema, value, offline=True):
        return 0.0 if isinstance(value, dict) else 0.3  # an object is a copy of the schema
    members = value if isinstance(value, list) else [value]
    words = re.findall(r"\d+\.\d+|\w+", request)
    is_quoted = members and all(isinstance(x, bool) or str(x) in words for x in members)
    return 1.0 if is_quoted else 0.6
