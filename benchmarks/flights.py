"""The flights example, whose requests have ten lookups: in process, from Redis, over HTTP, and backfilled.

usage: python -m benchmarks.flights [--keep FOLDER] [PART ...]
runs some parts alone. With `--keep`, the project is built in that folder once, and later runs use it again.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from functools import cached_property, partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import orjson
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import fulmen as fm
from benchmarks.feast_runner import feast_modes
from benchmarks.load import press
from benchmarks.measure import duration, post, show, show_target, show_times, side_by_side
from benchmarks.yardsticks import flights_polars
from benchmarks.yardsticks.flights_limit import NAMES, limit_for
from fulmen.operators.types import to_micros
from fulmen.platform.examples import TRAINING_ROWS, create_project
from fulmen.platform.stores import Stores
from fulmen.serve.server import serving
from tests.support.backends import MissingServerError, Redis
from tests.support.servers import fulmen_serve

FIELDS = ["tailnum", "carrier", "origin", "dest"]
ROUNDS, CALLS = 10, 300
CHECKED_REQUESTS = 300
#: How many of the 22 features belong to the plane, the carrier, the airport and the route.
FEAST_VIEWS = [5, 6, 5, 6]
CONNECTIONS, LOAD_ROUNDS, LOAD_SECONDS = 8, 3, 1.5
BATCH_SIZE = 100
ALL, ONE_COLUMN = "all 24 features", "one table column"


class Flights:
    """The example's project, and requests for flights drawn from its whole year."""

    def __init__(self, root):
        self.root, self.data = root, root / "data"
        if not root.exists():
            files = create_project(root, "flights")
            project = fm.Project(root)
            assert len(project.release().released) == 24
            for source, (file,) in files.items():
                project.ingest(source, file)
        self.project = fm.Project(root)
        self.rows = pq.read_table(root / TRAINING_ROWS)
        drawn = self.rows.take(np.random.default_rng(0).choice(len(self.rows), ROUNDS * CALLS, replace=False))
        self.requests = list(zip(drawn.select(FIELDS).to_pylist(), drawn["ts"].to_pylist(), strict=True))

    @cached_property
    def limit(self):
        return limit_for(self.data)

    def request(self, number):
        return self.requests[number % len(self.requests)]

    def get(self, engine, number):
        fields, at = self.requests[number]
        return engine.get(fields, at=at, features=NAMES).to_numpy()

    def check(self, number, values):
        """Compares some of the features of `request(number)`, by name, with the hand-written pass."""
        fields, at = self.request(number)
        expected = dict(zip(NAMES, self.limit(fields, to_micros(at)), strict=True))
        names = [name for name in values if name in expected]
        assert names
        ours = np.array([values[name] for name in names], float)
        np.testing.assert_allclose(ours, [expected[name] for name in names], rtol=1e-9, atol=1e-9)

    def check_engine(self, engine):
        for number in range(CHECKED_REQUESTS):
            fields, at = self.requests[number]
            self.check(number, engine.get(fields, at=at, features=NAMES).to_dict())


def in_process(flights):
    engine = flights.project.engine()
    flights.check_engine(engine)
    in_micros = [(fields, to_micros(at)) for fields, at in flights.requests]
    ours, limit = "22 features in process", "the hand-written limit"
    contenders = {ours: partial(flights.get, engine), limit: lambda number: flights.limit(*in_micros[number])}
    seconds = side_by_side(contenders, ROUNDS, CALLS)
    show_times(seconds)
    show_target("against the limit", seconds[ours] / seconds[limit], at_most=8)


def from_redis(flights):
    try:
        redis = Redis()
    except MissingServerError as error:
        show("Redis", f"not measured: {error}")
        return
    with redis, feast_modes(FEAST_VIEWS, rows=1, calls=CALLS) as feast:
        stores = Stores(flights.project.settings.model_copy(update={"online_url": redis.new_url()}))
        with stores.registry.read() as registry:
            sources = registry.sources()
        stores.online.catch_up(stores.log, sources.values())
        engine = stores.engine()
        flights.check_engine(engine)
        ours, medians = "22 features from Redis", defaultdict(list)
        for turn in range(ROUNDS):
            this_round = {ours: lambda number, first=turn * CALLS: flights.get(engine, first + number)}
            medians[ours].append(side_by_side(this_round, 1, CALLS)[ours])
            for mode, look_up in feast.items():
                medians[mode].append(look_up(turn))
    seconds = {label: statistics.median(times) for label, times in medians.items()}
    show_times(seconds)
    if feast:
        show_target("as fast as Feast's faster mode", min(map(seconds.get, feast)) / seconds[ours], at_least=1.5)


