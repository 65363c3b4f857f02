"""An online store that lacks an acknowledged batch: for how long it is served, and what the check costs a request."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import psutil
import pytest

import fulmen as fm
from fulmen.platform import background
from fulmen.platform.background import sync_while_alive
from fulmen.platform.eventlog import manifest as schema
from fulmen.platform.eventlog.manifest import LogManifest
from fulmen.platform.ingest.pipeline import ingest
from fulmen.platform.online import staleness
from fulmen.serve.ingest import PostedBatch, store_batches
from tests.platform.online.test_redis import configured
from tests.platform.registry.test_registry import release
from tests.support.harness import config_of
from tests.support.queues import wait_until
from tests.support.remote import Deployment, history
from tests.support.storage import EVENTS

OTHER = replace(EVENTS, name="other")
HOUR = 3600


def deploy(root, **settings):
    """The user "a" has one row in each of two sources."""
    deployment = Deployment(root, **{"max_staleness": HOUR} | settings)
    user = fm.request({"user": str}).user
    features = {"echo": user}
    for source in (EVENTS, OTHER):
        declared = fm.events(source.name, {"user": str, "value": int}, "ts", ["user"])
        features[source.name] = declared.lookup(user=user).count()
        deployment.ingest(history([1]), source)
    release(deployment.stores.registry, **{name: config_of(value, name).to_json() for name, value in features.items()})
    with deployment.stores.registry.write() as registry:
        registry.add_sources([EVENTS, OTHER])
    return deployment


def count(engine):
    """That of EVENTS, or None if it is stale. The other features always answer."""
    result = engine.get({"user": "a"})
    values = result.to_dict()
    assert (values["echo"], values["other"]) == ("a", 1)
    assert list(result.errors) == (["events"] if values["events"] is None else [])
    assert all("max_staleness" in cause for cause in result.errors.values())
    return values["events"]


def age_batches(deployment, seconds):
    with deployment.log.manifest.transaction(write=True) as manifest:
        older = schema.batches.c.committed_at - seconds * 10**6
        manifest.connection.execute(schema.batches.update().values(committed_at=older))


@contextmanager
def later(seconds):
    """The clock of the check alone moves."""

    class Clock:
        monotonic, time_ns = time.monotonic, time.time_ns

        @staticmethod
        def time():
            return time.time() + seconds

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staleness, "time", Clock)
        yield


@pytest.mark.parametrize("registry", [None, "postgres_url"])
def test_a_full_redis_is_served_until_max_staleness_and_again_once_it_has_room(
    request, redis_server, redis_url, tmp_path, registry
):
    deployment = deploy(tmp_path, online_url=redis_url, registry_url=registry and request.getfixturevalue(registry))
    engine = deployment.stores.engine()
    with configured(redis_server, maxmemory=1):
        with pytest.raises(fm.StorageError, match="full"):
            deployment.ingest(history([2, 3, 4]))
        # Nothing runs in the background, as in a process that has been suspended or forked.
        for seconds, expected in ((0, 1), (HOUR - 600, 1), (HOUR + 1, None)):
            with later(seconds):
                assert count(engine) == expected
        with later(HOUR + 1):
            assert count(deployment.another_process().stores.engine()) is None
    deployment.catch_up()
    with later(HOUR + 1):
        assert count(engine) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files as Linux does")
def test_fulmen_get_starts_on_a_full_disk_and_says_what_is_stale(tmp_path):
    deployment = deploy(tmp_path)
    # This compiles the kernels, which the command could not save.
    assert count(deployment.stores.engine()) == 1
    deployment.ingest(history([2]))
    deployment.append(history(range(20_000)))
    age_batches(deployment, HOUR)
    # There is room for the 32 kB that SQLite needs to read the registry, and none for those rows.
    limited = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (65536, 65536)); from fulmen.cli import main; main()"
    command = [sys.executable, "-B", "-c", limited, "--project", tmp_path, "get", "user=a", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert '"events": null' in done.stdout, done.stderr
    assert ('"other": 1' in done.stdout, "max_staleness" in done.stdout) == (True, True)
    assert "Cannot update the online store" in done.stderr


def test_a_usual_request_does_not_read_the_manifest(tmp_path, monkeypatch):
    deployment = deploy(tmp_path)
    engine = deployment.stores.engine()
    deployment.append(history([2]))
    with later(HOUR + 1):
        deployment.stores.refresh_staleness()
        reads = []
        monkeypatch.setattr(LogManifest, "transaction", lambda *_, **__: reads.append(1))
        assert [count(engine) for _ in range(3)] == [None] * 3
    assert reads == []


def test_serving_goes_on_while_the_manifest_cannot_be_reached(postgres_server, postgres_url, tmp_path):
    deployment = deploy(tmp_path, registry_url=postgres_url).another_process(online_timeout=0.05)
    engine = deployment.stores.engine()
    with later(2 * HOUR), postgres_server.paused():
        assert [count(engine) for _ in range(3)] == [1] * 3
    deployment.append(history([2]))
    with later(4 * HOUR):
        wait_until(lambda: count(engine) is None)
    with later(6 * HOUR), postgres_server.stopped():
        deployment.stores.refresh_staleness()
        assert count(engine) is None


def test_a_batch_is_not_overdue_while_its_sender_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(staleness, "HEARTBEAT_SECONDS", 0.01)
    deployment = deploy(tmp_path)
    engine = deployment.stores.engine()

    def refreshed():
        deployment.stores.refresh_staleness()
        return count(engine)

    deployment.append(history([2]))
    age_batches(deployment, 2 * HOUR)
    assert refreshed() is None
    with staleness.unacknowledged(deployment.log, deployment.log.contents("events").latest):
        wait_until(lambda: refreshed() == 1)
    with later(HOUR + 1):
        assert refreshed() is None

    # A sender that waits does not excuse an earlier batch, whose sender has had its answer.
    deployment.append(history([3]))
    deployment.append(history([4]))
    age_batches(deployment, 2 * HOUR)
    latest = deployment.log.contents("events").latest
    with staleness.unacknowledged(deployment.log, latest):
        wait_until(lambda: latest.last_sequence in staleness.Heartbeats(deployment.log).after(0))
        assert refreshed() is None


@pytest.mark.parametrize("registry", [None, "postgres_url"])
def test_a_sender_is_known_to_wait_while_the_manifest_is_locked(request, tmp_path, monkeypatch, registry):
    monkeypatch.setattr(staleness, "HEARTBEAT_SECONDS", 0.01)
    deployment = deploy(tmp_path, registry_url=registry and request.getfixturevalue(registry))
    engine, log = deployment.stores.engine(), deployment.log
    deployment.append(history([2]))
    age_batches(deployment, 2 * HOUR)
    latest = log.contents("events").latest

    def commit_time():
        with log.manifest.transaction() as manifest:
            return manifest.next_commit_time("events", latest.last_sequence - 1)

    committed_at = commit_time()
    with ExitStack() as waiting, log.manifest.transaction(write=True):
        waiting.enter_context(staleness.unacknowledged(log, latest))
        wait_until(lambda: deployment.stores.refresh_staleness() or count(engine) == 1)
    assert commit_time() == committed_at
    with later(HOUR + 1):
        assert count(engine) is None


@pytest.mark.parametrize("route", ["ingest", "http"])
def test_a_slow_ingest_leaves_its_source_served(tmp_path, monkeypatch, route):
    deployment = deploy(tmp_path)
    engine, catch_up = deployment.stores.engine(), deployment.store.catch_up

    def slowly(*arguments):
        age_batches(deployment, 2 * HOUR)
        wait_until(lambda: deployment.stores.refresh_staleness() or count(engine) == 1)
        catch_up(*arguments)

    monkeypatch.setattr(deployment.store, "catch_up", slowly)
    if route == "ingest":
        ingest(EVENTS, history([2]), deployment.log, deployment.store)
    else:
        store_batches(deployment.stores, [PostedBatch("events", b"user,value,ts\na,2,2024-01-01\n", "text/csv", None)])
    assert count(engine) == 2


def test_a_batch_whose_sender_was_still_waiting_is_looked_at_again_before_a_refusal(tmp_path):
    deployment = deploy(tmp_path)
    engine = deployment.stores.engine()
    deployment.append(history([2]))
    age_batches(deployment, HOUR - 600)
    deployment.stores.refresh_staleness()
    age_batches(deployment, -HOUR)
    with later(601):
        assert count(engine) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_does_not_wait_for_a_rebuild_and_its_child_notices_a_stale_store(redis_url, tmp_path, monkeypatch):
    monkeypatch.setattr(background, "SYNC_SECONDS", 0.02)
    deployment = deploy(tmp_path, online_url=redis_url)
    engine, owner = deployment.stores.engine(), threading.Event()
    assert count(engine) == 1

    earlier = psutil.Process().children()

    def syncing():
        return [one for one in psutil.Process().children() if one not in earlier]

    def read_in_a_fork():
        with later(HOUR + 1):
            assert count(engine) is None

    # The engine's attempt to catch up cannot end before this block does.
    with deployment.another_process().store.writing("events"):
        deployment.append(history([2]))
        sync_while_alive(owner, deployment.stores)
        wait_until(syncing)
        (first,) = syncing()
        child = multiprocessing.get_context("fork").Process(target=read_in_a_fork)
        forking = threading.Thread(target=child.start, daemon=True)
        forking.start()
        wait_until(lambda: not forking.is_alive())
        child.join()
        assert child.exitcode == 0
        first.kill()
    wait_until(lambda: count(engine) == 2)
    monkeypatch.setattr(background, "IDLE_SECONDS", 0)
    wait_until(lambda: not syncing())
    del owner
    gc.collect()
