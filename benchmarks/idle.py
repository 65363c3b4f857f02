"""The CPU that a server with 200 sources uses while nothing happens."""

import shutil
import time

import psutil

import fulmen as fm
from benchmarks.measure import show, show_target
from tests.support.servers import fulmen_serve

SOURCES, SETTLING_SECONDS, SECONDS = 200, 15, 15
DEFINITIONS = f"""
import fulmen as fm

user = fm.request({{"user": int}}).user
for number in range({SOURCES}):
    source = fm.events(f"events_{{number}}", {{"user": int}}, time="ts", keys=["user"])
    fm.feature(lambda: source.lookup(user=user).count(), name=f"count_{{number}}")
"""


def _is_fulmens(process):
    """Its own programs, and the Ray workers that run its code. Serve's controller and proxy are Ray's."""
    command = " ".join(process.cmdline())
    return "-m fulmen " in command or "from fulmen." in command or command.startswith(("ray::ServeRep", "ray::IDLE"))


def _percents_of_a_core(processes):
    def seconds():
        return {process: sum(process.cpu_times()[:2]) for process in processes if process.is_running()}

    before = seconds()
    time.sleep(SECONDS)
    return {process: (used - before[process]) / SECONDS * 100 for process, used in seconds().items()}


def run(workload):
    root = workload.folder / "idle"
    (root / "features").mkdir(parents=True)
    (root / "features" / "features.py").write_text(DEFINITIONS)
    assert len(fm.Project(root).release().released) == SOURCES
    for sent, (label, options) in enumerate({"without Ray": ["--no-ray"], "on Ray": ["--replicas", "1"]}.items(), 1):
        with fulmen_serve(root, *options) as command, fm.Client(str(command.client.base_url)) as client:
            for number in range(SOURCES):
                client.ingest(f"events_{number}", [{"user": 1, "ts": "2024-01-01"}])
            assert list(client.get({"user": 1}).to_dict().values()) == [sent] * SOURCES
            time.sleep(SETTLING_SECONDS)
            server = psutil.Process(command.process.pid)
            used = _percents_of_a_core([server, *server.children(recursive=True)])
            own = sum(percent for process, percent in used.items() if _is_fulmens(process))
            show_target(f"Fulmen's processes {label}, of one core", own, at_most=3, unit="%")
            if "--no-ray" not in options:
                show("Ray's own processes beside them", f"{sum(used.values()) - own:.2f}%")
    shutil.rmtree(root)
