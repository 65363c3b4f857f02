"""Splits the features' graph into stages, and runs a stage's graphs over records.

A stage computes the aggregates of one lookup, so that its rows and events can be partitioned by one key. An aggregate
is placed in the stage of its lookup. Any other node is placed with the aggregates that it reads, if those are all in
one stage. A node that is not placed is computed on blocks of rows in their input order: just before a stage that needs
it, or after the last stage. A join belongs to the aggregates that read it, and runs in their stage (`joins.py`).

Values pass between graphs as one record for each row, so that moving a row is one copy, however many values it has. A
record is 64-bit words: the row's number, its time, the hash of its key, a cell for each value, and then their status
bytes. Text, lists, maps and vectors travel beside the records as byte strings.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
import pyarrow as pa

from fulmen.errors import ConfigError
from fulmen.jobs.backfill.shuffle import hash_keys
from fulmen.operators.aggregator import Aggregate
from fulmen.operators.jit import Blob, Bytes, Cells, FrozenInts, Ints, Kernel, Slots, Statuses
from fulmen.operators.joins import is_value, key_of
from fulmen.operators.machine import words_at
from fulmen.operators.node import CANDIDATE, FIELD, LITERAL, NOW, Node, in_order
from fulmen.operators.streams import LOOKUP, parts_of
from fulmen.operators.types import CAUSES, LAST_STATUS, VALID, DType, Kind
from fulmen.operators.values import copy_bytes
from fulmen.planner.arrow import bits, is_valid, parts_of_binary, pool_to_arrow, take_pooled
from fulmen.planner.buffer import Buffer, Frame, Strings, UdfExecutor
from fulmen.planner.chunks import key_parts
from fulmen.planner.config import OPERATORS, collector_paused, index_of
from fulmen.planner.program import Program, run_what_fits
from fulmen.planner.reader import Index, Reader
from fulmen.platform.memory_store import ChunkedEvents, MemoryReader, SourceStats

ROW, AT, HASH = range(3)
HEADER_WORDS = 3
WORD_BYTES = 8

# Guesses, for sizing the work before any value is known.
_TEXT_BYTES = 64
_ENTRY_BYTES = 16
_ENTRIES = 64

_DIGEST_DIGITS = 32
_GRAPHS_KEPT_BY_A_WORKER = 8
#: Records are transposed this many rows at a time, so that both they and the slots are used a cache line at a time.
_TRANSPOSED_ROWS = 64

_NO_EVENTS = MemoryReader.of(
    ChunkedEvents.of([], ()), SourceStats(unavailable="events are read only after the shuffle")
)


@dataclass(frozen=True)
class RecordLayout:
    """Which values a record holds."""

    ids: tuple[str, ...]
    #: The places, among `ids`, of those that are byte strings.
    pooled: tuple[int, ...]
    #: About what one row takes.
    nbytes: int

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> Self:
        pooled = tuple(place for place, node in enumerate(nodes) if node.type.is_pooled)
        nbytes = _words_for(len(nodes)) * WORD_BYTES + sum(_packed_bytes(nodes[place]) for place in pooled)
        return cls(tuple(node.id for node in nodes), pooled, nbytes)

    @property
    def words(self) -> int:
        return _words_for(len(self.ids))

    @cached_property
    def places(self) -> dict[str, int]:
        return {id: place for place, id in enumerate(self.ids)}


def _words_for(values: int) -> int:
    return HEADER_WORDS + values + -(-values // WORD_BYTES)


def _packed_bytes(node: Node) -> int:
    counted = isinstance(node.op, Aggregate) and node.type.kind is Kind.LIST
    return _bytes_of(node.type, min(next(iter(node.params.values()), _ENTRIES), 1 << 16) if counted else _ENTRIES)


def _bytes_of(dtype: DType, entries: int) -> int:
    if dtype.kind is Kind.VECTOR:
        return dtype.width * WORD_BYTES
    if dtype.kind is Kind.PLAIN:
        return _TEXT_BYTES if dtype.is_pooled else 0
    return (dtype.length or entries) * (_ENTRY_BYTES + _bytes_of(dtype.element, _ENTRIES))


class CauseNumbering:
    """Each run of a program numbers its own causes of failure. This gives those of several runs one numbering."""

    def __init__(self, known: Sequence[str] = CAUSES) -> None:
        self.known = tuple(known)

    def adopt(self, causes: Sequence[str]) -> Bytes | None:
        """The new status for each old one, or None if all stay as they are."""
        if tuple(causes) == self.known[: len(causes)]:
            return None
        statuses = np.arange(LAST_STATUS + 1, dtype=np.uint8)
        for status, cause in enumerate(causes[len(CAUSES) :], len(CAUSES)):
            if cause not in self.known and len(self.known) < LAST_STATUS:
                self.known = (*self.known, cause)
            elif cause not in self.known:
                self.known, cause = (*self.known[:LAST_STATUS], "one of many causes"), "one of many causes"
            statuses[status] = self.known.index(cause)
        return statuses


def statuses_in(words: Cells, layout: RecordLayout) -> Bytes:
    """Indexed [row, value]. It shares the records' memory."""
    start = (HEADER_WORDS + len(layout.ids)) * WORD_BYTES
    return words.view(np.uint8)[:, start : start + len(layout.ids)]


