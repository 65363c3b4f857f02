"""Operators that work value by value, the one loop that runs them, and the node of a user's function.

An operator is a list of overloads. Each has a rule: an inline function from plain values to (value, status). The loop
around the rule spreads nulls and failures, widens integers, and turns NaN and infinities into null.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fulmen.errors import DefinitionError
from fulmen.operators.jit import Cells, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.node import LITERAL, Node, Operator, Params
from fulmen.operators.types import NULL, VALID, DType, Kind, Scalar
from fulmen.operators.values import Pool, reader_for, text_of, widens, writer_for

if TYPE_CHECKING:
    import pyarrow as pa

#: Turns a constant of a type into its cell.
ToCell = Callable[[Scalar, DType], int]

_Argument = Callable[..., tuple[Any, ...]]

_HOW_TO_MIX = (
    "Look one up by a column of the other, and take a value from that. Inside such a join, the outer event gives only "
    "the key and the time: for the joined events from its time on, subtract the count() under as_of() from the whole."
)
_FOR_EACH_ITEM = "It does not apply to each item of a list. Apply it to the events' values, as in last_n(x * 2, n)."


@dataclass(frozen=True)
class Overload:
    takes: tuple[DType, ...]
    gives: DType
    rule: Callable[..., Any]
    #: The rule gets the bytes of each pooled value instead of its code.
    reads_bytes: bool = False
    #: The rule gets the pool as its last argument, and gives a code.
    writes_bytes: bool = False


@dataclass(frozen=True)
class ArrowOverload:
    """A conversion that a library does over a whole Arrow array. It gives null for a value that it cannot convert."""

    takes: tuple[DType]
    gives: DType
    #: Gets the array, and the node's parameters by name.
    convert: Callable[..., "pa.Array"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Elementwise(Operator):
    #: The first that fits is used.
    overloads: Sequence[Overload | ArrowOverload] = ()
    #: Makes the overload for types that cannot all be listed, such as vectors of any width.
    generic: Callable[[tuple[DType, ...]], Overload | None] | None = None
    #: How an author writes it, for errors.
    spelling: str
    #: What to try when no overload fits.
    advice: str = ""
    commutative: bool = False
    #: The rule runs on nulls too, and gets each input as two arguments: its value and whether it is valid.
    sees_nulls: bool = False
    #: The first input is a condition that chooses the second or the third. A failure of the other one is ignored.
    chooses: bool = False
    #: Makes the integers that the rule gets as its last argument, from the node, when a plan is built.
    table: Callable[[Node, ToCell], Sequence[int]] | None = None
    check_params: Callable[[Params, DType], None] | None = None

    def overload_for(self, given: tuple[DType, ...]) -> Overload | ArrowOverload:
        return _overload_for(self, given)

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        gives = self.overload_for(tuple([node.type for node in inputs])).gives
        if self.check_params:
            self.check_params(params, inputs[0].type)
        return gives

    def row_source(self, inputs: tuple[Node, ...], params: Params) -> str | None:
        sources = sorted({node.row_source for node in inputs if node.row_source})
        if len(sources) > 1:
            raise DefinitionError(f"columns of {' and '.join(sources)} cannot be mixed. {_HOW_TO_MIX}")
        return sources[0] if sources else None


@cache
def _overload_for(op: Elementwise, given: tuple[DType, ...]) -> Overload | ArrowOverload:
    made = op.generic(given) if op.generic and given else None
    for overload in (*op.overloads, made):
        if overload and widens(given, overload.takes):
            return overload
    items = [dtype.element if dtype.kind is Kind.LIST else dtype for dtype in given]
    advice = _FOR_EACH_ITEM if any(widens(items, overload.takes) for overload in op.overloads) else op.advice
    raise DefinitionError(f"{op.spelling} does not take {' and '.join(given)}. {advice}".strip())


@cache
def _argument(read: Callable[[int], Any], as_bytes: bool, sees_nulls: bool) -> _Argument:
    """What one input adds to the arguments of the rule."""
    if as_bytes and sees_nulls:
        return inline(lambda cell, status, pool: (text_of(pool, cell), status == VALID))
    if as_bytes:
        return inline(lambda cell, status, pool: (text_of(pool, cell),))
    if sees_nulls:
        return inline(lambda cell, status, pool: (read(cell), status == VALID))
    return inline(lambda cell, status, pool: (read(cell),))


@inline
def _no_argument(first: object, second: object, third: object) -> tuple[()]:
    return ()


@inline
def _table_argument(tables: Ints, number: int, third: object) -> tuple[Ints]:
    return (tables[tables[2 * number] : tables[2 * number + 1]],)


@inline
def _pool_argument(pool: Pool, second: object, third: object) -> tuple[Pool]:
    return (pool,)


@cache
def kernel_for(op: Elementwise, given: tuple[DType, ...]) -> Kernel[Callable[..., None]]:
    """The kernel that computes any number of nodes of this operator, on consecutive slots, for all rows.

    It takes the slots of their inputs, one node after another. If the operator has tables, `tables` starts with where
    each node's starts and stops in it.
    """
    overload = op.overload_for(given)
    assert isinstance(overload, Overload)
    arguments = tuple(
        _argument(reader_for(dtype, taken), overload.reads_bytes and dtype.is_pooled, op.sees_nulls)
        for dtype, taken in zip(given, overload.takes, strict=True)
    )
    is_pooled = any(dtype.is_pooled for dtype in (*given, overload.gives))
    return _kernel(op, overload.rule, arguments, writer_for(overload.gives), overload.writes_bytes, is_pooled)


@cache
def _kernel(
    op: Elementwise,
    rule: Callable[..., Any],
    arguments: tuple[_Argument, ...],
    write: Callable[[Any, int], tuple[int, int]],
    writes_bytes: bool,
    is_pooled: bool,
) -> Kernel[Callable[..., None]]:
    """Types that are handled alike, such as vectors of any width, share one kernel."""
    argument_a, argument_b, argument_c = [*arguments, _no_argument, _no_argument][:3]
    argument_table: _Argument = _table_argument if op.table else _no_argument
    argument_pool: _Argument = _pool_argument if writes_bytes else _no_argument
    arity, tolerated, chooses = len(arguments), NULL if op.sees_nulls else VALID, op.chooses
    place_b, place_c = min(1, arity - 1), arity - 1

    @inline
    def compute(pool: Pool, cells: Any, status: Any, inputs: Any, table: Any, slot: int, rows: int, row: int) -> None:
        """The cells and the statuses are flat."""
        a, b, c, place = inputs[0] * rows + row, inputs[1] * rows + row, inputs[2] * rows + row, slot * rows + row
        if chooses:
            # A condition that is null or has failed holds zero.
            worst = max(status[a], status[b] if cells[a] else status[c])
        else:
            worst = max(status[a], status[b], status[c])
        # A rule on numbers is safe to run on the zero that stands for a null, and then the loop vectorises.
        if is_pooled and worst > tolerated:
            cells[place], status[place] = 0, worst
            return
        values = argument_a(cells[a], status[a], pool)
        more = argument_b(cells[b], status[b], pool) + argument_c(cells[c], status[c], pool)
        value, outcome = rule(*(values + more + table + argument_pool(pool, 0, 0)))
        cell, state = write(value, worst if worst > tolerated else outcome)
        cells[place], status[place] = np.int64(cell), np.uint8(state)

    @inline
    def inputs_of(inputs: Slots, number: int) -> Any:
        slots, first = inputs.flat, number * arity
        return np.int64(slots[first]), np.int64(slots[first + place_b]), np.int64(slots[first + place_c])

    def apply(pool: Pool, cells: Cells, status: Statuses, first_slot: int, inputs: Slots, tables: Ints) -> None:
        rows = cells.shape[1]
        if not is_pooled and rows == 1:
            # Setting up a loop over the rows would cost more than computing the one row.
            for number in range(len(inputs) // arity):
                own, table = inputs_of(inputs, number), argument_table(tables, number, 0)
                compute(pool, cells.flat, status.flat, own, table, first_slot + number, np.int64(1), np.int64(0))  # type: ignore[arg-type]
            return
        for number in range(len(inputs) // arity):
            own, table = inputs_of(inputs, number), argument_table(tables, number, 0)
            for row in range(rows):
                compute(pool, cells.flat, status.flat, own, table, first_slot + number, rows, row)

    return Kernel(apply, f"{op.name}_{op.version}")


# A UDF is a user's function over Arrow arrays. Its node holds its source as text, which only UDF workers run.


class UdfCode(NamedTuple):
    """One UDF, whatever it is applied to. `source` is a module that defines the function `name`."""

    name: str
    source: str
    returns: DType


@dataclass(frozen=True, kw_only=True, eq=False)
class UdfOperator(Elementwise):
    """Takes any values, and gives the type that its author declared."""

    def result_type(self, inputs: tuple[Node, ...], params: Params, declared: DType | None) -> DType:
        if not inputs or declared is None or DType.EVENTS in (declared, *(node.type for node in inputs)):
            raise DefinitionError("a UDF takes one or more values, and returns a value")
        return declared


UDF = UdfOperator(name="udf", params={"name": str, "code": str}, spelling="a UDF")


def code_of(node: Node) -> UdfCode:
    return UdfCode(node.params["name"], node.params["code"], node.type)


def call_of(node: Node) -> tuple[UdfCode, tuple[str | None, ...]]:
    """Equal for nodes that may share a call. Their constants are the same, so a function may read one from any row."""
    return code_of(node), tuple(source.id if source.op is LITERAL else None for source in node.inputs)
