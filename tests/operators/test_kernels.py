"""The disk cache of compiled kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fulmen
from fulmen.operators.jit import Ints, Kernel, _describe

PROBE = """
import sys
import numpy as np
from fulmen.operators.jit import Ints, Kernel
from fulmen.planner import layout

def read(words: Ints) -> int:
    return words[layout.SCHEMA]

kernel = Kernel(read)
print(kernel.run(np.arange(10) * 100), "compiled" if "numba" in sys.modules else "loaded")
"""


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, with a program that has one kernel."""
    shutil.copytree(Path(fulmen.__file__).parent, tmp_path / "fulmen", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "home").mkdir()
    return tmp_path


def run(folder, **variables):
    # Root writes to read-only folders unless it gives up that right.
    plain_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder / "home")} | variables
    command = [*plain_user, sys.executable, "probe.py"]
    return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def make_read_only(folder):
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)


def test_a_constant_in_another_module_gives_a_new_kernel(installed):
    assert run(installed) == "100 compiled\n"
    layout = installed / "fulmen/planner/layout.py"
    layout.write_text(layout.read_text().replace("SHAPE, SCHEMA = range(2)", "SHAPE, SCHEMA = 0, 2"))
    assert run(installed) == "200 compiled\n"


@pytest.mark.parametrize(
    "source",
    [
        "TABLE = np.array([{}])\ndef kernel(): return TABLE[0]",
        "LIMIT = np.uint8({})\ndef kernel(): return LIMIT",
        "LIMIT = {}\ndef kernel(): return sum([LIMIT for _ in range(2)])",
        "def callee(step={}): return step\ndef kernel(): return callee()",
        "import enum\nKind = enum.IntEnum('Kind', dict(A={}))\ndef kernel(): return Kind.A",
        "import typing\nRow = typing.NamedTuple('Row', [('a{}', int)])\ndef kernel(row: Row): return row",
    ],
)
def test_whatever_is_compiled_in_names_the_kernel(source):
    def described(number):
        namespace = {"np": np}
        exec(source.format(number), namespace)
        return list(_describe(namespace["kernel"], set()))

    assert described(1) == described(1) != described(2)


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_warm_cache_is_used_where_nothing_can_be_written(installed, is_moved):
    variables = {"NUMBA_CACHE_DIR": str(installed / "kernels")} if is_moved else {}
    assert run(installed, **variables) == "100 compiled\n"
    make_read_only(installed)
    assert run(installed, **variables) == "100 loaded\n"


def test_kernels_run_with_no_cache_at_all(installed):
    make_read_only(installed)
    assert run(installed) == "100 compiled\n"
    assert list(installed.rglob("*.kernel")) == []


def test_a_damaged_file_is_compiled_again(installed):
    run(installed)
    (file,) = installed.rglob("*.kernel")
    file.write_bytes(file.read_bytes()[:-100])
    assert [run(installed), run(installed)] == ["100 compiled\n", "100 loaded\n"]


def test_a_program_can_use_numba_itself_after_kernels_were_compiled_or_loaded(installed):
    own = "import numba\nprint(numba.njit(lambda words: words.view(np.uint8).reshape(2, 8).sum())(np.arange(2)))"
    (installed / "probe.py").write_text(PROBE + own)
    assert [run(installed), run(installed)] == ["100 compiled\n1\n", "100 loaded\n1\n"]


def test_a_kernel_that_is_loaded_without_numba_can_raise(installed):
    (installed / "probe.py").write_text(PROBE + "try:\n    kernel.run()\nexcept TypeError:\n    print('refused')")
    assert [run(installed), run(installed)] == ["100 compiled\nrefused\n", "100 loaded\nrefused\n"]


def _halves(words: Ints, place: int) -> tuple[int, bool]:
    if place < 0:
        raise ValueError
    return words.view(np.uint32)[place], len(words.view(np.uint8)) == 16


@pytest.mark.parametrize("checked", [False, True])
def test_a_call_that_goes_wrong_raises(monkeypatch, checked):
    monkeypatch.setattr(Kernel, "check_arguments", checked)
    kernel, words = Kernel(_halves).run, np.array([1, 7])
    assert kernel(words, np.int64(2)) == (7, True)
    for arguments in [(words,), (words, "2"), (words[None], 0), (None, 0), *[(words.astype(float), 0)] * checked]:
        with pytest.raises(TypeError):
            kernel(*arguments)
    with pytest.raises(RuntimeError, match="halves"):
        kernel(words, -1)
