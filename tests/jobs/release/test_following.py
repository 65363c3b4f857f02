"""Servers without Ray follow releases through the same gate, and commands find them."""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import fulmen as fm
from fulmen.platform.replicas import listening, running_servers
from fulmen.platform.runtime.executor import LostError
from fulmen.platform.runtime.process import temp_root
from fulmen.serve.replica import Replica
from fulmen.serve.schemas import Query
from tests.support.rollouts import SOURCES, command, define, releases_held
from tests.support.servers import FULMEN, PATIENCE, fulmen_serve, wait_until

RANKER = "import fulmen as fm; fm.model('ranker', features=['total', 'count'])"


def start_project(root):
    (root / "features").mkdir()
    (root / "features" / "sources.py").write_text(SOURCES)
    (root / "features" / "ranker.py").write_text(RANKER)
    # With no sample run, faults get as far as the gate.
    (root / "fulmen.toml").write_text("lease_seconds = 2\nsample_size = 0\n")
    define(root, "base", count="history.count()", total="history.sum('amount')", square="request.bid * request.bid")
    project = fm.Project(root)
    project.ingest("events", [{"user_id": 7, "amount": 5, "ts": "2024-01-01"}])
    assert not project.release().rejected
    return project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return start_project(tmp_path_factory.mktemp("following"))


@pytest.fixture(scope="module")
def root(project):
    return project.settings.root


@pytest.fixture(scope="module")
def client(root):
    with fulmen_serve(root, "--no-ray") as server:
        yield server.client


def ask(client, request=None, times=1, **fields):
    for _ in range(times):
        response = client.post("/v1/features", json={"request": request or {"user_id": 7}, **fields})
    return response.json()


def test_a_release_is_live_when_the_command_returns(project, root, client):
    for number in (1, 2):
        report = project.release(define(root, "shifted", shifted=f"history.count() + {number}"))
        assert ask(client, features=["shifted"])["features"] == {"shifted": 1 + number}
        assert client.get("/v1/plan").json()["release"] == report.release
    assert ask(client, features=["shifted@1", "shifted"])["features"] == {"shifted@1": 2, "shifted": 3}
    (replica,) = project.status()["replicas"]
    assert (replica["release"], replica["plan"]) == (report.release, client.get("/healthz").json()["plan"])


def test_the_routes_describe_what_is_live(client):
    assert list(ask(client, model="ranker")["features"].items()) == [("total", 5), ("count", 1)]
    assert client.get("/v1/models/ranker").json()["features"] == ["total", "count"]
    feature = client.get("/v1/features/total").json()
    assert (feature["live"], feature["type"], feature["models"]) == (1, "int", ["ranker"])
    releases = client.get("/v1/releases").json()
    assert (releases["release"], releases["queue"]) == (client.get("/v1/plan").json()["release"], [])
    for path, nearest in [("/v1/features/totl", "total"), ("/v1/models/rankr", "ranker")]:
        response = client.get(path)
        assert response.status_code == 404
        assert f'Did you mean "{nearest}"' in response.json()["detail"]


def test_a_fault_of_the_old_plan_or_a_field_not_yet_sent_blames_no_feature(project, root, client):
    assert "square" in ask(client, {"user_id": 7, "bid": 2**40}, times=32)["errors"]
    file = define(root, "innocent", square_up="request.bid * request.bid + 1", on_phone="request.device == 'phone'")
    assert project.release(file).released == ["on_phone", "square_up"]


def test_a_stray_request_rejects_nothing_but_many_do(project, root, client):
    ask(client, {"user_id": 7, "bid": 1}, times=32)
    ask(client, {"user_id": 7, "bid": 4}, times=2)
    assert project.release(define(root, "big", big="request.bid * 2**62")).released == ["big"]

    ask(client, {"user_id": 7, "bid": 1}, times=32)
    ask(client, {"user_id": 7, "bid": 4}, times=10)
    report = project.release(define(root, "base", count="history.count()", square="request.bid * 2**61"))
    assert "10 of 32" in report.rejected["square"]
    assert ask(client, {"bid": 4}, features=["square"])["features"] == {"square": 16}


def test_a_feature_that_slows_requests_is_found_and_rejected(project, root, client):
    file = define(root, "slow", quick="history.count() * 2")
    with (root / file).open("a") as definitions:
        definitions.write(
            "\n@fm.udf(returns=int)\ndef dawdle(values):\n    import time\n    time.sleep(0.1)\n    return values\n"
            "fm.feature(lambda: dawdle(history.count()), name='slow')"
        )
    ask(client, times=32)
    report = project.release(file)
    assert report.released == ["quick"]
    assert "gate_latency_ms" in report.rejected["slow"]


