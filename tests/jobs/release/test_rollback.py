"""Rolling back and retiring, and plans that follow releases without being built anew."""

import json

import pytest

import fulmen as fm
from fulmen.platform.stores import Stores
from tests.support.queues import HEADER, features, model, ship, states, values, write


def plus(number):
    return f"request.user + {number}"


def test_rolling_back_goes_back_each_time_and_holds_the_definition(make_project):
    project = make_project({"a.py": HEADER})
    for number in (1, 2, 3):
        ship(project, a=features(a=plus(number)))
    assert [project.rollback("a").versions for _ in range(2)] == [{"a": 2}, {"a": 1}]
    assert (project.release().held, values(project)) == (["a"], {"a": 3})
    assert states(project, "a") == ["live", "live", "rolled back", "rolled back", "live"]
    assert project.rollback("a", to=1).unchanged == ["a"]

    before = project.status()
    for arguments, error, words in [
        ({"name": "a"}, fm.InputError, "no earlier version"),
        ({"name": "a", "to": 4}, fm.NotFoundError, "its last is 3"),
        ({"name": "a", "to": 0}, fm.InputError, "from 1"),
        ({"name": "aa"}, fm.NotFoundError, 'Did you mean "a"'),
        ({"name": 3}, fm.InputError, "by its name"),
        ({"release": 99}, fm.NotFoundError, "no release 99"),
        ({"name": "a", "release": 1}, fm.InputError, "either"),
        ({}, fm.InputError, "either"),
    ]:
        with pytest.raises(error, match=words):
            project.rollback(**arguments)
    assert project.status() == before

    assert project.release(force=True).versions == {"a": 4}
    assert project.rollback("a").versions == {"a": 1}
    project.rollback("a", to=2)
    assert values(project) == {"a": 4}


def test_a_release_is_reverted_together_but_for_what_has_changed_since(make_project):
    project = make_project({"a.py": features(a=plus(1), b=plus(1), c=plus(1))})
    project.release()
    number = ship(project, a=features(a=plus(2), b=plus(2), c=plus(2), new=plus(2))).release
    ship(project, a=features(c=plus(3)))
    report = project.rollback("a")
    assert (report.same_change, report.same_change_release) == (["b", "new"], number)
    report = project.rollback(release=number)
    assert (report.versions, report.unchanged, list(report.rejected)) == ({"b": 1, "new": None}, ["a"], ["c"])
    assert values(project) == {"a": 3, "b": 3, "c": 5}


def test_nothing_takes_a_column_or_its_type_from_a_model(make_project):
    project = make_project({"a.py": features(a="request.user / 2")})
    project.release()
    ship(project, a=features(a=plus(1), b=plus(2)), m=model("ranker", ["a", "b@1"]))
    for name in "ab":
        with pytest.raises(fm.InputError, match="the model ranker reads it"):
            project.retire(name)
    with pytest.raises(fm.InputError, match="from int to float"):
        project.rollback("a")

    assert project.retire("ranker").versions == {"ranker": None}
    with pytest.raises(fm.NotFoundError):
        values(project, model="ranker@1")
    project.retire("a")
    assert (project.release().held, project.retire("a").unchanged, values(project)) == (
        ["a", "ranker"],
        ["a"],
        {"b": 4},
    )
    project.rollback("ranker")
    assert values(project, model="ranker") == {"a": 3, "b@1": 4}

    project.rollback("a")
    number = ship(project, b=features(c=plus(3)), m=model("ranker", ["c"])).release
    assert project.rollback(release=number).versions == {"c": None, "ranker": 1}


def test_an_engine_loads_only_what_differs_and_forgets_what_has_left(make_project):
    def chain(turn):
        return f"sum(request.user * ({turn} * 1000 + step) for step in range(300))"

    project = make_project({"a.py": features(kept=plus(1), gone=plus(2)), "b.py": features(changing=chain(0))})
    stores = Stores(project.settings)
    first = project.release().release
    engine = oldest = stores.engine()
    project.retire("gone")
    sizes = []
    for turn in range(1, 5):
        ship(project, b=features(changing=chain(turn)))
        engine = stores.engine(previous=engine)
        assert engine.plan.configs["kept"] is oldest.plan.configs["kept"]
        sizes.append(len(engine.plan.archive.loader._loader))
    fresh = stores.engine()
    assert (engine.release, engine.plan.id) == (fresh.release, fresh.plan.id)
    assert engine.plan.nodes_before_merge == fresh.plan.nodes_before_merge
    assert max(sizes) < 3 * fresh.plan.node_count
    assert stores.engine(first, engine).plan.id == oldest.plan.id


def test_the_commands(make_project, fulmen):
    project = make_project({"a.py": features(a=plus(1), b=plus(1)), "m.py": model("ranker", ["b", "a"])})
    project.release()
    write(project, a=features(a=plus(2), b=plus(2)))

    def run(*arguments, status=0):
        ended, stdout, stderr = fulmen("--project", project.settings.root, *arguments)
        assert (ended, "Traceback" in stderr) == (status, False), stderr
        return stdout + stderr

    checked = run("check", "--priority", "1")
    assert "2 new nodes, and 1 shared" in checked
    assert "Touches the model ranker: a, b" in checked
    number = project.release().release
    assert f"fulmen rollback --release {number}" in run("rollback", "a", "--to", "1")
    assert json.loads(run("rollback", "--release", str(number), "--json"))["versions"] == {"b": 1}
    assert list(json.loads(run("get", "user=2", "--model", "ranker", "--json"))["features"]) == ["b", "a"]
    assert "ranker" in run("retire", "a", status=1)
    assert "rolled back" in run("history", "a")
