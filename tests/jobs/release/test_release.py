"""Each feature gets its own verdict, against the registry's versions, sources and request fields."""

import gc
import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import pytest

import fulmen as fm
from fulmen.jobs.release import hosts, worker
from fulmen.planner.config import collector_paused
from fulmen.platform.engine import Engine
from fulmen.platform.runtime.executor import DaemonThreads
from fulmen.platform.stores import Stores
from tests.support import queues

ROWS = [
    {"user": 1, "ad": 5, "price": 2.0, "ts": "2024-01-01T00:00:00"},
    {"user": 2, "ad": 5, "price": 3.0, "ts": "2024-01-02T00:00:00"},
]
COLUMNS = '{"user": int, "ad": int, "price": float}'


def definitions(*, columns=COLUMNS, time="ts", keys=("user",), user="int", **features):
    """A file whose source is on line 2, its request on line 3, and its features from line 5."""
    return "\n".join(
        [
            "import fulmen as fm",
            f'events = fm.events("events", {columns}, time="{time}", keys={list(keys)})',
            f'request = fm.request({{"user": {user}, "ad": int}})',
            "def mine(): return events.lookup(user=request.user)",
            *(f'fm.feature(lambda: {body}, name="{name}")' for name, body in features.items()),
        ]
    )


def write(project, file, text):
    (project.settings.root / "features" / file).write_text(text)


def values(project):
    result = project.engine().get({"user": 1, "ad": 5})
    assert result.errors == {}
    return result.to_dict()


def registered(project):
    with Stores(project.settings).registry.read() as registry:
        return registry.sources()


def stored(project):
    return {path: path.read_bytes() for path in project.settings.root.rglob("*") if path.is_file()}


def test_of_seven_features_with_two_broken_five_ship_and_both_faults_are_told(make_project):
    good = {f"good_{number}": f"mine().count() + {number}" for number in range(5)}
    project = make_project({"ctr.py": definitions(typo='mine().sum("pric")', **good, crash="1 / 0")})
    before = stored(project)
    checked = project.check()
    assert stored(project) == before

    report = project.release()
    assert (report.released, report.release, report.sources) == (list(good), 1, ["events"])
    assert report.rejected.keys() == {"typo", "crash"}
    assert report.rejected["typo"] == 'features/ctr.py:5  typo: events has no column "pric". Did you mean "price"?'
    assert report.rejected["crash"].startswith("features/ctr.py:11  crash: ZeroDivisionError")
    assert checked.to_dict() == report.to_dict() | {"release": None}
    assert values(project) == {name: number for number, name in enumerate(good)}

    before = stored(project)
    again = project.release()
    assert (again.released, again.unchanged, again.release) == ([], list(good), None)
    assert stored(project) == before


def test_breaking_or_deleting_a_definition_leaves_it_live(make_project):
    project = make_project({"a.py": definitions(broken="request.user + 1", deleted="request.user + 2")})
    project.release()
    write(project, "a.py", definitions(broken="request.nope", new="request.user + 3"))
    report = project.release()
    assert (report.released, list(report.rejected)) == (["new"], ["broken"])
    (project.settings.root / "features/a.py").unlink()
    assert project.release().rejected == {}
    assert values(project) == {"broken": 2, "deleted": 3, "new": 4}


def test_a_live_config_that_does_not_load_is_left_out_with_a_warning(make_project, caplog):
    project = make_project({"a.py": definitions(damaged="request.user + 1", sound="request.user + 2")})
    project.release()
    with closing(sqlite3.connect(project.settings.data_dir / "registry.sqlite")) as connection, connection:
        connection.execute("UPDATE versions SET config = '{' WHERE name = 'damaged'")
    assert values(project) == {"sound": 3}
    assert "damaged is left out" in caplog.text


