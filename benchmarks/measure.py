"""Timing and reporting."""

import resource
import statistics
import time
from pathlib import Path


def side_by_side(contenders, rounds, calls, clock=time.perf_counter, slow=()):
    """The median seconds of one call of each function. They take turns, so that drift touches all alike.

    Each call gets a number that no other call of that function gets. The `slow` ones are called once a round.
    """
    samples = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, function in contenders.items():
            for number in range(turn * calls, (turn + 1) * calls, calls if name in slow else 1):
                start = clock()
                function(number)
                samples[name].append(clock() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes():
    """The most memory that this process has held."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux getrusage starts from the parent's peak.
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024


def post(connection, path, body, headers):
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    answer = response.read()
    assert response.status == 200, answer
    return answer


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def show(label, figure):
    print(f"  {label:<62} {figure}", flush=True)


def show_times(seconds):
    for label, time_taken in seconds.items():
        show(label, duration(time_taken))


def show_target(label, value, *, at_most=None, at_least=None, unit="x"):
    met = value <= at_most if at_least is None else value >= at_least
    target = f"at most {at_most}" if at_least is None else f"at least {at_least}"
    show(label, f"{value:,.2f}{unit}  (target: {target}{unit}, {'met' if met else 'MISSED'})")
