"""The queue and its coordinator, against a real registry and real processes."""

import json
import os
import signal
import subprocess
import sys

import pytest

import fulmen as fm
from fulmen.jobs.release import api
from fulmen.jobs.release.report import ReleaseOptions, report_of
from fulmen.jobs.release.worker import QueueWorker
from fulmen.platform.registry.order import AGEING_SECONDS, OpenQueue
from fulmen.platform.registry.records import Action, Change, ChangeNeeds, ItemKind, Submission
from fulmen.platform.registry.replicas import GateFailure, ReplicaState
from fulmen.platform.runtime.executor import DaemonThreads
from fulmen.platform.stores import Stores
from tests.support.queues import (
    HEADER,
    ROWS,
    SPEND,
    features,
    in_background,
    ship,
    states,
    submit,
    values,
    wait_until,
    write,
)
from tests.support.servers import FULMEN

pytestmark = pytest.mark.slow


def resume(project):
    QueueWorker(Stores(project.settings), DaemonThreads()).run()


def finish(project, ticket):
    return api.finish(Stores(project.settings), DaemonThreads(), ticket)


def test_the_order_of_the_queue():
    def change(id, name, submission=1, action=Action.RELEASE, kind=ItemKind.FEATURE, **values):
        return Change(name, kind, action, id=id, submission=submission, **values)

    changes = [
        change(1, "read"),
        change(2, "dear", cost=9),
        change(3, "cheap", cost=1),
        change(4, "awaited", cost=99),
        change(5, "model", kind=ItemKind.MODEL, cost=5, needs=ChangeNeeds(columns=("awaited",)).to_json()),
        change(6, "urgent", submission=2),
        change(7, "undone", submission=3, action=Action.ROLLBACK),
    ]

    def order(head_start):
        submissions = {1: Submission("a"), 2: Submission("b", 3, created_at=head_start), 3: Submission("c", -9)}
        return [change.name for change in OpenQueue(changes, submissions, {"read": ["m"]}, head_start).in_order()]

    assert order(0) == ["undone", "urgent", "awaited", "cheap", "model", "dear", "read"]
    assert order(4 * AGEING_SECONDS) == ["undone", "awaited", "cheap", "model", "dear", "read", "urgent"]


def test_each_change_has_its_own_state_verdict_and_author(make_project, start_replica):
    project = make_project({"a.py": HEADER})
    project.ingest("events", ROWS)
    ada = submit(project, ReleaseOptions("ada"), a=features(a=SPEND, overflows="mine().count() * 2**62 * request.user"))
    bob = submit(project, ReleaseOptions("bob"), b=features(b="mine().count()"))
    eve = submit(project, ReleaseOptions("eve", priority=5), c=features(c="request.user + 1"))
    queue = project.status()["queue"]
    assert [(change["name"], change["state"], change["author"]) for change in queue[:1]] == [("c", "queued", "eve")]
    assert (len(queue), project.engine().plan.names) == (4, ())

    def falters_once(engine, changed):
        if not replica.rollouts[1:]:
            raise fm.StorageError("the store is down")

    replica = start_replica(project, falters_once)
    resume(project)
    reports = [report_of(replica.stores, ticket) for ticket in (ada, bob, eve)]
    assert [report.released for report in reports] == [["a"], ["b"], ["c"]]
    assert len({report.release for report in reports}) == 3
    assert "overflow" in reports[0].rejected["overflows"]
    assert replica.engine.get({"user": 2}).to_dict() == values(project) == {"a": 2.0, "b": 1, "c": 3}
    assert all(1 <= probe.request["user"] <= 40 for probe in replica.queries)
    assert replica.queries

    (change,) = project.history("a")["changes"]
    assert (change["state"], change["author"], change["version"]) == ("live", "ada", 1)
    assert change["queued_at"] <= change["started_at"] <= change["finished_at"]


def test_what_becomes_ready_during_a_rollout_shares_the_next_after_anything_more_urgent(make_project, start_replica):
    project = make_project({"a.py": HEADER})
    tickets = [
        submit(project, a=features(a="request.user + 1")),
        submit(project, b=features(b="request.user + 2")),
        submit(project, ReleaseOptions(priority=1), c=features(c="request.user + 3")),
    ]
    stores = Stores(project.settings)
    # Another coordinator holds the lease until all three are ready.
    with stores.registry.write() as registry:
        registry.workers.renew("other", 600)
        registry.workers.set_coordinator("other")
    replica = start_replica(project)
    done = in_background(resume, project)
    wait_until(lambda: {change["state"] for change in project.status()["queue"]} == {"rolling out"})
    assert replica.rollouts == []
    with stores.registry.write() as registry:
        registry.workers.renew("other", 0)
    done.result()
    assert replica.rollouts == [["c"], ["a", "b"]]
    assert [report_of(stores, ticket).release for ticket in tickets] == [2, 3, 1]


