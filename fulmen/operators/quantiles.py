"""Quantiles, by linear interpolation between the two nearest values.

The approximate one is the exact quantile of values rounded to seven significant bits. That leaves 64 values between
one power of two and the next, so a long history is summed up in a map from each to its count, and merging is exact.
"""

import sys
from typing import Any

from fulmen.errors import DefinitionError
from fulmen.operators.accumulators import Accumulator, Mergeable, accumulate
from fulmen.operators.frequencies import Tally, add_to_tally, begin_tally, by_word, intern_in_order
from fulmen.operators.jit import Bytes, Ints, inline
from fulmen.operators.machine import cell_from_float, float_from_cell, unsigned_remainder
from fulmen.operators.node import Params
from fulmen.operators.packed import count_at, entry_count, head_bytes, item_at, put_entry
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import Pool, intern, mix, reserve, text_of
from fulmen.operators.types import INT_MAX, DType
from fulmen.operators.windows import Aggregate, Form, Scanned

#: Of the 53 significant bits of a float.
_DROPPED_BITS = 46
_HALF_STEP = 1 << (_DROPPED_BITS - 1)
_LARGEST = cell_from_float(sys.float_info.max)


@inline
def _key(value: float) -> int:
    """An int that is ordered as the floats are. Both zeros are 0."""
    size = cell_from_float(value) & INT_MAX
    return -size if value < 0 else size


@inline
def _rounded_key(value: float) -> int:
    size = min((cell_from_float(value) & INT_MAX) + _HALF_STEP, _LARGEST) >> _DROPPED_BITS << _DROPPED_BITS
    return -size if value < 0 else size


@inline
def _value(key: int) -> float:
    return -float_from_cell(-key) if key < 0 else float_from_cell(key)


@inline
def _position(count: int, q: int) -> tuple[int, float]:
    """The rank at or below a quantile, and how far the quantile lies towards the next."""
    position = float_from_cell(q) * (count - 1)
    return int(position), position - int(position)


@inline
def _between(low_key: int, high_key: int, fraction: float) -> tuple[int, int]:
    low, high = _value(low_key), _value(high_key)
    # Across zero the difference may overflow. Elsewhere it is the more exact form.
    value = low * (1 - fraction) + high * fraction if low < 0 < high else low + (high - low) * fraction
    return cell_from_float(min(value, high)), VALID


@inline
def _select(keys: Ints, rank: int) -> None:
    """Hoare's selection: puts the key of this rank in its place, with none greater before it or less after it."""
    start, last = 0, len(keys) - 1
    while start < last:
        # A scattered pivot, so that no usual order of events is the slow one.
        pivot = keys[start + unsigned_remainder(mix(start * len(keys) + last), last - start + 1)]
        left, right = start, last
        while left <= right:
            while keys[left] < pivot:
                left += 1
            while keys[right] > pivot:
                right -= 1
            if left <= right:
                keys[left], keys[right] = keys[right], keys[left]
                left, right = left + 1, right - 1
        start, last = left if right < rank else start, right if rank < left else last


@inline
def _quantile_of_keys(scan: Scanned, state: int, count: int, at: int, q: int) -> tuple[int, int]:
    if count == 0:
        return 0, NULL
    keys = scan.scratch[:count]
    rank, fraction = _position(count, q)
    _select(keys, rank)
    above = keys[count - 1]
    for place in range(rank + 1, count):
        above = min(above, keys[place])
    return _between(keys[rank], above, fraction)


def _listing(key: Any) -> Accumulator:
    @inline
    def take(scan: Scanned, state: int, value: float, event: int, count: int, q: int) -> int:
        scan.scratch[count - 1] = key(value)
        return state

    return Accumulator(inline(lambda scan, most: 0), take, _quantile_of_keys)


@inline
def _tally_rounded(scan: Scanned, tally: Tally, value: float, event: int, count: int, q: int) -> Tally:
    return add_to_tally(scan, tally, _rounded_key(value), event, count, q)


_intern_tally = intern_in_order(by_word, is_pooled=False, as_list=False)


@inline
def _merge_counts(a: int, b: int, count: int, c: int, d: int, older: int, q: int, pool: Pool) -> tuple[int, int]:
    left, right = text_of(pool, a), text_of(pool, c)
    left_entries, right_entries = entry_count(left), entry_count(right)
    draft = reserve(pool, len(left) + len(right))
    if len(draft) < len(left) + len(right):
        return 0, 0
    on_left = on_right = entries = 0
    while on_left < left_entries or on_right < right_entries:
        left_key = item_at(left, on_left) if on_left < left_entries else INT_MAX
        right_key = item_at(right, on_right) if on_right < right_entries else INT_MAX
        total = 0
        if left_key <= right_key:
            total, on_left = total + count_at(left, on_left), on_left + 1
        if right_key <= left_key:
            total, on_right = total + count_at(right, on_right), on_right + 1
        put_entry(draft, entries, min(left_key, right_key), total)
        entries += 1
    return intern(pool, draft[: head_bytes(entries)]), 0


@inline
def _key_of_rank(counts: Bytes, rank: int) -> int:
    entry = 0
    while entry + 1 < entry_count(counts) and rank >= count_at(counts, entry):
        entry, rank = entry + 1, rank - count_at(counts, entry)
    return item_at(counts, entry)


@inline
def _quantile_of_counts(code: int, b: int, count: int, at: int, q: int, pool: Pool) -> tuple[int, int]:
    counts = text_of(pool, code)
    if count == 0 or entry_count(counts) == 0:
        return 0, NULL
    rank, fraction = _position(count, q)
    return _between(_key_of_rank(counts, rank), _key_of_rank(counts, rank + 1), fraction)


_SKETCH = Mergeable(
    save=inline(lambda scan, tally: (_intern_tally(scan, tally, INT_MAX), 0)),
    merge=_merge_counts,
    finish=_quantile_of_counts,
    pooled=True,
    intake=(begin_tally, _tally_rounded),
)


def _read_q(params: Params) -> int:
    if not 0 <= params["q"] <= 1:
        raise DefinitionError(f"a quantile is from 0 to 1, such as 0.95, not {params['q']}")
    return cell_from_float(params["q"])


def _quantile(name: str, form: Form) -> Aggregate:
    return Aggregate(name=name, params={"q": float}, param=_read_q, forms={DType.FLOAT: form})


QUANTILE = _quantile("quantile", accumulate(DType.FLOAT, _listing(_key)))
APPROX_QUANTILE = _quantile("approx_quantile", accumulate(DType.FLOAT, _listing(_rounded_key), _SKETCH))
