"""What a UDF's config holds, what its ID follows, and which functions are refused."""

import itertools
import json
import runpy
import textwrap

import pytest

from fulmen.planner.config import load_config
from fulmen.platform.authoring.declarations import FeatureDeclared, collecting

PRELUDE = 'import fulmen as fm\nrequest = fm.request({"x": float})\n'
USE = '\nfm.feature(lambda: f(request.x), name="value")\n'

PLAIN = """
@fm.udf(returns=float)
def f(x, k=2):
    import pyarrow.compute as pc
    if k:
        print(f"{k!r:>{k}} é {x['a']} {{", 'y')
    return pc.multiply(x, k)
"""


@pytest.fixture
def declare(tmp_path):
    """Runs a definition file that defines `f`, and gives the feature that applies it."""
    numbers = itertools.count()

    def run(text, use=USE):
        path = tmp_path / f"definitions{next(numbers)}.py"
        path.write_text(PRELUDE + textwrap.dedent(text) + use, encoding="utf-8")
        with collecting() as declared:
            runpy.run_path(str(path))
        (feature,) = [each for each in declared if isinstance(each, FeatureDeclared)]
        return feature

    return run


def source_of(feature):
    assert feature.error is None
    return json.loads(feature.config.to_json())["nodes"][-1]["params"]["code"]


def test_the_config_holds_the_source_and_the_id_is_fixed(declare):
    feature = declare(PLAIN)
    assert source_of(feature) == PLAIN.removeprefix("\n@fm.udf(returns=float)\n")
    assert feature.config.output.id == "674a64778bd707cf1e7335aef011bf0f"


def test_the_id_ignores_place_indentation_comments_and_docstring(declare):
    moved = """
    def make():
      if True:
        @fm.udf(
            returns=float,
        )
        def f(x,   k=2):  # doubles
          '''A docstring
          of two lines.'''

          import pyarrow.compute as pc
    # a comment out of line
          if k:
          \tprint(f"{k!r:>{k}} é {x['a']} {{",
    'y')
          return \\
              pc.multiply(
                  x, k
              )
        return f
    f = make()
    """
    called = PLAIN.replace("@fm.udf(returns=float)\n", "") + "f = fm.udf(f, returns=float)"
    assert declare(moved).config.to_json() == declare(called).config.to_json() == declare(PLAIN).config.to_json()


@pytest.mark.parametrize(
    ("old", "new"),
    [("k=2", "k=2.0"), ("multiply", "add"), ("=float", "=int"), ("é ", "é  "), ("    return", "        return")],
)
def test_the_id_changes_with_the_code_and_the_type(declare, old, new):
    assert declare(PLAIN.replace(old, new)).config.output.id != declare(PLAIN).config.output.id


def test_text_of_several_lines_is_kept_as_it_is(declare):
    feature = declare("if True:\n  @fm.udf(returns=str)\n  def f(x):\n    return '''a # b\n\n   c'''")
    assert source_of(feature) == "def f(x):\n    return '''a # b\n\n   c'''\n"


def test_loading_a_config_runs_none_of_it(declare, tmp_path):
    mark = tmp_path / "mark"
    feature = declare(f"@fm.udf(returns=float)\ndef f(x, k=open({str(mark)!r}, 'w').close()):\n    return x")
    mark.unlink()
    assert load_config(feature.config.to_json()).output.id == feature.config.output.id
    assert not mark.exists()


def test_the_imports_that_it_uses_go_with_it(declare):
    feature = declare("""
    import functools, json
    import numpy as np
    import os.path, xml.dom
    import xml.sax
    from math import pi as half_turn

    @fm.udf(returns=float)
    @functools.lru_cache(0)
    def f(x: np.ndarray, k=half_turn):
        return [f(y) for y in x if len(os.sep) and xml.dom.Node]
    """)
    assert source_of(feature).splitlines()[:7] == [
        "from math import pi as half_turn",
        "import functools",
        "import numpy as np",
        "import os",
        "import xml",
        "import xml.dom",
        "@functools.lru_cache(0)",
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("K = 2\n@udf\ndef f(x): return x * K", 'the global "K"'),
        ("K = 2\n@udf\ndef f(x, k=K): return x * k", 'the global "K"'),
        ("K = int\n@udf\ndef f(x: K): return x", 'the global "K"'),
        ("K = int\n@udf\ndef f(x) -> K: return x", 'the global "K"'),
        ("K = lambda g: lambda x: g(x)\n@udf\n@K\ndef f(x): return x", 'the global "K"'),
        ("K = 2\n@udf\ndef f(x): return [(lambda: K)() for _ in x]", 'the global "K"'),
        ("K = 2\n@udf\ndef f(x): return f'{K}'", 'the global "K"'),
        ("@udf\ndef f(x):\n global K\n K = x", 'the global "K"'),
        ("@udf\ndef f(x): return misspelt(x)", 'the global "misspelt"'),
        ("@udf\ndef f(x): return __name__", 'the global "__name__"'),
        ("@udf\ndef f(x): return round(x)\ndef round(x): return 1", 'the global "round"'),
        ("import math\nmath = 3\n@udf\ndef f(x): return math", 'the global "math"'),
        ("def make(k):\n @udf\n def f(x): return x * k\n return f\nf = make(2)", '"k", a variable'),
        ("def make(max):\n @udf\n def f(x, k=max): return x\n return f\nf = make(2)", '"max", a variable'),
        ("def make(k):\n @udf\n def f(x):\n  nonlocal k\n return f\nf = make(2)", "'k'"),
        ("f = udf(lambda x: x)", "plain def"),
        ("import math\nf = udf(math.sqrt)", "plain def"),
        ("@fm.udf\ndef f(x): return x", "returns=float"),
        ("@fm.udf(returns='float')\ndef f(x): return x", "the return type of f"),
        ("@udf\ndef f(x, y): return x", "'y'"),
    ],
)
def test_a_function_that_does_not_stand_alone_is_refused(declare, text, named):
    feature = declare("udf = fm.udf(returns=float)\n" + text)
    assert feature.config is None
    assert named in feature.error


def test_a_refused_function_rejects_only_the_features_that_use_it(make_project):
    definitions = """
    import fulmen as fm
    import shared
    from shared import RATE

    request = fm.request({"x": float})

    @fm.udf(returns=float)
    def by_name(x):
        return RATE

    @fm.udf(returns=float)
    def by_module(x):
        return shared.RATE

    applied_at_the_top = by_name(request.x)
    fm.feature(lambda: applied_at_the_top + 1, name="first")
    fm.feature(lambda: by_module(request.x), name="second")
    fm.feature(lambda: request.x * RATE, name="fine")
    """
    report = make_project({"features.py": definitions, "shared.py": "RATE = 2"}).release()
    assert report.released == ["fine"]
    assert (
        'the UDF by_name (features.py:8) cannot be used: it reaches for the global "RATE"' in report.rejected["first"]
    )
    assert 'the global "shared"' in report.rejected["second"]
