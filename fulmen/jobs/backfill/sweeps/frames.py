"""Runs a graph over records: they are turned into the slots of a frame, and its outputs into records again."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.sweeps.graphs import Graph
from fulmen.jobs.backfill.sweeps.partitions import hash_keys
from fulmen.jobs.backfill.sweeps.records import (
    AT,
    HASH,
    HEADER_WORDS,
    ROW,
    WORD_BYTES,
    Causes,
    Form,
    Lineup,
    Records,
    join_packed,
    take_packed,
)
from fulmen.operators.jit import Cells, Ints, Kernel, Slots, Statuses
from fulmen.operators.machine import words_at
from fulmen.operators.status import VALID
from fulmen.planner.arrow import pool_to_arrow, take_pooled
from fulmen.planner.buffer import Buffer, Frame
from fulmen.planner.keys import key_parts
from fulmen.planner.packing import parts_of_binary
from fulmen.planner.reader import Fetch, Reader, Unavailable
from fulmen.planner.runner import Runner
from fulmen.planner.strings import Strings

#: Rows are turned this many at a time, so that both the records and the slots are touched a cache line at once.
_TILE = 64


@Kernel
def _to_slots(addresses: Ints, values: int, places: Slots, slots: Slots, cells: Cells, status: Statuses) -> None:
    for first in range(0, len(addresses), _TILE):
        some = addresses[first : first + _TILE]
        for number in range(len(places)):
            place, own_cells, own_status = places[number], cells[slots[number]][first:], status[slots[number]][first:]
            for row in range(len(some)):
                record = words_at(some[row] + HEADER_WORDS * WORD_BYTES, 2 * values)
                own_cells[row] = record[place]
                own_status[row] = record[np.uint32(values + (place >> 3))] >> ((place & 7) << 3)


@Kernel
def _to_records(cells: Cells, status: Statuses, slots: Slots, positions: Ints, words: Cells) -> None:
    for row in range(len(positions)):
        record = words[positions[row]][HEADER_WORDS:]
        record[len(record) - 1] = 0
        statuses = record[len(slots) :].view(np.uint8)
        for number in range(len(slots)):
            record[number], statuses[number] = cells[slots[number], row], status[slots[number], row]


def to_slots(rows: Lineup, places: Slots, slots: Slots, cells: Cells, status: Statuses) -> None:
    """The cells of pooled values mean nothing afterwards."""
    _to_slots.run(rows.addresses, len(rows.form.ids), places, slots, cells, status)


def to_records(form: Form, frame: Frame, strings: Strings, slots: Slots, positions: Ints, words: Cells) -> pa.Array:
    """Writes the frame's rows to `words[positions]`, but for their headers. Returns their byte strings."""
    if len(slots):
        _to_records.run(frame.cells, frame.status, slots, positions, words)
    if not form.pooled:
        return join_packed([])
    pooled = slots[list(form.pooled)]
    cells, status = frame.cells[pooled].ravel("F"), frame.status[pooled].ravel("F")
    return take_pooled(cells, status, pool_to_arrow(strings, pa.large_binary()))


class _NoEvents:
    def read(self, fetches: Sequence[Fetch]) -> list[Unavailable]:
        return [Unavailable("only a sweep reads events")] * len(fetches)


_NO_EVENTS = _NoEvents()


class _Feed(NamedTuple):
    """What a program's fields take from some records."""

    rows: Lineup
    places: Slots
    slots: Slots
    is_pooled: np.ndarray

    def load(self, batch: slice, buffer: Buffer) -> None:
        rows, frame, causes = self.rows[batch], buffer.requests, Causes(buffer.causes)
        to_slots(rows, self.places, self.slots, frame.cells, frame.status)
        if (renumbered := causes.adopt(rows.causes)) is not None:
            frame.status[self.slots], buffer.causes = renumbered[frame.status[self.slots]], causes.known
        if len(pooled := self.slots[self.is_pooled]):
            codes = np.empty((len(pooled), len(rows)), np.int64)
            buffer.strings.add_all(
                *parts_of_binary(rows.packed_at(self.places[self.is_pooled].tolist())), codes.ravel()
            )
            frame.cells[pooled] = np.where(frame.status[pooled] == VALID, codes, 0)


def _feeds(graph: Graph, inputs: Iterable[Lineup]) -> list[_Feed]:
    feeds = []
    for rows in inputs:
        places = rows.form.places
        if fields := [field for field in graph.program.fields if field.name in places]:
            own = np.array([places[field.name] for field in fields], np.uint32)
            slots = np.array([field.slot for field in fields], np.uint32)
            feeds.append(_Feed(rows, own, slots, np.array([field.type.is_pooled for field in fields])))
    return feeds


def run_graph(
    graph: Graph,
    inputs: Sequence[Lineup],
    udfs: Runner,
    *,
    key: Sequence[str] | None = None,
    reader: Reader = _NO_EVENTS,
    bounds: Sequence[int] | None = None,
    positions: Ints | None = None,
) -> Records:
    """`inputs` hold the same rows in the same order, and `bounds` cut them into batches.

    Each row's outputs go to the record at its one of `positions`, with the hash of the outputs that `key` names.
    """
    program, form, headers = graph.program, graph.form, inputs[0].headers
    positions = np.arange(len(headers)) if positions is None else positions
    words, feeds, causes, packed = np.empty((len(headers), form.words), np.int64), _feeds(graph, inputs), Causes(), []
    words[positions, :HEADER_WORDS] = headers
    for start, stop in pairwise(bounds or [*range(0, len(headers), program.batch_rows), len(headers)]):
        batch = slice(start, stop)
        with program.batch(headers[batch, AT], reader, udfs) as buffer:
            for feed in feeds:
                feed.load(batch, buffer)
            slots, frame = program.run_steps(buffer), buffer.requests
            if (renumbered := causes.adopt(buffer.causes)) is not None:
                frame.status[slots] = renumbered[frame.status[slots]]
            packed.append(to_records(form, frame, buffer.strings, slots, positions[batch], words))
            if key is not None:
                places = [form.places[id] for id in key]
                parts = key_parts(slots[places].tolist(), [graph.outputs[place].type for place in places])
                words[positions[batch], HASH] = hash_keys(frame, buffer.strings, parts, headers[batch, ROW])
    in_order = take_packed(join_packed(packed), form, np.argsort(positions)) if form.pooled else packed[0]
    return Records(form, words, in_order, causes.known)
