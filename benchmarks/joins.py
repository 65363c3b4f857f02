"""The last 200 clicks joined to an item table, as four padded sequences and a count for each of 200 candidates.

The table has 100,000 items for 2 million clicks, and a tenth of them change at some time. A request is measured against
the same features over clicks that have the items' columns themselves. A backfill is measured against DuckDB, which is
handed its input in memory. Both write Parquet, since ten times the rows give 13 GB of values.
"""

import shutil
import time

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import fulmen as fm
from benchmarks.measure import show, show_target, show_times, side_by_side
from benchmarks.workload import EVENTS_PER_USER, USERS, request
from benchmarks.yardsticks.ads_limit import NOW
from fulmen.operators.types import DAY, to_micros
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.stores import Stores

LENGTH, CANDIDATES, CATEGORIES = 200, 200, 50
ITEMS_FOR_A_USER, ROWS_FOR_A_USER, CHANGED_SHARE = 50, 100, 0.1
SERVED_USERS = 500
ROUNDS, CALLS = 20, 25
CHECKED_ROWS = 2000
COLUMNS = ("category", "brand", "seller", "price")
NAMES = [*(f"{column}_sequence" for column in COLUMNS), "category_clicks"]
MOMENT = pa.timestamp("us", "UTC")
JOINED, STORED = "joined to the table", "with the columns on the events"

DEFINITIONS = """
import fulmen as fm

columns = {{"category": int, "brand": int, "seller": int, "price": float}}
if {is_joined}:
    clicks = fm.events("clicks", {{"user_id": int, "item_id": int}}, time="ts", keys=["user_id"])
    item = fm.table("items", {{"item_id": int, **columns}}, key="item_id", time="ts").lookup(item_id=clicks.item_id)
else:
    item = clicks = fm.events("clicks", {{"user_id": int, "item_id": int, **columns}}, time="ts", keys=["user_id"])
request, ad = fm.request({{"user_id": int}}), fm.candidate({{"category": int}})
recent = clicks.lookup(user_id=request.user_id).tail({length})

for column in columns:
    fm.feature(lambda: recent.last_n(item[column], {length}).pad({length}, 0), name=f"{{column}}_sequence")
fm.feature(lambda: recent.where(item.category == ad.category).count(), name="category_clicks")
"""

# The clicks are numbered, so that the last 200 of a row are found by equality and not by a join on a range.
QUERY = f"""
    WITH numbered AS MATERIALIZED (
        SELECT *, row_number() OVER (PARTITION BY user_id ORDER BY ts) AS place FROM clicks
    ), newest AS (
        SELECT asked.*, place FROM asked ASOF LEFT JOIN numbered ON asked.user_id = numbered.user_id
        AND asked.ts > numbered.ts
    ), places AS (
        SELECT * EXCLUDE (place), unnest(range(coalesce(place, 0), greatest(coalesce(place, 0) - {LENGTH}, -1), -1))
        AS place FROM newest
    ), joined AS (
        SELECT n, places.category AS wanted, place, items.* FROM places LEFT JOIN numbered USING (user_id, place)
        ASOF LEFT JOIN items ON numbered.item_id = items.item_id AND places.ts > items.ts
    ), gathered AS (
        SELECT n, list_sort(list((place, {", ".join(f"coalesce({column}, 0)" for column in COLUMNS)})), 'DESC') AS rows,
        count(*) FILTER (category = wanted) AS category_clicks FROM joined GROUP BY n
    )
    SELECT n, category_clicks, {
    ", ".join(
        f"list_resize(list_transform(rows, lambda row: row[{place}]), {LENGTH}, 0) AS {column}_sequence"
        for place, column in enumerate(COLUMNS, 2)
    )
} FROM gathered
"""


