"""Rows that change: what is served, backfilled and tested equals a plain model of the manual, at every past time."""

import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.planner.arrow import arrow_type
from fulmen.planner.program import Program
from fulmen.platform.online.redis import RedisStore
from fulmen.platform.source import INGESTED
from tests.operators.test_oracle import with_micros
from tests.oracle.aggregates import AGGREGATORS
from tests.oracle.values import BOOL, FLOAT, INT, SECOND, STR, About, as_type, to_datetime, to_micros
from tests.support.harness import Workbench, outcomes, plan_of, second

REQUEST = fm.request({"user": str, "shop": int})
USERS, SHOPS = ["ann", "bob", "cy"], [1, 2]
COLUMN_OF = {INT: "items", FLOAT: "amount", STR: "tag", BOOL: "paid"}
COLUMNS = {"id": str, "user": str, "shop": int, "items": int, "amount": float, "tag": str, "paid": bool, "op": str}
#: One of each aggregate that the oracle knows.
EACH_AGGREGATE = [*{each.name: each for each in AGGREGATORS if set(each.value_types) <= set(COLUMN_OF)}.values()]
LAST_SECOND = 24
WINDOW, OFFSET = 9 * SECOND, 2 * SECOND

VERSIONED = {
    "updated_at": {"updated_at": "changed"},
    "available_at": {"updated_at": "changed", "available_at": "arrived"},
    "its time": {"updated_at": "ts"},
    "ingested": {"updated_at": INGESTED},
    "available when ingested": {"updated_at": "changed", "available_at": INGESTED},
}


@pytest.fixture(params=["lmdb", "redis"])
def bench(request, tmp_path):
    bench = Workbench(tmp_path)
    if request.param == "redis":
        bench.store = RedisStore(request.getfixturevalue("redis_url"), bench.settings)
    return bench


def ingest(bench, name, rows, **options):
    """Returns the rows with their time of ingest."""
    before = bench.log.position()
    bench.ingest(name, rows, **options)
    files = bench.log.files(name, after=before, position=bench.log.position())
    return [row | {INGESTED: to_datetime(files[0].ingested_at)} for row in rows] if files else []


def moments(rows):
    """Every time at which something may change, and the first time that sees the change."""
    ingests = {to_micros(row[INGESTED]) for row in rows}
    return [to_datetime(at + later) for at in [*range(0, 27 * SECOND, SECOND), *sorted(ingests)] for later in (0, 1)]


def assert_agrees(found, expected, what):
    for name, value in expected.items():
        got = with_micros(found[name])
        assert value.admits(got) if isinstance(value, About) else got == with_micros(value), (what, name, got, value)


def backfilled(bench, features, requests, **options):
    table = bench.backfill(plan_of(features).select(), requests, **options)
    return table.select(list(features)).to_pylist()


def write_parquet(bench, name, batches):
    """Makes the source one that is read in place, from a file for each batch."""
    source, folder = bench.sources[name], bench.settings.root / name
    schema = pa.schema({column: arrow_type(dtype) for column, dtype in source.input_columns.items()})
    folder.mkdir()
    for number, rows in enumerate(batches):
        pq.write_table(pa.Table.from_pylist(rows, schema), folder / f"{number}.parquet", row_group_size=7)
    bench.sources[name] = replace(source, path=name)


