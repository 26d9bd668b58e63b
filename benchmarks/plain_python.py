"""The verdicts of plain Python and pytest, for sandbox.py to compare with. It runs in sandlock.

Each line of stdin is a case: the files to write, and a limit. Each gets a fork of this process.
"""

import json
import os
import random
import resource
import signal
import sys
import tempfile
from pathlib import Path

import pytest


def run_case(files: dict[str, str], seconds: int) -> bool:
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    signal.alarm(30 * seconds)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    random.seed(0)
    if "program.py" in files:
        exec(compile(files["program.py"], "program.py", "exec"), {"__name__": "__main__"})
        return True
    for name, text in files.items():
        Path(name).write_text(text, encoding="utf-8")
    Path("pytest.ini").touch()
    return pytest.main(["-x", "--tb=no", "-p", "no:unraisableexception"]) == 0


def main() -> None:
    for line in sys.stdin:
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
            child = os.fork()
            if not child:
                has_passed = False
                try:
                    os.chdir(folder)
                    has_passed = run_case(*json.loads(line))
                finally:
                    os._exit(42 if has_passed else 1)
            _, status, usage = os.wait4(child, 0)
        has_passed = os.waitstatus_to_exitcode(status) == 42
        print(json.dumps([has_passed, usage.ru_utime + usage.ru_stime]), flush=True)


if __name__ == "__main__":
    main()
