"""Erasing from large files, many entities at once, and rows that have versions. Also purging those."""

import os
import random
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.operators.types import DAY, DType
from fulmen.planner.layout import SEQUENCE
from fulmen.platform import scrub
from fulmen.platform.eventlog import compaction, deletion, files
from fulmen.platform.eventlog.erased import ErasedEntities
from fulmen.platform.eventlog.erasure import erase_rows
from fulmen.platform.eventlog.log import check_files
from fulmen.platform.eventlog.pending import PendingFiles
from fulmen.platform.eventlog.spans import Spans
from fulmen.platform.online.lmdb import LmdbStore
from fulmen.platform.request_log import RequestLog, Session
from fulmen.platform.source import INGESTED, Source
from tests.support.projects import Registered, holding, killed_at_each_write
from tests.support.remote import Deployment
from tests.support.servers import wait_until
from tests.support.storage import EVENTS, events

SECRET = "forget-me-7f3a"
WITH_IDS = replace(EVENTS, id="value")
VERSIONS = Source(
    "events",
    "events",
    EVENTS.columns | {"id": DType.STR, "changed": DType.DATETIME, "gone": DType.BOOL},
    "ts",
    (("user",),),
    id="id",
    updated_at="changed",
    deleted=("gone", True),
)


@pytest.fixture
def large_files(monkeypatch):
    """Every file counts as large, and has several row groups. Gives the scrubs that would have been started."""
    started = []
    monkeypatch.setattr(deletion, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(files, "_ROW_GROUP_BYTES", 400)
    process = SimpleNamespace(pid=os.getpid())
    monkeypatch.setattr(scrub, "start_detached", lambda *arguments, **_: started.append(arguments) or process)
    return started


def with_secret(root):
    stored = Registered(root, WITH_IDS)
    stored.add([SECRET if number in (0, 70) else "other" for number in range(100)], range(100), range(100))
    return stored


@pytest.mark.usefixtures("large_files")
@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "postgres+s3"])
def test_removals_and_merges_in_any_order_leave_the_other_rows_as_they_were(tmp_path, request, is_remote):
    urls = {"registry_url": "postgres_url", "log_url": "s3_url"} if is_remote else {}
    deployed = Deployment(tmp_path, **{setting: request.getfixturevalue(name) for setting, name in urls.items()})
    log, chance, expected = deployed.log, random.Random(1), {}

    def stored():
        listed = log.files("events", position=log.position())
        return {row[SEQUENCE]: row for file in listed for row in log.folder.read(file).to_pylist()}

    for turn in range(4 if is_remote else 12):
        values = range(turn * 100, turn * 100 + 60)
        deployed.append(events([f"user {chance.randrange(25)}" for _ in values], values, values), WITH_IDS)
        expected = stored() | expected
        if chance.random() < 0.4:
            compaction.compact(log, "events", fully=True)
        position, user, first = log.position(), f"user {chance.randrange(25)}", chance.choice(list(expected))
        last = first + chance.choice([0, 3, 90])
        erase_rows(log, "events", [pa.table({"user": [user]})], {})
        with log.manifest.transaction(write=True) as manifest:
            with PendingFiles(log.manifest, log.folder, "events", manifest) as pending:
                deletion.remove_spans(
                    manifest, pending, manifest.contents("events"), Spans([first, last + 1]), deletion.UNDO
                )
            removals = deletion.removals(manifest, "events", position)
        gone = {number: row for number, row in expected.items() if row["user"] == user or first <= number <= last}
        recorded = [rows for removal in removals for rows in deletion.removed_rows(log.folder, removal)]
        assert {row[SEQUENCE]: row for rows in recorded for row in rows.to_pylist()} == gone
        expected = {number: row for number, row in expected.items() if number not in gone}
        assert (stored(), check_files(log, "events")) == (expected, [])
    assert any(file.deleted for file in log.files("events", position=log.position()))
    compaction.apply_deletion_vectors(log, "events")
    assert not any(file.deleted for file in log.files("events", position=log.position()))
    assert (stored(), check_files(log, "events"), log.orphans()) == (expected, [], {})
    assert all(row[INGESTED] for row in expected.values())


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_large_file_is_written_again_after_the_erase_has_returned(tmp_path, monkeypatch, large_files, is_merged):
    monkeypatch.setattr(LmdbStore, "is_small", lambda store: False)
    stored = with_secret(tmp_path)
    [file] = stored.log.path.glob("rows/*/*")
    assert stored.project.erase("events", user=SECRET).rows == 2
    assert (holding(stored.log.path, SECRET), stored.served(SECRET), len(large_files)) == ([file], [], 1)
    assert SECRET not in stored.logged()["user"].to_pylist()
    assert stored.add(["other"] * 2, [0, 1], [0, 1]).rows == 1
    assert "are being cleared" in stored.project.doctor().notes[0]
    if is_merged:
        compaction.compact(stored.log, "events", fully=True)
    stored.project.compact()
    assert (holding(stored.path, SECRET), len(stored.served("other"))) == ([], 99)
    report = stored.project.doctor()
    assert (report.problems, report.notes) == ([], [])


