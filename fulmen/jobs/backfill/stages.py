"""Cuts the features' graph into stages, each of which reads one lookup, and holds the values between them."""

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
from fulmen.operators.aggregator import Aggregate
from fulmen.operators.jit import Bytes, Cells, Ints
from fulmen.operators.node import CANDIDATE, FIELD, LITERAL, NOW, Node, in_order
from fulmen.operators.streams import parts_of
from fulmen.operators.types import CAUSES, LAST_STATUS, DType, Kind
from fulmen.planner.config import OPERATORS, collector_paused, index_of
from fulmen.planner.program import Program
from fulmen.planner.reader import Index

# Values on their way between programs: one record for each row, so that moving a row is one copy, however wide.
#
# A record is 64-bit words: the row's number, its time, the hash of its key, a cell for each value, and then their
# status bytes. Text, lists, maps and vectors travel beside it as the byte strings that a pool holds.

ROW, AT, HASH = range(3)
HEADER_WORDS = 3
WORD_BYTES = 8

# Guesses, for sizing the work before any value is known.
_TEXT_BYTES = 64
_ENTRY_BYTES = 16
_ENTRIES = 64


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
    return entries * (_ENTRY_BYTES + _bytes_of(dtype.element, _ENTRIES))


class Causes:
    """Each run numbers its own causes of failure. This gives those of several runs one numbering."""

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


def statuses_in(words: Cells, form: RecordLayout) -> Bytes:
    """Indexed [row, value]. It shares the records' memory."""
    start = (HEADER_WORDS + len(form.ids)) * WORD_BYTES
    return words.view(np.uint8)[:, start : start + len(form.ids)]


@dataclass(frozen=True)
class Records:
    form: RecordLayout
    #: Indexed [row, word].
    words: Cells
    #: Large binary: the pooled values of the first row, then those of the next.
    packed: pa.Array
    causes: tuple[str, ...]

    def take(self, rows: Ints) -> "Records":
        return Records(self.form, self.words.take(rows, axis=0), take_packed(self.packed, self.form, rows), self.causes)

    def to_table(self) -> pa.Table:
        kind, count = pa.binary(self.form.words * WORD_BYTES), len(self.words)
        columns = {"words": pa.Array.from_buffers(kind, count, [None, pa.py_buffer(self.words)])}
        if self.form.pooled:
            columns["packed"] = pa.FixedSizeListArray.from_arrays(self.packed, len(self.form.pooled))
        return pa.table(columns, metadata={"causes": json.dumps(self.causes)})

    @classmethod
    def from_table(cls, form: RecordLayout, table: pa.Table) -> Self:
        """Shares the table's memory, which is not to be written to."""
        (records,) = table["words"].chunks
        start = records.offset * form.words * WORD_BYTES
        words = np.frombuffer(records.buffers()[1], np.int64, len(records) * form.words, start)
        packed = table["packed"].chunk(0).flatten() if form.pooled else join_packed([])
        return cls(form, words.reshape(-1, form.words), packed, tuple(json.loads(table.schema.metadata[b"causes"])))


def join_packed(parts: Sequence[pa.Array]) -> pa.Array:
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts or [pa.array([], pa.large_binary())])


def take_packed(packed: pa.Array, form: RecordLayout, rows: Ints) -> pa.Array:
    count = len(form.pooled)
    return packed.take((rows[:, None] * count + np.arange(count)).ravel()) if count else packed


@dataclass(frozen=True)
class Lineup:
    """Records of one form in some order, left where they lie."""

    form: RecordLayout
    #: For each row, its header, the address of its record, and its number among the rows of `packed`.
    headers: Cells
    addresses: Ints
    numbers: Ints
    packed: pa.Array
    causes: tuple[str, ...]
    #: Keeps the records alive.
    owners: Sequence[Cells]

    @classmethod
    def of(cls, form: RecordLayout, tables: Iterable[pa.Table]) -> Self:
        causes, owners, packed = Causes(), [], []
        for table in tables:
            records = Records.from_table(form, table)
            words = records.words
            if (renumbered := causes.adopt(records.causes)) is not None:
                words = words.copy()
                statuses = statuses_in(words, form)
                statuses[:] = renumbered[statuses]
            owners.append(words)
            packed.append(records.packed)
        headers = np.concatenate([words[:, :HEADER_WORDS] for words in owners])
        addresses = np.concatenate([words.ctypes.data + np.arange(len(words)) * words.strides[0] for words in owners])
        return cls(form, headers, addresses, np.arange(len(headers)), join_packed(packed), causes.known, owners)

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, rows: Ints | slice) -> "Lineup":
        chosen = self.headers[rows], self.addresses[rows], self.numbers[rows]
        return Lineup(self.form, *chosen, self.packed, self.causes, self.owners)

    def by_row(self) -> "Lineup":
        """For the records of consecutive rows."""
        rows = self.headers[:, ROW]
        order = np.empty(len(rows), np.int64)
        order[rows - rows.min()] = np.arange(len(rows))
        return self[order]

    def packed_at(self, places: Sequence[int]) -> pa.Array:
        """The byte strings of some pooled values: all of the first, then all of the next."""
        columns = np.searchsorted(self.form.pooled, places)
        return self.packed.take((columns[:, None] + self.numbers * len(self.form.pooled)).ravel())


# A part of the features' graph that runs as a program of its own. What other parts compute comes in as fields.

