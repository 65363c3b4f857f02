"""A child process that runs users' code, and the socket to it."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from fulmen.platform.children import child_environment

_SECONDS_BETWEEN_CHECKS = 0.1
_STDERR = 2

Child = subprocess.Popen[bytes]


@contextmanager
def start_child(module: str) -> Iterator[tuple[Child, Connection]]:
    ours, theirs = socket.socketpair()
    with Connection(ours.detach()) as connection:
        with theirs:
            # -P keeps the working folder off the path. What files print goes to stderr: stdout may be carrying JSON.
            child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                start_new_session=True,
            )
        try:
            yield child, connection
        finally:
            # The whole group, so that nothing that a file started is left behind.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def receive(child: Child, connection: Connection) -> list[Any] | None:
    """The next message, or None if none comes in a moment. Raises EOFError once the child is gone."""
    # The end of the socket is not enough to go by: a process that a file forked may hold it open.
    ended = child.poll() is not None
    if connection.poll(0 if ended else _SECONDS_BETWEEN_CHECKS):
        message: list[Any] = json.loads(connection.recv_bytes())
        return message
    if ended:
        raise EOFError
    return None


def describe_ending(child: Child) -> str:
    code = child.returncode
    if code is None:
        return "stopped answering"
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"
