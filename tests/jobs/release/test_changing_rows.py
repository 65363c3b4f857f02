"""Declaring versions, deletes and an online retention, and changing those on a source that is in use."""

from datetime import UTC, datetime, timedelta

import pyarrow.parquet as pq
import pytest

import fulmen as fm
from tests.support.harness import config_of

COLUMNS = {"id": str, "user": int, "amount": float, "op": str, "gone": bool}
VERSIONED = {"id": "id", "updated_at": "changed"}

DEFINITIONS = """
import fulmen as fm

orders = fm.events("orders", {{"id": str, "user": int, "amount": int, "op": str}}, "ts", ["user"], {options})
mine = orders.lookup(user=fm.request({{"user": int}}).user)
fm.feature(lambda: mine.within("2d").count(), name="recent")
fm.feature(lambda: mine.within("{long}").sum("amount"), name="total")
{more}
"""


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"updated_at": "changed"}, "needs an id"),
        ({"id": "id", "updated_at": "amount"}, "its type is datetime"),
        ({"id": "id", "updated_at": 3}, "cannot have the name 3"),
        ({"id": "id", "updated_at": fm.INGESTED, "path": "rows"}, "Give updated_at the name of a column"),
        ({"id": "id", "deleted": "gone"}, "needs id and updated_at"),
        (VERSIONED | {"deleted": "gon"}, 'Did you mean "gone"'),
        (VERSIONED | {"deleted": "op"}, "give the str in it that marks a delete"),
        (VERSIONED | {"deleted": ("op", None)}, "give the str in it that marks a delete"),
        (VERSIONED | {"deleted": ("gone", 1)}, "give the bool in it that marks a delete"),
        (VERSIONED | {"deleted": ("amount", 0.0)}, "bool, int or str columns"),
        (VERSIONED | {"deleted": ("id", "x")}, "other than its id"),
        (VERSIONED | {"deleted": True}, "a bool column, as in"),
        ({"online_retention": "soon"}, "online_retention"),
    ],
)
def test_a_bad_declaration_names_its_cause(options, cause):
    with pytest.raises(fm.DefinitionError, match=cause):
        fm.events("orders", COLUMNS, "ts", ["user"], **options)


def test_an_id_holds_what_rows_mean_and_not_how_long_they_are_served():
    def id_with(**options):
        return config_of(fm.events("orders", COLUMNS, "ts", ["user"], **options).lookup(user=1).count()).output.id

    assert id_with(**VERSIONED, deleted="gone") == id_with(**VERSIONED, deleted=("gone", True), online_retention="9d")
    deletes = [None, "gone", ("gone", False), ("op", "d")]
    assert len({id_with(id="id"), *(id_with(**VERSIONED, deleted=deleted) for deleted in deletes)}) == 5


def day(number):
    return datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=number)


def order(id, amount, ts, **more):
    return {"id": id, "user": 1, "amount": amount, "op": "c", "ts": day(ts)} | more


def define(project, options, long="30d", more=""):
    text = DEFINITIONS.format(options=options, long=long, more=more)
    (project.settings.root / "features" / "features.py").write_text(text)


def totals(project, *days):
    engine, rows = project.engine(), [{"user": 1, "ts": day(number)} for number in days]
    served = [engine.get(row, at=row["ts"]).to_dict()["total"] for row in rows]
    assert project.backfill(rows, features=["total"])["total"].to_pylist() == served
    return served


@pytest.fixture
def project(make_project):
    project = make_project("")
    define(project, 'id="id"')
    project.ingest("orders", [order("a", 1000, 0), order("b", 5, 1, op="d"), order("c", 1, 20), order("a", 7, 0)])
    assert len(project.release().released) == 2
    return project


