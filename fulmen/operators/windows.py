"""What an aggregate is, and what its kernel is given.

A scan lists the events that pass each filter in `selected`, oldest first. A *cut* is one edge of a window on one
such list, and `ranks[position, cut]` is where it falls in `selected` for one request. A *chain* is the windows of one
aggregate that share a filter, a value and their newest edge. They nest, so one backward walk computes them all.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.errors import DefinitionError
from fulmen.operators.cells import widens
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, Statuses
from fulmen.operators.node import Node, Operator, Params
from fulmen.operators.streams import check_row_expression, parts_of
from fulmen.operators.text import Pool
from fulmen.operators.types import INT_MAX, DType, Kind

#: The slot of the events' times in a frame of events.
TIME_SLOT = 0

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
    #: Working space: eight words for each event, and as many more as the longest vector has floats.
    scratch: Ints
    #: A kernel may add to it. If that leaves it full, the pool is grown and the kernel runs again.
    pool: Pool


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


@dataclass(frozen=True)
class Form:
    """An aggregate over one type of value."""

    gives: DType
    #: Makes the kernel, given the type of the values and the type that this form takes.
    build: Callable[[DType, "Form", DType], Callable[[Scanned, int, Chains, Slots], None]]
    #: Takes the same. An aggregate without one reads every event of its window, however long the history.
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
            return _form_for(self, None)[0].gives
        check_row_expression(inputs[1], parts_of(inputs[0]).lookup)
        return _form_for(self, inputs[1].type)[0].gives

    def _bound(self, given: DType | None) -> tuple[DType, Form, DType]:
        form, taken = _form_for(self, given)
        return given or DType.DATETIME, form, taken or DType.DATETIME

    def build_kernel(self, given: DType | None) -> AggregateKernel:
        bound = self._bound(given)
        return Kernel(bound[1].build(*bound), f"{self.name}_{self.version}")

    def walks(self, given: DType | None) -> bool:
        return self._bound(given)[1].walks

    def build_summary(self, given: DType | None) -> Summary | None:
        bound = self._bound(given)
        return bound[1].summary(*bound) if bound[1].summary else None


def value_type(aggregate: Node) -> DType | None:
    return aggregate.inputs[1].type if len(aggregate.inputs) > 1 else None


def count_param(params: Params) -> int:
    """For an aggregate whose one parameter says how many values it gives."""
    ((name, count),) = params.items()
    if isinstance(count, bool) or not 1 <= count <= INT_MAX:
        raise DefinitionError(f"{name} is a positive whole number, not {count}")
    return int(count)


@cache
def _form_for(op: Aggregate, given: DType | None) -> tuple[Form, DType | None]:
    """The form that fits, and the type that it takes."""
    for taken, form in op.forms.items():
        if taken is given or (taken and given and widens([given], [taken])):
            return form, taken
    if given and op.generic and (made := op.generic(given)):
        return made, given
    advice = " It works on numbers: convert with .cast(), or count values with n_unique()." if given else ""
    if given and given.kind is not Kind.PLAIN:
        advice = " Take one value from it first, as in .get(0)."
    raise DefinitionError(f"{op.name}() does not take {given or 'nothing'}.{advice}")
