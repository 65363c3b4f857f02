"""The shipped Serve config on a Ray with the real autoscaler, over Redis, PostgreSQL and S3, with faults under load.

The tests share the cluster and run in this order. It has the stores' URLs, and never sees the project's folder.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest
import yaml

import fulmen as fm
from fulmen.platform.auth import create_token
from fulmen.platform.runtime.network import LOOPBACK, free_address
from fulmen.platform.stores import Stores
from tests.support.growing_ray import growing_ray
from tests.support.kafka import Broker
from tests.support.load import THREADS, under_load
from tests.support.rollouts import SOURCES, command, define, releases_held
from tests.support.servers import FULMEN, PATIENCE, fulmen_serve, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.skipif(sys.platform != "linux", reason="Ray has HAProxy on Linux only")]

SERVE_CONFIG = Path(__file__).parents[2] / "configs" / "cluster" / "serve.yaml"
QUERY = {"request": {"user_id": 7, "bid": 2**40}}
RIGHT = {"count": 2, "doubled": 2**41}
HELD_AT_TWO = {"num_replicas": 2, "autoscaling_config": None}
RANKER = """
import fulmen as fm
fm.model("ranker", features=["total"], holdout="holdout.csv", check=lambda old, new: new["total"][0].as_py() < 100)
"""


@pytest.fixture(scope="module")
def urls(redis_server, postgres_server, s3_server):
    return {
        "registry_url": postgres_server.new_url(),
        "log_url": s3_server.new_url(),
        "online_url": redis_server.new_url(),
    }


@pytest.fixture(scope="module")
def project(urls, tmp_path_factory):
    root = tmp_path_factory.mktemp("laptop")
    (root / "features").mkdir()
    (root / "features" / "sources.py").write_text(SOURCES)
    (root / "features" / "ranker.py").write_text(RANKER)
    (root / "holdout.csv").write_text("user_id,ts\n7,2024-02-01\n")
    (root / "fulmen.toml").write_text("".join(f"{name} = {json.dumps(url)}\n" for name, url in urls.items()))
    define(root, "base", count="history.count()", doubled="request.bid * 2", total="history.sum('amount')")
    project = fm.Project(root)
    project.ingest("events", [{"user_id": 7, "amount": amount, "ts": f"2024-01-0{amount}"} for amount in (1, 2)])
    assert project.release().released == ["count", "doubled", "ranker", "total"]
    return project


@pytest.fixture(scope="module")
def root(project):
    return project.settings.root


@pytest.fixture(scope="module")
def ray(urls):
    with growing_ray(**{f"FULMEN_{name.upper()}": url for name, url in urls.items()}) as ray:
        yield ray


class Service:
    def __init__(self, ray, project):
        self.url = f"http://{LOOPBACK}:{free_address()[1]}"
        token = create_token(Stores(project.settings).registry, project.settings, "ranker", ["read"])
        self.headers = {"Authorization": f"Bearer {token}"}
        rays_token = Path(ray.variables["RAY_AUTH_TOKEN_PATH"]).read_text()
        self._dashboard = httpx.Client(
            base_url=ray.dashboard, headers={"Authorization": f"Bearer {rays_token}"}, trust_env=False, timeout=PATIENCE
        )

    def deploy(self, settings=(), **overrides):
        """Sends what `serve deploy` does. Overriding the replicas' deployment restarts none of them."""
        config = yaml.safe_load(SERVE_CONFIG.read_text())
        # The nodes share this machine's ports, so only one can have a proxy.
        config |= {"proxy_location": "HeadOnly", "http_options": {"host": LOOPBACK, "port": httpx.URL(self.url).port}}
        (application,) = config["applications"]
        application["args"] |= {"replicas": "1:2", "target_cpu": 0.2, "upscale_seconds": 2, "downscale_seconds": 2}
        application["args"] |= {"lease_seconds": 5, "online_timeout": 4} | dict(settings)
        application["deployments"] = [{"name": "replica", **overrides}]
        self._dashboard.put("/api/serve/applications/", json=config).raise_for_status()

    def application(self):
        application = self._dashboard.get("/api/serve/applications/").json()["applications"]["fulmen"]
        assert application["status"] != "DEPLOY_FAILED", application
        return application

    def replicas(self):
        """Those that take requests, as Serve describes them."""
        deployment = self.application()["deployments"].get("replica", {"replicas": []})
        return [replica for replica in deployment["replicas"] if replica["state"] == "RUNNING"]

    def wait_for(self, replicas):
        wait_until(lambda: len(self.replicas()) == replicas, pause=0.5)

    def jobs(self):
        return [job for job in self._dashboard.get("/api/jobs/").json() if job["type"] == "SUBMISSION"]

    def answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/healthz", trust_env=False, timeout=PATIENCE).is_success
        return False


@pytest.fixture(scope="module")
def service(ray, project):
    service = Service(ray, project)
    service.deploy()
    service.wait_for(1)
    wait_until(service.answers, pause=0.5)
    return service