def test_a_replaced_definition_is_held_unless_forced(make_project):
    project = make_project({"a.py": definitions(a="request.user + 1")})
    project.release()
    write(project, "a.py", definitions(a="request.user + 2"))
    project.release()
    write(project, "a.py", definitions(a="request.user + 1, owner='someone new'"))
    report = project.release()
    assert (report.held, report.released, report.rejected) == (["a"], [], {})
    assert values(project) == {"a": 3}
    assert project.release(force=True).released == ["a"]
    assert values(project) == {"a": 2}


def test_a_change_of_owner_ships_and_a_stale_one_is_held(make_project):
    project = make_project({"a.py": definitions(a="request.user + 1")})
    project.release()
    write(project, "a.py", definitions(a="request.user + 1, owner='ranking'"))
    assert project.release().released == ["a"]
    write(project, "a.py", definitions(a="request.user + 1"))
    assert project.release().held == ["a"]


def test_a_name_declared_twice(make_project):
    project = make_project(
        {
            "a.py": definitions(clicks="mine().count()", same="request.user + 1"),
            "b.py": definitions(same="request.user + 1", clicks='mine().sum("price")'),
        }
    )
    report = project.release()
    assert (report.released, list(report.rejected)) == (["same"], ["clicks"])
    assert "at features/a.py:5 and at features/b.py:6" in report.rejected["clicks"]


def test_one_file_alone_cannot_take_over_a_name_from_another(make_project):
    project = make_project({"a.py": definitions(clicks="mine().count()")})
    project.release()
    write(project, "b.py", definitions(clicks='mine().sum("price")'))
    assert "features/a.py:5" in project.release("features/b.py").rejected["clicks"]
    write(project, "a.py", "")
    assert project.release("features/a.py", "features/b.py").released == ["clicks"]


def test_declarations_that_differ_without_conflict_are_one_source(make_project):
    project = make_project(
        {
            "a.py": definitions(spend='mine().sum("price")'),
            "b.py": definitions(columns='{"ad": int}', keys=["ad"], shown="events.lookup(ad=request.ad).count()"),
        }
    )
    assert project.release().rejected == {}
    project.ingest("events", ROWS)
    assert values(project) == {"shown": 2, "spend": 2.0}


def test_declarations_that_conflict_reject_only_what_reads_the_column(make_project):
    project = make_project(
        {
            "a.py": definitions(a_spend='mine().sum("price")', a_count="mine().count()"),
            "b.py": definitions(columns=COLUMNS.replace("float", "int"), b_spend='mine().sum("price")'),
        }
    )
    report = project.release()
    assert (report.released, list(report.rejected)) == (["a_count"], ["a_spend", "b_spend"])
    assert all("features/a.py:2" in reason and "features/b.py:2" in reason for reason in report.rejected.values())
    with pytest.raises(fm.DefinitionError, match=r"features/b\.py:2"):
        project.ingest("events", ROWS)

    # Neither type was registered, so either can still win.
    write(project, "b.py", definitions(b_spend='mine().sum("price")'))
    assert project.release().released == ["a_spend", "b_spend"]


def test_a_newcomer_that_conflicts_with_a_registered_source_loses_alone(make_project):
    project = make_project({"old.py": definitions(old="mine().count()")})
    project.release()
    write(project, "old.py", definitions(old="mine().count()", spend='mine().sum("price")'))
    write(project, "new.py", definitions(time="when", new="mine().count()"))
    report = project.release()
    assert (report.released, report.unchanged, list(report.rejected)) == (["spend"], ["old"], ["new"])
    assert all(part in report.rejected["new"] for part in ("features/new.py:2", "features/old.py:2", "new name"))
    assert project.ingest("events", ROWS).rows == 2


def test_a_changed_type_is_refused_whether_or_not_a_feature_reads_it(make_project):
    project = make_project({"a.py": definitions(count="mine().count()")})
    project.release()
    project.ingest("events", ROWS)
    source = registered(project)
    as_int = COLUMNS.replace("float", "int")
    write(project, "a.py", definitions(columns=as_int, count="mine().count()"))
    report = project.release()
    assert report.unchanged == ["count"]
    assert "registered as float" in report.rejected["features/a.py"]
    write(project, "a.py", definitions(columns=as_int, spend='mine().sum("price")'))
    assert "cast()" in project.release().rejected["spend"]
    with pytest.raises(fm.DefinitionError, match="registered as float"):
        project.ingest("events", ROWS)
    assert registered(project) == source


