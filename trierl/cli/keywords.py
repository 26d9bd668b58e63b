"""From Python keywords to a script's config, through the parser that reads its command line."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trierl.cli.config_file import actions_by_name, takes_files, takes_list, words_for
from trierl.cli.hints import suggestion
from trierl.cli.parser import parser_for
from trierl.core.errors import UserError
from trierl.core.in_memory import InMemory
from trierl.data.file_lists import joined_files
from trierl.data.hub import HUB_PREFIX
from trierl.data.objects import is_path
from trierl.tasks.task import Task


def config_from_keywords(
    script: Mapping[str, Any], keywords: Mapping[str, Any], positional: Sequence[str] = ()
) -> Any:
    """`script` has a script's top-level names. A keyword that is None is left at its default."""
    actions = actions_by_name(parser_for(script["Config"], None, script["__file__"]))
    words, objects = [], {}
    for name, value in keywords.items():
        if name not in actions and name != "config":
            raise UserError(f"unknown keyword {name!r:.60}; {suggestion(name, actions)}")
        if value is None:
            continue
        if name == "config":
            words.append(f"--config={os.fspath(value)}")
            continue
        action = actions[name]
        is_several = isinstance(value, list | tuple) and len(value) > 1
        if takes_files(action) and is_several and all(map(_names_data, value)):
            value = joined_files([os.fspath(file) for file in value])
        is_list = takes_list(action) and isinstance(value, list | tuple | np.ndarray)
        texts = [_as_text(action.dest, item) for item in (value if is_list else [value])]
        if action.nargs == 0 and not isinstance(value, bool | np.bool_):
            raise UserError(f"{name}: expected True or False, got {value!r:.60}")
        if is_list and not texts and action.dest == "reward":
            raise UserError("reward: the list is empty")
        if action.dest == "task" and isinstance(texts[0], InMemory):
            words += [f"--{name}", texts[0]]  # a word of its own, as parsing may need the task
        else:
            words += words_for(action, f"--{name}", texts)
        if any(isinstance(text, InMemory) for text in texts):
            objects[action.dest] = texts if takes_list(action) else texts[0]
    ending = ["--", *positional] if any(x.startswith("-") for x in positional) else []
    argv = [script["__file__"], *(() if ending else positional), *words, *ending]
    return replace(script["parse_flags"](argv), **objects)


def _names_data(item: Any) -> bool:
    """Is it a file or a data set, and not a row that is only a prompt?"""
    is_data_set = isinstance(item, str) and item.startswith(HUB_PREFIX) and " " not in item
    return is_data_set or is_path(item)


def _as_text(flag: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | int | float | np.generic):
        return str(value)
    if flag == "chat_template_kwargs" and isinstance(value, Mapping):
        return json.dumps(dict(value))
    if flag in ("reward", "tools", "environment", "agent") and callable(value):
        function = getattr(value, "func", value)  # of a partial
        name = getattr(function, "__name__", type(function).__name__)
        return InMemory(name.strip("<>"), value)
    is_model = flag == "model_name" and hasattr(value, "save_pretrained")
    if flag in ("data", "eval_data") or is_model or (flag == "task" and isinstance(value, Task)):
        return InMemory(flag, value)
    raise UserError(f"{flag}: cannot take {value!r:.60}, which is a {type(value).__name__}")
