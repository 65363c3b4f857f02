"""Derives the kernels of an aggregate from its `Aggregator`: the walk, the fused walk and the tiles.

A scan lists the events that pass each filter in `selected`, oldest first. A *bound* is one end of a window on one such
list, and `ranks[position, bound]` is where it falls in `selected` for one request. The *near* bound is the newer end,
and the *far* bound the older. A *nest* is a set of nested windows: those of one aggregate that share a filter, their
values and their near bound. One walk from the newest event back computes them all.

A *partial* aggregate is (count, worst failure, state) for a stretch of events. A *tile* is one that is stored in words.
`slides.py` makes a backfill's kernels of the same parts.

Numba removes a branch on a flag of the enclosing function before it checks types, so such flags cost nothing.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.aggregator import SCRATCH_PER_EVENT, Aggregate, Aggregator, Context, Reads, State, find_aggregator
from fulmen.operators.jit import Bytes, Cells, Ints, Kernel, Ranks, Slots, Statuses, inline
from fulmen.operators.machine import cell_from_float, float_from_cell
from fulmen.operators.types import INT_MAX, NULL, VALID, DType
from fulmen.operators.values import Pool, reader_for, writer_for
from fulmen.planner.config import OPERATORS

#: The windows of a nest are `far_bounds[start:stop]`, shortest first. Beside a table of nests goes one of `inputs`,
#: with the slots of each nest's values in the frame of events.
NEST = np.dtype([*((name, np.uint32) for name in ("near_bound", "start", "stop")), ("param", np.int64)], align=True)
Nests = Annotated[NDArray[np.void], NEST, 1, True]

#: One fused walk. `value` is a slot of the events, and `wanted` has the bits of the states that its windows need.
WALK = np.dtype([(name, np.uint32) for name in ("value", "near_bound", "start", "stop", "wanted")])
Walks = Annotated[NDArray[np.void], WALK, 1, True]
#: Stands for the slot of an aggregate that is not wanted for some window of a fused walk.
NO_SLOT = 0

#: The places of a tile's words. Its state starts at STATE.
COUNT, WORST, STATE = range(3)

# Stopping at a window's bound costs a mispredicted branch, so a fused walk over few events checkpoints after each.
_FEW_EVENTS_A_WINDOW = 8
# A checkpoint's first word holds the count and the worst status.
_STATUS_BITS = 8
_STATUS_MASK = (1 << _STATUS_BITS) - 1

_Function = Callable[..., Any]
Partial = tuple[int, int, State]


class Scanned(NamedTuple):
    """One slice of a scan, as its kernels see it."""

    #: The frame of the requests, which receives the results.
    results: Cells
    result_status: Statuses
    #: The row of that frame for each position in this slice, and each row's time.
    rows: Ints
    at: Ints
    #: The frame of the events.
    cells: Cells
    status: Statuses
    selected: Slots
    ranks: Ranks
    scratch: Ints
    pool: Pool


#: `(scan, first_slot, nests, inputs, far_bounds)` writes window `w` to slot `first_slot + w`.
WindowKernel = Kernel[Callable[[Scanned, int, Nests, Cells, Slots], None]]


class Signature(NamedTuple):
    """An aggregate and the types of its values. These decide its kernels."""

    op: Aggregate
    given: tuple[DType, ...]

    @property
    def aggregator(self) -> Aggregator:
        aggregator = find_aggregator(*self)
        assert aggregator is not None
        return aggregator

    @property
    def name(self) -> str:
        return f"{self.op.name}_{self.op.version}"


# The parts that the kernels are made of. They are cached, so that Numba compiles each only once.

_store_nothing = inline(lambda words, start, state: None)
_load_nothing = inline(lambda words, start: ())
_read_nothing = inline(lambda cells, status, slots, event: ((), VALID))


@cache
def _word_codec(kinds: tuple[type, ...]) -> tuple[_Function, _Function]:
    """`store(words, start, numbers)` and `load(words, start)`, for a tuple with these kinds of numbers."""
    if not kinds:
        return _store_nothing, _load_nothing
    is_float, has_more = kinds[0] is float, len(kinds) > 1
    store_rest, load_rest = _word_codec(kinds[1:])

    @inline
    def store(words: Ints, start: int, numbers: State) -> None:
        words[np.uint64(start)] = cell_from_float(numbers[0]) if is_float else numbers[0]
        if has_more:
            store_rest(words, start + 1, numbers[1:])

    @inline
    def load(words: Ints, start: int) -> Any:
        word = words[np.uint64(start)]
        first = (float_from_cell(word) if is_float else word,)
        return first + load_rest(words, start + 1) if has_more else first

    return store, load


@cache
def _event_reader(readers: tuple[_Function, ...], keeps_nulls: bool, reads_time: bool) -> _Function:
    """`(cells, status, slots, event)` gives an event's values for `update`, and the status that decides its fate."""
    if not readers:
        return _read_nothing
    read_cell, has_more, is_time = readers[0], len(readers) > 1, reads_time and len(readers) == 1
    read_rest = _event_reader(readers[1:], False, reads_time)

    @inline
    def read(cells: Cells, status: Statuses, slots: State, event: int) -> Any:
        slot = np.uint64(slots[0])
        cell, flag = cells[slot, event], VALID if is_time else np.int64(status[slot, event])
        first, worst = ((cell, flag) if keeps_nulls else read_cell(cell),), VALID if keeps_nulls else flag
        if has_more:
            rest, worst_of_rest = read_rest(cells, status, slots[1:], event)
            return first + rest, max(worst, worst_of_rest)
        return first, worst

    return read