def test_the_server_resumes_the_queue_when_the_command_that_coordinates_is_killed(root, client):
    file = define(root, "orphan", orphan="history.count() + 10")
    with subprocess.Popen(["env", "FULMEN_GATE_SECONDS=600", *FULMEN, "--project", root, "release", file]) as releasing:
        wait_until(lambda: "orphan" in client.get("/v1/plan").json()["types"] or releasing.poll() is not None)
        (proposed,) = releases_held(root)
        releasing.kill()
    wait_until(lambda: client.get("/v1/features/orphan").is_success)
    committed = client.get("/v1/releases").json()["release"]
    assert committed > proposed
    wait_until(lambda: releases_held(root) == [committed])
    assert ask(client, features=["orphan"])["features"] == {"orphan": 11}


def test_the_server_finishes_a_release_that_was_not_waited_for(root, client):
    command(root, "release", define(root, "later", later="history.count() + 20"), "--no-wait")
    wait_until(lambda: client.get("/v1/features/later").is_success)
    assert ask(client, features=["later"])["features"] == {"later": 21}


def test_a_second_server_has_a_plan_of_its_own_and_leaves_no_trap_when_killed(project, root, client):
    with fulmen_serve(root, "--no-ray", "--model", "ranker") as second:
        assert set(ask(second.client)["features"]) == {"total", "count"}
        report = project.release(define(root, "aside", aside="history.count() + 30"))
        assert releases_held(root) == [report.release] * 2
        assert "aside" in ask(second.client, features=["aside"])["detail"]
        second.process.kill()
        second.process.wait(PATIENCE)
    assert len(list((root / ".fulmen" / "servers").iterdir())) == 2
    report = project.release(define(root, "aside", aside="history.count() + 31"))
    assert releases_held(root) == [report.release]


def test_an_unknown_model_is_refused_before_ray_starts(root):
    with fulmen_serve(root, "--model", "rankr") as server:
        output = server.process.communicate(timeout=PATIENCE)[0]
    assert output.startswith("error:")
    assert 'Did you mean "ranker"' in output


def test_a_command_that_a_server_may_work_for_loads_no_heavy_library():
    loaded = "import sys, fulmen.cli.app, fulmen.project; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", loaded], capture_output=True, text=True, check=True).stdout.split()
    assert {"ray", "sqlalchemy", "numpy", "pyarrow"}.isdisjoint(modules)


def test_a_copy_of_the_project_does_not_reach_the_server(project, root, client, tmp_path):
    shutil.copytree(root, tmp_path / "copy")
    assert running_servers(fm.Project(tmp_path / "copy").settings) == []
    assert len(running_servers(project.settings)) == 1


def test_a_server_of_another_version_is_refused_and_not_taken_for_dead(tmp_path):
    (tmp_path / "features").mkdir()
    project = fm.Project(tmp_path)
    with tempfile.TemporaryDirectory(dir=temp_root()) as folder, listening(project.settings, {}, Path(folder)):
        (record,) = (tmp_path / ".fulmen" / "servers").iterdir()
        record.write_text(json.dumps(json.loads(record.read_text()) | {"protocol": 2, "added_later": True}))
        with pytest.raises(fm.FulmenError, match="runs another version of Fulmen"):
            project.status()


def test_only_the_holder_of_the_key_is_answered(project, root, client):
    (server,) = running_servers(project.settings)
    with pytest.raises(LostError):
        replace(server, key="wrong").call("replicas", None, "state", ())
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(server.socket)
        assert len(server.call("replicas", None, "state", ())) == 1
    assert {record.stat().st_mode & 0o077 for record in (root / ".fulmen" / "servers").iterdir()} == {0}


def test_a_replica_that_no_command_reaches_catches_up_with_its_selections_warm(tmp_path):
    project = start_project(tmp_path)
    replica = Replica(project.settings, "alone")
    asyncio.run(replica.answer(Query(request={"user_id": 7}, features=["c*"]), dense=False, known_layout=None))
    report = project.release(define(tmp_path, "more", count_twice="history.count() * 2"))
    wait_until(lambda: replica.state().release == report.release)
    assert replica.live.engine.cached(["c*"], None).names == ("count", "count_twice")
    assert replica.live.engine.cached(["t*"], None) is None


def test_a_replica_goes_back_when_its_lease_runs_out_and_not_before(tmp_path):
    project = start_project(tmp_path)
    replica, renewals = Replica(project.settings, "alone"), []
    committed = replica.state()

    def control(only, method, arguments):
        if method == "renew":
            renewals.append(replica.state())
        return replica.control(only, method, arguments)

    release = [*FULMEN, "--project", tmp_path, "release", define(tmp_path, "orphan", orphan="history.count() + 10")]
    with (
        tempfile.TemporaryDirectory(dir=temp_root()) as folder,
        listening(project.settings, {"replicas": control}, Path(folder)),
        subprocess.Popen(["env", "FULMEN_GATE_SECONDS=600", *release]) as releasing,
    ):
        try:
            # More than a lease's worth.
            wait_until(lambda: sum(state != committed for state in renewals) > 7 or releasing.poll() is not None)
            assert replica.state().release > committed.release
        finally:
            releasing.kill()
    wait_until(lambda: replica.state() == committed)
    assert project.status()["release"] == committed.release
