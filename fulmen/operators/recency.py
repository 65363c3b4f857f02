"""Aggregates in which newer events count for more: `decayed_sum` and `last_n`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators.accumulators import Accumulator, Mergeable, accumulate
from fulmen.operators.cells import writer_for
from fulmen.operators.jit import Slots, inline
from fulmen.operators.machine import cell_from_float, float_from_cell
from fulmen.operators.node import Params
from fulmen.operators.packed import (
    bytes_at,
    count_at,
    entry_count,
    head_bytes,
    intern_entries,
    item_at,
    put_entry,
    put_pooled_entry,
)
from fulmen.operators.status import NULL, VALID
from fulmen.operators.streams import LONGEST_WINDOW
from fulmen.operators.text import Pool, intern, reserve, text_of
from fulmen.operators.types import DType, list_of
from fulmen.operators.windows import TIME_SLOT, Aggregate, Chains, Form, Scanned, Summary, count_param

#: After so many half-lives nothing is left even of the largest float.
_MOST_HALF_LIVES = 2100

#: A sum as of its newest event, and that event's time. No weight is then above 1, however far apart the events are.
Decayed = tuple[float, int]

_write_float = writer_for(DType.FLOAT)


@inline
def _decay(value: float, age: int, half_life: int) -> float:
    half_lives = age / half_life
    if half_lives > _MOST_HALF_LIVES:
        return value * 0.0
    # In two steps, since the whole weight may underflow where the product does not.
    root: float = 2.0 ** (-0.5 * half_lives)
    return value * root * root


@inline
def _add_decayed(scan: Scanned, state: Decayed, value: float, event: int, count: int, half_life: int) -> Decayed:
    time = scan.cells[TIME_SLOT, event]
    newest = time if count == 1 else state[1]
    return state[0] + _decay(value, newest - time, half_life), newest


@inline
def _merge_decayed(
    total: int, newest: int, count: int, older: int, older_time: int, older_count: int, half_life: int, pool: Pool
) -> tuple[int, int]:
    older_now = _decay(float_from_cell(older), newest - older_time, half_life)
    return cell_from_float(float_from_cell(total) + older_now), newest


@inline
def _decayed_at(total: int, newest: int, count: int, at: int, half_life: int, pool: Pool) -> tuple[int, int]:
    return _write_float(_decay(float_from_cell(total), at - newest, half_life) + 0.0 if count else 0.0, VALID)


@inline
def _finish_decayed(scan: Scanned, state: Decayed, count: int, at: int, half_life: int) -> tuple[int, int]:
    return _decayed_at(cell_from_float(state[0]), state[1], count, at, half_life, scan.pool)


def _read_half_life(params: Params) -> int:
    if not 0 < params["half_life"] <= LONGEST_WINDOW:
        raise DefinitionError("a half-life is longer than zero, and at most 9,999 years")
    return int(params["half_life"])


_save_decayed = inline(lambda scan, state: (cell_from_float(state[0]), state[1]))

DECAYED_SUM = Aggregate(
    name="decayed_sum",
    params={"half_life": int},
    param=_read_half_life,
    forms={
        DType.FLOAT: accumulate(
            DType.FLOAT,
            Accumulator(inline(lambda scan, most: (0.0, 0)), _add_decayed, _finish_decayed),
            Mergeable(_save_decayed, _merge_decayed, _decayed_at, pooled=False),
        )
    },
)


# Until a list is finished, an item's count is NULL minus its status: 1 if valid, 0 if null, and negative if it failed.
# So a failure counts only if it is among the last n.


@inline
def _finish_list(code: int, b: int, count: int, at: int, n: int, pool: Pool) -> tuple[int, int]:
    items, lowest = text_of(pool, code if count else 0), 0
    for entry in range(entry_count(items)):
        lowest = min(lowest, count_at(items, entry))
    return (0, NULL - lowest) if lowest < 0 else (code if count else 0, VALID)


def _last_n(dtype: DType) -> Form:
    is_pooled = dtype.is_pooled

    @inline
    def of_events(scan: Scanned, chain: Any, far: Any, near: Any) -> tuple[int, int, int, int]:
        size = min(near - far, chain["param"])
        cells, counts = scan.scratch[:size], scan.scratch[size : 2 * size]
        for entry in range(size):
            event = scan.selected[near - 1 - entry]
            cells[entry], counts[entry] = scan.cells[chain["value"], event], NULL - scan.status[chain["value"], event]
        return size, VALID, intern_entries(scan.pool, cells, counts, is_pooled), 0

    @inline
    def merge(a: int, b: int, count: int, c: int, d: int, older_count: int, n: int, pool: Pool) -> tuple[int, int]:
        if count >= n:
            return a, 0
        newer, older = text_of(pool, a), text_of(pool, c)
        draft = reserve(pool, len(newer) + len(older))
        if len(draft) < len(newer) + len(older):
            return 0, 0
        first_older = entry_count(newer)
        size = min(n, first_older + entry_count(older))
        end = head_bytes(size)
        for entry in range(size):
            items, place = (newer, entry) if entry < first_older else (older, entry - first_older)
            if is_pooled:
                end = put_pooled_entry(draft, entry, bytes_at(items, place), count_at(items, place), end)
            else:
                put_entry(draft, entry, item_at(items, place), count_at(items, place))
        return intern(pool, draft[:end]), 0

    def build(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
        def list_newest(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
            for position in range(len(scan.rows)):
                row, ranks = scan.rows[position], scan.ranks[position]
                for chain in chains:
                    for window in range(chain["start"], chain["stop"]):
                        far, near = np.int64(ranks[far_cuts[window]]), np.int64(ranks[chain["near_cut"]])
                        size, _, code, _ = of_events(scan, chain, far, near)
                        slot, outcome = first_slot + window, _finish_list(code, 0, size, 0, 0, scan.pool)
                        scan.results[slot, row], scan.result_status[slot, row] = outcome

        return list_newest

    return Form(list_of(dtype), build, lambda given, form, taken: Summary(of_events, merge, _finish_list, pooled=True))


LAST_N = Aggregate(name="last_n", params={"n": int}, param=count_param, generic=_last_n)
