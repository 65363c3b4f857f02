"""Requests a second and p99 over HTTP on Ray Serve, at one and two replicas, in the dense Arrow form.

Each connection sends its next request as soon as it has an answer. The client, HAProxy and Redis share the machine's
cores with the replicas, so the CPU time of a request says more about a cluster than the rate here does.
"""

import os
import selectors
import socket
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from itertools import count

import numpy as np
import orjson
import psutil

from benchmarks.measure import duration, show
from benchmarks.workload import request
from fulmen.serve.encoding import decode_dense, dense_headers
from fulmen.serve.server import serving
from tests.support.backends import MissingServerError, Redis

SECONDS, WARMING_SECONDS, MOST_REQUESTS = float(os.environ.get("THROUGHPUT_SECONDS", "8")), 1, 200_000
CONNECTIONS_PER_REPLICA = 4
CHECKED_EVERY = 500
SELECTIONS = {"ads-20k": None, "ads-200": ["any_any_*"]}
PARTS = {"ray::ServeReplica": "replica", "haproxy": "HAProxy", "redis-server": "Redis"}


def _body(number, features):
    fields, at = request(number)
    return orjson.dumps({"request": fields, "at": at, "features": features})


class _Connection:
    """The least that speaks HTTP to this server, so that the client takes little of the machine."""

    def __init__(self, address, headers):
        self.socket = socket.create_connection(address, timeout=60)
        self._head = "POST /v1/features HTTP/1.1\r\nHost: localhost\r\n" + "".join(
            f"{name}: {value}\r\n" for name, value in headers.items()
        )
        self._buffer = bytearray(1 << 20)

    def send(self, number, body):
        self.number, self.sent, self._filled, self._end = number, time.perf_counter(), 0, None
        self.socket.sendall(f"{self._head}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    def receive(self):
        """The body, once it is whole."""
        received = self.socket.recv_into(memoryview(self._buffer)[self._filled :])
        assert received, "The server closed a connection."
        self._filled += received
        if self._end is None and (blank := self._buffer.find(b"\r\n\r\n", 0, self._filled)) >= 0:
            head = self._buffer[:blank].lower()
            assert head.startswith(b"http/1.1 200"), self._buffer[: self._filled]
            self._start = blank + 4
            self._end = self._start + int(head.partition(b"content-length:")[2].split()[0])
        return memoryview(self._buffer)[self._start : self._end] if self._filled == self._end else None


def _press(address, headers, features, connections, seconds):
    """The seconds that each request took, and some of the answers by their number."""
    times, kept, numbers = [], {}, count()
    with ExitStack() as stack:
        waiting = stack.enter_context(selectors.DefaultSelector())
        for _ in range(connections):
            connection = _Connection(address, headers)
            waiting.register(stack.enter_context(connection.socket), selectors.EVENT_READ, connection)
            connection.send(number := next(numbers), _body(number, features))
        deadline = time.perf_counter() + seconds
        while waiting.get_map():
            ready = waiting.select(60)
            assert ready, "The server stopped answering."
            for key, _ in ready:
                if (answer := (connection := key.data).receive()) is None:
                    continue
                times.append((now := time.perf_counter()) - connection.sent)
                if connection.number % CHECKED_EVERY == 0:
                    kept[connection.number] = bytes(answer)
                if now < deadline and len(times) < MOST_REQUESTS:
                    connection.send(number := next(numbers), _body(number, features))
                else:
                    waiting.unregister(key.fileobj)
    return times, kept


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
    arguments = (host, int(port)), dense_headers(layout), features, connections
    _press(*arguments, WARMING_SECONDS)
    before, started = _cpu_seconds(), time.perf_counter()
    times, kept = _press(*arguments, SECONDS)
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
