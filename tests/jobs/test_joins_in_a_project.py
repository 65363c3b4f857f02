"""Joins through a release, the stores, backfill and `verify`. DuckDB's ASOF joins give the expected values."""

import textwrap

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from tests.jobs.test_verify import Server
from tests.support.harness import second
from tests.support.two_nodes import two_nodes

DEFINITIONS = """
    import fulmen as fm

    clicks = fm.events("clicks", {"user": int, "item": str}, time="ts", keys=["user"])
    items = fm.table("items", {"item": str, "seller": int, "price": int}, key="item", time="ts")
    sellers = fm.table("sellers", {"seller": int, "rating": int}, key="seller", time="ts")
    returns = fm.events("returns", {"item": str}, time="ts", keys=["item"])
    mine = clicks.lookup(user=fm.request({"user": int}).user).within("300s")
    item, then = items.lookup(item=clicks.item), items.as_of(clicks.ts).lookup(item=clicks.item)

    fm.feature(lambda: mine.sum(item.price), name="price_now")
    fm.feature(lambda: mine.sum(then.price), name="price_then")
    fm.feature(lambda: mine.sum(sellers.lookup(seller=then.seller).rating), name="rating")
    fm.feature(lambda: mine.sum(returns.as_of(clicks.ts).lookup(item=clicks.item).count()), name="returned")
"""
NAMES = ["price_now", "price_then", "rating", "returned"]
QUERY = """
    WITH kept AS (
        SELECT n, asked.ts AS t, clicks.* FROM asked LEFT JOIN clicks
        ON asked.user = clicks.user AND clicks.ts >= asked.ts - 300 AND clicks.ts < asked.ts
    ), counted AS (SELECT *, count(*) OVER (PARTITION BY item ORDER BY ts) AS so_far FROM returns)
    SELECT coalesce(sum(now.price), 0)::BIGINT AS price_now, coalesce(sum(was.price), 0)::BIGINT AS price_then,
        coalesce(sum(rating), 0)::BIGINT AS rating, coalesce(sum(so_far), 0)::BIGINT AS returned
    FROM kept
    ASOF LEFT JOIN items AS now ON kept.item = now.item AND t > now.ts
    ASOF LEFT JOIN items AS was ON kept.item = was.item AND kept.ts > was.ts
    ASOF LEFT JOIN sellers ON was.seller = sellers.seller AND t > sellers.ts
    ASOF LEFT JOIN counted ON kept.item = counted.item AND kept.ts > counted.ts
    GROUP BY n ORDER BY n
"""


def generate():
    """User 0 has half of the clicks, and item 0 half of the returns. A table has one row at a time."""
    random = np.random.default_rng(0)

    def skewed(limit, size):
        return random.integers(0, limit, size) * random.integers(0, 2, size)

    def texts(numbers):
        return [f"item {number}" for number in numbers]

    def up_to(limit, size):
        return random.integers(0, limit, size)

    columns = {
        "clicks": {"user": skewed(20, 3000), "item": texts(up_to(120, 3000)), "ts": up_to(2000, 3000)},
        "items": {"item": texts(up_to(100, 900)), "seller": up_to(12, 900), "price": up_to(99, 900)},
        "sellers": {"seller": up_to(10, 40), "rating": up_to(5, 40), "ts": random.permutation(2000)[:40]},
        "returns": {"item": texts(skewed(100, 2000)), "ts": up_to(2000, 2000)},
        "asked": {"n": np.arange(400), "user": skewed(22, 400), "ts": up_to(2100, 400)},
    }
    columns["items"]["ts"] = random.permutation(2000)[:900]
    return {name: pa.table(own) for name, own in columns.items()}


def dated(table):
    return table.drop_columns("ts").append_column("ts", table["ts"].cast(pa.timestamp("s", "UTC")))


TABLES = generate()
SOURCES = {name: dated(table) for name, table in TABLES.items() if name != "asked"}
ROWS = dated(TABLES["asked"])


@pytest.fixture(scope="module")
def expected():
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        for name, table in TABLES.items():
            database.register(name, table)
        return database.sql(QUERY).to_arrow_table().to_pydict()


def loaded(project):
    assert sorted(project.release().released) == NAMES
    for name, table in SOURCES.items():
        project.ingest(name, table)
    return project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("joins")
    (root / "features").mkdir()
    (root / "features" / "features.py").write_text(textwrap.dedent(DEFINITIONS))
    return loaded(fm.Project(root))


