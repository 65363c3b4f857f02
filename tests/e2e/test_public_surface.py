"""What users may rely on stays, and grows only on purpose."""

import pickle
import re

import pytest

import fulmen as fm
from tests.manual.pages import PAGES
from tests.public_surface import RECORD, surface
from tests.support.api import new_project, row

RECORDED = RECORD.read_text(encoding="utf-8").splitlines()


def test_the_surface_is_as_recorded():
    present = surface()
    assert [line for line in RECORDED if line not in present] == [], "Users' programs may rely on these."
    assert [line for line in present if line not in RECORDED] == [], "If wanted, run python -m tests.public_surface"


def test_the_manual_names_every_public_attribute_and_argument():
    manual = set(re.findall(r"\w+", " ".join(page.read_text(encoding="utf-8") for page in PAGES)))
    names = {name for line in RECORDED if line.startswith("fm.") for name in re.findall(r"\w+", line.split(": ")[-1])}
    assert {name for name in names if name[0].islower()} | set(fm.__all__) <= manual


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return new_project(tmp_path_factory)


def test_a_project_in_use_can_go_to_another_process(project):
    project.ingest("events", [row(7)])
    engine = pickle.loads(pickle.dumps(project)).engine()
    engine.warm()
    assert (engine.release, engine.get({"user_id": 7}, features=["count"]).to_dict()) == (1, {"count": 1})


def test_a_wrong_argument_is_named(project):
    with pytest.raises(fm.InputError, match=r'no argument "timezon"\. Did you mean "timezone"'):
        project.ingest("events", [row(8)], timezon="UTC")
    with pytest.raises(fm.InputError, match="by its name"):
        project.explain(["count"])
