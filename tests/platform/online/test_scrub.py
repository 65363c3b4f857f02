"""What an erase leaves in a large online store goes by itself."""

from datetime import UTC, datetime

import pytest

from fulmen.platform import scrub
from fulmen.platform.online import lmdb
from fulmen.platform.runtime.threads import wait_until
from fulmen.platform.stores import Stores

DEFINITIONS = """
import fulmen as fm

visits = fm.events("visits", {"user": str}, time="ts", keys=["user"])
request = fm.request({"user": str})


@fm.feature
def visit_count():
    return visits.lookup(user=request.user).count()
"""
SECRET = "to be forgotten"


@pytest.fixture
def started(monkeypatch):
    """The processes that scrub a store that counts as large."""
    processes, start = [], scrub.start_detached
    monkeypatch.setattr(lmdb, "_SMALL_STORE_BYTES", 0)
    monkeypatch.setattr(scrub, "start_detached", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1])
    yield processes
    for process in processes:
        process.kill()


def has_trace(project):
    return any(SECRET.encode() in file.read_bytes() for file in project.settings.data_dir.glob("online/*/data.mdb"))


def test_the_erase_does_not_copy_a_large_store_and_a_killed_scrub_is_taken_over(make_project, started, monkeypatch):
    project = make_project(DEFINITIONS)
    project.ingest("visits", [{"user": user, "ts": datetime(2025, 1, 1, tzinfo=UTC)} for user in (SECRET, "a", "b")])
    stores, files = Stores(project.settings), list(project.settings.data_dir.glob("online/*/data.mdb"))
    monkeypatch.setattr(scrub, "DELAY_SECONDS", 600)
    assert project.erase("visits", user=SECRET).rows == project.erase("visits", user="a").rows == 1
    assert list(project.settings.data_dir.glob("online/*/data.mdb")) == files
    [first] = started
    first.kill()
    first.wait()
    assert scrub.is_scrub_due(stores)

    monkeypatch.setattr(scrub, "DELAY_SECONDS", 0)
    report = project.doctor()
    assert report.ok
    assert any("Erased rows" in note for note in report.notes)
    assert wait_until(lambda: started[1].poll() is not None, 120)
    assert not scrub.is_scrub_due(stores)
    assert not has_trace(project)
    assert not files[0].exists()
    assert project.doctor().notes == []
