"""Labels, `available_at` and `retention`: what a request may see, and what only a backfill may."""

from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fulmen as fm
from fulmen.errors import ConfigError
from fulmen.planner.config import load_config
from fulmen.planner.program import Program
from fulmen.platform.authoring.declarations import collecting
from tests.support.harness import FAILED, Workbench, outcomes, run_batch, second

request = fm.request({"user": int})

PROJECT = """
    import fulmen as fm

    events = fm.events("events", {"user": int, "amount": int}, time="ts", keys=["user"])
    own = events.lookup(user=fm.request({"user": int}).user)

    fm.feature(lambda: own.within("10s").count(), name="buys_before")
    fm.label(lambda: own.after("10s").count() > 0, name="buys_next")
    fm.model("everything", features=["buys_*"])
"""


@pytest.fixture
def project(make_project):
    project = make_project(PROJECT)
    project.ingest("events", [{"user": user, "amount": 1, "ts": second(at)} for user, at in [(1, 5), (1, 20), (2, 40)]])
    assert project.release().rejected == {}
    return project


def test_a_backfill_builds_labels_beside_features(project):
    rows = [{"user": user, "ts": second(at)} for user, at in [(1, 5), (1, 10), (1, 11), (1, 30), (1, 31), (None, 31)]]
    table = project.backfill(rows)
    assert table["buys_before"].to_pylist() == [0, 1, 1, 1, 0, 0]
    assert table["buys_next"].to_pylist() == [True, False, True, False, None, None]
    assert project.backfill(rows, model="everything").column_names == ["user", "ts", "buys_before"]
    assert project.backfill(rows, model="everything", labels=["buys_next"]) == table


def test_a_row_dated_after_its_own_ingest_closes_no_window(project):
    rows = [{"user": 1, "ts": second(31)}]
    project.ingest("events", [{"user": 3, "amount": 1, "ts": "2262-01-01"}])
    assert project.backfill(rows)["buys_next"].to_pylist() == [None]
    project.ingest("events", [{"user": 3, "amount": 1, "ts": at} for at in ("2262-01-02", second(41))])
    assert project.backfill(rows)["buys_next"].to_pylist() == [False]


@pytest.mark.parametrize(
    ("available_at", "last", "expected"),
    [
        (None, {"ts": second(11)}, 0),
        (None, {"ts": "2262-01-01"}, None),
        (fm.INGESTED, {"ts": second(11)}, 0),
        (fm.INGESTED, {"ts": "2262-01-01"}, None),
        (fm.INGESTED, {"ts": second(11), fm.INGESTED: second(10)}, None),
        (fm.INGESTED, {"ts": "2262-01-01", fm.INGESTED: "2262-01-01"}, 0),
    ],
)
def test_nor_does_it_in_a_test_of_a_label(available_at, last, expected):
    source = fm.events("e", {"user": int}, "ts", "user", available_at=available_at)
    label = source.lookup(user=request.user).after("10s").count()
    assert fm.testing.value(label, {"user": 1}, rows={source: [{"user": 2} | last]}, at=second(1)) == expected


def test_a_label_is_never_served(project):
    engine = project.engine()
    assert engine.get({"user": 1}).names == engine.get({"user": 1}, features=["buys_*"]).names == ["buys_before"]
    for name in ("buys_next", "buys_next@1"):
        with pytest.raises(fm.InputError, match=f'"{name}" is a label'):
            engine.get({"user": 1}, features=[name])
    assert "after 10s" in [node["text"] for node in project.explain("buys_next")["graph"]]


def test_no_feature_or_model_can_read_the_future(project):
    leaks = """
import fulmen as fm
from features import own

later = fm.label(lambda: own.after("1h").sum("amount"), name="later")
fm.feature(lambda: later() + 1, name="leak")
fm.model("cheat", features=["buys_next"])
"""
    (project.settings.root / "features" / "leaks.py").write_text(leaks)
    report = project.release()
    assert report.released == ["later"]
    assert "Declare it with fm.label" in report.rejected["leak"]
    assert '"buys_next", which is a label' in report.rejected["cheat"]


def test_a_feature_that_a_model_reads_cannot_become_a_label(project):
    file = project.settings.root / "features" / "features.py"
    file.write_text(file.read_text().replace("fm.feature(", "fm.label("))
    assert "int label" in project.release().rejected["buys_before"]