@dataclass(frozen=True)
class Records:
    layout: RecordLayout
    #: Indexed [row, word].
    words: Cells
    #: Large binary: the pooled values of the first row, then those of the next.
    packed: pa.Array
    causes: tuple[str, ...]

    def take(self, rows: Ints) -> "Records":
        return Records(
            self.layout, self.words.take(rows, axis=0), take_packed(self.packed, self.layout, rows), self.causes
        )

    def to_table(self) -> pa.Table:
        kind, count = pa.binary(self.layout.words * WORD_BYTES), len(self.words)
        columns = {"words": pa.Array.from_buffers(kind, count, [None, pa.py_buffer(self.words)])}
        if self.layout.pooled:
            columns["packed"] = pa.FixedSizeListArray.from_arrays(self.packed, len(self.layout.pooled))
        return pa.table(columns, metadata={"causes": json.dumps(self.causes)})

    @classmethod
    def from_table(cls, layout: RecordLayout, table: pa.Table) -> Self:
        """Shares the table's memory, which is not to be written to."""
        (records,) = table["words"].chunks
        start = records.offset * layout.words * WORD_BYTES
        words = np.frombuffer(records.buffers()[1], np.int64, len(records) * layout.words, start)
        packed = table["packed"].chunk(0).flatten() if layout.pooled else join_packed([])
        return cls(layout, words.reshape(-1, layout.words), packed, tuple(json.loads(table.schema.metadata[b"causes"])))


def join_packed(parts: Sequence[pa.Array]) -> pa.Array:
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts or [pa.array([], pa.large_binary())])


def take_packed(packed: pa.Array, layout: RecordLayout, rows: Ints) -> pa.Array:
    count = len(layout.pooled)
    return packed.take((rows[:, None] * count + np.arange(count)).ravel()) if count else packed


@Kernel
def _copy_strings(offsets: FrozenInts, data: Blob, starts: Ints, target: Bytes) -> None:
    for number in range(len(starts)):
        copy_bytes(data[offsets[number] : offsets[number + 1]], target[starts[number] :])


def _scatter_packed(parts: list[pa.Array], layout: RecordLayout, positions: Ints) -> pa.Array:
    """Joins the parts, with row `i` at `positions[i]`. Each is copied once, and then taken off the list."""
    count = len(layout.pooled)
    places = (positions[:, None] * count + np.arange(count)).ravel()
    offsets, valid = np.zeros(len(places) + 1, np.int64), np.empty(len(places), np.bool_)
    offsets[places + 1] = np.concatenate([np.diff(parts_of_binary(part)[0]) for part in parts])
    valid[places] = np.concatenate([is_valid(part) for part in parts])
    data, stop = pa.allocate_buffer(int(offsets.cumsum(out=offsets)[-1])), len(places)
    while parts:
        start = stop - len(parts[-1])
        _copy_strings.run(*parts_of_binary(parts.pop()), offsets[places[start:stop]], np.frombuffer(data, np.uint8))
        stop = start
    return pa.Array.from_buffers(pa.large_binary(), len(places), [bits(valid), pa.py_buffer(offsets), data])


