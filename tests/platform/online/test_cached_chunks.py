"""A single request reads Redis in one call, which leaves out the chunks that its process has cached."""

import numpy as np
import pytest

import fulmen as fm
from fulmen.platform.engine import Engine
from fulmen.platform.eventlog.deletion import ERASE, remove_selected
from fulmen.platform.online.index import CHUNK_ROWS
from tests.support.harness import plan_of, second
from tests.support.remote import Deployment, history

pytestmark = pytest.mark.usefixtures("short_linger")

ROWS = 3 * CHUNK_ROWS + 5


class Served:
    def __init__(self, deployment):
        self.deployment, self.trips = deployment, []
        rows = fm.events("events", {"user": str, "value": int}, "ts", ["user"])
        request = fm.request({"user": str})
        features = {"own": rows.lookup(user=request.user).sum("value"), "b": rows.lookup(user="b").count()}
        self.engine = Engine(plan_of(features), deployment.store)
        send = deployment.store.client.try_run

        def try_run(calls, seconds):
            self.trips.append(outcomes := send(calls, seconds))
            return outcomes

        deployment.store.client.try_run = try_run

    def get(self):
        """The values, and how many chunks the one call has brought of the request's key."""
        self.trips.clear()
        values = self.engine.get({"user": "a"}, at=second(1)).to_dict()
        ((reply,),) = self.trips
        return values, sum(len(found) // 2 for found in reply.value[1] if isinstance(found, list))


@pytest.fixture
def served(redis_url, tmp_path):
    deployment = Deployment(tmp_path, online_url=redis_url)
    deployment.ingest(history(range(0, 2 * ROWS, 2)))
    deployment.ingest(history([1, 2], "b"))
    return Served(deployment)


def test_only_new_chunks_are_sent(served):
    total = sum(range(0, 2 * ROWS, 2))
    values, chunks = served.get()
    assert (values, chunks >= 3) == ({"own": total, "b": 2}, True)
    assert served.get() == (values, 0)
    served.deployment.another_process().ingest(history([7]))
    values, late_chunks = served.get()
    assert values == {"own": total + 7, "b": 2}
    assert 0 < late_chunks < chunks
    assert served.get() == (values, 0)


def test_a_marker_is_sent_only_when_it_has_changed(served):
    def markers_sent():
        served.get()
        return len(served.trips[0][0].value[2:])

    assert (markers_sent(), markers_sent()) == (1, 0)
    served.deployment.another_process().ingest(history([3], "b"))
    assert (markers_sent(), markers_sent(), served.get()[0]["b"]) == (1, 0, 3)


@pytest.mark.parametrize("notice", [Served.get, lambda served: served.deployment.store.state("events")])
def test_erased_rows_leave_the_cache(served, notice):
    served.get()
    store, writer = served.deployment.store, served.deployment.another_process()
    assert store.cache.nbytes > ROWS * 8
    rows = np.arange(1, ROWS + 1)

    def select(file):
        return rows[rows <= file.last_sequence] if file.last_sequence == ROWS else rows[:0]

    remove_selected(writer.log.manifest, writer.log.folder, writer.log.contents("events"), select, ERASE)
    writer.catch_up()
    notice(served)
    assert store.cache.nbytes == 0
    assert served.get() == ({"own": 0, "b": 2}, 0)


@pytest.mark.parametrize("lost", ["key", "space"])
def test_what_the_server_has_lost_is_not_ready_though_it_is_cached(served, redis_server, lost):
    served.get()
    client, (marker,) = redis_server.nodes[0].client, served.deployment.store.keyspace("events").markers
    if lost == "space":
        client.hdel(marker, "space")
    else:
        client.delete(*client.scan_iter(marker + b":*a"))
    assert "lost keys" in served.engine.get({"user": "a"}, at=second(1)).errors["own"]
