import gc
import itertools
import os
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import fulmen as fm
from fulmen.cli import main
from fulmen.operators.jit import Kernel
from fulmen.planner import program

pytest_plugins = ["tests.support.backends"]

Kernel.check_arguments = True
# A test makes few requests, and they should take the way that nearly all take in a server. Batches run the steps.
program.RUNS_BEFORE_TAPE = 0

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws on the constants of whatever modules are loaded, and so on which tests ran before.
providers._get_local_constants = lambda: providers._local_constants

# The tests start over a thousand processes, and NumPy's idle threads would spin in each.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_finish():
    """Every full collection would walk the tests and all the libraries that they import."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def fulmen(monkeypatch, capfd):
    """Runs a command in this process, and gives its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fulmen", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def make_project(tmp_path):
    """Makes a project from the text of one definition file, or from {file name: text}."""
    numbers = itertools.count()

    def make(definitions):
        root = tmp_path / f"project{next(numbers)}"
        files = {"features.py": definitions} if isinstance(definitions, str) else definitions
        (root / "features").mkdir(parents=True)
        for name, text in files.items():
            path = root / "features" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text), encoding="utf-8")
        return fm.Project(root)

    return make
