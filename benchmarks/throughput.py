"""Requests a second and p99 over HTTP on Ray Serve, at one and two replicas, in the dense Arrow form.

Each connection sends its next request as soon as it has an answer. The client, HAProxy and Redis share the machine's
cores with the replicas, so the CPU time of a request says more about a cluster than the rate here does.
"""

import os
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection

import numpy as np
import orjson
import psutil

from benchmarks.load import press
from benchmarks.measure import duration, show
from benchmarks.workload import request
from fulmen.serve.encoding import decode_dense, dense_headers
from fulmen.serve.server import serving
from tests.support.backends import MissingServerError, Redis

SECONDS, WARMING_SECONDS = float(os.environ.get("THROUGHPUT_SECONDS", "8")), 1
CONNECTIONS_PER_REPLICA = 4
SELECTIONS = {"ads-20k": None, "ads-200": ["any_any_*"]}
PARTS = {"ray::ServeReplica": "replica", "haproxy": "HAProxy", "redis-server": "Redis"}


def _body(number, features):
    fields, at = request(number)
    return orjson.dumps({"request": fields, "at": at, "features": features})


def _parts():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            title = "".join(process.cmdline()[:1])
            yield from ((part, process) for word, part in PARTS.items() if word in title)


def _cpu_seconds():
    used = Counter(client=time.process_time())
    for part, process in _parts():
        used[part] += sum(process.cpu_times()[:2])
    return used


def _measure(workload, label, url, features, connections):
    host, port = url.removeprefix("http://").split(":")
    with closing(HTTPConnection(host, port)) as first:
        first.request("POST", "/v1/features", _body(0, features), dense_headers())
        layout = decode_dense(first.getresponse().read()).layout
    arguments = (host, int(port)), dense_headers(layout), partial(_body, features=features), connections
    press(*arguments, WARMING_SECONDS)
    before, started = _cpu_seconds(), time.perf_counter()
    times, kept = press(*arguments, SECONDS)
    seconds, used = time.perf_counter() - started, _cpu_seconds() - before
    for number, answer in kept.items():
        values = decode_dense(answer, layout).to_dict()
        workload.check(number, values, list(values.values()))
    p50, p99 = map(duration, np.percentile(times, [50, 99]))
    show(label, f"{len(times) / seconds:,.0f} a second, p50 {p50}, p99 {p99}")
    shares = ", ".join(f"{part} {duration(cpu / len(times))}" for part, cpu in used.most_common())
    show(f"  CPU a request ({len(kept[0]) / 1e3:.3g} KB)", shares)


def _run_on(workload, store, replicas, **more):
    settings = workload.project.settings.model_copy(update={"port": 0, "replicas": replicas, **more})
    connections = CONNECTIONS_PER_REPLICA * replicas
    with serving(settings) as server:
        for name, features in SELECTIONS.items():
            label = f"{name} from {store}, replicas: {replicas}, connections: {connections}"
            _measure(workload, label, server.url, features, connections)
        sizes = [process.memory_info() for part, process in _parts() if part == "replica"]
        show("  a replica's memory, without mapped files", f"{max(one.rss - one.shared for one in sizes) / 1e6:.0f} MB")


def run(workload):
    # Here once, rather than in each replica at the same time.
    workload.engine.warm()
    for replicas in (1, 2):
        _run_on(workload, "LMDB", replicas)
    try:
        redis = Redis()
    except MissingServerError as error:
        show("Redis", f"not measured: {error}")
        return
    with redis:
        _run_on(workload, "Redis", 1, online_url=redis.new_url())
