"""Runs a Ray that stays on this machine, and whose processes never outlive the command."""

import ctypes
import logging
import os
import secrets
import select
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

# Starting a Ray that stays on this machine.
#
# Ray reads its switches from the environment as it is imported, so this runs in a process of its own that has not
# imported Ray yet: see `local_ray_keeper`.

_VITAL_PROCESSES = ("gcs_server", "raylet")


def start_local_ray(folder: Path) -> list[psutil.Process]:
    """Starts a head node with all its files in `folder`, connects, and returns the processes that it cannot lose."""
    real_home = str(Path.home())
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(local_environment(folder))
    import ray

    # Not `ray start`: a head started that way posts to Ray's usage server even when usage reports are off.
    ray.init(
        address="local",
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
        runtime_env={"env_vars": {"HOME": real_home}},
        _temp_dir=str(folder),
    )
    os.environ["HOME"] = real_home
    return [child for child in psutil.Process().children() if child.name() in _VITAL_PROCESSES]


def local_environment(folder: Path) -> dict[str, str]:
    """The variables that keep a Ray on this machine. Writes the files that they name."""
    # Ray asks cloud metadata addresses which cloud it is on, unless this file is in its home.
    home = folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    token = folder / "token"
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Despite its name, this is the switch that binds Ray to loopback on every system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray would start a worker for each core, which no job with variables of its own can use.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # Else replicas give way to every other program on the machine.
        "RAY_worker_niceness": "0",
    }


# Running Ray's processes so that none outlives the command, however the command ends.
#
#     command -> keeper -> driver -> Ray's processes, HAProxy
#
# The keeper only waits for its standard input to close, which happens when the command leaves `kept` or is killed. It
# gives the driver time to finish, then ends everything below itself and removes the temporary folder.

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