def _cpu_of_servers():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def _under_load(flights, label, url):
    """The rates for all features and for one column, as JSON, in turns."""
    host, port = url.removeprefix("http://").rstrip("/").split(":")
    bodies = {
        selection: [orjson.dumps({"request": fields, "at": at, "features": names}) for fields, at in flights.requests]
        for selection, names in {ALL: None, ONE_COLUMN: ["plane_seats"]}.items()
    }
    rates, costs = defaultdict(list), defaultdict(list)
    # The first round warms the server.
    for _ in range(1 + LOAD_ROUNDS):
        for selection, some in bodies.items():
            cpu, started = _cpu_of_servers(), time.perf_counter()
            times, kept = press((host, int(port)), {}, lambda n, of=some: of[n % len(of)], CONNECTIONS, LOAD_SECONDS)
            rates[selection].append(len(times) / (time.perf_counter() - started))
            costs[selection].append((_cpu_of_servers() - cpu) / len(times))
            for number, answer in kept.items():
                flights.check(number, orjson.loads(answer)["features"])
    rate = {selection: statistics.median(rates[selection][1:]) for selection in bodies}
    for selection in bodies:
        cost = duration(statistics.median(costs[selection][1:]))
        show(f"{selection}, {label}", f"{rate[selection]:,.0f} a second, {cost} of the server's CPU each")
    show_target("against the rate of one column", rate[ALL] / rate[ONE_COLUMN], at_least=0.5)


def _in_batches(flights, url):
    """The flights of a batch are drawn from the whole year, so that they share next to nothing."""
    entries = [{"request": fields, "at": at} for fields, at in flights.requests]
    batches = [entries[start : start + BATCH_SIZE] for start in range(0, len(entries), BATCH_SIZE)]
    singly = [list(map(orjson.dumps, batch)) for batch in batches]
    together = [orjson.dumps({"requests": batch}) for batch in batches]
    one, many = f"{BATCH_SIZE} flights in one call", f"in {BATCH_SIZE} calls"
    with closing(HTTPConnection(url.removeprefix("http://").rstrip("/"))) as connection:
        contenders = {
            one: lambda number: post(connection, "/v1/features/batch", together[number], {}),
            many: lambda number: [post(connection, "/v1/features", body, {}) for body in singly[number]],
        }
        results = orjson.loads(contenders[one](0))["results"]
        seconds = side_by_side(contenders, len(batches) // 2, 2)
    assert len(results) == BATCH_SIZE
    for number, result in enumerate(results):
        flights.check(number, result["features"])
    show_times(seconds)
    show_target("one call against many", seconds[one] / seconds[many], at_most=0.5)


def batch(flights):
    with fulmen_serve(flights.root, "--no-ray") as server:
        _in_batches(flights, str(server.client.base_url))


def without_ray(flights):
    with fulmen_serve(flights.root, "--no-ray") as server:
        _under_load(flights, "--no-ray", str(server.client.base_url))


def on_ray(flights):
    with serving(flights.project.settings.model_copy(update={"port": 0, "replicas": 1})) as server:
        _under_load(flights, "on Ray Serve", server.url)


def backfill(flights):
    expected = flights_polars.backfill(flights.data, flights.rows).to_arrow()
    names = expected.column_names
    table = flights.project.backfill(flights.rows, features=names)
    for name in names:
        # Polars takes a window as a difference of running totals, so it is the less accurate side.
        ours, theirs = (side[name].cast(pa.float64()).to_numpy() for side in (table, expected))
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6, err_msg=name)
    ours, polars = f"backfilling {len(names)} features for {len(flights.rows):,} rows", "Polars, rolling_*_by().over()"
    contenders = {
        ours: lambda _: flights.project.backfill(flights.rows, features=names),
        polars: lambda _: flights_polars.backfill(flights.data, flights.rows),
    }
    seconds = side_by_side(contenders, 11, 1)
    show_times(seconds)
    show_target("as fast as Polars", seconds[polars] / seconds[ours], at_least=2.5)


PARTS = {part.__name__: part for part in (in_process, from_redis, without_ray, on_ray, batch, backfill)}


def run(workload):
    flights = Flights(workload.folder / "flights")
    for part in PARTS.values():
        part(flights)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flights")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"No such part: {', '.join(sorted(unknown))}. Choose from: {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory(prefix="fulmen-bench-") as folder:
        flights = Flights(arguments.keep or Path(folder) / "flights")
        for name in arguments.parts or PARTS:
            PARTS[name](flights)


if __name__ == "__main__":
    main()