@dataclass(frozen=True)
class RecordView:
    """Records of one layout in some order, which can be reordered and sliced without copying them."""

    layout: RecordLayout
    #: For each row, its header, a pointer to its record, and its number among the rows of `packed`.
    headers: Cells
    pointers: Ints
    numbers: Ints
    packed: pa.Array
    causes: tuple[str, ...]
    #: Keeps the records alive.
    owners: Sequence[Cells]

    @classmethod
    def of(cls, layout: RecordLayout, tables: Iterable[pa.Table]) -> Self:
        causes, owners, packed = CauseNumbering(), [], []
        for table in tables:
            records = Records.from_table(layout, table)
            words = records.words
            if (renumbered := causes.adopt(records.causes)) is not None:
                words = words.copy()
                statuses = statuses_in(words, layout)
                statuses[:] = renumbered[statuses]
            owners.append(words)
            packed.append(records.packed)
        headers = np.concatenate([words[:, :HEADER_WORDS] for words in owners])
        pointers = np.concatenate([words.ctypes.data + np.arange(len(words)) * words.strides[0] for words in owners])
        return cls(layout, headers, pointers, np.arange(len(headers)), join_packed(packed), causes.known, owners)

    def __len__(self) -> int:
        return len(self.pointers)

    def __getitem__(self, rows: Ints | slice) -> "RecordView":
        chosen = self.headers[rows], self.pointers[rows], self.numbers[rows]
        return RecordView(self.layout, *chosen, self.packed, self.causes, self.owners)

    def by_row(self) -> "RecordView":
        """Sorts by row number. The numbers have to be consecutive."""
        rows = self.headers[:, ROW]
        order = np.empty(len(rows), np.int64)
        order[rows - rows.min()] = np.arange(len(rows))
        return self[order]

    def packed_at(self, places: Sequence[int]) -> pa.Array:
        """The byte strings of some pooled values: all of the first, then all of the next."""
        columns = np.searchsorted(self.layout.pooled, places)
        return self.packed.take((columns[:, None] + self.numbers * len(self.layout.pooled)).ravel())


def digest_of(*parts: object) -> str:
    """Hashes anything that JSON can hold, and dataclasses and graphs."""
    text = orjson.dumps(parts, _plain, orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS)
    return hashlib.sha256(text).hexdigest()[:_DIGEST_DIGITS]


def _plain(value: Any) -> object:
    if isinstance(value, Graph):
        return value.id
    return list(value) if isinstance(value, tuple) else [getattr(value, field.name) for field in fields(value)]


def is_field(node: Node) -> bool:
    return node.op is FIELD or node.op is CANDIDATE


class Graph:
    """A part of the features' graph that runs as a program of its own.

    Its nodes keep their IDs. What other parts compute comes in as fields, each named by the ID of its node.
    """

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.nodes, self.outputs = nodes, outputs
        self.inputs = [node.id for node in nodes if node.op is FIELD]
        self.layout = RecordLayout.of(outputs)
        self.id = digest_of(self.layout.ids, self.inputs)

    @classmethod
    def cut(cls, outputs: Iterable[Node], is_given: Callable[[Node], bool]) -> "Graph":
        """All that the outputs need, down to the fields and to the nodes that are given."""
        distinct = {node.id: node for node in outputs}
        copies: dict[str, Node] = {}
        for node in in_order(distinct.values(), lambda node: not is_given(node)):
            # A row is a request with one candidate, so request and candidate fields share one frame.
            if is_field(node) or is_given(node):
                copies[node.id] = Node(node.id, FIELD, node.type, (), {"name": node.id}, None, False)
            else:
                inputs = tuple([copies[source.id] for source in node.inputs])
                copies[node.id] = Node(node.id, node.op, node.type, inputs, node.params, node.row_source, False)
        return cls(list(copies.values()), [copies[id] for id in distinct])

    @cached_property
    @collector_paused()
    def program(self) -> Program:
        return Program(self.id, {node.id: node for node in self.outputs})

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_json, (self._json,)

    @cached_property
    def _json(self) -> bytes:
        places = {node.id: place for place, node in enumerate(self.nodes)}
        nodes = [
            (
                node.id,
                node.op.name,
                node.op.version,
                node.type,
                [places[source.id] for source in node.inputs],
                node.params,
            )
            for node in self.nodes
        ]
        return orjson.dumps([nodes, [places[node.id] for node in self.outputs]])


@lru_cache(_GRAPHS_KEPT_BY_A_WORKER)
@collector_paused()
def _from_json(text: bytes) -> Graph:
    entries, outputs = orjson.loads(text)
    nodes: list[Node] = []
    for id, name, version, dtype, places, params in entries:
        op = OPERATORS.get(name)
        if op is None or op.version != version:
            raise ConfigError(f'A Ray worker\'s Fulmen lacks version {version} of the operator "{name}". Upgrade it.')
        inputs = tuple([nodes[place] for place in places])
        nodes.append(Node(id, op, DType(dtype), inputs, params, op.row_source(inputs, params), False))
    return Graph(nodes, [nodes[place] for place in outputs])


class _Placement(NamedTuple):
    #: A stage runs after all stages of a lower depth.
    depth: int
    #: The ID of the stage's lookup. Empty for a node that is not placed.
    lookup: str


