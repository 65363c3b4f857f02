"""Lists, maps, vectors and all(), from a release to each way of reading an answer."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

import fulmen as fm
from fulmen.platform.stores import Stores
from fulmen.serve.encoding import decode_dense, dense_headers
from tests.support.servers import fulmen_serve

SOURCES = """
import fulmen as fm

columns = {"user": int, "ad": int, "price": float, "won": bool, "tag": str, "look": fm.vector(2)}
events = fm.events("events", columns, time="ts", keys=["user"])
request = fm.request({"user": int, "taste": fm.vector(2)})
history = events.lookup(user=request.user)
"""
FEATURES = """
for column in ("ad", "price", "won", "tag", "ts"):
    fm.feature(lambda: history.counts_by(column), name=f"by_{column}")
fm.feature(lambda: history.last_n("ts", 1), name="times")
fm.feature(lambda: history.mean("look"), name="look")
fm.feature(lambda: history.mean("look").dot(request.taste), name="liking")
"""
NOON, NOON_TEXT = datetime(2026, 1, 1, 12, tzinfo=UTC), "2026-01-01T12:00:00Z"
ROWS = [
    {"user": 1, "ad": 7, "price": 0.5, "won": True, "tag": "é", "look": [1, 0], "ts": NOON},
    {"user": 1, "ad": 7, "price": None, "won": False, "tag": "", "look": [0, 3], "ts": NOON},
    {"user": None, "ad": 8, "price": 2.5, "won": False, "tag": "a", "look": None, "ts": NOON},
]
REQUEST, AT = {"user": 1, "taste": [2, 2]}, "2026-01-02"
EXPECTED = {
    "by_ad": {7: 2},
    "by_price": {0.5: 1},
    "by_tag": {"": 1, "é": 1},
    "by_ts": {NOON: 2},
    "by_won": {False: 1, True: 1},
    "liking": 4.0,
    "look": [0.5, 1.5],
    "times": [NOON],
}


def as_json():
    keys = {"by_ad": {"7": 2}, "by_price": {"0.5": 1}, "by_won": {"false": 1, "true": 1}}
    return EXPECTED | keys | {"by_ts": {NOON_TEXT: 2}, "times": [NOON_TEXT]}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("composite")
    (root / "features").mkdir()
    (root / "features" / "features.py").write_text(SOURCES + FEATURES)
    project = fm.Project(root)
    project.ingest("events", ROWS)
    assert project.release().rejected == {}
    return project


def test_in_python_a_map_is_a_dict(project):
    result = project.engine().get(REQUEST, at=AT)
    assert result.to_dict() == EXPECTED
    with pytest.raises(fm.InputError, match=r'"by_ad" is map\[int\]'):
        result.to_numpy()
    backfilled = project.backfill([REQUEST | {"at": AT}], time="at").select(list(EXPECTED))
    assert backfilled.to_pylist(maps_as_pydicts="strict") == [EXPECTED]


def test_over_http_a_map_is_an_object_whatever_its_keys(project):
    with fulmen_serve(project.settings.root, "--no-ray") as command:
        post, query = command.client.post, {"request": REQUEST, "at": AT}
        assert post("/v1/features", json=query).json()["features"] == as_json()
        assert decode_dense(post("/v1/features", json=query, headers=dense_headers()).content).to_dict() == EXPECTED
        refused = post("/v1/features", json={"request": REQUEST | {"taste": [1]}})
        assert refused.status_code == 422
        assert "taste" in refused.text


def test_on_the_command_line(project):
    command = [sys.executable, "-m", "fulmen", "--project", project.settings.root, "get", "user=1", "taste=[2,2]"]
    printed = subprocess.check_output([*command, "--at", AT, "--json"])
    assert json.loads(printed)["features"] == as_json()
    assert f'{{"{NOON_TEXT}": 2}}'.encode() in subprocess.check_output([*command, "--at", AT])


def test_the_index_of_all_is_built_by_the_release_that_needs_it(make_project):
    definitions = 'fm.feature(history.count, name="own")\nfm.feature(lambda: events.all().mean("price"), name="prior")'
    project = make_project(SOURCES + definitions)
    project.ingest("events", ROWS)

    def keys():
        with Stores(project.settings).registry.read() as registry:
            return registry.sources()["events"].keys

    assert project.release("own").released == ["own"]
    project.check()
    assert keys() == (("user",),)
    assert project.release().released == ["prior"]
    assert keys() == ((), ("user",))

    engine = project.engine()
    assert engine.get({}, at=AT, features=["prior"]).to_dict() == {"prior": 1.5}
    project.ingest("events", [{"user": 2, "price": 6.0, "ts": "2025-01-01"}])
    assert engine.get({}, at=AT, features=["prior"]).to_dict() == {"prior": 3.0}
    rows = [{"at": at} for at in ("2024-01-01", NOON_TEXT, AT)]
    assert project.backfill(rows, time="at", features=["prior"])["prior"].to_pylist() == [None, 6.0, 3.0]
