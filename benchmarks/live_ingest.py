"""Rows a second over HTTP on Ray Serve, and what they do to the latency of ads-20k on the same replica."""

import shutil
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from http.client import HTTPConnection

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

import fulmen as fm
from benchmarks.measure import duration, post, show
from benchmarks.workload import USERS, request
from benchmarks.yardsticks.ads_limit import NOW, generate
from fulmen.serve.client import encode_rows
from fulmen.serve.encoding import decode_dense, dense_headers
from fulmen.serve.server import serving

SECONDS = 5
ROUNDS, CALLS = 4, 750
#: A label, the rows in a batch, the senders, and whether they send Arrow.
WAYS = (
    ("1 sender, 1 row in a batch, JSON", 1, 1, False),
    ("32 senders, 1 row in a batch, JSON", 1, 32, False),
    ("1 sender, 1,000 rows in a batch, JSON", 1_000, 1, False),
    ("1 sender, 20,000 rows in a batch, Arrow", 20_000, 1, True),
)
LATER = timedelta(days=91)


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

    def send(self, batches, stop, senders=1):
        """The rows that were acknowledged in a second."""

        def keep_sending(first):
            sent = []
            with closing(HTTPConnection(self._address)) as connection:
                while not sent or not stop.is_set():
                    table, body, media_type = batches[(first + len(sent)) % len(batches)]
                    headers = {"Content-Type": media_type, "Idempotency-Key": uuid.uuid4().hex}
                    answer = post(connection, "/v1/sources/ad_events/rows", body, headers)
                    assert orjson.loads(answer)["rows"] == len(table)
                    sent.append(table)
            return sent

        start = time.perf_counter()
        with ThreadPoolExecutor(senders) as threads:
            sent = [table for own in threads.map(keep_sending, range(senders)) for table in own]
        self.sent += sent
        return sum(map(len, sent)) / (time.perf_counter() - start)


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
    with serving(settings) as server, fm.Client(server.url) as client:
        address = server.url.removeprefix("http://")
        feed = Feed(address)
        show("the first batch, which starts the writer", duration(1 / feed.send(feed.batches(1, False), _after(0))))
        _serve_beside_ingest(workload, address, feed)
        for label, size, senders, as_arrow in WAYS:
            batches = feed.batches(size, as_arrow)
            show(label, f"{feed.send(batches, _after(SECONDS), senders):,.0f} rows/s")
        sent = pa.concat_tables(feed.sent)
        events, at = pa.concat_tables([workload.events, sent]), NOW + LATER
        for user in sent["user_id"][:3].to_pylist():
            # Rows are sent over and over, and the hand-written pass cannot take the variance of equal values.
            values = client.get({"user_id": user}, at=at, features=["*_count", "*_spend"]).to_dict()
            workload.compare(events, user, at, values, list(values.values()))
    shutil.rmtree(root)