def generate(users):
    """Clicks, items and a backfill's rows, over the 90 days before NOW. No two clicks have the same time."""
    random, end = np.random.default_rng(0), to_micros(NOW)
    count, item_count, row_count = (users * share for share in (EVENTS_PER_USER, ITEMS_FOR_A_USER, ROWS_FOR_A_USER))

    def moments(size):
        return pa.array(end - 1 - random.permutation(size) * (90 * DAY // size), MOMENT)

    clicks = {"user_id": random.integers(0, users, count), "item_id": random.integers(0, item_count, count)}
    changed = random.choice(item_count, int(item_count * CHANGED_SHARE), replace=False)
    size = item_count + len(changed)
    items = {
        "item_id": np.concatenate([np.arange(item_count), changed]),
        "category": random.integers(1, CATEGORIES, size),
        "brand": random.integers(1, 5000, size),
        "seller": random.integers(1, 20_000, size),
        "price": random.lognormal(3, 1, size).round(2),
        "ts": pa.concat_arrays([pa.array(np.full(item_count, end - 100 * DAY), MOMENT), moments(len(changed))]),
    }
    rows = {"user_id": random.integers(0, users, row_count), "category": random.integers(1, CATEGORIES, row_count)}
    rows |= {"n": np.arange(row_count), "ts": moments(row_count)}
    return pa.table(clicks | {"ts": moments(count)}), pa.table(items), pa.table(rows)


def make_project(folder, *, is_joined=True):
    (folder / "features").mkdir(parents=True)
    (folder / "features" / "sequences.py").write_text(DEFINITIONS.format(is_joined=is_joined, length=LENGTH))
    project = fm.Project(folder)
    assert sorted(project.release().released) == sorted(NAMES)
    return project


def with_duckdb(clicks, items, rows, out):
    with duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": f"{out}.tmp"}) as database:
        database.execute("SET enable_progress_bar = false")
        for name, table in {"clicks": clicks, "items": items, "asked": rows}.items():
            database.register(name, table.drop_columns("ts").append_column("ts", table["ts"].cast(pa.int64())))
        database.sql(QUERY).write_parquet(str(out))


def first_rows(path):
    with pq.ParquetFile(path) as file:
        batches = file.iter_batches(CHECKED_ROWS, columns=["n", *NAMES])
        parts = [batch.filter(batch["n"].to_numpy() < CHECKED_ROWS) for batch in batches]
    return pa.Table.from_batches(parts).sort_by("n").select(NAMES).to_pydict()


def serving(folder, clock=time.perf_counter):
    clicks, items, _ = generate(SERVED_USERS)
    latest = np.zeros(SERVED_USERS * ITEMS_FOR_A_USER, np.int64)
    np.maximum.at(latest, items["item_id"].to_numpy(), np.arange(len(items)))
    current = items.select(COLUMNS).take(latest[clicks["item_id"].to_numpy()])
    joined, stored = make_project(folder / "joined"), make_project(folder / "stored", is_joined=False)
    joined.ingest("clicks", clicks)
    joined.ingest("items", items)
    stored.ingest("clicks", pa.table(clicks.columns + current.columns, clicks.column_names + current.column_names))
    candidates = [{"category": number % CATEGORIES} for number in range(CANDIDATES)]

    def getter(engine):
        def get(number):
            fields, at = request(number)
            return engine.get({"user_id": fields["user_id"] % SERVED_USERS}, candidates, at, NAMES)

        return get

    getters = {JOINED: getter(joined.engine()), STORED: getter(stored.engine())}
    for number in range(CALLS):
        values = getters[JOINED](number).to_dict()
        assert values == getters[STORED](number).to_dict()
        assert sum(values["category_clicks"]) == LENGTH * CANDIDATES // CATEGORIES
    contenders = {label: lambda number, get=get: get(number).to_dense() for label, get in getters.items()}
    seconds = side_by_side(contenders, ROUNDS, CALLS, clock)
    show_times({f"a request, {label}": taken for label, taken in seconds.items()})
    show_target("the join against the stored columns", seconds[JOINED] / seconds[STORED], at_most=3)


def backfilling(folder, users, rounds, *, against_duckdb, clock=time.perf_counter):
    """Returns the seconds that Fulmen takes. The events go to the log alone, since a backfill reads no online store."""
    clicks, items, rows = generate(users)
    project, ours, theirs = make_project(folder), folder / "fulmen.parquet", folder / "duckdb.parquet"
    stores = Stores(project.settings)
    with stores.registry.read() as registry:
        for name, table in {"clicks": clicks, "items": items}.items():
            parts = [pa.Table.from_batches([batch]) for batch in table.to_batches(USERS * EVENTS_PER_USER)]
            stores.log.append(registry.sources()[name], [BatchPart(parts)])
    project.backfill(rows.slice(0, CHECKED_ROWS))

    label = f"Fulmen, {len(rows):,} rows"
    seconds = side_by_side({label: lambda _: project.write_backfill(rows, ours, overwrite=True)}, rounds, 1, clock)
    if against_duckdb:
        seconds |= side_by_side({"DuckDB": lambda _: with_duckdb(clicks, items, rows, theirs)}, 1, 1, clock)
    else:
        with_duckdb(clicks, items, rows.slice(0, CHECKED_ROWS), theirs)
    assert first_rows(ours) == first_rows(theirs)
    show_times(seconds)
    if against_duckdb:
        show_target("as fast as DuckDB", seconds["DuckDB"] / seconds[label], at_least=1)
    shutil.rmtree(folder)
    return seconds[label]


def run(workload, users=USERS, clock=time.perf_counter):
    serving(workload.folder, clock)
    show(f"a backfill over {users * EVENTS_PER_USER:,} clicks, and at ten times the clicks, items and rows", "")
    once = backfilling(workload.folder / "once", users, 3, against_duckdb=True, clock=clock)
    tenfold = backfilling(workload.folder / "tenfold", 10 * users, 1, against_duckdb=False, clock=clock)
    show_target("the time at ten times", tenfold / once, at_most=12)