@pytest.fixture
def load(service):
    """Light, on two replicas that are held at two."""
    service.deploy(**HELD_AT_TWO)
    service.wait_for(2)
    with under_load(service.url, QUERY, service.headers) as load:
        load.pause = 0.2
        load.next_answers(2)
        yield load


def values(load, name):
    return {seen.body["features"].get(name) for seen in load.next_answers(2)}


def assert_all_right(answers):
    assert answers
    assert [seen for seen in answers if not RIGHT.items() <= seen.body["features"].items()] == []


def test_a_deployed_replica_asks_for_a_token_and_shows_in_status(service, project):
    assert httpx.post(f"{service.url}/v1/features", json=QUERY, trust_env=False).status_code == 401
    status = project.status()
    (replica,) = service.replicas()
    assert [(held["name"], held["release"]) for held in status["replicas"]] == [
        (replica["replica_id"], status["release"])
    ]


def test_an_embedded_store_is_refused_on_a_cluster_that_can_grow(ray, urls, make_project):
    project = make_project("")
    variables = ray.variables | {"FULMEN_RAY_ADDRESS": ray.address, "FULMEN_REGISTRY_URL": urls["registry_url"]}
    with fulmen_serve(project.settings.root, FULMEN_LOG_URL=urls["log_url"], **variables) as server:
        output = server.process.communicate(timeout=PATIENCE)[0]
    assert server.process.returncode == 1
    assert "autoscaler that may add nodes" in output
    assert "set online_url" in output
    assert "registry_url" not in output


def test_load_adds_a_replica_on_a_new_node_which_answers_only_once_it_is_ready(ray, service):
    assert ray.workers() == set()
    with under_load(service.url, QUERY, service.headers) as load:
        load.pause = 0
        wait_until(ray.workers, pause=0.2)
        service.deploy(**HELD_AT_TWO)
        load.pause = 0.2
        load.next_answers(2, each=3)
    assert load.failures() == []
    assert_all_right(load.answers())
    assert len({replica["node_id"] for replica in service.replicas()}) == 2


