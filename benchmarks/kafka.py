"""JSON rows from librdkafka's mock cluster: how fast they are read, how soon they are served, and at what cost."""

import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import orjson
import pyarrow as pa
from confluent_kafka import Consumer, Message, Producer, TopicPartition

import fulmen as fm
from benchmarks.live_ingest import LATER, serving_latencies
from benchmarks.measure import duration, post, show, show_target
from benchmarks.yardsticks.ads_limit import NOW, generate
from fulmen.operators.types import HOUR, SECOND, to_micros
from fulmen.serve.server import serving
from tests.support.kafka import Broker

KEYS, PARTITIONS = 10_000, 4
#: The mock keeps 5 MB of each partition.
BACKLOG, BACKLOG_ROUNDS = 90_000, 5
RATE, TICKS_A_SECOND = 5_000, 100
SERVING_ROUNDS, SECONDS = 4, 5
#: Each tick ends with an impression of this user, whose count shows how far the served rows have come.
PROBE = KEYS
COUNT = "any_any_90d_impression_count"
ONE_KEY = """
import fulmen as fm

columns = {"user_id": int, "ad_id": int, "action": str, "category": str, "device": str, "price": float, "dwell": float}
ad_events = fm.events("ad_events", columns, time="ts", keys=["user_id"])
fm.feature(lambda: ad_events.lookup(user_id=fm.request({"user_id": int}).user_id).count(), name="count")
"""


