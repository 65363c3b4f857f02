"""What only a registry on a server meets: several machines, outages and passwords."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import fulmen as fm
from fulmen.jobs.release.commands import finish
from fulmen.jobs.release.local_workers import LocalWorkers
from fulmen.platform.postgres import begin_writing, postgres_engine
from fulmen.platform.registry import Registry, runners
from fulmen.platform.stores import Stores
from tests.backends import PASSWORD
from tests.queues import HEADER, features, in_background, model, states, submit, values, wait_until
from tests.test_queue import EngineFleet
from tests.test_registry import release


def live_release(registry):
    with registry.read() as reading:
        return reading.live_release()


def test_machines_that_share_only_the_database_share_one_queue(make_project, monkeypatch, postgres_url, redis_url):
    monkeypatch.setenv("FULMEN_REGISTRY_URL", postgres_url)
    monkeypatch.setenv("FULMEN_ONLINE_URL", redis_url)
    first, second = make_project({"a.py": HEADER}), make_project({"a.py": HEADER})
    tickets = [
        submit(first, a=features(a="request.user + 1") + model("ranker", ["a"])),
        submit(second, b=features(b="request.user + 2")),
    ]
    # A machine died in the middle of a rollout.
    with monkeypatch.context() as elsewhere, Stores(first.settings).registry.write() as registry:
        elsewhere.setattr(runners, "_machine", lambda: "elsewhere")
        registry.queue.take_over(tickets[0].submission, "dead")
        registry.runners.renew("dead", 1)
        registry.runners.set_coordinator("dead")

    # Each sees the other's submission through.
    fleets = [EngineFleet(second), EngineFleet(first)]
    with ThreadPoolExecutor(2) as threads:
        reports = threads.map(lambda fleet, one: finish(fleet.stores, fleet, LocalWorkers(), one), fleets, tickets)
        assert [report.released for report in reports] == [["a", "ranker"], ["b"]]
    assert values(first) == values(second) == {"a": 3, "b": 4}
    assert values(second, model="ranker") == {"a": 3}

    first.retire("b")
    assert (values(second), states(second, "b"), second.status()["queue"]) == ({"a": 3}, ["live", "live"], [])
    assert not list(first.settings.root.rglob("*.sqlite"))


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_lease_goes_by_the_clock_of_the_database(postgres_url, monkeypatch, skew):
    registry = Registry(postgres_url, timeout=60)
    with registry.write() as writing:
        writing.runners.renew("punctual", 600)
    monkeypatch.setattr(runners, "time", SimpleNamespace(time=lambda: time.time() + skew))
    with registry.write() as writing:
        writing.runners.renew("skewed", 600)
        writing.runners.renew("lapsed", 0)
        assert writing.runners.alive() == {"punctual", "skewed"}


def test_connections_come_back_after_an_outage(postgres_server, postgres_url):
    registry = Registry(postgres_url, timeout=60)
    release(registry, a="a1")
    with postgres_server.stopped():
        with pytest.raises(fm.StorageError, match=r"registry postgresql://fulmen:\*\*\*@.* cannot be used"):
            live_release(registry)
        assert Registry(postgres_url).exists()
    assert release(registry, a="a2") == 2
    # Unnoticed, so the pool holds a dead connection.
    postgres_server.restart()
    assert live_release(registry) == 2


def test_a_long_wait_for_a_writer_goes_on_and_a_server_that_hangs_is_given_up_on(postgres_server, postgres_url):
    patient, hasty = Registry(postgres_url, timeout=60), Registry(f"{postgres_url}?connect_timeout=2", timeout=0.1)
    with patient.write():
        waiting = in_background(lambda: release(hasty, a="a1"))
        with postgres_server.connect() as watcher:
            query = (
                "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'advisory' AND now() - query_start > '0.5s'"
            )
            wait_until(lambda: waiting.done() or watcher.execute(query).fetchone()[0])
    assert waiting.result() == 1

    def read_while_paused():
        with hasty.read() as reading, postgres_server.paused():
            reading.live_release()

    with pytest.raises(fm.StorageError, match="stopped answering"):
        read_while_paused()
    assert live_release(hasty) == 1


def test_projects_share_a_database_by_schemas_and_lost_tables_are_an_error(postgres_server, postgres_url):
    with postgres_server.connect(postgres_url) as connection:
        connection.execute("CREATE SCHEMA other")
        own, other = Registry(postgres_url, 60), Registry(f"{postgres_url}?options=-csearch_path%3Dother", 60)
        release(own, a="a1")
        assert (live_release(own), live_release(other), release(other, b="b1"), live_release(other)) == (1, 0, 1, 1)
        connection.execute("DROP SCHEMA other CASCADE")
    with pytest.raises(fm.StorageError, match="does not exist"):
        live_release(other)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (PASSWORD, f"not-{PASSWORD}", "password authentication failed"),
        ("/test_", "/absent_", "does not exist"),
        (PASSWORD, f"a@{PASSWORD}", "%40"),
        (PASSWORD, f"a/{PASSWORD}", "%2F"),
        (PASSWORD, f"%zz{PASSWORD}", "%25"),
        ("postgresql:", "mysql:", "postgresql://"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(postgres_url, old, new, cause):
    with pytest.raises(fm.FulmenError, match=cause) as raised:
        live_release(Registry(postgres_url.replace(old, new), timeout=60))
    assert PASSWORD not in str(raised.value)


def test_a_commit_waits_for_the_disk_whatever_the_servers_default(postgres_url):
    with postgres_engine(postgres_url + "?options=-csynchronous_commit%3Doff", 60).connect() as connection:
        assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "off"
        connection.rollback()
        begin_writing(connection, 1, 60)
        assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "on"


def test_another_applications_database_is_named_as_such(postgres_url):
    with postgres_engine(postgres_url, 60).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE alembic_version AS SELECT 'ae1027a6acf' AS version_num")
    with pytest.raises(fm.StorageError, match="another application's tables"):
        live_release(Registry(postgres_url, timeout=60))
