"""Some values of one feature, summed up for a chart."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.operators.types import DType, Kind, from_micros

_BINS = 24
_MOST_CATEGORIES = 8
_MOST_CHARACTERS_OF_A_CATEGORY = 200
_QUANTILES = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}


class Sample(NamedTuple):
    values: pa.Array
    ready: NDArray[np.bool_]
    #: The time of each value's request.
    times: NDArray[np.int64]
    causes: list[str]


def summarise(sample: Sample, dtype: DType) -> dict[str, Any]:
    """A list or a map is measured by its length, and a vector by its numbers."""
    computed = sample.values.filter(pa.array(sample.ready))
    values, measure = computed.drop_null(), "value"
    if dtype.kind is Kind.VECTOR:
        values, dtype, measure = pc.list_flatten(values), DType.FLOAT, "element"
    elif dtype.kind is not Kind.PLAIN:
        lists = values.cast(pa.list_(values.type.field(0))) if dtype.kind is Kind.MAP else values
        values, dtype, measure = pc.list_value_length(lists).cast(pa.int64()), DType.INT, "length"
    summary = {
        "count": len(sample.values),
        "nulls": computed.null_count,
        "not_ready": len(sample.values) - len(computed),
        "causes": sample.causes,
        "since": from_micros(int(sample.times.min())),
        "until": from_micros(int(sample.times.max())),
        "measure": measure,
    }
    if not len(values):
        return summary
    if dtype in (DType.STR, DType.BOOL):
        return summary | _categories(values)
    return summary | _histogram(
        np.sort((values if dtype is DType.FLOAT else values.cast(pa.int64())).to_numpy()), dtype
    )


def _categories(values: pa.Array) -> dict[str, Any]:
    counted = pa.Table.from_struct_array(pc.value_counts(values))
    top = counted.sort_by([("counts", "descending"), ("values", "ascending")]).slice(0, _MOST_CATEGORIES).to_pylist()
    categories = [{"value": _cut(one["values"]), "count": one["counts"]} for one in top]
    return {"categories": categories, "distinct": len(counted)}


def _cut(value: object) -> object:
    is_long = isinstance(value, str) and len(value) > _MOST_CHARACTERS_OF_A_CATEGORY
    return f"{str(value)[:_MOST_CHARACTERS_OF_A_CATEGORY]}..." if is_long else value


def _histogram(ordered: NDArray[Any], dtype: DType) -> dict[str, Any]:
    """A bin runs from `low` up to `high`. Of floats, only the last one includes its `high`."""
    low, high = ordered[0].item(), ordered[-1].item()
    if dtype is DType.FLOAT:
        # Never high - low, which may overflow.
        inner = (low * (1 - share / _BINS) + high * (share / _BINS) for share in range(1, _BINS))
        starts = sorted({low, *(edge for edge in inner if low < edge < high)})
        ends = [*starts[1:], high]
    else:
        # In Python's integers, which neither round nor overflow.
        width = (high - low) // _BINS + 1
        starts = list(range(low, high + 1, width))
        ends = [min(start + width - 1, high) for start in starts]
    counts = np.diff([*ordered.searchsorted(np.array(starts, ordered.dtype)), len(ordered)]).tolist()
    shown = from_micros if dtype is DType.DATETIME else lambda number: number
    bins = zip(starts, ends, counts, strict=True)
    return {
        "bins": [{"low": shown(start), "high": shown(end), "count": count} for start, end, count in bins],
        "quantiles": {name: shown(ordered[round(q * (len(ordered) - 1))].item()) for name, q in _QUANTILES.items()},
    }
