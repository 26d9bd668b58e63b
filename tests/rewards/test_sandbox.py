"""The sandbox's isolation and limits, on files, servers and processes that each test makes."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil
import pytest

import trierl
from tests.helpers import ROOT
from trierl import run_python
from trierl.calls.batch import Calls
from trierl.rewards.code import sandbox
from trierl.rewards.code.code_tests import TestColumns
from trierl.rewards.code.sandbox import SERVERS, Sandbox, why_no_sandlock

pytestmark = pytest.mark.slow
ROW = {"prompt": "Return 1.", "tests": ["assert f() == 1"]}
RIGHT = "def f(): return 1"


@pytest.fixture
def has_sandlock():
    if why_no_sandlock():
        pytest.skip(why_no_sandlock())


@pytest.fixture(scope="module", params=SERVERS)
def box(request):
    """Each sandbox alone."""
    if request.param == "sandlock" and why_no_sandlock():
        pytest.skip(why_no_sandlock())
    box = Sandbox([request.param])
    yield box
    box.close()


def run(box, code, seconds=10):
    return box.run({"role": "tool", "code": [code]}, "", seconds)


def assert_denied(box, statement):
    """WebAssembly has no such file or function, and sandlock refuses."""
    result = run(box, f"import os, socket\n{statement}")
    errors = ("PermissionError", "FileNotFoundError", "OSError", "AttributeError")
    assert result.problem and any(x in result.output for x in errors), (statement, result)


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
    assert run_python("print('é')\n1 + 2") == "é\n3"
    assert run_python("print(1)\n1 / 0") == (
        "1\nLine 2: ZeroDivisionError: division by zero\n[The program exited with code 1]"
    )
    (schema,) = trierl.Tools([run_python]).schemas
    assert list(schema["function"]["parameters"]["properties"]) == ["code"]


def test_files_cannot_be_read_or_changed(box, tmp_path):
    (file := tmp_path / "secret.txt").write_text("secret")
    before, path = file.stat(), repr(str(file))
    for statement in [
        *(f"open({path}, {mode!r})" for mode in "rwa"),
        f"open({path} + '.new', 'w')",
        f"os.listdir({str(tmp_path)!r})",
        f"os.remove({path})",
        f"os.rename({path}, {path} + '.old')",
        f"os.truncate({path}, 0)",
        f"os.utime({path}, (0, 0))",
        f"open('../' * 9 + {path})",
        "open('../stdout')",
        "open('new', 'w')",
    ]:
        assert_denied(box, statement)
    run(box, f"import os; os.chmod({path}, 0o777)")  # in WebAssembly it does nothing, quietly
    assert [*tmp_path.iterdir()] == [file] and file.read_text() == "secret"
    assert file.stat().st_ctime_ns == before.st_ctime_ns


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("place", ["loopback", "file", "abstract"])
def test_no_server_is_reached(box, tmp_path_factory, place, kind):
    family = socket.AF_INET if place == "loopback" else socket.AF_UNIX
    path = str(tmp_path_factory.mktemp("s") / "s")
    with socket.socket(family, kind) as server:
        server.bind({"loopback": ("127.0.0.1", 0), "file": path, "abstract": f"\0{path}"}[place])
        server.setblocking(False)
        is_stream, address = kind == socket.SOCK_STREAM, server.getsockname()
        if is_stream:
            server.listen()
        reach = f"connect({address!r})" if is_stream else f"sendto(b'hi', {address!r})"
        assert_denied(box, f"socket.socket({family.value}, {kind.value}).{reach}")
        with pytest.raises(BlockingIOError):
            server.accept() if is_stream else server.recv(9)


def test_no_environment_and_no_other_process_is_reached(box, monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    box.close()  # so that its servers start with that variable
    assert run(box, "import os\n'secret' in str(os.environ)") == ("False\n", "")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert_denied(box, f"os.kill({other.pid}, 9)")
        assert_denied(box, f"open('/proc/{other.pid}/environ')")
        assert other.poll() is None


def test_a_runaway_costs_only_its_own_job(box, monkeypatch):
    for code in ["while True: pass", "import time; time.sleep(1000)"]:
        assert run(box, f"print(1)\n{code}", seconds=1) == ("1\n", "ran out of time")
    assert "MemoryError" in run(box, "block = bytearray(2**30 + 2**29)").output
    assert run(box, "import os\nos.fork()").problem
    assert run(box, "import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))").problem
    flood = run(box, "while True: print('x' * 9999)")
    assert flood.problem == "wrote too much output" and len(flood.output) <= sandbox.OUTPUT_BYTES
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "CLOCK_FACTOR", 1)
        blocked = run(box, "import select; select.select([], [], [], 1000)", seconds=1)
    assert blocked.problem == "ran out of time"
    assert run(box, "6 * 7") == ("42\n", "")


def test_a_job_leaves_nothing_for_the_next_and_its_draws_repeat(box):
    code = "import math, random\nprint(math.pi, random.random(), hash('a'))\nmath.pi = 3"
    first = run(box, code)
    assert first.output.startswith("3.14") and run(box, code) == first


def test_more_workers_than_cores_change_no_verdict():
    """Each program needs a third of its limit, so sharing a core would use up the clock's."""
    task = replace(trierl.custom_task(reward=["tests"]), reward_calls=Calls(64, timeout=0.3))
    busy = "import time\nend = time.perf_counter() + 0.1\nwhile time.perf_counter() < end: pass"
    assert task.score([ROW], [f"{busy}\n{RIGHT}"] * 24).sum() == 24
    task.close()