def random_versions(draw, options):
    """Few ids and times, so that many versions tie, move between keys and times, and come back after a delete."""
    moment_columns = {"ts", *options.values()} - {INGESTED}
    rows = []
    for _ in range(70):
        row = {"id": f"e{draw.randrange(18)}"} | {name: second(draw.randrange(LAST_SECOND)) for name in moment_columns}
        if "changed" in row:
            row["changed"] = second(2 * draw.randrange(LAST_SECOND // 2))
        if draw.random() < 0.12:
            # A delete needs nothing else.
            row = {name: row[name] for name in ("id", options["updated_at"]) if name in row} | {"op": "d"}
        else:
            row |= {
                "user": draw.choice([*USERS, *USERS, None]),
                "shop": draw.choice(SHOPS),
                "items": draw.choice([None, *range(5)]),
                "amount": draw.choice([None, 0.5, 1.25, 10.0, 1000.0, -3.0]),
                "tag": draw.choice([None, "a", "b", "c"]),
                "paid": draw.choice([None, True, False]),
                "op": draw.choice(["c", "u", "u", "u", None, "d"]),
            }
        rows.append(row)
    return rows


def events_at(rows, options, at=None):
    """The events that exist at a time, or for a label in the end, oldest first."""
    updated, available = options["updated_at"], options.get("available_at")
    latest = {}
    for number, row in sorted(enumerate(rows), key=lambda numbered: numbered[1][updated]):
        if at is None or max(row[updated], row.get(available, row[updated])) < at:
            latest[row["id"]] = number, row
    alive = [(row["ts"], number, row) for number, row in latest.values() if row["op"] != "d"]
    return [row for _, _, row in sorted(alive)]


def event_features(source):
    mine = source.lookup(user=REQUEST.user)
    streams = {"all": mine, "recent": mine.where(shop=1).within("9s", offset="2s")}
    features = {"of_shop": source.lookup(shop=REQUEST.shop).last_n("id", 99), "everyone": source.all().count()}
    for each in EACH_AGGREGATE:
        columns = ", ".join(repr(COLUMN_OF[dtype]) for dtype in each.value_types)
        for name, stream in streams.items():
            features[f"{name}_{each.name}"] = eval(f"stream.{each.name}({columns}{each.arguments})", {"stream": stream})
    return features


def expected_of_events(rows, options, user, shop, at):
    seen = [row | {"age": to_micros(at) - to_micros(row["ts"])} for row in events_at(rows, options, at)]
    seen = [row for row in seen if row["age"] > 0]
    mine = [row for row in seen if row["user"] == user]
    streams = {"all": mine, "recent": [row for row in mine if row["shop"] == 1 and 0 < row["age"] - OFFSET <= WINDOW]}
    expected = {"of_shop": [row["id"] for row in reversed(seen) if row["shop"] == shop], "everyone": len(seen)}
    for each in EACH_AGGREGATE:
        columns = [COLUMN_OF[dtype] for dtype in each.value_types] or ["age"]
        for name, events in streams.items():
            values = [tuple(row[column] for column in columns) if columns[1:] else row[columns[0]] for row in events]
            ages = [[row["age"] for row in events]] if each.sees_ages else []
            expected[f"{name}_{each.name}"] = as_type(each.meaning(values, *ages), each.gives)
    return expected


@pytest.mark.parametrize("kind", VERSIONED)
def test_versions_in_any_order_agree_with_the_model_on_every_path(bench, kind):
    options = VERSIONED[kind]
    draw = random.Random(f"{kind} {type(bench.store).__name__}")
    declared = {"id": "id", "deleted": ("op", "d"), "with_all": True} | options
    source = bench.declare(fm.events, "orders", COLUMNS, "ts", ["user", "shop"], **declared)
    features, given = event_features(source), random_versions(draw, options)
    engine, rows, batches = bench.engine(features), [], [given[:30], given[30:31], given[31:50], given[50:]]

    for batch in batches:
        rows += ingest(bench, "orders", batch)
        times = moments(rows)
        times = times if batch is batches[-1] else [*draw.sample(times, 5), times[-1]]
        requests = [{"user": draw.choice(USERS), "shop": draw.choice(SHOPS), "at": at} for at in times]
        expected = [expected_of_events(rows, options, **request) for request in requests]
        for request, values in zip(requests, expected, strict=True):
            assert_agrees(outcomes(engine.get(request, at=request["at"]))[0], values, ("served", request))
    assert len({values["everyone"] for values in expected}) > 2

    def check_backfill(what, chosen=slice(None), **settings):
        found = backfilled(bench, features, requests[chosen], **settings)
        for request, row, values in zip(requests[chosen], found, expected[chosen], strict=True):
            assert_agrees(row, values, (what, request))

    check_backfill("backfilled")
    # These rows read only some of the times, and the budget divides both ids and keys among many tasks.
    check_backfill("backfilled in parts", slice(20, 30), megabytes=0.1)
    literal = rows if INGESTED in options.values() else given
    for number in (25, -1):
        request = requests[number]
        found = fm.testing.values(features, request, rows={source: literal}, at=request["at"])
        assert_agrees(
            {name: [*value.items()] if isinstance(value, dict) else value for name, value in found.items()},
            expected[number],
            ("tested", request),
        )
    if INGESTED not in options.values():
        write_parquet(bench, "orders", batches)
        check_backfill("read in place", slice(20, 40), megabytes=0.1)


def test_a_label_sees_the_last_version_of_each_event(tmp_path):
    bench, options = Workbench(tmp_path), VERSIONED["available_at"]
    source = bench.declare(fm.events, "orders", COLUMNS, "ts", ["user"], id="id", deleted=("op", "d"), **options)
    rows = random_versions(random.Random(1), options)
    rows.append({"id": "end", "user": "other", "op": "c"} | dict.fromkeys(["ts", "changed", "arrived"], second(99)))
    bench.ingest("orders", rows[:40])
    bench.ingest("orders", rows[40:])
    label = source.lookup(user=REQUEST.user).after("9s").last_n("id", 99)
    requests = [{"user": user, "at": second(at)} for user in USERS for at in (0, 5, 10)]
    expected = [
        [
            row["id"]
            for row in reversed(events_at(rows, options))
            if row["user"] == request["user"] and 0 <= (row["ts"] - request["at"]).total_seconds() < 9
        ]
        for request in requests
    ]
    assert any(expected)
    assert bench.backfill(Program("labels", {"next": label._node}), requests)["next"].to_pylist() == expected
    assert [fm.testing.value(label, request, rows={source: rows}, at=request["at"]) for request in requests] == expected


def test_a_long_history_with_corrections_agrees_with_a_direct_count(bench):
    """It has enough chunks for tiles, and each batch corrects events in chunks that earlier requests have cached."""
    columns = {"id": int, "user": str, "items": int, "gone": bool}
    source = bench.declare(fm.events, "orders", columns, "ts", ["user"], id="id", updated_at="changed", deleted="gone")
    mine = source.lookup(user=REQUEST.user)
    features = {"count": mine.count(), "sum": mine.within("30000s").sum("items"), "max": mine.max("items")}
    draw, size, engine, batches = np.random.default_rng(0), 40_000, bench.engine(features), []
    times = [20_000, 41_000, 42_500, 50_000]
    for number in range(4):
        ids = draw.choice(size, 150, replace=False) if number else np.arange(size)
        ts = np.where(draw.random(len(ids)) < 0.8, ids, draw.integers(size, size=len(ids))) if number else ids
        batches.append(
            {
                "id": ids,
                "user": np.where(draw.random(len(ids)) < 0.9, "ann", "bob"),
                "items": draw.integers(10**6, size=len(ids)),
                "gone": draw.random(len(ids)) < 0.2 * bool(number),
                "ts": ts,
                "changed": draw.integers(size + 3000, size=len(ids)) if number else ts,
            }
        )
        stamps = {name: pa.array(batches[-1][name], pa.timestamp("s")) for name in ("ts", "changed")}
        bench.ingest("orders", pa.table(batches[-1] | stamps))
        rows, expected = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}, []
        for at in times:
            newest_first = np.argsort(rows["changed"], kind="stable")[: (rows["changed"] < at).sum()][::-1]
            seen = newest_first[np.unique(rows["id"][newest_first], return_index=True)[1]]
            seen = seen[~rows["gone"][seen] & (rows["user"][seen] == "ann") & (rows["ts"][seen] < at)]
            items, is_recent = rows["items"][seen], rows["ts"][seen] >= at - 30_000
            expected.append({"count": len(seen), "sum": items[is_recent].sum(), "max": items.max()})
        assert [engine.get({"user": "ann"}, at=second(at)).to_dict() for at in times] == expected
    requests = [{"user": "ann", "at": second(at)} for at in times]
    assert backfilled(bench, features, requests, megabytes=8) == expected


def row_at(rows, user, at, time_of):
    """The key's last row before a time, or nothing if that is a delete."""
    earlier = [row for row in rows if row["user"] == user and time_of(row) < at]
    last = max(reversed(earlier), key=time_of, default={"gone": True})
    return {} if last.get("gone") else last


@pytest.mark.parametrize("time", ["ts", None])
def test_a_table_with_deletes_agrees_with_the_model_on_every_path(bench, time):
    columns = {"user": str, "items": int, "tag": str, "taste": fm.vector(2), "gone": bool}
    table = bench.declare(fm.table, "people", columns, "user", time, deleted="gone")
    names = [*columns, *filter(None, [time])]
    features = {f"its_{name}": table.lookup(user=REQUEST.user)[name] for name in names}
    draw, users = random.Random(f"{time} {type(bench.store).__name__}"), [f"user{number}" for number in range(9)]
    engine, rows, batches = bench.engine(features), [], []

    def random_row():
        row = {"user": draw.choice(users[:-1])} | ({time: second(draw.randrange(LAST_SECOND))} if time else {})
        if draw.random() < 0.15:
            return row | {"gone": True}
        values = {"items": draw.choice([None, 1, 2, 3]), "tag": draw.choice([None, "", "a", "b"])}
        return row | values | {"taste": [draw.random(), 1.0], "gone": draw.choice([None, False, False, True])}

    def time_of(row):
        first = next(other for other in rows if other["user"] == row["user"])
        return row[time] if time else second(-1) if row[INGESTED] == first[INGESTED] else row[INGESTED]

    for size in (6, 1, 12, 12, 12):
        batches.append([random_row() for _ in range(size)])
        rows += ingest(bench, "people", batches[-1])
        requests = [{"user": draw.choice([*users, None]), "at": at} for at in moments(rows)]
        requests += [{"user": user, "at": at} for user in users for at in moments(rows)[-3:]]
        expected = [
            {f"its_{name}": row_at(rows, **request, time_of=time_of).get(name) for name in names}
            for request in requests
        ]
        assert [engine.get(request, at=request["at"]).to_dict() for request in requests] == expected
    assert backfilled(bench, features, requests) == expected
    assert backfilled(bench, features, requests, megabytes=0.02) == expected
    literal = [row for batch in batches for row in batch] if time else rows
    for request, values in list(zip(requests, expected, strict=True))[-12:]:
        assert fm.testing.values(features, request, rows={table: literal}, at=request["at"]) == values
    if time:
        write_parquet(bench, "people", batches)
        assert backfilled(bench, features, requests) == expected


DEFINITIONS = """
import fulmen as fm

columns = {"id": str, "user": str, "shop": int, "items": int, "amount": float, "tag": str, "paid": bool, "op": str}
orders = fm.events("orders", columns, "ts", ["user"], id="id", updated_at="changed", deleted=("op", "d"))
tiers = fm.table("tiers", {"user": str, "tier": int}, "user")
cities = fm.table("cities", {"user": str, "city": int}, "user")
user = fm.request({"user": str}).user
fm.feature(lambda: orders.lookup(user=user).last_n("id", 99), name="ids")
fm.feature(lambda: tiers.lookup(user=user).tier, name="tier")
fm.feature(lambda: cities.lookup(user=user).city, name="city")
"""


@pytest.mark.parametrize("store", ["lmdb", "redis"])
def test_snapshots_undos_and_compaction_leave_what_the_model_says(make_project, monkeypatch, request, store):
    if store == "redis":
        monkeypatch.setenv("FULMEN_ONLINE_URL", request.getfixturevalue("redis_url"))
    project, draw, options = make_project(DEFINITIONS), random.Random(store), VERSIONED["updated_at"]
    assert len(project.release().released) == 3
    engine, versions = project.engine(), random_versions(draw, options)
    # An exact repeat belongs to the batch that brought it first, which the model does not follow.
    versions = [row for number, row in enumerate(versions) if row not in versions[:number]]
    orders, cities, snapshots = {}, {}, []

    def expected_at(user, at):
        events = events_at([row for rows in orders.values() for row in rows], options, at)
        tiers = next((tiers for _, as_of, tiers in reversed(snapshots) if as_of < at), {})
        moves = [(ingested, city[user]) for ingested, city in cities.values() if user in city]
        return {
            "ids": [row["id"] for row in reversed(events) if row["user"] == user and row["ts"] < at],
            "tier": tiers.get(user),
            "city": next((city for ingested, city in reversed(moves) if ingested < at), moves[0][1] if moves else None),
        }

    for step in range(10):
        if step in (3, 5, 8):
            for name, batches in (("orders", orders), ("cities", cities)):
                # Undoing a key's first batch makes the next one its first.
                project.undo(name, batch := min(batches) if step == 3 else draw.choice(list(batches)))
                del batches[batch]
            if batch := snapshots.pop()[0]:
                project.undo("tiers", batch)
        else:
            rows, versions = versions[:9], versions[9:]
            orders[project.ingest("orders", rows).batch] = rows
            city = dict.fromkeys(draw.sample(USERS, 2), step)
            batch = project.ingest("cities", [{"user": user, "city": step} for user in city]).batch
            ingested = project._stores.log.contents("cities").ingested_at
            cities[batch] = to_datetime(ingested), city
            tiers, as_of = {user: draw.randrange(2) for user in draw.sample(USERS, 2)}, second(2 * step + 1)
            whole = [{"user": user, "tier": tier} for user, tier in tiers.items()]
            snapshots.append((project.ingest("tiers", whole, snapshot=True, as_of=as_of).batch, as_of, tiers))
        if step == 4:
            project.compact()
        times = moments([{INGESTED: ingested} for ingested, _ in cities.values()])
        requests = [{"user": user, "at": at} for at in [*draw.sample(times, 12), times[-1]] for user in USERS]
        expected = [expected_at(**asked) for asked in requests]
        assert [engine.get(asked, at=asked["at"]).to_dict() for asked in requests] == expected, step
        assert project.backfill(requests, time="at").select(["ids", "tier", "city"]).to_pylist() == expected, step
    assert project.doctor().problems == []
