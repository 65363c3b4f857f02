"""Child processes. Each runs one function of Fulmen's, named as "module:function", in a new Python.

A `ChildProcess` exchanges messages with its parent and dies with it. A detached one outlives its parent.
`fork_server.py` starts children sooner, and `supervisor.py` has those that get time to stop in order.
"""

import ctypes
import fcntl
import logging
import math
import os
import pickle
import pkgutil
import select
import signal
import site
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, chdir, nullcontext, suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import IO, Any, NoReturn, Protocol, Self, TypeVar

from fulmen.errors import FulmenError

#: Stands before each message.
MESSAGE_LENGTH = struct.Struct("<Q")
STDERR = 2
_PR_SET_THP_DISABLE = 41
_POLL_SECONDS = 0.05
#: A child that stops in the middle of a message for this long is taken for lost.
_STALL_SECONDS = 60
#: The socket of a child that dies closes a moment before its exit status can be had.
EXIT_SECONDS = 5

T = TypeVar("T")

_logger = logging.getLogger("fulmen.tasks")


class LostError(FulmenError):
    """The process that was doing the work went away before it answered."""


@dataclass(frozen=True)
class CallOutcome:
    """A call's value or exception, in a form that crosses to another process as it is."""

    value: Any = None
    error: Exception | None = None

    @staticmethod
    def of(function: Callable[..., object], *arguments: object) -> "CallOutcome":
        try:
            return CallOutcome(function(*arguments))
        except FulmenError as error:
            return CallOutcome(error=error)
        except Exception as error:
            _logger.exception("A call from another process failed.")
            # Not every exception survives pickling, and the caller may not have loaded its library.
            return CallOutcome(error=FulmenError(f"{type(error).__name__} in process {os.getpid()}: {error}"))

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value

    def settle(self, future: Future[Any]) -> None:
        if self.error is None:
            future.set_result(self.value)
        else:
            future.set_exception(self.error)


@dataclass(frozen=True)
class ProcessContext:
    """The environment variables and the working folder of the process that made this."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    folder: str = field(default_factory=os.getcwd)

    def run(self, call: Callable[[], T]) -> T:
        """For a Ray worker, which runs one task at a time, and keeps Ray's own variables."""
        before = dict(os.environ)
        set_environment(self.environment | {name: value for name, value in before.items() if name.startswith("RAY_")})
        try:
            # A command that did not wait may have left a folder that is gone by now.
            with chdir(self.folder) if os.access(self.folder, os.X_OK) else nullcontext():
                return call()
        finally:
            set_environment(before)


