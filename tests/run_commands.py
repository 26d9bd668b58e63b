"""Runs a JSON file's commands under one torchrun, as each new process imports for seconds."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from tests.helpers import run_script
from trierl import ranks

with ranks.joined():
    for name, (script, words) in json.loads(Path(sys.argv[1]).read_text()).items():
        with Path(f"{name}.out{ranks.rank()}").open("w") as output, redirect_stdout(output):
            try:
                run_script(script, words.replace("$RANK", str(ranks.rank())))
            except SystemExit as stop:
                output.write(f"exit: {stop.code}")
