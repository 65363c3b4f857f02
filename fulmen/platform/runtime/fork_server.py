"""Children that start in milliseconds, for a function that one process runs again and again.

A fork server is a child that imports the function's module and then does nothing but fork. The function runs only in
the forks, so each run starts from the same untouched state. `multiprocessing` has such a server too, but it imports the
caller's main module, keeps its first environment for good, and is shared with whatever else the caller starts.
"""

import gc
import importlib
import os
import pkgutil
import signal
import site
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fulmen.platform.runtime.process import (
    EXIT_SECONDS,
    STDERR,
    Channel,
    ChildExitedError,
    ChildProcess,
    end_child,
    run_as_child,
    set_environment,
    start_child,
)

#: A server that gets no work for this long exits, to give its memory back.
_IDLE_SECONDS = 30
_START_SECONDS = 120
#: Variables that start like this take effect only as Python starts, so a change to one needs a new server.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "DYLD_", "HOME")


class ForkedProcess(ChildProcess):
    """A child that a fork server starts, in the folder "/". Raises ChildExitedError if no server comes up."""

    def _start(self, function: str, variables: Mapping[str, str], lifeline: int) -> tuple["_Fork", Channel]:
        state = _startup_state(function, variables)
        # Popping is atomic, so no two threads take the same server.
        with suppress(IndexError):
            while server := _idle_servers.pop():
                if server.state == state:
                    # It may have just exited for want of work.
                    with suppress(ChildExitedError):
                        return server.fork(lifeline)
                server.close()
        return _ForkServer(function, variables, state).fork(lifeline)


def _startup_state(function: str, variables: Mapping[str, str]) -> object:
    """All that a new Python would take from this process and that a fork cannot be given later."""
    read_at_start = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    path = [Path(entry).absolute() for entry in read_at_start.get("PYTHONPATH", "/").split(os.pathsep)]
    # Installing a package may add a .pth file, or replace a library that the server has imported.
    folders = map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    installed_at = [folder.stat().st_mtime_ns for folder in folders if os.access(folder, os.F_OK)]
    return function, dict(variables), read_at_start, path, installed_at, sys.executable, os.geteuid()


class _ForkServer:
    """It has one fork at a time, whose exit status is its only message."""

    def __init__(self, function: str, variables: Mapping[str, str], state: object) -> None:
        self.state, self._variables = state, variables
        self.process, self.channel = start_child(f"{__name__}:_fork_on_demand", variables)
        self.close = weakref.finalize(self, end_child, self.process, os.getpid(), self.channel)
        self.channel.send((function,))

    def fork(self, lifeline: int) -> tuple["_Fork", Channel]:
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        try:
            with theirs:
                self.channel.send_descriptors([theirs.fileno(), lifeline, STDERR])
            self.channel.send({**os.environ, **self._variables})
            return _Fork(channel.receive(_START_SECONDS), self), channel
        except (EOFError, OSError):
            channel.close()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_SECONDS)
            status = self.process.returncode
            self.close()
            raise ChildExitedError(status) from None


_idle_servers: list[_ForkServer] = []
os.register_at_fork(after_in_child=_idle_servers.clear)


class _Fork:
    """Stands in for a `subprocess.Popen`. Its server is free for the next one as soon as it has ended."""

    def __init__(self, pid: int, server: _ForkServer) -> None:
        self.pid, self._server = pid, server
        self.returncode: int | None = None
        self._waiting = threading.Lock()

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        with self._waiting:
            if self.returncode is not None:
                return self.returncode
            if not self._server.channel.poll(timeout):
                raise subprocess.TimeoutExpired("fork", timeout or 0)
            try:
                self.returncode = self._server.channel.receive()
                _idle_servers.append(self._server)
            except (EOFError, OSError):
                # The server was killed, and nobody could tell any more how its fork ends.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._server.close()
                self.returncode = -signal.SIGKILL
            return self.returncode


def _fork_on_demand(parent: Channel, function: str) -> None:
    """The server. It starts no thread, since a fork would inherit the locks of one."""
    # The imports make no garbage, and a collection in a fork would copy every page that it walks.
    gc.disable()
    pkgutil.resolve_name(function)
    gc.freeze()
    gc.enable()
    os.chdir("/")
    while parent.poll(_IDLE_SECONDS):
        descriptors, environment = parent.receive_descriptors(3), parent.receive()
        if not (pid := os.fork()):
            try:
                parent.close()
                _run_fork(function, environment, *descriptors)
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        parent.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _run_fork(function: str, environment: Mapping[str, str], end: int, lifeline: int, stderr: int) -> None:
    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(stderr, stream.fileno())
    os.close(stderr)
    set_environment(environment)
    time.tzset()
    importlib.invalidate_caches()
    parent = Channel(socket.socket(fileno=end))
    parent.send(os.getpid())
    run_as_child(function, parent, lifeline)
