"""What an aggregate is, and the loops that compute one over windows of events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.errors import DefinitionError
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, Statuses, inline
from fulmen.operators.machine import cell_from_float, float_from_cell
from fulmen.operators.node import Node, Operator, Params
from fulmen.operators.streams import check_row_expression, parts_of
from fulmen.operators.types import INT_MAX, NULL, VALID, DType, Kind
from fulmen.operators.values import Pool, reader_for, widens, writer_for

# What an aggregate is, and what its kernel is given.
#
# A scan lists the events that pass each filter in `selected`, oldest first. A *cut* is one edge of a window on one
# such list, and `ranks[position, cut]` is where it falls in `selected` for one request. A *chain* is the windows of one
# aggregate that share a filter, a value and their newest edge. They nest, so one backward walk computes them all.

#: The slot of the events' times in a frame of events.
TIME_SLOT = 0
#: The words of working space that an aggregate has for each event.
SCRATCH_PER_EVENT = 8

#: `value` is a slot of the events. The chain's windows are `far_cuts[start:stop]`, shortest first.
#: `param` is the aggregate's own parameter, as `Aggregate.param` packed it.
CHAIN = np.dtype([*((name, np.uint32) for name in ("value", "near_cut", "start", "stop")), ("param", np.int64)])
Chains = Annotated[NDArray[np.void], CHAIN, 1, True]


class Scanned(NamedTuple):
    """One slice of a scan, as aggregates see it."""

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
    #: Working space: SCRATCH_PER_EVENT words for each event, and as many more as the longest vector has floats.
    scratch: Ints
    #: A kernel may add to it. If that leaves it full, the pool is grown and the kernel runs again.
    pool: Pool


@inline
def fill_results(scan: Scanned, start: int, stop: int, result: tuple[int, int]) -> None:
    """Gives one cell and status to some slots, for all rows of the slice."""
    cells, status = scan.results[start:stop], scan.result_status[start:stop]
    # As one stretch of memory, it is written many cells at a time.
    if len(scan.rows) == cells.shape[1]:
        flat_cells, flat_status = cells.reshape(cells.size), status.reshape(status.size)
        for place in range(len(flat_cells)):
            flat_cells[place] = result[0]
        for place in range(len(flat_status)):
            flat_status[place] = result[1]
        return
    for slot in range(len(cells)):
        for row in scan.rows:
            cells[slot, np.uint64(row)], status[slot, np.uint64(row)] = result


#: Window `w` of the step writes to slot `first_slot + w`.
AggregateKernel = Kernel[Callable[[Scanned, int, Chains, Slots], None]]


@dataclass(frozen=True)
class TileKernelSpec:
    """How an aggregate is computed from parts of a long history, each summed up in a count and two words."""

    #: `(scan, chain, far_rank, near_rank)` gives (count, worst failure, a, b). With a count of 0, a and b are unused.
    of_events: Callable[..., tuple[int, int, int, int]]
    #: `(a, b, count, older_a, older_b, older_count, param, pool)` gives (a, b). Neither count is 0.
    merge: Callable[..., tuple[int, int]]
    #: `(a, b, count, at, param, pool)` gives (cell, status). The count may be 0.
    finish: Callable[..., tuple[int, int]]
    #: `a` is a code in the pool, which a cached summary has to carry as its bytes.
    pooled: bool = False


_whole = inline(lambda state: state)


@dataclass(frozen=True, eq=False)
class AggregateState:
    """What is kept of the values so far. Folds that name the same one share it."""

    empty: Any
    #: `(state, value, count, pool)` gives the next state. `count` includes the value.
    update: Callable[..., Any]
    #: The part of the state that a fold finishes from: a number, or a pair of ints or of floats.
    kept: Callable[..., Any] = _whole
    #: Whether the update costs more than asking if anyone wants it.
    costly: bool = False


class Fold(NamedTuple):
    running: AggregateState
    #: `(state, count)` gives (value, status).
    finish: Callable[..., tuple[Any, int]]


@dataclass(frozen=True)
class AggregateKernels:
    """An aggregate over one type of value."""

    gives: DType
    #: Makes the kernel, given the type of the values and the type that this form takes. Folds share a kernel.
    build: Callable[[DType, "AggregateKernels", DType], Callable[[Scanned, int, Chains, Slots], None]] | Fold
    #: Takes those types too. An aggregate without one reads every event of its window, however long the history.
    summary: Callable[[DType, "AggregateKernels", DType], TileKernelSpec] | None = None
    #: Whether its kernel visits every event of a window, and not just the edges.
    walks: bool = True


@dataclass(frozen=True, kw_only=True, eq=False)
class Aggregate(Operator):
    """Its inputs are a stream and, unless its only form is under None, a value for each event."""

    #: By the type taken. The first that fits is used.
    forms: Mapping[DType | None, AggregateKernels] = field(default_factory=dict)
    #: Makes the form for types that cannot all be listed, such as vectors of any width.
    generic: Callable[[DType], AggregateKernels | None] | None = None
    #: Checks a node's parameters, and packs them into the one word that its kernel finds in the chain.
    param: Callable[[Params], int] | None = None

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        if len(inputs) not in (1, 2) or inputs[0].type is not DType.EVENTS:
            raise DefinitionError(f"{self.name}() takes a set of events and at most one value")
        if self.param:
            self.param(params)
        if len(inputs) == 1:
            return self.form_for(None)[0].gives
        check_row_expression(inputs[1], parts_of(inputs[0]).lookup)
        return self.form_for(inputs[1].type)[0].gives

    def takes(self, given: DType) -> bool:
        return _find_form(self, given) is not None

    def form_for(self, given: DType | None) -> tuple[AggregateKernels, DType]:
        """The form that fits, and the type that it takes. Without a value, that is the events' times."""
        if found := _find_form(self, given):
            return found
        advice = " It works on numbers: convert with .cast(), or count values with n_unique()." if given else ""
        if given and given.kind is not Kind.PLAIN:
            advice = " Take one value from it first, as in .get(0)."
        raise DefinitionError(f"{self.name}() does not take {given or 'nothing'}.{advice}")

    def build_kernel(self, given: DType | None) -> AggregateKernel | None:
        """None for a fold."""
        form, taken = self.form_for(given)
        if isinstance(form.build, Fold):
            return None
        return Kernel(form.build(given or taken, form, taken), f"{self.name}_{self.version}")

    def build_summary(self, given: DType | None) -> TileKernelSpec | None:
        form, taken = self.form_for(given)
        return form.summary(given or taken, form, taken) if form.summary else None