_NO_AGGREGATE = _Placement(0, "")


@dataclass(frozen=True)
class Stage:
    index: Index
    #: The IDs of the key's values, which are among the outputs of `before_shuffle`.
    key: tuple[str, ...]
    #: Computes each row's key, and the other values that the row needs in its partition.
    before_shuffle: Graph
    #: Computes the aggregates of a partition, and what depends on them alone.
    after_shuffle: Graph

    @property
    def id(self) -> str:
        return digest_of(self.before_shuffle.id, self.after_shuffle.id)

    @property
    def joined(self) -> list[Index]:
        """The indexes that it looks up by the columns of events."""
        return sorted({index_of(node) for node in self.after_shuffle.nodes if node.op is LOOKUP and node.row_source})


@dataclass(frozen=True)
class Stages:
    in_order: Sequence[Stage]
    #: Computes the outputs that are placed in no stage.
    last: Graph


@collector_paused()
def split_into_stages(outputs: Sequence[Node]) -> Stages:
    nodes = in_order(outputs)
    by_id, placements = {node.id: node for node in nodes}, _place_nodes(nodes)
    wanted: dict[_Placement, dict[str, Node]] = defaultdict(dict)

    def is_placed(node: Node) -> bool:
        return bool(placements[node.id].lookup)

    def want(ids: Iterable[str]) -> None:
        for id in ids:
            if placements[id].lookup:
                wanted[placements[id]][id] = by_id[id]

    last = Graph.cut([node for node in outputs if not is_placed(node)], is_placed)
    want([*(node.id for node in outputs), *last.inputs])
    stages = []
    while wanted:
        placement = max(wanted)
        lookup = by_id[placement.lookup]
        after_shuffle = _graph_of_stage(wanted.pop(placement).values(), placement, placements)
        before_shuffle = Graph.cut([*lookup.inputs, *map(by_id.__getitem__, after_shuffle.inputs)], is_placed)
        want(before_shuffle.inputs)
        key = tuple(part.id for part in key_of(lookup).values())
        stages.append(Stage(index_of(lookup), key, before_shuffle, after_shuffle))
    return Stages(stages[::-1], last)


def _graph_of_stage(outputs: Iterable[Node], placement: _Placement, placements: dict[str, _Placement]) -> Graph:
    def is_given(node: Node) -> bool:
        return is_value(node) and node.op not in (LITERAL, NOW) and placements[node.id] != placement

    return Graph.cut(outputs, is_given)


def _place_nodes(nodes: Sequence[Node]) -> dict[str, _Placement]:
    placements: dict[str, _Placement] = {}
    #: For a node that is not a value, the placements of the values that it reads.
    beneath: dict[str, frozenset[_Placement]] = {}
    for node in nodes:
        read = {placements[source.id] for source in node.inputs}.union(
            *[beneath.get(source.id, ()) for source in node.inputs]
        )
        read.discard(_NO_AGGREGATE)
        if isinstance(node.op, Aggregate) and is_value(node):
            lookup = parts_of(node.inputs[0]).lookup.id
            placements[node.id] = _Placement(
                max([other.depth + (other.lookup != lookup) for other in read], default=1), lookup
            )
        elif not is_value(node):
            placements[node.id], beneath[node.id] = _NO_AGGREGATE, frozenset(read)
        elif len(read) > 1:
            placements[node.id] = _Placement(max(read).depth, "")
        else:
            placements[node.id] = read.pop() if read else _NO_AGGREGATE
    return placements


@Kernel
def _to_slots(pointers: Ints, values: int, places: Slots, slots: Slots, cells: Cells, status: Statuses) -> None:
    for first in range(0, len(pointers), _TRANSPOSED_ROWS):
        records = pointers[first : first + _TRANSPOSED_ROWS]
        for number in range(len(places)):
            place, slot_cells, slot_status = places[number], cells[slots[number]][first:], status[slots[number]][first:]
            for row in range(len(records)):
                record = words_at(records[row] + HEADER_WORDS * WORD_BYTES, 2 * values)
                slot_cells[row] = record[place]
                slot_status[row] = record[np.uint32(values + (place >> 3))] >> ((place & 7) << 3)


@Kernel
def _to_records(cells: Cells, status: Statuses, slots: Slots, positions: Ints, words: Cells) -> None:
    for row in range(len(positions)):
        record = words[positions[row]][HEADER_WORDS:]
        record[len(record) - 1] = 0
        statuses = record[len(slots) :].view(np.uint8)
        for number in range(len(slots)):
            record[number], statuses[number] = cells[slots[number], row], status[slots[number], row]


