"""What only a registry on a server meets: several machines, outages and passwords."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import quote

import pytest

import fulmen as fm
from fulmen.jobs.release.api import finish
from fulmen.platform.registry import queue
from fulmen.platform.registry.registry import Registry
from fulmen.platform.runtime.executor import DaemonThreads
from fulmen.platform.runtime.sql import begin_writing, postgres_engine
from fulmen.platform.stores import Stores
from tests.platform.registry.test_registry import release
from tests.support.backends import HOST, PASSWORD, MissingServerError, Postgres, Server, installed
from tests.support.queues import HEADER, features, in_background, model, states, submit, values, wait_until

EVENTS = """
import fulmen as fm

events = fm.events("events", {"user": int}, time="ts", keys=["user"])
fm.feature(lambda: events.lookup(user=fm.request({"user": int}).user).count(), name="count")
"""


class Standby(Postgres):
    """A copy of the primary as it is when this starts. It receives nothing more, so it lags from then on."""

    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def prepare(self):
        if self.account:
            os.chown(self.folder, self.account["user"], self.account["group"])
        options = ["--pgdata=data", "--checkpoint=fast", "--no-sync", "--no-manifest", "--wal-method=fetch"]
        command = [self.programs / "pg_basebackup", *options, "--dbname", self.primary._url("postgres")]
        subprocess.run(command, cwd=self.folder, check=True, **self.account)
        (self.folder / "data" / "standby.signal").touch()

    def promote(self):
        with self.connect() as connection:
            assert connection.execute("SELECT pg_promote()").fetchone() == (True,)


class PgBouncer(Server):
    """It pools by transaction and drops `options`, as many are set up to."""

    def __init__(self, postgres):
        super().__init__()
        self.program = shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
        if self.program is None:
            raise MissingServerError("pgbouncer is not installed: apt install pgbouncer, or brew install pgbouncer")
        self.postgres, self.account = postgres, postgres.account

    def prepare(self):
        self.folder.chmod(0o755)
        (self.folder / "users").write_text(f'"fulmen" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_file = users\npool_mode = transaction\nignore_startup_parameters = options\n"
        )

    def command(self):
        return [self.program, "pgbouncer.ini"]

    def answers(self):
        import psycopg

        with suppress(psycopg.OperationalError), psycopg.connect(at(self.postgres._url("postgres"), self)):
            return True
        return False


def at(url, *servers):
    """The same user and database, on other servers."""
    user, _, rest = url.partition("@")
    return f"{user}@{','.join(f'{HOST}:{server.port}' for server in servers)}/{rest.partition('/')[2]}"


def live_release(registry):
    with registry.read() as reading:
        return reading.live_release()


def read_while_paused(registry, server):
    with registry.read() as reading, server.paused():
        reading.live_release()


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
        elsewhere.setattr(queue, "this_machine", lambda: "elsewhere")
        registry.queue.take_over(tickets[0].submission, "dead")
        registry.workers.renew("dead", 1)
        registry.workers.set_coordinator("dead")

    # Each sees the other's submission through.
    machines = [Stores(second.settings), Stores(first.settings)]
    with ThreadPoolExecutor(2) as threads:
        reports = threads.map(lambda stores, ticket: finish(stores, DaemonThreads(), ticket), machines, tickets)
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
        writing.workers.renew("punctual", 600)
    monkeypatch.setattr(queue, "time", SimpleNamespace(time=lambda: time.time() + skew))
    with registry.write() as writing:
        writing.workers.renew("skewed", 600)
        writing.workers.renew("lapsed", 0)
        assert writing.workers.alive() == {"punctual", "skewed"}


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

    with pytest.raises(fm.StorageError, match="stopped answering"):
        read_while_paused(hasty, postgres_server)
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


def test_a_standby_that_lags_is_never_read_and_loses_no_old_row_when_promoted(make_project, monkeypatch):
    def count(project):
        return project.backfill([{"user": 1, "ts": "2025-02-01"}])["count"].to_pylist()

    def open_at(*servers, options=""):
        monkeypatch.setenv("FULMEN_REGISTRY_URL", at(url, *servers) + options)
        return fm.Project(root)

    monkeypatch.setenv("FULMEN_REGISTRY_TIMEOUT", "60")
    with installed(Postgres) as primary:
        url, root = primary.new_url(), make_project(EVENTS).settings.root
        project = open_at(primary)
        for day in (1, 2, 3):
            project.ingest("events", [{"user": 1, "ts": f"2025-01-0{day}"}])
        project.release()
        with Standby(primary) as standby:
            assert project.compact().files_after == 1
            project.ingest("events", [{"user": 1, "ts": "2025-01-04"}])
            assert count(open_at(standby, primary, options="?target_session_attrs=prefer-standby")) == [4]
            project = open_at(standby, primary)
            assert (count(project), project.engine().get({"user": 1}).to_dict()) == ([4], {"count": 4})

            # The standby's refusal must not pass for a sign of life from the primary.
            hasty = Registry(at(url, primary, standby) + "?connect_timeout=2", timeout=0.1)
            with pytest.raises(fm.StorageError, match="stopped answering"):
                read_while_paused(hasty, primary)

            primary.stop()
            with pytest.raises(fm.StorageError, match="read-only"):
                count(open_at(standby))
            standby.promote()
            for path in project.settings.data_dir.glob("log/rows/*/*"):
                os.utime(path, (0, 0))
            assert project.compact().orphans_deleted == 2
            assert (count(project), project.engine().get({"user": 1}).to_dict()) == ([3], {"count": 3})
            assert project.doctor().problems == []


def test_a_pooler_that_drops_the_schema_is_an_error_and_otherwise_works(postgres_server, postgres_url, monkeypatch):
    with postgres_server.connect(postgres_url) as connection:
        connection.execute("CREATE SCHEMA ads; CREATE SCHEMA fraud")
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET search_path = ads, pg_temp")
    with installed(lambda: PgBouncer(postgres_server)) as pooler:
        url = at(postgres_url, pooler)
        ads = Registry(f"{url}?options=-csearch_path%3Dads,pg_temp", 60)
        assert (release(ads, a="a1"), live_release(Registry(url, 60))) == (1, 1)
        for option in ["-csearch_path=fraud", "-c jit=off -c search_path=fraud,\\ pg_temp", "--search-path=fraud"]:
            query = f"?options={quote(option)}"
            assert live_release(Registry(postgres_url + query, 60)) == 0
            with pytest.raises(fm.StorageError, match=r"search_path to fraud.* the session has ads.* PgBouncer"):
                release(Registry(url + query, 60), b="b1")
        monkeypatch.setenv("PGOPTIONS", "-csearch_path=fraud")
        with pytest.raises(fm.StorageError, match="search_path to fraud"):
            live_release(Registry(url, 59))
        assert live_release(ads) == 1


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
