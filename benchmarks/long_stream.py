"""Ten minutes of rows from Kafka and over HTTP: memory, files and the manifest. STREAM_SECONDS shortens it."""

import os
import shutil
import time
from http.client import HTTPConnection

import numpy as np
import orjson
import psutil
from confluent_kafka import Producer

import fulmen as fm
from benchmarks.measure import post, show, show_target
from fulmen.platform.eventlog.compaction import FILES_TO_MERGE
from fulmen.platform.stores import Stores
from tests.support.kafka import Broker
from tests.support.servers import fulmen_serve, wait_until

SECONDS = int(os.environ.get("STREAM_SECONDS", "600"))
KEYS, PARTITIONS, TICKS_A_SECOND, MESSAGES_IN_A_TICK = 10_000, 4, 50, 100
SOURCES = ("streamed", "posted")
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
        listed, written_ahead = len(manifest.paths()), sum(manifest.written_ahead(name)[0] for name in SOURCES)
    return sum(used.rss - used.shared for used in memory) / 2**20, listed, len(log.folder.listing()), written_ahead


def run(workload):
    root = workload.folder / "long-stream"
    (root / "features").mkdir(parents=True)
    (root / "features" / "features.py").write_text(DEFINITIONS)
    with Broker() as broker:
        topic = broker.topic()
        (root / "fulmen.toml").write_text(f'[streams.streamed]\nurl = "{topic.url}"\n')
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
            producer.close()
            connection.close()
            counts = {"streamed_count": len(range(7, streamed, KEYS)), "posted_count": len(range(7, ticks, KEYS))}
            wait_until(lambda: log.contents("streamed").rows == streamed)
            wait_until(lambda: client.get({"user": 7}).to_dict() == counts)
    show(f"rows in {seconds:.0f} s, from Kafka and one by one over HTTP", f"{streamed:,} and {ticks:,}")
    memory, listed, on_disk, written_ahead = np.array(samples).T
    quarters = [quarter.mean() for quarter in np.array_split(memory, 4)]
    show("MB in the server's processes, quarter by quarter", ", ".join(f"{mean:,.0f}" for mean in quarters))
    show_target("the last against the second", quarters[3] / quarters[1], at_most=1.15)
    batches = sum(log.contents(name).batch_count for name in SOURCES)
    show(f"of {batches:,} batches, the most that the manifest held at once", f"{written_ahead.max():,.0f}")
    show_target("the most files that the log listed", listed.max(), at_most=FILES_TO_MERGE * len(SOURCES), unit="")
    show("files on disk at the end, with those in their grace period", f"{on_disk[-1]:,.0f}")
    shutil.rmtree(root)
