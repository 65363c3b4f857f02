"""`fulmen migrate`, from a project in the oldest stored format to real servers."""

import os
import shutil
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import sqlalchemy as sa

import fulmen as fm
from fulmen.jobs import migrate
from fulmen.platform.eventlog import schema as log_schema
from fulmen.platform.online.redis_writer import RedisWriter
from fulmen.platform.registry import schema as registry_schema
from fulmen.platform.registry.queue import this_machine
from fulmen.platform.registry.registry import TokenRecord
from fulmen.platform.runtime.fs import DRAFT_SUFFIX, Location
from fulmen.platform.stores import Stores
from tests.stored.make import RECEIPT, START, order
from tests.support.crashes import killed_at

AT = START + timedelta(hours=1003)
REQUEST = {"user": 1, "shop": "süd"}


def unpack(root):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/format-1.zip", root)
    return root


@pytest.fixture
def root(tmp_path):
    return unpack(tmp_path / "project")


def opened(root, **urls):
    (root / "fulmen.toml").write_text("".join(f'{name} = "{url}"\n' for name, url in urls.items()))
    return fm.Project(root)


def served(project):
    values = project.engine().get(REQUEST, at=AT).to_dict()
    assert project.backfill([REQUEST | {"ts": AT}]).select(list(values)).to_pylist() == [values]
    return values


def files_of(root):
    return {path: path.read_bytes() for path in (root / ".fulmen").rglob("*") if path.is_file()}


def test_a_project_of_format_1_moves_whole_and_its_files_stay_as_they_were(
    root, tmp_path, postgres_url, s3_url, redis_url, fulmen
):
    before, files = fm.Project(unpack(tmp_path / "before")), files_of(root)
    project = opened(root, registry_url=postgres_url, log_url=s3_url, online_url=redis_url)
    for command in (project.status, project.engine, project.release, lambda: project.ingest("orders", [order(1)])):
        with pytest.raises(fm.StorageError, match=r"registry_url and log_url\. Run `fulmen migrate`"):
            command()
    status, printed, _ = fulmen("--project", root, "migrate")
    assert (status, "The project is migrated." in printed) == (0, True)
    assert files_of(root) == files
    again = project.migrate()
    assert (again.files, again.tables, again.online) == (0, {}, ["orders", "shops", "visits"])

    shutil.rmtree(root / ".fulmen")
    project = fm.Project(root)
    assert served(project) == served(before)
    assert project.history("paid_7d") == before.history("paid_7d")
    assert project.ingest("orders", [order(number) for number in range(1000)], idempotency_key=RECEIPT).replayed
    # The index of ids takes its next number from a sequence.
    report = project.ingest("orders", [order(999), order(1001)])
    assert (report.rows, report.repeated_ids) == (1, 1)
    assert project.rollback("paid_7d").rejected == {}
    assert project.doctor().problems == []


def test_tokens_offsets_loads_and_logged_requests_move_one_store_at_a_time(root, tmp_path, postgres_url):
    stores = Stores(fm.Project(root).settings)
    token = TokenRecord("ci", "0" * 64, "read", time.time())
    offset = {"source": "orders", "partition": 0, "topic": "t", "next_offset": 2**40, "end_offset": 2**40}
    with stores.registry.write() as registry:
        registry.tokens.add(token)
    with stores.log.manifest.transaction(write=True) as manifest:
        manifest.connection.execute(log_schema.stream_offsets.insert(), offset | {"messages": 1, "rejected": 0})
    (root / ".fulmen/requests").mkdir()
    (root / ".fulmen/requests/1-a.parquet").write_bytes(b"logged")
    expected, log_url = served(fm.Project(root)), f"file://{tmp_path}/shared"

    assert opened(root, log_url=log_url).migrate().tables == {}
    assert (tmp_path / "shared/requests/1-a.parquet").read_bytes() == b"logged"
    (tmp_path / "shared/requests/1-a.parquet").unlink()
    project = fm.Project(root)
    assert served(project) == expected
    project.ingest("shops", [{"shop": "north", "city": "Kiel"}])
    project.erase("visits", user=1)
    assert project.ingest("orders", [order(1002, user=4)]).differing_ids == 1
    (root / "visits.csv").write_text("user,ts\n2,2025-01-01\n")
    loaded, batches = project.ingest("visits", root / "visits.csv").batch, project.batches("visits")
    erased = set((tmp_path / "shared").rglob("*.parquet"))

    in_vienna = f"{postgres_url}?options=-cTimeZone%3DEurope/Vienna"
    report = opened(root, log_url=log_url, registry_url=in_vienna).migrate()
    assert (report.files, report.tables["tokens"]) == (0, 1)
    assert set((tmp_path / "shared").rglob("*.parquet")) == erased
    project = fm.Project(root)
    assert project.engine().get({"shop": "north"}, features=["city"]).to_dict() == {"city": "Kiel"}
    assert project.batches("visits") == batches
    assert project.ingest("visits", root / "visits.csv").skipped_files
    project.undo("visits", loaded)
    project.undo("orders", 3)
    assert project.engine().get({"user": 4}, features=["orders"], at=AT).to_dict() == {"orders": 1}
    assert project.ingest("visits", root / "visits.csv").batch == loaded + 1
    stores = Stores(project.settings)
    with stores.registry.read() as registry, stores.log.manifest.transaction() as manifest:
        assert registry.tokens.all() == [token]
        assert manifest.connection.scalar(sa.select(log_schema.stream_offsets.c.next_offset)) == 2**40
        created = manifest.connection.scalar(sa.select(sa.func.max(registry_schema.source_versions.c.created_at)))
    with Stores(opened(root, log_url=log_url).settings).registry.read() as registry:
        query = sa.select(sa.func.max(registry_schema.source_versions.c.created_at))
        assert registry._connection.scalar(query).replace(tzinfo=UTC) == created < datetime.now(UTC)


