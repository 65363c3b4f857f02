"""The loop for aggregates that need more than a fold has: a parameter, working space, or the events' times."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fulmen.operators.cells import reader_for
from fulmen.operators.jit import Slots, inline
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import DType
from fulmen.operators.windows import Chains, Form, Scanned, Summary


@dataclass(frozen=True)
class Accumulator:
    """Takes in the values that are not null, newest first. What does not fit its small state is in `scan.scratch`."""

    #: `(scan, most)` gives the state before any of at most so many values.
    begin: Callable[..., Any]
    #: `(scan, state, value, event, count, param)` gives the next state. `count` includes the value.
    take: Callable[..., Any]
    #: `(scan, state, count, at, param)` gives (cell, status). More values may be taken afterwards.
    finish: Callable[..., tuple[int, int]]


@dataclass(frozen=True)
class Mergeable:
    """What serves an accumulator from parts of a long history. `merge`, `finish` and `pooled` are a `Summary`'s."""

    #: `(scan, state)` gives a summary's two words, for a state with at least one value.
    save: Callable[..., tuple[int, int]]
    merge: Callable[..., tuple[int, int]]
    finish: Callable[..., tuple[int, int]]
    pooled: bool
    #: The `begin` and `take` that make the state for `save`, if not the accumulator's own.
    intake: tuple[Callable[..., Any], Callable[..., Any]] | None = None


def _taking(take: Callable[..., Any], read: Callable[[int], Any]) -> Callable[..., tuple[Any, int, int]]:
    @inline
    def take_ranks(scan: Scanned, chain: Any, far: int, near: int, state: Any, count: int) -> tuple[Any, int, int]:
        cells, status, worst = scan.cells[chain["value"]], scan.status[chain["value"]], VALID
        for rank in range(near - 1, far - 1, -1):
            event = scan.selected[np.uint32(rank)]
            if status[event] == VALID:
                count += 1
                state = take(scan, state, read(cells[event]), event, count, chain["param"])
            elif status[event] > NULL:
                worst = max(worst, status[event])
        return state, count, worst

    return take_ranks


def accumulate(gives: DType, accumulator: Accumulator, mergeable: Mergeable | None = None) -> Form:
    def build(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
        begin, finish = accumulator.begin, accumulator.finish
        take_ranks = _taking(accumulator.take, reader_for(given, taken))

        def accumulate_windows(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
            for position in range(len(scan.rows)):
                row, ranks = scan.rows[position], scan.ranks[position]
                for chain in chains:
                    near = np.int64(ranks[chain["near_cut"]])
                    state, count, worst = begin(scan, near - ranks[far_cuts[chain["stop"] - 1]]), 0, VALID
                    for window in range(chain["start"], chain["stop"]):
                        far = np.int64(ranks[far_cuts[window]])
                        state, count, failure = take_ranks(scan, chain, far, near, state, count)
                        near, worst = far, max(worst, failure)
                        cell, outcome = finish(scan, state, count, scan.at[row], chain["param"])
                        scan.results[first_slot + window, row] = cell if worst == VALID else 0
                        scan.result_status[first_slot + window, row] = max(outcome, worst)

        return accumulate_windows

    def summary(given: DType, form: Form, taken: DType) -> Summary:
        assert mergeable is not None
        begin, take = mergeable.intake or (accumulator.begin, accumulator.take)
        take_ranks, save = _taking(take, reader_for(given, taken)), mergeable.save

        @inline
        def of_events(scan: Scanned, chain: Any, far: int, near: int) -> tuple[int, int, int, int]:
            state, count, worst = take_ranks(scan, chain, far, near, begin(scan, near - far), 0)
            a, b = save(scan, state) if count else (0, 0)
            return count, worst, a, b

        return Summary(of_events, mergeable.merge, mergeable.finish, mergeable.pooled)

    return Form(gives, build, summary if mergeable else None)
