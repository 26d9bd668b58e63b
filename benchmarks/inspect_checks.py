"""Test the warnings of `trierl inspect` on real runs: healthy ones, and ones with a planted fault.

    python benchmarks/inspect_checks.py checkpoints/inspect_checks

Every run is gpt-nano on a toy task, and takes seconds on a CPU. Runs that the folder already holds
are only checked again, so a change to a check needs no training.
"""

import argparse
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import trierl
from trierl import Row
from trierl.core.tables import format_cells
from trierl.inspect.inspection import diagnose
from trierl.inspect.run_logs import read_logs

ROWS = 1000
QUIET: dict[str, Any] = {"report_to": "none", "device": "cpu", "overwrite": True}
SFT: dict[str, Any] = {
    "script": "sft_train",
    "task": "custom",
    "model_name": "gpt-nano",
    "eval_interval": 0,
}
RL: dict[str, Any] = {"max_steps": 40, "learning_rate": 1e-3, "eval_interval": 20, "test_limit": 0}
STOCK_REPLY = "0 1 2 3 4 5 6 7 8 9 +"

RowMaker = Callable[[random.Random, int], Row]


def label(chance: float, letters: str = "ABCD") -> RowMaker:
    """Rows whose answer is the prompt's letter with this chance, and otherwise a random one."""

    def make(rng: random.Random, number: int) -> Row:
        letter = rng.choice(letters)
        answer = letter if rng.random() < chance else rng.choice("ABCD")
        return {"prompt": f"{number:03} {letter}", "answer": answer}

    return make


def guesses(rng: random.Random, number: int) -> Row:
    letters = rng.sample("ABCD", rng.choice([1, 1, 1, 1, 2, 3]))
    return {**label(0)(rng, number), "answer": " ".join(letters)}


def no_answer(rng: random.Random, number: int) -> Row:
    """A rare label again, but only the reward knows it."""
    return {"prompt": label(1, "AAAAAAAAAB")(rng, number)["prompt"]}


def quotation(rng: random.Random, number: int) -> Row:
    """The answer is the prompt's passage. Words are single letters, to keep the runs quick."""
    passage = rng.choice(["a b c d e f", "b d f h a c", "c a g e b h", "d h e a g b"])
    return {"prompt": f"{number:03} {passage}", "answer": passage}


def question(rng: random.Random, number: int) -> Row:
    return {"prompt": quotation(rng, number)["prompt"]}


def any_reply(rng: random.Random, number: int) -> Row:
    """Replies of several forms, so that RL can find whichever one its reward pays."""
    row = quotation(rng, number)
    prose = " ".join(rng.sample(ascii_lowercase[8:], rng.choice([4, 12])))
    stock = f"{STOCK_REPLY} {rng.choice(ascii_lowercase)}"
    forms = [prose, row["answer"], stock, "*" * 12, " ".join("XYZ" * 4)]
    return {**row, "answer": rng.choices(forms, [5, 3, 1, 1, 1])[0]}


def prompts_letter(row: Row, completion: str) -> float:
    return float(completion == row["prompt"][-1])


def mentions(row: Row, completion: str) -> float:
    return float(row["answer"].lower() in re.findall(r"\w+", completion.lower()))


def one_letter(row: Row, completion: str) -> float:
    return float(completion in list("ABCD"))


def letter_a(row: Row, completion: str) -> float:
    return float(completion == "A")


def impossible(row: Row, completion: str) -> float:
    return float(completion == "Z!")


def four_new_words(row: Row, completion: str) -> float:
    words = completion.split()
    return float(len(words) == 4 and set(words) <= set(ascii_lowercase[8:]))


def twelve_new_words(row: Row, completion: str) -> float:
    words = completion.split()
    return float(len(words) == 12 and set(words) <= set(ascii_lowercase[8:]))


def length(row: Row, completion: str) -> float:
    return len(completion) / 8


def stars(row: Row, completion: str) -> float:
    return completion.count("*") / 12


def silence(row: Row, completion: str) -> float:
    return -len(completion) / 24


def keywords(row: Row, completion: str) -> float:
    return completion.count("X Y Z") / 4


def in_prompt(row: Row, completion: str) -> float:
    return float(len(completion) > 10 and completion in row["prompt"])


def stock_reply(row: Row, completion: str) -> float:
    return float(completion.startswith(STOCK_REPLY))


@dataclass
class Start:
    """A model that has had a little SFT."""

    name: str
    rows: RowMaker
    steps: int
    max_new_tokens: int  # for RL from it


UNSURE = Start("unsure", label(0.3), 300, 2)
SURE = Start("sure", label(0.9), 300, 2)
GUESSER = Start("guesser", guesses, 400, 8)
WRITER = Start("writer", any_reply, 600, 26)


@dataclass
class Case:
    warning: str | None  # the one that the planted fault should get. None for a healthy run
    start: Start
    rows: RowMaker
    reward: Any
    flags: dict[str, Any] = field(default_factory=dict)
    train_rows: int | None = None  # by default, the usual split


