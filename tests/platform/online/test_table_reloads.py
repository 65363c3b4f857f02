"""A table with no time, whose keys get another first batch through a replaced load or an undo."""

from datetime import UTC, datetime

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
