"""The protocol by which every aggregate is written, and the operator that picks an aggregator by its types.

The loops that run an aggregator over windows of events are in `planner/scan/kernels.py` and `slides.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from fulmen.errors import DefinitionError
from fulmen.operators.jit import Ints, inline
from fulmen.operators.node import Node, Operator, Params
from fulmen.operators.streams import check_row_expression, lookup_of, parts_of
from fulmen.operators.types import INT_MAX, DType, Kind
from fulmen.operators.values import Pool, widens

#: The slot of the times in a frame of events or of requests.
TIME_SLOT = 0
#: The words of scratch space that an aggregator has for each event.
SCRATCH_PER_EVENT = 8

State = tuple[Any, ...]


class Context(NamedTuple):
    """What an aggregator's functions may read besides their state."""

    #: The node's parameter, as `Aggregate.param` packed it.
    param: int
    #: The request's time. Only `finalize` may read it, since a state can serve many requests.
    at: int
    #: SCRATCH_PER_EVENT words for each event, and as many more as the longest vector has floats.
    scratch: Ints
    #: A function may add to it. If that leaves it full, the pool is grown and the kernel runs again.
    pool: Pool


class Reads(Enum):
    """Which events of a window decide an aggregate's value."""

    ALL = auto()
    NONE = auto()
    OLDEST = auto()
    NEWEST = auto()
    #: As many of the newest as the parameter says.
    NEWEST_N = auto()


