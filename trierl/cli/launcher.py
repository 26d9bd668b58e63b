"""The `trierl` command, which runs the bundled scripts from any folder."""

import ast
import difflib
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

from trierl.cli.inspect_command import inspect
from trierl.core.errors import UserError, exit_with, note
from trierl.core.paths import BUNDLED_ROOT, bundled
from trierl.core.version import __version__

USAGE = """\
trierl demo [--seed N]      SFT, RL and a before/after table on a tiny model, with no download
trierl SCRIPT [flags]       what `python SCRIPT.py` does in a clone; see `trierl SCRIPT --help`
trierl FILE.py [flags]      run a script of your own
trierl inspect RUN          a run's early and late samples, its curves, and what looks wrong
trierl copy SCRIPT [FILE]   copy a script here, to make it your own
trierl copy examples        copy the example tasks, rewards and config here

scripts:"""
BOTH = "--model_name gpt-nano --data bundled:data/names.txt --warmup_steps 20"
DEMO_SFT = (
    f"sft_train {BOTH} --max_steps 2000 --batch_size 32 --learning_rate 3e-3 --eval_interval 10 "
    "--stop_at_accuracy 0.3"
)
DEMO_RL = (
    f"grpo_name_reversal {BOTH} --algorithm maxrl --max_steps 400 --batch_size 32 "
    "--num_samples_per_prompt 16 --learning_rate 1.5e-3 --lr_schedule linear --adam_beta2 0.99"
)


def scripts() -> dict[str, Path]:
    patterns = "sft_*.py", "grpo_*.py", "ppo_*.py", "eval.py"
    return {path.stem: path for pattern in patterns for path in sorted(BUNDLED_ROOT.glob(pattern))}


def usage() -> str:
    lines = [USAGE]
    for name, path in scripts().items():
        about = path.read_text(encoding="utf-8").partition("\n")[0].strip('"')
        lines.append(f"  {name:20}{about}")
    return "\n".join(lines)


def bundled_script(name: str) -> Path:
    known, stem = scripts(), name.removesuffix(".py")
    if stem not in known:
        close = difflib.get_close_matches(stem, [*known, "demo", "copy", "inspect"], n=1)
        advice = f"did you mean {close[0]}?" if close else "`trierl --help` lists them"
        raise UserError(f"{name}: no such script or file; {advice}")
    return known[stem]


def own_script(path: Path) -> Path:
    """Refuse what would not run, or would run and do nothing."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path}: not valid Python ({error})") from error
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if "TASK" in names and names.isdisjoint({"__name__", "main"}):
        raise UserError(f"{path} is a task file: give it to a script, as --task {path}")
    sys.path.insert(0, str(path.resolve().parent))  # as python does
    return path


def run(script: Path, flags: list[str]) -> None:
    sys.argv = [str(script), *flags]
    runpy.run_path(str(script), run_name="__main__")


def demo(words: list[str]) -> None:
    flags = re.fullmatch(r"(?:--seed[ =]([0-9]{1,18}))?", " ".join(words))
    if not flags:
        raise UserError(
            "demo takes only --seed N, a whole number: it prints its commands, which you can change"
        )
    seed = int(flags[1] or 0)
    folder = f"checkpoints/demo-{seed}" if seed else "checkpoints/demo"
    both = f"--seed {seed} --report_to none --overwrite --output_dir {folder}"
    commands = (
        f"{DEMO_SFT} {both}/sft",
        f"{DEMO_RL} --sft_model_path {folder}/sft {both}/grpo",
        f"eval {folder}/sft {folder}/grpo",
    )
    for command in commands:
        note(f"\n$ trierl {command}")
        launch(command.split())


def copy(words: list[str]) -> None:
    if not 1 <= len(words) <= 2 or any(word.startswith("-") for word in words):
        raise UserError("copy takes a script and a name: trierl copy grpo_name_reversal mine.py")
    is_examples = words[0].rstrip("/") == "examples"
    source = bundled("examples") if is_examples else bundled_script(words[0])
    # Not `eval.py` and so on, which would then be run in place of the bundled ones.
    target = Path(source.name if is_examples else f"my_{source.name}")
    if len(words) == 2:
        named = Path(words[1]).expanduser()
        target = named / target if named.is_dir() and not is_examples else named
    if not is_examples and target.suffix != ".py":
        target = target.with_name(f"{target.name}.py")
    if target.exists() or target.is_symlink():
        raise UserError(f"{target} exists: give another name, as in `trierl copy {words[0]} NAME`")
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_examples:
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
        print(f"wrote {target}/")
    else:
        text = source.read_text(encoding="utf-8")
        for name, path in scripts().items():  # the commands in its help must work from here
            command = target.name if path == source else name
            text = text.replace(f"python {path.name}", f"trierl {command}")
        target.write_text(text, encoding="utf-8")
        print(f"wrote {target}: edit it, and run it as `trierl {shlex.quote(str(target))} --help`")


def launch(words: list[str]) -> None:
    name, *rest = words or ["--help"]
    wants_help = name in ("demo", "copy") and {"-h", "--help"} & {*rest}
    if name in ("-h", "--help", "help") or wants_help:
        print(usage())
    elif name == "--version":
        print(__version__)
    elif name == "demo":
        demo(rest)
    elif name == "copy":
        copy(rest)
    elif name == "inspect":
        inspect(rest)
    elif name.endswith(".py") and Path(name).is_file():
        run(own_script(Path(name)), rest)
    else:
        run(bundled_script(name), rest)


def main() -> None:
    try:
        launch(sys.argv[1:])
    except (UserError, OSError) as error:
        exit_with(str(error))