def test_versions_and_deletes_can_be_added_to_a_source_in_use_and_then_stay(project):
    define(project, 'id="id", updated_at="changed"')
    refusal = project.release().rejected["total"]
    assert "repeats of an id do not come back" in refusal
    assert "--force" in refusal
    assert "That touches recent, which this release does not" in project.release("total", force=True).rejected["total"]
    assert project.release(force=True).released == ["recent", "total"]
    project.ingest("orders", [order("a", 10, 0, changed=day(3))])
    assert totals(project, 0, 2, 4) == [0, 1005, 15]
    assert "had updated_at=None" in project.rollback("total").rejected["total"]

    define(project, 'id="id", updated_at="changed", deleted=("op", "d")')
    assert project.release(force=True).released == ["recent", "total"]
    project.ingest("orders", [{"id": "a", "op": "d", "changed": day(5)}])
    assert totals(project, 2, 4, 6) == [1000, 10, 0]

    for options in ('updated_at="changed"', 'updated_at="other", deleted=("op", "d")', ""):
        define(project, f'id="id", {options}')
        assert "would be misread. Put that back" in project.release(force=True).rejected["total"]
    assert totals(project, 2, 4, 6) == [1000, 10, 0]
    assert project.doctor().problems == []


def test_an_online_retention_bounds_served_windows_alone(project):
    more = """
fm.feature(lambda: mine.count(), name="ever")
fm.label(lambda: mine.after("1d").count() + mine.within("30d").count(), name="outcome")
"""
    define(project, 'id="id", online_retention="7d"')
    assert "That touches total, which" in project.release(force=True).rejected["features/features.py"]
    project.ingest("orders", [order("d", 2, 22)])
    assert totals(project, 2) == [1005]

    define(project, 'id="id", online_retention="7d"', long="7d", more=more)
    report = project.release(force=True)
    assert (report.released, list(report.rejected)) == (["outcome", "total"], ["ever"])
    assert "it reads all history of orders, whose online_retention is 7d" in report.rejected["ever"]
    assert totals(project, 23) == [3]
    assert "total" in project.engine().get({"user": 1}, at=day(2)).errors
    drafted = project.backfill([{"user": 1, "ts": day(2)}], features=["total", "ever"], labels=["outcome"], draft=True)
    assert drafted.to_pylist()[0].items() >= {"total": 1005, "ever": 2, "outcome": 2}.items()
    assert "Release a longer online_retention first" in project.rollback("total").rejected["total"]

    define(project, 'id="id"', long="7d", more=more)
    assert project.release().released == ["ever"]
    assert totals(project, 2) == [1005]


def test_a_backfill_is_computed_again_only_if_a_later_version_reaches_its_times(make_project, tmp_path):
    project = make_project("")
    label = 'fm.label(lambda: mine.after("2d").sum("amount"), name="next")'
    define(project, 'id="id", updated_at="changed", deleted=("op", "d")', more=label)
    project.ingest("orders", [order(id, 5, ts, changed=day(ts)) for id, ts in [("a", 0), ("b", 3), ("c", 9)]])
    project.release()

    def run(out, **options):
        rows, out = [{"user": 1, "ts": day(2)}], tmp_path / out
        kept = project.write_backfill(rows, out, features=["total"], **options).kept
        return pq.read_table(out).drop_columns(["user", "ts"]).to_pylist()[0], kept

    assert run("plain.parquet") == ({"total": 5}, [])
    assert run("labelled.parquet", labels=["next"]) == ({"total": 5, "next": 5}, [])
    project.ingest("orders", [{"id": "b", "op": "d", "changed": day(8)}])
    assert run("plain.parquet") == ({"total": 5}, ["total"])
    assert run("labelled.parquet", labels=["next"]) == ({"total": 5, "next": 0}, [])
    # The new version's own time is past every row's, and it takes the old one away.
    project.ingest("orders", [order("a", 5, 7, changed=day(1))])
    assert project.backfill([{"user": 1, "ts": day(2)}], repeat=tmp_path / "plain.parquet")["total"].to_pylist() == [5]
    assert run("plain.parquet") == ({"total": 0}, [])
