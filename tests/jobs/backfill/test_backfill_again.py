"""Running a backfill again: after a kill, with more features, after ingests, from its manifest, and with drafts."""

import json
import shutil
import signal
import subprocess
import sys
import textwrap
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from filelock import FileLock
from pyarrow import fs

import fulmen as fm
from fulmen.cli.backfill import describe_progress
from fulmen.jobs.backfill.manifest import MANIFEST_KEY
from fulmen.jobs.backfill.options import Progress

SOURCES = """
    import fulmen as fm

    orders = fm.events("orders", {"user": int, "shop": int, "amount": int}, time="ts", keys=["user", "shop"])
    visits = fm.events("visits", {"user": int}, time="ts", keys=["user"])
    request = fm.request({"user": int, "shop": int, "factor": int})
    history = orders.lookup(user=request.user)
"""
FEATURES = """
    import fulmen as fm
    from sources import history, orders, request, visits

    fm.feature(lambda: history.count(), name="orders")
    fm.feature(lambda: history.sum("amount"), name="spend")
    fm.feature(lambda: history.last_n("shop", 2), name="shops")
    fm.feature(lambda: orders.lookup(shop=request.shop).count(), name="of_shop")
    fm.feature(lambda: visits.lookup(user=request.user).count(), name="visits")
    fm.feature(lambda: (history.count() + visits.lookup(user=request.user).count()) * request.factor, name="scaled")
    fm.label(lambda: history.after("10s").count(), name="soon")
    fm.model("ranker", features=["spend", "orders"])
"""


def at(seconds):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def order(second, user=None):
    return {"user": second % 10 if user is None else user, "shop": second % 3, "amount": 2, "ts": at(second)}


ROWS = [{"user": row % 10, "shop": row % 3, "factor": 1, "ts": at(1000 - row)} for row in range(1000)]
ORDERS = [sum(second % 10 == row % 10 for second in range(1000 - row)) for row in range(1000)]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    (root / "features").mkdir()
    for name, text in {"sources": SOURCES, "features": FEATURES}.items():
        (root / "features" / f"{name}.py").write_text(textwrap.dedent(text))
    project = fm.Project(root)
    assert project.release().rejected == {}
    project.ingest("orders", [order(second) for second in range(1000)])
    project.ingest("visits", [{"user": 0, "ts": at(0)}])
    return root


@pytest.fixture
def project(released, tmp_path):
    return fm.Project(shutil.copytree(released, tmp_path / "project", ignore=shutil.ignore_patterns("online")))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results" / "training.parquet"


def edit(project, old, new):
    path = project.settings.root / "features" / "features.py"
    path.write_text(path.read_text().replace(old, new))


def manifest_of(path):
    return json.loads(pq.read_schema(path).metadata[MANIFEST_KEY])


KILLED = """
import os, signal, sys, fulmen as fm

def die(progress):
    if progress.activity == sys.argv[4] and progress.rows > last[0]:
        os.kill(os.getpid(), signal.SIGKILL)
    last[0] = progress.rows

last = [0]
fm.Project(sys.argv[1]).write_backfill(sys.argv[2], sys.argv[3], features=["orders", "of_shop"], progress=die)
"""


