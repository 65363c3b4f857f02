"""What an aggregate is, and the loops that run aggregates over windows of selected events.

A scan lists the events that pass each filter in `selected`, oldest first. A *cut* is one edge of a window on one
such list, and `ranks[position, cut]` is where it falls in `selected` for one request. A *chain* is the windows of one
aggregate that share a filter, a value and their newest edge. They nest, so one backward walk computes them all.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.errors import DefinitionError
from fulmen.operators.cells import reader_for, widens, writer_for
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, Statuses
from fulmen.operators.node import Node, Operator, Params
from fulmen.operators.status import NULL, VALID
from fulmen.operators.streams import check_row_expression, parts_of
from fulmen.operators.text import Pool
from fulmen.operators.types import DType

#: The slot of the events' times in a frame of events.
TIME_SLOT = 0

#: `value` is a slot of the events. The chain's windows are `far_cuts[start:stop]`, shortest first.
CHAIN = np.dtype([(name, np.uint32) for name in ("value", "near_cut", "start", "stop")])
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
    #: Working space: at least eight words for each event.
    scratch: Ints
    pool: Pool


#: Window `w` of the step writes to slot `first_slot + w`.
AggregateKernel = Kernel[Callable[[Scanned, int, Chains, Slots], None]]


@dataclass(frozen=True)
class Form:
    """An aggregate over one type of value."""

    gives: DType
    #: Makes the kernel, given the type of the values and the type that this form takes.
    build: Callable[[DType, "Form", DType], Callable[[Scanned, int, Chains, Slots], None]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Aggregate(Operator):
    """Its inputs are a stream and, unless its only form is under None, a value for each event."""

    #: By the type taken. The first that fits is used.
    forms: Mapping[DType | None, Form]

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        if len(inputs) not in (1, 2) or inputs[0].type is not DType.EVENTS:
            raise DefinitionError(f"{self.name}() takes a set of events and at most one value")
        if len(inputs) == 1:
            return self.forms[_taken(self, None)].gives
        check_row_expression(inputs[1], parts_of(inputs[0]).lookup)
        return self.forms[_taken(self, inputs[1].type)].gives

    def build_kernel(self, given: DType | None) -> AggregateKernel:
        taken = _taken(self, given)
        form = self.forms[taken]
        function = form.build(given or DType.DATETIME, form, taken or DType.DATETIME)
        return Kernel(function, f"{self.name}_{self.version}_{given}")


@cache
def _taken(op: Aggregate, given: DType | None) -> DType | None:
    for taken in op.forms:
        if taken is given or (taken and given and widens([given], [taken])):
            return taken
    advice = " It works on numbers: convert with .cast(), or count values with n_unique()." if given else ""
    raise DefinitionError(f"{op.name}() does not take {given or 'nothing'}.{advice}")


def fold(gives: DType, empty: Any, update: Callable[..., Any], finish: Callable[..., tuple[Any, int]]) -> Form:
    """An aggregate that takes in the values that are not null, newest first.

    `update(state, value, count, pool)` gives the next state, where `count` includes the value, and
    `finish(state, count)` gives (value, status).
    """

    def build(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
        read, write = reader_for(given, taken), writer_for(form.gives)

        def fold_windows(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
            for position in range(len(scan.rows)):
                row = np.uint32(scan.rows[position])
                for chain in chains:
                    cells, status = scan.cells[chain["value"]], scan.status[chain["value"]]
                    rank = np.int64(scan.ranks[position, chain["near_cut"]])
                    state, count, worst = empty, 0, VALID
                    for window in range(chain["start"], chain["stop"]):
                        far = np.int64(scan.ranks[position, far_cuts[np.uint32(window)]])
                        while rank > far:
                            rank -= 1
                            event = scan.selected[np.uint32(rank)]
                            if status[event] == VALID:
                                count += 1
                                state = update(state, read(cells[event]), count, scan.pool)
                            elif status[event] > NULL:
                                worst = max(worst, status[event])
                        value, outcome = finish(state, count)
                        slot = np.uint32(first_slot + window)
                        scan.results[slot, row], scan.result_status[slot, row] = write(value, max(outcome, worst))

        return fold_windows

    return Form(gives, build)


def by_edges(gives: DType, rule: Callable[..., tuple[Any, int]]) -> Form:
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

    return Form(gives, build)
