"""Features that no file declares: `fm.backfill`, and objects in a project's backfill."""

import linecache
import tempfile
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm

DEFINITIONS = """
import fulmen as fm

payments = fm.events(
    "payments", {"payment": str, "card": int, "shop": int, "amount": float, "op": str}, time="ts", keys=["card"],
    id="payment", updated_at="changed", deleted=("op", "d"),
)
shops = fm.table("shops", {"shop": int, "risk": float}, key="shop")
request = fm.request({"card": int})
mine = payments.lookup(card=request.card)

spent = fm.feature(lambda: mine.within("7d").sum("amount"), name="spent")
risk = fm.feature(lambda: mine.mean(shops.lookup(shop=payments.shop).risk), name="risk")
pays_again = fm.label(lambda: mine.after("2d").count() > 0, name="pays_again")
"""


def day(number):
    return datetime(2025, 3, number, tzinfo=UTC)


PAYMENTS = [
    {"payment": payment, "card": 1, "shop": shop, "amount": amount, "op": op, "ts": day(at), "changed": day(changed)}
    for payment, shop, amount, op, at, changed in [
        ("a", 1, 1000.0, "c", 1, 1),
        ("b", 2, 5.0, "c", 3, 3),
        ("a", 1, 10.0, "u", 1, 4),
        ("b", 2, 5.0, "d", 3, 6),
        ("c", 1, 1.0, "c", 8, 8),
    ]
]
SHOPS = [{"shop": 1, "risk": 0.9}, {"shop": 2, "risk": 0.75}, {"shop": 1, "risk": 0.25}]
ROWS = [{"card": 1, "ts": day(number)} for number in (7, 2, 5)]
EXPECTED = {"spent": [10.0, 1000.0, 15.0], "risk": [0.25, 0.25, 0.5], "pays_again": [None, False, False]}


def cell(text=DEFINITIONS, names=None, file="<stdin>"):
    names = {"__name__": "__main__"} if names is None else names
    exec(compile(text, file, "exec"), names)
    return names


def computed(table):
    return table.drop_columns(["card", "ts"]).to_pydict()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("unreleased")
    (root / "features").mkdir()
    (root / "features" / "a.py").write_text(DEFINITIONS)
    project = fm.Project(root)
    project.ingest("payments", PAYMENTS)
    project.ingest("shops", SHOPS)
    assert not project.release().rejected
    return project


def as_csv(rows):
    pd.DataFrame(rows).to_csv(path := f"{len(rows[0])}-{len(rows)}-{next(iter(rows[0]))}.csv", index=False)
    return path


