"""The two loops that most aggregates are written with: a fold over a window's values, or a look at its edges."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fulmen.operators.cells import reader_for, writer_for
from fulmen.operators.jit import Bytes, Ints, Slots, inline
from fulmen.operators.machine import cell_from_float, float_from_cell
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import Pool
from fulmen.operators.types import DType
from fulmen.operators.windows import Chains, Form, Scanned, Summary

_FEW_EVENTS_A_WINDOW = 8
_STATUS_BITS = 8
_STATUS_MASK = (1 << _STATUS_BITS) - 1

_whole = inline(lambda state: state)


def fold(
    gives: DType,
    empty: Any,
    update: Callable[..., Any],
    merge: Callable[..., Any],
    finish: Callable[..., tuple[Any, int]],
) -> Form:
    """An aggregate that takes in the values that are not null, newest first.

    Its state is a number, or a pair of ints or of floats. `update(state, value, count, pool)` gives the next state,
    where `count` includes the value. `merge(state, count, older, older_count, pool)` joins two states, neither
    empty. `finish(state, count)` gives (value, status).
    """

    def summary(given: DType, form: Form, taken: DType) -> Summary:
        read, write = reader_for(given, taken), writer_for(form.gives)
        pack, unpack = _packing(empty)

        @inline
        def of_events(scan: Scanned, chain: Any, far: int, near: int) -> tuple[int, int, int, int]:
            cells, status = scan.cells[chain["value"]], scan.status[chain["value"]]
            state, count, worst = empty, 0, VALID
            for rank in range(near - 1, far - 1, -1):
                event = scan.selected[np.uint32(rank)]
                if status[event] == VALID:
                    count += 1
                    state = update(state, read(cells[event]), count, scan.pool)
                elif status[event] > NULL:
                    worst = max(worst, status[event])
            a, b = pack(state)
            return count, worst, a, b

        @inline
        def merge_words(a: int, b: int, count: int, c: int, d: int, older: int, param: int, pool: Pool) -> Any:
            return pack(merge(unpack(a, b), count, unpack(c, d), older, pool))

        @inline
        def finish_words(a: int, b: int, count: int, at: int, param: int, pool: Pool) -> tuple[int, int]:
            value, outcome = finish(unpack(a, b) if count else empty, count)
            return write(value, outcome)

        return Summary(of_events, merge_words, finish_words, pooled=gives.is_pooled)

    return Form(gives, walk(empty, update, finish), summary)


def walk(
    empty: Any,
    update: Callable[..., Any],
    finish: Callable[..., tuple[Any, int]],
    kept: Callable[..., Any] | None = None,
) -> Callable[[DType, Form, DType], Callable[[Scanned, int, Chains, Slots], None]]:
    """The kernel of a fold. `kept(state)` is the part of a larger state that `finish` takes.

    It notes states on its way back, and each window then picks its own. Stopping at a window's edge costs a
    mispredicted branch, so where the events are few it notes the state after each of them instead.
    """
    keep: Callable[..., Any] = kept or _whole
    pack, unpack = _packing(keep(empty))
    is_pair = isinstance(keep(empty), tuple)

    def build(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
        read, write = reader_for(given, taken), writer_for(form.gives)

        @inline
        def note(notes: Ints, place: Any, state: Any, count: int, worst: int) -> None:
            a, b = pack(keep(state))
            notes[np.uint64(place)], notes[np.uint64(place + 1)] = count << _STATUS_BITS | worst, a
            if is_pair:
                notes[np.uint64(place + 2)] = b

        @inline
        def take(scan: Scanned, cells: Ints, status: Bytes, rank: Any, state: Any, count: int, worst: int) -> Any:
            event = scan.selected[np.uint64(rank)]
            if status[event] == VALID:
                return update(state, read(cells[event]), count + 1, scan.pool), count + 1, worst
            return state, count, max(worst, np.int64(status[event]) if status[event] > NULL else 0)

        def fold_windows(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
            notes, words = scan.scratch, 3 if is_pair else 2
            note(notes, 0, empty, 0, VALID)
            for position in range(len(scan.rows)):
                row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
                for chain in chains:
                    cells, status = scan.cells[chain["value"]], scan.status[chain["value"]]
                    near, own_cuts = np.int64(ranks[chain["near_cut"]]), far_cuts[chain["start"] : chain["stop"]]
                    state, count, worst, rank = empty, 0, 0, near
                    oldest = np.int64(ranks[own_cuts[-1]])
                    if near - oldest <= _FEW_EVENTS_A_WINDOW * len(own_cuts):
                        while rank > oldest:
                            rank -= 1
                            state, count, worst = take(scan, cells, status, rank, state, count, worst)
                            note(notes, (near - rank) * words, state, count, worst)
                    else:
                        for cut in own_cuts:
                            far = np.int64(ranks[cut])
                            while rank > far:
                                rank -= 1
                                state, count, worst = take(scan, cells, status, rank, state, count, worst)
                            note(notes, (near - rank) * words, state, count, worst)
                    slot = first_slot + np.int64(chain["start"])
                    for window in range(len(own_cuts)):
                        place = (near - np.int64(ranks[own_cuts[window]])) * words
                        tally, a, b = notes[np.uint64(place)], notes[np.uint64(place + 1)], notes[np.uint64(place + 2)]
                        value, outcome = finish(unpack(a, b), tally >> _STATUS_BITS)
                        result = write(value, max(outcome, tally & _STATUS_MASK))
                        (
                            scan.results[np.uint64(slot + window), row],
                            scan.result_status[np.uint64(slot + window), row],
                        ) = result

        return fold_windows

    return build


def _packing(state: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """How a state like this one becomes the two words of a summary, and back."""
    is_float = isinstance(state[0] if isinstance(state, tuple) else state, float)
    store, load = (cell_from_float, float_from_cell) if is_float else (int, int)
    if isinstance(state, tuple):
        return inline(lambda pair: (store(pair[0]), store(pair[1]))), inline(lambda a, b: (load(a), load(b)))
    return inline(lambda number: (store(number), 0)), inline(lambda a, b: load(a))


def by_edges(gives: DType, rule: Callable[..., tuple[Any, int]], summary: Summary) -> Form:
    """An aggregate that needs only the edges of its window: `rule(scan, row, value_slot, far_rank, near_rank)`."""

    def build(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
        # A rule that passes on an event's value does so as a cell, whatever its type.
        write = writer_for(DType.INT if form.gives is taken else form.gives)

        def read_edges(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
            for position in range(len(scan.rows)):
                row = np.uint32(scan.rows[position])
                for chain in chains:
                    near = np.int64(scan.ranks[position, chain["near_cut"]])
                    for window in range(chain["start"], chain["stop"]):
                        far = np.int64(scan.ranks[position, far_cuts[np.uint32(window)]])
                        value, outcome = rule(scan, row, chain["value"], far, near)
                        slot = np.uint32(first_slot + window)
                        scan.results[slot, row], scan.result_status[slot, row] = write(value, outcome)

        return read_edges

    return Form(gives, build, lambda given, form, taken: summary, walks=False)
