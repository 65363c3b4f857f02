"""Every value is held in one 64-bit cell. These read a cell as a rule's argument and write a rule's result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fulmen.operators.jit import inline
from fulmen.operators.machine import cell_from_float, float_from_cell
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import DType

_WIDER = {DType.BOOL: (DType.INT, DType.FLOAT), DType.INT: (DType.FLOAT,)}


def widens(given: Sequence[DType], taken: Sequence[DType]) -> bool:
    """Whether values of the given types may stand where the others are taken: bool to int, and both to float."""
    return len(given) == len(taken) and all(a is b or b in _WIDER.get(a, ()) for a, b in zip(given, taken, strict=True))


@inline
def _read_word(cell: int) -> int:
    return cell


@inline
def _read_float(cell: int) -> float:
    return float_from_cell(cell)


@inline
def _read_word_as_float(cell: int) -> float:
    return float(cell)


def reader_for(given: DType, taken: DType) -> Callable[[int], Any]:
    if taken is not DType.FLOAT:
        return _read_word
    return _read_float if given is DType.FLOAT else _read_word_as_float


# A cell that is not valid holds zero, so that it is safe as a text code and equal to every other such cell.


@inline
def _write_word(value: int, status: int) -> tuple[int, int]:
    return (int(value) if status == VALID else 0), status


@inline
def _write_float(value: float, status: int) -> tuple[int, int]:
    status = max(status, VALID if abs(value) < math.inf else NULL)
    return (cell_from_float(value) if status == VALID else 0), status


def writer_for(dtype: DType) -> Callable[[Any, int], tuple[int, int]]:
    return _write_float if dtype is DType.FLOAT else _write_word


@inline
def canonical_float(value: float) -> int:
    """The cell by which a float is matched or hashed: adding zero turns -0.0 into 0.0."""
    return cell_from_float(value + 0.0)
