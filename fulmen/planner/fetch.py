"""The step that reads: all lookups of one depth go to the reader in one call, each distinct key once."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fulmen.errors import StorageError
from fulmen.operators.jit import Cells, Ints, Kernel, Statuses
from fulmen.operators.node import Node
from fulmen.operators.status import VALID
from fulmen.operators.types import INT_MAX, INT_MIN
from fulmen.operators.windows import TIME_SLOT
from fulmen.planner.buffer import Buffer, Frame
from fulmen.planner.config import index_of
from fulmen.planner.keys import KeyParts, key_parts, number_keys
from fulmen.planner.reader import Fetch, History, Index, Unavailable
from fulmen.planner.steps import SlotMap

NO_HISTORY = History(np.frombuffer(b"", np.uint8), np.zeros((0, 2), np.int64), 0)


class _Lookup(NamedTuple):
    by: Index
    parts: KeyParts
    #: Receives the number of each row's key among the keys fetched.
    slot: int
    #: How far back its longest window reaches.
    reach: int
    is_table: bool


@Kernel
def _time_ranges(cells: Cells, status: Statuses, slot: int, reach: int, key_count: int, ranges: Ints) -> None:
    """Writes every key's `since`, then every key's `until`."""
    for key in range(key_count):
        ranges[key], ranges[key_count + key] = INT_MAX, INT_MIN
    for row in range(cells.shape[1]):
        if status[slot, row] == VALID:
            key, time = cells[slot, row], cells[TIME_SLOT, row]
            ranges[key] = min(ranges[key], time - reach)
            ranges[key_count + key] = max(ranges[key_count + key], time)


class FetchStep:
    def __init__(self, lookups: Sequence[Node], reach: Mapping[str, int], slots: SlotMap) -> None:
        self._lookups = []
        for slot, node in enumerate(lookups, slots.add(lookups)):
            parts = key_parts([slots[part.id] for part in node.inputs], [part.type for part in node.inputs])
            is_table = node.params["kind"] == "table"
            self._lookups.append(_Lookup(index_of(node), parts, slot, 0 if is_table else reach[node.id], is_table))

    def run(self, frame: Frame, buffer: Buffer) -> None:
        fetches, slots = [], []
        for index, parts, slot, reach, is_table in self._lookups:
            buffer.keys.forget_after(0)
            buffer.keys.fill(number_keys.run, buffer.strings.pool, frame.cells, frame.status, parts, slot)
            keys = buffer.keys.to_list()
            buffer.histories[slot] = NO_HISTORY
            if keys:
                count = len(keys)
                scratch = buffer.scratch.at_least(2 * count)
                _time_ranges.run(frame.cells, frame.status, slot, reach, count, scratch)
                ranges = scratch[: 2 * count].tolist()
                fetches.append(Fetch(index, keys, ranges[:count], ranges[count:], is_table))
                slots.append(slot)
        if not fetches:
            return
        try:
            answers = buffer.reader.read(fetches)
        except StorageError as error:
            answers = [Unavailable(str(error))] * len(fetches)
        for slot, answer in zip(slots, answers, strict=True):
            if isinstance(answer, Unavailable):
                frame.status[slot, frame.status[slot] == VALID] = buffer.status_for(answer.cause)
            else:
                buffer.histories[slot] = answer

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [number_keys, _time_ranges]

    def describe(self) -> Iterable[tuple[str, int]]:
        indexes = sorted({lookup.by for lookup in self._lookups})
        return [("fetch " + ", ".join(f"{source}[{', '.join(key)}]" for source, key in indexes), len(self._lookups))]
