"""How the time and memory of reading and splitting a data file grow with its rows.

python benchmarks/large_file.py
"""

import json
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

import torch

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least
from trierl.run.metrics import peak_bytes


def parse_flags() -> Namespace:
    parser, sizes = Parser(__doc__), [100_000, 1_000_000]
    parser.add_argument("--rows", nargs="+", type=at_least(1), default=sizes, help="to try")
    return parser.parse_args()


def write_rows(path: Path, count: int) -> None:
    rows = ({"question": f"What is {n} plus {n % 97}?", "answer": n + n % 97} for n in range(count))
    with path.open("w") as file:
        if path.suffix == ".csv":
            file.write("question,answer\n")
            file.writelines("{question},{answer}\n".format(**row) for row in rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def load(path: Path) -> tuple[float, int]:
    """Seconds, and the growth of the process's peak memory."""
    task = trierl.load_task("custom")
    start, before = time.perf_counter(), peak_bytes(torch.device("cpu"))
    trierl.load_splits(task, path)
    return time.perf_counter() - start, peak_bytes(torch.device("cpu")) - before


def main() -> None:
    args = parse_flags()
    with tempfile.TemporaryDirectory() as folder:
        for path in (Path(folder, name) for name in ("rows.csv", "rows.jsonl")):
            for count in args.rows:
                write_rows(path, count)
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                    seconds, memory = fresh.submit(load, path).result()
                about = f"{path.name}, {count:,} rows, {path.stat().st_size / 1e6:.0f} MB"
                print(f"{about}: {seconds:.1f} s, {memory / 1e6:.0f} MB of memory")


if __name__ == "__main__":
    trierl.run_script(main)