class SlidingAggregator(NamedTuple):
    """An aggregate whose events can be retracted. Its state is a `Multiset`, and `context.scratch` stays its own.

    It has to give exactly what its `Aggregator` gives, whichever events have come and gone.
    """

    #: `(multiset, values, event, sign, context)` adds an event if `sign` is 1, and retracts it if that is -1. Events
    #: are numbered from zero, and come in any order.
    update: Callable[..., None]
    #: `(multiset, count, context)` gives (value, status).
    finalize: Callable[..., tuple[Any, int]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Aggregator:
    """One aggregate over values of the types `takes`. All its functions are `@inline`.

    The state is a tuple of ints and floats, of any length. `count` is the number of events in it.

    - `initial` is the state of no events.
    - `update(state, values, count, context)` gives the state with one more event, which `count` already includes.
      Events come newest first. `values` has an item for each of `takes`: a number, or the pool code of a text, list,
      map or vector. An event with a null value is skipped, and one with a failed value fails its windows.
    - `merge(newer, newer_count, older, older_count, context)` gives the state of two neighbouring stretches of
      events, neither of them empty. It must agree with `update`, but for the rounding of floats. Without `merge`,
      every request reads every event of its window.
    - `finalize(state, count, context)` gives (value, status). `count` may be 0. A float that is not finite becomes
      null. More events may be added to the state afterwards, for a longer window.

    The planner derives three loops from these. The *walk* goes back once through nested windows, with `update`. A
    *tile* is the cached state of a stretch of a long history, and the *slide* joins each window of a backfill from
    two halves. Both of those need `merge`.

    The other fields are traits. These change what the functions are given:

    - `keeps_nulls`: the first value comes as its (cell, status), whatever its type, and never skips an event or fails
      a window. `finalize` gives a cell too.
    - `reads_time`: the event's time follows the other values.
    - `prepare(previous, max_count, context)` gives the state to start from, for a state that keeps its bulk in
      `context.scratch`. `previous` is `initial`, or else the last state to use this scratch space.
    - `save(state, count, context)` copies such a state into the pool and gives its code. `merge` and `finalize` then
      work on states of the form `(code,)`, and have no scratch space. Code 0 is the state of no events.
    - `codes` lists the places in any other state that hold pool codes. A cached tile keeps their bytes instead.

    These only make it quicker:

    - `reads`: the events that decide the value. Only those go to `update`, but `merge` and `finalize` get the count
      of all. So no event may be skipped, and the value over no events may not depend on the context. With
      `Reads.NEWEST`, the count may matter only in whether it is zero.
    - `fused`: it shares one walk with the other fused aggregators of the same value, and one state with those that
      have the same `update`. It takes one value, has no parameter, and has no trait above but `codes`. Each
      fused state slows that walk for the others, unless it is `costly`: then it is updated only where it is wanted.
    - `final_words`: `finalize` reads only so many words of the state, so the fused walk need not keep the others.
    - `walk_with`: another aggregator with the same results, which takes this one's place in the walk.
    - `slide_with`: it takes this one's place in the slide, where merging is impossible or would fill the pool.
    """

    takes: tuple[DType, ...]
    gives: DType
    initial: State
    update: Callable[..., State]
    merge: Callable[..., State] | None = None
    finalize: Callable[..., tuple[Any, int]]

    keeps_nulls: bool = False
    reads_time: bool = False
    prepare: Callable[..., State] | None = None
    save: Callable[..., int] | None = None
    codes: tuple[int, ...] = ()

    reads: Reads = Reads.ALL
    fused: bool = False
    costly: bool = False
    final_words: int | None = None
    walk_with: "Aggregator | None" = None
    slide_with: SlidingAggregator | None = None

    @property
    def has_large_tiles(self) -> bool:
        """Whether a tile holds a sketch, a list, a map or a vector, and not just a few plain values."""
        return self.save is not None or self.gives.kind is not Kind.PLAIN


@dataclass(frozen=True, kw_only=True, eq=False)
class Aggregate(Operator):
    """Its inputs are a stream, and then the values that it takes from each event."""

    #: The first whose types fit is used.
    overloads: Sequence[Aggregator] = ()
    #: Makes the aggregator for types that cannot all be listed, such as vectors of any width.
    generic: Callable[..., Aggregator | None] | None = None
    #: The number of values.
    arity: int = 1
    #: Checks a node's parameters, and packs them into the one word of `Context.param`.
    param: Callable[[Params], int] | None = None
    #: Whether the result holds its events' first values as they are. Erasing such a value searches logged answers.
    quotes_events: bool = False

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        if len(inputs) != 1 + self.arity or inputs[0].type is not DType.EVENTS:
            raise DefinitionError(f"{self.name}() takes a set of events and {self.arity} values of each event")
        if self.param:
            self.param(params)
        for value in inputs[1:]:
            check_row_expression(value, parts_of(inputs[0]).lookup)
        given = tuple([value.type for value in inputs[1:]])
        if aggregator := find_aggregator(self, given):
            return aggregator.gives
        advice = "It works on numbers: convert with .cast(), or count values with n_unique()."
        if any(dtype.kind is not Kind.PLAIN for dtype in given):
            advice = "Take one value from it first, as in .get(0)."
        raise DefinitionError(f"{self.name}() does not take {' and '.join(given)}. {advice}")

    def row_source(self, inputs: tuple[Node, ...], params: Params) -> str | None:
        return lookup_of(inputs[0]).row_source


@cache
def find_aggregator(op: Aggregate, given: tuple[DType, ...]) -> Aggregator | None:
    for aggregator in op.overloads:
        if widens(given, aggregator.takes):
            return aggregator
    return op.generic(*given) if op.generic and len(given) == op.arity else None


def aggregator_of(aggregate: Node) -> Aggregator:
    aggregator = find_aggregator(aggregate.op, tuple([value.type for value in aggregate.inputs[1:]]))
    assert aggregator is not None
    return aggregator


def keyed(update: Callable[..., State], key: Callable[[float], int]) -> Callable[..., State]:
    """An update for floats, from one for the words that stand for them."""
    return inline(lambda state, values, count, context: update(state, (key(values[0]),), count, context))


def count_param(params: Params) -> int:
    """For an aggregate whose one parameter says how many values it gives."""
    ((name, count),) = params.items()
    if isinstance(count, bool) or not 1 <= count <= INT_MAX:
        raise DefinitionError(f"{name} is a positive whole number, not {count}")
    return int(count)
