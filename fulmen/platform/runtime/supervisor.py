"""Children that get time to stop in order, after which all that they have started is ended."""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fulmen.platform.runtime.process import Channel, command_for, start_child

if TYPE_CHECKING:
    import psutil

_POLL_SECONDS = 0.25
_KILL_POLL_SECONDS = 0.05
#: A supervised child has this long to stop in order.
_GRACE_SECONDS = 20
#: HAProxy's socket paths hold the temporary folder and a 56-character node ID, and may not pass 97 characters.
_MAX_TEMP_ROOT = 16
_PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def supervised(function: str, *arguments: object) -> Iterator[Channel]:
    """Runs `function(parent, folder, *arguments)` for the length of the block, and yields the channel to it.

    It is for Ray, whose processes leave their parent's group: command -> supervisor -> child -> Ray and HAProxy. The
    child should return once the channel closes, which also happens if this process is killed. The supervisor then ends
    everything below itself, and removes the temporary `folder`.
    """
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    supervisor, channel = start_child(f"{__name__}:_supervise", {"PYTHONPATH": path})
    try:
        channel.send((function,))
        channel.send(arguments)
        yield channel
    finally:
        channel.close()
        supervisor.wait()


def temp_root() -> str:
    """Where to make a temporary folder that is to hold Unix sockets, whose paths have to be short."""
    usual = tempfile.gettempdir()
    return usual if len(usual) <= _MAX_TEMP_ROOT else "/tmp"


def _supervise(parent: Channel, function: str) -> None:
    """Hands the channel on to the child, and itself only watches for the other end to close."""
    signals: list[int] = []
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    if sys.platform == "linux":
        # Orphans are then handed to this process rather than to init, even those that left its session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    folder = tempfile.mkdtemp(prefix="fulmen-", dir=temp_root())
    try:
        command = command_for(function, parent.fileno(), folder=folder)
        child = subprocess.Popen(command, pass_fds=[parent.fileno()], cwd=folder, process_group=0)
        while child.poll() is None and not signals:
            if parent.poll(_POLL_SECONDS, select.POLLHUP):
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_SECONDS)
                break
    finally:
        end_descendants(Path(folder))


def end_descendants(folder: Path) -> None:
    """Ends every process below this one, and removes the folder."""
    import psutil

    # This repeats, since a process may start another before it is reached.
    while processes := _descendants():
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(_KILL_POLL_SECONDS)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    shutil.rmtree(folder, ignore_errors=True)


def _descendants() -> "set[psutil.Process]":
    import psutil

    root = psutil.Process()
    found = set(root.children(recursive=True))
    if sys.platform != "linux":
        # Here orphans go to init, and only their session tells where they came from.
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != root.pid and os.getsid(pid) == root.pid:
                    found.add(psutil.Process(pid))
    return found
