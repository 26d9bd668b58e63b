"""From a script's command line to its config, with what earlier runs have recorded."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trierl.cli.hints import warn_of_idle_flags, warn_of_repeated_flags
from trierl.cli.parser import Parser, parser_for
from trierl.config import RLConfig, TrainConfig
from trierl.config.fields import Kind
from trierl.core.errors import UserError, note, on_main
from trierl.core.run_folder import RUN_FILE, locate_model, read_origin, read_record
from trierl.data.file_lists import as_text, named_files

WANDB_VARIABLES = {"wandb_project": "WANDB_PROJECT", "wandb_run_name": "WANDB_NAME"}


def parse_config(
    kind: type[Kind],
    description: str | None,
    argv: Sequence[str] | None = None,
    task_defaults: Callable[[str], Mapping[str, Any]] | None = None,
    task_options: Sequence[str] = (),
) -> Kind:
    """The config that a command line means. `argv` is like `sys.argv`, with the script first.

    The flags in `task_options` default to what --sft_model_path was trained with. `task_defaults`
    gives other flags' defaults from the value of --task.
    """
    script, *words = argv or sys.argv
    parser = parser_for(kind, description, script)
    if task_defaults:
        named = parser.parse_args([word for word in words if word not in ("-h", "--help")])
        if not named.resume:  # a resume has its saved flags
            _use_task_defaults(parser, task_defaults(named.task), words)
    if issubclass(kind, TrainConfig):
        needs_sft = issubclass(kind, RLConfig) and kind.needs_sft
        args = _parse_training(parser, words, needs_sft, task_options)
        args.script = parser.prog
    else:
        args = parser.parse_intermixed_args(words)
    config = kind(**vars(args))
    config.validate()
    warn_of_repeated_flags(parser, words)
    return config


def _use_task_defaults(parser: Parser, defaults: Mapping[str, Any], words: Sequence[str]) -> None:
    unknown = defaults.keys() - vars(parser.parse_args([])).keys()
    if unknown:
        raise UserError(f"the task has a default for --{min(unknown)}, which is not a flag")
    parser.set_defaults(**defaults)
    given = {word.partition("=")[0] for word in parser.with_config(words)}
    used = [f"--{flag} {x}" for flag, x in defaults.items() if f"--{flag}" not in given]
    if used:
        note(f"the task's defaults: {' '.join(used)}")


def _parse_training(
    parser: Parser, words: Sequence[str], needs_sft: bool, task_options: Sequence[str]
) -> Namespace:
    """Parse a training script's flags, and settle which run folder they mean.

    With `needs_sft`, RL starts from --model_name only when that flag is given.
    """
    args = parser.parse_args(words)
    if args.resume and args.overwrite:
        parser.error("--resume and --overwrite contradict each other")
    named = args.output_dir or on_main(lambda: _numbered_output_dir(parser, args.resume))
    output_dir = Path(named).expanduser()
    # argparse leaves a value that is already there, unless the command line gives the flag.
    given = vars(parser.parse_args(words, Namespace(**dict.fromkeys(vars(args)))))
    if args.resume:
        args = _parse_resume(parser, words, given, output_dir)
    elif getattr(args, "sft_model_path", None):
        args.model_name = _base_model(args.sft_model_path, given["model_name"], args.model_name)
        _inherit(args, [flag for flag in task_options if given[flag] is None])
    elif needs_sft and not given["model_name"]:
        parser.error(
            "nothing to start from: pass --sft_model_path (sft_train.py makes one), or "
            "--model_name to train a model that has had no SFT"
        )
    if args.load_in_4bit and not args.lora_rank:
        parser.error(
            "--load_in_4bit freezes the model's weights: also pass --lora_rank, such as 16"
        )
    lora_rate = parser.lora_learning_rate
    if lora_rate and args.lora_rank and not (args.resume or given["learning_rate"]):
        args.learning_rate = lora_rate
    if given["num_epochs"] and not given["max_steps"] and parser.get_default("max_steps"):
        args.max_steps = None  # what is given outranks a script's default
    is_default_tensorboard = args.report_to == "tensorboard" and not given["report_to"]
    if is_default_tensorboard and not find_spec("tensorboard"):
        note("metrics go to metrics.jsonl only; for TensorBoard, pip install tensorboard")
        args.report_to = "none"
    for flag, variable in WANDB_VARIABLES.items():
        if os.environ.get(variable) and not (given[flag] or args.resume):
            setattr(args, flag, os.environ[variable])
    warn_of_idle_flags(vars(args), [flag for flag, value in given.items() if value is not None])
    args.output_dir = str(output_dir)
    return args


def _parse_resume(
    parser: Parser, words: Sequence[str], given: Mapping[str, Any], output_dir: Path
) -> Namespace:
    """The run's saved flags, overridden by those given. None in `given` means not given."""
    saved = _saved_flags(output_dir, set(given))
    # A flag that collects values, such as --reward, would add the given ones to the saved ones.
    kept = {flag: value for flag, value in saved.items() if given[flag] is None}
    args = parser.parse_args(words, Namespace(**kept))
    args.overwrite = False
    args.data = _with_saved_names(args.data, saved.get("data"))
    for flag in parser.fixed:  # these decide what a checkpoint holds
        old = saved.get(flag, parser.get_default(flag))
        if old != getattr(args, flag):
            raise UserError(f"--resume: {output_dir} has --{flag} {old}, which cannot change")
    return args


