"""The step that reads a table: for each row of a frame, the last stored row of its key before its time.

That row is found by binary search, among the key's chunks and then among the times of one chunk. Only its wanted
columns are unpacked, so the cost does not grow with the key's history. A key whose last row is a delete has no row.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from fulmen.operators.aggregates import LAST
from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Cells, Ints, Kernel, Statuses, inline
from fulmen.operators.node import COLUMN, ROW_TIME, Node
from fulmen.operators.scalar import count_below
from fulmen.operators.streams import LOOKUP
from fulmen.operators.types import NULL, VALID, DType, from_micros
from fulmen.operators.values import FULL, Pool
from fulmen.planner.buffer import Buffer, Frame, work_of_value
from fulmen.planner.chunks import chunk_at, next_visible, read_column, times_of
from fulmen.planner.layout import MAX_CHUNK_ROWS, TOMBSTONE, WORD_BYTES, StoredColumns, stored_columns, tag_of
from fulmen.planner.steps import SlotMap
from fulmen.planner.tape import FrameView, Recorder

_TOMBSTONE_TAG = tag_of(TOMBSTONE, DType.BOOL)


def is_table_column(node: Node) -> bool:
    """Whether the node is a column of a table's row, as `table.lookup(...).column` makes it."""
    if node.op is not LAST:
        return False
    stream, value = node.inputs
    return stream.op is LOOKUP and stream.params["kind"] == "table" and value.op in (COLUMN, ROW_TIME)


@inline
def _last_before(chunks: Ints, time: int, watermark: int) -> tuple[int, int]:
    """The address of the chunk that has the last visible row before `time`, and the row's place in it. 0 if none."""
    low, high = 0, len(chunks)
    while low < high:
        middle = (low + high) >> 1
        if times_of(chunk_at(chunks[middle]))[0] < time:
            low = middle + 1
        else:
            high = middle
    for number in range(low - 1, -1, -1):
        chunk = chunk_at(chunks[number])
        for place in range(count_below(times_of(chunk), time) - 1, -1, -1):
            first, end = next_visible(chunk, place, place + 1, watermark)
            if first < end:
                return chunks[number], place
    return 0, 0


@Kernel
def read_rows(
    pool: Pool,
    chunks: Ints,
    spans: Cells,
    watermark: int,
    key_slot: int,
    at_slot: int,
    first_slot: int,
    columns: StoredColumns,
    cells: Cells,
    status: Statuses,
    scratch: Ints,
) -> None:
    """Writes each row's time to `first_slot`, and its `columns` to the slots that follow.

    `scratch` has a word for each row of a chunk, and then two for each key: which stored row it had last, and the row
    of the frame that it was unpacked into. Copying from there saves pooling a long text or a vector again.
    """
    unpacked = scratch[MAX_CHUNK_ROWS:]
    for key in range(len(spans)):
        unpacked[2 * key] = 0
    end_slot = first_slot + 1 + len(columns)
    for row in range(cells.shape[1]):
        if pool.counters[FULL]:
            return
        key, state = cells[key_slot, row], max(status[key_slot, row], status[at_slot, row])
        address, place = 0, 0
        if state == VALID:
            address, place = _last_before(chunks[spans[key, 0] : spans[key, 1]], cells[at_slot, row], watermark)
        if address and unpacked[2 * key] == address + place * WORD_BYTES:
            earlier = unpacked[2 * key + 1]
            for slot in range(first_slot, end_slot):
                cells[slot, row], status[slot, row] = cells[slot, earlier], status[slot, earlier]
            continue
        if address:
            unpacked[2 * key], unpacked[2 * key + 1] = address + place * WORD_BYTES, row
            chunk, cell, flag = chunk_at(address), cells[first_slot][row : row + 1], status[first_slot][row : row + 1]
            read_column(pool, chunk, _TOMBSTONE_TAG, place, cell, flag, scratch)
            if not cell[0]:
                cell[0], flag[0] = times_of(chunk)[place], VALID
                for column in columns:
                    cell, flag = cells[column["slot"]][row : row + 1], status[column["slot"]][row : row + 1]
                    read_column(pool, chunk, column["tag"], place, cell, flag, scratch)
                continue
        for slot in range(first_slot, end_slot):
            cells[slot, row], status[slot, row] = 0, max(state, NULL)


class TableRead:
    """Reads the columns of one lookup of a table. Each of `nodes` passes `is_table_column`.

    The lookup's slot has the number of each row's key among those fetched, and `at_slot` has the time to read it at.
    """

    def __init__(self, nodes: Sequence[Node], slots: SlotMap, at_slot: int = TIME_SLOT) -> None:
        lookup = nodes[0].inputs[0]
        self._source, self._lookup_id, self._count = lookup.params["source"], lookup.id, len(nodes)
        self._key_slot, self._at_slot = slots[lookup.id], at_slot
        # The row's time gets a slot whether or not it is wanted.
        self._first_slot = slots.size
        slots.size += 1
        slots.update((node.id, self._first_slot) for node in nodes if node.inputs[1].op is ROW_TIME)
        columns = [node for node in nodes if node.inputs[1].op is COLUMN]
        named = [(node.inputs[1].params["name"], node.type) for node in columns]
        self._columns = stored_columns(named, slots.add(columns))
        self.can_record = at_slot == TIME_SLOT
        self._outputs = slice(self._first_slot, slots.size)
        self._work_of_key = 1 + sum(work_of_value(node.type) for node in columns)

    def run(self, frame: Frame, buffer: Buffer) -> None:
        history = buffer.histories[self._lookup_id]
        keys = len(history.spans)
        if buffer.meter:
            buffer.meter.add_work(keys * self._work_of_key + frame.cells.shape[1] * self._count)
        buffer.strings.fill(
            read_rows.run,
            history.chunks.addresses,
            history.spans,
            history.watermark,
            self._key_slot,
            self._at_slot,
            self._first_slot,
            self._columns,
            frame.cells,
            frame.status,
            buffer.scratch.at_least(MAX_CHUNK_ROWS + 2 * keys),
        )
        if history.purged_before is not None:
            self._fail_purged(frame, buffer, history.purged_before)

    def record(self, frame: FrameView, tape: Recorder) -> None:
        if frame is not tape.requests:
            return
        history = tape.histories[self._lookup_id]
        tape.require_at_most(history.purged_before, tape.at)
        tape.add_work(tape.compute(history.key_count, self._work_of_key, plus=self._count))
        stored = history.chunks, history.spans, history.watermark
        slots, scratch = (self._key_slot, TIME_SLOT, self._first_slot), tape.at_least(tape.scratch, MAX_CHUNK_ROWS + 2)
        tape.call(read_rows, tape.strings, stored, slots, self._columns, frame, scratch)

    def _fail_purged(self, frame: Frame, buffer: Buffer, purged_before: int) -> None:
        """The store keeps each key's last row before `purged_before`, so it can answer for that time and later."""
        is_older = frame.cells[self._at_slot] < purged_before
        if is_older.any():
            is_older &= (frame.status[self._key_slot] == VALID) & (frame.status[self._at_slot] == VALID)
            since = from_micros(purged_before).isoformat()
            cause = f"the online store has {self._source} only as of {since} and later, by its online_retention"
            frame.cells[self._outputs, is_older], frame.status[self._outputs, is_older] = 0, buffer.status_for(cause)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [read_rows]

    def describe(self) -> Iterable[tuple[str, int]]:
        return [(f"{self._source}: read the latest row", self._count)]
