"""Whether two computations of a feature agree."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

#: Floats are added up in another order on each path. They agree to this share of the feature's largest value.
TOLERANCE = 1e-9


def differing(served: pa.Array, replayed: pa.Array, scale: float) -> NDArray[np.bool_]:
    """`scale` is `magnitude(served)`, or that of a column of which `served` is a part."""
    if served.equals(replayed):
        return np.zeros(len(served), np.bool_)
    if pa.types.is_floating(served.type):
        a, b = served.to_numpy(zero_copy_only=False), replayed.to_numpy(zero_copy_only=False)
        return np.asarray(~np.isclose(a, b, rtol=TOLERANCE, atol=TOLERANCE * scale, equal_nan=True))
    pairs = zip(served.to_pylist(), replayed.to_pylist(), strict=True)
    return np.array([not _agree(a, b, scale) for a, b in pairs], np.bool_)


def magnitude(values: pa.Array) -> float:
    while pa.types.is_nested(values.type) and not pa.types.is_map(values.type):
        values = values.flatten()
    if not pa.types.is_floating(values.type):
        return 0.0
    return float(np.abs(values.drop_null().to_numpy()).max(initial=0))


def _agree(a: object, b: object, scale: float) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return abs(a - b) <= TOLERANCE * (scale + abs(b))
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_agree(*pair, scale) for pair in zip(a, b, strict=True))
    return a == b
