"""UDFs that hang or crash, and the life of the processes that run them."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow as pa
import pytest

from fulmen.operators.elementwise import UdfCode
from fulmen.operators.types import DType
from fulmen.platform.udf import UdfRunner
from tests.support.servers import PATIENCE, fulmen_serve, is_alive, wait_until

pytestmark = pytest.mark.slow

#: Runs its argument, a Python statement, and returns its process ID.
OBEY = """
def obey(orders):
    import os, pathlib, re, time
    import pyarrow as pa
    exec(orders[0].as_py())
    return pa.array([os.getpid()])
"""
FIRST, SECOND = UdfCode("obey", OBEY, DType.INT), UdfCode("obey", OBEY + "\n", DType.INT)
# A regular expression that never ends holds the interpreter's lock, so no thread of the worker can step in.
SPIN = "re.match('(a*)*b', 'a' * 99)"


@pytest.fixture(autouse=True)
def quick_workers(tmp_path_factory, monkeypatch):
    """Most of a worker's start is Arrow's import of pandas, which none of these UDFs needs."""
    folder = tmp_path_factory.mktemp("without_pandas")
    (folder / "pandas.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr("fulmen.platform.udf._FIRST_PAUSE", 0.1)


def ask(runner, code, order=""):
    """The worker's process ID, or else the cause of the failure."""
    outcome = runner.run(code, [pa.array([order])])
    return outcome.causes[0] if outcome.causes else outcome.values[0].as_py()


def test_one_that_hangs_or_crashes_is_switched_off_alone_until_it_recovers(tmp_path):
    callers = tmp_path / "callers"
    faults = {
        SPIN: "timed out",
        "os.kill(os.getpid(), 9)": "crashed its process, which was ended by signal 9",
        "os._exit(0)": "status 0",
    }
    with UdfRunner(timeout=1) as runner:
        for order, cause in faults.items():
            failure = ask(runner, FIRST, f"pathlib.Path({str(callers)!r}).write_text(str(os.getpid())); {order}")
            assert cause in failure
            assert failure.endswith("switched off until it recovers")
            assert not psutil.pid_exists(int(callers.read_text()))
            assert ask(runner, FIRST, order) == failure
            assert isinstance(ask(runner, SECOND), int)
            wait_until(lambda: isinstance(ask(runner, FIRST), int))


def test_a_retry_that_fails_leaves_it_off(tmp_path):
    tries = tmp_path / "tries"
    order = f"print(file=open({str(tries)!r}, 'a'), flush=True); os._exit(1)"
    with UdfRunner(timeout=PATIENCE) as runner:
        failure = ask(runner, FIRST, order)
        wait_until(lambda: len(tries.read_text()) >= 3)
        assert ask(runner, FIRST) == failure


def test_many_calls_that_wait_on_one_udf_leave_workers_for_the_others(tmp_path):
    entered, release = tmp_path / "entered", tmp_path / "release"
    order = f"open({str(entered)!r}, 'a')\nwhile not os.path.exists({str(release)!r}): time.sleep(0.01)"
    with UdfRunner(timeout=PATIENCE, workers=2) as runner, ThreadPoolExecutor(12) as threads:
        waiting = [threads.submit(ask, runner, FIRST, order) for _ in range(6)]
        wait_until(entered.exists)
        causes = list(threads.map(lambda n: ask(runner, SECOND, f"raise KeyError({n})"), range(200)))
        assert causes == [f"the UDF obey raised KeyError: {n}" for n in range(200)]
        assert not any(call.done() for call in waiting)
        release.touch()
        workers = {call.result() for call in waiting}
        assert all(psutil.pid_exists(worker) for worker in workers)
    assert not any(psutil.pid_exists(worker) for worker in workers)


def test_a_single_worker_serves_every_udf():
    with UdfRunner(timeout=PATIENCE, workers=1) as runner:
        runner.warm([FIRST, SECOND])
        assert psutil.Process(ask(runner, FIRST)).pid == ask(runner, SECOND)


def test_first_imports_do_not_count_against_the_deadline(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time; time.sleep(1.5)")
    for number in range(15):
        (tmp_path / f"lazy{number}.py").write_text("import time; time.sleep(0.1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code = UdfCode("obey", OBEY.replace("import os,", "import slow, os,"), DType.INT)
    with UdfRunner(timeout=1) as runner:
        assert isinstance(ask(runner, code, "for n in range(15): __import__(f'lazy{n}')"), int)


def test_a_worker_killed_while_idle_is_no_fault_of_a_udf():
    with UdfRunner(timeout=PATIENCE) as runner:
        worker = psutil.Process(ask(runner, FIRST))
        worker.kill()
        wait_until(lambda: not is_alive(worker) and worker.num_threads() == 1)
        assert isinstance(ask(runner, FIRST), int)


def test_a_worker_that_cannot_start_is_a_cause(monkeypatch, tmp_path):
    with UdfRunner(timeout=PATIENCE) as runner:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(tmp_path / "no python"))
            assert "has no worker process" in ask(runner, FIRST)
        assert isinstance(ask(runner, FIRST), int)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker needs the interpreter's lock to end itself")
def test_a_spinning_worker_ends_when_its_parent_is_killed():
    order = f"print(os.getpid(), flush=True); {SPIN}"
    script = f"from tests.platform.test_udf_workers import *; ask(UdfRunner(timeout={PATIENCE}), FIRST, {order!r})"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stderr.readline()))
        parent.send_signal(signal.SIGKILL)
    try:
        wait_until(lambda: not is_alive(worker))
    finally:
        if is_alive(worker):
            worker.kill()


def test_a_server_answers_while_a_request_waits_on_a_udf(make_project, monkeypatch):
    # A server needs the real pandas.
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].partition(os.pathsep)[2])
    project = make_project("""
    import fulmen as fm

    request = fm.request({"folder": str})

    @fm.udf(returns=bool)
    def wait_in(folder):
        import pathlib, time
        if path := folder[0].as_py():
            pathlib.Path(path, "entered").touch()
            while not pathlib.Path(path, "release").exists():
                time.sleep(0.01)
        return folder.is_valid()

    fm.feature(lambda: wait_in(request.folder), name="waited")
    fm.feature(lambda: request.folder, name="plain")
    """)
    root = project.settings.root
    assert project.release().rejected == {}
    with fulmen_serve(root, "--no-ray", FULMEN_UDF_TIMEOUT="200") as server, ThreadPoolExecutor(1) as threads:
        client = server.client
        workers = [process for process in server.processes() if "fulmen.platform.udf_worker:serve" in process.cmdline()]
        assert len(workers) == 2
        body = {"request": {"folder": str(root)}}
        waiting = threads.submit(client.post, "/v1/features", json=body)
        wait_until((root / "entered").exists)
        assert client.post("/v1/features", json=body | {"features": ["plain"]}).json()["features"] == {
            "plain": str(root)
        }
        assert not waiting.done()
        (root / "release").touch()
        assert waiting.result().json()["features"]["waited"] is True
    wait_until(lambda: not any(map(is_alive, workers)))
