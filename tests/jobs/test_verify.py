"""The request log, and its replay through backfill."""

import json
import shutil
import textwrap
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import fulmen as fm
from fulmen.cli.app import app
from fulmen.platform.erase import erase_requests
from fulmen.platform.request_log import RequestLog
from fulmen.serve.sampler import RequestSampler
from fulmen.serve.schemas import Query
from tests.support.harness import second

DEFINITIONS = """
    import fulmen as fm

    events = fm.events(
        "events", {"user": int, "ad": str, "price": float, "taste": fm.vector(2)}, time="ts", keys=["user", "ad"]
    )
    ads = fm.table("ads", {"ad": str, "bid": int}, key="ad", time="ts")
    request, candidate = fm.request({"viewer": int}), fm.candidate({"ad": str})
    own = events.lookup(user=request.viewer)

    fm.feature(lambda: own.within("100s").count(), name="count")
    fm.feature(lambda: own.sum("price"), name="spend")
    fm.feature(lambda: own.last("taste"), name="taste")
    fm.feature(lambda: own.last_n("taste", 2), name="tastes")
    fm.feature(lambda: own.counts_by("ad"), name="seen")
    fm.feature(lambda: ads.lookup(ad=candidate.ad).bid, name="bid")
    fm.feature(lambda: events.lookup(ad=candidate.ad).last("user"), name="last_user")
    fm.model("ranker", features=["bid", "count"])
"""
ADS = [{"ad": "a"}, {"ad": "b"}, {}]


def event(user, at, ad="a"):
    return {"user": user, "ad": ad, "price": 0.1 * at, "taste": [1, at] if user == 1 else None, "ts": second(at)}


class Server:
    """Answers and logs as a replica does."""

    def __init__(self, project):
        self.project, self.engine = project, project.engine()
        self.sampler = RequestSampler(project._stores, "replica")

    def ask(self, at, candidates=None, features=None, model=None, **request):
        query = Query(request=request, candidates=candidates, features=features, model=model)
        self.sampler.note(self.engine, query, self.engine.get(request, candidates, second(at), features, model))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    (root / "features").mkdir()
    (root / "features" / "features.py").write_text(textwrap.dedent(DEFINITIONS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FULMEN_SAMPLE_SIZE", "0")
        assert fm.Project(root).release().rejected == {}
    return root


@pytest.fixture
def server(released, tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_REQUEST_LOG_SHARE", "1")
    monkeypatch.setenv("FULMEN_REQUEST_LOG_SECONDS", "3600")
    monkeypatch.setenv("FULMEN_SAMPLE_SIZE", "0")
    project = fm.Project(shutil.copytree(released, tmp_path / "project", ignore=shutil.ignore_patterns("online")))
    project.ingest("events", [event(1, 10), event(1, 20, "b"), event(2, 30), event(3, 35, "c")])
    project.ingest("ads", [{"ad": "a", "bid": 5, "ts": second(0)}])
    server = Server(project)
    yield server
    server.sampler.close()


def command(project, *arguments):
    return CliRunner().invoke(app, ["--project", str(project.settings.root), "verify", *arguments])


def test_what_was_served_is_what_backfill_gives_at_the_versions_that_served_it(server):
    project = server.project
    server.ask(50, ADS, viewer=1)
    server.ask(25, [], viewer="2")
    server.ask(60, viewer=2, ad="a")
    server.ask(60, ADS[:1], model="ranker", viewer=9)
    server.ask(60, features=["count@1"])
    file = project.settings.root / "features" / "features.py"
    file.write_text(file.read_text().replace('own.sum("price")', 'own.max("price")'))
    assert project.release().released == ["spend"]
    server.engine = project.engine()
    server.ask(70, ADS[:2], viewer=1)
    server.sampler.flush()

    report = project.verify()
    assert report.requests == 6
    assert {(found.mismatches, found.late, found.unverifiable) for found in report.features.values()} == {(0, 0, 0)}
    bid = report.features["bid"]
    assert (bid.values, bid.null_rate, bid.failure_rate) == (7, 2 / 7, 1 / 7)
    assert report.features["count@1"].failure_rate == 1
    assert report.causes == {'a candidate has no str field "ad"': 1, 'the request has no int field "viewer"': 1}
    assert list(project.verify(since=second(65), features=["s*"]).features) == ["seen", "spend"]
    assert command(project).exit_code == 0


def test_late_rows_are_told_from_a_wrong_value_in_the_same_feature(server):
    project = server.project
    server.ask(50, ADS[:2], viewer=1)
    server.ask(50, ADS[:2], viewer=2)
    project.ingest("events", [event(1, 15), event(2, 15)])
    project.ingest("ads", [{"ad": "a", "bid": 6, "ts": second(40)}])
    server.ask(50, ADS[:2], viewer=1)
    server.sampler.flush()
    report = project.verify()
    assert (report.features["count"].late, report.features["bid"].late, report.mismatched) == (2, 2, [])
    assert command(project).exit_code == 0

    log = RequestLog(project.settings)
    (file,) = log.files()
    session, rows = log.read(file)
    counts = rows["values.int"].to_pylist()
    counts[1][0] += 7
    log.write(session, rows.set_column(rows.column_names.index("values.int"), "values.int", [counts]))
    log.delete(file)

    done = command(project, "--json")
    assert done.exit_code == 1
    count = json.loads(done.stdout)["features"]["count"]
    assert (count["late"], count["mismatches"]) == (1, 1)
    assert count["examples"] == [
        {
            "fields": {"viewer": 2},
            "at": second(50).isoformat().replace("+00:00", "Z"),
            "release": 2,
            "served": 8,
            "backfilled": 2,
        }
    ]
    assert "Mismatch in count: viewer=2" in command(project).stdout


def test_drift_is_measured_against_the_chosen_period(server):
    for at in (40, 200):
        for viewer in (1, 2):
            server.ask(at, features=["count", "spend"], viewer=viewer)
    server.sampler.flush()
    features = server.project.verify(since=second(100), baseline_until=second(100)).features
    # Counts of 2 and 1 have a deviation of 0.5, and fall by 1.5 on average.
    assert (features["count"].drift, features["spend"].drift) == (3, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"since": "1h"}, "no logged request"),
        ({"baseline_since": "1h"}, "nothing to measure drift against"),
        ({"features": ["cont"]}, 'No logged request asked for "cont"'),
        ({"since": "yesterday"}, "such as 7d"),
        ({"since": "1d", "until": "2d"}, "is empty"),
    ],
)
def test_a_check_of_nothing_is_an_error(server, arguments, cause):
    server.ask(50, viewer=1)
    server.sampler.flush()
    with pytest.raises(fm.FulmenError, match=cause):
        server.project.verify(**arguments)