@pytest.mark.parametrize("form", [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, as_csv])
def test_it_gives_what_a_project_gives_and_leaves_nothing(form, project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names, rows = cell(), form(ROWS)
    sources = {names["payments"]: form(PAYMENTS), "shops": form(SHOPS)}
    before = set(tmp_path.iterdir())
    # Neither a real project's stores nor too little memory for the result come into it.
    monkeypatch.setenv("FULMEN_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("FULMEN_BACKFILL_MEGABYTES", "0.01")
    table = fm.backfill([names[name] for name in EXPECTED], rows, time="ts", sources=sources)
    assert set(tmp_path.iterdir()) == before
    assert computed(table) == computed(project.backfill(ROWS, features=list(EXPECTED))) == EXPECTED


@pytest.mark.parametrize(
    ("shape", "added"),
    [
        (lambda rows: rows, 0),
        (lambda rows: rows[::-2], 0),
        (lambda rows: rows[:0].set_axis(pd.Index([], "int64")), 1),
        (lambda rows: rows.set_axis(["c", "a", "a"]), 1),
        (lambda rows: rows.set_index("ts"), 0),
        (lambda rows: rows.set_index("user", drop=False), 1),
        (lambda rows: rows.set_axis([5, 3, 9]).set_index(["ts", "user"], append=True), 1),
    ],
)
def test_the_result_has_the_index_of_its_rows(shape, added):
    visits = fm.events("visits", {"user": int}, time="ts", keys=["user"])
    seen = visits.lookup(user=fm.request({"user": int}).user).count()
    days = pd.date_range("2025-03-01", periods=3, tz="Europe/Oslo")
    events = pd.DataFrame({"user": 7, "ts": days}).set_index(["user", "ts"])
    rows = shape(pd.DataFrame({"user": 7, "ts": days, "expected": range(3)}))

    table = fm.backfill({"seen": seen}, rows, sources={visits: events})

    assert table.num_columns == 4 + added
    pd.testing.assert_frame_equal(table.to_pandas(), rows.assign(seen=rows["expected"]))


def test_an_index_that_arrow_cannot_hold_is_named():
    rows = pd.DataFrame({"ts": "2025-03-01"}, [1, "a"])
    with pytest.raises(fm.InputError, match="cannot keep the index of the rows"):
        fm.backfill({"hour": fm.now().dt.hour()}, rows)


def test_a_cell_may_be_run_twice():
    first, second, changed = cell(), cell(), cell(DEFINITIONS.replace('"amount": float', '"amount": int'))
    table = fm.backfill([first["spent"], second["spent"]], ROWS, sources={second["payments"]: PAYMENTS})
    assert computed(table) == {"spent": EXPECTED["spent"]}
    with pytest.raises(fm.InputError, match='Two of the features are named "spent"'):
        fm.backfill([first["spent"], changed["spent"]], ROWS, sources={"payments": PAYMENTS})
    with pytest.raises(fm.DefinitionError, match="declare the features that read it again"):
        fm.backfill([first["spent"]], ROWS, sources={changed["payments"]: PAYMENTS})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, 'sources= lacks the source "payments"'),
        ({"sources": {"paymnets": PAYMENTS}}, "It has paymnets, which no feature reads"),
        ({"sources": PAYMENTS}, "sources= is a dict"),
        ({"sources": {"payments": pd.DataFrame(SHOPS)}}, 'The rows of payments cannot be read.*"card"'),
        ({"sources": {"payments": [PAYMENTS[0] | {"amount": "much"}]}}, 'payments.*row 1, column "amount"'),
        ({"sources": {"payments": 7}}, "payments.*Rows must be"),
        ({"source": {}}, 'no argument "source". Did you mean'),
    ],
)
def test_a_missing_or_wrong_source_is_named(arguments, cause):
    with pytest.raises(fm.InputError, match=cause):
        fm.backfill([cell()["spent"]], ROWS, **arguments)


def test_rows_in_the_place_of_the_features_are_named():
    with pytest.raises(fm.InputError, match="list of features, not a table"):
        fm.backfill(pd.DataFrame(ROWS), [cell()["spent"]])


def test_a_source_has_one_path_whichever_feature_comes_first(tmp_path):
    def total(path):
        return fm.events("filed", {"card": int, "amount": float}, time="ts", keys=["card"], path=path).lookup(card=1)

    pq.write_table(pa.Table.from_pylist(PAYMENTS[:1]), path := str(tmp_path / "a.parquet"))
    table = fm.backfill({"a": total(None).count(), "b": total(path).sum("amount")}, ROWS[:1])
    assert computed(table) == {"a": [1], "b": [1000]}
    with pytest.raises(fm.DefinitionError, match=r"two paths, .*a\.parquet and b\.parquet"):
        fm.backfill({"a": total(path).count(), "b": total("b.parquet").count()}, ROWS)


def test_rows_arrive_as_they_do_in_a_test(tmp_path, monkeypatch):
    columns, card = {"card": int, "id": int, "x": int}, fm.request({"card": int}).card
    late = fm.events("late", columns, time="ts", keys=["card"], available_at=fm.INGESTED)
    edited = fm.events("edited", columns, time="ts", keys=["card"], id="id", updated_at=fm.INGESTED)
    cards = fm.table("cards", {"card": int, "x": int}, key="card")
    filed = fm.events("filed", columns, time="ts", keys=["card"], path="filed.parquet")
    features = {
        name: source.lookup(card=card).sum("x") for name, source in {"a": late, "b": edited, "c": filed}.items()
    }
    features["d"] = cards.lookup(card=card).x
    events = [{"card": 1, "id": 1, "x": x, "ts": day(at)} for x, at in ((1, 1), (2, 3), (4, 3))]
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.Table.from_pylist(events), "filed.parquet")
    dated = [*events[:2], events[2] | {fm.INGESTED: day(6)}]
    sources = {
        late: dated,
        edited: dated,
        cards: [{name: row[name] for name in row.keys() - {"id", "ts"}} for row in dated],
    }
    table = fm.backfill(features, ROWS, sources=sources)
    assert computed(table) == {"a": [7, 1, 3], "b": [4, 0, 2], "c": [7, 1, 7], "d": [4, 2, 2]}
    for row in table.to_pylist():
        tested = fm.testing.values(features, row, rows=sources | {filed: events}, at=row["ts"])
        assert tested.items() <= row.items()


