"""The step that repeats values of the request beside each of its candidates."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fulmen.operators.jit import Cells, Kernel, Slots, Statuses
from fulmen.operators.node import Node
from fulmen.planner.buffer import Buffer, Frame
from fulmen.planner.steps import SlotMap


@Kernel
def _repeat(
    requests: Cells, request_status: Statuses, sources: Slots, first_slot: int, cells: Cells, status: Statuses
) -> None:
    # In a backfill, every row is a request with one candidate.
    stride = 0 if requests.shape[1] == 1 else 1
    for number in range(len(sources)):
        for row in range(cells.shape[1]):
            cells[first_slot + number, row] = requests[sources[number], row * stride]
            status[first_slot + number, row] = request_status[sources[number], row * stride]


class Broadcast:
    def __init__(self, nodes: Sequence[Node], request_slots: SlotMap, slots: SlotMap) -> None:
        self._sources = np.array([request_slots[node.id] for node in nodes], np.uint32)
        self._first_slot = slots.add(nodes)

    def run(self, frame: Frame, buffer: Buffer) -> None:
        requests = buffer.requests
        _repeat.run(requests.cells, requests.status, self._sources, self._first_slot, frame.cells, frame.status)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [_repeat]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [("repeat the request's values", len(self._sources))]