@cache
def _event_loop(update: _Function, load_slots: _Function, read: _Function) -> _Function:
    @inline
    def add_events(scan: Scanned, inputs: Ints, far: int, near: int, partial: Partial, context: Context) -> Partial:
        """Adds the events between two ranks, newest first."""
        slots, (count, worst, state) = load_slots(inputs, 0), partial
        while near > far:
            near -= 1
            values, status = read(scan.cells, scan.status, slots, scan.selected[np.uint64(near)])
            if status == VALID:
                count += 1
                state = update(state, values, count, context)
            elif status > NULL:
                worst = max(worst, status)
        return count, worst, state

    return add_events


def event_reader_for(aggregator: Aggregator, given: tuple[DType, ...]) -> tuple[_Function, _Function]:
    """`load_slots(inputs, 0)`, which makes a tuple of a nest's inputs, and the `_event_reader` that takes it."""
    readers, as_word = list(map(reader_for, given, aggregator.takes)), reader_for(DType.INT, DType.INT)
    if aggregator.keeps_nulls:
        readers[0] = as_word
    if aggregator.reads_time:
        readers.append(as_word)
    read = _event_reader(tuple(readers), aggregator.keeps_nulls, aggregator.reads_time)
    return _word_codec((int,) * len(readers))[1], read


def _event_loop_for(aggregator: Aggregator, given: tuple[DType, ...]) -> _Function:
    return _event_loop(aggregator.update, *event_reader_for(aggregator, given))


#: `(far, near, param)` gives the ranks between which the events are read.
_RANKS_READ = {
    Reads.NONE: inline(lambda far, near, param: (near, near)),
    Reads.OLDEST: inline(lambda far, near, param: (far, min(near, far + 1))),
    Reads.NEWEST: inline(lambda far, near, param: (max(far, near - 1), near)),
    Reads.NEWEST_N: inline(lambda far, near, param: (max(far, near - param), near)),
}


