"""Replaced loads, undos and online retentions, as the requests of a project see them."""

from datetime import UTC, datetime, timedelta

import pytest

from fulmen.platform.online import sync

DEFINITIONS = """
import fulmen as fm

plans = fm.table("plans", {"user": int, "plan": str}, key="user")
request = fm.request({"user": int})


@fm.feature
def plan():
    return plans.lookup(user=request.user).plan
"""
LONG_AGO, SPRING, SUMMER = (datetime(2020, month, 1, tzinfo=UTC) for month in (1, 4, 7))


@pytest.fixture
def project(make_project, monkeypatch):
    project = make_project(DEFINITIONS)
    project.release()
    project.engine()
    monkeypatch.setattr(sync, "rebuild", None)
    return project


def plans(project, at):
    assert project.doctor().problems == []
    engine = project.engine()
    return [engine.get({"user": user}, at=at).to_dict()["plan"] for user in (1, 2)]


def test_a_file_that_is_read_again_stays_its_keys_first_batch(project, tmp_path):
    export = tmp_path / "plans.csv"
    export.write_text("user,plan\n1,NA\n2,free\n")
    project.ingest("plans", export, null_values=[])
    project.ingest("plans", [{"user": 1, "plan": "gold"}])
    assert plans(project, LONG_AGO) == ["NA", "free"]
    assert project.ingest("plans", export, null_values=["NA"]).rows == 2
    assert (plans(project, LONG_AGO), plans(project, None)) == ([None, "free"], ["gold", "free"])


def test_after_an_undo_a_batch_with_no_as_of_comes_before_one_that_has_it(project):
    first = project.ingest("plans", [{"user": 1, "plan": "free"}], as_of=SPRING)
    project.ingest("plans", [{"user": 1, "plan": "silver"}])
    project.ingest("plans", [{"user": 1, "plan": "gold"}, {"user": 2, "plan": "gold"}], as_of=SPRING)
    assert (plans(project, LONG_AGO), plans(project, None)) == ([None, None], ["silver", "gold"])
    project.undo("plans", first.batch)
    assert (plans(project, LONG_AGO), plans(project, SUMMER)) == (["silver", None], ["gold", "gold"])
    assert plans(project, None) == ["gold", "gold"]


RETAINED = """
import fulmen as fm

orders = fm.events("orders", {"user": int}, time="ts", keys=["user"], online_retention="10d")
limits = fm.table("limits", {"user": int, "limit": int}, key="user", time="ts", online_retention="10d")
request = fm.request({"user": int})
fm.feature(lambda: orders.lookup(user=request.user).within("10d").count(), name="orders_10d")
fm.feature(lambda: orders.lookup(user=request.user).within("1d").count(), name="orders_1d")
fm.feature(lambda: limits.lookup(user=request.user).limit, name="limit")
"""


def test_only_what_needs_rows_past_the_online_retention_is_not_ready(make_project):
    def day(number):
        return LONG_AGO + timedelta(days=number)

    project = make_project(RETAINED)
    project.release()
    project.ingest("orders", [{"user": 1, "ts": day(number)} for number in range(41)])
    project.ingest("limits", [{"user": 1, "limit": number, "ts": day(number)} for number in (0, 5, 40)])
    now, earlier, long_ago = (project.engine().get({"user": 1}, at=day(number)) for number in (40, 35, 3))
    assert now.to_dict() == {"orders_10d": 10, "orders_1d": 1, "limit": 5}
    assert set(earlier.errors) == {"orders_10d"}
    assert set(long_ago.errors) == {"orders_10d", "orders_1d", "limit"}
    assert all("online_retention" in cause and "2020-01-30" in cause for cause in long_ago.errors.values())
    assert project.backfill([{"user": 1, "ts": day(3)}]).to_pylist()[0]["orders_10d"] == 3
