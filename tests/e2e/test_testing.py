"""`fm.testing`, as an author uses it."""

import sys
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest

import fulmen as fm
from fulmen.testing import load, value, values

ROOT = Path(__file__).parents[2]
events = fm.events("events", {"user": int, "ad": int, "price": float}, time="ts", keys=["user"])
ads = fm.table("ads", {"ad": int, "owner": str}, key="ad", time="since")
request, candidate = fm.request({"user": int, "n": int}), fm.candidate({"ad": int})
history = events.lookup(user=request.user)
spend = fm.feature(lambda: history.within("7d").sum("price"), name="spend")

AT, USER = "2026-01-10", {"user": 7}
EVENTS = [
    {"user": 7, "ad": 1, "price": 4.0, "ts": "2026-01-09"},
    {"user": 7, "ad": 2, "price": 2.0, "ts": "2026-01-03"},
    {"user": 7, "ad": 1, "price": 1.0, "ts": "2026-01-02T23:59:59"},
    {"user": 7, "ad": 3, "price": 8.0, "ts": AT},
    {"user": 8, "ad": 1, "price": 16.0, "ts": "2026-01-09"},
]


@pytest.mark.parametrize("rows", [{events: EVENTS}, {"events": EVENTS, ads: []}, {events: pd.DataFrame(EVENTS)}])
def test_a_window_of_one_key(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert value(spend, USER, rows=rows, at=AT) == 6.0
    assert list(tmp_path.iterdir()) == []


def test_no_rows_and_unknown_keys_are_empty():
    mean = history.mean("price")
    assert values({"spend": spend, "mean": mean}, USER, rows={events: []}, at=AT) == {"spend": 0.0, "mean": None}
    assert values([spend], {"user": 9}, rows={events: EVENTS}, at=AT) == {"spend": 0.0}
    assert value(events.all().count(), rows={events: EVENTS}, at=AT) == 4
    assert value(request.n + 1, {"n": 2**63 - 2}) == 2**63 - 1


def test_a_history_of_several_chunks():
    rows = [{"user": n % 2, "price": n, "ts": datetime.fromtimestamp(5000 - n, UTC)} for n in range(5000)]
    assert value(history.sum("price"), {"user": 1}, rows={events: rows}, at=AT) == sum(range(1, 5000, 2))


def test_tables_candidates_and_chained_lookups():
    owners = [
        {"ad": 1, "owner": "old", "since": "2025-01-01"},
        {"ad": 1, "owner": "new", "since": "2026-01-01"},
        {"ad": 1, "owner": "future", "since": "2027-01-01"},
    ]
    static = fm.table("static", {"ad": int, "size": int}, key="ad")
    found = values(
        {
            "seen": history.where(ad=candidate.ad).count(),
            "last_owner": ads.lookup(ad=history.last("ad")).owner,
            "size": static.lookup(ad=candidate.ad).size,
        },
        USER,
        rows={events: EVENTS, ads: owners, static: [{"ad": 2, "size": 1}, {"ad": 2, "size": 5}]},
        at=AT,
        candidates=[{"ad": 1}, {"ad": 2}, {"ad": 3}],
    )
    assert found == {"seen": [2, 1, 0], "last_owner": "new", "size": [None, 5, None]}


def test_a_label_is_null_until_the_rows_pass_its_window():
    bought = fm.label(lambda: history.after("1d").sum("price"), name="bought")
    assert value(bought, USER, rows={events: EVENTS}, at="2026-01-09") == 4.0
    assert value(bought, USER, rows={events: EVENTS}, at=AT) is None


@pytest.mark.parametrize("column", ["seen", fm.INGESTED])
def test_rows_count_once_they_are_available(column):
    late = fm.events("late", {"user": int}, time="ts", keys="user", available_at=column)
    rows = [
        {"user": 7, "ts": "2026-01-01", column: "2026-01-02"},
        {"user": 7, "ts": "2026-01-01", column: "2026-01-11"},
    ]
    count = late.lookup(user=7).count()
    assert [value(count, rows={late: rows}, at=at) for at in ("2026-01-02", AT, "2026-01-12")] == [0, 1, 2]


def test_a_row_is_ingested_at_its_own_time_by_default():
    late = fm.events("late", {"user": int}, time="ts", keys="user", available_at=fm.INGESTED)
    assert value(late.lookup(user=7).count(), rows={late: [{"user": 7, "ts": "2026-01-01"}]}, at=AT) == 1


def test_the_first_row_of_an_id_counts():
    orders = fm.events("orders", {"user": int, "id": str, "sum": int}, time="ts", keys="user", id="id")
    given = zip(["a", "a", None, None], [1, 2, 4, 8], strict=True)
    rows = [{"user": 7, "id": id, "sum": amount, "ts": "2026-01-01"} for id, amount in given]
    assert value(orders.lookup(user=7).sum("sum"), rows={orders: rows}, at=AT) == 13


@fm.udf(returns=int)
def inverse(numbers):
    import pyarrow as pa

    return pa.array([100 // number for number in numbers.to_pylist()])


def test_a_udf_runs():
    assert value(inverse(candidate.ad), candidates=[{"ad": 4}, {"ad": 50}]) == [25, 2]


@pytest.mark.parametrize(
    ("expression", "fields", "cause"),
    [
        (request.n.fill_null(0), {}, 'has no int field "n"'),
        (request.n * 2, {"n": 2**62}, "overflow|64"),
        (inverse(request.n), {"n": 0}, "ZeroDivisionError"),
    ],
)
def test_not_ready_does_not_pass_for_null(expression, fields, cause):
    with pytest.raises(fm.NotReadyError, match=cause):
        value(expression, fields)


@pytest.mark.parametrize(
    ("feature", "arguments", "cause"),
    [
        (spend, {"rows": {"event": EVENTS}}, 'lacks the source "events"'),
        (spend, {"rows": EVENTS}, "rows= is a dict"),
        (spend, {"rows": {events: [], "events": []}}, "a source twice"),
        (spend, {"rows": {history: []}}, "is not a source"),
        (spend, {"rows": {events: [EVENTS[0] | {"cost": 1}]}}, 'no column "cost"'),
        (spend, {"rows": {events: [EVENTS[0] | {"price": "dear"}]}}, 'column "price"'),
        (spend, {"at": None}, "depends on the time"),
        (fm.now(), {"at": None}, "depends on the time"),
        ("spend", {}, "not its name"),
        (history, {}, "Aggregate the events first"),
        (events.price, {}, "a value for each row"),
        (fm.feature(lambda: history.sum("pric"), name="typo"), {}, 'typo: events has no column "pric"'),
        (spend() + fm.events("events", {"user": int}, "at", "user").all().count(), {}, "contradict"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_mistakes_are_named(feature, arguments, cause):
    with pytest.raises(fm.FulmenError, match=cause):
        value(feature, USER, **{"rows": {events: EVENTS}, "at": AT} | arguments)


def test_load_finds_the_features_of_a_loop_and_leaves_no_module_behind():
    path = list(sys.path)
    route = load(ROOT / "configs/flights/features/route.py")
    rows = [{"tailnum": "N1", "carrier": "UA", "origin": "EWR", "dest": "IAH", "delay": 9, "arrived_at": "2026-01-09"}]
    assert value(route["route_arrival_delay_7d"], rows[0], rows={"arrivals": rows}, at=AT) == 9.0
    with pytest.raises(fm.NotFoundError, match='Did you mean "route_carriers_7d"'):
        route["route_carrier_7d"]
    # It has a sources.py of its own.
    assert list(load(ROOT / "configs/ads/features/cross.py")) == ["category_ctr_30d", "times_shown_7d", "same_country"]
    assert sys.path == path


def test_load_imports_as_a_release_does(make_project):
    definitions = """
    import fulmen as fm
    from features.top import one
    from .near import two
    from near import two as again
    from time import three

    fm.feature(lambda: one + two + again + three, name="total")
    """
    files = {"top.py": "one = 1", "time.py": "three = 3", "team/near.py": "two = 2", "team/own.py": definitions}
    assert value(load(make_project(files).settings.root / "features/team/own.py")["total"]) == 8
    assert not [name for name in sys.modules if name.partition(".")[0] == "features"]
    with pytest.raises(fm.InputError, match="a folder named features"):
        load(__file__)