def test_what_webassembly_lacks_is_run_in_sandlock(has_sandlock):
    assert run_python("import sys; sys.platform") == "'wasi'"
    assert run_python("print(1)\nimport numpy\nint(numpy.ones(3).sum())") == "1\n3"
    assert run_python("import asyncio; asyncio.run(asyncio.sleep(0, 5))") == "5"
    task = trierl.custom_task(reward=["tests"])
    row = {"prompt": "Zeros.", "tests": "def test_f(): assert f().shape == (2,)"}
    replies = [f"def f():\n    import numpy\n    return numpy.zeros({n})" for n in (2, 3)]
    assert task.score([row], replies).tolist() == [[1, 0]]
    task.close()


def test_without_landlock_code_still_runs_and_rows_that_need_more_are_refused(monkeypatch, capsys):
    monkeypatch.setattr(pytest.importorskip("sandlock"), "landlock_abi_version", lambda: -1)
    for name in ("why_no_sandlock", "available_kinds"):
        monkeypatch.setattr(sandbox, name, cache(getattr(sandbox, name).__wrapped__))
    task = trierl.custom_task(reward=["tests"])
    assert task.score([ROW], [RIGHT, f"import numpy\n{RIGHT}", RIGHT]).tolist() == [[1, 0, 1]]
    assert capsys.readouterr().err.count("runs in WebAssembly, with no NumPy") == 1
    with pytest.raises(ValueError, match=r"numpy, which WebAssembly lacks.*Landlock"):
        TestColumns().read({"tests": "import numpy\nassert numpy.all(no_landlock())"})
    task.close()


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_the_component_is_built_once_and_only_in_a_private_folder(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: run(Sandbox(["wasm"]), "6 * 7"), range(3)))
    assert results == [("42\n", "")] * 3
    assert capfd.readouterr().err.count("Building the sandbox") == 1
    folder = tmp_path / "trierl" / "sandbox"
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    with pytest.raises(trierl.UserError, match="other users can write"):
        run(Sandbox(["wasm"]), "6 * 7")


def test_no_process_outlives_a_killed_server(has_sandlock, tmp_path):
    marker = f"orphan{os.getpid()}"
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "stdin").touch()
    job = {"role": "tool", "code": [f"{named(marker)}import time; time.sleep(90)"], "seconds": 99}
    limits = {"memory": 2**30, "output": 100, "clock": 99}
    path = Path(ROOT, "trierl/rewards/code/sandlock_server.py")
    with subprocess.Popen([sys.executable, path], stdin=subprocess.PIPE, text=True) as server:
        print(json.dumps([job, str(tmp_path), limits]), file=server.stdin, flush=True)
        try:
            wait_until(lambda: sandboxed_processes(marker))
        finally:
            server.kill()
    try:
        wait_until(lambda: not sandboxed_processes(marker))
    finally:
        for process in sandboxed_processes(marker):
            process.kill()
