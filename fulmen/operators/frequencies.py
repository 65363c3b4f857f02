"""How often each value occurs: `counts_by` and `top_k`.

A tally of at most `most` values divides the working space into its distinct cells, their counts and a copy of both to
sort, each `most` words long, and then a hash table of their places.
"""

from collections.abc import Callable
from typing import Any

from fulmen.operators.accumulators import Accumulator, accumulate
from fulmen.operators.cells import canonical_float
from fulmen.operators.jit import Ints, inline
from fulmen.operators.machine import float_from_cell
from fulmen.operators.packed import intern_entries
from fulmen.operators.status import VALID
from fulmen.operators.text import Pool, compare, mix, text_of
from fulmen.operators.types import VALUE_TYPES, DType, list_of, map_of
from fulmen.operators.windows import Aggregate, Form, Scanned, count_param

#: The most values that it may take, the size of its hash table, and the number of distinct values so far.
Tally = tuple[int, int, int]
#: `(pool, cell, count, other_cell, other_count)`: whether an entry comes before another.
Order = Callable[[Pool, int, int, int, int], bool]

_FREE = -1


@inline
def begin_tally(scan: Scanned, most: int) -> Tally:
    size = 2
    while size < 2 * most:
        size *= 2
    table = scan.scratch[4 * most :]
    for bucket in range(size):
        table[bucket] = _FREE
    return most, size, 0


@inline
def add_to_tally(scan: Scanned, tally: Tally, cell: int, event: int, count: int, param: int) -> Tally:
    most, size, distinct = tally
    cells, counts, table = scan.scratch, scan.scratch[most:], scan.scratch[4 * most :]
    bucket = mix(cell) & (size - 1)
    while table[bucket] != _FREE and cells[table[bucket]] != cell:
        bucket = (bucket + 1) & (size - 1)
    if table[bucket] == _FREE:
        table[bucket], cells[distinct], counts[distinct] = distinct, cell, 0
        distinct += 1
    counts[table[bucket]] += 1
    return most, size, distinct


@inline
def _add_float(scan: Scanned, tally: Tally, value: float, event: int, count: int, param: int) -> Tally:
    return add_to_tally(scan, tally, canonical_float(value), event, count, param)


def intern_in_order(before: Order, is_pooled: bool, as_list: bool) -> Callable[[Scanned, Tally, int], int]:
    """Makes `(scan, tally, wanted)`, which gives the code of a tally's first so many entries, by a heap sort."""

    @inline
    def sink(pool: Pool, cells: Ints, counts: Ints, size: int, place: int, cell: int, count: int) -> None:
        """Puts an entry at or below a place of the heap, whose root is its last entry in the order."""
        while 2 * place + 1 < size:
            child = 2 * place + 1
            if child + 1 < size and before(pool, cells[child], counts[child], cells[child + 1], counts[child + 1]):
                child += 1
            if not before(pool, cell, count, cells[child], counts[child]):
                break
            cells[place], counts[place], place = cells[child], counts[child], child
        cells[place], counts[place] = cell, count

    @inline
    def intern_first(scan: Scanned, tally: Tally, wanted: int) -> int:
        most, _, distinct = tally
        size, found, pool = min(wanted, distinct), scan.scratch, scan.pool
        cells, counts = found[2 * most : 2 * most + size], found[3 * most : 3 * most + size]
        for place in range(size - 1, -1, -1):
            sink(pool, cells, counts, size, place, found[place], found[most + place])
        for place in range(size, distinct):
            if before(pool, found[place], found[most + place], cells[0], counts[0]):
                sink(pool, cells, counts, size, 0, found[place], found[most + place])
        for last in range(size - 1, -1, -1):
            cell, count = cells[last], counts[last]
            cells[last], counts[last] = cells[0], 1 if as_list else counts[0]
            if last:
                sink(pool, cells, counts, last, 0, cell, count)
        return intern_entries(pool, cells, counts, is_pooled)

    return intern_first


@inline
def by_word(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
    return cell < other


@inline
def _by_float(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
    return float_from_cell(cell) < float_from_cell(other)


@inline
def _by_text(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
    return compare(text_of(pool, cell), text_of(pool, other)) < 0


def _form(dtype: DType, is_top: bool) -> Form:
    by_value = _by_text if dtype is DType.STR else _by_float if dtype is DType.FLOAT else by_word

    @inline
    def by_frequency(pool: Pool, cell: int, count: int, other: int, other_count: int) -> bool:
        return count > other_count or (count == other_count and by_value(pool, cell, count, other, other_count))

    intern_first = intern_in_order(by_frequency if is_top else by_value, dtype.is_pooled, as_list=is_top)

    @inline
    def finish(scan: Scanned, tally: Tally, count: int, at: int, k: int) -> tuple[int, int]:
        return intern_first(scan, tally, k if is_top else count), VALID

    take: Callable[..., Any] = _add_float if dtype is DType.FLOAT else add_to_tally
    return accumulate(list_of(dtype) if is_top else map_of(dtype), Accumulator(begin_tally, take, finish))


COUNTS_BY = Aggregate(name="counts_by", forms={dtype: _form(dtype, is_top=False) for dtype in VALUE_TYPES})
TOP_K = Aggregate(
    name="top_k",
    params={"k": int},
    param=count_param,
    forms={dtype: _form(dtype, is_top=True) for dtype in VALUE_TYPES},
)
