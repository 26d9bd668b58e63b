"""What runs inside the sandbox: a program, or a candidate and its tests.

Tests and candidate are two processes, and only plain data passes between them. So nothing that the
candidate does to its own process, such as exiting, printing or defining `__eq__`, makes a verdict.
This file is run as text, once for each sample, so it imports as little as it can.
"""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The types that are copied, besides None, bool, int, float, str and bytes.
SEQUENCES = {f"builtins.{x}" for x in ("list", "tuple", "set", "frozenset", "bytearray")}
SEQUENCES |= {"collections.deque"}
MAPPINGS = {"builtins.dict", "collections.Counter", "collections.OrderedDict"}
VALUES = {"builtins.range", "decimal.Decimal", "fractions.Fraction"}
VALUES |= {f"datetime.{x}" for x in ("date", "time", "datetime", "timedelta", "timezone")}


def encode(value: Any, refer: Callable[[Any], Any]) -> Any:
    """As JSON can hold it. A subclass becomes its base, and `refer` names any other object."""
    if type(value).__module__ == "numpy" and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, int) and abs(value) > 2**63:  # Python limits an int's decimal digits
        return ["int", hex(value)]
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    for kind in type(value).__mro__:
        name = f"{kind.__module__}.{kind.__name__}"
        if name in SEQUENCES:
            return [name, [encode(x, refer) for x in value]]
        if name in MAPPINGS:
            return [name, [encode(x, refer) for x in value.items()]]
        if name in VALUES:
            return [name, [encode(x, refer) for x in value.__reduce__()[1]]]
    return ["object", refer(value)]


def decode(data: Any, resolve: Callable[[Any], Any]) -> Any:
    """`data` may be forged, so this builds only the types above."""
    if not isinstance(data, list):
        return data
    name, content = data
    if name == "object":
        return resolve(content)
    if name == "int":
        return int(content, 16)
    if name == "bytes":
        return bytes.fromhex(content)
    if name == "complex":
        return complex(*content)
    if name not in SEQUENCES and name not in MAPPINGS and name not in VALUES:
        raise ValueError(f"{name} is not plain data")
    module, _, attribute = name.partition(".")
    kind = getattr(__import__(module), attribute)
    members = [decode(x, resolve) for x in content]
    return (
        kind(*members) if name in VALUES else kind(dict(members) if name in MAPPINGS else members)
    )


class Channel:
    """Lines of JSON between the tests and the candidate."""

    def __init__(self, reading: int, writing: int) -> None:
        self._input, self._output = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")

    def send(self, message: Any) -> None:
        import json

        self._output.write(json.dumps(message).encode() + b"\n")
        self._output.flush()

    def receive(self) -> Any:
        import json

        if not (line := self._input.readline()):
            os._exit(1)  # the other has ended, which no `except` in the tests may excuse
        return json.loads(line)

    def close(self) -> None:
        self._input.close()
        self._output.close()


def new_module(name: str, source: str) -> dict[str, Any]:
    """The globals to run `source` in."""
    if "random" in source:  # so that a reward is the same each time
        __import__("random").seed(0)
    sys.modules[name] = module = type(sys)(name)
    return vars(module)


def execute(source: Any, names: dict[str, Any], mode: str = "exec") -> None:
    """Without this file's `from __future__`, which would excuse an undefined annotation."""
    exec(compile(source, "<code>", mode, dont_inherit=True), names)


# The candidate

OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, args, keywords: function(*args, **keywords),
    "getitem": lambda container, key: container[key],
    "setitem": lambda container, key, value: container.__setitem__(key, value),
    **{x.__name__: x for x in (getattr, setattr, iter, next, len, bool, str)},
}


def serve_candidate(channel: Channel, sources: list[str]) -> None:
    """Run the code, and then do what the tests ask of its objects."""
    names = new_module("solution", "".join(sources))
    for source in sources:
        execute(source, names)
    objects: dict[int, Any] = {0: names}

    def refer(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    def resolve(key: int | str) -> Any:
        return getattr(builtins, key) if isinstance(key, str) else objects[key]

    while True:
        operation, operands = decode(channel.receive(), resolve)
        try:
            result = OPERATIONS[operation](*operands)
        except Exception as error:
            kind = next(x for x in type(error).__mro__ if x.__module__ == "builtins")
            channel.send(encode((kind.__name__, str(error), ()), refer))
        else:
            changed = [x if _is_mutable(x) else None for x in _arguments(operation, operands)]
            channel.send(encode((None, result, changed), refer))


def _arguments(operation: str, operands: Any) -> list[Any]:
    return [*operands[1], *operands[2].values()] if operation == "call" else []


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | set)


# The tests


