"""The aggregates that need only the edges of a window: `count`, `first`, `last` and `seconds_since_last`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fulmen.operators.cells import writer_for
from fulmen.operators.jit import Slots, inline
from fulmen.operators.machine import cell_from_float
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import Pool
from fulmen.operators.types import SECOND, DType
from fulmen.operators.windows import TIME_SLOT, Aggregate, Chains, Form, Scanned, Summary, fill_results

_NULL = 0, NULL


def _by_edges(
    gives: DType, rule: Callable[..., tuple[Any, int]], over_nothing: tuple[int, int], summary: Summary
) -> Form:
    """`rule(scan, row, value_slot, far_rank, near_rank)` gives (value, status) for a window that holds events."""

    def build(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
        # A rule that passes on an event's value does so as a cell, whatever its type.
        write = writer_for(DType.INT if form.gives is taken else form.gives)

        def read_edges(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
            fill_results(scan, first_slot, first_slot + len(far_cuts), over_nothing)
            for position in range(len(scan.rows)):
                row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
                for chain in chains:
                    near, window = np.int64(ranks[chain["near_cut"]]), np.int64(chain["stop"]) - 1
                    while window >= chain["start"]:
                        far = np.int64(ranks[far_cuts[np.uint64(window)]])
                        if far == near:
                            break
                        value, outcome = rule(scan, row, chain["value"], far, near)
                        slot = np.uint64(first_slot + window)
                        scan.results[slot, row], scan.result_status[slot, row] = write(value, outcome)
                        window -= 1

        return read_edges

    return Form(gives, build, lambda given, form, taken: summary, walks=False)


@inline
def _count(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[int, int]:
    return near - far, VALID


@inline
def _seconds_since_last(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[float, int]:
    return (scan.at[row] - scan.cells[TIME_SLOT, scan.selected[np.uint64(near - 1)]]) / SECOND, VALID


@inline
def _first(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[int, int]:
    if near == far:
        return 0, NULL
    event = scan.selected[far]
    return scan.cells[value, event], int(scan.status[value, event])


@inline
def _last(scan: Scanned, row: int, value: int, far: int, near: int) -> tuple[int, int]:
    return _first(scan, row, value, max(far, near - 1), near)


_keep_newer = inline(lambda a, b, count, older_a, older_b, older_count, param, pool: (a, b))
_keep_older = inline(lambda a, b, count, older_a, older_b, older_count, param, pool: (older_a, older_b))


def _one_event(rule: Callable[..., tuple[int, int]], merge: Callable[..., tuple[int, int]], pooled: bool) -> Summary:
    """A summary that holds one event's cell and status."""

    @inline
    def of_events(scan: Scanned, chain: Any, far: int, near: int) -> tuple[int, int, int, int]:
        cell, status = rule(scan, 0, chain["value"], far, near)
        return near - far, VALID, cell, status

    finish = inline(lambda cell, status, count, at, param, pool: (cell, status) if count else (0, NULL))
    return Summary(of_events, merge, finish, pooled)


@inline
def _seconds_since(time: int, status: int, count: int, at: int, param: int, pool: Pool) -> tuple[int, int]:
    return (cell_from_float((at - time) / SECOND), VALID) if count else (0, NULL)


# An aggregate without a value has the events' times in its place.
_NEWEST_TIME = _one_event(_last, _keep_newer, pooled=False)
_COUNTED = replace(_NEWEST_TIME, finish=inline(lambda a, b, count, at, param, pool: (count, VALID)))

COUNT = Aggregate(name="count", forms={None: _by_edges(DType.INT, _count, (0, VALID), _COUNTED)})
SECONDS_SINCE_LAST = Aggregate(
    name="seconds_since_last",
    forms={None: _by_edges(DType.FLOAT, _seconds_since_last, _NULL, replace(_NEWEST_TIME, finish=_seconds_since))},
)
FIRST = Aggregate(
    name="first",
    generic=lambda dtype: _by_edges(dtype, _first, _NULL, _one_event(_first, _keep_older, dtype.is_pooled)),
)
LAST = Aggregate(
    name="last",
    generic=lambda dtype: _by_edges(dtype, _last, _NULL, _one_event(_last, _keep_newer, dtype.is_pooled)),
)
