import json
import shlex
import subprocess
import sys
import textwrap
from importlib.metadata import version

import pyarrow.parquet as pq
import pytest

import fulmen as fm
from tests.manual.scenes import few_ads

DEFINITIONS = """
    import fulmen as fm

    print("a definition file may print")
    events = fm.events("events", {"user": int, "note": str}, time="ts", keys=["user"])
    mine = events.lookup(user=fm.request({"user": int}).user)

    @fm.feature
    def seen():
        "Events [bold]so far[/]."
        return mine.count()

    fm.feature(lambda: mine.last("note"), name="note")
"""


def write_project(root):
    (root / "features").mkdir()
    (root / "features/features.py").write_text(textwrap.dedent(DEFINITIONS))
    (root / "rows.csv").write_text("user,note,extra,ts\n7,[red]a[/],1,2024-01-01\n7,b,1,2024-01-03\n")
    return root


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_project(tmp_path)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("released"))
    assert fm.Project(root).release().released == ["note", "seen"]
    return root


def report(outcome):
    status, out, _ = outcome
    assert status == 0
    return json.loads(out)


def test_every_command_reports_pure_json(fulmen, root):
    assert report(fulmen("ingest", "events", "rows.csv", "--json"))["rows"] == 2
    assert report(fulmen("check", "--json"))["released"] == ["note", "seen"]
    assert report(fulmen("explain", "--json"))["features"] == 0
    assert report(fulmen("release", "se*", "--json"))["released"] == ["seen"]
    released = report(fulmen("release", "--json"))
    assert [released[key] for key in ("released", "unchanged", "held", "rejected")] == [["note"], ["seen"], [], {}]

    plan = report(fulmen("explain", "--json"))
    assert plan["features"] == 2
    assert plan["nodes"] < plan["nodes_before_merge"]
    assert report(fulmen("explain", "seen", "--json"))["name"] == "seen"

    answer = report(fulmen("get", "user=7", "--at", "2024-01-02", "-f", "seen,no*", "--json"))
    assert list(answer["features"].items()) == [("seen", 1), ("note", "[red]a[/]")]
    assert (answer["plan"], answer["at"], answer["errors"]) == (plan["plan"], "2024-01-02T00:00:00Z", {})

    (root / "ask.csv").write_text("user,at\n7,2024-01-04\n8,2024-01-04\n")
    written = report(fulmen("backfill", "ask.csv", "--time", "at", "--out", "out.parquet", "-f", "seen", "--json"))
    assert (written["rows"], written["columns"]) == (2, ["user", "at", "seen"])
    assert pq.read_table(root / "out.parquet")["seen"].to_pylist() == [2, 0]


def test_the_options_for_reading_reach_each_command_that_reads_files(fulmen, root):
    (root / "saved.csv").write_bytes(
        "user;note;ts\n1.000;é;01/02/2024 01:00\n1.000;-;02/02/2024 01:00\n".encode("cp1252")
    )
    options = ["--encoding", "cp1252", "--time-format", "day-first", "--timezone", "+01:00", "--decimal-mark", ","]
    options += ["--null-values", "?, -", "--null-values", "x", "--quoting", "none", "--epoch-unit", "s", "--json"]
    assert report(fulmen("ingest", "events", "saved.csv", *options))["rows"] == 2
    fm.Project(root).release()
    assert report(fulmen("get", "user=1000", "--json"))["features"] == {"note": None, "seen": 2}
    assert report(fulmen("get", "user=1000", "--at", "2024-02-01T00:01", "--json"))["features"]["note"] == "é"
    report(fulmen("backfill", "saved.csv", "--time", "ts", "--out", "out.parquet", "-f", "seen", *options))
    assert pq.read_table(root / "out.parquet")["seen"].to_pylist() == [0, 1]
    assert "--encoding says how to read a file" in fulmen("erase", "events", "user=1", *options[:2])[2]
    (root / "gone.csv").write_text("user\n1.000\n")
    assert report(fulmen("erase", "events", "--file", "gone.csv", *options))["rows"] == 2


def test_reports_for_people_keep_users_text_as_it_is(fulmen, root):
    assert "extra" in fulmen("ingest", "events", "rows.csv")[1]
    assert "already loaded" in fulmen("ingest", "events", "rows.csv")[1]
    assert "2 released, 0 unchanged" in fulmen("release")[1]
    assert fulmen("get", "user=7", "--at", "2024-01-02")[1] == 'note  "[red]a[/]"\nseen  1\n'
    assert "Not ready: note, seen" in fulmen("get")[1]
    assert "Events [bold]so far[/]." in fulmen("explain", "seen")[1]
    assert "2 features" in fulmen("explain")[1]


def test_rejections_exit_1_and_a_repeated_fault_is_told_once(fulmen, root):
    (root / "features/many.py").write_text(
        "import fulmen as fm\n"
        "from features import mine\n"
        "for n in range(500): fm.feature(lambda: mine.count() + n, name=f'good_{n}')\n"
        "for n in range(500): fm.feature(lambda: mine.sum('nope'), name=f'bad_{n}')\n"
        "fm.feature(lambda: 1 / 0, name='other')\n"
    )
    status, out, _ = fulmen("release")
    assert status == 1
    assert "502 released, 0 unchanged, 0 held, 501 rejected" in out
    assert "features/many.py:4  bad_0: " in out
    assert "features/many.py:5  other: " in out
    assert len(out.splitlines()) < 10


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("get user", "FIELD=VALUE"),
        ("get user=1 user=2", "twice"),
        ("get user=seven", "user"),
        ("get user=7 --at someday", "someday"),
        ("get user=7 -f sen", '"seen"'),
        ("explain sen", '"seen"'),
        ("ingest event rows.csv", '"events"'),
        ("ingest events nothing.csv", "nothing.csv"),
        ("release sen", '"seen"'),
        ("backfill rows.csv --time when --out out.parquet -f seen", "when"),
        ("init .", "already exists"),
        ("init new --example flight", '"flights"'),
        ("--project nowhere explain", "nowhere"),
        ("--project features get user=7", "not a Fulmen project"),
    ],
)
def test_bad_input_gets_one_message_and_exit_1(fulmen, released, monkeypatch, command, cause):
    monkeypatch.chdir(released)
    status, out, err = fulmen(*command.split())
    assert (status, out) == (1, "")
    assert cause in err.partition("error: ")[2]


def test_the_commands_that_init_prints_work(fulmen, tmp_path, monkeypatch):
    few_ads(monkeypatch)
    commands = [shlex.split(line) for line in report(fulmen("init", tmp_path / "new one", "--json"))["next"]]
    (_, directory), *steps, serve = commands
    assert serve == ["fulmen", "serve"]
    monkeypatch.chdir(directory)
    for _, *arguments in steps:
        outcome = report(fulmen(*arguments, "--json"))
        assert not outcome.get("errors")
    assert outcome["rows"] == pq.read_metadata("data/training_rows.parquet").num_rows


def test_the_version_is_the_installed_one(fulmen):
    assert fulmen("--version") == (0, f"fulmen {version('fulmen')}\n", "")


def test_help_loads_nothing_heavy():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "fulmen", "--help"], capture_output=True, text=True)
    assert run.returncode == 0
    assert "backfill" in run.stdout
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert imported.isdisjoint({"ray", "numba", "numpy", "pyarrow", "pandas", "sqlalchemy", "pydantic"})
