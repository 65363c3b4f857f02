"""Loading what changes: a table's exports and snapshots, and versions and deletes."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from threading import Barrier

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.operators.types import DType
from fulmen.planner.layout import TIME
from fulmen.platform.ingest.http import Body
from fulmen.platform.ingest.pipeline import prepare
from fulmen.platform.memory_store import scan_stored
from fulmen.platform.source import INGESTED, Source
from tests.support.loading import TIERS, TIMED_TIERS, Loader, day, tiers
from tests.support.projects import killed_at_each_write
from tests.support.storage import EVENTS

_COLUMNS = {"id": DType.STR, "user": DType.STR, "tier": DType.STR, "op": DType.STR}
VERSIONS = Source(
    "payments",
    "events",
    _COLUMNS | {"at": DType.DATETIME},
    "ts",
    (("user",),),
    "id",
    updated_at="at",
    deleted=("op", "d"),
)
BY_INGEST = replace(VERSIONS, columns=_COLUMNS | {INGESTED: DType.DATETIME}, updated_at=INGESTED)
NOON = timedelta(hours=12)


@pytest.fixture
def loader(tmp_path):
    return Loader(tmp_path / "project", TIERS)


def version(tier, at=2, **changes):
    return {"id": "p", "user": "a", "tier": tier, "ts": day(1), "at": day(at)} | changes


@pytest.mark.parametrize("names", [["export.csv"] * 3, ["monday.csv", "tuesday.csv", "wednesday.csv"]])
def test_a_table_goes_back_to_an_earlier_export(loader, names):
    for name, tier in zip(names, ["gold", "blocked", "gold"], strict=True):
        assert loader.load(name, tiers(a=tier)).rows == 1
        assert loader.table() == {"a": tier}
    assert loader.load(names[-1], tiers(a="gold")).skipped_files


def test_a_snapshot_stores_what_has_changed_and_deletes_what_is_missing(loader):
    loader.load("export.csv", tiers(a="gold", b="gold", c="gold"), snapshot=True, as_of="2025-03-01")
    report = loader.load("export.csv", tiers(a="gold", b="blocked", d="new"), snapshot=True, as_of=day(3))
    assert (report.rows, report.skipped_rows, report.deleted_keys) == (2, 1, 1)
    again = loader.ingest(loader.root / "export.csv", snapshot=True)
    assert (again.rows, again.deleted_keys, again.skipped_files, again.batch) == (0, 0, [], 3)
    assert (loader.table(day(1)), loader.table(day(3))) == ({}, dict.fromkeys("abc", "gold"))
    assert loader.table(day(4)) == {"a": "gold", "b": "blocked", "d": "new"}
    with pytest.raises(fm.InputError, match=r"older than the last.*undo batch 3"):
        loader.load("export.csv", tiers(a="gold"), snapshot=True, as_of=day(5))
    loader.undo(3)
    assert loader.load("export.csv", tiers(a="gold"), snapshot=True, as_of=day(5)).deleted_keys == 2
    loader.assert_sound()


def test_a_snapshot_is_compared_with_the_table_as_of_its_time(loader):
    loader.load("first.csv", tiers(a="gold", b="gold"), as_of=day(1))
    loader.load("later.csv", tiers(a="blocked", c="new"), as_of=day(9))
    report = loader.load("export.csv", tiers(a="blocked"), snapshot=True, as_of=day(5))
    assert (report.rows, report.deleted_keys) == (1, 1)
    assert (loader.table(day(6)), loader.table()) == ({"a": "blocked"}, {"a": "blocked", "c": "new"})


def test_a_key_comes_back_from_the_snapshot_that_has_it_again_however_old_its_time(tmp_path):
    loader = Loader(tmp_path, TIMED_TIERS)
    a, b = ({"user": user, "tier": "gold", "ts": day(2)} for user in "ab")
    history = a | {"tier": "new", "ts": day(1)}
    counts = [
        loader.ingest(rows, snapshot=True, as_of=day(number)).rows
        for number, rows in [(3, [a, history, b]), (5, [history, a]), (7, [a, b]), (9, [history, a, b])]
    ]
    assert counts == [3, 0, 1, 0]
    assert [sorted(loader.table(day(number))) for number in (2, 3, 6, 8)] == [["a"], ["a", "b"], ["a"], ["a", "b"]]


@pytest.mark.parametrize("source", [TIERS, TIMED_TIERS], ids=["no time", "time"])
def test_any_undo_leaves_what_the_other_snapshots_said(tmp_path, source):
    chance = random.Random(5)
    for trial in range(2):
        loader, snapshots, rows = Loader(tmp_path / str(trial), source), {}, {}
        for number in range(1, 6):
            for user in chance.sample("abcdef", 3):
                rows[user] = {"user": user, "tier": f"{user}{number}", "ts": day(number)}
            del rows[chance.choice(sorted(rows))]
            snapshots[number] = {user: row["tier"] for user, row in rows.items()}
            loader.ingest(list(rows.values()), snapshot=True, as_of=day(number))
        while snapshots:
            # With a time of their own, a later snapshot's rows hold from before it.
            for number in range(1, 6) if source.time is None else snapshots:
                latest = max((other for other in snapshots if other <= number), default=None)
                assert loader.table(day(number) + NOON) == snapshots.get(latest, {})
            loader.undo(number := chance.choice(sorted(snapshots)))
            del snapshots[number]
        assert loader.column("user") == []
    loader.assert_sound()


def test_a_snapshot_deletes_a_key_only_if_a_batch_that_was_not_undone_had_given_it_a_row(tmp_path):
    loader = Loader(tmp_path, TIMED_TIERS)
    kept, late = {"user": "a", "tier": "gold", "ts": day(1)}, {"user": "b", "tier": "late", "ts": day(2)}
    loader.ingest([{"user": user, "tier": "wrong", "ts": day(1)} for user in "bc"])
    loader.ingest([kept], snapshot=True, as_of=day(3))
    loader.ingest([late])
    loader.ingest([kept], snapshot=True, as_of=day(5))
    loader.ingest([late | {"user": "c"}])
    loader.undo(1)
    assert [sorted(loader.table(day(number))) for number in (4, 6)] == [["a", "b", "c"], ["a", "c"]]
    loader.assert_sound()


def dated(tier, number, user="a"):
    return {"user": user, "tier": tier, "ts": day(number)}


@pytest.mark.parametrize(
    ("batches", "undone"),
    [
        ({9: [dated("wrong", 8)], 10: [dated("gold", 2)], 12: [dated("gold", 2)]}, 9),
        ({4: [dated("new", 3)], 9: [dated("wrong", 8)], 10: [dated("gold", 2)]}, 9),
        ({2: [dated("gold", 1)], 4: [], 6: [dated("gold", 1)], 8: [dated("gold", 1)]}, 4),
        ({4: [dated("new", 3)], 6: [dated("gold", 1)], 8: [dated("gold", 1)]}, 6),
        ({2: [dated("new", 1)], 3: [], 5: [], 7: [dated("gold", 4)]}, 3),
    ],
    ids=["own time", "still late", "export cut short", "passes on", "delete moves"],
)
def test_an_undo_dates_the_rows_of_later_snapshots_as_if_it_had_never_been_there(tmp_path, batches, undone):
    def history(loader):
        rows = pa.concat_tables(scan_stored(loader.log, loader.source, TIERS.columns, loader.log.position()))
        return {(row["user"], row["tier"], row[TIME]) for row in rows.to_pylist()}

    loader, other = (Loader(tmp_path / name, TIMED_TIERS) for name in ("undone", "never"))
    for number, rows in batches.items():
        for to in [loader] if number == undone else [loader, other]:
            to.ingest([*rows, dated("gold", 1, "b")], snapshot=True, as_of=day(number))
    loader.undo(list(batches).index(undone) + 1)
    assert history(loader) == history(other)
    loader.assert_sound()


def test_an_undo_that_redates_a_row_is_whole_or_absent_after_a_kill(tmp_path):
    loader = Loader(tmp_path / "project", TIMED_TIERS)
    loader.ingest([dated("wrong", 8)])
    loader.ingest([dated("gold", 2)], snapshot=True, as_of=day(10))
    with killed_at_each_write(loader.project) as copies:
        loader.undo(1)
    survivors = [Loader(copy.settings.root, TIMED_TIERS) for copy in copies]
    assert {survivor.table(day(9))["a"] for survivor in survivors} == {"wrong", "gold"}
    for survivor in survivors:
        survivor.assert_sound()


def test_an_undo_is_refused_if_a_later_snapshot_has_not_kept_the_time_that_a_row_would_get(tmp_path):
    loader = Loader(tmp_path, TIMED_TIERS)
    loader.ingest([dated("gold", 8)])
    assert loader.ingest([dated("gold", 2)], snapshot=True, as_of=day(10)).rows == 0
    with pytest.raises(fm.InputError, match="Undo batch 2 first, and load that snapshot again"):
        loader.undo(1)
    assert (loader.table(day(3)), loader.table()) == ({}, {"a": "gold"})
    assert (loader.undo(2).rows, loader.undo(1).rows) == (0, 1)


@pytest.mark.parametrize("as_of", [None, day(5)])
def test_an_export_loses_the_time_of_the_one_that_it_replaced_when_that_is_undone(loader, as_of):
    loader.load("first.csv", tiers(a="new"), as_of=day(1))
    loader.load("export.csv", tiers(a="wrong"), as_of=day(5))
    loader.load("export.csv", tiers(a="gold"), replace=True, as_of=as_of)
    assert loader.table(day(6)) == {"a": "gold"}
    loader.undo(2)
    assert (loader.table(day(6)), loader.table()) == ({"a": "gold" if as_of else "new"}, {"a": "gold"})
    loader.assert_sound()


def test_an_empty_snapshot_or_one_with_bad_rows_deletes_nothing_by_accident(loader):
    loader.load("export.csv", tiers(a="gold", b="gold"), snapshot=True)
    for empty in ([], loader.write("export.csv", ""), loader.write("titles.csv", tiers())):
        with pytest.raises(fm.InputError, match=r"no rows.*every key of tiers: 2.*replace"):
            loader.ingest(empty, snapshot=True)
    report = loader.load("export.csv", tiers(a="blocked", b="x,y"), snapshot=True, rejects=loader.root / "bad.csv")
    assert (report.rejected_rows, loader.table()) == (1, {"a": "blocked", "b": "gold"})
    assert "No key was deleted" in report.notes[0]
    assert loader.ingest([], snapshot=True, replace=True).deleted_keys == 2


def test_a_snapshot_whose_key_is_known_deletes_nothing(loader):
    path = loader.write("export.csv", tiers(a="gold"))
    for key, data in [("file", path), ("memory", [{"user": "a", "tier": "gold"}])]:
        loader.ingest(data, snapshot=True, idempotency_key=key)
        loader.ingest([{"user": "b", "tier": "new"}])
        assert loader.ingest(data, snapshot=True, idempotency_key=key).replayed
        assert loader.table() == {"a": "gold", "b": "new"}


def test_an_export_brings_an_erased_key_back_only_with_replace(loader):
    loader.load("export.csv", tiers(a="gold", b="gold"))
    loader.project.erase("tiers", user="b")
    assert loader.load("export.csv", tiers(a="blocked", b="gold")).erased_rows == 1
    assert loader.load("other.csv", tiers(a="gold", b="blocked"), snapshot=True).erased_rows == 1
    assert loader.table() == {"a": "gold"}
    loader.load("other.csv", tiers(a="gold", b="blocked"), snapshot=True, replace=True)
    assert loader.table() == {"a": "gold", "b": "blocked"}


def test_an_export_that_is_read_again_keeps_its_place_in_the_history(loader):
    first = loader.write("first.csv", "user,tier,city\na,gold,Graz\n")
    loader.ingest(first)
    loader.load("second.csv", tiers(a="blocked"))
    loader.declare(replace(TIERS, columns=TIERS.columns | {"city": DType.STR}))
    assert loader.ingest(first).replaced_rows == 1
    assert (loader.table(day(1)), loader.table(), loader.column("city")) == (
        {"a": "gold"},
        {"a": "blocked"},
        [None, "Graz"],
    )
    loader.assert_sound()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_two_snapshots_at_once_do_not_interleave(request, tmp_path, monkeypatch, database):
    if database == "postgres":
        monkeypatch.setenv("FULMEN_REGISTRY_URL", request.getfixturevalue("postgres_url"))
    loader, both_have_compared = Loader(tmp_path, TIERS), Barrier(2)
    loader.load("export.csv", tiers(a="gold", b="gold"), snapshot=True)
    tables = [{"a": "gold", "c": "new"}, {"b": "gold", "d": "new"}]

    def load(number):
        rows = tiers(**tables[number])
        return loader.load(
            f"{number}.csv", rows, snapshot=True, before_commit=lambda _: both_have_compared.wait(60)
        ).batch

    with ThreadPoolExecutor(2) as pool:
        batches = list(pool.map(load, range(2)))
    assert loader.table() == tables[batches.index(3)]
    loader.undo(3)
    assert loader.table() == tables[batches.index(2)]


def test_a_snapshot_that_is_killed_is_whole_or_absent(loader):
    loader.load("export.csv", tiers(a="gold", b="gold"), snapshot=True)
    with killed_at_each_write(loader.project) as copies:
        loader.load("export.csv", tiers(a="blocked"), snapshot=True)
    survivors = [Loader(copy.settings.root, TIERS) for copy in copies]
    assert {json.dumps(survivor.table()) for survivor in survivors} == {
        '{"a": "gold", "b": "gold"}',
        '{"a": "blocked"}',
    }
    for survivor in survivors:
        survivor.assert_sound()


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (EVENTS, {"snapshot": True}, "snapshot is for a table"),
        (EVENTS, {"as_of": day(1)}, "as_of is for a table"),
        (EVENTS, {"replace": True, "append": True}, "not both"),
        (EVENTS, {"replace": True}, "in memory"),
        (TIERS, {"snapshot": True, "append": True}, "cannot be appended"),
        (TIERS, {"snapshot": "yes"}, "True or False"),
        (TIERS, {"as_of": "2999-01-01"}, "in the future"),
        (TIERS, {"as_of": "soon"}, "as_of: 'soon'"),
    ],
)
def test_options_that_make_no_sense_are_refused(tmp_path, source, options, cause):
    with pytest.raises(fm.InputError, match=cause):
        Loader(tmp_path, source).ingest([], **options)


def test_only_a_repeat_of_the_latest_row_of_a_version_is_dropped(tmp_path):
    loader = Loader(tmp_path, VERSIONS)
    counts = [loader.ingest([version(tier) for tier in batch]).rows for batch in ["A", "A", "B", "AAB", "A", "A"]]
    assert (counts, loader.column("tier")) == ([1, 0, 1, 2, 1, 0], list("ABABA"))
    assert loader.ingest([version("A", at=3)]).rows == 1
    for batch in (5, 1, 6):
        loader.undo(batch)
    assert loader.column("tier") == list("ABABA")
    assert [loader.ingest([version(tier)]).rows for tier in "BA"] == [0, 1]
    loader.assert_sound()


def test_a_version_that_comes_back_stays_behind_a_later_repeat_of_an_earlier_one(tmp_path):
    loader, file = Loader(tmp_path, VERSIONS), tmp_path / "versions.parquet"
    loader.ingest([version("A")])
    for row in version("B"), version("C", at=1):
        pq.write_table(pa.Table.from_pylist([row | {"op": ""}]), file)
        loader.ingest(file, replace=True)
    assert loader.ingest([version("A")]).rows == 0
    loader.undo(3)
    assert loader.column("tier") == list("ABA")
    loader.assert_sound()


def test_versions_by_the_time_of_ingest_may_repeat_but_one_file_counts_once(tmp_path):
    loader = Loader(tmp_path, BY_INGEST)
    for tier in ("gold", "blocked", "gold"):
        content = f"id,user,tier,op,ts\np,a,{tier},u,2025-03-01\n"
        assert [loader.load(name, content).rows for name in ("changes.csv", "changes.csv", "copy.csv")] == [1, 0, 0]
    assert loader.column("tier") == ["gold", "blocked", "gold"]


def test_a_delete_needs_only_its_id_and_its_updated_at(tmp_path):
    loader, delete = Loader(tmp_path, VERSIONS), {"id": "p", "at": "2025-03-03", "op": "d"}
    assert loader.ingest([delete]).rows == 1
    assert loader.load("deletes.csv", "id,at,op\np,2025-03-04,d\n").rows == 1
    assert loader.ingest([version("A"), delete | {"id": "q"}]).rows == 2
    assert prepare(VERSIONS, Body(json.dumps([delete]).encode(), "")).rows_read == 1
    with pytest.raises(fm.InputError, match=r'lacks the columns "user", "tier", "ts"'):
        loader.load("mixed.csv", "id,at,op\np,2025-03-05,d\nq,2025-03-05,u\n")
    for column, row in [
        ("id", delete),
        ("at", delete),
        ("id", version("A")),
        ("at", version("A")),
        ("ts", version("A")),
    ]:
        with pytest.raises(fm.InputError, match=f'column "{column}": the (id|time) is missing'):
            loader.ingest([row | {column: None}])
    loader.project.compact()
    loader.assert_sound()


def test_a_delete_of_a_key_needs_only_the_key_and_a_time(tmp_path):
    loader = Loader(
        tmp_path, replace(TIMED_TIERS, columns=TIERS.columns | {"gone": DType.BOOL}, deleted=("gone", True))
    )
    loader.ingest([{"user": user, "tier": "gold", "ts": day(1)} for user in "ab"])
    loader.load("deletes.csv", "user,ts,gone\na,2025-03-02,true\n")
    loader.ingest([{"user": "b", "gone": True}], as_of=day(4))
    assert [sorted(loader.table(day(number))) for number in (2, 3, 5)] == [["a", "b"], ["b"], []]
    with pytest.raises(fm.InputError, match='lacks the column "ts"'):
        loader.ingest([{"user": "b", "gone": True}])


def test_the_commands_say_what_a_load_did(make_project, fulmen):
    root = make_project(
        'import fulmen as fm\ntiers = fm.table("tiers", {"user": str, "tier": str}, key="user")'
    ).settings.root
    for number, content in enumerate([tiers(a="gold", b="gold"), tiers(a="gold", c="new")], 1):
        (path := root / "export.csv").write_text(content)
        _, said, _ = fulmen("--project", root, "ingest", "tiers", path, "--snapshot", "--as-of", f"2025-03-0{number}")
    assert said.splitlines() == [
        "Ingested 1 row into tiers.",
        "Deleted 1 key that the snapshot does not have.",
        "Skipped 1 row that tiers has already.",
        "This is batch 2.",
    ]
    listed = json.loads(fulmen("--project", root, "batches", "tiers", "--json")[1])["batches"]
    assert [list(batch) for batch in listed] == [["batch", "at", "rows", "files", "undone"]] * 2
    assert str(path) in fulmen("--project", root, "batches", "tiers")[1].splitlines()[2]
    assert fulmen("--project", root, "batches", "teirs")[0] == 1
