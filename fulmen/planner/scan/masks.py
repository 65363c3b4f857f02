"""Turns each condition of a scan into a bitmap over its events."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.comparison import EQUAL, LESS, LESS_EQUAL, count_below
from fulmen.operators.jit import Bytes, Cells, Ints, Kernel, Slots, Statuses, inline
from fulmen.operators.leaves import COLUMN, LITERAL
from fulmen.operators.machine import cell_from_float, float_from_cell
from fulmen.operators.node import Node
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import INT_MAX, DType
from fulmen.planner.buffer import Buffer
from fulmen.planner.steps import Constants, SlotMap

#: A word of a bitmap covers 2 ** WORD_SHIFT events.
WORD_SHIFT = 6
WORD_BITS = 1 << WORD_SHIFT

#: The mask that keeps every event. It also takes the bits of those that match no constant, which spares a branch.
EVERY_EVENT = 0
_MOST_UNUSED_ENTRIES = 1024

#: With so few constants, a vectorised pass for each beats one pass that looks each event up.
_FEW_CONSTANTS = 4

#: A column, and the constants that it is compared with: `constants[start:stop]`, sorted, with their masks in `targets`.
#: Where `dense`, they are consecutive, so a subtraction finds the entry.
_MATCHED = np.dtype([("slot", np.uint32), ("start", np.uint32), ("stop", np.uint32), ("dense", np.uint32)])
_Matched = Annotated[NDArray[np.void], _MATCHED, 1, True]

#: A column that is compared with a constant: the mask is `value < bound`, or its opposite, where the value is valid.
_BOUNDED = np.dtype([(name, np.int64) for name in ("slot", "mask", "bound", "is_float", "opposite")])
_Bounded = Annotated[NDArray[np.void], _BOUNDED, 1, True]


@inline
def bits_below(event: int) -> int:
    """The bits of the events that come before this one in its word."""
    return ~(-1 << (event & (WORD_BITS - 1)))


@inline
def _mask_equal(values: Ints, states: Bytes, constant: int, mask: Ints) -> None:
    for word in range(len(mask)):
        some_values, some_states, bits = values[word * WORD_BITS :], states[word * WORD_BITS :], 0
        for bit in range(min(WORD_BITS, len(some_values))):
            bits |= int((some_values[bit] == constant) & (some_states[bit] == VALID)) << bit
        mask[word] = bits


@inline
def _mask_each(values: Ints, states: Bytes, wanted: Ints, dense: int, targets: Slots, masks: Cells) -> None:
    low, high = wanted[0], wanted[-1]
    for event in range(len(values)):
        value = min(max(values[event], low), high)
        entry = np.uint32(value - low if dense else count_below(wanted, value))
        found = (wanted[entry] == values[event]) & (states[event] == VALID)
        masks[targets[entry], event >> WORD_SHIFT] |= np.int64(found) << (event & (WORD_BITS - 1))


@Kernel
def write_masks(
    cells: Cells, status: Statuses, matched: _Matched, constants: Ints, targets: Slots, computed: Slots, masks: Cells
) -> bool:
    """Returns whether a condition failed for some event. Such an event is kept, so that its windows can tell."""
    for mask in range(len(masks)):
        for word in range(masks.shape[1]):
            masks[mask, word] = -1 if mask == EVERY_EVENT else 0
    masks[EVERY_EVENT, masks.shape[1] - 1] = bits_below(cells.shape[1])
    for column in matched:
        values, states = cells[column["slot"]], status[column["slot"]]
        wanted, target = constants[column["start"] : column["stop"]], targets[column["start"] : column["stop"]]
        if len(wanted) > _FEW_CONSTANTS:
            _mask_each(values, states, wanted, column["dense"], target, masks)
        else:
            for entry in range(len(wanted)):
                _mask_equal(values, states, wanted[entry], masks[target[entry]])
    worst = VALID
    for number in range(len(computed)):
        values, states = cells[computed[number]], status[computed[number]]
        for word in range(masks.shape[1]):
            some_values, some_states, bits = values[word * WORD_BITS :], states[word * WORD_BITS :], 0
            for bit in range(min(WORD_BITS, len(some_values))):
                worst = max(worst, some_states[bit])
                bits |= (some_values[bit] | (some_states[bit] > NULL)) << bit
            masks[len(masks) - len(computed) + number, word] = bits
    return worst > NULL


@Kernel
def write_bounded_masks(cells: Cells, status: Statuses, bounded: _Bounded, masks: Cells) -> None:
    for test in bounded:
        values, states, mask = cells[test["slot"]], status[test["slot"]], masks[test["mask"]]
        bound, is_float, opposite = test["bound"], test["is_float"] != 0, test["opposite"] != 0
        for word in range(len(mask)):
            some_values, some_states, bits = values[word * WORD_BITS :], states[word * WORD_BITS :], 0
            for bit in range(min(WORD_BITS, len(some_values))):
                cell = some_values[bit]
                below = float_from_cell(cell) < float_from_cell(bound) if is_float else cell < bound
                bits |= int((below != opposite) & (some_states[bit] == VALID)) << bit
            mask[word] = bits


def compared_column(condition: Node) -> Node | None:
    """The column, if the condition only compares it with a constant. Such a condition needs no slot."""
    found = _column_equality(condition) or _column_bound(condition)
    return found[0] if found else None


def _column_bound(condition: Node) -> tuple[Node, int, bool] | None:
    """The column, and the `bound` and `opposite` of its test."""
    if condition.op is not LESS and condition.op is not LESS_EQUAL:
        return None
    opposite = condition.inputs[0].op is LITERAL
    column, constant = condition.inputs[::-1] if opposite else condition.inputs
    if column.op is not COLUMN or constant.op is not LITERAL or column.type is not constant.type:
        return None
    value, counts_as_below = constant.params["value"], (condition.op is LESS_EQUAL) != opposite
    if isinstance(value, float):
        return column, cell_from_float(math.nextafter(value, math.inf) if counts_as_below else value), opposite
    return (column, value + counts_as_below, opposite) if isinstance(value, int) and value < INT_MAX else None


def _column_equality(condition: Node) -> tuple[Node, Node] | None:
    """The column and the constant, if the condition only compares those two."""
    if condition.op is not EQUAL:
        return None
    column, constant = condition.inputs if condition.inputs[0].op is COLUMN else condition.inputs[::-1]
    if column.op is not COLUMN or constant.op is not LITERAL or constant.params["value"] is None:
        return None
    return (column, constant) if column.type is constant.type is not DType.FLOAT else None


class Masks:
    """All equalities on one column share one pass over it, and a bound on a column goes straight to its bitmap.

    Any other condition is computed in a slot of its own.
    """

    def __init__(self, conditions: Iterable[Node], slots: SlotMap, constants: Constants) -> None:
        #: Each condition's mask, by ID.
        self.numbers: dict[str, int] = {}
        by_column: dict[int, dict[int, int]] = defaultdict(dict)
        others, bounded = [], []
        self._count = EVERY_EVENT + 1
        for condition in conditions:
            if bound := _column_bound(condition):
                self.numbers[condition.id] = self._count
                bounded.append((slots[bound[0].id], self._count, bound[1], bound[0].type is DType.FLOAT, bound[2]))
                self._count += 1
            elif pair := _column_equality(condition):
                cell = constants.to_cell(pair[1].params["value"], pair[1].type)
                self.numbers[condition.id] = by_column[slots[pair[0].id]].setdefault(cell, self._count)
                self._count += 1
            else:
                others.append(condition)
        self.numbers.update((condition.id, mask) for mask, condition in enumerate(others, self._count))
        self._count += len(others)
        self._bounded = np.array(bounded, _BOUNDED)
        self._computed = np.array([slots[condition.id] for condition in others], np.uint32)

        matched, entries = [], list[tuple[int, int]]()
        for slot, masks in by_column.items():
            dense = len(masks) > _FEW_CONSTANTS and max(masks) - min(masks) < len(masks) + _MOST_UNUSED_ENTRIES
            cells = range(min(masks), max(masks) + 1) if dense else sorted(masks)
            matched.append((slot, len(entries), len(entries) + len(cells), dense))
            entries += [(cell, masks.get(cell, EVERY_EVENT)) for cell in cells]
        self._matched = np.array(matched, _MATCHED)
        self._constants = np.array([cell for cell, _ in entries], np.int64)
        self._targets = np.array([mask for _, mask in entries], np.uint32)

    def write(self, buffer: Buffer, events: int) -> tuple[Cells, bool]:
        """The bitmaps, with room for one bit past the last event, and whether a condition failed."""
        masks = buffer.masks.shaped(self._count, (events >> WORD_SHIFT) + 1)
        frame = buffer.events
        failed = write_masks.run(
            frame.cells, frame.status, self._matched, self._constants, self._targets, self._computed, masks
        )
        if len(self._bounded):
            write_bounded_masks.run(frame.cells, frame.status, self._bounded, masks)
        return masks, failed

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [write_masks, write_bounded_masks] if len(self._bounded) else [write_masks]