_DIGITS = 32
_GRAPHS_KEPT_BY_A_WORKER = 8


def digest_of(*parts: object) -> str:
    """Of anything that JSON can hold, dataclasses and graphs."""
    text = orjson.dumps(parts, _plain, orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS)
    return hashlib.sha256(text).hexdigest()[:_DIGITS]


def _plain(value: Any) -> object:
    if isinstance(value, Graph):
        return value.id
    return list(value) if isinstance(value, tuple) else [getattr(value, field.name) for field in fields(value)]


def is_field(node: Node) -> bool:
    return node.op is FIELD or node.op is CANDIDATE


class Graph:
    """Its nodes keep their IDs, and each of its fields is named by the ID of the node that it stands for."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.nodes, self.outputs = nodes, outputs
        self.inputs = [node.id for node in nodes if node.op is FIELD]
        self.form = RecordLayout.of(outputs)
        self.id = digest_of(self.form.ids, self.inputs)

    @classmethod
    def cut(cls, outputs: Iterable[Node], is_given: Callable[[Node], bool]) -> "Graph":
        """All that the outputs need, down to the fields and to the nodes that are given."""
        distinct = {node.id: node for node in outputs}
        own: dict[str, Node] = {}
        for node in in_order(distinct.values(), lambda node: not is_given(node)):
            # A row is a request with one candidate, so one frame holds everything.
            if is_field(node) or is_given(node):
                own[node.id] = Node(node.id, FIELD, node.type, (), {"name": node.id}, None, False)
            else:
                inputs = tuple([own[source.id] for source in node.inputs])
                own[node.id] = Node(node.id, node.op, node.type, inputs, node.params, node.row_source, False)
        return cls(list(own.values()), [own[id] for id in distinct])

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
            (node.id, node.op.name, node.op.version, node.type, [places[one.id] for one in node.inputs], node.params)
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


# Cuts the features' graph into stages, each of which reads one lookup, so that its rows can be divided by one key.
#
# A node's *home* is the stage that computes it: for an aggregate, that of its lookup, and for any other node, the one
# home of all the aggregates that it reads. A node that reads none, or those of several stages, has no home. It is
# computed on blocks of rows in their own order: before a stage that needs it, or after the last.


class _Home(NamedTuple):
    #: A stage runs after those of all earlier waves.
    wave: int
    #: Empty for a node that has no home.
    lookup: str


_NO_AGGREGATE = _Home(0, "")


@dataclass(frozen=True)
class Stage:
    index: Index
    #: The IDs of the key's values, which are among the outputs of `before`.
    key: tuple[str, ...]
    #: Computes what a row brings along to its key's events.
    before: Graph
    sweep: Graph

    @property
    def id(self) -> str:
        return digest_of(self.before.id, self.sweep.id)


@dataclass(frozen=True)
class Stages:
    in_order: Sequence[Stage]
    #: Computes the outputs that have no home.
    last: Graph


@collector_paused()
def cut_into_stages(outputs: Sequence[Node]) -> Stages:
    nodes = in_order(outputs)
    by_id, homes = {node.id: node for node in nodes}, _find_homes(nodes)
    wanted: dict[_Home, dict[str, Node]] = defaultdict(dict)

    def has_home(node: Node) -> bool:
        return bool(homes[node.id].lookup)

    def want(ids: Iterable[str]) -> None:
        for id in ids:
            if homes[id].lookup:
                wanted[homes[id]][id] = by_id[id]

    last = Graph.cut([node for node in outputs if not has_home(node)], has_home)
    want([*(node.id for node in outputs), *last.inputs])
    stages = []
    while wanted:
        home = max(wanted)
        lookup = by_id[home.lookup]
        sweep = _sweep_of(wanted.pop(home).values(), home, homes)
        before = Graph.cut([*lookup.inputs, *map(by_id.__getitem__, sweep.inputs)], has_home)
        want(before.inputs)
        stages.append(Stage(index_of(lookup), tuple(part.id for part in lookup.inputs), before, sweep))
    return Stages(stages[::-1], last)


def _sweep_of(outputs: Iterable[Node], home: _Home, homes: dict[str, _Home]) -> Graph:
    def is_given(node: Node) -> bool:
        return _is_value(node) and node.op not in (LITERAL, NOW) and homes[node.id] != home

    return Graph.cut(outputs, is_given)


def _is_value(node: Node) -> bool:
    """Whether it has one value for each request, unlike a set of events or an expression over them."""
    return node.row_source is None and node.type is not DType.EVENTS


def _find_homes(nodes: Sequence[Node]) -> dict[str, _Home]:
    homes: dict[str, _Home] = {}
    #: For a node that is no value, the homes of the values that it reads.
    beneath: dict[str, frozenset[_Home]] = {}
    for node in nodes:
        read = {homes[source.id] for source in node.inputs}.union(*[beneath.get(one.id, ()) for one in node.inputs])
        read.discard(_NO_AGGREGATE)
        if isinstance(node.op, Aggregate):
            lookup = parts_of(node.inputs[0]).lookup.id
            homes[node.id] = _Home(max([other.wave + (other.lookup != lookup) for other in read], default=1), lookup)
        elif not _is_value(node):
            homes[node.id], beneath[node.id] = _NO_AGGREGATE, frozenset(read)
        elif len(read) > 1:
            homes[node.id] = _Home(max(read).wave, "")
        else:
            homes[node.id] = read.pop() if read else _NO_AGGREGATE
    return homes
