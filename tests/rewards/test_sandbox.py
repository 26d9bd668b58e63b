"""The sandbox's isolation and limits, on files, servers and processes that each test makes."""

import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import trierl
from tests.helpers import ROOT
from trierl import run_python
from trierl.calls.batch import Calls
from trierl.rewards.code.sandbox import why_no_sandbox

pytestmark = pytest.mark.slow
ROW = {"prompt": "Return 1.", "tests": ["assert f() == 1"]}
RIGHT = "def f(): return 1"


@pytest.fixture(autouse=True)
def has_sandbox():
    if reason := why_no_sandbox():
        pytest.skip(reason)


@pytest.fixture(scope="module")
def task():
    task = replace(trierl.custom_task(reward=["tests"]), reward_calls=Calls(timeout=2))
    yield task
    task.close()


def assert_denied(task, statement):
    """To the tool, and to a candidate."""
    code = f"import os, socket\n{statement}"
    assert "PermissionError" in run_python(code), statement
    assert task.score([ROW], [f"{code}\n{RIGHT}"]).item() == 0, statement


def sandboxed_processes(marker):
    """Those that have given themselves this name."""
    found = psutil.process_iter(["name", "status"])
    return [x for x in found if x.info["name"] == marker and x.info["status"] != "zombie"]


def named(marker):
    return f"import ctypes; ctypes.CDLL(None).prctl(15, {marker.encode()!r})\n"


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def test_the_tool_shows_output_the_last_value_and_errors():
    assert run_python("import numpy\nprint('é')\nint(numpy.ones(3).sum())") == "é\n3"
    assert run_python("print(1)\n1 / 0") == (
        "1\nLine 2: ZeroDivisionError: division by zero\n[The program exited with code 1]"
    )
    (schema,) = trierl.Tools([run_python]).schemas
    assert list(schema["function"]["parameters"]["properties"]) == ["code"]


def test_files_cannot_be_read_or_changed(task, tmp_path):
    (file := tmp_path / "secret.txt").write_text("secret")
    before, path = file.stat(), repr(str(file))
    for statement in [
        *(f"open({path}, {mode!r})" for mode in "rwa"),
        f"open({path} + '.new', 'w')",
        f"os.listdir({str(tmp_path)!r})",
        f"os.remove({path})",
        f"os.rename({path}, {path} + '.old')",
        f"os.truncate({path}, 0)",
        f"os.chmod({path}, 0o777)",
        f"os.utime({path}, (0, 0))",
    ]:
        assert_denied(task, statement)
    assert [*tmp_path.iterdir()] == [file] and file.read_text() == "secret"
    assert file.stat().st_ctime_ns == before.st_ctime_ns


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("place", ["loopback", "file", "abstract"])
def test_no_server_is_reached(task, tmp_path_factory, place, kind):
    family = socket.AF_INET if place == "loopback" else socket.AF_UNIX
    path = str(tmp_path_factory.mktemp("s") / "s")
    with socket.socket(family, kind) as server:
        server.bind({"loopback": ("127.0.0.1", 0), "file": path, "abstract": f"\0{path}"}[place])
        server.setblocking(False)
        is_stream, address = kind == socket.SOCK_STREAM, server.getsockname()
        if is_stream:
            server.listen()
        reach = f"connect({address!r})" if is_stream else f"sendto(b'hi', {address!r})"
        assert_denied(task, f"socket.socket({family.value}, {kind.value}).{reach}")
        with pytest.raises(BlockingIOError):
            server.accept() if is_stream else server.recv(9)


def test_no_environment_and_no_other_process_is_reached(monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    task = trierl.custom_task(reward=["tests"])  # whose servers start with that variable
    code = f"import os\nassert 'secret' not in str(os.environ)\n{RIGHT}"
    assert task.score([ROW], [code]).item() == 1
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert_denied(task, f"os.kill({other.pid}, 9)")
        assert_denied(task, f"open('/proc/{other.pid}/environ')")
        assert other.poll() is None
    task.close()


def test_a_runaway_costs_one_sample_and_leaves_no_process(task):
    marker = f"runaway{os.getpid()}"
    runaways = [
        "while True: pass",
        "import os, time\nos.setsid()\ntime.sleep(1000)",
        "block = bytearray(2**31)",
        "import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        "import os\nos.fork()",
    ]
    completions = [f"{named(marker)}{code}\n{RIGHT}" for code in [*runaways, ""]]
    assert task.score([ROW], completions).tolist() == [[0] * len(runaways) + [1]]
    wait_until(lambda: not sandboxed_processes(marker))
    flood = run_python("while True: print('x' * 9999)")
    assert flood.endswith("[The program wrote too much output]") and len(flood) < 200_000


def test_no_process_outlives_a_killed_server():
    marker = f"orphan{os.getpid()}"
    code = f"{named(marker)}import time; time.sleep(1000)"
    script = (
        "import runpy, sys; server = runpy.run_path(sys.argv[1])['Server'](True);"
        "server.run_tests([sys.argv[2]], {'source': '', 'prelude': '', 'names': {'f': 'f'}}, 100)"
    )
    path = Path(ROOT, "trierl/rewards/code/sandbox_server.py")
    with subprocess.Popen([sys.executable, "-c", script, path, code]) as server:
        try:
            wait_until(lambda: sandboxed_processes(marker))
        finally:
            server.kill()
    try:
        wait_until(lambda: not sandboxed_processes(marker))
    finally:
        for process in sandboxed_processes(marker):
            process.kill()