@pytest.mark.slow
def test_a_killed_run_leaves_nothing_that_looks_whole_and_resumes(project, out, tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_BACKFILL_MEGABYTES", "0.1")
    project, rows = fm.Project(project.settings.root), tmp_path / "rows.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS), rows)
    killed = subprocess.run([sys.executable, "-c", KILLED, project.settings.root, rows, out, "writing"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    assert pq.read_table(out.parent).num_rows == 0
    # Too late for any row to see, as on a live system.
    project.ingest("orders", [order(5000)])

    report = project.write_backfill(rows, out, features=["orders", "of_shop"])

    assert (report.tasks, report.position) == (0, 1002)
    assert report.resumed_tasks > 2
    assert pq.read_table(out)["orders"].to_pylist() == ORDERS
    assert list(out.parent.iterdir()) == [out]
    assert not list((project.settings.data_dir / "scratch").iterdir())


def test_a_run_that_is_interrupted_within_a_stage_redoes_only_the_rest(project, out, monkeypatch):
    monkeypatch.setenv("FULMEN_BACKFILL_MEGABYTES", "0.1")
    project, seen = fm.Project(project.settings.root), []
    whole = project.write_backfill(ROWS, out.with_name("whole.parquet"), features=["orders"], progress=seen.append)
    counted = [progress for progress in seen if progress.total]
    assert [progress.rows for progress in counted] == sorted(progress.rows for progress in counted)
    assert (counted[-1].rows, counted[-1].total, counted[-1].seconds_left) == (1000, 1000, 0)

    def interrupt(progress):
        if progress.total and progress.rows > 300:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        project.write_backfill(ROWS, out, features=["orders"], progress=interrupt)
    project.ingest("orders", [order(-1)])
    with pytest.raises(KeyboardInterrupt):
        project.write_backfill(ROWS, out, features=["orders"], progress=interrupt)
    report = project.write_backfill(ROWS, out, features=["orders"], position=whole.position)
    assert 0 < report.tasks < report.resumed_tasks
    assert report.tasks + report.resumed_tasks == whole.tasks
    assert pq.read_table(out)["orders"].to_pylist() == ORDERS


def interrupt_writing(progress):
    if progress.activity == "writing":
        raise KeyboardInterrupt


@pytest.mark.parametrize("in_a_bucket", [False, True])
def test_an_erasure_deletes_the_unfinished_work_that_read_its_source(project, out, monkeypatch, request, in_a_bucket):
    if in_a_bucket:
        monkeypatch.setenv("FULMEN_SCRATCH_URL", url := request.getfixturevalue("s3_url").replace("/log?", "/work?"))
        system, folder = fs.FileSystem.from_uri(url)
    project, other = fm.Project(project.settings.root), out.with_name("visits.parquet")
    for path, feature in {out: "orders", other: "visits"}.items():
        with pytest.raises(KeyboardInterrupt):
            project.write_backfill(ROWS, path, features=[feature], progress=interrupt_writing)

    assert not [note for note in project.erase("orders", user=3).notes if "backfill" in note]

    assert [path.name for path in out.parent.iterdir()] == [".visits.parquet.partial"]
    if in_a_bucket:
        # Some servers go on listing a folder for a while after its last object has gone.
        left = [info.path for info in system.get_file_info(fs.FileSelector(folder, recursive=True)) if info.is_file]
        assert len({path.removeprefix(folder).split("/")[1] for path in left}) == 1
    assert project.write_backfill(ROWS, other, features=["visits"]).tasks == 0
    assert project.write_backfill(ROWS, out, features=["orders"]).resumed_tasks == 0
    assert not list((project.settings.data_dir / "scratch").iterdir())


def test_an_erasure_names_the_work_of_a_running_backfill_and_deletes_it_afterwards(project, out):
    notes = []

    def erase(progress):
        if progress.total and progress.rows and not notes:
            notes.extend(project.erase("orders", user=3).notes)

    with pytest.raises(fm.StorageError, match="erased"):
        project.write_backfill(ROWS, out, features=["orders"], progress=erase)
    assert ".training.parquet.partial. Erase again" in notes[-1]
    with FileLock(out.with_name(".training.parquet.partial") / "lock"):
        assert "Erase again" in project.erase("orders", user=3).notes[-1]
    project.erase("orders", user=3)
    assert not list(out.parent.iterdir())


def test_the_work_of_another_version_is_not_taken_over(project, out, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        project.write_backfill(ROWS, out, features=["orders"], progress=interrupt_writing)
    monkeypatch.setattr("fulmen.jobs.backfill.plan.version", lambda _: "99.0")
    assert project.write_backfill(ROWS, out, features=["orders"]).resumed_tasks == 0


def test_progress_shows_rows_rate_and_time_left():
    text = describe_progress(Progress("orders by user", 25_000, 100_000, 1000.0, 75.0))
    assert text == "25,000 of 100,000 rows, 1,000 rows/s, 0:01:15 left (orders by user)"


def test_a_strict_failure_keeps_what_is_finished(project, out):
    rows = [*ROWS[:5], ROWS[5] | {"factor": 2**62}]
    with pytest.raises(fm.NotReadyError, match="scaled is not ready for row 6: overflow"):
        project.backfill(rows, features=["orders", "scaled"], out=out)
    assert not out.exists()
    report = project.write_backfill(rows, out, features=["orders", "scaled"], strict=False)
    assert (report.tasks, report.not_ready) == (0, {"scaled": 1})
    with pytest.raises(fm.NotReadyError, match="scaled"):
        project.backfill(rows, features=["orders", "scaled"], out=out)


def test_one_more_feature_computes_only_that_column(project, out):
    project.backfill(ROWS, features=["orders", "shops"], out=out)
    features = ["of_shop", "orders", "shops"]
    report = project.write_backfill(ROWS, out, features=features)
    assert (report.computed, report.kept) == (["of_shop"], ["orders", "shops"])
    assert project.backfill(ROWS, features=features, out=out) == project.backfill(ROWS, features=features)
    assert pq.read_table(out).to_pydict() == project.backfill(ROWS, features=features).to_pydict()


def test_after_an_ingest_only_what_the_rows_could_see_is_computed_again(project, out):
    options = {"features": ["orders", "visits"], "labels": ["soon"]}
    assert project.backfill(ROWS, out=out, **options)["soon"].to_pylist()[:12] == [None] * 11 + [1]
    project.ingest("visits", [{"user": 0, "ts": at(5000)}])
    assert project.write_backfill(ROWS, out, **options).computed == []

    project.ingest("orders", [order(5000)])
    assert "soon" in project.write_backfill(ROWS, out, **options).computed
    assert pq.read_table(out)["soon"].null_count == 0

    project.ingest("orders", [order(-1, user=0)])
    report = project.write_backfill(ROWS, out, **options)
    assert (report.kept, report.position, manifest_of(out)["position"]) == (["visits"], 1004, 1004)
    assert "at log position 1,004 (it was 1,003)" in report.notes[0]
    assert pq.read_table(out)["orders"][0].as_py() == ORDERS[0] + 1


def test_a_manifest_repeats_a_run_whatever_was_ingested_or_released_since(project, out):
    first = project.backfill(ROWS, model="ranker", out=out)
    assert {name: made["version"] for name, made in manifest_of(out)["features"].items()} == {"spend": 1, "orders": 1}
    project.ingest("orders", [order(-1, user=0)])
    edit(project, 'history.sum("amount")', 'history.sum("amount") + 1')
    assert project.release("spend", accept=True).released == ["spend"]

    assert project.backfill(ROWS, model="ranker")["spend"] != first["spend"]
    assert project.backfill(ROWS, repeat=out).equals(first, check_metadata=True)
    assert project.backfill(ROWS, features=["orders"], position=1001)["orders"] == first["orders"]
    with pytest.raises(fm.InputError, match="not the rows of the run"):
        project.backfill(ROWS[::-1], repeat=out)
    assert project.write_backfill(ROWS, out, model="ranker").computed == ["spend", "orders"]


def test_another_jobs_output_is_refused_and_left_alone(project, out):
    table = project.backfill(ROWS, features=["orders", "spend"], out=out)
    before = out.read_bytes()
    for rows, features, why in [
        (ROWS[1:], ["orders", "spend"], "it has 1,000 rows, not 999"),
        ([ROWS[0] | {"factor": 2}, *ROWS[1:]], ["orders", "spend"], 'other values in "factor"'),
        (ROWS, ["orders"], r"features that are not asked for now \(spend\)"),
    ]:
        with pytest.raises(fm.InputError, match=f"another job's: .*{why}.*--overwrite"):
            project.backfill(rows, features=features, out=out)
    assert (out.read_bytes(), list(out.parent.iterdir())) == (before, [out])

    for write in (lambda: pq.write_table(table.sort_by("user"), out), lambda: out.write_text("notes")):
        write()
        with pytest.raises(fm.InputError, match="no backfill wrote it"):
            project.backfill(ROWS, features=["orders", "spend"], out=out)
    project.backfill(ROWS[:1], features=["orders"], out=out, overwrite=True)
    assert pq.read_table(out).num_rows == 1


def test_two_runs_do_not_write_one_file_at_once(project, out):
    def second_run(progress):
        if progress.activity == "writing":
            with pytest.raises(fm.InputError, match="Another backfill is writing"):
                project.backfill(ROWS, features=["orders"], out=out)
            tried.append(True)

    tried = []
    assert project.backfill(ROWS, features=["orders"], out=out, progress=second_run)["orders"].to_pylist() == ORDERS
    assert tried


def test_drafts_come_from_the_definitions_and_release_nothing(project, out):
    edit(project, 'history.sum("amount")', 'history.sum("amount") + 1')
    new = (
        'fm.feature(lambda: orders.all().count(), name="all")\nfm.feature(lambda: history.sum("amuont"), name="bad")\n'
    )
    edit(project, "fm.label", new + "fm.label")

    table = project.backfill(ROWS[:1], model="ranker", labels=["soon"], draft=True, out=out)
    assert table.select(["spend", "orders", "soon"]).to_pylist() == [{"spend": 201, "orders": 100, "soon": None}]
    assert [made["version"] for made in manifest_of(out)["features"].values()] == [None, 1, 1]
    assert project.backfill(ROWS[:1], repeat=out) == table
    assert project.backfill(ROWS[:1], features=["al*"], draft=True)["all"].to_pylist() == [1000]
    assert project.backfill(ROWS[:1], features=["spend"])["spend"].to_pylist() == [200]
    with pytest.raises(fm.NotFoundError, match='Did you mean "amount"'):
        project.backfill(ROWS, features=["bad"], draft=True)

    edit(project, "import fulmen", "import import fulmen")
    with pytest.raises(fm.DefinitionError, match="The draft of spend cannot be loaded"):
        project.backfill(ROWS, features=["spend"], draft=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"position": 5000}, "positions go from 0 to 1001"),
        ({"overwrit": True}, 'Did you mean "overwrite"'),
        ({"repeat": "nowhere.parquet"}, "no result of a backfill"),
        ({"repeat": "nowhere.parquet", "model": "ranker"}, "has its own features"),
        ({"out": "ftp://127.0.0.1/x.parquet"}, "starts with s3://"),
    ],
)
def test_bad_options_are_refused(released, options, cause):
    with pytest.raises(fm.InputError, match=cause):
        fm.Project(released).backfill(ROWS, **options)
