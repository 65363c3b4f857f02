from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.jobs.release.loader import SourceDefinition
from fulmen.jobs.release.sources import settle_again, settle_source
from fulmen.operators.types import DAY, TIME_MIN, DType
from fulmen.planner.layout import TIME
from fulmen.platform.eventlog.compaction import rewrite_for_schema
from fulmen.platform.registry.records import Place
from fulmen.platform.source import INGESTED
from tests.support.storage import EVENTS, Storage, events, rows_of

DEFINITIONS = """
from datetime import datetime
import fulmen as fm

orders = fm.events("orders", {{"user": str, "order": int, "shop": int, "paid": datetime}}, {options})
request = fm.request({{"user": str, "shop": int}})
own = orders.lookup(user=request.user)
fm.feature(lambda: own.within("2d").count(), name="recent")
fm.feature(lambda: own.within("{long}").count(), name="all_year")
fm.feature(lambda: request.shop + 1, name="unrelated")
{more}
"""


def day(number):
    return datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=number)


def define(project, options, long="365d", more=""):
    text = DEFINITIONS.format(options=options, long=long, more=more)
    (project.settings.root / "features" / "features.py").write_text(text)


def both_paths(project, at, strict=True):
    result = project.engine().get({"user": "a", "shop": 1}, at=at)
    [row] = project.backfill([{"user": "a", "shop": 1, "at": at}], time="at", strict=strict).to_pylist()
    assert result.to_dict().items() <= row.items()
    return result.to_dict()


@pytest.fixture
def project(make_project):
    project = make_project("")
    define(project, 'time="ts", keys=["user"]')
    rows = [(1, day(0), day(9)), (1, day(1), None), (2, day(9), day(20))]
    project.ingest("orders", [{"user": "a", "shop": 1, "order": n, "ts": ts, "paid": paid} for n, ts, paid in rows])
    assert len(project.release().released) == 3
    return project


def test_a_new_time_and_id_need_force_which_lists_what_they_touch(project):
    by_shop = 'fm.feature(lambda: orders.lookup(shop=request.shop).count(), name="by_shop")'
    define(project, 'time="paid", id="order", keys=["user", "shop"]', more=by_shop)
    refused = project.release()
    assert (refused.released, refused.touched) == ([], {"orders": ["all_year", "recent"]})
    assert 'Its time changes from "ts" to "paid"' in refused.rejected["recent"]
    assert (
        "That touches all_year, recent. Put the declaration back, or release it with --force"
        in refused.rejected["recent"]
    )
    with pytest.raises(fm.DefinitionError, match="--force"):
        project.ingest("orders", [{"user": "a", "paid": day(0)}])
    assert project.check(force=True).released == ["all_year", "by_shop", "recent"]
    assert both_paths(project, day(10)) == {"recent": 1, "all_year": 3, "unrelated": 2}

    forced = project.release("recent", "by_shop", force=True)
    assert (forced.released, forced.touched, forced.sources) == (["by_shop", "recent"], refused.touched, ["orders"])
    assert "otherwise keep the time they had" in forced.redefined["orders"]
    assert both_paths(project, day(10)) == {"recent": 1, "all_year": 2, "by_shop": 2, "unrelated": 2}
    [problem] = project.doctor().problems
    assert problem.startswith("Release or retire all_year: defined when orders had time='ts'")
    assert "defined when orders had time='ts'" in project.rollback("recent").rejected["recent"]

    report = project.ingest("orders", [{"user": "a", "shop": 1, "order": order, "paid": day(9)} for order in (2, 3)])
    assert (report.rows, report.repeated_ids) == (1, 1)