def value_type(aggregate: Node) -> DType | None:
    return aggregate.inputs[1].type if len(aggregate.inputs) > 1 else None


def count_param(params: Params) -> int:
    """For an aggregate whose one parameter says how many values it gives."""
    ((name, count),) = params.items()
    if isinstance(count, bool) or not 1 <= count <= INT_MAX:
        raise DefinitionError(f"{name} is a positive whole number, not {count}")
    return int(count)


@cache
def _find_form(op: Aggregate, given: DType | None) -> tuple[AggregateKernels, DType] | None:
    for taken, form in op.forms.items():
        if taken is given or (taken and given and widens([given], [taken])):
            return form, taken or DType.DATETIME
    return (made, given) if given and op.generic and (made := op.generic(given)) else None


# An aggregate that takes in the values that are not null one by one, newest first, and keeps a small state.


def fold(
    gives: DType, running: AggregateState, merge: Callable[..., Any], finish: Callable[..., tuple[Any, int]]
) -> AggregateKernels:
    """`merge(state, count, older, older_count, pool)` joins two states, neither of them empty."""
    empty, update = running.empty, running.update

    def summary(given: DType, form: AggregateKernels, taken: DType) -> TileKernelSpec:
        read, write = reader_for(given, taken), writer_for(form.gives)
        pack, unpack = packing(empty)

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

        return TileKernelSpec(of_events, merge_words, finish_words, pooled=gives.is_pooled)

    return AggregateKernels(gives, Fold(running, finish), summary)


def packing(state: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """How a number, or a pair of ints or of floats, like this one becomes two words, and back."""
    is_float = isinstance(state[0] if isinstance(state, tuple) else state, float)
    store, load = (cell_from_float, float_from_cell) if is_float else (int, int)
    if isinstance(state, tuple):
        return inline(lambda pair: (store(pair[0]), store(pair[1]))), inline(lambda a, b: (load(a), load(b)))
    return inline(lambda number: (store(number), 0)), inline(lambda a, b: load(a))


# The loop for aggregates that need more than a fold has: a parameter, working space, or the events' times.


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
    """What serves an accumulator from parts of a long history. `merge`, `finish` and `pooled` are as for a tile."""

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


def accumulate(gives: DType, accumulator: Accumulator, mergeable: Mergeable | None = None) -> AggregateKernels:
    def build(given: DType, form: AggregateKernels, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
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

    def summary(given: DType, form: AggregateKernels, taken: DType) -> TileKernelSpec:
        assert mergeable is not None
        begin, take = mergeable.intake or (accumulator.begin, accumulator.take)
        take_ranks, save = _taking(take, reader_for(given, taken)), mergeable.save

        @inline
        def of_events(scan: Scanned, chain: Any, far: int, near: int) -> tuple[int, int, int, int]:
            state, count, worst = take_ranks(scan, chain, far, near, begin(scan, near - far), 0)
            a, b = save(scan, state) if count else (0, 0)
            return count, worst, a, b

        return TileKernelSpec(of_events, mergeable.merge, mergeable.finish, mergeable.pooled)

    return AggregateKernels(gives, build, summary if mergeable else None)


# The three kernels that compute an aggregate over a long history from summaries of its parts.
#
# A row of `states` sums up one part for every chain of a scan, in four words for each. Parts stand newest first.

COUNT, WORST, A, B = range(4)
STATE_WORDS = 4

State = tuple[int, int, int, int]


class TileKernels(NamedTuple):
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


def joiner(summary: TileKernelSpec) -> Callable[[State, State, int, Pool], State]:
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
def summary_kernels(op: Aggregate, given: DType | None) -> TileKernels | None:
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
    return TileKernels(Kernel(summarise, variant), Kernel(combine, variant), Kernel(finish, variant), summary.pooled)


# An aggregate over many windows that slide along the same events, as a backfill has them.
#
# Windows that all hold one point, the pivot, are each two halves. The older halves nest, and so do the newer ones, so
# one walk away from the pivot in each direction sums them all up. An event is walked at most twice for each window
# length, however many requests see it, and each half holds only events of its own window.


def _slider(summary: TileKernelSpec, between: Callable[..., State], name: str) -> AggregateKernel:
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