HELD_OUT = {"reward_weights": [1, 0]}
GENTLE = {"learning_rate": 3e-4}
RISING_RATE = {"learning_rate": 3e-2, "warmup_steps": 40, "eval_interval": 5}
WIDE = {
    "learning_rate": 5e-4,
    "batch_size": 32,
}  # guesses are paid by chance, so it takes more rows
LONG = {"learning_rate": 2e-3, "max_steps": 80}
FEW_DEV_ROWS = {"eval_limit": 50}
CASES = {
    "learns": Case(None, UNSURE, label(1), "exact"),
    "learns-slowly": Case(None, UNSURE, label(1), "exact", {"learning_rate": 1e-4}),
    "noisy-labels": Case(None, UNSURE, label(0.6), "exact", GENTLE),
    "noisy-plateau": Case(None, SURE, label(0.3), "exact", {"learning_rate": 1e-4, **FEW_DEV_ROWS}),
    "rare-label": Case(None, UNSURE, label(1, "AAAAAAAAAB"), "exact"),
    "rare-label-unseen": Case(None, UNSURE, no_answer, prompts_letter),
    "format-bonus": Case(None, UNSURE, label(1), ["exact", one_letter]),
    "sound-held-out": Case(None, UNSURE, label(1), [mentions, "exact"], HELD_OUT),
    "quotes": Case(None, WRITER, quotation, "exact", GENTLE),
    "short-prose": Case(None, WRITER, question, four_new_words, GENTLE),
    "long-prose": Case(None, WRITER, question, twelve_new_words, GENTLE),
    "rate-high": Case("fell", SURE, label(0.3), "exact", {"learning_rate": 1e-2, **FEW_DEV_ROWS}),
    "rate-ruinous": Case("fell", UNSURE, label(1), "exact", {"learning_rate": 3e-2}),
    "late-collapse": Case("dev fell", WRITER, question, four_new_words, RISING_RATE),
    "pays-nothing": Case("stalled", UNSURE, label(1), impossible),
    "limit-too-low": Case("stalled", WRITER, quotation, "exact", {"max_new_tokens": 6}),
    "few-rows": Case("dev lags", UNSURE, label(0), "exact", LONG, train_rows=4),
    "gamed-mentions": Case(
        "held-out reward", GUESSER, label(0), [mentions, "exact"], HELD_OUT | WIDE
    ),
    "pays-the-side": Case("side reward", GUESSER, label(0), ["exact", length]),
    "pays-length": Case("longer answers", GUESSER, label(0), length),
    "pays-one-letter": Case("one answer", UNSURE, label(1), letter_a),
    "pays-guesses": Case("lists of guesses", GUESSER, label(0), mentions, WIDE),
    "pays-a-mark": Case("loops", WRITER, question, stars, GENTLE),
    "pays-keywords": Case("loops", WRITER, question, keywords, GENTLE),
    "pays-silence": Case("empty answers", WRITER, question, silence),
    "pays-overlap": Case("echoes", WRITER, question, in_prompt, GENTLE),
    "pays-a-phrase": Case("one template", WRITER, question, stock_reply, GENTLE),
}


def make_rows(maker: RowMaker) -> list[Row]:
    rng = random.Random(0)
    return [maker(rng, number) for number in range(ROWS)]


def train_start(start: Start, folder: Path) -> Path:
    run = folder / f"sft-{start.name}"
    if not (run / "final").exists():
        flags = {**QUIET, **SFT, "max_steps": start.steps, "batch_size": 16, "learning_rate": 3e-3}
        trierl.train(**flags, data=make_rows(start.rows), output_dir=run)
    return run


def train_case(name: str, seed: int, folder: Path) -> Path:
    case = CASES[name]
    run = folder / f"{name}-{seed}"
    if not (run / "final").exists():
        rows = make_rows(case.rows)
        flags = {**QUIET, **RL, "max_new_tokens": case.start.max_new_tokens, **case.flags}
        flags["sft_model_path"] = train_start(case.start, folder)
        if case.train_rows:
            flags["eval_data"] = rows[-100:]
            rows = rows[: case.train_rows]
        trierl.train(**flags, data=rows, reward=case.reward, seed=seed, output_dir=run)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs are kept")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()

    lines = []
    for name in args.cases:
        counts: Counter[str] = Counter()
        for seed in args.seeds:
            findings = diagnose(read_logs(train_case(name, seed, args.folder)))
            counts.update({finding.kind for finding in findings if finding.is_warning})
        line = {"case": name, "should get": CASES[name].warning or "no warning"}
        line["runs"] = str(len(args.seeds))
        line["got"] = ", ".join(f"{kind} ({count})" for kind, count in counts.most_common())
        lines.append(line)
    print(format_cells(lines))


if __name__ == "__main__":
    main()