@cache
def _stretch_aggregator(signature: Signature) -> _Function:
    aggregator = signature.aggregator
    initial, add_events = aggregator.initial, _event_loop_for(aggregator, signature.given)
    prepare: Any = aggregator.prepare
    save: Any = aggregator.save
    ranks_read: Any = _RANKS_READ.get(aggregator.reads)
    prepares, saves, reads_all = bool(prepare), bool(save), aggregator.reads is Reads.ALL

    @inline
    def aggregate_stretch(scan: Scanned, inputs: Ints, far: int, near: int, context: Context) -> Partial:
        start, stop = (far, near) if reads_all else ranks_read(far, near, context.param)
        first = prepare(initial, stop - start, context) if prepares else initial
        count, worst, state = add_events(scan, inputs, start, stop, (0, VALID, first), context)
        saved = (save(state, count, context) if count else 0,) if saves else state
        return count if reads_all else near - far, worst, saved

    return aggregate_stretch


def _empty_partial(aggregator: Aggregator) -> Partial:
    return 0, VALID, (0,) if aggregator.save else aggregator.initial


def _cell_writer(aggregator: Aggregator) -> _Function:
    return writer_for(DType.INT if aggregator.keeps_nulls else aggregator.gives)


@cache
def _finalizer(finalize: _Function, as_cell: _Function) -> _Function:
    @inline
    def result_of(partial: Partial, context: Context) -> Any:
        count, worst, state = partial
        value, status = finalize(state, count, context)
        return as_cell(value, max(status, worst))

    return result_of


@cache
def _joiner(merge: _Function) -> _Function:
    @inline
    def join(newer: Partial, older: Partial, context: Context) -> Partial:
        """Either may be empty."""
        count, worst, state = newer
        older_count, older_worst, older_state = older
        if count and older_count:
            state = merge(state, count, older_state, older_count, context)
        elif older_count:
            state = older_state
        return count + older_count, max(worst, older_worst), state

    return join


@cache
def _tile_codec(kinds: tuple[type, ...]) -> tuple[_Function, _Function]:
    store_state, load_state = _word_codec(kinds)

    @inline
    def store_tile(words: Ints, start: int, partial: Partial) -> None:
        words[np.uint64(start + COUNT)], words[np.uint64(start + WORST)] = partial[0], partial[1]
        store_state(words, start + STATE, partial[2])

    @inline
    def load_tile(words: Ints, start: int) -> Partial:
        return words[np.uint64(start + COUNT)], words[np.uint64(start + WORST)], load_state(words, start + STATE)

    return store_tile, load_tile


class Partials(NamedTuple):
    """What the slides and the tiles do with partial aggregates."""

    empty: Partial
    words: int
    store: _Function
    load: _Function
    join: _Function
    result_of: _Function
    #: `(scan, inputs, far, near, context)` gives the partial aggregate of the events between two ranks.
    between: _Function

    @classmethod
    def of(cls, signature: Signature) -> "Partials":
        aggregator = signature.aggregator
        empty, between = _empty_partial(aggregator), _stretch_aggregator(signature)
        store, load = _tile_codec(tuple(map(type, empty[2])))
        result_of = _finalizer(aggregator.finalize, _cell_writer(aggregator))
        return cls(empty, STATE + len(empty[2]), store, load, _joiner(aggregator.merge), result_of, between)


@inline
def _put(scan: Scanned, slot: int, row: Any, result: tuple[int, int]) -> None:
    """Finds the place once, where two indexings would each multiply."""
    place = slot * scan.results.shape[1] + np.int64(row)
    scan.results.flat[place], scan.result_status.flat[place] = result[0], np.uint8(result[1])


@inline
def _fill_results(scan: Scanned, start: int, stop: int, result: tuple[int, int]) -> None:
    """Gives one cell and status to some slots, for all rows of the slice."""
    cells, status = scan.results[start:stop], scan.result_status[start:stop]
    # As one stretch of memory, it is written many cells at a time.
    if len(scan.rows) == cells.shape[1]:
        for place in range(cells.size):
            cells.flat[place] = result[0]
        for place in range(status.size):
            status.flat[place] = np.uint8(result[1])
        return
    for slot in range(len(cells)):
        for row in scan.rows:
            cells[slot, np.uint64(row)], status[slot, np.uint64(row)] = result


# The walk.