class Candidate:
    """The other process, as the tests see it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._remotes: dict[int, Remote] = {}
        self.requests = 0
        self.fault = ""  # why these tests can pass no code

    def ask(self, operation: str, *operands: Any) -> Any:
        self.requests += 1
        request = encode((operation, operands), self._refer)
        try:
            self._channel.send(request)
        except BrokenPipeError:
            os._exit(1)
        error, result, changed = decode(self._channel.receive(), self.remote)
        if error:
            raise self._exception(error, operation)(result)
        for argument, latest in zip(_arguments(operation, operands), changed, strict=True):
            if _is_mutable(argument):  # the function may work in place
                argument.clear()
                (argument.extend if isinstance(argument, list) else argument.update)(latest)
        return result

    def remote(self, key: int) -> Remote:
        return self._remotes.setdefault(key, Remote(self, key))

    def _refer(self, value: Any) -> int | str:
        if isinstance(value, Remote):
            return value._key
        if getattr(builtins, name := getattr(value, "__name__", ""), None) is value:
            return name
        self.fault = f"they pass it a {type(value).__name__}, which is not plain data"
        raise TypeError(self.fault)

    def _exception(self, name: str, operation: str) -> type[Exception]:
        kind = getattr(builtins, name)
        ends_loop = kind is StopIteration and operation != "next"  # it could skip checks
        return kind if issubclass(kind, Exception) and not ends_loop else RuntimeError


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda self, *operands: self._candidate.ask(operation, self, *operands)


class Remote:
    """An object of the candidate's. It equals only itself, and has no order or arithmetic."""

    _candidate: Candidate
    _key: int

    def __init__(self, candidate: Candidate, key: int) -> None:
        vars(self).update(_candidate=candidate, _key=key)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._candidate.ask("call", self, args, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # libraries look for these, and trust what they find
            raise AttributeError(name)
        return self._candidate.ask("getattr", self, name)

    __setattr__, __str__ = _forwarded("setattr"), _forwarded("str")
    __getitem__, __setitem__ = _forwarded("getitem"), _forwarded("setitem")
    __iter__, __next__ = _forwarded("iter"), _forwarded("next")
    __len__, __bool__ = _forwarded("len"), _forwarded("bool")


def judge(tests: dict[str, Any], candidate: Candidate) -> dict[str, Any]:
    names = new_module("tests", tests["source"])
    try:
        execute(tests["prelude"], names)
        for name, own in tests["names"].items():
            names[name] = candidate.ask("getitem", candidate.remote(0), own)
        needs_calls = any(isinstance(names[name], Remote) for name in tests["names"])
        candidate.requests = 0
        execute(tests["source"], names)
    except Exception as error:
        is_own = isinstance(error, ImportError) and not candidate.requests
        return {"passed": False, "fault": str(error) if is_own else candidate.fault}
    if needs_calls and not candidate.requests:
        return {"passed": False, "fault": "they never call it"}
    return {"passed": True, "fault": ""}


def run_tests(given: str) -> None:
    """Stdin has the tests, and stdout gets the verdict. The candidate has neither.

    It is forked before the tests are read, so that its memory does not hold them.
    """
    import json

    (their_input, output), (own_input, their_output) = os.pipe(), os.pipe()
    lifeline, held = os.pipe()
    server = Channel(os.dup(0), os.dup(1))
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    if not os.fork():
        try:
            _end_when_closed(lifeline)
            os.close(held)
            server.close()
            Channel(own_input, output).close()
            serve_candidate(Channel(their_input, their_output), json.loads(given))
        finally:
            os._exit(1)
    Channel(their_input, their_output).close()
    server.send(judge(server.receive(), Candidate(Channel(own_input, output))))
    os._exit(0)


def _end_when_closed(pipe: int) -> None:
    """By SIGIO. The tests' process ends with a server that is killed, and its fork would not."""
    import fcntl

    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


# A program


def run_program(source: str, is_tool: bool) -> None:
    names = new_module("__main__", source)
    if not is_tool:
        execute(source, names)
        return
    import ast

    os.dup2(1, 2)
    sys.stdout = sys.stderr  # it is flushed by the line, so a kill loses no output
    try:
        body = ast.parse(source, "<code>").body
        last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        execute(ast.Module(body, []), names)
        execute(ast.Interactive(last), names, "single")  # which prints its value
    except Exception as error:
        import traceback

        frames = traceback.extract_tb(error.__traceback__)
        where = [f"Line {x.lineno}: " for x in frames if x.filename == "<code>"][-1:]
        sys.exit("".join(where + traceback.format_exception_only(error)).rstrip())


def _read(size: int) -> bytes:
    """With no buffer, which would take some of what follows."""
    data = b""
    while len(data) < size and (more := os.read(0, size - len(data))):
        data += more
    return data


def main(role: str, *packages: str) -> None:
    """Stdin has the code's size, the code, and then the program's input or the tests."""
    sys.path[:] = [*filter(None, sys.path), *packages]
    sys.argv[:] = ["code"]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # as `site` would, which is slow to run
    code = _read(int(_read(10))).decode(errors="replace")
    if role == "tests":
        run_tests(code)
    else:
        run_program(code, is_tool=role == "tool")


if __name__ == "__main__":
    main(*sys.argv[1:])
