"""A dense answer that is filled into a template is what Arrow itself would write."""

from datetime import timedelta

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.serve.encoding import encode_dense
from tests.support.harness import Workbench, second


@pytest.mark.parametrize(
    ("ints", "floats", "times"), [(1, 0, 0), (1, 1, 1), (2, 2, 0), (8, 64, 1), (0, 65, 0), (7, 9, 1)]
)
def test_any_width_and_any_nulls(tmp_path, ints, floats, times):
    request = fm.request({"n": int, "x": float})
    features = {f"i{k}": request.n // k for k in range(1, ints + 1)} | {f"f{k}": request.x / k for k in range(floats)}
    engine = Workbench(tmp_path).engine(features | {f"t{k}": fm.now() for k in range(times)})
    for number, (n, x) in enumerate([(7, 1.5), (None, 2.5), (-9, None), (None, None), (3, 0.5)]):
        at = second(number) + timedelta(microseconds=number % 3)
        result = engine.get({"n": n, "x": x}, at=at)
        assert result.dense_buffers()
        (batch,) = pa.ipc.open_stream(encode_dense(result))
        batch.validate(full=True)
        assert batch.equals(result.to_dense())
        assert batch.schema.metadata[b"at"].decode() == at.isoformat().replace("+00:00", "Z")