def test_a_new_key_and_column_reach_rows_already_stored(make_project):
    project = make_project({"a.py": definitions(count="mine().count()")})
    project.ingest("events", ROWS)
    project.release()
    wider = definitions(
        columns=COLUMNS.replace("}", ', "dwell": float}'),
        keys=["user", "ad"],
        by_ad='events.lookup(ad=request.ad).sum("price")',
        dwell='mine().max("dwell")',
    )
    write(project, "a.py", wider)
    assert project.release().sources == ["events"]

    # Not through Project.engine, which would index the key itself.
    stores = Stores(project.settings)
    result = Engine(stores.plan(), stores.online).get({"user": 1, "ad": 5})
    assert (result.to_dict(), result.errors) == ({"by_ad": 5.0, "count": 1, "dwell": None}, {})


def test_a_narrower_declaration_takes_nothing_from_live_features(make_project):
    project = make_project({"a.py": definitions(keys=["ad"], spend='events.lookup(ad=request.ad).sum("price")')})
    project.release()
    write(project, "a.py", definitions(columns='{"user": int}', count="mine().count()"))
    assert project.release().released == ["count"]
    project.ingest("events", ROWS)
    assert values(project) == {"count": 1, "spend": 5.0}

    # What is no longer declared is no longer required either.
    path = project.settings.root / "narrow.csv"
    path.write_text("user,ts\n1,2024-01-03\n")
    assert project.ingest("events", path).absent_columns == ["ad", "price"]
    assert values(project) == {"count": 2, "spend": 5.0}


def test_a_request_field_keeps_its_type(make_project):
    files = {"b.py": definitions(first="request.user + 1"), "c.py": definitions(user="float", later="request.user + 1")}
    project = make_project(files)
    report = project.release()
    assert (report.released, list(report.rejected)) == (["first"], ["later"])

    write(project, "a.py", definitions(user="str", newcomer="request.user", bystander="request.ad"))
    report = project.release("features/a.py")
    assert (report.released, list(report.rejected)) == (["bystander"], ["newcomer"])
    assert "str at features/a.py:3, but it is already int, from features/b.py:3" in report.rejected["newcomer"]


@pytest.mark.slow
def test_processes_that_release_at_once_lose_nothing(make_project):
    teams = range(4)
    files = {
        f"team{team}.py": definitions(
            columns=f'{{"user": int, "own{team}": int}}', **{f"f{team}": f'mine().sum("own{team}")'}
        )
        # Each process waits here for the others, so that they all come to the registry together.
        + f"\nimport glob, time\nopen('{team}.ready', 'w').close()"
        + f"\nwhile len(glob.glob('*.ready')) < {len(teams)}: time.sleep(0.01)"
        for team in teams
    }
    project = make_project(files)
    command = [sys.executable, "-m", "fulmen", "--project", project.settings.root, "release", "--json"]
    processes = [subprocess.Popen([*command, f"features/{file}"], stdout=subprocess.PIPE) for file in files]
    reports = [json.loads(process.communicate()[0]) for process in processes]
    assert sorted(report["release"] for report in reports) == [1, 2, 3, 4]
    assert values(project) == {f"f{team}": 0 for team in teams}
    assert registered(project)["events"].columns.keys() == {"user", *(f"own{team}" for team in teams)}


def test_ingest_registers_a_source_on_first_use_though_other_files_are_broken(make_project):
    project = make_project({"a.py": definitions(), "bad.py": "raise ValueError('events')"})
    with pytest.raises(fm.InputError):
        project.ingest("events", [{**ROWS[0], "price": "dear"}])
    assert registered(project) == {}
    assert project.ingest("events", ROWS).rows == 2
    assert list(registered(project)) == ["events"]

    (project.settings.root / "features/a.py").unlink()
    assert project.ingest("events", ROWS).rows == 2
    with pytest.raises(fm.NotFoundError, match=r'Did you mean "events"\?(.|\n)*features/bad\.py:1'):
        project.ingest("event", ROWS)


