"""Values on their way between programs: one record for each row, so that moving a row is one copy, however wide.

A record is 64-bit words: the row's number, its time, the hash of its key, a cell for each value, and then their
status bytes. Text, lists, maps and vectors travel beside it as the byte strings that a pool holds.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from fulmen.operators.jit import Bytes, Cells, Ints
from fulmen.operators.node import Node
from fulmen.operators.status import CAUSES, LAST_STATUS
from fulmen.operators.types import DType, Kind
from fulmen.operators.windows import Aggregate

ROW, AT, HASH = range(3)
HEADER_WORDS = 3
WORD_BYTES = 8

# Guesses, for sizing the work before any value is known.
_TEXT_BYTES = 64
_ENTRY_BYTES = 16
_ENTRIES = 64


@dataclass(frozen=True)
class Form:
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


def statuses_in(words: Cells, form: Form) -> Bytes:
    """Indexed [row, value]. It shares the records' memory."""
    start = (HEADER_WORDS + len(form.ids)) * WORD_BYTES
    return words.view(np.uint8)[:, start : start + len(form.ids)]


@dataclass(frozen=True)
class Records:
    form: Form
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
    def from_table(cls, form: Form, table: pa.Table) -> Self:
        """Shares the table's memory, which is not to be written to."""
        (records,) = table["words"].chunks
        start = records.offset * form.words * WORD_BYTES
        words = np.frombuffer(records.buffers()[1], np.int64, len(records) * form.words, start)
        packed = table["packed"].chunk(0).flatten() if form.pooled else join_packed([])
        return cls(form, words.reshape(-1, form.words), packed, tuple(json.loads(table.schema.metadata[b"causes"])))


def join_packed(parts: Sequence[pa.Array]) -> pa.Array:
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts or [pa.array([], pa.large_binary())])


def take_packed(packed: pa.Array, form: Form, rows: Ints) -> pa.Array:
    count = len(form.pooled)
    return packed.take((rows[:, None] * count + np.arange(count)).ravel()) if count else packed


@dataclass(frozen=True)
class Lineup:
    """Records of one form in some order, left where they lie."""

    form: Form
    #: For each row, its header, the address of its record, and its number among the rows of `packed`.
    headers: Cells
    addresses: Ints
    numbers: Ints
    packed: pa.Array
    causes: tuple[str, ...]
    #: Keeps the records alive.
    owners: Sequence[Cells]

    @classmethod
    def of(cls, form: Form, tables: Iterable[pa.Table]) -> Self:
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