@cache
def walk_kernel(signature: Signature) -> WindowKernel:
    """For an aggregator that is not fused."""
    aggregator = signature.aggregator
    if aggregator.reads is Reads.NONE:
        return Kernel(_counter(aggregator), signature.name)
    if aggregator.reads is Reads.NEWEST:
        return Kernel(_newest_reader(signature), signature.name)
    if aggregator.reads is not Reads.ALL:
        return Kernel(_edge_reader(signature), signature.name)
    return Kernel(_walker(aggregator.walk_with or aggregator, signature.given), signature.name)


def _walker(aggregator: Aggregator, given: tuple[DType, ...]) -> _Function:
    initial, add_events = aggregator.initial, _event_loop_for(aggregator, given)
    result_of = _finalizer(aggregator.finalize, _cell_writer(aggregator))
    prepare: Any = aggregator.prepare
    save: Any = aggregator.save
    prepares, saves = bool(prepare), bool(save)

    def walk(scan: Scanned, first_slot: int, nests: Nests, inputs: Cells, far_bounds: Slots) -> None:
        state = initial
        for position in range(len(scan.rows)):
            row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
            for number in range(len(nests)):
                nest, slots = nests[number], inputs[number]
                context = Context(nest["param"], scan.at[row], scan.scratch, scan.pool)
                near, count, worst = np.int64(ranks[nest["near_bound"]]), 0, VALID
                state = prepare(state, near - ranks[far_bounds[nest["stop"] - 1]], context) if prepares else initial
                for window in range(np.int64(nest["start"]), np.int64(nest["stop"])):
                    far = np.int64(ranks[far_bounds[np.uint64(window)]])
                    count, worst, state = add_events(scan, slots, far, near, (count, worst, state), context)
                    saved = (save(state, count, context) if count else 0,) if saves else state
                    _put(scan, first_slot + window, row, result_of((count, worst, saved), context))
                    near = far

    return walk


def _counter(aggregator: Aggregator) -> _Function:
    initial, result_of = aggregator.initial, _finalizer(aggregator.finalize, _cell_writer(aggregator))

    def count_events(scan: Scanned, first_slot: int, nests: Nests, inputs: Cells, far_bounds: Slots) -> None:
        """It takes empty windows like any other, since a branch on them would often be mispredicted."""
        for position in range(len(scan.rows)):
            row, ranks = np.uint64(scan.rows[position]), scan.ranks[position]
            for nest in nests:
                context = Context(nest["param"], scan.at[row], scan.scratch, scan.pool)
                near = np.int64(ranks[nest["near_bound"]])
                for window in range(np.int64(nest["start"]), np.int64(nest["stop"])):
                    events = max(0, near - np.int64(ranks[far_bounds[np.uint64(window)]]))
                    _put(scan, first_slot + window, row, result_of((events, VALID, initial), context))

    return count_events


def _newest_reader(signature: Signature) -> _Function:
    aggregator, aggregate_stretch = signature.aggregator, _stretch_aggregator(signature)
    empty, result_of = _empty_partial(aggregator), _finalizer(aggregator.finalize, _cell_writer(aggregator))

    def read_newest(scan: Scanned, first_slot: int, nests: Nests, inputs: Cells, far_bounds: Slots) -> None:
        """All windows of a nest that hold events have the same value."""
        blank_cell, blank_status = result_of(empty, Context(0, 0, scan.scratch, scan.pool))
        for position in range(len(scan.rows)):
            row, ranks = np.uint64(scan.rows[position]), scan.ranks[position]
            for number in range(len(nests)):
                nest = nests[number]
                start, stop = np.int64(nest["start"]), np.int64(nest["stop"])
                context = Context(nest["param"], scan.at[row], scan.scratch, scan.pool)
                near, oldest = np.int64(ranks[nest["near_bound"]]), np.int64(ranks[far_bounds[np.uint64(stop - 1)]])
                partial = aggregate_stretch(scan, inputs[number], min(oldest, near), near, context)
                cell, status = result_of(partial, context)
                for window in range(start, stop):
                    holds_any = ranks[far_bounds[np.uint64(window)]] < near
                    _put(scan, first_slot + window, row, (cell, status) if holds_any else (blank_cell, blank_status))

    return read_newest


