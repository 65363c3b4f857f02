"""Runs the Feast yardstick in its own environment, which `make feast` creates."""

import json
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.measure import show

_PYTHON = Path(__file__).parents[1] / ".venv-feast" / "bin" / "python"
_SCRIPT = Path(__file__).parent / "yardsticks" / "feast_lookup.py"


@contextmanager
def feast_modes(views, rows):
    """For each mode, a function that looks up `views` x 200 features for `rows` keys. Empty without Feast or Redis."""
    if not _PYTHON.exists() or not shutil.which("redis-server"):
        show("Feast", "not measured: run `make feast`, and put redis-server on PATH")
        yield {}
        return
    command, pipe = [_PYTHON, _SCRIPT, str(views), str(rows)], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as feast,
    ):

        def answer():
            if not (line := feast.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"The Feast yardstick failed:\n{log.read()}")
            return line

        def look_up(mode, _):
            print(mode, file=feast.stdin, flush=True)
            answer()

        yield {f"Feast on Redis, {mode}": partial(look_up, mode) for mode in json.loads(answer())}
