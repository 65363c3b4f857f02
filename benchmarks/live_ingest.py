"""Rows a second over HTTP, and what they do to the latency of ads-20k on the same replica."""

import selectors
import shutil
import socket
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from http.client import HTTPConnection

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

import fulmen as fm
from benchmarks.measure import duration, post, show, show_target
from benchmarks.workload import USERS, request
from benchmarks.yardsticks.ads_limit import NOW, generate
from fulmen.operators.types import to_micros
from fulmen.serve.client import encode_rows
from fulmen.serve.encoding import decode_dense, dense_headers
from fulmen.serve.server import serving
from tests.support.servers import fulmen_serve

ROUTE = "/v1/sources/ad_events/rows"
SECONDS = 5
ROUNDS, CALLS = 4, 750
#: A label, the rows in a batch, and whether they send Arrow.
WAYS = (
    ("1 sender, 1,000 rows in a batch, JSON", 1_000, False),
    ("1 sender, 20,000 rows in a batch, Arrow", 20_000, True),
)
LATER = timedelta(days=91)
#: By the number of senders of single rows, the share of SQLite's own rate that they should reach.
SHARES = {1: 0.1, 32: 0.5}
SINGLE_ROUNDS, SINGLE_SECONDS = 5, 1.5


class Feed:
    """Sends rows for the users that are being served, all after the times that are asked about."""

    def __init__(self, address):
        self._address = address
        self.sent = []
        rows = generate(USERS, 50, seed=1)
        rows = rows.set_column(rows.column_names.index("ts"), "ts", pc.add(rows["ts"], LATER))
        self._rows = rows.sort_by("ts")

    def batches(self, size, as_arrow):
        """Encoded ahead, so that the senders take little CPU from the server."""
        tables = [self._rows.slice(start, size) for start in range(0, min(len(self._rows), size * 100), size)]
        return [(table, *encode_rows(table if as_arrow else table.to_pylist())) for table in tables]

    def send(self, batches, stop):
        """The rows that were acknowledged in a second."""
        sent, start = [], time.perf_counter()
        with closing(HTTPConnection(self._address)) as connection:
            while not sent or not stop.is_set():
                table, body, media_type = batches[len(sent) % len(batches)]
                headers = {"Content-Type": media_type, "Idempotency-Key": uuid.uuid4().hex}
                assert orjson.loads(post(connection, ROUTE, body, headers))["rows"] == len(table)
                sent.append(table)
        self.sent += sent
        return sum(map(len, sent)) / (time.perf_counter() - start)


class SingleRows:
    """Senders on plain sockets in one thread, which take about as little CPU as wrk. Each row is the newest so far."""

    def __init__(self):
        rows = generate(USERS, 100, seed=2)
        rows = rows.take(np.random.default_rng(2).permutation(len(rows)))
        moments = pa.array(to_micros(NOW + LATER / 100) + np.arange(len(rows)), rows["ts"].type)
        self._rows = rows.set_column(rows.column_names.index("ts"), "ts", moments)
        self._bodies, self._count = [orjson.dumps([row]) for row in self._rows.to_pylist()], 0

    @property
    def sent(self):
        return self._rows.slice(0, self._count)

    def send(self, address, senders, seconds, *, with_keys=False):
        """The rows that were acknowledged in a second."""
        host, _, port = address.partition(":")
        with selectors.DefaultSelector() as selector, ExitStack() as stack:
            connections = [stack.enter_context(socket.create_connection((host, port))) for _ in range(senders)]
            first, start = self._count, time.perf_counter()
            for connection in connections:
                selector.register(connection, selectors.EVENT_READ, bytearray())
                self._post(connection, with_keys)
            while selector.get_map():
                for key, _ in selector.select():
                    connection, answer = key.fileobj, key.data
                    answer += connection.recv(4096) or b"closed}"
                    if not answer.endswith(b"}"):
                        continue
                    assert answer.startswith(b"HTTP/1.1 200"), answer
                    answer.clear()
                    if time.perf_counter() < start + seconds:
                        self._post(connection, with_keys)
                    else:
                        selector.unregister(connection)
        return (self._count - first) / (time.perf_counter() - start)

    def _post(self, connection, with_key):
        body, self._count = self._bodies[self._count], self._count + 1
        key = f"Idempotency-Key: {self._count}\r\n" if with_key else ""
        headers = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\n{key}Content-Length: {len(body)}\r\n\r\n"
        connection.sendall(headers.encode() + body)


