"""A process that runs jobs in CPython compiled to WebAssembly, each in a new instance.

An instance can reach nothing but its job's folder, which it can only read. Requests and answers are
lines of JSON. The first server on a machine builds the component, and the others load it.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import wasmtime
from platformdirs import user_cache_path
from wasmtime import _ffi
from wasmtime.component import Component, Linker

GUEST = Path(__file__).with_name("guest")
# Pure Python that the component holds, besides the standard library.
MODULES = "pytest _pytest py pluggy iniconfig packaging pygments sortedcontainers".split()  # noqa: SIM905
WORLD = "package trierl:sandbox;\nworld sandbox { export run: func(job: string) -> s32; }\n"
APP = """
import wit_world
from guest import in_wasm

class WitWorld(wit_world.WitWorld):
    def run(self, job):
        return in_wasm.run(job) % 256
"""
STACK_BYTES = 2**27
TICK = 0.05  # seconds between looks at a running job
NEEDS_NATIVE = 75  # as in sandbox.py


def new_engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    # With the default of 512 KiB, recursion that plain Python allows would trap. wasmtime refuses a
    # stack larger than its async one, for which the Python package has no property.
    config.max_wasm_stack = STACK_BYTES // 2
    _ffi.wasmtime_config_async_stack_size_set(config.ptr(), STACK_BYTES)
    return wasmtime.Engine(config)


# Building


def load_component(engine: wasmtime.Engine) -> Component:
    file = private_cache() / f"python-{_fingerprint(engine)}.cwasm"
    with suppress(wasmtime.WasmtimeError):  # it is missing, or damaged
        return Component.deserialize_file(engine, str(file))
    from filelock import FileLock

    with FileLock(file.with_name("build.lock")):
        with suppress(wasmtime.WasmtimeError):  # another process has built it meanwhile
            return Component.deserialize_file(engine, str(file))
        print(f"Building the sandbox for generated code, once, in {file.parent}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            compiled = Path(folder, file.name)
            compiled.write_bytes(Component.from_file(engine, _build(Path(folder))).serialize())
            compiled.replace(file)
    return Component.deserialize_file(engine, str(file))


def private_cache() -> Path:
    """What is loaded from it is machine code, so no other user may be able to write there."""
    folder = user_cache_path("trierl", appauthor=False) / "sandbox"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if sys.platform != "win32" and (found.st_uid != os.getuid() or found.st_mode & 0o022):
        raise PermissionError(f"other users can write to {folder}: remove it")
    return folder


def _fingerprint(engine: wasmtime.Engine) -> str:
    """An empty module, compiled, records wasmtime's version and settings and the CPU's features."""
    digest = hashlib.sha256(wasmtime.Module(engine, "(module)").serialize())
    for package in ("componentize-py", "pytest", "sortedcontainers"):
        digest.update(version(package).encode())
    for file in [Path(__file__), *sorted(GUEST.glob("*.py"))]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _build(folder: Path) -> Path:
    """componentize-py runs the app's imports, and saves the interpreter as it then is."""
    app = folder / "lib" / "site-packages"
    no_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(GUEST, app / "guest", ignore=no_bytecode)
    for spec in filter(None, map(find_spec, MODULES)):
        source = Path(str(spec.origin))
        if spec.submodule_search_locations:
            shutil.copytree(source.parent, app / spec.name, ignore=no_bytecode)
        else:
            shutil.copy(source, app)
    (app / "app.py").write_text(APP)
    (folder / "sandbox.wit").write_text(WORLD)
    command = [sys.executable, "-c", "import componentize_py; componentize_py.script()"]
    command += ["-d", "sandbox.wit", "-w", "sandbox", "componentize", "app", "-p", str(app)]
    # It also looks in the virtual environment, which must not be the user's.
    environment = {**os.environ, "VIRTUAL_ENV": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"componentize-py failed: {done.stderr[-500:]}")
    return folder / "index.wasm"


# Running


class Server:
    def __init__(self) -> None:
        self._engine = new_engine()
        self._component = load_component(self._engine)
        self._linker = Linker(self._engine)
        self._linker.add_wasip2()
        threading.stack_size(STACK_BYTES)
        self._thread = ThreadPoolExecutor(1)

    def run(self, job: dict[str, Any], folder: str, limits: dict[str, int]) -> int:
        """The job's exit code. A job that goes over a limit is stopped by ending this process."""
        output = Path(folder, "stdout")
        start = time.process_time()
        running: Future[int] = self._thread.submit(self._call, job, folder, limits["memory"])
        for _ in range(int(limits["clock"] / TICK)):
            if wait([running], TICK).done:
                return running.result()
            is_flooding = output.stat().st_size > limits["output"]
            if is_flooding or time.process_time() - start > job["seconds"]:
                break
        Path(folder, "stopped").touch()
        os._exit(1)

    def _call(self, job: dict[str, Any], folder: str, memory: int) -> int:
        wasi = wasmtime.WasiConfig()  # by default it has no files, network or environment
        wasi.preopen_dir(str(Path(folder, "job")), "/dev", fs_mutable=False)
        wasi.stdout_file = str(Path(folder, "stdout"))
        with wasmtime.Store(self._engine) as store:
            store.set_wasi(wasi)
            store.set_limits(memory_size=memory)
            run: Any = self._linker.instantiate(store, self._component).get_func(store, "run")
            try:
                return run(store, json.dumps(job))
            except wasmtime.WasmtimeError as error:
                cause = str(error).strip().splitlines()[-1].strip()
        # os._exit ends the call with an error, which says only whether its code was 0.
        exits = {"Exited with i32 exit status 0": 0, "Exited with i32 exit status 1": 1}
        return exits.get(cause, NEEDS_NATIVE)


def main() -> None:
    try:
        server = Server()
    except (OSError, RuntimeError, wasmtime.WasmtimeError) as error:
        print(*str(error).split(), flush=True)
        return
    with suppress(BrokenPipeError):  # the trainer has ended
        print("ready", flush=True)
        for line in sys.stdin:
            print(server.run(*json.loads(line)), flush=True)


if __name__ == "__main__":
    main()
