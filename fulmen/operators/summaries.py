"""The three kernels that compute an aggregate over a long history from summaries of its parts.

A row of `states` sums up one part for every chain of a scan, in four words for each. Parts stand newest first.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.jit import Cells, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import Pool
from fulmen.operators.types import DType
from fulmen.operators.windows import Aggregate, Chains, Scanned, Summary

COUNT, WORST, A, B = range(4)
STATE_WORDS = 4

State = tuple[int, int, int, int]


class SummaryKernels(NamedTuple):
    summarise: Kernel[Callable[..., None]]
    combine: Kernel[Callable[..., None]]
    finish: Kernel[Callable[..., None]]
    pooled: bool


@inline
def store(words: Ints, start: int, state: tuple[Any, ...]) -> None:
    words[start + COUNT], words[start + WORST], words[start + A], words[start + B] = state


@inline
def load(words: Ints, start: int) -> State:
    return words[start + COUNT], words[start + WORST], words[start + A], words[start + B]


def joiner(summary: Summary) -> Callable[[State, State, int, Pool], State]:
    """Joins a state and an older one, either of which may be empty."""
    merge = summary.merge

    @inline
    def join(state: State, older: State, param: int, pool: Pool) -> State:
        count, worst, a, b = state
        older_count, older_worst, older_a, older_b = older
        if count and older_count:
            a, b = merge(a, b, count, older_a, older_b, older_count, param, pool)
        elif older_count:
            a, b = older_a, older_b
        return count + older_count, max(worst, older_worst), a, b

    return join


@cache
def summary_kernels(op: Aggregate, given: DType | None) -> SummaryKernels | None:
    """None for an aggregate that has to read every event."""
    summary = op.build_summary(given)
    if summary is None:
        return None
    of_events, join, finish_state = summary.of_events, joiner(summary), summary.finish

    def summarise(scan: Scanned, first_word: int, chains: Chains) -> None:
        """Each position is a part, whose events lie between a chain's `near_cut` and the cut after it."""
        for part in range(len(scan.rows)):
            for number in range(len(chains)):
                chain = chains[number]
                near, far = scan.ranks[part, chain["near_cut"]], scan.ranks[part, chain["near_cut"] + 1]
                count, worst, a, b = of_events(scan, chain, np.int64(far), np.int64(near))
                state = (count, np.int64(worst), a if count else 0, np.int64(b))
                store(scan.results[scan.rows[part]], first_word + number * STATE_WORDS, state)

    def combine(pool: Pool, states: Cells, first_word: int, chains: Chains, merged: Ints) -> None:
        for number in range(len(chains)):
            start, state = first_word + number * STATE_WORDS, (0, VALID, 0, 0)
            for part in range(len(states)):
                state = join(state, load(states[part], start), chains[number]["param"], pool)
            store(merged, start, state)

    def finish(
        pool: Pool,
        states: Cells,
        first_word: int,
        chains: Chains,
        far_cuts: Slots,
        newer_parts: Ints,
        at: int,
        rows: Ints,
        first_slot: int,
        cells: Cells,
        status: Statuses,
    ) -> None:
        """`newer_parts[cut]` counts the parts that are newer than a cut. Every one of `rows` gets the same values."""
        for number in range(len(chains)):
            chain = chains[number]
            part, state = newer_parts[chain["near_cut"]], (0, VALID, 0, 0)
            for window in range(chain["start"], chain["stop"]):
                while part < newer_parts[far_cuts[window]]:
                    state = join(state, load(states[part], first_word + number * STATE_WORDS), chain["param"], pool)
                    part += 1
                count, worst, a, b = state
                cell, outcome = finish_state(a, b, count, at, chain["param"], pool)
                for row in rows:
                    cells[first_slot + window, row] = cell if worst <= NULL else 0
                    status[first_slot + window, row] = max(outcome, worst)

    variant = f"{op.name}_{op.version}"
    return SummaryKernels(Kernel(summarise, variant), Kernel(combine, variant), Kernel(finish, variant), summary.pooled)