def test_ingest_runs_definitions_again_only_when_a_file_changes(make_project):
    counting = "\nwith open('runs', 'a') as runs: runs.write('x')"
    computed_name = definitions().replace('"events"', '"EVENTS".lower()')
    project = make_project({"a.py": computed_name + counting})
    for _ in range(3):
        assert list(project.ingest("events", [{**ROWS[0], "dwell": 1.0}]).ignored_columns) == ["dwell"]
    assert (project.settings.root / "runs").read_text() == "x"

    write(project, "a.py", definitions(columns=COLUMNS.replace("}", ', "dwell": float}')))
    assert list(project.ingest("events", [{**ROWS[0], "dwell": 1.0}]).ignored_columns) == []


def test_a_folder_that_is_no_project_is_refused_and_left_empty(tmp_path):
    project = fm.Project(tmp_path)
    for call in (project.check, project.release, project.engine, project.explain):
        with pytest.raises(fm.InputError, match="not a Fulmen project"):
            call()
    with pytest.raises(fm.InputError, match="not a folder"):
        fm.Project(tmp_path / "nowhere")
    assert list(tmp_path.iterdir()) == []


def test_a_backfill_of_nothing_is_an_error(make_project):
    project = make_project(definitions())
    with pytest.raises(fm.NotFoundError, match="ranker"):
        project.backfill(ROWS, time="ts", model="ranker")
    with pytest.raises(fm.NotFoundError, match="No feature is live"):
        project.backfill(ROWS, time="ts")


def test_a_pause_that_begins_as_another_ends_leaves_the_collector_on(monkeypatch):
    first, is_enabled = collector_paused(), gc.isenabled

    def look_as_the_first_ends():
        seen = is_enabled()
        first.__exit__(None, None, None)
        return seen

    first.__enter__()
    monkeypatch.setattr(gc, "isenabled", look_as_the_first_ends)
    with collector_paused():
        pass
    assert is_enabled()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_pause_has_its_collector_on():
    with collector_paused():
        if not (child := os.fork()):
            os._exit(0 if gc.isenabled() else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_server_resumes_the_queue_in_one_thread_through_a_lock_and_a_slow_check(make_project, monkeypatch):
    slow = queues.model("slow", ["read"], queues.WAITING_CHECK, check="check")
    project = make_project({"a.py": queues.features(read=queues.SPEND), "m.py": slow})
    project.release()
    queues.submit(project, a=queues.features(read=f"{queues.SPEND} + 1"))
    root, looks, needs_worker = project.settings.root, [], worker.needs_worker

    def look(registry, grace=0):
        looks.append(threading.get_ident())
        return needs_worker(registry, grace=0)

    monkeypatch.setattr(worker, "_FULL_POLL_SECONDS", 0.02)
    monkeypatch.setattr(hosts, "_RESUME_POLL_SECONDS", 0.02)
    for module in (hosts, worker):
        monkeypatch.setattr(module, "needs_worker", look)
    with ExitStack() as server:
        server.callback((root / "go").touch)
        with Stores(project.settings).registry.write():
            server.enter_context(hosts.hosting_workers(project.settings, DaemonThreads(), takes_commands=False))
            queues.wait_until(lambda: looks)
            threading.Event().wait(0.3)
            assert len(set(looks)) == 1
            # One look found the work, and the worker that it started took one more.
            assert len(looks) <= 2
        queues.wait_until((root / "began").exists)
        queues.submit(project, b=queues.features(other=queues.SPEND))
        queues.wait_until(lambda: queues.states(project, "other") == ["live"])
        assert queues.states(project, "read") == ["live", "model checks"]
        (root / "go").touch()
        queues.wait_until(lambda: queues.states(project, "read") == ["live", "live"])
