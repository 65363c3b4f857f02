"""Starting one of Fulmen's modules as a child process, connecting to it, and ending it."""

import atexit
import os
import signal
import site
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

Child = subprocess.Popen[bytes]

_STDERR = 2
_EXIT_WAIT_SECONDS = 5


class ForkLock:
    """A background thread holds it for a short piece of work, and a fork or the end of Python waits for that.

    A forked child must not inherit the locks that the work takes, since no thread of its own would release them. Nor
    may Python go down around a thread that is inside Arrow, LMDB or SQLite. Make one only at the top of a module.
    """

    def __init__(self) -> None:
        self._renew()
        atexit.register(lambda: self._lock.acquire(timeout=_EXIT_WAIT_SECONDS))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self.__enter__, after_in_parent=self.__exit__, after_in_child=self._renew)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        self._lock = threading.RLock()


def child_environment() -> dict[str, str]:
    """Lets the child import this very Fulmen, even one that is not installed."""
    home = str(Path(__file__).parents[__name__.count(".")])
    if home in site.getsitepackages():
        return dict(os.environ)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), home]))}


def start_module(
    module: str,
    *arguments: object,
    descriptors: Sequence[int] = (),
    variables: Mapping[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
    log: IO[bytes] | None = None,
) -> Child:
    """Runs `python -m MODULE ARGUMENTS DESCRIPTORS`. What it prints goes to `log`, or else to stderr.

    Never to stdout, which may be carrying JSON. The child has a session of its own, so Ctrl-C spares it, and so that
    Ray, which signals a driver's whole process group when the driver ends, spares the parent.
    """
    return subprocess.Popen(
        # -P keeps the working folder off the path.
        [sys.executable, "-P", "-u", "-m", module, *map(str, (*arguments, *descriptors))],
        stdin=stdin,
        stdout=log or _STDERR,
        stderr=log,
        pass_fds=descriptors,
        env=child_environment() | dict(variables or {}),
        start_new_session=True,
    )


def start_connected(module: str, variables: Mapping[str, str] | None = None) -> tuple[Child, Connection]:
    """The child gets its end from `connection_to_parent`."""
    ours, theirs = Pipe()
    with theirs:
        return start_module(module, descriptors=[theirs.fileno()], variables=variables), ours


def connection_to_parent() -> Connection:
    """Takes its descriptor off the end of the arguments. No process that this one starts inherits it."""
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def end_group(child: Child) -> None:
    """Kills the child and whatever it started, and waits for the child."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def describe_ending(child: Child) -> str:
    """Words to follow "its process"."""
    code = child.returncode
    if code is None:
        return "stopped answering"
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"