def test_an_erased_entity_leaves_the_log_written_or_not(server):
    project = server.project
    server.ask(50, features=["count"], viewer=2)
    server.ask(50, features=["count"], viewer=1)
    server.ask(50, [{"ad": "a"}], ["last_user"])
    server.ask(50, [{"ad": "c"}], ["last_user"])
    server.sampler.flush()
    server.ask(51, features=["count"], viewer=2)
    project.erase("events", user=2)
    server.sampler.flush()

    kept = [row for file in RequestLog(project.settings).files() for row in pq.read_table(file.path).to_pylist()]
    assert sorted(str(row.get("request.viewer") or row["values.candidates.int"]) for row in kept) == ["1", "[3]"]
    assert project.verify().mismatched == []


@pytest.mark.parametrize(
    ("entity", "gone"),
    [
        ({"user": 2, "ad": "a"}, {51, 53, 56, 57}),
        ({"ad": "a", "user": 2}, {51, 53, 56, 57}),
        ({"price": 3.0, "user": 2}, {51, 53, 55, 56, 57}),
    ],
)
def test_an_erase_by_several_columns_leaves_the_requests_of_others(server, entity, gone):
    server.project.ingest("events", [event(4, 5)])
    server.ask(51, features=["count"], viewer=2)
    server.ask(52, features=["count"], viewer=1)
    server.ask(53, [{"ad": "a"}], ["bid", "count"], viewer=2)
    server.ask(54, [{"ad": "a"}], ["bid", "count"], viewer=1)
    server.ask(55, [{"ad": "b"}], ["bid", "count"], viewer=2)
    server.ask(56, [{}], ["bid", "count"], viewer=2)
    server.ask(57, [{"ad": "a"}], ["last_user"])
    server.ask(58, [{"ad": "a"}], ["bid"])
    server.sampler.flush()
    report = server.project.erase("events", entity)

    files = RequestLog(server.project.settings).files()
    kept = {at for file in files for at in pq.read_table(file.path)["at"].to_pylist()}
    assert kept == {second(at) for at in range(51, 59) if at not in gone}
    assert (report.rows, report.logged_requests) == (1, len(gone))


def test_two_erasures_that_meet_at_a_file_both_hold(server, monkeypatch):
    for viewer in (1, 2, 3):
        server.ask(50, features=["count"], viewer=viewer)
    server.sampler.flush()
    stores, read = server.project._stores, RequestLog.read

    def read_and_be_overtaken(log, file):
        monkeypatch.setattr(RequestLog, "read", read)
        found = read(log, file)
        assert erase_requests(stores, pa.table({"user": [2]}))[0] == 1
        return found

    monkeypatch.setattr(RequestLog, "read", read_and_be_overtaken)
    assert erase_requests(stores, pa.table({"user": [1]}))[0] == 1
    (file,) = RequestLog(stores.settings).files()
    assert pq.read_table(file.path)["request.viewer"].to_pylist() == [3]


def test_the_log_keeps_to_its_size_and_its_share(server):
    project = server.project
    server.ask(50, viewer=1)
    server.sampler.flush()
    (first,) = RequestLog(project.settings).files()
    for update, viewer in (({"request_log_megabytes": 1.5 * first.size / 2**20}, 2), ({"request_log_share": 0}, 3)):
        project._stores.settings = project.settings.model_copy(update=update)
        other = Server(project)
        other.ask(50, viewer=viewer)
        other.sampler.close()
    (file,) = RequestLog(project.settings).files()
    assert pq.read_table(file.path)["request.viewer"].to_pylist() == [2]


def test_a_server_that_stops_waits_for_the_write_under_way(server, monkeypatch):
    begun, may_go_on, write = threading.Event(), threading.Event(), RequestLog.write

    def slow_write(*arguments):
        begun.set()
        may_go_on.wait()
        return write(*arguments)

    monkeypatch.setattr(RequestLog, "write", slow_write)
    server.ask(50, viewer=1)
    threading.Thread(target=server.sampler.flush, daemon=True).start()
    assert begun.wait(60)
    threading.Timer(0.1, may_go_on.set).start()
    server.sampler.close()
    assert len(RequestLog(server.project.settings).files()) == 1