def to_slots(rows: RecordView, places: Slots, slots: Slots, cells: Cells, status: Statuses) -> None:
    """Copies the values at `places` into a frame's `slots`. The caller has to fill in the cells of pooled values."""
    _to_slots.run(rows.pointers, len(rows.layout.ids), places, slots, cells, status)


def to_records(
    layout: RecordLayout, frame: Frame, strings: Strings, slots: Slots, positions: Ints, words: Cells
) -> pa.Array:
    """Writes the frame's rows to `words[positions]`, except their headers. Returns their byte strings."""
    if len(slots):
        _to_records.run(frame.cells, frame.status, slots, positions, words)
    if not layout.pooled:
        return join_packed([])
    pooled = slots[list(layout.pooled)]
    cells, status = frame.cells[pooled].ravel("F"), frame.status[pooled].ravel("F")
    return take_pooled(cells, status, pool_to_arrow(strings, pa.large_binary()))


class _FieldLoader(NamedTuple):
    """Loads those of a program's fields that some records hold."""

    rows: RecordView
    places: Slots
    slots: Slots
    is_pooled: np.ndarray

    def load(self, batch: slice, buffer: Buffer) -> None:
        rows, frame, causes = self.rows[batch], buffer.requests, CauseNumbering(buffer.causes)
        to_slots(rows, self.places, self.slots, frame.cells, frame.status)
        if (renumbered := causes.adopt(rows.causes)) is not None:
            frame.status[self.slots], buffer.causes = renumbered[frame.status[self.slots]], causes.known
        if len(pooled := self.slots[self.is_pooled]):
            codes = np.empty((len(pooled), len(rows)), np.int64)
            buffer.strings.add_all(
                *parts_of_binary(rows.packed_at(self.places[self.is_pooled].tolist())), codes.ravel()
            )
            frame.cells[pooled] = np.where(frame.status[pooled] == VALID, codes, 0)


def _field_loaders(graph: Graph, inputs: Iterable[RecordView]) -> list[_FieldLoader]:
    loaders = []
    for rows in inputs:
        places = rows.layout.places
        if fields := [field for field in graph.program.fields if field.name in places]:
            field_places = np.array([places[field.name] for field in fields], np.uint32)
            slots = np.array([field.slot for field in fields], np.uint32)
            loaders.append(
                _FieldLoader(rows, field_places, slots, np.array([field.type.is_pooled for field in fields]))
            )
    return loaders


def run_graph(
    graph: Graph,
    inputs: Sequence[RecordView],
    udfs: UdfExecutor,
    *,
    key: Sequence[str] | None = None,
    reader: Reader = _NO_EVENTS,
    bounds: Sequence[int] | None = None,
    positions: Ints | None = None,
    max_join_bytes: int | None = None,
) -> Records:
    """Computes the graph's outputs. `inputs` hold the same rows in the same order, and `bounds` cut them into batches.

    Row `i` goes to the record at `positions[i]`, with the hash of the outputs that `key` names.
    """
    program, layout, headers = graph.program, graph.layout, inputs[0].headers
    positions = np.arange(len(headers)) if positions is None else positions
    words = np.empty((len(headers), layout.words), np.int64)
    loaders, causes = _field_loaders(graph, inputs), CauseNumbering()
    words[positions, :HEADER_WORDS] = headers

    def run_batch(batch: slice) -> pa.Array:
        with program.batch(headers[batch, AT], reader, udfs) as buffer:
            buffer.max_join_bytes = max_join_bytes
            for loader in loaders:
                loader.load(batch, buffer)
            slots, frame = program.run_steps(buffer), buffer.requests
            if (renumbered := causes.adopt(buffer.causes)) is not None:
                frame.status[slots] = renumbered[frame.status[slots]]
            if key is not None:
                places = [layout.places[id] for id in key]
                parts = key_parts(slots[places].tolist(), [graph.outputs[place].type for place in places])
                words[positions[batch], HASH] = hash_keys(frame, buffer.strings, parts, headers[batch, ROW])
            return to_records(layout, frame, buffer.strings, slots, positions[batch], words)

    bounds = bounds or [*range(0, len(headers), program.batch_rows), len(headers)]
    packed = [strings for _, strings in run_what_fits(run_batch, bounds)]
    in_order = _scatter_packed(packed, layout, positions) if layout.pooled else packed[0]
    return Records(layout, words, in_order, causes.known)