def _with_saved_names(data: str | None, saved_data: str | None) -> str | None:
    """A mixture's sources keep their names, in order, when their files are renamed."""
    files, saved_files = named_files(data), named_files(saved_data)
    if not files or not saved_files or len(files) != len(saved_files):
        return data
    if files.keys() == saved_files.keys():
        return data
    return as_text(dict(zip(saved_files, files.values(), strict=True)))


def _inherit(args: Namespace, flags: Sequence[str]) -> None:
    recorded = read_origin(args.sft_model_path).task_options or {}
    for flag in flags:
        if flag in recorded and getattr(args, flag) != recorded[flag]:
            setattr(args, flag, recorded[flag])
            if recorded[flag]:
                note(f"--{flag} is {recorded[flag]!r}, as it was for {args.sft_model_path}")


def _base_model(start: str, given: str | None, default: str) -> str:
    """The model that `start` is a fine-tuning of, which a raw .pt of this run will need."""
    recorded = read_origin(start).model_name
    if Path(locate_model(start)).is_file():
        return given or recorded or default
    if given and recorded and recorded not in (given, str(Path(given).resolve())):
        raise UserError(f"{start} was made from {recorded}, not {given}: drop --model_name")
    return recorded or given or start


def _numbered_output_dir(parser: Parser, resume: bool) -> str:
    """The first free name, or for a resume the last one in use."""
    base = f"checkpoints/{Path(parser.prog).stem}"
    endings = (path.name.rpartition("-")[2] for path in Path().glob(f"{base}-*"))
    last = max([int(Path(base).exists()), *(int(end) for end in endings if end.isdecimal())])
    # A folder that holds nothing but the result of --check is still free.
    held = [path.name for path in Path(base if last <= 1 else f"{base}-{last}").glob("*")]
    ending = last if resume or held == ["preflight.json"] else last + 1
    return base if ending <= 1 else f"{base}-{ending}"


def _saved_flags(output_dir: Path, known: set[str]) -> dict[str, Any]:
    if not (output_dir / RUN_FILE).is_file():
        raise UserError(f"--resume: {output_dir} holds no run (no {RUN_FILE}); check --output_dir")
    record = read_record(output_dir / RUN_FILE)
    saved = record.get("flags")
    if not isinstance(saved, dict):
        raise UserError(f"{output_dir / RUN_FILE}: damaged (it has no flags)")
    unknown = sorted(saved.keys() - known)
    if unknown:
        raise UserError(f"--resume: {output_dir} is a run of another script, with --{unknown[0]}")
    implied = {flag: x for flag, x in record.get("implied_flags", {}).items() if flag in known}
    return implied | saved