def test_a_release_with_embedded_stores_is_refused_on_several_nodes(ray, load, make_project):
    release = [*FULMEN, "--project", make_project("").settings.root, "release"]
    variables = os.environ | ray.variables | {"FULMEN_RAY_ADDRESS": ray.address}
    done = subprocess.run(release, env=variables, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert "has 2 nodes" in done.stderr
    assert "set registry_url" in done.stderr


def test_a_release_through_the_jobs_api_passes_the_model_checks_and_the_gates(ray, service, project, root, load):
    # No stored row has a bid, so only the replicas' gates can see the overflow. Only the holdout shows the other fault.
    define(root, "new", squared="request.bid * request.bid", most="history.max('amount')")
    define(root, "base", count="history.count()", doubled="request.bid * 2", total="history.sum('amount') * 100")
    report = command(root, "release", "--accept", FULMEN_RAY_DASHBOARD_URL=ray.dashboard, **ray.variables)
    assert report["released"] == ["most"]
    assert "overflow" in report["rejected"]["squared"]
    assert "the check of the model ranker returned False" in report["rejected"]["total"]
    assert releases_held(root) == [report["release"]] * 2
    assert values(load, "most") == {2}
    assert load.with_feature("squared") == []
    wait_until(lambda: all(job["end_time"] for job in service.jobs()))
    (job,) = service.jobs()
    assert job["status"] == "SUCCEEDED", job["message"]
    assert project.settings.registry_url not in json.dumps(job)

    project.rollback(release=report["release"])
    assert values(load, "most") == {None}
    assert load.failures() == []


def test_the_cluster_resumes_the_queue_when_the_command_that_coordinates_is_killed(project, root, load):
    before = project.status()["release"]
    release = [*FULMEN, "--project", root, "release", define(root, "orphan", orphan="history.count() + 10")]
    with subprocess.Popen(release, env=os.environ | {"FULMEN_GATE_SECONDS": "600"}) as releasing:
        try:
            wait_until(lambda: load.with_feature("orphan") or releasing.poll() is not None)
            wait_until(lambda: releases_held(root).count(before) == 1)
        finally:
            releasing.kill()
    wait_until(lambda: (live := project.status()["release"]) > before and releases_held(root) == [live] * 2, pause=0.5)
    assert values(load, "orphan") == {12}
    assert load.failures() == []


def wait_for_recovery(load):
    wait_until(lambda: not any(seen.body["errors"] for seen in load.next_answers(2, each=2)))


def assert_only_stored_features_suffered(load):
    assert {seen.status for seen in load.seen} == {200}
    for seen in load.seen:
        features, errors = seen.body["features"], seen.body["errors"]
        assert (features["doubled"], "doubled" in errors) == (RIGHT["doubled"], False)
        assert features["count"] == (None if "count" in errors else RIGHT["count"])


def test_features_that_read_a_hung_store_are_not_ready_and_the_others_answer(redis_server, load):
    with redis_server.paused():
        # They come while it still hangs, so none waited for it.
        assert all("count" in seen.body["errors"] for seen in load.next_answers(2, each=3))
    wait_for_recovery(load)
    assert_only_stored_features_suffered(load)


def test_a_store_that_is_down_stops_no_rollback_and_is_read_again_when_it_is_back(redis_server, project, load):
    redis_server.client.save()
    with redis_server.stopped():
        assert all("count" in seen.body["errors"] for seen in load.next_answers(2, each=3))
        assert project.rollback(release=project.status()["release"]).released == ["orphan"]
        assert all("orphan" not in seen.body["features"] for seen in load.next_answers(2))
    (redis_server.folder / "dump.rdb").unlink()
    wait_for_recovery(load)
    assert_only_stored_features_suffered(load)


def test_an_emptied_store_is_not_ready_and_never_zero_until_it_is_rebuilt(redis_server, s3_server, load):
    # Without the log it cannot be rebuilt, which holds the state long enough to see it.
    with s3_server.paused():
        redis_server.client.flushall()
        assert all("count" in seen.body["errors"] for seen in load.next_answers(2, each=5))
    wait_for_recovery(load)
    assert_only_stored_features_suffered(load)


def test_serving_goes_on_without_the_registry_and_releases_resume_with_it(postgres_server, project, root, load):
    with postgres_server.paused():
        load.next_answers(2, each=15)
    with postgres_server.stopped():
        load.next_answers(2, each=15)
        with pytest.raises(fm.StorageError, match="registry"):
            project.status()
    wait_until(lambda: len(releases_held(root)) == 2)
    report = project.release(define(root, "after", after="history.count() + 20"))
    assert releases_held(root) == [report.release] * 2
    assert values(load, "after") == {22}
    assert load.failures() == []
    assert_all_right(load.answers())


@pytest.mark.parametrize("victim", ["replica", "node"])
def test_what_is_killed_costs_only_its_requests_and_comes_back_on_the_committed_release(
    ray, service, project, root, load, victim
):
    (node,) = ray.workers()
    (doomed,) = [replica for replica in service.replicas() if replica["node_id"] == node]
    if victim == "node":
        ray.kill_node(node)
    else:
        (process,) = [one for one in ray.processes("ray::ServeReplica") if one.pid == doomed["pid"]]
        process.kill()
    name = f"after_{victim}"
    report = project.release(define(root, name, **{name: "history.count() + 30"}))
    assert report.released == [name]

    assert values(load, name) == {32}
    assert (ray.workers() == {node}) == (victim == "replica")
    assert releases_held(root) == [report.release] * 2
    assert len(load.failures()) <= THREADS
    assert_all_right(load.answers())


def test_without_load_the_replica_and_then_its_node_go(ray, service, root):
    with under_load(service.url, QUERY, service.headers) as load:
        load.pause = 0.5
        service.deploy()
        wait_until(lambda: not ray.workers(), pause=0.5)
        load.next_answers(1)
    assert len(releases_held(root)) == 1
    assert load.failures() == []


def test_a_submitted_backfill_gets_a_node_of_its_own_while_the_replica_holds_every_cpu(ray, service, root):
    out, variables = root / "out.parquet", ray.variables | {"FULMEN_RAY_DASHBOARD_URL": ray.dashboard}
    arguments = "backfill", root / "holdout.csv", "--time", "ts", "-f", "count", "--out", out, "--submit"
    wait_until(lambda: not ray.workers(), pause=0.5)
    with ThreadPoolExecutor() as threads:
        backfilling = threads.submit(command, root, *arguments, **variables)
        wait_until(lambda: ray.workers() or backfilling.done(), pause=0.2)
        assert ray.workers(), backfilling.result()
        report = backfilling.result()
    assert pq.read_table(out)["count"].to_pylist() == [RIGHT["count"]]
    assert [job["submission_id"] for job in service.jobs() if job["metadata"]["fulmen"] == "backfill"] == [
        report["job"]
    ]
    wait_until(lambda: not ray.workers(), pause=0.5)


def test_a_stream_in_the_serve_config_is_consumed(service):
    def count():
        query = {"request": {"user_id": 8}, "features": ["count"]}
        with suppress(httpx.HTTPError):
            answer = httpx.post(f"{service.url}/v1/features", json=query, headers=service.headers, trust_env=False)
            return answer.raise_for_status().json()["features"]["count"]

    with Broker() as broker:
        topic = broker.topic()
        topic.send(*[{"user_id": 8, "amount": 1}] * 5, partition=None)
        service.deploy({"streams": {"events": {"url": topic.url}}})
        wait_until(lambda: count() == 5, pause=0.5)
        assert len(service.application()["deployments"]["consumer"]["replicas"]) == 1
