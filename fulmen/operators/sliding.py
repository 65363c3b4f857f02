"""An aggregate over many windows that slide along the same events, as a backfill has them.

Windows that all hold one point, the pivot, are each two halves. The older halves nest, and so do the newer ones, so one
walk away from the pivot in each direction sums them all up. An event is walked at most twice for each window length,
however many requests see it, and each half holds only events of its own window.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from fulmen.operators.jit import Kernel, Slots, inline
from fulmen.operators.status import NULL, VALID
from fulmen.operators.summaries import STATE_WORDS, State, joiner, load, store
from fulmen.operators.types import DType
from fulmen.operators.windows import Aggregate, AggregateKernel, Chains, Scanned, Summary


def _slider(summary: Summary, between: Callable[..., State], name: str) -> AggregateKernel:
    """`between(scan, chain, far, near)` sums up what lies between two ranks."""
    join, finish = joiner(summary), summary.finish

    @inline
    def slide_one(scan: Scanned, chain: np.void, far_cut: int, slot: int) -> None:
        ranks, halves, pool, param, near_cut = scan.ranks, scan.scratch, scan.pool, chain["param"], chain["near_cut"]
        cells, status, start = scan.results[slot], scan.result_status[slot], 0
        while start < len(ranks):
            pivot, stop = np.int64(ranks[start, near_cut]), start + 1
            while (
                stop < min(len(ranks), start + len(halves) // STATE_WORDS)
                and ranks[stop - 1, far_cut] <= ranks[stop, far_cut] <= pivot
                and ranks[stop - 1, near_cut] <= ranks[stop, near_cut]
            ):
                stop += 1
            older, edge = (0, VALID, 0, 0), pivot
            for position in range(stop - 1, start - 1, -1):
                far = np.int64(ranks[np.uint32(position), far_cut])
                if far < edge:
                    older, edge = join(older, between(scan, chain, far, edge), param, pool), far
                store(halves, (position - start) * STATE_WORDS, older)
            newer, edge = (0, VALID, 0, 0), pivot
            for position in range(start, stop):
                near, row = np.int64(ranks[np.uint32(position), near_cut]), np.uint32(scan.rows[np.uint32(position)])
                if near > edge:
                    newer, edge = join(between(scan, chain, edge, near), newer, param, pool), near
                count, worst, a, b = join(newer, load(halves, (position - start) * STATE_WORDS), param, pool)
                cell, outcome = finish(a, b, count, scan.at[row], param, pool)
                cells[row], status[row] = cell if worst <= NULL else 0, max(outcome, worst)
            start = stop

    def slide(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
        for chain in chains:
            for window in range(chain["start"], chain["stop"]):
                slide_one(scan, chain, far_cuts[window], first_slot + window)

    return Kernel(slide, name)


@cache
def sliding_kernel(op: Aggregate, given: DType | None) -> AggregateKernel | None:
    """None where the edges alone tell the value, or where each merge would leave another value in the pool."""
    summary = op.build_summary(given)
    if summary is None or summary.pooled or not op.form_for(given)[0].walks:
        return None
    summarise = summary.of_events

    @inline
    def of_events(scan: Scanned, chain: np.void, far: int, near: int) -> State:
        count, worst, a, b = summarise(scan, chain, far, near)
        return count, int(worst), a, int(b)

    return _slider(summary, of_events, f"{op.name}_{op.version}")


@cache
def kernel_over_parts(op: Aggregate, given: DType | None) -> AggregateKernel:
    """For summaries in place of events: `scan.cells` has a row for each, and a chain's `value` is its first word."""
    summary = op.build_summary(given)
    assert summary is not None
    join = joiner(summary)

    @inline
    def of_parts(scan: Scanned, chain: np.void, far: int, near: int) -> State:
        state = (0, VALID, 0, 0)
        for part in range(near - 1, far - 1, -1):
            state = join(state, load(scan.cells[part], chain["value"]), chain["param"], scan.pool)
        return state

    return _slider(summary, of_parts, f"parts_{op.name}_{op.version}")
