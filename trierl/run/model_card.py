"""The README.md of best/ and final/, with the Hub's metadata."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from trierl.config import TrainConfig
from trierl.core import in_memory
from trierl.core.local_paths import HIDDEN, public
from trierl.core.paths import BUNDLED_ROOT
from trierl.core.run_folder import HUB_ID, RUN_FILE, Origin, read_origin, read_record
from trierl.data.file_lists import named_files
from trierl.model.presets import PRESETS
from trierl.run.checkpoints import atomic
from trierl.run.dev import logged_scores, start_scores

TestScores = Mapping[str, Mapping[str, Any]]  # the "before" and "after" of result.json

CARD_FILE = "README.md"
SCORES = re.compile(r"^\| Model \| Step \| Split .*\n(\|.*\n)*", re.M)
TABLE_HEAD = "| Model | Step | Split | Accuracy | Mean reward |\n|---|---|---|---|---|\n"
# These say where a run was kept and logged, and not what it learned.
UNSHOWN_FLAGS = ("output_dir", "resume", "overwrite", "save_path", "report_to", "wandb_")
ALWAYS_SHOWN = ("model_name", "learning_rate")  # LoRA has another default rate
NOT_FILES = {"generated:": "the task's own rows", "python:data": "rows given from Python"}
SNIPPET = """from transformers import pipeline

model = "."  # this folder, or its id on the Hub
generate = pipeline("{task}", model=model)
{prompt}
greedy = dict(max_new_tokens={limit}, do_sample=False)
output = generate({arguments}, return_full_text=False)
print(output[0]["generated_text"])"""
PROMPTS = {
    "text": 'prompt = "Your prompt"',
    "chat": 'prompt = [{"role": "user", "content": "Your question"}]',
    "images": 'image = {"type": "image", "url": "picture.png"}\n'
    'prompt = [{"role": "user", "content": [image, {"type": "text", "text": "Your question"}]}]',
}
CARD = """---
{metadata}
---

# A fine-tuning of {base}

It was trained with trierl, on {data}.{adapter}

## Use

{snippet}

Any system prompt and template variables that all training prompts shared are the chat template's \
defaults.

## Training

These are the weights after step {step} of this command. {remarks}

{command}

## Scores

{scores}
"before" is the model that the run started from. The dev rows chose the run's best step, so a test \
score is the fairer one.
"""


def write_card(folder: Path, origin: Origin, config: TrainConfig, prompt_kind: str) -> None:
    """`prompt_kind` is a key of PROMPTS. `update_scores` fills in the scores."""
    base = public(origin.model_name or "")
    is_on_hub = HUB_ID.fullmatch(base) and base not in PRESETS and not Path(base).exists()
    data = public(list((named_files(origin.data) or {"": origin.data or ""}).values()))
    data_sets = [re.split("[:@]", name)[1] for name in data if name.startswith("hf:")]
    task = "image-text-to-text" if prompt_kind == "images" else "text-generation"
    metadata = ModelCardData(
        base_model=base if is_on_hub else None,
        datasets=data_sets or None,
        library_name="transformers",
        pipeline_tag=task,
        tags=["trierl"],
    )
    has_adapter = (folder / "adapter").is_dir()
    command = _command(config)
    card = CARD.format(
        metadata=metadata.to_yaml(),
        base=_code(base),
        data=", ".join(NOT_FILES.get(name) or _code(name) for name in data),
        adapter=" Its LoRA adapter is merged in, and is also in `adapter/`." * has_adapter,
        snippet=_block(_snippet(task, prompt_kind, origin.max_new_tokens), "python"),
        step=origin.step,
        remarks=" ".join(_remarks(config, command)),
        command=_block(command, "sh"),
        scores=TABLE_HEAD,
    )
    (folder / CARD_FILE).write_bytes(card.encode(errors="replace"))


def _snippet(task: str, prompt_kind: str, limit: int | None) -> str:
    has_images = prompt_kind == "images"
    return SNIPPET.format(
        task=task,
        prompt=PROMPTS[prompt_kind],
        arguments="text=prompt, generate_kwargs=greedy" if has_images else "prompt, **greedy",
        limit=limit,
    )


def _command(config: TrainConfig) -> str:
    """With the flags that differ from the script's defaults."""
    is_bundled = (BUNDLED_ROOT / config.script).is_file()
    lines = [f"trierl {Path(config.script).stem}" if is_bundled else f"python {config.script}"]
    flags = public(config.as_flags())
    for field in fields(config):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        value = flags.get(field.name)
        is_unset = value is None or (value in ("", []) and not default)
        if is_unset or field.name.startswith(UNSHOWN_FLAGS):
            continue
        if field.name in ALWAYS_SHOWN or value != default:
            lines.append(_flag(field.name, value))
    return " \\\n  ".join(lines)


def _remarks(config: TrainConfig, command: str) -> list[str]:
    """Where the command differs from what was run."""
    remarks = ["Files are named without their folders."]
    if f" {in_memory.PREFIX}" in command:
        remarks.append(f"`{in_memory.PREFIX}NAME` stands for an object given to `trierl.train`.")
    changed = read_record(Path(config.output_dir, RUN_FILE)).get("changed_flags", [])
    listed = ", ".join(_code(f"--{x}") for x in changed if not x.startswith(UNSHOWN_FLAGS))
    if listed:
        remarks.append(f"A resume changed {listed} along the way, so one run of it may differ.")
    return remarks


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    files = named_files(value) if name == "data" else None
    if files:
        value = list(files.values())
    words = [str(x).removeprefix(HIDDEN) for x in (value if isinstance(value, list) else [value])]
    return shlex.join([f"--{name}", *words])


def _fence(text: str, least: int) -> str:
    """More backticks than the text has in a row, so that it stays text."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest + 1)


def _code(name: str) -> str:
    text = " ".join(name.removeprefix(HIDDEN).split())
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def update_scores(folders: Iterable[Path], test: TestScores | None = None) -> None:
    """Rewrite the table in the cards of these models of a run. The rest of a card is kept."""
    for folder in folders:
        path = folder / CARD_FILE
        card = path.read_bytes().decode(errors="replace") if path.is_file() else ""
        tables = list(SCORES.finditer(card))
        if tables:  # the last, as a system prompt in the command could look like one
            start, end = tables[-1].span()
            with atomic(path) as partial:
                partial.write_bytes((card[:start] + _table(folder, test) + card[end:]).encode())


def _table(folder: Path, test: TestScores | None) -> str:
    origin = read_origin(str(folder))
    dev = origin.dev_scores or logged_scores(folder.parent, origin.step, "dev/")
    rows: list[tuple[str, int | None, str, Mapping[str, Any]]] = [
        ("before", 0, "dev", start_scores(folder.parent)),
        ("after", origin.step, "dev", dev),
    ]
    if test and read_origin(test["after"]["model"]).step == origin.step:
        split = f"test ({test['after']['n']:,} rows)"
        rows += [("before", 0, split, test["before"]), ("after", origin.step, split, test["after"])]
    lines = []
    for model, step, split, scores in rows:
        if "accuracy" in scores:
            reward = "" if scores.get("reward") is None else f"{scores['reward']:.3g}"
            lines.append(f"| {model} | {step} | {split} | {scores['accuracy']:.1%} | {reward} |\n")
    return TABLE_HEAD + ("".join(lines) or f"| after | {origin.step} | not scored | | |\n")
