"""Operators that work value by value, and the one loop that runs them all.

An operator is a list of overloads. Each has a rule: an inline function from plain values to (value, status). The
loop around it spreads nulls and failures, widens integers, and turns NaN and infinities into null.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fulmen.errors import DefinitionError
from fulmen.operators.cells import reader_for, widens, writer_for
from fulmen.operators.jit import Cells, Ints, Kernel, Statuses, inline
from fulmen.operators.node import Node, Operator, Params
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import Pool, text_of
from fulmen.operators.types import DType, Scalar

if TYPE_CHECKING:
    import pyarrow as pa

#: One node of a step: the slots of up to three inputs, and where its table stands among the step's tables.
CALL = np.dtype([(name, np.uint32) for name in ("a", "b", "c", "table_start", "table_stop")])
Calls = Annotated[NDArray[np.void], CALL, 1, True]

#: Turns a constant of a type into its cell.
ToCell = Callable[[Scalar, DType], int]


@dataclass(frozen=True)
class Overload:
    takes: tuple[DType, ...]
    gives: DType
    rule: Callable[..., Any]
    #: The rule gets a text's bytes instead of its code.
    reads_text: bool = False


@dataclass(frozen=True)
class ArrowOverload:
    """A conversion that a library does over a whole Arrow array. It gives null for a value that it cannot convert."""

    takes: tuple[DType]
    gives: DType
    convert: Callable[["pa.Array"], "pa.Array"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Elementwise(Operator):
    #: The first that fits is used.
    overloads: Sequence[Overload | ArrowOverload]
    #: How an author writes it, for errors.
    spelling: str
    #: What to try when no overload fits.
    advice: str = ""
    commutative: bool = False
    #: The rule runs on nulls too, and gets each input as two arguments: its value and whether it is valid.
    sees_nulls: bool = False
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
            raise DefinitionError(f"columns of {' and '.join(sources)} cannot be mixed: look one of them up first")
        return sources[0] if sources else None


@cache
def _overload_for(op: Elementwise, given: tuple[DType, ...]) -> Overload | ArrowOverload:
    for overload in op.overloads:
        if widens(given, overload.takes):
            return overload
    raise DefinitionError(f"{op.spelling} does not take {' and '.join(given)}. {op.advice}".strip())


def _argument(given: DType, taken: DType, op: Elementwise, overload: Overload) -> Callable[..., tuple[Any, ...]]:
    """What one input adds to the arguments of the rule."""
    read = reader_for(given, taken)
    if overload.reads_text:
        return inline(lambda cell, status, pool: (text_of(pool, cell),))
    if op.sees_nulls:
        return inline(lambda cell, status, pool: (read(cell), status == VALID))
    return inline(lambda cell, status, pool: (read(cell),))


@inline
def _no_argument(first: object, second: object, third: object) -> tuple[()]:
    return ()


@inline
def _table_argument(tables: Ints, start: int, stop: int) -> tuple[Ints]:
    return (tables[start:stop],)


@cache
def kernel_for(op: Elementwise, given: tuple[DType, ...]) -> Kernel[Callable[..., None]]:
    """The kernel that computes any number of nodes of this operator, on consecutive slots, for all rows."""
    overload = op.overload_for(given)
    assert isinstance(overload, Overload)
    arguments = [_argument(a, b, op, overload) for a, b in zip(given, overload.takes, strict=True)]
    argument_a, argument_b, argument_c = [*arguments, _no_argument, _no_argument][:3]
    argument_table: Callable[..., tuple[Any, ...]] = _table_argument if op.table else _no_argument
    rule, write, arity = overload.rule, writer_for(overload.gives), len(given)
    tolerated = NULL if op.sees_nulls else VALID

    def apply(cells: Cells, status: Statuses, first_slot: int, calls: Calls, tables: Ints, pool: Pool) -> None:
        for number in range(len(calls)):
            call = calls[number]
            slot = np.uint32(first_slot + number)
            a = call["a"]
            b = call["b"] if arity > 1 else a
            c = call["c"] if arity > 2 else a
            table = argument_table(tables, call["table_start"], call["table_stop"])
            for row in range(cells.shape[1]):
                worst = max(status[a, row], status[b, row], status[c, row])
                if worst > tolerated:
                    cells[slot, row], status[slot, row] = 0, worst
                    continue
                values = argument_a(cells[a, row], status[a, row], pool)
                more = argument_b(cells[b, row], status[b, row], pool) + argument_c(cells[c, row], status[c, row], pool)
                value, outcome = rule(*(values + more + table))
                cells[slot, row], status[slot, row] = write(value, outcome)

    return Kernel(apply, "_".join((op.name, str(op.version), *given)))