def test_a_config_cannot_drop_its_mark():
    with collecting() as declared:
        fm.label(lambda: fm.events("e", {"user": int}, "ts", "user").all().after("1h").count(), name="label")
    text = declared[-1].config.to_json()
    assert load_config(text).is_label
    with pytest.raises(ConfigError, match="is no label"):
        load_config(text.replace('"label":true,', ""))


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda own: own.within("31d").count(), "reaches 31d, and kept keeps its rows for only 30d"),
        (lambda own: own.within("30d", offset="1h").count(), "reaches 721h"),
        (lambda own: own.after("31d").count(), "reaches 31d"),
        (lambda own: own.within("1d").after("1d"), "Use one of the two"),
        (lambda own: own.after("1d").within("1d"), "Use one of the two"),
    ],
)
def test_windows_that_cannot_be(define, cause):
    with pytest.raises(fm.DefinitionError, match=cause):
        define(fm.events("kept", {"user": int}, "ts", "user", retention="30d").lookup(user=request.user))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"id": "usr"}, 'Did you mean "user"'),
        ({"id": "amount"}, "int or str"),
        ({"available_at": "user"}, "its type is datetime"),
        ({"retention": "soon"}, "the retention"),
        ({"path": 7}, "names a Parquet file"),
        ({"path": "rows", "available_at": fm.INGESTED}, "no row has a time of ingest"),
    ],
)
def test_sources_that_cannot_be(options, cause):
    with pytest.raises(fm.DefinitionError, match=cause):
        fm.events("e", {"user": int, "amount": float}, "ts", "user", **options)


class Purged:
    def __init__(self, reader, before):
        self._reader, self._before = reader, before

    def read(self, fetches):
        return [history._replace(purged_before=self._before) for history in self._reader.read(fetches)]


@contextmanager
def both_readers(bench, program):
    with bench.store.snapshot() as online:
        yield online, bench.log_reader(program)


times, users = st.integers(0, 30), st.sampled_from([1, 2, None])


@settings(max_examples=15)
@given(
    events=st.lists(st.tuples(users, times, times), max_size=25),
    asked=st.lists(st.tuples(users, times), min_size=1, max_size=12),
    purged=st.integers(-12, 10),
)
def test_against_brute_force(tmp_path_factory, events, asked, purged):
    bench = Workbench(tmp_path_factory.mktemp("bench"))
    source = bench.declare(fm.events, "e", {"user": int, "n": int}, "ts", "user", available_at="seen", retention="12s")
    rows = [{"user": u, "n": n, "ts": second(t), "seen": second(s)} for n, (u, t, s) in enumerate(events)]
    bench.ingest("e", rows)
    own = source.lookup(user=request.user)
    features = {"short": own.within("4s").count(), "all": own.sum("n"), "last": own.last("n")}
    features |= {"next": own.after("5s").sum("n"), "first": own.where(source.n > 1).after("9s").after("3s").first("n")}
    program = Program("plan", {name: expression._node for name, expression in features.items()})

    def expected(user, at):
        ordered = sorted((t, n, s) for n, (u, t, s) in enumerate(events) if u == user and u is not None)
        past = [(t, n) for t, n, s in ordered if at - 12 <= t < at and s < at]
        newest = max((t for _, t, _ in events), default=-1)
        values = {
            "short": (4, sum(t >= at - 4 for t, _ in past)),
            "all": (12, sum(n for _, n in past)),
            "last": (12, past[-1][1] if past else None),
            "next": (0, sum(n for t, n, _ in ordered if at <= t < at + 5) if newest >= at + 5 else None),
            "first": (0, next((n for t, n, _ in ordered if at <= t < at + 3 <= newest and n > 1), None)),
        }
        return {name: FAILED if user and at - back < purged else value for name, (back, value) in values.items()}

    requests, moments = [{"user": user} for user, _ in asked], [second(at) for _, at in asked]
    with both_readers(bench, program) as readers:
        for reader in (Purged(reader, purged * 1_000_000) for reader in readers):
            wanted = [expected(*one) for one in asked]
            assert outcomes(run_batch(program, requests, moments, reader)) == wanted
            assert outcomes(run_batch(program, requests[:1], moments[:1], reader)) == wanted[:1]
