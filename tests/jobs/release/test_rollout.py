"""Releases to three replicas on a real Ray, under load. The tests share the cluster, and each has its own features."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from playwright.sync_api import expect

import fulmen as fm
from fulmen.platform.stores import Stores
from tests.support.api import samples
from tests.support.browser import chromium
from tests.support.load import under_load
from tests.support.rollouts import REPORTS_ITS_RAY_JOB, SOURCES, command, define, releases_held
from tests.support.servers import FULMEN, PATIENCE, fulmen_serve, wait_until

pytestmark = pytest.mark.ray

REPLICAS = 3
QUERY = {"request": {"user_id": 7, "bid": 2**40, "device": "phone"}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("rollout")
    (root / "features").mkdir()
    (root / "features" / "sources.py").write_text(SOURCES)
    (root / "fulmen.toml").write_text("lease_seconds = 4\n")
    define(root, "base", count="history.count()")
    project = fm.Project(root)
    project.ingest("events", [{"user_id": 7, "amount": amount, "ts": f"2024-01-0{amount}"} for amount in (1, 2)])
    assert project.release().released == ["count"]
    return root


@pytest.fixture(scope="module")
def server(root):
    with fulmen_serve(root, "--replicas", str(REPLICAS)) as server:
        assert server.client.get("/healthz").is_success
        yield server
        assert server.stop(signal.SIGTERM) == 0
        assert server.leftovers() == []
        assert not list((root / ".fulmen" / "servers").iterdir())


@pytest.fixture
def load(server):
    with under_load(server.client.base_url, QUERY) as load:
        load.next_answers(REPLICAS, each=3)
        yield load


def processes(server, title):
    found = []
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()[:1]).startswith(title):
                found.append(process)
    return found


def values_everywhere(load, name):
    return {seen.body["features"].get(name) for seen in load.next_answers(REPLICAS)}


def test_releases_and_rollbacks_fail_no_request_and_restart_no_replica(root, server, load):
    actors = set(processes(server, "ray::ServeReplica"))
    project = fm.Project(root)
    for step in (1, 2, 3):
        report = project.release(define(root, "pair", up=f"history.count() + {step}", down=f"history.count() - {step}"))
        assert report.released == ["down", "up"]
        assert releases_held(root) == [report.release] * REPLICAS
        assert values_everywhere(load, "up") == {2 + step}
    command(root, "rollback", "--release", str(report.release))
    assert values_everywhere(load, "up") == {4}
    # The two always changed together, so an answer that mixed two plans would not add up.
    assert {seen.body["features"]["up"] + seen.body["features"]["down"] for seen in load.with_feature("up")} == {4}

    project.rollback("up", to=1)
    assert (values_everywhere(load, "up"), values_everywhere(load, "down")) == ({3}, {0})
    project.retire("down")
    assert values_everywhere(load, "down") == {None}

    by_plan = {}
    for seen in load.answers():
        assert by_plan.setdefault(seen.body["plan"], seen.body["features"]) == seen.body["features"]
    assert load.failures() == []
    assert len({seen.replica for seen in load.seen}) == len(actors) == REPLICAS
    assert set(processes(server, "ray::ServeReplica")) == actors


def test_the_gate_stops_a_feature_that_fails_on_real_requests_and_ships_the_rest(root, load):
    # No stored row has a bid, so only what callers really send shows the overflow.
    file = define(root, "bids", bid_squared="request.bid * request.bid", bid_doubled="request.bid * 2")
    report = command(root, "release", file)
    assert report["released"] == ["bid_doubled"]
    assert "overflow" in report["rejected"]["bid_squared"]
    assert values_everywhere(load, "bid_doubled") == {2**41}
    assert load.with_feature("bid_squared") == []
    assert load.failures() == []


def test_a_gate_that_fails_after_a_swap_puts_the_replicas_back(root, load):
    file = define(root, "devices", on_phone="request.device == 'phone'", total="history.sum('amount')")
    with ThreadPoolExecutor() as threads:
        releasing = threads.submit(command, root, "release", file, FULMEN_GATE_SECONDS="1")
        wait_until(lambda: load.with_feature("on_phone") or releasing.done())
        # No live feature reads the device, so until now a caller was free to send a number.
        load.query = {"request": QUERY["request"] | {"device": 3}}
        report = releasing.result()
    assert load.with_feature("on_phone")
    assert report["released"] == ["total"]
    assert "device" in report["rejected"]["on_phone"]
    assert releases_held(root) == [report["release"]] * REPLICAS
    load.query = QUERY
    assert (values_everywhere(load, "on_phone"), values_everywhere(load, "total")) == ({None}, {3})
    assert load.failures() == []


@pytest.mark.parametrize(("name", "files"), [("few", 1), ("many", 32)])
def test_definitions_run_with_the_variables_of_the_command_and_many_in_ray_tasks(root, load, name, files):
    (root / "features" / name).mkdir()
    for number in range(1, files):
        define(root, f"{name}/empty_{number}")
    bodies = {f"{name}_greeting": "os.environ['GREETING']", f"{name}_ray_job": "os.environ.get('RAY_JOB_ID', 'none')"}
    define(root, f"{name}/defined", **bodies)
    report = command(root, "release", f"features/{name}", GREETING="hello")
    assert report["released"] == [f"{name}_greeting", f"{name}_ray_job"]
    assert values_everywhere(load, f"{name}_greeting") == {"hello"}
    assert (values_everywhere(load, f"{name}_ray_job") == {"none"}) == (name == "few")
    assert load.failures() == []


def test_the_server_validates_in_a_ray_task_for_a_command_that_stays_light(root, server):
    file = define(root, "handed", handed="history.count() + 40")
    with (root / file).open("a") as definitions:
        definitions.write(REPORTS_ITS_RAY_JOB)
    script = "import sys, fulmen as fm; print(fm.Project(sys.argv[1]).release(sys.argv[2]), 'llvmlite' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, root, file], text=True, timeout=PATIENCE)
    assert "released=['handed']" in output
    assert "in the job 01000000" in output
    assert output.endswith("False\n")


def test_the_queue_resumes_when_the_coordinator_is_killed_in_mid_rollout(root, server, load):
    before = max(releases_held(root))
    file = define(root, "survivor", survivor="history.max('amount')")
    # A release with a model check is its command's work. The long gate holds the rollout at its first replica.
    with (root / file).open("a") as definitions:
        definitions.write("\nfm.model('checked', ['survivor'], holdout='holdout.csv', check=lambda old, new: True)")
    (root / "holdout.csv").write_text("user_id,ts\n7,2024-02-01\n")
    with subprocess.Popen(["env", "FULMEN_GATE_SECONDS=600", *FULMEN, "--project", root, "release", file]) as releasing:
        try:
            wait_until(lambda: load.with_feature("survivor") or releasing.poll() is not None)
            wait_until(lambda: releases_held(root).count(before) == REPLICAS - 1)
        finally:
            releasing.kill()

    wait_until(lambda: server.client.get("/v1/features/survivor").json().get("live"))
    wait_until(lambda: not fm.Project(root).status()["queued"] and len(set(releases_held(root))) == 1)
    assert values_everywhere(load, "survivor") == {2}
    assert load.failures() == []


def test_a_replica_killed_in_mid_rollout_comes_back_on_the_committed_release(root, server, load):
    file = define(root, "phoenix", phoenix="history.min('amount')")
    with ThreadPoolExecutor() as threads:
        releasing = threads.submit(command, root, "release", file, FULMEN_GATE_SECONDS="1")
        wait_until(lambda: load.with_feature("phoenix") or releasing.done())
        processes(server, "ray::ServeReplica")[0].kill()
        report = releasing.result()
    assert report["released"] == ["phoenix"]
    assert {seen.body["features"].get("phoenix") for seen in load.next_answers(REPLICAS - 1)} == {1}
    wait_until(lambda: releases_held(root) == [report["release"]] * REPLICAS)
    assert values_everywhere(load, "phoenix") == {1}
    assert len({seen.replica for seen in load.answers()}) == REPLICAS + 1


def test_one_scrape_reports_every_replica(server, load):
    names = {seen.replica for seen in load.next_answers(REPLICAS)}
    answered = samples(server.client, "fulmen_requests_total", route="features", status="200")
    assert {sample.labels["replica"] for sample in answered} == names
    assert all(sample.value >= 3 for sample in answered)


def test_the_console_names_a_frozen_replica_and_shows_the_others(root, server):
    with chromium() as browser:
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{server.client.base_url}#/releases")
        replicas = page.get_by_role("region", name="Replicas")
        expect(replicas.locator(".badge")).to_have_text(["up to date"] * REPLICAS)
        frozen, project = processes(server, "ray::ServeReplica")[0], fm.Project(root)
        names = {replica["name"] for replica in project.status()["replicas"]}
        try:
            # Frozen within a heartbeat, it would hold SQLite's lock and silence the others too.
            with Stores(project.settings).registry.write():
                frozen.suspend()
                wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED)
            silent = replicas.get_by_role("row").filter(has_text="not responding")
            expect(page.locator("#pulse")).to_contain_text(f"{REPLICAS} replicas · 1 not responding")
            expect(page.locator("#pulse")).to_have_class("bad")
            (name,) = names - {replica["name"] for replica in project.status()["replicas"]}
            expect(silent).to_contain_text(name)
            expect(replicas.locator(".badge.good")).to_have_count(REPLICAS - 1)
            page.evaluate("location.hash = '#/features/count'")
            expect(page.locator(".histogram")).to_be_visible()
        finally:
            frozen.resume()
        expect(page.locator("#pulse")).to_have_class("good")
        assert errors == []


def test_rows_sent_to_one_replica_are_seen_by_all(server):
    rows = [{"user_id": 8, "amount": 1, "ts": "2024-01-01"}]
    server.client.post("/v1/sources/events/rows", json=rows).raise_for_status()
    with under_load(server.client.base_url, {"request": {"user_id": 8}, "features": ["count"]}) as load:
        load.next_answers(REPLICAS)
    assert {seen.body["features"]["count"] for seen in load.seen} == {1}
