"""Starting one of Fulmen's modules as a child process, connecting to it, and ending it."""

import os
import signal
import site
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

Child = subprocess.Popen[bytes]

_STDERR = 2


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
