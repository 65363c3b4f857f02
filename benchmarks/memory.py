"""What the plan adds to a process, and whether anything grows over 100,000 requests."""

import gc
import json
import subprocess
import sys

import psutil

import fulmen as fm
from benchmarks.measure import show, show_target
from benchmarks.workload import USERS, request

REQUESTS = 100_000


def _megabytes():
    """Resident memory but for mapped files: the store's pages are the operating system's cache."""
    gc.collect()
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 1e6


def _serve(engine, numbers):
    for number in numbers:
        fields, at = request(number)
        values = engine.get(fields, at=at).to_numpy()
    return values


def _measure_here(root, small_root):
    # A plan of 25 of the features loads the same libraries and kernels, which are not the plan.
    _serve(fm.Project(small_root).engine(), [0])
    readings = {"before": _megabytes()}
    engine = fm.Project(root).engine()
    _serve(engine, range(USERS))
    readings["warm"], objects = _megabytes(), len(gc.get_objects())
    values = _serve(engine, range(USERS, USERS + REQUESTS))
    readings |= {"after": _megabytes(), "objects": len(gc.get_objects()) - objects}
    print(json.dumps({**readings, "values": values[0].tolist()}))


def run(workload):
    root, small = workload.project.settings.root, workload.folder / "ads-25"
    small.mkdir()
    (small / "features").symlink_to(root / "features")
    assert len(fm.Project(small).release("c0_phone_1h_*").released) == 25
    done = subprocess.run([sys.executable, "-m", __name__, root, small], stdout=subprocess.PIPE, check=True)
    readings = json.loads(done.stdout)
    workload.check(USERS + REQUESTS - 1, sorted(workload.declared), readings["values"])
    show("a fresh process with libraries and kernels loaded", f"{readings['before']:.0f} MB")
    show_target("the plan adds", readings["warm"] - readings["before"], at_most=200, unit=" MB")
    growth = f"{readings['after'] - readings['warm']:+.2f} MB, {readings['objects']:+} objects"
    show(f"after {REQUESTS:,} more requests", growth)


if __name__ == "__main__":
    _measure_here(*sys.argv[1:])