def assert_served(project, expected):
    engine = project.engine()
    engine.warm()
    for row in ROWS.to_pylist()[:40]:
        assert engine.get(row, at=row["ts"]).to_dict() == {name: expected[name][row["n"]] for name in NAMES}


def test_serving_and_backfill(project, expected):
    assert_served(project, expected)
    assert project.backfill(ROWS).select(NAMES).to_pydict() == expected


def test_from_redis(make_project, redis_url, monkeypatch, expected):
    monkeypatch.setenv("FULMEN_ONLINE_URL", redis_url)
    assert_served(loaded(make_project(DEFINITIONS)), expected)


def test_an_interrupted_backfill_resumes_with_little_memory(project, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_BACKFILL_MEGABYTES", "0.3")
    project, out = fm.Project(project.settings.root), tmp_path / "out.parquet"

    def interrupt(progress):
        if progress.total and progress.rows > 0.6 * progress.total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        project.write_backfill(ROWS, out, progress=interrupt)
    report = project.write_backfill(ROWS, out)
    assert report.tasks < report.resumed_tasks
    assert pq.read_table(out).select(NAMES).to_pydict() == expected


def test_a_backfill_that_works_in_a_bucket(project, expected, tmp_path, s3_url, monkeypatch):
    monkeypatch.setenv("FULMEN_SCRATCH_URL", s3_url)
    found = fm.Project(project.settings.root).backfill(ROWS, features=["rating"], out=tmp_path / "out.parquet")
    assert found["rating"].to_pylist() == expected["rating"]


def test_sources_in_place_and_a_change_to_a_joined_one(make_project, expected, tmp_path):
    definitions, out = DEFINITIONS, tmp_path / "result" / "out.parquet"
    for name, table in SOURCES.items():
        pq.write_table(table, tmp_path / f"{name}.parquet")
        declaration = next(line for line in definitions.splitlines() if f'("{name}",' in line)
        definitions = definitions.replace(declaration, f"{declaration[:-1]}, path={str(tmp_path / name)!r} '.parquet')")
    project = make_project(definitions)
    assert project.backfill(ROWS, out=out, draft=True).select(NAMES).to_pydict() == expected

    pq.write_table(SOURCES["sellers"].slice(0, 0), tmp_path / "sellers.parquet")
    assert project.write_backfill(ROWS, out, draft=True).computed == ["rating"]
    assert set(pq.read_table(out)["rating"].to_pylist()) == {0}


def _on_ray(cluster, root):
    return fm.Project(root).backfill(ROWS, ray=True).select(NAMES).to_pydict()


@pytest.mark.ray
def test_on_ray(project, expected):
    with two_nodes() as cluster:
        assert cluster.call(_on_ray, project.settings.root) == expected


def test_verify_tells_a_late_row_of_a_joined_table_and_erase_reaches_it(make_project, monkeypatch):
    monkeypatch.setenv("FULMEN_REQUEST_LOG_SHARE", "1")
    project = make_project(DEFINITIONS)
    project.ingest("clicks", [{"user": 1, "item": "a", "ts": second(10)}])
    project.ingest("items", [{"item": "a", "seller": 1, "price": 5, "ts": second(0)}])
    # There are rows by now, so the release tries the features on them.
    assert sorted(project.release().released) == NAMES
    server = Server(project)
    server.ask(50, user=1)
    server.sampler.close()
    project.ingest("items", [{"item": "a", "seller": 1, "price": 7, "ts": second(20)}])

    found = project.verify().features
    assert [(found[name].late, found[name].mismatches) for name in ("price_now", "price_then")] == [(1, 0), (0, 0)]
    project.erase("items", item="a")
    assert project.engine().get({"user": 1}, at=second(50)).to_dict()["price_now"] == 0


@pytest.mark.parametrize(("kept", "rejected"), [("300s", ["returned"]), ("299s", ["price_then", "rating", "returned"])])
def test_a_join_as_of_its_event_reaches_as_far_back_as_the_window(make_project, kept, rejected):
    definitions = DEFINITIONS.replace('key="item", time="ts"', f'key="item", time="ts", online_retention="{kept}"')
    definitions = definitions.replace('keys=["item"]', 'keys=["item"], online_retention="309s"')
    report = make_project(definitions.replace("clicks.item).count()", 'clicks.item).within("10s").count()')).release()
    assert sorted(report.rejected) == rejected
    assert "online_retention" in report.rejected["returned"]
