"""How the time and memory that a data file takes before training grow with its rows.

python benchmarks/large_file.py
python benchmarks/large_file.py --rows 100000 --model_name HuggingFaceTB/SmolLM2-135M-Instruct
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
    parser.add_argument("--model_name", help="also time all that precedes this model's first step")
    return parser.parse_args()


def write_rows(path: Path, count: int) -> None:
    rows = ({"question": f"What is {n} plus {n % 97}?", "answer": n + n % 97} for n in range(count))
    with path.open("w") as file:
        if path.suffix == ".csv":
            file.write("question,answer\n")
            file.writelines("{question},{answer}\n".format(**row) for row in rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path, model_name: str | None) -> str:
    """Seconds are those of the processor, so other work on the machine does not count."""
    task = trierl.load_task("custom")
    start, before = time.process_time(), peak_bytes(torch.device("cpu"))
    trierl.load_splits(task, path)
    seconds, memory = time.process_time() - start, peak_bytes(torch.device("cpu")) - before
    found = f"{seconds:.1f} s and {memory / 1e6:.0f} MB of memory to read and split"
    if model_name:
        start = time.process_time()
        trierl.train(data=path, model_name=model_name, check=True, output_dir=path.parent / "run")
        found += f", {time.process_time() - start:.1f} s for all of --check"
    return found


def main() -> None:
    args = parse_flags()
    with tempfile.TemporaryDirectory() as folder:
        for path in (Path(folder, name) for name in ("rows.csv", "rows.jsonl")):
            for count in args.rows:
                write_rows(path, count)
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                    found = fresh.submit(measure, path, args.model_name).result()
                print(f"{path.name}, {count:,} rows, {path.stat().st_size / 1e6:.0f} MB: {found}")


if __name__ == "__main__":
    trierl.run_script(main)