def test_the_process_that_an_erase_starts_writes_a_large_file_again(tmp_path, monkeypatch):
    monkeypatch.setattr(deletion, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(LmdbStore, "is_small", lambda store: False)
    monkeypatch.setattr(scrub, "DELAY_SECONDS", 0)
    stored = with_secret(tmp_path)
    stored.project.erase("events", user=SECRET)
    wait_until(lambda: not scrub.is_scrub_due(stored.stores))
    assert holding(stored.path, SECRET) == []


@pytest.mark.usefixtures("large_files")
def test_an_erase_reaches_the_rows_that_an_undo_left_in_a_file(tmp_path):
    stored = Registered(tmp_path)
    stored.add(["other"] * 100, range(100), range(100))
    stored.add([SECRET], [1], [1])
    stored.project.compact()
    stored.project.undo("events", 2)
    assert stored.project.erase("events", user=SECRET).rows == 0
    assert (holding(stored.path, SECRET), len(stored.served("other"))) == ([], 100)


@pytest.mark.usefixtures("large_files")
def test_an_erase_that_is_killed_at_any_write_took_all_rows_or_none_and_its_record_does_not_stay(tmp_path):
    (tmp_path / "project").mkdir()
    stored = with_secret(tmp_path / "project")
    stored.add([SECRET, "second"], [1, 2], [-1, -2])
    with killed_at_each_write(stored.project) as copies:
        stored.project.erase("events", [{"user": SECRET}, {"user": "second"}])
    counts = set()
    for project in copies:
        report = project.doctor()
        counts.add(report.rows["events"])
        assert all("An erase of many entities has not finished" in problem for problem in report.problems)
        with project._stores.log.manifest.transaction() as manifest:
            assert not any(removal.files for removal in deletion.removals(manifest, "events"))
        project.compact()
        if report.rows["events"] == 98:
            assert holding(project.settings.data_dir, SECRET) == []
        if report.problems:
            project.erase("events", [{"user": "second"}, {"user": SECRET}])
            assert project.doctor().problems == []
            assert holding(project.settings.data_dir, SECRET) == []
    assert counts == {102, 98}


def test_many_entities_come_from_a_file_a_table_or_a_frame_and_only_whole_ones_match(tmp_path):
    stored = Registered(tmp_path)
    stored.add([*"aabbccdde"], range(9), [1, 2] * 4 + [1])
    log, session = RequestLog(stored.project.settings), Session(1, "", "", (), None, None, {}, {"user": ["request.u"]})
    log.write(session, pa.table({"at": range(5), "request.u": [*"abcde"]}))
    (tmp_path / "pairs.csv").write_text("User;value\na;1\nb;2\nb;2\nnobody;1\n")
    answer = stored.command("erase", "events", "--file", str(tmp_path / "pairs.csv"))
    assert answer.stdout.startswith("Erased 2 rows of events, and 0 logged requests.\nLogged requests with only")
    assert (stored.served("a"), stored.served("b")) == ([2], [1])

    pq.write_table(pa.table({"user": ["c", "x"]}), tmp_path / "users.parquet")
    for given, rows in [(tmp_path / "users.parquet", 2), (pd.DataFrame({"user": ["a", "d"]}), 3)]:
        assert stored.project.erase("events", given).rows == rows
    assert [log.read(file)[1]["request.u"].to_pylist() for file in log.files()] == [["b", "e"]]
    assert stored.logged()["user"].to_pylist() == ["b", "e"]
    with stored.log.manifest.transaction() as manifest:
        matches = ErasedEntities(manifest, "events").matches(events([*"abbcde"], range(6), [9, 1, 2, 9, 9, 9]))
    assert matches.tolist() == [True, False, True, True, True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("user,asked\na,monday\n", 'the column "asked"'),
        ("a\nb\n", "needs a header"),
        ("user,value\na,1\nb,\n", 'line 3: the value of "value" is null'),
        ("value\n1\nx\n", 'line 3, column "value"'),
        ("user\n", "no rows"),
    ],
)
def test_a_bad_file_of_entities_erases_nothing(tmp_path, text, cause):
    stored = Registered(tmp_path)
    stored.add(["a", "b"], [1, 2], [1, 2])
    (tmp_path / "entities.csv").write_text(text)
    with pytest.raises(fm.InputError, match=cause):
        stored.project.erase("events", tmp_path / "entities.csv")
    with pytest.raises(fm.InputError, match="either values or an input"):
        stored.project.erase("events", tmp_path / "entities.csv", user="a")
    report = stored.project.doctor()
    assert (report.rows, report.problems) == ({"events": 2}, [])


