"""Makes each input into a part of a batch: a source's rows, and the receipt by which they count once."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError
from fulmen.operators.types import DAY
from fulmen.platform.eventlog import Part
from fulmen.platform.ingest.body import Body, read_body
from fulmen.platform.ingest.folders import missing_columns
from fulmen.platform.ingest.inputs import from_memory
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.reading import names_in, read_blocks
from fulmen.platform.ingest.rejects import Reject
from fulmen.platform.ingest.rows import PROBLEM_COLUMN, Input, Wanted, lacks_columns, misspelling_of
from fulmen.platform.source import Source

SetAside = Callable[[list[Reject]], None] | None

_NO_OPTIONS = ReadOptions()
#: Senders make a key for every batch, so these cannot be kept for ever.
_HTTP_KEY_LIFETIME = 7 * DAY


class SourceRows:
    """One input as tables of a source's columns. `ignored` and `absent` are complete once all have been read."""

    def __init__(
        self,
        source: Source,
        given: Input,
        optional: Collection[str],
        options: ReadOptions,
        set_aside: SetAside,
        folder_headers: Iterable[Collection[str]] = (),
    ) -> None:
        self.input, self._folder_headers = given, folder_headers
        self.ignored: list[str] = []
        self.absent: list[str] = []
        self._source, self._optional, self._options, self._set_aside = source, optional, options, set_aside

    def __iter__(self) -> Iterator[pa.Table]:
        source, declared = self._source, self._source.input_columns
        blocks = self.input.blocks()
        first = next(blocks)
        required = [name for name in declared if name not in self._optional]
        names = names_in(self.input, first, required)
        if first.form == "records":
            # Records may leave a field out. But a row is useless without these, and a near miss is a typo.
            essential = essential_columns(source)
            lacking = [name for name in required if name not in (names or ())]
            required = [name for name in lacking if name in essential or misspelling_of(name, names or (), declared)]
        if names is not None and (missing := missing_columns(required, names, self._folder_headers, source)):
            raise lacks_columns(self.input.name, missing, f"by {source.name}", names, declared)

        seen = dict.fromkeys(first.names)
        blocks = chain([first], blocks)
        del first
        times = [name for name in (source.time, source.available_at) if name in declared]
        for block in read_blocks(self.input, blocks, declared, times, self._options, self._set_aside):
            seen |= dict.fromkeys(block.raw.names)
            self.absent = [name for name in declared if name not in seen]
            yield block.good(pa.table(block.columns))
        self.ignored = [name for name in seen if name not in declared and name != PROBLEM_COLUMN]


def essential_columns(source: Source) -> set[str]:
    return set(filter(None, [source.time, source.id, source.available_at, *chain.from_iterable(source.keys)]))


@dataclass(frozen=True)
class Prepared:
    part: Part
    ignored: list[str]
    absent: list[str]
    notes: list[str]


def prepare(
    source: Source,
    data: object,
    *,
    optional: Collection[str] = (),
    options: ReadOptions | None = None,
    idempotency_key: str | None = None,
    set_aside: SetAside = None,
) -> Prepared:
    """Reads and checks all of a `Body`, or of rows in memory. Touches no store."""
    options = options or _NO_OPTIONS
    rows = SourceRows(source, open_in_memory(source, data, options), optional, options, set_aside)
    tables = list(rows)
    part = Part(pa.concat_tables(tables) if tables else [])
    if idempotency_key is not None:
        part = Part(part.rows, key_receipt(idempotency_key), _digest(tables))
        if isinstance(data, Body):
            # The same bytes give other values once a column that they hold has been released.
            bytes_digest = hashlib.sha256(data.content).hexdigest()
            part = replace(part, receipt_lifetime=_HTTP_KEY_LIFETIME, bytes_digest=bytes_digest)
    return Prepared(part, rows.ignored, rows.absent, list(rows.input.notes))


def open_in_memory(source: Source, data: object, options: ReadOptions) -> Input:
    wanted = Wanted(source.input_columns)
    return read_body(data, wanted, options.encoding) if isinstance(data, Body) else from_memory(data, wanted)


def key_receipt(idempotency_key: object) -> str:
    if not isinstance(idempotency_key, str) or not idempotency_key or not idempotency_key.isprintable():
        raise InputError("An idempotency key is printable text, and not empty.")
    return f"key:{idempotency_key}"


def _digest(tables: Sequence[pa.Table]) -> str:
    """Of the values alone: not of how they are chunked, what lies under a null, or a column that is all null."""
    digest = hashlib.sha256()
    table = pa.concat_tables(tables) if tables else pa.table({})
    for name in sorted(table.column_names):
        values = table[name].drop_null()
        if not len(values):
            continue
        digest.update(repr(name).encode() + table[name].is_null().to_numpy().tobytes())
        if pa.types.is_string(values.type):
            digest.update(pc.binary_length(values).to_numpy().tobytes())
            for chunk in values.chunks:
                digest.update("".join(chunk.to_pylist()).encode())
        else:
            digest.update((pc.list_flatten(values) if pa.types.is_nested(values.type) else values).to_numpy().tobytes())
    return digest.hexdigest()
