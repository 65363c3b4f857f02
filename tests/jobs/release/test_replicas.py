"""The order of a rollout, and what it makes of replicas that start, die, freeze or lag, in SQLite and PostgreSQL."""

import asyncio
import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

import fulmen as fm
from fulmen.jobs.release.rollout import Coordinator
from fulmen.platform.registry.replicas import (
    CanaryResult,
    CanaryState,
    Gate,
    GateFailure,
    GateRules,
    Probe,
    ReplicaState,
)
from fulmen.platform.stores import Stores
from fulmen.serve import replica as replica_module
from fulmen.serve.replica import ServingLease
from fulmen.serve.schemas import HTTPError, Query
from tests.support.canaries import ScriptedReplica
from tests.support.queues import HEADER, features, in_background, ship, states, submit
from tests.support.servers import PATIENCE, wait_until

pytestmark = pytest.mark.slow

only_sqlite = pytest.mark.parametrize("project", ["sqlite"], indirect=True)


@pytest.fixture(params=["sqlite", "postgres"])
def project(request, make_project, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("FULMEN_REGISTRY_URL", request.getfixturevalue("postgres_url"))
        monkeypatch.setenv("FULMEN_ONLINE_URL", request.getfixturevalue("redis_url"))
        monkeypatch.setenv("FULMEN_REGISTRY_TIMEOUT", "60")
    monkeypatch.setenv("FULMEN_GATE_LATENCY_MS", "7")
    return make_project({"a.py": HEADER})


def release(project, number):
    return ship(project, a=features(a=f"request.user + {number}"))


def answer(replica):
    response = asyncio.run(replica.answer(Query(request={"user": 0}), dense=False, known_layout=None))
    return json.loads(response.body)["features"]


def held(project):
    return {replica["name"]: replica["release"] for replica in project.status()["replicas"]}


def ended(project):
    return [(release["state"], release["reason"]) for release in reversed(project.status()["releases"])]


def beat(project, name, seconds, canary=None):
    """One heartbeat of a replica that has no process of its own."""
    with Stores(project.settings).registry.write() as registry:
        state = ReplicaState(name, registry.live_release(), "plan")
        registry.replicas.heartbeat(state, canary, seconds, is_current=True, server_pid=1)


def target_of(project, name):
    with Stores(project.settings).registry.read() as registry:
        return registry.replicas.target_of(name)


@contextmanager
def stalled_builds(replica):
    go_on = threading.Event()
    replica.on_build = lambda _: go_on.wait(PATIENCE)
    try:
        yield
    finally:
        go_on.set()


def test_one_replica_tries_a_plan_before_the_others_build_it_and_then_they_swap_in_turn(project, start_replica):
    seen = {}

    def gate_of(name):
        def gate(engine, changed):
            if name == "b":
                wait_until(lambda: replicas["c"].builds)
            seen[name] = [(bool(replica.builds), replica.state().release) for replica in replicas.values()]

        return gate

    replicas = {name: start_replica(project, gate_of(name), name) for name in "abc"}
    assert release(project, 1).released == ["a"]
    assert seen == {
        "a": [(True, 0), (False, 0), (False, 0)],
        "b": [(True, 1), (True, 0), (True, 0)],
        "c": [(True, 1), (True, 1), (True, 0)],
    }
    assert [replica.builds for replica in replicas.values()] == [[1]] * 3
    assert held(project) == {"a": 1, "b": 1, "c": 1}


def test_a_gate_has_the_rules_of_the_command_and_its_failure_puts_all_back(project, start_replica):
    first = start_replica(project, name="a", gate_latency_ms=99)
    second = start_replica(project, lambda *_: GateFailure("overflow\x00 here", ("a",)), "b")
    third = start_replica(project, name="c")
    assert "overflow" in release(project, 1).rejected["a"]
    assert first.rules == second.rules == [GateRules(0, 0.1, 7)]
    assert third.rollouts == []
    assert [replica.state().release for replica in (first, second, third)] == [0, 0, 0]
    assert ended(project) == [("abandoned", "it failed the gate")]


def test_a_gate_keeps_its_probes_unchanged():
    probe = Probe({"id": 2**63 - 1, "text": "é\x00", "vector": [0.5]}, datetime(2024, 1, 1, microsecond=1, tzinfo=UTC))
    gate = Gate(GateRules(2, 0.1, 7), ["f", "g"], [probe])
    assert "\x00" not in gate.to_json()
    assert Gate.from_json(gate.to_json()) == gate


@only_sqlite
def test_a_replicas_error_is_no_features_fault(project, start_replica):
    def gate(*_):
        if len(replica.rollouts) == 1:
            raise fm.StorageError("the disk is full")

    replica = start_replica(project, gate, "a")
    assert release(project, 1).released == ["a"]
    broke_off = "its rollout broke off: The replica a failed: the disk is full"
    assert ended(project) == [("abandoned", broke_off), ("committed", None)]


def test_a_plan_that_kills_replicas_is_stopped_at_the_second(project, start_replica, monkeypatch):
    monkeypatch.setattr("fulmen.jobs.release.rollout._COMEBACK_SECONDS", 0.1)
    spared = start_replica(project, name="c")
    for name in "ab":
        beat(project, name, PATIENCE)
    releasing = in_background(release, project, 1)
    for name in "ab":
        wait_until(lambda name=name: target_of(project, name).may_swap)
        beat(project, name, 0, CanaryResult(CanaryState.RUNNING))
    assert "a and b died" in releasing.result().rejected["a"]
    assert spared.builds == []


@only_sqlite
def test_two_replicas_that_miss_their_leases_and_come_back_blame_no_feature(project, monkeypatch):
    is_awaited, await_comeback = threading.Event(), Coordinator._await_comeback
    monkeypatch.setattr(Coordinator, "_await_comeback", lambda *given: is_awaited.set() or await_comeback(*given))
    for name in "ab":
        beat(project, name, PATIENCE)
    releasing = in_background(release, project, 1)
    for name in "ab":
        wait_until(lambda name=name: target_of(project, name).may_swap)
        beat(project, name, 0, CanaryResult(CanaryState.RUNNING))
    is_awaited.wait(PATIENCE)
    beat(project, "a", PATIENCE, CanaryResult(CanaryState.PASSED))
    wait_until(lambda: states(project, "a") != ["rolling out"])
    beat(project, "a", PATIENCE)
    assert releasing.result().released == ["a"]


def test_replicas_that_went_with_their_node_blame_no_feature_and_let_no_other_lease_run_out(project, start_replica):
    survivor = start_replica(project, name="a")
    for name in "bc":
        beat(project, name, PATIENCE)
    releasing = in_background(release, project, 1)
    for name in "bc":
        wait_until(lambda name=name: target_of(project, name).may_swap)
        assert answer(survivor) == {"a": 1}
        beat(project, name, 0)
    assert releasing.result().released == ["a"]
    assert (survivor.builds, ended(project)) == ([1], [("committed", None)])


def test_a_release_waits_for_a_gate_while_all_replicas_are_silent_and_a_rollback_does_not(project, start_replica):
    assert (release(project, 1).release, release(project, 2).release, held(project)) == (1, 2, {})
    beat(project, "killed", 0)
    assert (project.rollback("a").versions, held(project)) == ({"a": 1}, {})

    releasing = in_background(release, project, 3)
    wait_until(lambda: ended(project)[-1][0] == "proposed")
    start_replica(project, lambda *_: GateFailure("slow"))
    assert "slow" in releasing.result().rejected["a"]


@only_sqlite
def test_a_replica_that_starts_during_a_release_never_answers_from_the_older_plan(project, start_replica, monkeypatch):
    release(project, 1)
    built, released, create_app = threading.Event(), threading.Event(), replica_module.create_app

    def start_slowly(replica):
        built.set()
        released.wait(PATIENCE)
        return create_app(replica)

    running = start_replica(project, name="running")
    monkeypatch.setattr(replica_module, "create_app", start_slowly)
    starting = in_background(lambda: start_replica(project, name="starting"))
    built.wait(PATIENCE)
    report = release(project, 2)
    released.set()
    assert answer(running) == answer(starting.result()) == {"a": 2}
    assert held(project) == {"running": report.release, "starting": report.release}


def test_a_slow_replica_holds_up_no_rollback_and_does_not_answer_until_it_has_caught_up(project, start_replica):
    release(project, 1)
    release(project, 2)
    quick = start_replica(project, name="quick")
    slow = start_replica(project, name="slow", lease_seconds=1, request_timeout=0.2)
    with stalled_builds(slow):
        assert project.rollback("a").versions == {"a": 1}
        assert answer(quick) == {"a": 1}
        with pytest.raises(HTTPError, match="catching up") as refusal:
            answer(slow)
        assert refusal.value.status == 503
    wait_until(lambda: held(project) == {"quick": 3, "slow": 3})
    assert answer(slow) == {"a": 1}


def test_a_rollback_does_not_wait_for_the_canary_of_another_release(project, start_replica):
    release(project, 1)
    release(project, 2)
    go_on = threading.Event()
    replica = start_replica(project, lambda *_: go_on.wait(PATIENCE) and None, lease_seconds=1)
    releasing = in_background(replica.finish, submit(project, b=features(b="request.user")))
    wait_until(lambda: replica.rollouts)
    assert (project.rollback("a").versions, states(project, "b")) == ({"a": 1}, ["rolling out"])
    # The canary is still running.
    wait_until(lambda: replica.state().release == project.status()["release"])
    assert answer(replica) == {"a": 1}
    go_on.set()
    assert releasing.result().released == ["b"]
    assert ("abandoned", "a rollback went first") in ended(project)
    assert answer(replica) == {"a": 1, "b": 0}


@only_sqlite
def test_a_replica_that_misses_the_look_between_two_commits_does_not_step_back(project, start_replica, monkeypatch):
    release(project, 1)
    replica, read_target = start_replica(project), ScriptedReplica._read_target

    def miss_the_second_release(self, registry, read_at):
        if registry.live_release() != 2:
            read_target(self, registry, read_at)

    monkeypatch.setattr(ScriptedReplica, "_read_target", miss_the_second_release)
    release(project, 2)
    with stalled_builds(replica):
        retiring = in_background(project.retire, "a")
        wait_until(lambda: replica._target.committed == 3)
        assert answer(replica) == {"a": 2}
    assert (retiring.result().release, answer(replica)) == (3, {})


@only_sqlite
def test_a_command_with_nothing_to_do_still_waits_for_the_replicas(project, start_replica, monkeypatch):
    release(project, 1)
    release(project, 2)
    replica, looks = start_replica(project), []
    with stalled_builds(replica):
        in_background(project.rollback, "a")
        wait_until(lambda: replica._target.committed == 3)
        monkeypatch.setattr("fulmen.jobs.release.api.wait_until", lambda done: looks.append(done()) or wait_until(done))
        again = in_background(project.release)
        wait_until(lambda: looks or again.done())
    assert (looks, again.result().released, answer(replica)) == ([False], [], {"a": 1})


@only_sqlite
def test_a_replica_starts_and_stops_while_the_registry_is_locked(project, start_replica):
    release(project, 1)
    with Stores(project.settings).registry.write():
        replica = start_replica(project, lease_seconds=1)
        assert answer(replica) == {"a": 1}
        replica.close()


@only_sqlite
@pytest.mark.parametrize("failing", [["write"], ["write", "read"]])
def test_a_replica_serves_on_past_its_lease_while_the_registry_fails(project, start_replica, monkeypatch, failing):
    release(project, 1)
    replica, attempts = start_replica(project, lease_seconds=1), []

    def fail(**options):
        attempts.append(options)
        raise fm.StorageError("database or disk is full")

    for method in failing:
        monkeypatch.setattr(replica.stores.registry, method, fail)
    wait_until(lambda: not held(project) and sum(map(bool, attempts)) > 4)
    assert answer(replica) == {"a": 1}
    if "read" not in failing:
        project.retire("a")
        wait_until(lambda: answer(replica) == {})


@only_sqlite
def test_a_replica_starts_on_a_registry_that_takes_no_write(project, start_replica):
    release(project, 1)
    with Stores(project.settings).registry._database.transaction(write=True) as connection:
        connection.exec_driver_sql(
            "CREATE TRIGGER full BEFORE INSERT ON replicas BEGIN SELECT RAISE(FAIL, 'database or disk is full'); END"
        )
    assert (answer(start_replica(project)), held(project)) == ({"a": 1}, {})


def test_a_lease_outlasts_a_silent_registry_but_not_a_frozen_process_or_a_known_release(monkeypatch):
    clock = SimpleNamespace(now=1000)
    monkeypatch.setattr(replica_module, "time", SimpleNamespace(time=lambda: clock.now))
    lease = ServingLease(10)

    def run_for(seconds):
        validity = []
        for _ in range(seconds):
            clock.now += 1
            lease.watch()
            validity.append(lease.is_valid())
        return validity

    lease.note_heartbeat(clock.now, is_current=True)
    assert all(run_for(60))
    lease.note_read(is_current=False)
    assert not lease.is_valid()
    lease.note_read(is_current=True)
    assert lease.is_valid()

    clock.now += 60
    assert not lease.is_valid()
    assert run_for(5) == [False, False, False, True, True]
    lease.note_heartbeat(clock.now, is_current=False)
    assert not lease.is_valid()