def _rows(count, lot):
    """Each lot is an hour later than the one before, and all are after the times at which serving is timed."""
    rows = generate(KEYS, -(-count // KEYS), lot)
    rows = rows.take(np.random.default_rng(lot).permutation(len(rows))[:count])
    moments = to_micros(NOW + LATER / 2) + lot * HOUR + np.arange(count) * (SECOND // RATE)
    return rows.set_column(rows.column_names.index("ts"), "ts", pa.array(moments, rows["ts"].type))


def _encoded(rows):
    return [orjson.dumps(row) for row in rows.to_pylist()]


def _with_stream(root, topic):
    (root / "fulmen.toml").write_text(f'port = 0\n[streams.ad_events]\nurl = "{topic.url}"\n')
    return fm.Project(root)


def _parse_only(address, topic, first):
    """The least that any consumer in Python does."""
    options = {"group.id": "bare", "enable.auto.commit": False, "fetch.wait.max.ms": 50, "fetch.queue.backoff.ms": 10}
    with closing(Consumer({"bootstrap.servers": address} | options)) as consumer:
        consumer.assign([TopicPartition(topic, partition, first) for partition in range(PARTITIONS)])
        left = BACKLOG
        while left:
            left -= len(list(map(orjson.loads, map(Message.value, consumer.consume(min(left, 1000), 1)))))


def _read_backlogs(label, project, broker, topic):
    """The first round is not counted, since it loads the kernels."""
    sent, bare, ours = [], [], []
    for turn in range(BACKLOG_ROUNDS + 1):
        sent.append(_rows(BACKLOG, turn))
        topic.send(*_encoded(sent[-1]), partition=None)
        start = time.perf_counter()
        _parse_only(broker.address, topic.name, turn * BACKLOG // PARTITIONS)
        middle = time.perf_counter()
        assert project.consume(until_idle=True).streams["ad_events"].rows == BACKLOG
        bare.append(BACKLOG / (middle - start))
        ours.append(BACKLOG / (time.perf_counter() - middle))
    bare, ours = np.median(bare[1:]), np.median(ours[1:])
    show(label, f"{ours:,.0f} rows/s")
    show_target(f"against a consumer that only parses ({bare:,.0f} rows/s)", ours / bare, at_least=0.1)
    return sent


def _read_into_new_source(root, broker):
    (root / "features").mkdir(parents=True)
    (root / "features" / "events.py").write_text(ONE_KEY)
    topic = broker.topic()
    project = _with_stream(root, topic)
    assert project.release().released == ["count"]
    _read_backlogs(f"a backlog over {KEYS:,} keys, until it is served", project, broker, topic)
    served = project.engine().get({"user_id": 7}, at=NOW + LATER).to_dict()
    assert served == {"count": (BACKLOG_ROUNDS + 1) * BACKLOG // KEYS}
    shutil.rmtree(root)


def _produce(address, topic, lot, start):
    """Runs in a process of its own. Returns when each probe was produced."""
    values, size = _encoded(_rows(RATE * SECONDS, lot)), RATE // TICKS_A_SECOND
    probe = orjson.dumps({"user_id": PROBE, "action": "impression", "ts": NOW + LATER / 2})
    producer, moments = Producer({"bootstrap.servers": address, "linger.ms": 5}), []
    producer.list_topics(topic)
    for tick in range(SECONDS * TICKS_A_SECOND):
        time.sleep(max(0, start + tick / TICKS_A_SECOND - time.time()))
        moments.append(time.time())
        for value in [*values[tick * size : (tick + 1) * size], probe]:
            producer.produce(topic, value, partition=tick % PARTITIONS)
        producer.poll(0)
    assert not producer.flush()
    return moments


def _watch_probes(address, total):
    """When a request first saw each probe that was not yet served."""
    body = orjson.dumps({"request": {"user_id": PROBE}, "at": NOW + LATER, "features": [COUNT]})
    moments, seen = [], None
    with closing(HTTPConnection(address)) as connection:
        while seen != total:
            count = orjson.loads(post(connection, "/v1/features", body, {}))["features"][COUNT]
            moments += [time.time()] * (0 if seen is None else count - seen)
            seen = count
            time.sleep(0.01)
    return moments


def _stream_beside_serving(workload, address, broker, topic):
    """Serving is timed while one lot of rows is produced, and the probes are watched while the next is."""
    alone, beside, delays, sent = [], [], [], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def produce():
            lot, start = BACKLOG_ROUNDS + 1 + len(sent), time.time() + 1
            sent.append(_rows(RATE * SECONDS, lot))
            return process.submit(_produce, broker.address, topic.name, lot, start), start

        def watch():
            return _watch_probes(address, len(sent) * SECONDS * TICKS_A_SECOND)

        # This lot is not counted, since the consumer loads its kernels.
        produce()
        watch()
        for turn in range(SERVING_ROUNDS):
            alone += serving_latencies(workload, address, 2 * turn)
            _, start = produce()
            time.sleep(start + 0.5 - time.time())
            while time.time() < start + SECONDS - 1.5:
                beside += serving_latencies(workload, address, 2 * turn + 1)
            watch()
            produced, _ = produce()
            delays += np.subtract(watch(), produced.result()).tolist()
    show(f"from produced to served at {RATE:,} rows/s, p50", duration(np.median(delays)))
    show_target("the same, p99", np.percentile(delays, 99), at_most=0.5, unit=" s")
    for percent in (50, 99):
        quiet, busy = np.percentile(alone, percent), np.percentile(beside, percent)
        show(f"serving ads-20k p{percent}, idle and meanwhile", f"{duration(quiet)}, {duration(busy)}")
    show_target("serving's p99 against its idle one", busy / quiet, at_most=2)
    return sent


def run(workload):
    # A copy, so that the other benchmarks do not find these rows.
    root = shutil.copytree(workload.project.settings.root, workload.folder / "kafka")
    with Broker() as broker:
        _read_into_new_source(workload.folder / "kafka-one-key", broker)
        topic = broker.topic()
        project = _with_stream(root, topic)
        sent = _read_backlogs("the same into ads-20k, with its history and its two keys", project, broker, topic)
        with serving(project.settings) as server, fm.Client(server.url) as client:
            sent += _stream_beside_serving(workload, server.url.removeprefix("http://"), broker, topic)
            events, at = pa.concat_tables([workload.events, *sent]), NOW + LATER
            for user in (7, 1999, KEYS - 1):
                values = client.get({"user_id": user}, at=at, features=["*_count", "*_spend"]).to_dict()
                workload.compare(events, user, at, values, list(values.values()))
    shutil.rmtree(root)
