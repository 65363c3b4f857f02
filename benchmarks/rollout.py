"""One new feature among 20,000, from the command to live on three replicas.

Fulmen: `fulmen release FILE` beside a running server, timed from the start of the command's process to its exit. It
loads the file, validates the feature on stored rows, gates each replica in turn and commits.

The baseline does what a platform with one bundle of features has to: `fulmen release` of every file, with no server
up, and then `fulmen serve` until its three replicas answer. Stopping the old server is not counted.

After each, every replica must give the new feature's right value. No other request is sent meanwhile.
"""

import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count

import httpx
import pyarrow as pa
import pyarrow.compute as pc

import fulmen as fm
from benchmarks.measure import duration, show, show_target, show_times
from benchmarks.workload import request

REPLICAS, RELEASES, RESTARTS = 3, 5, 2
MOST_REQUESTS = 1000
NEW_FEATURE = """
import fulmen as fm

ad_events = fm.events("ad_events", {{"user_id": int, "price": float}}, time="ts", keys=["user_id"])
history = ad_events.lookup(user_id=fm.request({{"user_id": int}}).user_id)
fm.feature(lambda: history.where(ad_events.price > {number}).count(), name="dearer_than_{number}")
"""


def _fulmen(root, *arguments):
    return [sys.executable, "-m", "fulmen", "--project", root, *arguments]


def _add_feature(root, number):
    file = f"features/dearer_than_{number}.py"
    (root / file).write_text(NEW_FEATURE.format(number=number))
    return file


def _release(root, *targets):
    output = subprocess.run(_fulmen(root, "release", *targets), stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "1 released" in output, output


@contextmanager
def _server(root):
    arguments = _fulmen(root, "serve", "--port", "0", "--replicas", str(REPLICAS))
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.match(r"Serving at (\S+)", server.stdout.readline())[1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.terminate()


def _check(client, events, number):
    fields, at = request(number)
    own = (pc.field("user_id") == fields["user_id"]) & (pc.field("ts") < pa.scalar(at, events["ts"].type))
    expected = events.filter(own & (pc.field("price") > number)).num_rows
    answered = set()
    for _ in range(MOST_REQUESTS):
        response = client.post("/v1/features", json={"request": fields, "at": at.isoformat()})
        features = response.json()["features"]
        assert (features[f"dearer_than_{number}"], len(features)) == (expected, 20_000 + number)
        answered.add(response.headers["Fulmen-Replica"])
        if len(answered) == REPLICAS:
            return
    raise AssertionError(f"Only {len(answered)} replicas answered.")


def run(workload):
    # A copy, since the other benchmarks count on exactly 20,000 features.
    root = workload.folder / "rollout"
    shutil.copytree(workload.project.settings.root, root)
    fm.Project(root).engine().warm()
    numbers = count(1)
    anew, alone = [], []
    for restart in range(RESTARTS):
        _add_feature(root, number := next(numbers))
        started = time.perf_counter()
        _release(root)
        released = time.perf_counter()
        with _server(root) as client:
            anew.append((released - started, time.perf_counter() - released))
            _check(client, workload.events, number)
            for _ in range(RELEASES if restart == RESTARTS - 1 else 0):
                file = _add_feature(root, number := next(numbers))
                started = time.perf_counter()
                _release(root, file)
                alone.append(time.perf_counter() - started)
                _check(client, workload.events, number)
    releasing, starting = min(anew, key=sum)
    show_times(
        {
            f"release everything, the better of {RESTARTS}": releasing,
            "and start the servers anew": starting,
            f"release the one feature, median of {RELEASES}": statistics.median(alone),
        }
    )
    show("each of those, the first right after the server started", ", ".join(map(duration, alone)))
    show_target("from the command to live", statistics.median(alone), at_most=1, unit=" s")
    show_target("against releasing everything", (releasing + starting) / statistics.median(alone), at_least=3.6)