@pytest.mark.parametrize("names_the_guilty", [True, False])
def test_the_guilty_features_are_found_and_the_rest_ship(make_project, start_replica, names_the_guilty):
    def gate(engine, changed):
        if guilty := tuple({"f2", "f5"}.intersection(engine.plan.names)):
            return GateFailure("too slow", guilty if names_the_guilty else ())

    project = make_project({"a.py": HEADER})
    replica = start_replica(project, gate)
    report = replica.finish(submit(project, a=features(**{f"f{n}": f"request.user + {n}" for n in range(8)})))
    assert report.released == list(replica.engine.plan.names) == ["f0", "f1", "f3", "f4", "f6", "f7"]
    assert all("gate" in reason and "too slow" in reason for reason in report.rejected.values())
    assert (list(report.rejected), project.history("f2")["versions"]) == (["f2", "f5"], [])
    assert replica.state() == ReplicaState("only", report.release, project.engine().plan.id)
    assert (len(replica.rollouts) == 2) == names_the_guilty


def test_a_replica_that_keeps_failing_does_not_jam_the_queue(make_project, start_replica, monkeypatch):
    def gate(engine, changed):
        if "a" in changed:
            raise fm.StorageError("the store is down")

    monkeypatch.setattr("fulmen.jobs.release.rollout._SECONDS_AFTER_A_FAULT", 0.01)
    monkeypatch.setattr("fulmen.jobs.release.worker._FULL_POLL_SECONDS", 0.05)
    project = make_project({"a.py": HEADER})
    replica = start_replica(project, gate)
    assert "the store is down" in replica.finish(submit(project, a=features(a="request.user"))).rejected["a"]
    assert replica.finish(submit(project, b=features(b="request.user"))).released == ["b"]


def test_changes_to_one_name_take_turns_and_are_judged_against_what_the_last_left(make_project):
    project = make_project({"a.py": HEADER})
    one, two = features(a="request.user + 1"), features(a="request.user + 2")
    tickets = [submit(project, a=text) for text in (one, one, two, one)]
    tickets.append(submit(project, b=features(a="request.user + 3")))
    resume(project)
    first, same, second, stale, rival = (report_of(Stores(project.settings), ticket) for ticket in tickets)
    assert (first.versions, same.unchanged, second.versions, stale.held) == ({"a": 1}, ["a"], {"a": 2}, ["a"])
    assert "features/a.py" in rival.rejected["a"]
    assert values(project) == {"a": 4}


def test_a_field_or_column_registered_meanwhile_rejects_only_what_reads_it(make_project):
    project = make_project({"a.py": HEADER})
    first = submit(project, a=features(a=SPEND))
    other = features(spend=SPEND, count="mine().count()").replace('"price": float', '"price": int')
    second = submit(project, b=other)
    third = submit(project, c=features(ranked="request.user + 1").replace("fm.request", "fm.candidate"))
    assert finish(project, first).released == ["a"]
    report = finish(project, second)
    assert (report.released, "registered as float" in report.rejected["spend"]) == (["count"], True)
    assert "already a request field" in finish(project, third).rejected["ranked"]
    assert "features/c.py:3" in project.check("features/c.py").rejected["ranked"]


KILLED = """
import os, sys
import fulmen as fm
from fulmen.jobs.release.rollout import Coordinator
from fulmen.jobs.release.worker import QueueWorker
from fulmen.platform.stores import Stores
from fulmen.platform.runtime.executor import DaemonThreads

def die_after(step, method):
    def dying(*arguments):
        result = method(*arguments)
        return os.kill(os.getpid(), 9) if step == sys.argv[2] else result
    return dying

QueueWorker._validate = die_after("validation", QueueWorker._validate)
Coordinator._roll_out = die_after("rollout", Coordinator._roll_out)
Coordinator._attempt = die_after("commit", Coordinator._attempt)
QueueWorker(Stores(fm.Project(sys.argv[1]).settings), DaemonThreads()).run()
"""


@pytest.mark.parametrize(
    ("step", "state"), [("validation", "validating"), ("rollout", "rolling out"), ("commit", "live")]
)
def test_the_queue_resumes_after_its_coordinator_is_killed(make_project, start_replica, monkeypatch, step, state):
    monkeypatch.setenv("FULMEN_LEASE_SECONDS", "3600")
    project = make_project({"a.py": HEADER})
    ticket = submit(project, a=features(a="request.user + 1"))
    replica = start_replica(project)
    killed = subprocess.run([sys.executable, "-c", KILLED, project.settings.root, step], timeout=240)
    assert (killed.returncode, states(project, "a")) == (-signal.SIGKILL, [state])
    assert project.engine().plan.names == (("a",) if state == "live" else ())

    report = replica.finish(ticket)
    assert (report.versions, replica.engine.release, project.status()["queue"]) == ({"a": 1}, report.release, [])