def _edge_reader(signature: Signature) -> _Function:
    aggregator, aggregate_stretch = signature.aggregator, _stretch_aggregator(signature)
    empty, result_of = _empty_partial(aggregator), _finalizer(aggregator.finalize, _cell_writer(aggregator))

    def read_edges(scan: Scanned, first_slot: int, nests: Nests, inputs: Cells, far_bounds: Slots) -> None:
        blank = result_of(empty, Context(0, 0, scan.scratch, scan.pool))
        for position in range(len(scan.rows)):
            row, ranks = np.uint64(scan.rows[position]), scan.ranks[position]
            for number in range(len(nests)):
                nest = nests[number]
                context = Context(nest["param"], scan.at[row], scan.scratch, scan.pool)
                last_far: Any
                near, last_far, result = np.int64(ranks[nest["near_bound"]]), INT_MAX, blank
                for window in range(np.int64(nest["start"]), np.int64(nest["stop"])):
                    far = np.int64(ranks[far_bounds[np.uint64(window)]])
                    # A window that holds no more events than the one before has the same value.
                    if far < min(near, last_far):
                        result = result_of(aggregate_stretch(scan, inputs[number], far, near, context), context)
                    _put(scan, first_slot + window, row, result)
                    last_far = far

    return read_edges


# The fused walk computes all fused aggregates of one value together.
#
# 1. Every window gets the value over no events, all at once. Most windows hold none.
# 2. The walk goes back through the events of one filter, and writes checkpoints of its states to the scratch space.
# 3. Each window that holds events finalizes the checkpoint at its far bound.


class FusedWalk(NamedTuple):
    """`kernel(scan, walks, far_bounds, slots, spans)` writes aggregate `a` of window `w` to slot `slots[w, a]`.

    The slots of one aggregate are those from `spans[a, 0]` up to `spans[a, 1]`.
    """

    kernel: Kernel[Callable[[Scanned, Walks, Slots, Ranks, Ranks], None]]
    #: Each aggregate's number, and by that number the bit of its state.
    numbers: dict[Aggregate, int]
    bits: list[int]


class _FusedStates(NamedTuple):
    """Several states as one: a pair of the last one and all the others."""

    initial: Any
    #: `(states, cell, count, wanted, context)` gives the next states.
    update: _Function
    #: `(words, start, states)` writes a checkpoint.
    store: _Function
    words: int


class _FusedResults(NamedTuple):
    #: `(scan, spans, context)` writes what each aggregate gives over no events.
    blank: _Function
    #: `(scan, row, slots, window, start, count, context)` writes one window, from the checkpoint at `start`.
    write: _Function


_NO_STATES = _FusedStates(0, inline(lambda states, cell, count, wanted, context: 0), _store_nothing, 1)
_NO_RESULTS = _FusedResults(
    inline(lambda scan, spans, context: None),
    inline(lambda scan, row, slots, window, start, count, context: None),
)


@cache
def fused_walk(given: DType) -> FusedWalk:
    """One kernel serves any choice among the fused aggregates of a type, so a new feature compiles nothing."""
    states, results, numbers, bits = _NO_STATES, _NO_RESULTS, dict[Aggregate, int](), []
    #: By its `update`, each state's bit and its first word in a checkpoint.
    known: dict[_Function, tuple[int, int]] = {}
    for _, op in sorted(OPERATORS.items()):
        if not (isinstance(op, Aggregate) and (aggregator := find_aggregator(op, (given,))) and aggregator.fused):
            continue
        if aggregator.update not in known:
            known[aggregator.update] = 1 << len(known), states.words
            states = _with_state(states, aggregator, given, known[aggregator.update][0])
        bit, first_word = known[aggregator.update]
        results = _with_result(results, aggregator, len(numbers), first_word)
        numbers[op] = len(numbers)
        bits.append(bit)
    assert states.words <= SCRATCH_PER_EVENT
    return FusedWalk(Kernel(_fused_walker(states, results)), numbers, bits)