def test_a_shortened_retention_needs_force_and_then_holds_on_both_paths(project):
    define(project, 'time="ts", keys=["user"], retention="3d"', long="3d")
    refused = project.release()
    assert (refused.touched, list(refused.rejected)) == ({"orders": ["all_year"]}, ["all_year"])
    assert project.compact().purged_rows == {}

    assert project.release("recent", force=True).touched == {"orders": ["all_year"]}
    assert project.compact().purged_rows == {"orders": 2}
    assert both_paths(project, day(10), strict=False) == {"recent": 1, "all_year": None, "unrelated": 2}
    assert "were purged" in project.engine().get({"user": "a"}, at=day(2)).errors["recent"]

    # The first row, which is gone, was paid on day 9.
    define(project, 'time="paid", keys=["user"], retention="3d"', long="3d")
    assert 'rows were purged by "ts"' in project.release(force=True).rejected["recent"]
    define(project, 'time="renamed", keys=["user"], retention="3d"', long="3d")
    assert project.release("recent", force=True).released == ["recent"]
    assert project.engine().get({"user": "a"}, at=day(10), features=["recent"]).to_dict() == {"recent": 1}


def test_an_ingest_keeps_the_retention_and_path_that_its_checkout_leaves_out(make_project):
    project = make_project("")
    for options in ('keys=["user"], retention="3d", path="own"', 'keys=["user", "shop"]'):
        define(project, f'time="ts", {options}')
        project.ingest("orders", [{"user": "a", "shop": 1, "order": 1, "ts": day(0), "paid": None}])
    with project._stores.registry.read() as registry:
        source = registry.sources()["orders"]
    assert (source.retention, source.path, source.keys) == (3 * DAY, "own", (("shop",), ("user",)))


def settle(registered, *sources, **options):
    definitions = [SourceDefinition(one, "f.py", Place("f.py", line)) for line, one in enumerate(sources, 1)]
    return settle_source(definitions, registered, **options)


WEEK = replace(EVENTS, retention=7 * DAY)
SEEN = replace(EVENTS, columns=EVENTS.columns | {INGESTED: DType.DATETIME}, available_at=INGESTED)


@pytest.mark.parametrize("new", [EVENTS, replace(WEEK, retention=2 * WEEK.retention), replace(WEEK, path="rows")])
def test_a_path_and_a_longer_retention_change_freely(new):
    settlement = settle(WEEK, new, WEEK)
    assert (settlement.source, settlement.disputes) == (new, [])


@pytest.mark.parametrize("new", [WEEK, SEEN, replace(EVENTS, id="value"), replace(EVENTS, time="at")])
def test_what_gives_stored_rows_another_meaning_is_refused_unless_forced(new):
    refused = settle(EVENTS, new)
    assert (refused.source, "--force" in refused.disputes[0].cause) == (EVENTS, True)
    forced = settle(EVENTS, new, force=True)
    assert (replace(forced.source, columns=new.columns), forced.disputes) == (new, [])
    # Neither a declaration that disagrees nor a change that was queued earlier gets it through.
    assert settle(EVENTS, new, EVENTS, force=True).source == settle_again(new, EVENTS).source == EVENTS


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (replace(EVENTS, columns={"user": DType.STR, "value": DType.FLOAT}), "use cast()"),
        (replace(EVENTS, columns={"user": DType.STR}, time="value"), "registered as int"),
        (replace(EVENTS, kind="table"), "kind cannot change"),
    ],
)
def test_force_changes_no_type_and_no_kind(new, cause):
    settlement = settle(EVENTS, new, force=True)
    assert (settlement.source, cause in settlement.disputes[0].cause) == (EVENTS, True)


def test_stored_rows_follow_a_renamed_time_a_lost_one_and_availability(tmp_path):
    storage = Storage(tmp_path)
    storage.ingest(events(["a", "a"], [5, 3], [1, 2]))

    def under(source):
        rewrite_for_schema(storage.log, "events", lambda: {"events": source})
        storage.store.catch_up(storage.log, [source])
        return rows_of(storage.read("a", since=TIME_MIN - 1), columns=source.columns)

    assert under(SEEN)[INGESTED] == storage.logged(SEEN)[INGESTED].take([1, 0])
    assert storage.logged(SEEN)[INGESTED].null_count == 0
    assert under(replace(EVENTS, time="at"))[TIME].to_pylist() == [3, 5]
    assert under(replace(EVENTS, time=None))["value"].to_pylist() == [1, 2]
    assert under(replace(EVENTS, time="new"))[TIME].to_pylist() == [TIME_MIN] * 2
    assert under(EVENTS)[TIME] == pa.chunked_array([[3, 5]])