def release_free_memory() -> None:
    """Gives the system what the allocators keep after a burst of work, by which a long-lived process would creep up."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    # Only glibc has it.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def avoid_huge_pages() -> None:
    """For a process of Fulmen's own that stores rows for days. It holds for the process's children too.

    Arrow's allocator asks Linux for pages of 2 MB. Linux then fills in each such stretch of which any part is in use,
    and so undoes `release_free_memory`.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def set_environment(environment: Mapping[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


class ChildExitedError(Exception):
    """The child is gone. The text follows the words "its process"."""

    def __init__(self, status: int | None) -> None:
        if status is None:
            super().__init__("stopped answering")
        elif status < 0:
            super().__init__(f"was ended by signal {-status} ({signal.strsignal(-status)})")
        else:
            super().__init__(f"exited with status {status}")


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return MESSAGE_LENGTH.pack(len(data)) + data


class Channel:
    """One end of a socket that carries pickled messages. Any thread may send, and one at a time may receive."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._descriptor = end, end.fileno()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        self._socket.close()

    def send(self, message: object, timeout: float | None = None) -> None:
        data = framed(message)
        with self._sending:
            self._socket.settimeout(timeout)
            self._socket.sendall(data)

    def poll(self, timeout: float | None = 0, events: int = select.POLLIN) -> bool:
        """Whether there is a message to receive, or the other end has closed."""
        poller = select.poll()
        poller.register(self._descriptor, events)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

    def receive(self, timeout: float | None = None) -> Any:
        """Raises EOFError once the other end has closed."""
        self._socket.settimeout(timeout)
        (length,) = MESSAGE_LENGTH.unpack(self._read(MESSAGE_LENGTH.size))
        return pickle.loads(self._read(length))

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(ours.close)
            self.send_descriptors([theirs.fileno()])
            on_failure.pop_all()
        ours.setblocking(False)
        return ours

    def accept(self) -> "Channel":
        """Waits for the other end to `connect`. Raises EOFError once that has closed."""
        return Channel(socket.socket(fileno=self.receive_descriptors(1)[0]))

    def send_descriptors(self, descriptors: Sequence[int]) -> None:
        with self._sending:
            socket.send_fds(self._socket, [b"\0"], descriptors)

    def receive_descriptors(self, count: int) -> list[int]:
        self._socket.settimeout(None)
        if not (descriptors := socket.recv_fds(self._socket, 1, count)[1]):
            raise EOFError
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data


class ProcessHandle(Protocol):
    """What a parent uses of a `subprocess.Popen`."""

    pid: int
    returncode: int | None

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...


class ChildProcess:
    """Runs `function(parent, *arguments)`, where `parent` is a `Channel` to this object.

    The child, with all that it has started, ends when this object is closed or collected, or when this process dies.
    """

    def __init__(self, function: str, *arguments: object, variables: Mapping[str, str] | None = None) -> None:
        reading, writing = os.pipe()
        with FileIO(reading), ExitStack() as on_failure:
            lifeline = on_failure.enter_context(FileIO(writing, "w"))
            self._process, self._channel = self._start(function, variables or {}, reading)
            on_failure.pop_all()
        self.close = weakref.finalize(self, end_child, self._process, os.getpid(), self._channel, lifeline)
        _children.add(self)
        self.send(arguments)

    def _start(self, function: str, variables: Mapping[str, str], lifeline: int) -> tuple[ProcessHandle, Channel]:
        return start_child(function, variables, lifeline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        return self.close.alive and self._process.poll() is None

    def connect(self) -> socket.socket:
        """For an event loop: a further socket, for `framed` messages, to a child that does nothing but `accept`."""
        return self._channel.connect()

    def send(self, message: object, timeout: float | None = None) -> None:
        """Raises TimeoutError if the child does not read it. That the child has died is for `receive` to tell."""
        try:
            self._channel.send(message, timeout)
        except TimeoutError:
            raise
        except OSError:
            pass

    def receive(self, timeout: float | None = None) -> Any:
        """The next message. Raises ChildExitedError, or TimeoutError, after which the message can still be received."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        # The end of the socket is not enough to go by, since a process that the child forked may hold it open.
        while self.close.alive and not self._channel.poll(_POLL_SECONDS) and self.is_alive:
            if time.monotonic() > deadline:
                raise TimeoutError
        with suppress(EOFError, OSError, MemoryError, OverflowError, pickle.UnpicklingError):
            if self.close.alive and self._channel.poll():
                return self._channel.receive(_STALL_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        status = self._process.returncode
        if self.close.alive:
            # Whatever the child started has to go too.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self.close()
        raise ChildExitedError(status)


_children = weakref.WeakSet[ChildProcess]()


def _let_go_after_fork() -> None:
    """A fork that held a lifeline open would keep the child alive after its real parent had died."""
    for child in list(_children):
        child.close()


os.register_at_fork(after_in_child=_let_go_after_fork)


def end_child(process: ProcessHandle, parent: int, *ends: Channel | FileIO) -> None:
    """Kills the child's group, unless this is only a fork of its `parent`, and closes this side of its pipes."""
    if os.getpid() == parent:
        # A child that was found dead long ago may have left its number to another.
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    for end in ends:
        end.close()


def start_detached(function: str, *arguments: object, log: Path) -> "subprocess.Popen[bytes]":
    """Runs `function(parent, *arguments)` to its end, whatever becomes of this process. It prints into `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process, channel = start_child(function, log=output)
    try:
        channel.send(arguments)
    finally:
        channel.close()
        threading.Thread(target=process.wait, daemon=True).start()
    return process


def current_function() -> str | None:
    """The function that this process was started for, if it is one of Fulmen's children."""
    return _current_function


_current_function: str | None = None


def command_for(function: str, channel: int, lifeline: int = -1, folder: str = "") -> Sequence[str]:
    # -P keeps the working folder off the path.
    program = f"from {__name__} import _main; _main()"
    return [sys.executable, "-P", "-u", "-c", program, function, str(channel), str(lifeline), folder]


def start_child(
    function: str, variables: Mapping[str, str] | None = None, lifeline: int = -1, log: IO[bytes] | None = None
) -> tuple["subprocess.Popen[bytes]", Channel]:
    environment = dict(os.environ)
    # The child has to import this very Fulmen, even one that is not installed.
    if (home := str(Path(__file__).parents[__name__.count(".")])) not in site.getsitepackages():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), home]))
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            command_for(function, theirs.fileno(), lifeline),
            stdin=subprocess.DEVNULL,
            # Never the parent's stdout, which may be carrying JSON.
            stdout=log or STDERR,
            stderr=log,
            pass_fds=[descriptor for descriptor in (theirs.fileno(), lifeline) if descriptor >= 0],
            env=environment | dict(variables or {}),
            # Ctrl-C then spares the child. And Ray, which signals a driver's whole group, spares the parent.
            start_new_session=True,
        )
    return process, Channel(ours)


def _main() -> None:
    """The start of every child that is a new Python."""
    function, descriptor, lifeline, folder = sys.argv[1:]
    del sys.argv[1:]
    end = socket.socket(fileno=int(descriptor))
    end.set_inheritable(False)
    run_as_child(function, Channel(end), int(lifeline), *([Path(folder)] if folder else []))


def run_as_child(function: str, parent: Channel, lifeline: int, *first_arguments: object) -> NoReturn:
    """Calls the function with the arguments that the parent sends, and exits. A negative `lifeline` is none."""
    global _current_function
    _current_function = function
    if lifeline >= 0:
        _die_with_parent(lifeline)
    status = 0
    try:
        pkgutil.resolve_name(function)(parent, *first_arguments, *parent.receive())
    except (EOFError, BrokenPipeError, ConnectionResetError):
        pass
    except Exception:
        traceback.print_exc()
        status = 1
    if lifeline >= 0:
        # This waits for no thread that users' code may have started.
        os._exit(status)
    sys.exit(status)


def _die_with_parent(lifeline: int) -> None:
    """The parent holds the other end of this pipe and never writes to it."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    os.set_inheritable(lifeline, False)
    # On Linux the closing pipe raises SIGIO, which is fatal even while users' code holds the interpreter's lock.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, daemon=True).start()
