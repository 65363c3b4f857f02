"""Ten minutes of rows from Kafka and over HTTP: memory, files and the manifest. STREAM_SECONDS shortens it."""

import os
import shutil
import time
from http.client import HTTPConnection

import numpy as np
import orjson
import psutil
import sqlalchemy as sa
from confluent_kafka import Producer

import fulmen as fm
from benchmarks.measure import post, show, show_target
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.manifest import BATCHES_KEPT
from fulmen.platform.stores import Stores
from tests.support.kafka import Broker
from tests.support.servers import fulmen_serve, wait_until

SECONDS = int(os.environ.get("STREAM_SECONDS", "600"))
KEYS, PARTITIONS, TICKS_A_SECOND, MESSAGES_IN_A_TICK = 10_000, 4, 50, 100
DEFINITIONS = """
import fulmen as fm

user = fm.request({"user": int}).user
for name in ("streamed", "posted"):
    source = fm.events(name, {"user": int, "action": str, "price": float}, time="ts", keys=["user"])
    fm.feature(lambda: source.lookup(user=user).count(), name=f"{name}_count")
"""


def _row(number):
    return orjson.dumps({"user": number % KEYS, "action": "click", "price": number / 8, "ts": time.time_ns() // 1000})


def _sample(server, log):
    """The online store's mapped file grows with its rows, and is not counted as memory."""
    memory = [process.memory_info() for process in (server, *server.children(recursive=True))]
    with log.manifest.transaction() as manifest:
        rows = {
            table: manifest.connection.scalar(sa.select(sa.func.count()).select_from(table))
            for table in schema.tables.sorted_tables
        }
    batches = rows.pop(schema.batches)
    return (
        sum(used.rss - used.shared for used in memory) / 2**20,
        len(log.folder.listing()),
        sum(rows.values()),
        batches,
    )


def run(workload):
    root = workload.folder / "long-stream"
    (root / "features").mkdir(parents=True)
    (root / "features" / "features.py").write_text(DEFINITIONS)
    with Broker() as broker:
        topic = broker.topic()
        # Replaced files stay for the grace period, so their number levels off only after that, by default a day.
        settings = f'log_grace_seconds = {SECONDS / 5}\n[streams.streamed]\nurl = "{topic.url}"\n'
        (root / "fulmen.toml").write_text(settings)
        project = fm.Project(root)
        assert not project.release().rejected
        log, samples, ticks = Stores(project.settings).log, [], SECONDS * TICKS_A_SECOND
        with fulmen_serve(root, "--no-ray") as command, fm.Client(str(command.client.base_url)) as client:
            server, producer = psutil.Process(command.process.pid), Producer({"bootstrap.servers": broker.address})
            connection, start = HTTPConnection(command.client.base_url.netloc.decode()), time.monotonic()
            for tick in range(ticks):
                time.sleep(max(0, start + tick / TICKS_A_SECOND - time.monotonic()))
                for number in range(tick * MESSAGES_IN_A_TICK, (tick + 1) * MESSAGES_IN_A_TICK):
                    producer.produce(topic.name, _row(number), partition=tick % PARTITIONS)
                producer.poll(0)
                post(connection, "/v1/sources/posted/rows", _row(tick), {})
                if tick % TICKS_A_SECOND == 0:
                    samples.append(_sample(server, log))
            seconds, streamed = time.monotonic() - start, ticks * MESSAGES_IN_A_TICK
            assert not producer.flush()
            connection.close()
            counts = {"streamed_count": len(range(7, streamed, KEYS)), "posted_count": len(range(7, ticks, KEYS))}
            wait_until(lambda: log.contents("streamed").rows == streamed)
            wait_until(lambda: client.get({"user": 7}).to_dict() == counts)
    show(f"rows in {seconds:.0f} s, from Kafka and one by one over HTTP", f"{streamed:,} and {ticks:,}")
    quarters = np.array([quarter.mean(axis=0) for quarter in np.array_split(np.array(samples), 4)]).T
    limits = {"MB in the server's processes": 1.15, "files of the log": 1.5, "rows of the manifest": 1.5}
    for (label, limit), means in zip(limits.items(), quarters, strict=False):
        show(f"{label}, quarter by quarter", ", ".join(f"{mean:,.0f}" for mean in means))
        show_target("the last against the second", means[3] / means[1], at_most=limit)
    show("and batches that can be undone", f"{samples[-1][3]:,}, of at most {BATCHES_KEPT:,} for each source")
    shutil.rmtree(root)
