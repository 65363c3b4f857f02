"""How a `Scorer` fits the inputs and outputs that exporters write to a model's columns."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fulmen as fm
from fulmen.operators.types import DType
from fulmen.planner.arrow import arrow_type
from fulmen.platform.scoring import Scorer, Weights
from tests.support.onnx_files import linear, onnx_model

BIG = 2**60 + 1


def scorer(model, types):
    content = model if isinstance(model, bytes) else model.SerializeToString()
    return Scorer(Weights("m", content, {name: DType(spelling) for name, spelling in types.items()}))


def scores(model, ready=None, **columns):
    """Each column is its type and its values."""
    fitted = scorer(model, {name: spelling for name, (spelling, _) in columns.items()})
    table = pa.table({name: pa.array(values, arrow_type(DType(kind))) for name, (kind, values) in columns.items()})
    scored = pa.table(fitted.score_table(table, ready), schema=pa.schema(fitted.fields))
    return {name.removeprefix("m."): values for name, values in scored.to_pydict().items()}


@pytest.mark.parametrize("classes", [[30, 10, 20], ["c", "a", "b"]])
def test_a_classifier_gives_its_labels_and_a_column_for_each_class(classes):
    rows = np.random.default_rng(0).normal(size=(30, 2)).astype(np.float32)
    trained = LogisticRegression().fit(rows, classes * 10)
    found = scores(to_onnx(trained, rows[:1]), a=("float", rows[:, 0]), b=("float", rows[:, 1]))
    assert found["output_label"] == trained.predict(rows).tolist()
    np.testing.assert_allclose(found["output_probability"], trained.predict_proba(rows), atol=1e-6)


def test_a_double_input_keeps_all_its_digits():
    rows = np.array([[1e9 + 1], [1e9 + 2], [1e9 + 3]])
    model = to_onnx(LinearRegression().fit(rows, [1, 2, 3]), initial_types=[("x", DoubleTensorType([None, 1]))])
    np.testing.assert_allclose(scores(model, a=("float", rows[:, 0]))["variable"], [[1], [2], [3]], atol=1e-5)


def test_a_pipeline_takes_text_and_ints_by_name_and_names_a_category_that_it_does_not_know():
    frame = pd.DataFrame({"shop.kind": ["a", "b"] * 4, "hour@2": [7, 7, 9, 9] * 2, "spend": np.arange(8, dtype="f")})
    encoded = ColumnTransformer([("a", OneHotEncoder(), [0]), ("b", OneHotEncoder(), [1]), ("c", "passthrough", [2])])
    trained = make_pipeline(encoded, LogisticRegression()).fit(frame, [0, 1, 1, 0, 1, 1, 0, 1])
    kinds = StringTensorType, Int64TensorType, FloatTensorType
    model = to_onnx(trained, initial_types=[(name, kind([None, 1])) for name, kind in zip(frame, kinds, strict=True)])
    columns = {name: (kind, frame[name].tolist()) for name, kind in zip(frame, ("str", "int", "float"), strict=True)}
    found = scores(model, unused=("map[str]", [None] * 8), **columns)
    np.testing.assert_allclose(found["output_probability"], trained.predict_proba(frame), atol=1e-6)
    with pytest.raises(fm.NotReadyError, match="Unknown Category"):
        scores(model, **columns | {"shop.kind": ("str", ["c"] * 8)})


def test_one_input_gets_all_values_side_by_side_with_nan_for_null():
    found = scores(
        onnx_model("(double[N, W] x) => (double[N, W] y)", "y = Identity(x)"),
        count=("int", [3, None]),
        taste=("vector[2]", [[0.5, 1.5], None]),
        seen=("list[int,2]", [[7, -1], [8, 9]]),
        new=("bool", [True, None]),
        at=("datetime", [1_500_000, None]),
    )
    nan = np.nan
    np.testing.assert_array_equal(found["y"], [[3, 0.5, 1.5, 7, -1, 1, 1.5], [nan, nan, nan, 8, 9, nan, nan]])


def test_several_inputs_take_their_own_types_and_shapes():
    model = onnx_model(
        "(int64[N] id, int32[N, 1] n, bool[N] new, float[N, L, D] seen, string[N, 2] tags) "
        "=> (int64[N] a, int32[N, 1] b, bool[N] c, float[N, L, D] d, string[N, 2] e)",
        "a = Identity(id) b = Identity(n) c = Not(new) d = Identity(seen) e = Identity(tags)",
    )
    columns = {
        "tags": ("list[str,2]", [["ü", ""]]),
        "id@3": ("int", [BIG]),
        "n": ("int", [5]),
        "new": ("bool", [True]),
        "seen": ("list[vector[1],2]", [[[1.0], [2.0]]]),
    }
    assert scores(model, **columns) == {"a": [BIG], "b": [[5]], "c": [False], "d": [[[1], [2]]], "e": [["ü", ""]]}
    with pytest.raises(fm.NotReadyError, match='"n" has a value that is out of range, as the input "n" is int32'):
        scores(model, **columns | {"n": ("int", [BIG])})


def test_a_null_that_an_input_cannot_take_gives_no_score():
    model = onnx_model("(int64[N] x) => (int64[N] y)", "y = Neg(x)")
    with pytest.raises(fm.NotReadyError, match=r'"a" is null, and the input "x" is int64.*fill_null'):
        scores(model, a=("int", [1, None]))
    ready = np.array([True, True, False, True])
    assert scores(model, ready, a=("int", [None, BIG, 2, 3])) == {"y": [None, -BIG, None, -3]}
    assert scores(model, ready[:1], a=("int", [None])) == {"y": [None]}


@pytest.mark.parametrize("batch", [1, 4, "N"])
@pytest.mark.parametrize("rows", [0, 1, 4, 9])
def test_any_number_of_rows_fits_any_batch_size_and_a_squeezed_output(batch, rows):
    model = onnx_model(f"(float[{batch}, 1] x) => (y)", "y = Squeeze(x)")
    assert scores(model, a=("int", list(range(rows)))) == {"y": list(range(rows))}


@pytest.mark.parametrize(
    ("model", "types", "words"),
    [
        (b"", {"a": "float"}, "is no ONNX model"),
        (b"\x80\x04 a pickle", {"a": "float"}, "is no ONNX model"),
        (linear(1).SerializeToString()[:-9], {"a": "float"}, "is no ONNX model"),
        (onnx_model("(float[N] x) => (float[N] y)", "y = Guess(x)"), {"a": "float"}, "Guess"),
        (linear(1, 2, 3), {"a": "float", "b": "int"}, "takes 3 for each row, and the 2 columns have 2 values"),
        (linear(1), {"a": "vector[2]"}, 'the column "a" has 2 values'),
        (linear(1), {"a": "str"}, 'the column "a", which is str: the input "x" is float32'),
        (linear(1), {"a": "list[int]"}, r"\.pad\(n, value\)"),
        (onnx_model("(int64[N] x) => (y)", "y = Neg(x)"), {"a": "float"}, "which is float"),
        (onnx_model("(float[N] ctr, float[N] b) => (y)", "y = Add(ctr, b)"), {"ctr7": "float", "b": "int"}, '"ctr7"?'),
        (onnx_model("(float[1] a, float[2] b) => (y)", "y = Add(a, b)"), {"a": "int", "b": "int"}, "1 and 2 rows"),
        (onnx_model("(float[N] x) => (y)", "y = ReduceSum(x)"), {"a": "float"}, r"the shape \[1\] for 7 rows"),
        (onnx_model("(float[N] x) => (y)", "y = SequenceConstruct(x)"), {"a": "float"}, "which is no array"),
        (onnx_model("(float[N, W] x) => (y)", "y = MatMul(x, w)", w=np.ones(3, "f")), {"a": "int"}, "rows of ones"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_does_not_fit_is_refused_with_the_reason(model, types, words, capfd):
    with pytest.raises(fm.DefinitionError, match=words):
        scorer(model, types)
    assert capfd.readouterr() == ("", "")


def test_a_scorer_reads_no_file_of_its_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(*range(300)), "m.onnx", save_as_external_data=True, location="m.onnx.data", size_threshold=0)
    with pytest.raises(fm.DefinitionError, match="is no ONNX model"):
        scorer((tmp_path / "m.onnx").read_bytes(), {"a": "vector[300]"})


def test_a_scorer_starts_no_thread_and_leaves_no_trace_for_telemetry(tmp_path):
    program = """
import sys, psutil
from fulmen.operators.types import DType
from fulmen.platform.scoring import Scorer, Weights
weights = Weights("m", sys.stdin.buffer.read(), {"a": DType.FLOAT})
before = psutil.Process().num_threads()
scorer = Scorer(weights)
print(psutil.Process().num_threads() - before)
"""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    content, variables["HOME"] = linear(1).SerializeToString(), str(tmp_path)
    ended = subprocess.run([sys.executable, "-c", program], input=content, capture_output=True, env=variables)
    assert (ended.stdout, ended.stderr, list(tmp_path.iterdir())) == (b"0\n", b"", [])