def _with_state(others: _FusedStates, aggregator: Aggregator, given: DType, bit: int) -> _FusedStates:
    _, update_others, store_others, first_word = others
    update_state, read, is_cheap = aggregator.update, reader_for(given, aggregator.takes[0]), not aggregator.costly
    kept = aggregator.initial[: aggregator.final_words]
    store_state = _word_codec(tuple(map(type, kept)))[0]

    @inline
    def update(states: Any, cell: int, count: int, wanted: int, context: Context) -> Any:
        state = update_state(states[0], (read(cell),), count, context) if is_cheap or wanted & bit else states[0]
        return state, update_others(states[1], cell, count, wanted, context)

    @inline
    def store(words: Ints, start: int, states: Any) -> None:
        store_state(words, start + first_word, states[0])
        store_others(words, start, states[1])

    return _FusedStates((aggregator.initial, others.initial), update, store, first_word + len(kept))


def _with_result(others: _FusedResults, aggregator: Aggregator, number: int, first_word: int) -> _FusedResults:
    blank_others, write_others = others
    initial, finalize, as_cell = aggregator.initial, aggregator.finalize, _cell_writer(aggregator)
    kept = initial[: aggregator.final_words]
    load_state, unread = _word_codec(tuple(map(type, kept)))[1], initial[len(kept) :]

    @inline
    def blank(scan: Scanned, spans: Ranks, context: Context) -> None:
        value, status = finalize(initial, 0, context)
        _fill_results(scan, spans[number, 0], spans[number, 1], as_cell(value, status))
        blank_others(scan, spans, context)

    @inline
    def write(scan: Scanned, row: Any, slots: Ranks, window: Any, start: int, count: int, context: Context) -> None:
        slot = slots[window, number]
        if slot != NO_SLOT:
            value, status = finalize(load_state(scan.scratch, start + first_word) + unread, count, context)
            _put(scan, np.int64(slot), row, as_cell(value, status))  # type: ignore[arg-type]
        write_others(scan, row, slots, window, start, count, context)

    return _FusedResults(blank, write)


@inline
def _fail_slots(scan: Scanned, slots: Slots, row: Any, worst: int) -> None:
    for slot in slots:
        if slot != NO_SLOT:
            scan.results[slot, row], scan.result_status[slot, row] = 0, max(scan.result_status[slot, row], worst)


def _fused_walker(states: _FusedStates, results: _FusedResults) -> _Function:
    initial, update, store_states, words = states
    blank, write = results

    @inline
    def add_event(cells: Ints, status: Bytes, event: Any, wanted: Any, partial: Any, context: Context) -> Any:
        count, worst, state = partial
        if status[event] == VALID:
            return count + 1, worst, update(state, cells[event], count + 1, wanted, context)
        return count, max(worst, np.int64(status[event]) if status[event] > NULL else 0), state

    @inline
    def checkpoint(scratch: Ints, start: int, partial: Any) -> None:
        count, worst, state = partial
        scratch[np.uint64(start)] = count << _STATUS_BITS | worst
        store_states(scratch, start, state)

    @inline
    def go_back(
        scan: Scanned, walk: Any, ranks: Slots, bounds: Slots, near: Any, oldest: Any, context: Context
    ) -> None:
        cells, status, wanted = scan.cells[walk["value"]], scan.status[walk["value"]], np.int64(walk["wanted"])
        partial, rank = (np.int64(0), np.int64(VALID), initial), near
        if near - oldest <= _FEW_EVENTS_A_WINDOW * len(bounds):
            while rank > oldest:
                rank -= 1
                partial = add_event(cells, status, scan.selected[np.uint64(rank)], wanted, partial, context)
                checkpoint(scan.scratch, (near - rank) * words, partial)
            return
        for bound in bounds:
            far = np.int64(ranks[bound])
            while rank > far:
                rank -= 1
                partial = add_event(cells, status, scan.selected[np.uint64(rank)], wanted, partial, context)
            checkpoint(scan.scratch, (near - rank) * words, partial)

    def walk_fused(scan: Scanned, walks: Walks, far_bounds: Slots, slots: Ranks, spans: Ranks) -> None:
        context = Context(0, 0, scan.scratch, scan.pool)
        blank(scan, spans, context)
        for position in range(len(scan.rows)):
            row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
            for walk in walks:
                near, first, window = np.int64(ranks[walk["near_bound"]]), walk["start"], np.int64(walk["stop"]) - 1
                oldest = np.int64(ranks[far_bounds[np.uint64(window)]])
                if oldest == near:
                    continue
                go_back(scan, walk, ranks, far_bounds[first : walk["stop"]], near, oldest, context)
                while window >= first:
                    start = (near - np.int64(ranks[far_bounds[np.uint64(window)]])) * words
                    if not start:
                        break
                    head = scan.scratch[np.uint64(start)]
                    write(scan, row, slots, np.uint64(window), start, head >> _STATUS_BITS, context)
                    if head & _STATUS_MASK:
                        _fail_slots(scan, slots[window], row, head & _STATUS_MASK)
                    window -= 1

    return walk_fused


