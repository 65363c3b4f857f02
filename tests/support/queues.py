"""Small projects for the tests of the queue, of models and of rollbacks."""

import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

from fulmen.jobs.release.api import compile_changes
from fulmen.jobs.release.report import ReleaseOptions
from fulmen.jobs.release.submit import submit_release
from fulmen.platform.runtime.executor import DaemonThreads

HEADER = """\
import fulmen as fm
events = fm.events("events", {"user": int, "price": float, "tag": str}, time="ts", keys=["user"])
request = fm.request({"user": int})
def mine(): return events.lookup(user=request.user)
"""
#: User n has one event, of price n.
ROWS = [{"user": user, "price": float(user), "tag": f"t{user % 2}", "ts": "2024-01-01"} for user in range(1, 41)]
SPEND = 'mine().sum("price")'

#: A check that says when it has begun, and ends when the file "go" exists.
WAITING_CHECK = """
import os, time
def check(old, new):
    with open("began", "a") as began: began.write("x")
    while not os.path.exists("go"): time.sleep(0.02)
    return True
"""


def features(**bodies):
    return HEADER + "".join(f'fm.feature(lambda: {body}, name="{name}")\n' for name, body in bodies.items())


def model(name, listed, before="", **options):
    given = "".join(f", {option}={value}" for option, value in options.items())
    return f"import fulmen as fm\n{textwrap.dedent(before)}\nfm.model({name!r}, {listed!r}{given})\n"


def write(project, **files):
    for name, text in files.items():
        (project.settings.root / "features" / f"{name}.py").write_text(text)


def ship(project, **files):
    """Writes the files, and releases only them."""
    write(project, **files)
    return project.release(*(f"features/{name}.py" for name in files))


def submit(project, options=None, **files):
    """Writes the files and queues them, with nobody to see them through."""
    write(project, **files)
    targets = [f"features/{name}.py" for name in files]
    return submit_release(*compile_changes(project.settings, DaemonThreads(), targets, options or ReleaseOptions()))


def values(project, **selection):
    result = project.engine().get({"user": 2}, **selection)
    assert result.errors == {}
    return result.to_dict()


def states(project, name):
    return [change["state"] for change in project.history(name)["changes"]]


def in_background(function, *arguments):
    threads = ThreadPoolExecutor(1)
    future = threads.submit(function, *arguments)
    threads.shutdown(wait=False)
    return future


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
