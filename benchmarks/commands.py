"""CPU seconds of everyday commands on a tiny model, which leaves the time that is spent around it.

python benchmarks/commands.py
python benchmarks/commands.py --clone ../earlier_release --only help large_step
"""

import os
import resource
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs from a plain clone too

from large_file import write_rows

import trierl
from trierl.cli.parser import Parser
from trierl.config import at_least

ROOT = Path(__file__).resolve().parents[1]
TRAIN = "--model_name gpt-nano --max_steps 1 --report_to none --overwrite --output_dir"
SHORT = "--max_new_tokens 8 --test_limit 16 --eval_limit 16"
AGENT = """
def agent(client, row):
    messages = [{"role": "user", "content": row["question"]}]
    reply = client.chat.completions.create(model="policy", messages=messages)
    return float(str(row["answer"]) in reply.choices[0].message.content)
"""
FROM_PYTHON = """
import json, sys, trierl
rows = [json.loads(line) for line in open(sys.argv[1])]
trierl.train(model_name="gpt-nano", data=rows, max_steps=1, max_new_tokens=8, test_limit=16,
             eval_limit=16, report_to="none", output_dir="python", overwrite=True)
"""
# The words after `python`. `eval` and `inspect` read the run of the `step` before them.
COMMANDS = {
    "help": "-m trierl --help",
    "script_help": "-m trierl grpo_custom --help",
    "step": f"-m trierl grpo_custom --data small.csv {SHORT} {TRAIN} small",
    "check": f"-m trierl grpo_custom --data small.csv --check {TRAIN} check",
    "eval": "-m trierl eval small --limit 16",
    "inspect": "-m trierl inspect small",
    "python": "from_python.py small.jsonl",
    "sft": f"-m trierl sft_train --task custom --data small.csv --eval_limit 16 {TRAIN} sft",
    "ppo": f"-m trierl ppo_24game --eval_limit 16 {TRAIN} ppo",
    "tools": f"-m trierl grpo_tools --max_turns 2 {SHORT} {TRAIN} tools",
    "agent": f"-m trierl grpo_tools --data small.csv --agent agent.py:agent {SHORT} {TRAIN} agent",
    "large_step": f"-m trierl grpo_custom --data large.csv {SHORT} {TRAIN} large",
    "large_check": f"-m trierl grpo_custom --data large.csv --check {TRAIN} check",
    "large_eval": "-m trierl eval large --limit 16",
    "large_python": "from_python.py large.jsonl",
    "large_sft": f"-m trierl sft_train --task custom --data large.csv --eval_limit 16 {TRAIN} sft",
}


def parse_flags() -> Namespace:
    parser = Parser(__doc__)
    parser.add_argument("--clone", type=Path, default=ROOT, help="the trierl to time")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS, help="commands")
    parser.add_argument("--rows", type=at_least(1), default=100_000, help="in the large file")
    return parser.parse_args()


def seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    args = parse_flags()
    environment = {**os.environ, "PYTHONPATH": str(args.clone.resolve()), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("csv", "jsonl"):
            write_rows(Path(folder, f"small.{suffix}"), 200)
            write_rows(Path(folder, f"large.{suffix}"), args.rows)
        Path(folder, "agent.py").write_text(AGENT)
        Path(folder, "from_python.py").write_text(FROM_PYTHON)
        for name in args.only:
            start = seconds_of_children()
            words = [sys.executable, *COMMANDS[name].split()]
            ended = subprocess.run(
                words, cwd=folder, env=environment, capture_output=True, text=True, check=False
            )
            found = f"{seconds_of_children() - start:.1f} s"
            if ended.returncode:
                found = "failed: " + ended.stderr.strip().rpartition("\n")[2]
            print(f"{name:14}{found}", flush=True)


if __name__ == "__main__":
    trierl.run_script(main)