def test_a_coordinator_that_outlasts_its_lease_commits_nothing(make_project, start_replica):
    def gate(engine, changed):
        if len(replica.rollouts) == 1:
            with replica.stores.registry.write() as registry:
                registry.workers.set_coordinator("a successor, which has died in its turn")

    project = make_project({"a.py": HEADER})
    replica = start_replica(project, gate)
    assert replica.finish(submit(project, a=features(a="request.user"))).release == 2
    assert [release["state"] for release in project.status()["releases"]] == ["committed", "abandoned"]


def test_no_wait_returns_at_once_and_the_change_still_ships(make_project, fulmen):
    project = make_project({"a.py": features(a="request.user + 1", broken="request.nope")})
    # In a process of its own, since the change has to ship after its command has ended.
    line = [*FULMEN, "--project", project.settings.root, "release", "--no-wait", "--priority", "2", "--json"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=240)
    report = json.loads(done.stdout)
    assert (done.returncode, report["queued"], list(report["rejected"])) == (1, ["a"], ["broken"])
    wait_until(lambda: states(project, "a") == ["live"])
    assert project.history("a")["changes"][0]["priority"] == 2
    assert project.history("broken")["changes"][0]["reason"] == report["rejected"]["broken"]
    assert "Release 1 is live" in fulmen("--project", project.settings.root, "status")[1]


def test_a_file_that_does_not_run_is_rejected_in_status_and_history(make_project, fulmen):
    project = make_project({"a.py": features(a="request.user + 1")})
    project.release()
    for _ in range(2):
        reason = ship(project, a="def broken(:").rejected["features/a.py"]
    assert "SyntaxError" in reason
    last = project.status()["recent"][0]
    assert (last["name"], last["kind"], last["state"], last["reason"]) == ("features/a.py", "file", "rejected", reason)
    assert project.history("features/a.py")["changes"] == [last]
    assert (states(project, "a"), project.history("a")["live"]) == (["live", "rejected"], 1)
    for arguments in (["status"], ["history", "features/a.py"], ["history", "a"]):
        assert "SyntaxError" in fulmen("--project", project.settings.root, *arguments)[1]
    assert values(project) == {"a": 3}


def test_the_sample_rejects_what_fails_on_stored_rows_and_nothing_for_lack_of_them(make_project):
    text = features(cast='mine().last("tag").cast(int)', fine=SPEND, unsampled="other.device.cast(int)")
    project = make_project({"a.py": text.replace("def mine", 'other = fm.request({"device": str})\ndef mine')})
    assert project.check().rejected == {}
    project.ingest("events", ROWS)
    checked, report = project.check(), project.release()
    assert (report.released, checked.rejected) == (["fine", "unsampled"], report.rejected)
    assert all(part in report.rejected["cast"] for part in ("features/a.py:6", "cannot be cast", "user="))

    # A check indexes nothing, and yet tries a feature that needs a new key.
    by_tag = 'events.lookup(tag=fm.request({"tag": str}).tag).count() * 2**62'
    write(project, b=features(by_tag=by_tag).replace('keys=["user"]', 'keys=["user", "tag"]'))
    assert "overflow" in project.check("features/b.py").rejected["by_tag"]


def test_the_budget_counts_only_the_nodes_that_a_change_adds(make_project, monkeypatch):
    project = make_project({"a.py": features(a=SPEND)})
    assert project.release().nodes == {"new": project.explain()["nodes"], "shared": 0}
    before = project.explain()["nodes"]
    monkeypatch.setenv("FULMEN_COST_BUDGET", "100")
    project = fm.Project(project.settings.root)
    report = ship(project, b=features(cheap=f"{SPEND} * 2", dear="events.lookup(user=request.user + 1).count()"))
    assert (report.released, "cost_budget" in report.rejected["dear"]) == (["cheap"], True)
    assert report.nodes == {"new": project.explain()["nodes"] - before, "shared": before}

    project.retire("a")
    project.retire("cheap")
    write(project, c=features(again=SPEND))
    assert "cost_budget" in project.check("features/c.py").rejected["again"]


def test_many_files_load_in_parallel_with_the_same_result(make_project):
    files = {f"f{n:02}.py": f"from shared import *\nfm.feature(lambda: one() + {n}, name='f{n:02}')" for n in range(40)}
    project = make_project(files | {"shared.py": HEADER + "one = fm.feature(lambda: request.user, name='one')"})
    write(project, f07="import os; os._exit(3)")
    report = project.check()
    assert (len(report.released), list(report.rejected)) == (40, ["features/f07.py"])


@pytest.mark.parametrize("options", [{"priority": "high"}, {"priority": 2**70}, {"priority": True}, {"accept": "no"}])
def test_bad_options_store_nothing(make_project, options):
    project = make_project({"a.py": features(a="request.user")})
    with pytest.raises(fm.InputError):
        project.release(**options)
    assert not os.path.lexists(project.settings.data_dir)
