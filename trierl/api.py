"""Training and evaluation from Python. Both run the same script code as the command line."""

import gc
import json
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trierl.calls.code_files import run_file
from trierl.cli.keywords import config_from_keywords
from trierl.cli.launcher import bundled_script
from trierl.cli.running import call_main
from trierl.config import TrainConfig
from trierl.core.errors import UsageError, UserError, on_main
from trierl.core.in_memory import InMemory
from trierl.model.cpu import keep_freed_memory
from trierl.run.lifecycle import check_destination, check_unused
from trierl.run.loaded_model import rank_to_train, save_loaded_model
from trierl.tasks.loading import mark_as_defined_in

START_FOLDER = "start"  # in the run folder, for a model that was given already loaded


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path  # the run folder
    metrics: list[dict[str, Any]] = field(repr=False)  # the rows of metrics.jsonl


def train(
    *, script: str | os.PathLike = "grpo_custom", tokenizer: Any = None, **flags: Any
) -> TrainResult:
    """Run a training script: a bundled one by name, or your own file. Keywords are its flags.

    `data` may be a list of dicts, a DataFrame, a `datasets` data set or a list of files. `reward`
    may be a function or a list of them, and `task` a `Task`. `model_name` may be a loaded model,
    with its `tokenizer`: a copy is trained, or of a trainable LoRA adapter only that. With `tools`,
    `environment` or `agent`, the script is grpo_tools.

    A mistake raises `UserError`. Ctrl-C saves the step under way, and then
    raises `KeyboardInterrupt`.
    """
    has_tools = flags.get("tools") or getattr(flags.get("task"), "tools", None)
    if script == "grpo_custom" and (has_tools or flags.get("environment") or flags.get("agent")):
        script = "grpo_tools"
    with _leaving_no_state():
        result = _train(script, tokenizer, flags)
    if result is None:
        # Raised here so that its traceback, which a notebook keeps, does not hold the model.
        raise KeyboardInterrupt
    return result


def _train(script: str | os.PathLike, tokenizer: Any, flags: dict[str, Any]) -> TrainResult | None:
    """None if Ctrl-C has stopped the run."""
    names = _load_script(script)
    if not issubclass(names["Config"], TrainConfig):
        raise UserError(f"script={script}: it does not train; for scores, call trierl.evaluate")
    if flags.get("lora_rank") is None and not flags.get("resume"):
        flags = {**flags, "lora_rank": rank_to_train(flags.get("model_name"))}
    config = config_from_keywords(names, flags)
    if tokenizer is not None and not isinstance(config.model_name, InMemory):
        raise UserError("tokenizer= goes with a loaded model as model_name=")
    try:
        call_main(lambda given=None: names["main"](given or _with_saved_model(config, tokenizer)))
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            return None
        if stop.code:  # 0 is the end of --check
            raise
    log = Path(config.output_dir) / "metrics.jsonl"
    lines = log.read_text().splitlines() if log.is_file() and not config.check else []
    return TrainResult(Path(config.output_dir), [json.loads(line) for line in lines])


def evaluate(*checkpoints: Any, tokenizer: Any = None, **flags: Any) -> Any:
    """What `eval.py --json` prints: a dict, or for several checkpoints a list of them.

    Keywords are the flags of eval.py. `data`, `reward` and `task` are as in `train`. A checkpoint
    may be a loaded model, with its `tokenizer`.
    """
    with _leaving_no_state(), tempfile.TemporaryDirectory() as scratch:
        names, sources = _load_script("eval"), []
        listed = [x for one in checkpoints for x in (one if isinstance(one, list) else [one])]
        for number, checkpoint in enumerate(listed):
            if not isinstance(checkpoint, str | os.PathLike):
                save_loaded_model(Path(scratch, f"model-{number}"), checkpoint, tokenizer)
                checkpoint = Path(scratch, f"model-{number}")
            sources.append(os.fspath(checkpoint))
        config = config_from_keywords(names, flags, sources)
        summaries = call_main(lambda: [summary for _, summary, _ in names["evaluate"](config)])
    results = json.loads(json.dumps(summaries[-len(sources) :]))  # a report may add the start
    return results[0] if len(results) == 1 else results


def _load_script(script: str | os.PathLike) -> Mapping[str, Any]:
    path = Path(script).expanduser()
    path = path if path.suffix == ".py" and path.is_file() else bundled_script(os.fspath(script))
    names = run_file(path, f"script={script}")
    missing = {"Config", "parse_flags", "main"} - names.keys()
    if missing:
        raise UserError(
            f"script={script}: it has no {min(missing)}; start from a copy of a bundled script"
        )
    mark_as_defined_in(names)
    return names


def _with_saved_model(config: TrainConfig, tokenizer: Any) -> TrainConfig:
    """Save a loaded model in the run folder, as a worker, a resume and scoring all read it."""
    model = config.model_name
    if not isinstance(model, InMemory):
        return config
    if config.starting_model != model:
        raise UserError("give a loaded model as model_name=, or sft_model_path=, and not both")
    folder = Path(config.output_dir, START_FOLDER)
    if not (config.resume and folder.is_dir()):
        on_main(lambda: check_unused(folder.parent))
        if not config.resume:
            check_destination(config)
        on_main(lambda: save_loaded_model(folder, model.value, tokenizer, config))
    return replace(config, model_name=str(folder))


@contextmanager
def _leaving_no_state() -> Iterator[None]:
    """Undo a script's changes to the process. Usage and file errors become `UserError`."""
    path, wandb_folders = sys.path[:], {"WANDB_CACHE_DIR", "WANDB_DATA_DIR"} - os.environ.keys()
    try:
        yield
    except (UsageError, OSError) as error:
        _release_frames(error)
        raise UserError(str(error).removesuffix(" (see --help)")) from error
    except (UserError, KeyboardInterrupt) as error:
        _release_frames(error)
        raise
    finally:
        sys.path[:] = path
        for name in wandb_folders:
            os.environ.pop(name, None)
        gc.collect()  # reference cycles, other libraries' too, hold models, files and processes
        keep_freed_memory(False)


def _release_frames(error: BaseException | None) -> None:
    """Drop the variables in its traceback. A notebook keeps the last error, and so their model."""
    seen = []
    while error is not None and error not in seen:
        traceback.clear_frames(error.__traceback__)
        seen.append(error)
        error = error.__cause__
