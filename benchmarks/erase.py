"""Erasing a user's two rows, and undoing a batch of two, among 50,000 keys and among 500,000.

Each is timed until the call returns, when no reader can see the rows any more. Clearing their bytes out of large files
follows in another process, once for all erasures of some seconds, and is timed by itself.
"""

import time
from functools import partial

import numpy as np
import pyarrow as pa

import fulmen as fm
from benchmarks.measure import duration, show, show_target, show_times, side_by_side
from fulmen.platform import scrub

DEFINITIONS = """
import fulmen as fm

payments = fm.events("payments", {"user": int, "shop": str, "amount": float}, time="ts", keys=["user"])
request = fm.request({"user": int})
fm.feature(lambda: payments.lookup(user=request.user).count(), name="payments_made")
"""
WITH_VERSIONS = (
    DEFINITIONS.replace('"user": int', '"user": str')
    .replace('"shop"', '"id": str, "shop"')
    .replace('time="ts"', 'time="ts", id="id", updated_at="changed_at"')
)
SIZES = (50_000, 500_000)
ROUNDS = 9


def payments(users):
    chance = np.random.default_rng(0)
    times = np.sort(chance.integers(1_700_000_000, 1_730_000_000, len(users))) * 10**6
    return pa.table(
        {
            "user": chance.permutation(users),
            "shop": pa.array([f"shop {number}" for number in range(1000)]).take(chance.integers(0, 1000, len(users))),
            "amount": chance.random(len(users)),
            "ts": pa.array(times, pa.timestamp("us", "UTC")),
        }
    )


def make_project(root, keys):
    (root / "features").mkdir(parents=True)
    (root / "features" / "payments.py").write_text(DEFINITIONS)
    project = fm.Project(root)
    assert project.release().released == ["payments_made"]
    project.ingest("payments", payments(np.tile(np.arange(keys), 2)))
    batches = [project.ingest("payments", payments(np.full(2, -1))).batch for _ in range(ROUNDS)]
    project.compact()
    return project, batches


def make_project_with_versions(root, keys):
    (root / "features").mkdir(parents=True)
    (root / "features" / "payments.py").write_text(WITH_VERSIONS)
    project, rows = fm.Project(root), payments(np.tile([f"user {number}" for number in range(keys)], 2))
    assert project.release().released == ["payments_made"]
    rows = rows.append_column("id", [[f"payment {number}" for number in range(len(rows))]])
    project.ingest("payments", rows.append_column("changed_at", rows["ts"]))
    project.compact()
    return project


def erase_versions(workload):
    projects = {keys: make_project_with_versions(workload.folder / f"erase-versions-{keys}", keys) for keys in SIZES}

    def erase(project, number):
        assert project.erase("payments", user=f"user {number}").rows == 2

    calls = {f"erase with updated_at among {keys:,} text keys": partial(erase, projects[keys]) for keys in SIZES}
    seconds = side_by_side(calls, ROUNDS, 1)
    show_times(seconds)
    small, large = seconds.values()
    show_target("erase with updated_at: ten times the keys", large / small, at_most=2)
    for project in projects.values():
        scrub.scrub(project._stores)
        engine = project.engine()
        counts = [engine.get({"user": f"user {user}"}).to_dict()["payments_made"] for user in range(ROUNDS + 1)]
        assert counts == [0] * ROUNDS + [2]


def run(workload):
    projects = {keys: make_project(workload.folder / f"erase-{keys}", keys) for keys in SIZES}

    def eraser(project, _):
        def call(number):
            assert project.erase("payments", user=number).rows == 2

        return call

    def undoer(project, batches):
        def call(number):
            assert project.undo("payments", batches[number]).rows == 2

        return call

    # The later work must not fall into another call's time.
    delay, scrub.DELAY_SECONDS = scrub.DELAY_SECONDS, 20
    erase_versions(workload)
    for action, caller in (("undo", undoer), ("erase", eraser)):
        labels = {keys: f"{action} among {keys:,} keys" for keys in SIZES}
        seconds = side_by_side({labels[keys]: caller(*projects[keys]) for keys in SIZES}, ROUNDS, 1)
        show_times(seconds)
        small, large = seconds.values()
        show_target(f"{action}: ten times the keys", large / small, at_most=2)
    scrub.DELAY_SECONDS = delay

    for keys, (project, _) in projects.items():
        start = time.perf_counter()
        scrub.scrub(project._stores)
        show(f"clearing the files afterwards, among {keys:,} keys", duration(time.perf_counter() - start))
        engine = project.engine()
        counts = [engine.get({"user": user}).to_dict()["payments_made"] for user in range(-1, ROUNDS + 1)]
        assert counts == [0] * (ROUNDS + 1) + [2]
