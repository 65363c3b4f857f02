"""What an aggregate is, and what its kernel is given.

A scan lists the events that pass each filter in `selected`, oldest first. A *cut* is one edge of a window on one
such list, and `ranks[position, cut]` is where it falls in `selected` for one request. A *chain* is the windows of one
aggregate that share a filter, a value and their newest edge. They nest, so one backward walk computes them all.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.errors import DefinitionError
from fulmen.operators.cells import widens
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, Statuses, inline
from fulmen.operators.node import Node, Operator, Params
from fulmen.operators.streams import check_row_expression, parts_of
from fulmen.operators.text import Pool
from fulmen.operators.types import INT_MAX, DType, Kind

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
class Summary:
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
class Running:
    """What is kept of the values so far. Folds that name the same one share it."""

    empty: Any
    #: `(state, value, count, pool)` gives the next state. `count` includes the value.
    update: Callable[..., Any]
    #: The part of the state that a fold finishes from: a number, or a pair of ints or of floats.
    kept: Callable[..., Any] = _whole
    #: Whether the update costs more than asking if anyone wants it.
    costly: bool = False


class Fold(NamedTuple):
    running: Running
    #: `(state, count)` gives (value, status).
    finish: Callable[..., tuple[Any, int]]


@dataclass(frozen=True)
class Form:
    """An aggregate over one type of value."""

    gives: DType
    #: Makes the kernel, given the type of the values and the type that this form takes. Folds share a kernel.
    build: Callable[[DType, "Form", DType], Callable[[Scanned, int, Chains, Slots], None]] | Fold
    #: Takes those types too. An aggregate without one reads every event of its window, however long the history.
    summary: Callable[[DType, "Form", DType], Summary] | None = None
    #: Whether its kernel visits every event of a window, and not just the edges.
    walks: bool = True


@dataclass(frozen=True, kw_only=True, eq=False)
class Aggregate(Operator):
    """Its inputs are a stream and, unless its only form is under None, a value for each event."""

    #: By the type taken. The first that fits is used.
    forms: Mapping[DType | None, Form] = field(default_factory=dict)
    #: Makes the form for types that cannot all be listed, such as vectors of any width.
    generic: Callable[[DType], Form | None] | None = None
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

    def form_for(self, given: DType | None) -> tuple[Form, DType]:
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

    def build_summary(self, given: DType | None) -> Summary | None:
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
def _find_form(op: Aggregate, given: DType | None) -> tuple[Form, DType] | None:
    for taken, form in op.forms.items():
        if taken is given or (taken and given and widens([given], [taken])):
            return form, taken or DType.DATETIME
    return (made, given) if given and op.generic and (made := op.generic(given)) else None
