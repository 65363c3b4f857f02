"""Runs the Feast yardstick in its own environment, which `make feast` creates."""

import json
import shutil
import subprocess
from pathlib import Path

from benchmarks.measure import show

_PYTHON = Path(__file__).parents[1] / ".venv-feast" / "bin" / "python"
_SCRIPT = Path(__file__).parent / "yardsticks" / "feast_lookup.py"


def feast_seconds(views, rows):
    """Each mode's seconds for `views` x 200 features and `rows` keys. Empty if Feast or Redis is not installed."""
    if not _PYTHON.exists() or not shutil.which("redis-server"):
        show("Feast", "not measured: run `make feast`, and put redis-server on PATH")
        return {}
    done = subprocess.run([_PYTHON, _SCRIPT, str(views), str(rows)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The Feast yardstick failed:\n{done.stderr}")
    modes = json.loads(done.stdout.splitlines()[-1])
    return {f"Feast on Redis, {mode}": seconds for mode, seconds in modes.items()}
