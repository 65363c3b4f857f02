"""Child processes, background threads and jobs."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from fulmen.errors import InputError, StorageError
from fulmen.platform.runtime.fork_server import ForkedProcess
from fulmen.platform.runtime.job import follow_job, submit_job
from fulmen.platform.runtime.process import ChildExitedError, ChildProcess, LostError
from fulmen.platform.runtime.supervisor import supervised
from fulmen.platform.runtime.threads import Periodic, wait_until
from fulmen.platform.settings import load_settings

PATIENCE = 60
ROOT = Path(__file__).parents[2]


def echo(parent, greeting):
    parent.send((greeting, os.getpid()))
    while True:
        parent.send(eval(parent.receive()))


def leave_a_daemon(parent, folder):
    parent.send((subprocess.Popen(["sleep", "600"], start_new_session=True).pid, folder))
    parent.receive()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(params=[ChildProcess, ForkedProcess])
def child(request):
    with request.param(f"{__name__}:echo", "hello") as child:
        assert child.receive(PATIENCE)[0] == "hello"
        yield child


def test_a_late_answer_can_still_be_received(child):
    child.send("time.sleep(0.5) or bytes(1 << 20)")
    with pytest.raises(TimeoutError):
        child.receive(0)
    assert child.receive(PATIENCE) == bytes(1 << 20)


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("os._exit(3)", "exited with status 3"),
        ("os.kill(os.getpid(), 9)", "was ended by signal 9"),
        # The fork holds the socket open.
        ("os._exit(4) if os.fork() else time.sleep(600)", "exited with status 4"),
    ],
)
def test_a_child_that_dies_says_how(child, code, ending):
    child.send(code)
    with pytest.raises(ChildExitedError, match=ending):
        child.receive(PATIENCE)
    assert not child.is_alive


def test_a_fork_server_that_cannot_start_says_how_it_ended():
    with pytest.raises(ChildExitedError, match="exited with status 1"):
        ForkedProcess("no_such_module:main")


@pytest.mark.parametrize("kind", [ChildProcess, ForkedProcess])
def test_a_child_dies_with_its_parent_though_a_fork_of_the_parent_lives_on(kind):
    script = (
        f"import os, time; from {kind.__module__} import {kind.__name__} as Child\n"
        f"child = Child('{__name__}:echo', 0); pid = child.receive()[1]; child.send('sum(range(10**15))')\n"
        "(fork := os.fork()) and print(pid, fork, flush=True); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        pid, fork = map(int, parent.stdout.readline().split())
        parent.kill()
    try:
        assert wait_until(partial(is_gone, pid), PATIENCE)
        assert not is_gone(fork)
    finally:
        os.kill(fork, signal.SIGKILL)


def test_a_supervisor_ends_what_left_its_session_and_removes_the_folder():
    with supervised(f"{__name__}:leave_a_daemon") as channel:
        daemon, folder = channel.receive()
        assert folder.is_dir()
    assert is_gone(daemon)
    assert not folder.exists()


def test_a_periodic_task_survives_an_error_and_logs_it_once(caplog):
    calls, done = [], threading.Event()

    def fail_thrice():
        calls.append(time.monotonic())
        if len(calls) <= 3:
            raise StorageError("It is down.")
        done.set()

    with Periodic(fail_thrice, 0.001, "The look failed."):
        assert done.wait(PATIENCE)
    assert caplog.messages == ["The look failed. It is down."]


def test_a_job_gives_its_result_or_its_error(tmp_path):
    def run(*call):
        return follow_job(submit_job(load_settings(tmp_path), "test", partial(*call)))

    assert run(sorted, [2, 1]) == [1, 2]
    with pytest.raises(InputError, match="is not a folder"):
        run(load_settings, tmp_path / "missing")
    with pytest.raises(LostError, match="ended early"):
        run(os._exit, 1)