UDF = """
@fm.udf(returns=float)
def scaled(values, *, offset=1):
    return np.array([floor(value * pi) for value in pyarrow.compute.add(values, offset).to_pylist()])

@fm.udf(returns=float)
def impure(values):
    return values * LIMIT
"""


@pytest.mark.parametrize("has_source", [True, False], ids=["notebook", "prompt"])
def test_a_udf_needs_no_file_and_its_imports_may_be_in_another_cell(has_source, monkeypatch):
    names = cell(f"{DEFINITIONS}import numpy as np, pyarrow.compute\nfrom math import floor, pi\nLIMIT = [3]")
    if has_source:
        # This is where IPython keeps a cell.
        monkeypatch.setitem(linecache.cache, "/cells/1.py", (len(UDF), None, UDF.splitlines(True), "/cells/1.py"))
    cell(UDF, names, "/cells/1.py" if has_source else "<string>")
    table = fm.backfill({"y": names["scaled"](names["spent"]())}, ROWS, sources={"payments": PAYMENTS})
    assert table["y"].to_pylist() == [34, 3144, 50]
    with pytest.raises(fm.DefinitionError, match='the global "LIMIT"'):
        fm.backfill({"y": names["impure"](names["spent"]())}, ROWS, sources={"payments": PAYMENTS})


def test_a_project_takes_objects_among_names_and_releases_nothing(project, tmp_path):
    names, status = cell(DEFINITIONS.replace('"7d"', '"3d"').replace('["card"]', '["card", "shop"]')), project.status()
    by_shop = fm.feature(lambda: names["payments"].lookup(shop=1).count(), name="by_shop")
    soon = fm.label(lambda: names["mine"].after("1d").count(), name="soon")
    wanted = [by_shop, "r*", names["spent"], "spent@1"]
    table = project.backfill(ROWS, features=wanted, labels=[soon])
    assert list(computed(table).items()) == [
        ("by_shop", [1, 1, 1]),
        ("risk", EXPECTED["risk"]),
        ("spent", [0.0, 1000.0, 5.0]),
        ("spent@1", EXPECTED["spent"]),
        ("soon", [0, 0, 0]),
    ]
    project.write_backfill(ROWS, tmp_path / "out.parquet", features=wanted, labels=[soon], draft=True)
    assert computed(pq.read_table(tmp_path / "out.parquet")) == computed(table)
    assert project.status() == status

    with pytest.raises(fm.InputError, match="by name and as an object"):
        project.backfill(ROWS, features=[names["spent"], "spent"])
    for unnamed in ({"spent": by_shop}, {"spent": by_shop()}, [by_shop()], by_shop()):
        with pytest.raises(fm.InputError, match="no dict or bare expression"):
            project.backfill(ROWS, features=unnamed)
    with pytest.raises(fm.NotFoundError, match=r'no source "paymnets"\. Did you mean'):
        project.backfill(ROWS, features=[cell(DEFINITIONS.replace('"payments"', '"paymnets"'))["spent"]])
    with pytest.raises(fm.DefinitionError, match="registered as float"):
        project.backfill(ROWS, features=[cell(DEFINITIONS.replace('"amount": float', '"amount": int'))["spent"]])
    with pytest.raises(fm.DefinitionError, match="broken: ZeroDivisionError"):
        project.backfill(ROWS, features=[fm.feature(lambda: 1 / 0, name="broken")])
