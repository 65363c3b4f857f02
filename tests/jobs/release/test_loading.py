"""Definition files run in a child process: how they import each other, and how one fails alone."""

import os
import textwrap

import psutil
import pytest

import fulmen as fm


def declaring(name, before="", value="request.x + 1"):
    header = 'import fulmen as fm\nrequest = fm.request({"x": int})\n'
    return f'{header}{textwrap.dedent(before)}\nfm.feature(lambda: {value}, name="{name}")\n'


def test_files_import_each_other_in_every_spelling_and_run_once(make_project):
    project = make_project(
        {
            "shared.py": declaring("shared", 'ONE = 1\nwith open("runs", "a") as runs: runs.write("x")'),
            "a.py": declaring("a", "from shared import ONE"),
            "b.py": declaring("b", "import shared\nfrom features.shared import ONE\nassert shared.ONE == ONE"),
            "c.py": declaring("c", "import team.d\nfrom team import d, TEAM\nassert team.d is d"),
            "team/__init__.py": "TEAM = 1",
            "team/d.py": declaring("d", "from ..shared import *\nfrom . import e\nimport e as same\nassert e is same"),
            "team/e.py": declaring("e", "from shared import ONE"),
            "no-identifier.v2.py": declaring("f", "import dataclasses\n@dataclasses.dataclass\nclass A: x: 'int'"),
            ".hidden/backup.py": "raise ValueError",
        }
    )
    report = project.check()
    assert (report.released, report.rejected) == (["a", "b", "c", "d", "e", "f", "shared"], {})
    assert (project.settings.root / "runs").read_text() == "x"


def test_files_named_like_other_modules_are_loaded_and_break_nothing(make_project):
    names = ["types", "requests", "json", "fulmen", "numpy", "datetime"]
    files = {f"{name}.py": declaring(f"in_{name}", "from datetime import timedelta\nget = 7") for name in names}
    files["user.py"] = declaring(
        "user",
        """
        import json, types
        from requests import get
        from types import SimpleNamespace
        assert get == types.get == json.loads("7")
        """,
    )
    report = make_project(files).check()
    assert (report.released, report.rejected) == (sorted([*(f"in_{name}" for name in names), "user"]), {})


FAULTS = {
    "raises": ("1 / 0", "features/raises.py:3  ZeroDivisionError"),
    "syntax": ("def (:", "features/syntax.py:3  SyntaxError"),
    "missing": ("import no_such_module", "no_such_module"),
    "exits": ("import sys; sys.exit(0)", "features/exits.py:3  exits"),
    "dies": ("import os; os._exit(0)", "exited with status 0"),
    "killed": ("import os; os.kill(os.getpid(), 9)", "signal 9"),
    "hangs": ("while True: pass", "features/hangs.py:3  still running"),
    "asks": ("input()", "EOFError"),
}


def test_each_kind_of_broken_file_is_rejected_alone_with_those_that_import_it(make_project, monkeypatch):
    monkeypatch.setenv("FULMEN_LOAD_TIMEOUT", "2")
    files = {f"{name}.py": declaring(name, code) for name, (code, _) in FAULTS.items()}
    files |= {f"a_imports_{name}.py": declaring(f"after_{name}", f"import {name}") for name in FAULTS}
    files |= {"a.py": declaring("first"), "z.py": declaring("last", "import a")}
    report = make_project(files).check()

    assert report.released == ["first", "last"]
    assert len(report.rejected) == 2 * len(FAULTS)
    for name, (_, cause) in FAULTS.items():
        assert cause in report.rejected[f"features/{name}.py"]
        importer = f"features/a_imports_{name}.py"
        assert report.rejected[importer].startswith(f"{importer}:3  imports features/{name}.py")


def test_a_file_that_releases_its_own_project_is_rejected(make_project):
    report = make_project({"a.py": declaring("a", "fm.Project().release()")}).check()
    assert "cannot ingest, check or release" in report.rejected["features/a.py"]


def test_a_file_that_fails_after_declaring_ships_nothing_and_its_live_features_stay(make_project):
    project = make_project({"a.py": declaring("a")})
    project.release()
    (project.settings.root / "features/a.py").write_text(declaring("a", value="request.x + 2") + "raise ValueError")
    report = project.release()
    assert (report.released, list(report.rejected)) == ([], ["features/a.py"])
    assert project.engine().get({"x": 1}).to_dict() == {"a": 2}


