"""--config FILE.yaml: flags from a file, as if they had been typed."""

import argparse
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

import yaml

from trierl.cli.hints import suggestion
from trierl.core.errors import UserError
from trierl.data import limits
from trierl.data.file_lists import joined_files
from trierl.data.files import read_text

TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# A key in the file is ignored when the command line gives its rival.
RIVALS = {"max_steps": "num_epochs", "overwrite": "resume", "resume": "overwrite"}


def expand_config(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """The command line, and then the file's flags that it does not give itself."""
    end = words.index("--") if "--" in words else len(words)  # no flag comes after that
    typed = words[:end]
    paths = [after for word, after in pairwise(typed) if word == "--config" and after[:2] != "--"]
    paths += [word.partition("=")[2] for word in typed if word.startswith("--config=")]
    if len(paths) > 1:
        raise UserError("--config is given twice: it takes one file")
    return [*typed, *_file_words(parser, paths[0], typed), *words[end:]] if paths else words


def _file_words(parser: argparse.ArgumentParser, path: str, typed: Collection[str]) -> list[str]:
    actions = actions_by_name(parser)
    flags = {word.partition("=")[0] for word in typed}
    given = {action.dest for action in parser._actions if flags & {*action.option_strings}}
    words, seen = [], set()
    for key, value in _entries(path):
        where, name = f"{path}, line {key.start_mark.line + 1}", str(key.value).removeprefix("--")
        if name not in actions:
            raise UserError(f"{where}: unknown key {name!r:.60}; {suggestion(name, actions)}")
        action = actions[name]
        if action.dest in seen:
            raise UserError(f"{where}: {name} is set twice")
        seen.add(action.dest)
        if value.tag.endswith(":null"):
            continue
        try:
            texts = _texts(parser, action, value)
        except argparse.ArgumentError as error:
            raise UserError(f"{where}: {name}: {error.message}") from error
        if not action.option_strings:
            action.default = texts
        elif given.isdisjoint([action.dest, RIVALS.get(action.dest)]):
            words += words_for(action, f"--{name}", texts)
    return words


def actions_by_name(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {
        name.removeprefix("--"): action
        for action in parser._actions
        for name in action.option_strings or [action.dest]
        if name not in ("-h", "--help", "--config") and not _is_negation(action, name)
    }


def _is_negation(action: argparse.Action, name: str) -> bool:
    return isinstance(action, argparse.BooleanOptionalAction) and name.startswith("--no-")


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """The file's keys and values as YAML nodes. Loading would make 1e-5 text, and `off` False."""
    try:
        text = read_text(Path(path).expanduser(), "YAML", limits.CONFIG_BYTES)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem})") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: not valid YAML ({str(error).splitlines()[0]})") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}: expected a line for each flag, such as `batch_size: 16`")
    return root.value if root else []


def takes_list(action: argparse.Action) -> bool:
    return action.nargs not in (None, 0, "?") or isinstance(action, argparse._AppendAction)


def takes_files(action: argparse.Action) -> bool:
    """Is it our --data, whose one value may stand for several files?"""
    return action.dest == "data" and "--data_split_path" in action.option_strings


def _texts(parser: argparse.ArgumentParser, action: argparse.Action, value: yaml.Node) -> list[str]:
    """The value as it would be typed, once the flag's own checks have passed it."""
    may_be_list = takes_list(action) or takes_files(action)
    nodes = value.value if isinstance(value, yaml.SequenceNode) and may_be_list else [value]
    if not all(isinstance(node, yaml.ScalarNode) for node in nodes):
        expected = "a value or a list of values" if may_be_list else "one value"
        raise argparse.ArgumentError(action, f"expected {expected} (quote text that has [ or {{)")
    texts = [node.value for node in nodes]
    for text in texts:
        if action.nargs != 0:
            parser._check_value(action, parser._get_value(action, text))
        elif text.lower() not in TRUTHS:
            raise argparse.ArgumentError(action, f"expected true or false, got {text!r:.60}")
    return [joined_files(texts)] if takes_files(action) and texts else texts


def words_for(action: argparse.Action, flag: str, texts: list[str]) -> list[str]:
    """What one would type to give the flag these values."""
    if action.nargs == 0:
        is_negatable = isinstance(action, argparse.BooleanOptionalAction)
        return [flag] if TRUTHS[texts[0].lower()] else [f"--no-{flag[2:]}"] * is_negatable
    if action.nargs in (None, "?"):
        return [f"{flag}={text}" for text in texts]  # joined, as the text may start with a dash
    return [flag, *texts] if texts else []
