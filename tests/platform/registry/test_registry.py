"""What the registry promises, in SQLite and in PostgreSQL."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

import fulmen as fm
from fulmen.jobs.release.worker import QueueWorker
from fulmen.platform.registry import migrations, schema
from fulmen.platform.registry.records import Action, Change, ItemKind, Submission
from fulmen.platform.registry.registry import Registry
from fulmen.platform.runtime import sql as bulk
from fulmen.platform.runtime.executor import DaemonThreads
from fulmen.platform.stores import Stores
from tests.support.queues import HEADER, features, states, submit, values

only_sqlite = pytest.mark.parametrize("registry", ["sqlite"], indirect=True)


@pytest.fixture(params=["sqlite", "postgres"])
def registry(request, tmp_path):
    if request.param == "postgres":
        return Registry(request.getfixturevalue("postgres_url"), timeout=60)
    return Registry(tmp_path / "odd ?#% folder" / "registry.sqlite")


def propose(writing, **configs):
    facts = {"output_id": "id", "digest": "digest", "file": "f.py"}
    changes = [Change(name, ItemKind.FEATURE, Action.RELEASE, **facts) for name in configs]
    submission = writing.queue.add(Submission("ada"), changes, configs)
    return writing.releases.propose(writing.queue.changes_of(submission))


def release(registry, **configs):
    with registry.write() as writing:
        number = propose(writing, **configs)
        writing.releases.commit({})
        return number


def sql(registry, statement):
    with registry._database.engine.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def test_reading_creates_nothing(registry, tmp_path):
    with registry.read() as reading:
        assert (reading.live_release(), reading.live_configs(), reading.sources()) == (0, {}, {})
    assert not registry._database.is_created()
    assert not any(tmp_path.iterdir())


def test_each_release_records_what_it_changed_and_old_versions_stay(registry):
    assert release(registry, a="a1", b="b1") == 1
    assert release(registry, a="a2", c="c1") == 2
    with registry.read() as reading:
        assert reading.live_release() == 2
        assert reading.live_configs() == {"a": "a2", "b": "b1", "c": "c1"}
        assert [(version.number, version.live) for version in reading.versions(["a"])["a"]] == [(1, False), (2, True)]
        assert reading.live_versions(ItemKind.FEATURE, release=1) == {"a": 1, "b": 1}
    moves = sql(registry, "SELECT name, old_version, new_version FROM moves WHERE release = 2 ORDER BY name")
    assert moves == [("a", 1, 2), ("c", None, 1)]
    assert sql(registry, "SELECT config FROM versions WHERE name = 'a' AND version = 1") == [("a1",)]


def test_a_proposal_shows_only_by_its_number_and_leaves_no_version_when_abandoned(registry):
    release(registry, a="a1")
    with registry.write() as writing:
        assert propose(writing, a="a2", b="b1") == 2
    with registry.read() as reading:
        assert (reading.live_release(), reading.live_configs(), len(reading.versions(["a"])["a"])) == (
            1,
            {"a": "a1"},
            1,
        )
        assert reading.configs(reading.live_versions(ItemKind.FEATURE, release=2)) == {"a": "a2", "b": "b1"}
    with registry.write() as writing:
        writing.releases.abandon("it failed the gate")
    assert release(registry, a="a3") == 3
    with registry.read() as reading:
        assert reading.configs({"a": 2, "b": 1}) == {"a": "a3"}
        with pytest.raises(fm.NotFoundError, match="abandoned"):
            reading.live_versions(ItemKind.FEATURE, release=2)


@pytest.mark.parametrize(("registry", "size"), [("sqlite", 12_000), ("postgres", 300)], indirect=["registry"])
def test_a_release_larger_than_a_statement(registry, size, monkeypatch):
    monkeypatch.setattr(bulk, "_BATCH", min(bulk._BATCH, size // 2 - 1))
    configs = {f"f{number}": str(number) for number in range(size)}
    release(registry, **configs)
    with registry.read() as reading:
        assert reading.live_configs() == configs
        assert reading.versions(list(configs)).keys() == configs.keys()


def test_a_reader_keeps_its_view_while_another_writes(registry):
    release(registry, a="a1")
    with registry.read() as reading:
        release(registry, a="a2")
        assert (reading.live_release(), reading.live_configs()) == (1, {"a": "a1"})


def test_writers_take_turns_from_the_first_write_on(registry):
    with ThreadPoolExecutor(6) as threads:
        numbers = list(threads.map(lambda n: release(registry, a=f"a{n}"), range(12)))
    assert sorted(numbers) == list(range(1, 13))
    with registry.read() as reading:
        assert [version.number for version in reading.versions(["a"])["a"]] == sorted(numbers)
        assert reading.live_configs() == {"a": f"a{numbers.index(12)}"}


def test_odd_text_and_large_numbers_are_taken(registry):
    release(registry, a="a1")
    with registry.write() as writing:
        number = writing.queue.add(Submission("Ada's 100% \N{SNOWMAN}", 2**40), [Change("b", "feature", "release")], {})
        writing.queue.reject(writing.queue.changes([2]), {2: "it printed \0 and %s"})
    with registry.read() as reading:
        submission = reading.queue.submissions([number])[number]
        assert (submission.author, submission.priority) == ("Ada's 100% \N{SNOWMAN}", 2**40)
        assert reading.queue.changes([2])[0].reason.endswith("and %s")
        assert (reading.versions(["a\0"]), reading.releases.get(2**40), reading.configs({"a": 2**40})) == ({}, None, {})


def test_a_failed_write_leaves_nothing(registry):
    def fail():
        with registry.write() as writing:
            propose(writing, a="a1")
            writing.releases.commit({})
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    with registry.read() as reading:
        assert (reading.live_release(), reading.versions(["a"])) == (0, {})


def test_the_migrations_build_the_schema_and_stamp_its_format(registry):
    release(registry, a="a1")
    with registry._database.engine.connect() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == str(schema.FORMAT)


def assert_is_current(registry):
    with registry._database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_stored_project_of_format_1_is_migrated_and_keeps_its_history(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "stored" / "format-1.zip", tmp_path)
    project = fm.Project(tmp_path)
    registry = Stores(project.settings).registry
    assert sql(registry, "SELECT version_num FROM alembic_version") == [("1",)]
    versions = sql(registry, "SELECT * FROM versions")
    status = project.status()
    assert (status["releases"][0]["state"], status["replicas"]) == ("committed", [])
    assert_is_current(registry)
    assert sql(registry, "SELECT * FROM versions") == versions
    assert project.retire("ranker").release == status["release"] + 1


def test_a_format_1_registry_in_postgres_is_migrated_with_its_open_queue(
    make_project, monkeypatch, postgres_url, redis_url
):
    draft = make_project({"a.py": features(a="request.user + 1")})
    draft.release()
    submit(draft, b=features(b="request.user + 2"))
    submit(draft, c=features(c="request.user + 3"))
    with Stores(draft.settings).registry.write() as writing:
        # A coordinator was killed in the rollout of the one, while the other waited.
        writing.queue.update([2], state="rolling out", judged_at=1)
        writing.releases.propose(writing.queue.changes([2]))
        writing.workers.set_coordinator("dead")
        for submission in (2, 3):
            writing.queue.take_over(submission, "dead")

    registry = Registry(postgres_url, timeout=60)
    with Stores(draft.settings).registry._database.engine.connect() as source, registry._database.engine.begin() as old:
        config = Config(attributes={"connection": old})
        config.set_main_option("script_location", str(Path(migrations.__file__).parent))
        command.upgrade(config, "1")
        format_1 = sa.MetaData()
        format_1.reflect(old, only=lambda name, _: name != "alembic_version")
        for table in format_1.sorted_tables:
            old.execute(table.delete())
            for row in source.execute(schema.metadata.tables[table.name].select()).mappings():
                old.execute(table.insert(), {name: row.get(name, 1) for name in table.columns.keys()})  # noqa: SIM118
        old.exec_driver_sql(
            "CREATE TABLE fleet_replicas AS SELECT 'old' AS name, 1 AS release, 'plan' AS plan, now() AS expires_at; "
            "CREATE TABLE fleet_calls AS SELECT 1 AS id, 'old' AS replica, 'activate' AS method, '[2]' AS arguments"
        )

    monkeypatch.setenv("FULMEN_REGISTRY_URL", postgres_url)
    monkeypatch.setenv("FULMEN_ONLINE_URL", redis_url)
    project = make_project({"a.py": HEADER})
    assert [change["name"] for change in project.status()["queue"]] == ["b", "c"]
    assert_is_current(registry)
    QueueWorker(Stores(project.settings), DaemonThreads()).run()
    assert (values(project), states(project, "b")) == ({"a": 3, "b": 4, "c": 5}, ["live"])
    assert "abandoned" in [release["state"] for release in project.status()["releases"]]


@only_sqlite
def test_a_current_registry_opens_without_alembic(registry):
    release(registry, a="a1")
    script = """
import pathlib, sys
from fulmen.platform.registry.registry import Registry
with Registry(pathlib.Path(sys.argv[1])).write() as writing:
    print(writing.live_release(), "alembic" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, registry.name], text=True) == "1 False\n"


def test_a_newer_format_is_refused_and_left_alone(registry):
    release(registry, a="a1")
    sql(registry, "UPDATE alembic_version SET version_num = '99'")
    with pytest.raises(fm.StorageError, match=r"format 99.*upgrade"):
        release(registry, a="a2")
    assert sql(registry, "SELECT config FROM versions") == [("a1",)]


@only_sqlite
def test_a_damaged_file_is_a_storage_error(registry):
    Path(registry.name).parent.mkdir()
    Path(registry.name).write_text("not a database, " * 100)
    with pytest.raises(fm.StorageError, match=r"registry\.sqlite cannot be used"), registry.read():
        pass