def test_what_a_file_prints_or_leaves_running_does_no_harm(make_project, capfd):
    noise = """
        import os, subprocess, sys, threading, time
        print("chatter")
        os.write(1, b"[not json")
        threading.Thread(target=time.sleep, args=[60]).start()
        sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        with open("pid", "w") as file: file.write(str(sleeper.pid))
    """
    project = make_project({"a.py": declaring("a", noise)})
    assert project.check().released == ["a"]
    printed = capfd.readouterr()
    assert (printed.out, printed.err) == ("", "chatter\n[not json")
    assert has_ended(int((project.settings.root / "pid").read_text()))


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        for _ in range(100):
            if process.status() == psutil.STATUS_ZOMBIE or psutil.wait_procs([process], timeout=0.1)[0]:
                return True
    except psutil.NoSuchProcess:
        return True
    return False


def test_an_edit_of_the_same_size_and_time_is_seen(make_project):
    project = make_project({"step.py": "STEP = 1", "a.py": declaring("a", "from step import STEP", "request.x + STEP")})
    project.release()
    path = project.settings.root / "features/step.py"
    before = path.stat()
    path.write_text("STEP = 2")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.release().released == ["a"]


def test_releasing_a_file_runs_only_it_and_its_imports_and_ships_only_its_own(make_project):
    project = make_project(
        {
            "helper.py": declaring("helper", "def add(name): fm.feature(lambda: request.x * 2, name=name)"),
            "mine.py": declaring("mine", "import helper\nhelper.add('through_helper')"),
            "other.py": "open('ran', 'w').close()\nraise ValueError",
        }
    )
    report = project.release("features/mine.py")
    assert (report.released, report.rejected) == (["mine", "through_helper"], {})
    assert not (project.settings.root / "ran").exists()
    assert project.check(project.settings.root / "features/mine.py").unchanged == ["mine", "through_helper"]


def test_a_glob_reports_only_the_broken_files_that_may_hold_a_match(make_project):
    project = make_project(
        {"a.py": declaring("clicks_1d"), "b.py": declaring("clicks_7d", "1 / 0"), "c.py": declaring("spend", "1 / 0")}
    )
    report = project.check("clicks_*")
    assert (report.released, list(report.rejected)) == (["clicks_1d"], ["features/b.py"])
    assert list(project.check("spend").rejected) == ["features/c.py"]


@pytest.mark.parametrize(
    ("target", "hint"), [("clikcs", '"clicks"'), ("clicks.py", '"features/clicks.py"'), ("z*", "clicks")]
)
def test_a_target_that_matches_nothing_is_an_error_and_nothing_ships(make_project, target, hint):
    project = make_project({"clicks.py": declaring("clicks")})
    with pytest.raises(fm.NotFoundError, match=hint):
        project.release("clicks", target)
    assert not project.settings.data_dir.exists()


def test_a_load_has_the_callers_present_environment_and_nothing_of_the_last_load(make_project, monkeypatch, capfd):
    project = make_project("""
        import os, time
        import fulmen as fm

        print(os.getppid(), os.environ.get("STAGE"), os.environ.get("LEFT"), hasattr(fm, "left"), time.timezone)
        os.environ["LEFT"] = fm.left = "behind"
    """)
    monkeypatch.setenv("STAGE", "first")
    monkeypatch.setenv("TZ", "UTC0")
    project.check()
    server, *first = capfd.readouterr().err.split()
    monkeypatch.delenv("STAGE")
    monkeypatch.setenv("TZ", "EST5")
    project.check()
    assert first == ["first", "None", "False", "0"]
    assert capfd.readouterr().err.split() == [server, "None", "None", "False", "18000"]


def test_a_load_follows_a_new_python_path_and_outlives_a_dead_fork_server(make_project, monkeypatch, tmp_path, capfd):
    project = make_project("import os; print(os.getppid()); import in_house")
    assert "in_house" in project.check().rejected["features/features.py"]
    (tmp_path / "in_house.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert not project.check().rejected
    psutil.Process(int(capfd.readouterr().err.split()[-1])).kill()
    assert not project.check().rejected