def version(id, changed, user=None, day=None):
    moment = pa.scalar(changed * DAY, pa.timestamp("us", "UTC")).as_py()
    row = {"id": id, "changed": moment, "gone": user is None, "user": user, "value": changed, "ts": None}
    return row if user is None else row | {"ts": pa.scalar(day * DAY, pa.timestamp("us", "UTC")).as_py()}


def logged_versions(stored):
    return [(row["id"], row["value"]) for row in stored.logged(stored.source).to_pylist()]


def test_an_erase_takes_every_version_of_an_entitys_events(tmp_path):
    stored = Registered(tmp_path, VERSIONS)
    stored.ingest(
        [version("moved-in", 1, "b", 1), version("moved-out", 1, SECRET, 1), version("own", 1, "b", 1)], VERSIONS
    )
    stored.ingest([version("moved-in", 2, SECRET, 1), version("deleted-one", 2, SECRET, 1)], VERSIONS)
    stored.ingest([version("moved-out", 3, "b", 1), version("deleted-one", 3)], VERSIONS)
    stored.project.compact()
    assert stored.project.erase("events", user=SECRET).rows == 6
    assert (logged_versions(stored), stored.served("b")) == ([("own", 1)], [1])
    assert [holding(stored.path, text) for text in (SECRET, "moved-", "deleted-one")] == [[], [], []]
    assert stored.project.doctor().problems == []


def test_a_purge_takes_the_versions_of_an_event_together(tmp_path):
    stored = Registered(tmp_path, replace(VERSIONS, retention=10 * DAY))
    rows = [
        *(version("old", changed, "a", 1) for changed in (1, 18)),
        *(version("old, deleted", 2, "a", 2), version("old, deleted", 3)),
        *(version("moved back", 25, "a", 25), version("moved back", 26, "a", 4)),
        *(version("moved on", 5, "a", 5), version("moved on", 27, "a", 27)),
        *(version("new, deleted", 6, "a", 28), version("new, deleted", 7)),
        version("changed lately", 29, "a", 1),
        version("new", 30, "a", 30),
    ]
    for row in rows:
        stored.ingest([row], stored.source)
    assert stored.project.compact().purged_rows == {"events": 4}
    assert logged_versions(stored) == [(row["id"], row["value"]) for row in rows[4:]]
    assert stored.log.contents("events").dropped_before == 19 * DAY
    assert stored.project.doctor().problems == []
    assert stored.served("a") == [25, 27, 6, 30]
    assert (stored.project.doctor(rebuild=True).problems, stored.served("a")) == ([], [25, 27, 6, 30])


def test_a_source_that_gains_versions_and_deletes_has_its_stores_derived_again(tmp_path):
    plain = replace(VERSIONS, updated_at=None, deleted=None)
    stored = Registered(tmp_path, plain)
    stored.ingest([version("kept", 1, "a", 1), version("gone", 2, "a", 2) | {"gone": True}], plain)
    listed = stored.log.files("events", position=2)
    stored.register(VERSIONS)
    stored.project.compact()
    assert (stored.served("a"), stored.log.files("events", position=2)) == ([1], listed)
    assert stored.ingest([version("kept", 1, "a", 1), version("kept", 3, "a", 1)], VERSIONS).rows == 1
    assert stored.project.doctor().problems == []
