"""The worker: `python -m fulmen.platform.udf.child SOCKET LIFELINE`. See `wire` for what it is told."""

import __future__

import ast
import fcntl
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from fulmen.platform.udf.isolation import Evaluation
from fulmen.platform.udf.wire import Message, decode, encode, receive, send


class _Server:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._functions: dict[int, tuple[Callable[..., Any], pa.DataType]] = {}
        self._imported: set[str] = set()
        self._in_progress: Evaluation | None = None
        self._identity = os.getpid(), threading.get_ident()

    def serve(self) -> None:
        send(self._channel, kind="ready")
        while True:
            message = receive(self._channel)
            if message.header["kind"] == "load":
                self._load(message)
            else:
                self._call(message)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As an import hook it finds nothing, and only restarts the clock: libraries import much on first use."""
        if self._in_progress and name not in self._imported and self._identity == (os.getpid(), threading.get_ident()):
            self._imported.add(name)
            self._in_progress.restart_clock()
            send(self._channel, kind="importing")

    def _load(self, message: Message) -> None:
        header = message.header
        returns = pa.ipc.read_schema(message.body).types[0]
        self._functions[header["number"]] = _define(header["name"], header["source"]), returns
        send(self._channel, kind="ready")

    def _call(self, message: Message) -> None:
        function, returns = self._functions[message.header["number"]]
        evaluation = self._in_progress = Evaluation(function, returns, message.header["seconds"])
        values, failures = evaluation.run(decode(message.body))
        self._in_progress = None
        send(self._channel, encode([values, pa.array(failures)]), kind="done", causes=evaluation.causes)


def _define(name: str, source: str) -> Callable[..., Any]:
    """The function, with its imports done ahead. One that cannot be defined is tried again by each call."""

    def run_source() -> Callable[..., Any]:
        namespace: dict[str, Any] = {"__name__": "__main__"}
        # Annotations are not evaluated, as the author's file may have asked.
        exec(compile(source, f"<udf {name}>", "exec", __future__.annotations.compiler_flag), namespace)
        function: Callable[..., Any] = namespace[name]
        return function

    try:
        for statement in ast.walk(ast.parse(source)):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                # The call reports a missing module, if it gets that far.
                with suppress(Exception):
                    exec(ast.unparse(statement), {})
        return run_source()
    except BaseException:
        return lambda *columns: run_source()(*columns)


def _end_with_parent(lifeline: int) -> None:
    """The parent holds the other end of this pipe and never writes to it."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    # On Linux the closing pipe raises SIGIO, which is fatal even while a function holds the interpreter's lock.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    channel, lifeline = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    channel.set_inheritable(False)
    os.set_inheritable(lifeline, False)
    _end_with_parent(lifeline)
    # Arrow imports pandas on its first conversion, which no request should wait for.
    pa.array([0])
    server = _Server(channel)
    sys.meta_path.insert(0, server)
    with suppress(EOFError, ConnectionError):
        server.serve()
    # Waits for no thread that a function may have started.
    os._exit(0)


if __name__ == "__main__":
    main()
