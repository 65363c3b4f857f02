"""Runs the Feast yardstick in its own environment, which `make feast` creates."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import show

_PYTHON = Path(__file__).parents[1] / ".venv-feast" / "bin" / "python"
_SCRIPT = Path(__file__).parent / "yardsticks" / "feast_lookup.py"


@contextmanager
def feast_modes(widths, rows, calls=1):
    """For each mode, a function that looks up views of so many features for `rows` keys. Empty without Feast or Redis.

    It does so `calls` times, and returns the median seconds as Feast's own process measured them.
    """
    if not _PYTHON.exists() or not shutil.which("redis-server"):
        show("Feast", "not measured: run `make feast`, and put redis-server on PATH")
        yield {}
        return
    # A process for each mode: two stores in one make each other ten times as slow.
    views = ",".join(map(str, widths))
    with _feast(calls, views, rows) as default, _feast(calls, views, rows, "--precompute") as precomputed:
        for look_up in (default, precomputed):
            look_up(0)
        yield {"Feast on Redis, default": default, "Feast on Redis, precomputed vector": precomputed}


@contextmanager
def _feast(calls, *arguments):
    command, pipe = [_PYTHON, _SCRIPT, *map(str, arguments)], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as feast,
    ):

        def look_up(_):
            print(calls, file=feast.stdin, flush=True)
            if not (seconds := feast.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"The Feast yardstick failed:\n{log.read()}")
            return float(seconds)

        yield look_up