def _durable_commits(path, seconds):
    """How many one-row commits SQLite syncs in a second."""
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE IF NOT EXISTS t (x)")
        count, start = 0, time.perf_counter()
        while time.perf_counter() < start + seconds:
            count += database.execute("INSERT INTO t VALUES (?)", [bytes(100)]).rowcount
        return count / (time.perf_counter() - start)


def send_single_rows(rows, label, url, folder):
    send, rates = partial(rows.send, url.removeprefix("http://").rstrip("/")), []
    show(f"the first batch after a start, {label}", duration(1 / send(1, 0)))
    for _ in range(SINGLE_ROUNDS):
        baseline = _durable_commits(folder / "baseline.sqlite", SINGLE_SECONDS)
        rates.append([baseline, *(send(senders, SINGLE_SECONDS) for senders in SHARES)])
    baseline, *ours = np.median(rates, axis=0)
    for (senders, share), rate in zip(SHARES.items(), ours, strict=True):
        show(f"single rows as JSON, {senders} at a time, {label}", f"{rate:,.0f} rows/s")
        show_target(f"against SQLite's durable commits ({baseline:,.0f} a second)", rate / baseline, at_least=share)
        show("the same with idempotency keys", f"{send(senders, SINGLE_SECONDS, with_keys=True):,.0f} rows/s")


def _after(seconds):
    stop = threading.Event()
    threading.Timer(seconds, stop.set).start()
    return stop


def serving_latencies(workload, address, turn):
    bodies = [orjson.dumps(dict(zip(("request", "at"), request(turn * CALLS + n), strict=True))) for n in range(CALLS)]
    with closing(HTTPConnection(address)) as connection:
        layout = decode_dense(post(connection, "/v1/features", bodies[0], dense_headers())).layout
        headers, seconds = dense_headers(layout), []
        for body in bodies:
            start = time.perf_counter()
            answer = post(connection, "/v1/features", body, headers)
            seconds.append(time.perf_counter() - start)
    values = decode_dense(answer, layout).to_dict()
    workload.check((turn + 1) * CALLS - 1, values, list(values.values()))
    return seconds


def _serve_beside_ingest(workload, address, feed):
    batches, alone, beside, rates = feed.batches(1_000, as_arrow=False), [], [], []
    for turn in range(ROUNDS):
        alone += serving_latencies(workload, address, 2 * turn)
        stop = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            rate = thread.submit(feed.send, batches, stop)
            try:
                beside += serving_latencies(workload, address, 2 * turn + 1)
            finally:
                stop.set()
        rates.append(rate.result())
    for percent in (50, 99):
        quiet, busy = np.percentile(alone, percent), np.percentile(beside, percent)
        show(
            f"serving p{percent}, alone and during ingest", f"{duration(quiet)}, {duration(busy)} ({busy / quiet:.2f}x)"
        )
    show("ingest meanwhile, 1,000 rows in a batch, without a pause", f"{np.mean(rates):,.0f} rows/s")


def run(workload):
    # A copy, so that the other benchmarks do not find these rows.
    root = shutil.copytree(workload.project.settings.root, workload.folder / "live-ingest")
    settings = fm.Project(root).settings.model_copy(update={"port": 0, "replicas": 1})
    single_rows = SingleRows()
    with fulmen_serve(root, "--no-ray") as command:
        send_single_rows(single_rows, "--no-ray", str(command.client.base_url), root)
    with serving(settings) as server, fm.Client(server.url) as client:
        address = server.url.removeprefix("http://")
        feed = Feed(address)
        send_single_rows(single_rows, "on Ray Serve", server.url, root)
        singles = single_rows.sent
        _serve_beside_ingest(workload, address, feed)
        for label, size, as_arrow in WAYS:
            batches = feed.batches(size, as_arrow)
            show(label, f"{feed.send(batches, _after(SECONDS)):,.0f} rows/s")
        sent = pa.concat_tables(feed.sent)
        events, at = pa.concat_tables([workload.events, singles]), NOW + LATER / 100 + timedelta(seconds=1)
        for user in singles["user_id"][-3:].to_pylist():
            values = client.get({"user_id": user}, at=at, features=["*_count", "*_spend"]).to_dict()
            workload.compare(events, user, at, values, list(values.values()))
        events, at = pa.concat_tables([events, sent]), NOW + LATER
        for user in sent["user_id"][:3].to_pylist():
            # Rows are sent over and over, and the hand-written pass cannot take the variance of equal values.
            values = client.get({"user_id": user}, at=at, features=["*_count", "*_spend"]).to_dict()
            workload.compare(events, user, at, values, list(values.values()))
    shutil.rmtree(root)
