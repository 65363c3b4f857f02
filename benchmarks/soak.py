"""Five minutes of requests to two replicas, with releases, rollbacks and ingest running. SOAK_SECONDS sets the time.

Requests ask for all 20,000 features, and some are compared with the hand-written pass. Rows arrive over HTTP for the
same users, timed after the requests so that the expected values hold, and are counted through a feature at the end.
Memory is flat if its median over the last quarter of the run is within 5% of that over the second.
"""

import os
import shutil
import statistics
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from itertools import count

import httpx
import numpy as np
import orjson
import psutil

import fulmen as fm
from benchmarks.measure import duration, show, show_target
from benchmarks.workload import request
from benchmarks.yardsticks.ads_limit import NOW
from fulmen.serve.encoding import decode_dense, dense_headers
from fulmen.serve.server import serving

SECONDS = float(os.environ.get("SOAK_SECONDS", "300"))
REPLICAS, CALLERS = 2, 3
SECONDS_BETWEEN_REQUESTS, SECONDS_BETWEEN_BATCHES, SECONDS_BETWEEN_RELEASES = 0.01, 0.25, 5
CHECKED_EVERY = 500
INGESTING_USERS, ROWS_PER_USER = 20, 5
LATER = NOW + timedelta(days=1)
DEFINITIONS = """
import fulmen as fm

ad_events = fm.events("ad_events", {{"user_id": int, "ad_id": int}}, time="ts", keys=["user_id"])
history = ad_events.lookup(user_id=fm.request({{"user_id": int}}).user_id)
fm.feature(lambda: history.where(ad_id=-1).count(), name="soak_rows")
fm.feature(lambda: history.where(ad_id=-2).count() + {number}, name="soak_release")
"""


def _define(project, number):
    (project.settings.root / "features" / "soak.py").write_text(DEFINITIONS.format(number=number))
    report = project.release("features/soak.py")
    assert "soak_release" in report.released, report


class _Soak:
    def __init__(self, project, url):
        self._project, self._url = project, url
        self._ended, self._numbers = threading.Event(), count()
        self.times, self.failures, self.kept = [], Counter(), {}
        self.batches, self.releases = 0, []
        self.megabytes = defaultdict(list)

    def run(self):
        duties = [*[self._ask] * CALLERS, self._ingest, self._release, self._weigh]
        with ThreadPoolExecutor(len(duties)) as threads:
            running = [threads.submit(duty) for duty in duties]
            try:
                time.sleep(SECONDS)
            finally:
                self._ended.set()
        for future in running:
            future.result()

    def client(self):
        return httpx.Client(base_url=self._url, trust_env=False, timeout=60)

    def value(self, client, name, user=0):
        query = {"request": {"user_id": user}, "features": [name], "at": (LATER + timedelta(days=1)).isoformat()}
        return client.post("/v1/features", json=query).raise_for_status().json()["features"][name]

    def _post(self, client, path, body, headers):
        try:
            return client.post(path, content=orjson.dumps(body), headers=headers).raise_for_status()
        except httpx.HTTPError as error:
            self.failures[f"{path}: {error}"] += 1
            return None

    def _ask(self):
        layout = None
        with self.client() as client:
            while not self._ended.wait(SECONDS_BETWEEN_REQUESTS):
                fields, at = request(number := next(self._numbers))
                sent = time.perf_counter()
                response = self._post(client, "/v1/features", {"request": fields, "at": at}, dense_headers(layout))
                self.times.append(time.perf_counter() - sent)
                if response is not None:
                    layout = (answer := decode_dense(response.content, layout)).layout
                    self.failures.update(set(answer.errors.values()))
                    if number % CHECKED_EVERY == 0:
                        self.kept[number] = answer

    def _ingest(self):
        event = {"ad_id": -1, "action": "click", "category": "c0", "device": "phone", "price": 1.0, "dwell": 1.0}
        with self.client() as client:
            while not self._ended.wait(SECONDS_BETWEEN_BATCHES):
                at = LATER + timedelta(milliseconds=self.batches)
                rows = [event | {"user_id": user, "ts": at} for user in range(INGESTING_USERS)] * ROWS_PER_USER
                stored = self._post(client, "/v1/sources/ad_events/rows", rows, {"Content-Type": "application/json"})
                self.batches += stored is not None

    def _release(self):
        """Two new versions, and then a rollback."""
        with self.client() as client:
            for number in count(1):
                if self._ended.wait(SECONDS_BETWEEN_RELEASES):
                    return
                started, is_rollback = time.perf_counter(), number % 3 == 0
                if is_rollback:
                    self._project.rollback("soak_release")
                else:
                    _define(self._project, number)
                self.releases.append(time.perf_counter() - started)
                expected = number - 2 if is_rollback else number
                assert {self.value(client, "soak_release") for _ in range(4 * REPLICAS)} == {expected}

    def _weigh(self):
        while not self._ended.wait(1):
            now = Counter()
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    is_replica = "".join(process.cmdline()[:1]).startswith("ray::ServeReplica")
                    memory = process.memory_info()
                    now["the replicas" if is_replica else "all other processes"] += memory.rss - memory.shared
            for part, size in now.items():
                self.megabytes[part].append(size / 1e6)


def run(workload):
    # A copy, since the other benchmarks count on exactly these rows and features.
    root = shutil.copytree(workload.project.settings.root, workload.folder / "soak")
    project = fm.Project(root)
    _define(project, 0)
    project.engine().warm()
    with serving(project.settings.model_copy(update={"port": 0, "replicas": REPLICAS})) as server:
        soak = _Soak(project, server.url)
        soak.run()
        with soak.client() as client:
            counted = {soak.value(client, "soak_rows", user) for user in range(INGESTING_USERS)}
    for number, answer in soak.kept.items():
        values = {name: value for name, value in answer.to_dict().items() if not name.startswith("soak_")}
        workload.check(number, values, list(values.values()))

    p50, p99, longest = map(duration, np.percentile(soak.times, [50, 99, 100]))
    show(f"requests in {SECONDS:g} s", f"{len(soak.times):,}: p50 {p50}, p99 {p99}, longest {longest}")
    show("releases and rollbacks", f"{len(soak.releases)}: median {duration(statistics.median(soak.releases))}")
    show("rows ingested", f"{soak.batches * INGESTING_USERS * ROWS_PER_USER:,} in {soak.batches:,} batches")
    for cause, times in soak.failures.most_common():
        show(f"failed {times:,} times", cause)
    show_target("failed requests", soak.failures.total(), at_most=0, unit="")
    for part, sizes in soak.megabytes.items():
        quarters = [float(np.median(quarter)) for quarter in np.array_split(sizes, 4)]
        show(f"memory of {part}, by quarter", ", ".join(f"{size:,.0f} MB" for size in quarters))
        show_target("  the last against the second", quarters[3] / quarters[1], at_most=1.05)
    assert counted == {soak.batches * ROWS_PER_USER}, counted
