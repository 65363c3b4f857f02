"""Releases and backfills over a source whose oldest rows have been purged."""

from datetime import UTC, datetime, timedelta

import pytest

import fulmen as fm
from fulmen.errors import StorageError
from fulmen.jobs.release import submit
from fulmen.jobs.release.sample import make_probes
from fulmen.platform.maintenance import compact_source
from fulmen.platform.stores import Stores

DEFINITIONS = """
import fulmen as fm

orders = fm.events("orders", {"user": int}, time="ts", keys=["user"], retention="10d")
history = orders.lookup(user=fm.request({"user": int}).user)

fm.feature(lambda: history.within("1d").count(), name="daily")
fm.feature(lambda: history.count(), name="kept")
"""
TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)


def days_ago(days):
    return TODAY - timedelta(days=days)


@pytest.fixture
def project(make_project):
    project = make_project(DEFINITIONS)
    project.ingest("orders", [{"user": 1, "ts": days_ago(days)} for days in range(1, 31)])
    return project


def test_only_a_window_that_still_reaches_purged_rows_is_rejected(project):
    project.compact()
    longer = DEFINITIONS.replace("10d", "20d").replace("history.count()", 'history.within("10d").count()')
    longer += 'fm.feature(lambda: history.count(), name="longer")\n'
    (project.settings.root / "features" / "features.py").write_text(longer)

    report = project.release(force=True)

    assert report.released == ["daily", "kept"]
    assert "were purged" in report.rejected["longer"]


def test_the_gates_probes_reach_no_purged_rows(project):
    project.compact()
    assert project.release().released == ["daily", "kept"]
    stores = Stores(project.settings)
    with stores.registry.read() as registry:
        probes = make_probes(stores.log, registry.sources(), [stores.plan().config("daily").output])

    engine = project.engine()
    assert {engine.get(probe.request, at=probe.at).to_dict()["kept"] for probe in probes} == {10}


@pytest.fixture
def retimed(make_project):
    """Its definitions move the time to a column in which every row is recent. That is not yet released."""
    before = "from datetime import datetime\n" + DEFINITIONS.replace(
        '{"user": int}, time', '{"user": int, "paid": datetime}, time'
    )
    project = make_project(before)
    project.ingest("orders", [{"user": 1, "ts": days_ago(days), "paid": days_ago(1)} for days in range(1, 31)])
    after = before.replace('"paid": datetime}, time="ts"', '"ts": datetime}, time="paid"')
    (project.settings.root / "features" / "features.py").write_text(after)
    return project


def test_a_purge_between_the_check_and_the_change_of_a_time_column_stops_the_change(retimed, monkeypatch):
    register = submit._register
    monkeypatch.setattr(submit, "_register", lambda *arguments: (retimed.compact(), register(*arguments)))
    with pytest.raises(fm.InputError, match="rows of orders were purged meanwhile"):
        retimed.release(force=True)
    assert Stores(retimed.settings).registered_sources()["orders"].time == "ts"


def test_no_purge_by_the_old_time_column_starts_once_the_new_one_is_registered(retimed, monkeypatch):
    stores, apply = Stores(retimed.settings), Stores.apply_schema_change
    old = stores.registered_sources()["orders"]
    monkeypatch.setattr(
        Stores, "apply_schema_change", lambda *arguments: (compact_source(stores, old, fully=True), apply(*arguments))
    )
    assert retimed.release(force=True).released == ["daily", "kept"]
    assert retimed.engine().get({"user": 1}).to_dict()["kept"] == 30


def test_a_purge_during_a_backfill_gives_no_value_from_what_is_left(project):
    def purge(progress):
        if progress.activity == "orders by user":
            project.compact()

    rows = [{"user": 1, "ts": days_ago(15)}]
    with pytest.raises(StorageError, match="purged while the backfill read them"):
        project.backfill(rows, features=["kept"], draft=True, progress=purge)
    with pytest.raises(fm.NotReadyError, match="were purged"):
        project.backfill(rows, features=["kept"], draft=True)