@pytest.mark.slow
def test_a_run_that_is_killed_at_any_step_is_not_used_and_can_be_run_again(
    root, tmp_path, postgres_url, redis_url, monkeypatch
):
    expected, urls = served(fm.Project(root)), {"registry_url": postgres_url, "log_url": f"file://{tmp_path}/shared"}
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()

    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def run():
        opened(root, **urls).migrate()

    # The second step leaves a draft, the fourth a snapshot, and the last an open transaction.
    for count, place in [
        (1, (Location, "write")),
        (2, (Path, "replace")),
        (1, (migrate, "_snapshot")),
        (1, (migrate, "upgrade")),
        (40, (migrate, "_checksum")),
    ]:
        assert killed_at(count, run, place)
        for folder in (root, elsewhere):
            with pytest.raises(fm.StorageError, match="`fulmen migrate`"):
                opened(folder, **urls).status()
    # What is erased between two runs is not left in the copy.
    (visits,) = (tmp_path / "shared/rows/source=visits").glob("*.parquet")
    opened(root).erase("visits", user=1)
    assert opened(root, **urls).migrate().tables
    assert not visits.exists()
    assert [*temporary.iterdir(), *root.glob(".fulmen/scratch/*"), *tmp_path.rglob(f"*{DRAFT_SUFFIX}")] == []
    urls["online_url"] = redis_url
    monkeypatch.setenv("FULMEN_LEASE_SECONDS", "1")
    assert killed_at(2, run, (RedisWriter, "put_state"))
    run()
    assert served(opened(elsewhere, **urls)) == expected
    assert fm.Project(root).doctor().problems == []


def test_what_is_written_to_the_embedded_stores_meanwhile_is_never_lost(root, tmp_path, postgres_url, monkeypatch):
    old, urls = fm.Project(root), {"registry_url": postgres_url, "log_url": f"file://{tmp_path}/shared"}
    count = served(old)["orders"]
    lease = {"token": "t", "machine": this_machine(), "pid": os.getpid(), "expires_at": time.time() + 3600}
    with Stores(old.settings).registry.write() as registry:
        registry._connection.execute(registry_schema.runners.insert(), lease)
    with pytest.raises(fm.InputError, match=f"still uses the embedded stores, in process {os.getpid()}"):
        opened(root, **urls).migrate()
    with Stores(old.settings).registry.write() as registry:
        registry._connection.execute(registry_schema.runners.delete())

    def ingest(id):
        return old.ingest("orders", [order(1002) | {"order": id}])

    real = migrate.upgrade
    with monkeypatch.context() as patch:
        patch.setattr(migrate, "upgrade", lambda target: (ingest("during"), real(target)))
        with pytest.raises(fm.StorageError, match="written to during the copy"):
            fm.Project(root).migrate()
    fm.Project(root).migrate()
    ingest("after")
    with pytest.raises(fm.StorageError, match="`fulmen migrate`"):
        fm.Project(root).status()
    assert fm.Project(root).migrate().files == 1
    assert served(fm.Project(root))["orders"] == count + 2

    fm.Project(root).ingest("shops", [{"shop": "north", "city": "Kiel"}])
    ingest("too late")
    with pytest.raises(fm.InputError, match="cannot be merged"):
        fm.Project(root).migrate()


def test_a_target_that_holds_something_else_is_refused_and_left_alone(root, tmp_path, postgres_server, redis_url):
    with pytest.raises(fm.InputError, match="nowhere to migrate to"):
        fm.Project(root).migrate()
    taken = {"registry_url": postgres_server.new_url(), "log_url": f"file://{tmp_path}/taken"}
    free = {"registry_url": postgres_server.new_url(), "log_url": f"file://{tmp_path}/free"}
    other = unpack(tmp_path / "other")
    shutil.rmtree(other / ".fulmen")
    opened(other, **taken, online_url=redis_url).ingest("orders", [order(1)])
    for name, cause in [("registry_url", "holds another project"), ("log_url", "event log of another project")]:
        with pytest.raises(fm.InputError, match=cause):
            opened(root, **free | {name: taken[name]}).migrate()
    with postgres_server.connect(free["registry_url"]) as connection:
        connection.execute("CREATE TABLE tokens (word text)")
        with pytest.raises(fm.InputError, match="another application's tables: tokens"):
            opened(root, **free).migrate()
        assert connection.execute("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").fetchone() == (1,)
    assert not (tmp_path / "free").exists()
    with pytest.raises(fm.StorageError, match="another event log"):
        opened(root, online_url=redis_url).migrate()
    assert fm.Project(other).doctor().rows == {"orders": 1}