# Tiles. A row of `tiles` covers one part of a history, and has a tile for every nest of a scan.


class TileKernels(NamedTuple):
    build: Kernel[Callable[..., None]]
    merge: Kernel[Callable[..., None]]
    finalize: Kernel[Callable[..., None]]
    #: The length of a tile, and the places in it that hold pool codes.
    words: int
    codes: list[int]


@cache
def tile_kernels(signature: Signature) -> TileKernels:
    """For an aggregator that has `merge`."""
    aggregator = signature.aggregator
    empty, words, store, load, join, result_of, aggregate_stretch = Partials.of(signature)

    def build_tiles(scan: Scanned, first_word: int, nests: Nests, inputs: Cells) -> None:
        """Each position is a part, whose events lie between a nest's near bound and the bound after it."""
        for part in range(len(scan.rows)):
            for number in range(len(nests)):
                bound, context = (
                    nests[number]["near_bound"],
                    Context(nests[number]["param"], 0, scan.scratch, scan.pool),
                )
                near, far = np.int64(scan.ranks[part, bound]), np.int64(scan.ranks[part, bound + 1])
                partial = aggregate_stretch(scan, inputs[number], far, near, context)
                store(scan.results[scan.rows[part]], first_word + number * words, partial)

    def merge_tiles(pool: Pool, tiles: Cells, first_word: int, nests: Nests, merged: Ints) -> None:
        """The parts stand newest first."""
        for number in range(len(nests)):
            context = Context(nests[number]["param"], 0, merged[:0], pool)
            start, partial = first_word + number * words, empty
            for part in range(len(tiles)):
                partial = join(partial, load(tiles[part], start), context)
            store(merged, start, partial)

    def finalize_tiles(
        pool: Pool,
        tiles: Cells,
        first_word: int,
        nests: Nests,
        far_bounds: Slots,
        newer_parts: Ints,
        at: int,
        rows: Ints,
        first_slot: int,
        cells: Cells,
        status: Statuses,
    ) -> None:
        """`newer_parts[bound]` counts the parts that are newer than a bound. All of `rows` get the same values."""
        for number in range(len(nests)):
            nest = nests[number]
            part, partial, context = newer_parts[nest["near_bound"]], empty, Context(nest["param"], at, rows[:0], pool)
            for window in range(nest["start"], nest["stop"]):
                while part < newer_parts[far_bounds[window]]:
                    partial = join(partial, load(tiles[part], first_word + number * words), context)
                    part += 1
                result = result_of(partial, context)
                for row in rows:
                    cells[first_slot + window, row], status[first_slot + window, row] = result

    name, codes = signature.name, [STATE + place for place in ((0,) if aggregator.save else aggregator.codes)]
    return TileKernels(Kernel(build_tiles, name), Kernel(merge_tiles, name), Kernel(finalize_tiles, name), words, codes)
