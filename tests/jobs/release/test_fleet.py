"""The order of a rollout, and what it makes of replicas that die or hang. Scripted replicas answer a real mailbox."""

import threading
from datetime import UTC, datetime

import pytest

import fulmen as fm
from fulmen.jobs.release.fleet import ServerFleet
from fulmen.platform.mailbox import Mailbox
from fulmen.platform.replicas import GateFailure, GateRules, Probe, ReplicaState
from fulmen.platform.settings import load_settings
from fulmen.serve.replica import Member
from tests.support.servers import PATIENCE, wait_until

PROBE = Probe({"id": 2**63 - 1, "text": "é\x00", "vector": [0.5]}, datetime(2024, 1, 1, microsecond=1, tzinfo=UTC))


class Scripted:
    """Notes each call in `calls`, and lets `script` act on it."""

    def __init__(self, settings, name, calls, script):
        def noted(method, *arguments):
            calls.append((name, method))
            return script(self, method, *arguments)

        def activate(release: int, rules: GateRules, probes: list[Probe], changed: list[str]):
            return noted("activate", rules, probes, changed)

        others = ("prepare", "review", "renew", "put_back", "follow")
        methods = {method: lambda *_, method=method: noted(method) for method in others} | {"activate": activate}
        self.name = name
        self.member = Member(settings, lambda: ReplicaState(name, 1, "plan"), methods)


@pytest.fixture
def settings(tmp_path, postgres_url):
    return load_settings(tmp_path, {"registry_url": postgres_url, "lease_seconds": 2, "gate_latency_ms": 7})


@pytest.fixture
def start(settings):
    started = []

    def start(names, script=lambda *_: None):
        calls = []
        # A long lease, so that none is missed on a busy machine.
        patient = settings.model_copy(update={"lease_seconds": PATIENCE})
        started.extend(Scripted(patient, name, calls, script) for name in names)
        return calls

    yield start
    for replica in started:
        replica.member.leave()


def test_one_replica_tries_a_plan_before_the_others_build_it(settings, start):
    calls = start("abc")
    assert ServerFleet(settings).roll_out(2, [], ["f"]) is None
    steps = [call for call in calls if call[1] != "renew"]
    assert steps[:2] == [("a", "activate"), ("a", "review")]
    assert sorted(steps[2:5]) == [(name, "prepare") for name in "abc"]
    assert steps[5:] == [("b", "activate"), ("b", "review"), ("c", "activate"), ("c", "review")]


def test_a_gate_gets_its_probes_unchanged_and_its_failure_puts_all_back(settings, start):
    given, failure = [], GateFailure("overflow\x00", ("f",))

    def script(replica, method, *arguments):
        if (replica.name, method) == ("b", "activate"):
            given.extend(arguments)
            return failure

    calls = start("abc", script)
    assert ServerFleet(settings).roll_out(2, [PROBE], ["f", "g"]) == failure
    assert given == [GateRules(2, 0.1, 7), [PROBE], ["f", "g"]]
    assert ("c", "activate") not in calls
    assert {name for name, method in calls if method == "put_back"} == set("abc")


def test_a_replicas_error_is_no_features_fault(settings, start):
    def script(replica, method, *_):
        if method == "activate":
            raise fm.StorageError("the disk is full")

    start("a", script)
    with pytest.raises(fm.FulmenError, match="The replica a failed: the disk is full"):
        ServerFleet(settings).roll_out(2, [], ["f"])


def test_a_plan_that_kills_replicas_is_stopped_at_the_second(settings, start):
    def script(replica, method, *_):
        if method in ("activate", "prepare"):
            replica.member.leave()

    calls = start("abc", script)
    assert "a and b died" in ServerFleet(settings).roll_out(2, [], ["f"]).cause
    assert {method for name, method in calls if name == "c"} <= {"renew", "put_back"}


def test_replicas_that_went_with_their_node_blame_no_feature(settings, start):
    calls = start("c")
    for name, seconds in (("a", 1), ("b", 1.5)):
        Mailbox(settings).report(ReplicaState(name, 1, "plan"), seconds, {})
    assert ServerFleet(settings).roll_out(2, [], ["f"]) is None
    assert ("c", "activate") in calls


def test_a_replica_that_hangs_lets_no_other_lease_run_out(settings, start):
    let_go = threading.Event()

    def script(replica, method, *_):
        if (replica.name, method) == ("b", "renew"):
            let_go.wait(PATIENCE)
        if (replica.name, method) == ("a", "review"):
            wait_until(lambda: calls.count(("a", "renew")) >= 3)
            let_go.set()

    calls = start("ab", script)
    assert ServerFleet(settings).roll_out(2, [], ["f"]) is None


def test_a_release_waits_for_a_gate_while_all_replicas_are_silent_and_a_rollback_does_not(settings, start):
    mailbox, fleet = Mailbox(settings), ServerFleet(settings)
    assert (fleet.replicas(), fleet.roll_out(2, [], ["f"])) == ([], None)
    mailbox.create()
    mailbox.report(ReplicaState("killed", 1, "plan"), 0, {})
    assert (fleet.replicas(), fleet.roll_out(2, [], [])) == ([], None)

    replacing = threading.Timer(0.5, start, ("a", lambda *_: GateFailure("slow")))
    replacing.start()
    assert fleet.roll_out(3, [], ["f"]) == GateFailure("slow")
    replacing.join()
