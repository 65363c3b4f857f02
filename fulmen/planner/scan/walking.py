"""The kernel that computes all folds of one value together: sums, means, extremes and deviations.

A *walk* goes back from a window's near edge through the events of one filter, and notes its state on the way. Each
window that holds events then picks its note. Most hold none, and those are written beforehand, all at once.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.catalog import OPERATORS
from fulmen.operators.cells import reader_for, writer_for
from fulmen.operators.folds import packing
from fulmen.operators.jit import Bytes, Ints, Kernel, Ranks, Slots, inline
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import Pool
from fulmen.operators.types import DType
from fulmen.operators.windows import SCRATCH_PER_EVENT, Aggregate, Fold, Form, Running, Scanned, fill_results

#: `value` is a slot of the events. The windows of all its folds are `far_cuts[start:stop]`, shortest first.
#: `wanted` has the bits, from `Walker.bits`, of those folds.
WALK = np.dtype([(name, np.uint32) for name in ("value", "near_cut", "start", "stop", "wanted")])
Walks = Annotated[NDArray[np.void], WALK, 1, True]

#: In place of the slot of a fold that is not wanted for some window.
NO_SLOT = 0

# Stopping at a window's edge costs a mispredicted branch, so a walk over fewer events notes the state after each.
_FEW_EVENTS_A_WINDOW = 8
# A note's first word holds the count and the worst status.
_STATUS_BITS = 8
_STATUS_MASK = (1 << _STATUS_BITS) - 1

_Function = Callable[..., Any]


class Walker(NamedTuple):
    """`kernel(scan, walks, far_cuts, slots, spans)` writes fold `f` of window `w` to slot `slots[w, f]`.

    Those of one fold are the slots from `spans[f, 0]` up to `spans[f, 1]`.
    """

    kernel: Kernel[Callable[[Scanned, Walks, Slots, Ranks, Ranks], None]]
    #: The number of each aggregate's fold.
    folds: dict[Aggregate, int]
    bits: list[int]


class _States(NamedTuple):
    """Several running states as one: a pair of the last one and all the others."""

    empty: Any
    #: `(states, cell, count, wanted, pool)` gives the next states.
    update: _Function
    #: `(notes, place, states)`
    note: _Function
    words: int


class _Results(NamedTuple):
    #: `(scan, spans)` writes what each fold gives over no events.
    blank: _Function
    #: `(scan, row, slots, window, place, count, worst)` writes one window's, from the note at `place`.
    write: _Function


_NO_STATES = _States(
    0, inline(lambda states, cell, count, wanted, pool: 0), inline(lambda notes, place, states: None), 1
)
_NO_RESULTS = _Results(
    inline(lambda scan, spans: None), inline(lambda scan, row, slots, window, place, count, worst: None)
)


@cache
def walker_for(given: DType) -> Walker:
    """One kernel serves any choice among the folds that take a type, so a new feature compiles nothing."""
    states, results, folds, bits = _NO_STATES, _NO_RESULTS, dict[Aggregate, int](), []
    #: Each state's bit, and its first word in a note.
    known: dict[Running, tuple[int, int]] = {}
    for op, form, fold, taken in _folds_of(given):
        if fold.running not in known:
            known[fold.running] = 1 << len(known), states.words
            states = _with_state(states, fold.running, reader_for(given, taken), known[fold.running][0])
        bit, word = known[fold.running]
        results = _with_result(results, len(folds), fold, writer_for(form.gives), word)
        folds[op] = len(folds)
        bits.append(bit)
    assert states.words <= SCRATCH_PER_EVENT
    return Walker(Kernel(_build(states, results)), folds, bits)


def _folds_of(given: DType) -> Sequence[tuple[Aggregate, Form, Fold, DType]]:
    aggregates = [op for _, op in sorted(OPERATORS.items()) if isinstance(op, Aggregate) and op.takes(given)]
    forms = [(op, *op.form_for(given)) for op in aggregates]
    return [(op, form, form.build, taken) for op, form, taken in forms if isinstance(form.build, Fold)]


def _with_state(others: _States, running: Running, read: _Function, bit: int) -> _States:
    update_others, note_others, first_word = others.update, others.note, others.words
    update_own, keep, is_cheap = running.update, running.kept, not running.costly
    pack, is_pair = packing(keep(running.empty))[0], isinstance(keep(running.empty), tuple)

    @inline
    def update(states: Any, cell: int, count: int, wanted: int, pool: Pool) -> Any:
        own = update_own(states[0], read(cell), count, pool) if is_cheap or wanted & bit else states[0]
        return own, update_others(states[1], cell, count, wanted, pool)

    @inline
    def note(notes: Ints, place: int, states: Any) -> None:
        notes[np.uint64(place + first_word)], second = pack(keep(states[0]))
        if is_pair:
            notes[np.uint64(place + first_word + 1)] = second
        note_others(notes, place, states[1])

    return _States((running.empty, others.empty), update, note, first_word + 1 + is_pair)


def _with_result(others: _Results, number: int, fold: Fold, as_cell: _Function, word: int) -> _Results:
    blank_others, write_others = others
    nothing, finish = fold.running.kept(fold.running.empty), fold.finish
    unpack = packing(nothing)[1]

    @inline
    def blank(scan: Scanned, spans: Ranks) -> None:
        value, outcome = finish(nothing, 0)
        fill_results(scan, spans[number, 0], spans[number, 1], as_cell(value, outcome))
        blank_others(scan, spans)

    @inline
    def write(scan: Scanned, row: Any, slots: Ranks, window: Any, place: int, count: int, worst: int) -> None:
        slot = slots[window, number]
        if slot != NO_SLOT:
            state = unpack(scan.scratch[np.uint64(place + word)], scan.scratch[np.uint64(place + word + 1)])
            value, outcome = finish(state, count)
            scan.results[slot, row], scan.result_status[slot, row] = as_cell(value, max(outcome, worst))
        write_others(scan, row, slots, window, place, count, worst)

    return _Results(blank, write)


def _build(states: _States, results: _Results) -> Callable[[Scanned, Walks, Slots, Ranks, Ranks], None]:
    empty, update, note_states, words = states
    blank, write = results

    @inline
    def take(scan: Scanned, cells: Ints, status: Bytes, wanted: Any, rank: int, so_far: Any) -> Any:
        event, (state, count, worst) = scan.selected[np.uint64(rank)], so_far
        if status[event] == VALID:
            return update(state, cells[event], count + 1, wanted, scan.pool), count + 1, worst
        return state, count, max(worst, np.int64(status[event]) if status[event] > NULL else 0)

    @inline
    def note(notes: Ints, place: int, so_far: Any) -> None:
        state, count, worst = so_far
        notes[np.uint64(place)] = count << _STATUS_BITS | worst
        note_states(notes, place, state)

    @inline
    def go_back(scan: Scanned, walk: Any, ranks: Slots, own_cuts: Slots, near: Any, oldest: Any) -> None:
        cells, status, wanted = scan.cells[walk["value"]], scan.status[walk["value"]], np.int64(walk["wanted"])
        so_far, rank = (empty, np.int64(0), np.int64(VALID)), near
        if near - oldest <= _FEW_EVENTS_A_WINDOW * len(own_cuts):
            while rank > oldest:
                rank -= 1
                so_far = take(scan, cells, status, wanted, rank, so_far)
                note(scan.scratch, (near - rank) * words, so_far)
            return
        for cut in own_cuts:
            far = np.int64(ranks[cut])
            while rank > far:
                rank -= 1
                so_far = take(scan, cells, status, wanted, rank, so_far)
            note(scan.scratch, (near - rank) * words, so_far)

    def walk_folds(scan: Scanned, walks: Walks, far_cuts: Slots, slots: Ranks, spans: Ranks) -> None:
        blank(scan, spans)
        for position in range(len(scan.rows)):
            row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
            for walk in walks:
                near, start, window = np.int64(ranks[walk["near_cut"]]), walk["start"], np.int64(walk["stop"]) - 1
                oldest = np.int64(ranks[far_cuts[np.uint64(window)]])
                if oldest == near:
                    continue
                go_back(scan, walk, ranks, far_cuts[start : walk["stop"]], near, oldest)
                while window >= start:
                    place = (near - np.int64(ranks[far_cuts[np.uint64(window)]])) * words
                    if not place:
                        break
                    tally = scan.scratch[np.uint64(place)]
                    write(scan, row, slots, np.uint64(window), place, tally >> _STATUS_BITS, tally & _STATUS_MASK)
                    window -= 1

    return walk_folds
