"""`predict` for 500 candidates of the ads example, against `get` and onnxruntime alone.

onnxruntime alone runs on inputs that are ready, so building them from the features counts against `predict`. Every
request has another user and order of candidates.
"""

import os
import random
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fulmen as fm
from benchmarks.measure import show, show_target, show_times, side_by_side
from fulmen.platform.examples import TRAINING_ROWS, create_project

CANDIDATES, USERS, ROWS = 500, 1000, 20_000
ROUNDS, CALLS = 30, 10
#: scikit-learn's trees sum in 64 bits, and onnxruntime's in 32.
TOLERANCE = 1e-5


def train(frame, clicked):
    """By model: the fitted pipeline, what it takes, and its ONNX file."""
    matrix, names = frame.to_numpy(), list(frame.columns)
    linear = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression()).fit(matrix, clicked)
    trees = make_pipeline(SimpleImputer(), GradientBoostingClassifier(random_state=0)).fit(matrix, clicked)
    by_name = ColumnTransformer([("numbers", make_pipeline(SimpleImputer(), StandardScaler()), names)])
    named = make_pipeline(by_name, LogisticRegression()).fit(frame, clicked)
    inputs = [(name, FloatTensorType([None, 1])) for name in names]
    return {
        "linear": (linear, matrix, to_onnx(linear, matrix[:1], options={"zipmap": False})),
        "trees": (trees, matrix, to_onnx(trees, matrix[:1])),
        "named_inputs": (named, frame, to_onnx(named, initial_types=inputs, options={"zipmap": False})),
    }


def alone(onnx_file):
    """A session of onnxruntime on one thread, as Fulmen's."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(onnx_file.SerializeToString(), options)


def compare(engine, name, session):
    orders = [random.Random(number).sample(range(CANDIDATES), CANDIDATES) for number in range(ROUNDS * CALLS)]
    candidates, start = [pa.table({"ad_id": order}) for order in orders], datetime.now(UTC)

    def query(number):
        return {"user_id": number * 997 % USERS}, candidates[number], start + timedelta(milliseconds=17 * number)

    def inputs(number):
        result = engine.get(*query(number), model=name)
        matrix = result.to_numpy().astype(np.float32)
        if len(session.get_inputs()) == 1:
            return {session.get_inputs()[0].name: matrix}
        return {column: matrix[:, [place]] for place, column in enumerate(result.names)}

    feeds = [inputs(number) for number in range(len(orders))]
    for number in range(0, len(orders), CALLS):
        expected = session.run(None, feeds[number])[1]
        chances = engine.predict(*query(number), model=name).popitem()[1]
        np.testing.assert_array_equal(chances[:, 1], [row[1] for row in expected])
    seconds = side_by_side(
        {
            f"{name}: get": lambda number: engine.get(*query(number), model=name),
            f"{name}: onnxruntime alone": lambda number: session.run(None, feeds[number]),
            f"{name}: predict": lambda number: engine.predict(*query(number), model=name),
        },
        ROUNDS,
        CALLS,
    )
    show_times(seconds)
    get, runtime, predict = seconds.values()
    show_target(f"{name}: predict against the sum of the two", predict / (get + runtime), at_most=1.2)


def run(workload):
    root = workload.folder / "predict"
    with patch("fulmen.platform.examples.ads._ADS", CANDIDATES):
        files = create_project(root, "ads")
    project = fm.Project(root)
    for source, paths in files.items():
        project.ingest(source, paths)
    assert not project.release().rejected
    rows = pq.read_table(root / TRAINING_ROWS)[-ROWS:]
    features = project.backfill(rows, model="ranker").drop_columns(rows.column_names)
    models = train(features.to_pandas().astype(np.float32), rows["clicked"].to_numpy().astype(int))
    lines = ["import fulmen as fm"]
    for name, (_, _, onnx_file) in models.items():
        (root / f"{name}.onnx").write_bytes(onnx_file.SerializeToString())
        lines.append(f'fm.model("{name}", {features.column_names}, onnx="{name}.onnx")')
    (root / "features" / "scored.py").write_text("\n".join(lines))
    assert project.release().released == sorted(models)
    engine = project.engine()
    engine.warm()

    for name, (pipeline, given, onnx_file) in models.items():
        scored = project.backfill(rows, model=name, score=True)
        chances = fm.to_tensors(scored.select([scored.num_columns - 1])).popitem()[1]
        difference = np.abs(chances - pipeline.predict_proba(given)).max()
        assert difference < TOLERANCE
        show(f"{name}: largest difference from scikit-learn, {ROWS:,} rows", f"{difference:.1e}")
        compare(engine, name, alone(onnx_file))
