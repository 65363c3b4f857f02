"""Running Ray's processes so that none outlives the command, however the command ends.

    command -> keeper -> driver -> Ray's processes, HAProxy

The keeper only waits for its standard input to close, which happens when the command leaves `kept` or is killed. It
gives the driver time to finish, then ends everything below itself and removes the temporary folder.
"""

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
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

_GRACE_SECONDS = 20
_POLL_SECONDS = 0.05
# HAProxy's socket paths hold this folder and a 56-character node ID, and may not pass 97 characters.
_LONGEST_TEMP_ROOT = 16
_PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def kept(driver: str) -> "Iterator[Connection]":
    """Runs the module `driver` under a keeper, and yields this end of a connection to it.

    The driver's arguments are the descriptor of the other end and a private temporary folder. It should finish once
    the connection closes.
    """
    ours, theirs = Pipe()
    with theirs:
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, driver, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            stdout=sys.__stderr__,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)},
            # Ctrl-C is for the command alone, which then stops the rest in order.
            start_new_session=True,
        )
    try:
        yield ours
    finally:
        ours.close()
        keeper.communicate()


def temp_root() -> str:
    """Where to make a temporary folder that is to hold Unix sockets, whose paths have to be short."""
    usual = tempfile.gettempdir()
    return usual if len(usual) <= _LONGEST_TEMP_ROOT else "/tmp"


def _keep(driver: str, descriptor: int) -> None:
    signals: list[int] = []
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    if sys.platform == "linux":
        # Orphans are then handed to this process rather than to init, even those that left its session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    folder = tempfile.mkdtemp(prefix="fulmen-", dir=temp_root())
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", driver, str(descriptor), folder],
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor],
            cwd=folder,
            # Ray signals the driver's whole process group when the driver ends.
            process_group=0,
        )
        while child.poll() is None and not signals:
            if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_SECONDS)
                break
    finally:
        clean_up(Path(folder))


def clean_up(folder: Path) -> None:
    """Ends every process below this one, and removes the folder."""
    # Again and again, since a process may start another before it is reached.
    while processes := _descendants():
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(_POLL_SECONDS)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    shutil.rmtree(folder, ignore_errors=True)


def _descendants() -> set[psutil.Process]:
    keeper = psutil.Process()
    found = set(keeper.children(recursive=True))
    if sys.platform != "linux":
        # Here orphans go to init, and only their session tells where they came from.
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != keeper.pid and os.getsid(pid) == keeper.pid:
                    found.add(psutil.Process(pid))
    return found


if __name__ == "__main__":
    _keep(sys.argv[1], int(sys.argv[2]))
