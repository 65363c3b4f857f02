"""Servers without Ray follow releases through the same gate, and the registry is all that they share with a command."""

import asyncio
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

import fulmen as fm
from fulmen.platform.runtime.ray_access import RayAccess, find_ray, sharing_ray
from fulmen.platform.stores import Stores
from fulmen.serve.replica import Replica
from fulmen.serve.schemas import Query
from tests.support.rollouts import SOURCES, command, define, releases_held
from tests.support.servers import FULMEN, PATIENCE, fulmen_serve, wait_until

pytestmark = pytest.mark.slow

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
    with Stores(project.settings).registry.read() as registry:
        assert sorted(record.is_expected for record in registry.replicas.records()) == [False, True]
    report = project.release(define(root, "aside", aside="history.count() + 31"))
    assert releases_held(root) == [report.release]


@contextmanager
def frozen(process, project):
    """It is frozen while it holds no lock on the registry, since SQLite takes none away from a living process."""

    def freeze():
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        try:
            with closing(sqlite3.connect(Stores(project.settings).registry.name, isolation_level=None)) as connection:
                return connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            process.send_signal(signal.SIGCONT)

    wait_until(freeze)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def test_a_frozen_server_holds_up_no_rollback_and_never_answers_from_its_older_plan(project, root, client):
    for number in (1, 2):
        project.release(define(root, "thawed", thawed=f"history.count() + {number}"))
    with fulmen_serve(root, "--no-ray") as second, ThreadPoolExecutor() as threads:
        # The server would close an idle connection as it wakes.
        second.client.headers["Connection"] = "close"
        assert ask(second.client, features=["thawed"])["features"] == {"thawed": 3}
        with frozen(second.process, project):
            rolled_back = project.rollback("thawed")
            # It waits in the server's socket, and is the first thing that the server sees on waking.
            asking = threads.submit(ask, second.client, features=["thawed"])
            assert ask(client, features=["thawed"])["features"] == {"thawed": 2}
            assert releases_held(root) == [rolled_back.release]
            report = project.release(define(root, "meanwhile", meanwhile="history.count() + 40"))
        assert asking.result()["features"] == {"thawed": 2}
        assert ask(second.client, features=["meanwhile"])["features"] == {"meanwhile": 41}
        assert [release["state"] for release in project.status()["releases"][:2]] == ["committed"] * 2
        assert releases_held(root) == [report.release] * 2


def test_an_unknown_model_is_refused_before_ray_starts(root):
    with fulmen_serve(root, "--model", "rankr") as server:
        output = server.process.communicate(timeout=PATIENCE)[0]
    assert output.startswith("error:")
    assert 'Did you mean "ranker"' in output


def test_a_command_starts_without_any_heavy_library():
    loaded = "import sys, fulmen.cli.app, fulmen.cli.release, fulmen.project; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", loaded], capture_output=True, text=True, check=True).stdout.split()
    assert {"ray", "sqlalchemy", "numpy", "pyarrow", "rich"}.isdisjoint(modules)


def test_a_copy_of_the_project_does_not_reach_the_server(project, root, client, tmp_path):
    shutil.copytree(root, tmp_path / "copy", ignore=shutil.ignore_patterns("registry.sqlite*"))
    copy = fm.Project(tmp_path / "copy")
    with closing(sqlite3.connect(Stores(project.settings).registry.name)) as connection:
        connection.execute("VACUUM INTO ?", [str(copy.settings.data_dir / "registry.sqlite")])
    assert (releases_held(copy.settings.root), len(releases_held(root))) == ([], 1)
    assert copy.release(define(copy.settings.root, "copied", copied="history.count() + 50")).released == ["copied"]
    assert "copied" not in client.get("/v1/plan").json()["types"]


def test_a_server_of_another_version_is_refused_and_its_replica_serves_on(tmp_path):
    project = start_project(tmp_path)
    with closing(Replica(project.settings, "alone")) as replica:
        with closing(sqlite3.connect(replica.stores.registry.name)) as connection, connection:
            connection.execute("UPDATE alembic_version SET version_num = '99'")
        with pytest.raises(fm.FulmenError, match="A newer Fulmen wrote it"):
            project.status()
        assert asyncio.run(replica.answer(Query(request={"user_id": 7}), dense=False, known_layout=None)).body


def test_only_its_user_finds_the_ray_of_a_server_and_only_while_it_runs(make_project, tmp_path):
    settings, access = make_project("").settings, RayAccess("127.0.0.1:1", {"RAY_AUTH_TOKEN_PATH": "token"})
    with sharing_ray(settings, access):
        assert find_ray(settings) == access
        assert {record.stat().st_mode & 0o077 for record in (settings.data_dir / "servers").iterdir()} == {0}
        shutil.copytree(settings.root, tmp_path / "copy")
        assert find_ray(fm.Project(tmp_path / "copy").settings) is None
    assert find_ray(settings) is None


def test_a_replica_catches_up_with_its_selections_warm(tmp_path):
    project = start_project(tmp_path)
    with closing(Replica(project.settings, "alone")) as replica:
        asyncio.run(replica.answer(Query(request={"user_id": 7}, features=["c*"]), dense=False, known_layout=None))
        project.release(define(tmp_path, "more", count_twice="history.count() * 2"))
        report = project.retire("square")
        wait_until(lambda: replica.state().release == report.release)
        assert replica.live.engine.plan.cached(["c*"], None).names == ("count", "count_twice")
        assert replica.live.engine.plan.cached(["t*"], None) is None


def test_a_replica_goes_back_when_its_coordinator_dies_and_not_before(tmp_path):
    project = start_project(tmp_path)
    release = [*FULMEN, "--project", tmp_path, "release", define(tmp_path, "orphan", orphan="history.count() + 10")]
    with closing(Replica(project.settings, "alone")) as replica:
        committed, heartbeats = replica.state(), set()

        def has_outlasted_a_lease():
            if replica.state() != committed:
                heartbeats.add(replica._lease._heard_at)
            return len(heartbeats) > 7

        with subprocess.Popen(["env", "FULMEN_GATE_SECONDS=600", "FULMEN_LEASE_SECONDS=60", *release]) as releasing:
            try:
                wait_until(lambda: has_outlasted_a_lease() or releasing.poll() is not None)
                assert replica.state().release > committed.release
            finally:
                releasing.kill()
        wait_until(lambda: replica.state() == committed)
    assert project.status()["release"] == committed.release
