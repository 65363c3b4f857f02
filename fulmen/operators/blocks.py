"""An aggregate over many long windows on the same events, as a backfill of a busy key has them.

The selected events are summed up once in blocks of 16, those in blocks of 16 again, and so on. A window is then a few
events at each edge and a few blocks of each size, all wholly inside it.
"""

from functools import cache

import numpy as np

from fulmen.operators.jit import Kernel, Slots, inline
from fulmen.operators.status import NULL, VALID
from fulmen.operators.summaries import STATE_WORDS, State, joiner, load, store
from fulmen.operators.types import DType
from fulmen.operators.windows import Aggregate, AggregateKernel, Chains, Scanned

_BLOCK_BITS = 4
_BLOCK = 1 << _BLOCK_BITS


@inline
def _place(events: int, level: int, block: int) -> int:
    """Where a block's state stands. Those of one level follow those of the level below."""
    for below in range(1, level):
        block += events >> (_BLOCK_BITS * below)
    return block * STATE_WORDS


@cache
def block_kernel(op: Aggregate, given: DType | None) -> AggregateKernel | None:
    """None where blocks do not help, or where each merge would leave another value in the pool."""
    summary = op.build_summary(given)
    if summary is None or summary.pooled or not op.walks(given):
        return None
    join, finish, summarise = joiner(summary), summary.finish, summary.of_events

    @inline
    def of_events(scan: Scanned, chain: np.void, far: int, near: int) -> State:
        count, worst, a, b = summarise(scan, chain, far, near)
        return count, int(worst), a, int(b)

    def fold_blocks(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
        blocks, pool = scan.scratch, scan.pool
        for chain in chains:
            param = chain["param"]
            start, stop = len(scan.selected), 0
            for ranks in scan.ranks:
                start, stop = min(start, ranks[far_cuts[chain["stop"] - 1]]), max(stop, ranks[chain["near_cut"]])
            events = stop - start
            for block in range(events >> _BLOCK_BITS):
                far = start + block * _BLOCK
                store(blocks, _place(events, 1, block), of_events(scan, chain, far, far + _BLOCK))
            level = 2
            while events >> (_BLOCK_BITS * level):
                for block in range(events >> (_BLOCK_BITS * level)):
                    state = (0, VALID, 0, 0)
                    for part in range((block + 1) * _BLOCK - 1, block * _BLOCK - 1, -1):
                        state = join(state, load(blocks, _place(events, level - 1, part)), param, pool)
                    store(blocks, _place(events, level, block), state)
                level += 1

            for position in range(len(scan.rows)):
                row, state = scan.rows[position], (0, VALID, 0, 0)
                near = scan.ranks[position, chain["near_cut"]] - start
                for window in range(chain["start"], chain["stop"]):
                    far = scan.ranks[position, far_cuts[window]] - start
                    while near > far:
                        level, size = 0, 1
                        while near % (size * _BLOCK) == 0 and near - size * _BLOCK >= far:
                            level, size = level + 1, size * _BLOCK
                        if level:
                            older = load(blocks, _place(events, level, near // size - 1))
                        else:
                            size = near - max(far, (near - 1) // _BLOCK * _BLOCK)
                            older = of_events(scan, chain, start + near - size, start + near)
                        state = join(state, older, param, pool)
                        near -= size
                    count, worst, a, b = state
                    cell, outcome = finish(a, b, count, scan.at[row], param, pool)
                    scan.results[first_slot + window, row] = cell if worst <= NULL else 0
                    scan.result_status[first_slot + window, row] = max(outcome, worst)

    return Kernel(fold_blocks, f"{op.name}_{op.version}")
