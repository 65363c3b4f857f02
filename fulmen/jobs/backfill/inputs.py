"""Reads the rows to backfill, once and before any work, and splits them into blocks in the order of the result."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError, listed
from fulmen.jobs.backfill.input_types import DictionaryWidener, InputTypes, with_indices_of
from fulmen.jobs.backfill.manifest import ColumnDigests, Fingerprint
from fulmen.jobs.backfill.options import Progress, ProgressCallback
from fulmen.jobs.backfill.records import Headers, RecordLayout, Records, RecordWriter
from fulmen.jobs.backfill.scheduler import map_ahead
from fulmen.jobs.backfill.shuffle import ShuffleFile, ShuffleStore
from fulmen.operators.node import Node
from fulmen.operators.types import TIME_MAX, TIME_MIN, DType
from fulmen.planner.arrow import load_frame
from fulmen.planner.buffer import Strings
from fulmen.platform.ingest.folders import missing_columns
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.pipeline import Block, read_blocks
from fulmen.platform.ingest.readers import files_in, from_memory
from fulmen.platform.ingest.rejects import Rejects
from fulmen.platform.ingest.rows import ColumnSelection, Input, RawRows, lacks_columns

_INPUT_GROUP = "input"


@dataclass(frozen=True)
class RowBatch:
    #: The input's columns, as the output shows them.
    table: pa.Table
    #: The request fields, in their canonical types.
    fields: dict[str, pa.Array]
    times: NDArray[np.int64]


class RowStream:
    """Batches of rows in their order, none empty. Iterate once: a bad row raises InputError when it is reached."""

    def __init__(
        self,
        inputs: list[Input],
        folder_headers: Sequence[Iterable[Collection[str]]],
        time: str,
        fields: Mapping[str, DType],
        wanted: ColumnSelection,
        options: ReadOptions,
        rejects: Rejects | None,
    ) -> None:
        self._inputs, self._time, self._fields = inputs, time, fields
        self._wanted, self._options, self._rejects = wanted, options, rejects
        self._input_types = InputTypes(wanted.types, options)
        #: The blocks of a single input whose first block has been looked at. It may be a stream, which cannot rewind.
        self._begun: Iterator[RawRows] | None = None
        counts = [self._survey(given, headers) for given, headers in zip(inputs, folder_headers, strict=True)]
        self.schema: pa.Schema = self._input_types.schema(", ".join(given.name for given in inputs))
        #: The number of rows, bad ones included. None if only reading them would tell.
        self.count = None if None in counts else sum(filter(None, counts))
        if rejects is not None:
            rejects.columns = self.schema.names

    @property
    def rejected(self) -> int:
        return 0 if self._rejects is None else self._rejects.count

    @property
    def notes(self) -> list[str]:
        notes = [note for given in self._inputs for note in given.notes]
        if names := [f'"{name}"' for name in self._input_types.kept_as_text]:
            notes.append(
                "These columns stay text, since a float would not keep how their numbers are written, "
                f"as in 1.10: {listed(names)}."
            )
        return [*notes, *(self._rejects.notes if self._rejects else ())]

    def __iter__(self) -> Iterator[RowBatch]:
        rejects = self._rejects
        try:
            for given in self._inputs:
                blocks = self._begun or given.blocks()
                for block in read_blocks(
                    given, blocks, self._wanted.types, [self._time], self._options, rejects.add if rejects else None
                ):
                    yield from self._batches(given.name, block)
            if rejects is not None:
                rejects.publish()
        finally:
            if rejects is not None:
                rejects.close()

    def _survey(self, source: Input, headers: Iterable[Collection[str]]) -> int | None:
        """Learns an input's columns and their types, and returns its count of rows if that became known."""
        blocks = source.blocks()
        first = next(blocks)
        if first.form != "records":
            self._require(source.name, first, headers)
        if not self._input_types.needs_all_rows(first):
            self._input_types.add(source.name, first)
            if len(self._inputs) == 1:
                self._begun = chain([first], blocks)
            return first.total
        names: dict[str, None] = {}
        count = broken = 0
        for block in chain([first], blocks):
            self._input_types.add(source.name, block)
            names |= dict.fromkeys(block.names)
            count, broken = count + block.count, broken + len(block.broken)
        self._require(source.name, RawRows(list(names), {}, count), headers)
        return count + broken

    def _require(self, name: str, rows: RawRows, headers: Iterable[Collection[str]]) -> None:
        if not (rows.names or rows.count):
            return
        if self._time not in rows.names:
            raise lacks_columns(name, [self._time], "as the time of each row", rows.names, self._wanted.types)
        if missing := missing_columns(self._fields, rows.names, headers):
            raise lacks_columns(name, missing, "by the features", rows.names, self._wanted.types)

    def _batches(self, name: str, block: Block) -> Iterator[RowBatch]:
        try:
            table = self._input_types.table(block, self.schema)
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"The columns of {name} do not fit one type each: {error}") from error
        read = block.good(pa.table(block.columns))
        step = max(1, self._wanted.block_bytes * len(read) // max(1, table.nbytes))
        for start in range(0, len(read), step):
            part = read.slice(start, step)
            fields = {field: part[field].combine_chunks() for field in self._fields}
            yield RowBatch(table.slice(start, step), fields, part[self._time].cast(pa.int64()).to_numpy())


def stream_rows(
    data: object,
    time: str,
    fields: Mapping[str, DType],
    options: ReadOptions | None = None,
    batch_bytes: int = 64 * 2**20,
    *,
    rejects: object = None,
) -> RowStream:
    """Raises at once if a column is missing. With `rejects`, bad rows go to that file when the last row is read."""
    options = options or ReadOptions()
    wanted = ColumnSelection({**fields, time: DType.DATETIME}, keep_others=True, block_bytes=batch_bytes)
    files = files_in(data, wanted, options)
    rejects_file = None if rejects is None else Rejects(rejects, [Path(file.path) for file in files or ()], options)
    inputs = [from_memory(data, wanted)] if files is None else [file.input(wanted, options) for file in files]
    return RowStream(
        inputs, [()] if files is None else list(files.values()), time, fields, wanted, options, rejects_file
    )


@dataclass(frozen=True)
class InputSummary:
    """The rows as they were read."""

    schema: pa.Schema
    layout: RecordLayout
    #: For each batch, a file with the input's columns and one with its times and its request fields.
    files: Sequence[tuple[ShuffleFile, ShuffleFile]]
    count: int
    nbytes: int
    earliest: int
    latest: int
    #: None unless the run writes a file or repeats another.
    fingerprint: Fingerprint | None


@dataclass(frozen=True)
class Blocks:
    count: int
    #: The rows in each block but the last.
    size: int
    #: For each block, the input's columns, and the records of the request fields.
    columns: tuple[ShuffleFile, ...]
    fields: tuple[ShuffleFile, ...]


def read_input(
    stream: RowStream,
    time: str,
    fields: Sequence[Node],
    store: ShuffleStore,
    on_progress: ProgressCallback | None,
    *,
    fingerprinted: bool,
) -> InputSummary:
    layout, names = RecordLayout.of(fields), [node.params["name"] for node in fields]
    categories = DictionaryWidener(stream.schema)
    digests, files, count, nbytes, earliest, latest = ColumnDigests(), [], 0, 0, TIME_MAX, TIME_MIN
    for rows in stream:
        read = pa.table([rows.times, *(rows.fields[name] for name in names)], ["at", *layout.ids])
        files.append((store.put(_INPUT_GROUP, categories.widen(rows.table)), store.put(_INPUT_GROUP, read)))
        count, nbytes = count + len(rows.times), nbytes + rows.table.nbytes
        earliest, latest = min(earliest, int(rows.times.min())), max(latest, int(rows.times.max()))
        if on_progress:
            on_progress(Progress("reading the rows", count, None))
        if fingerprinted:
            carried = dict(zip(rows.table.column_names, rows.table.columns, strict=True))
            digests.add(carried | rows.fields | {time: pa.array(rows.times)})
    columns = {name: digests.digest(name) for name in stream.schema.names}
    fingerprint = Fingerprint(count, time, columns, tuple(sorted({*names} - {time}))) if fingerprinted else None
    return InputSummary(categories.schema, layout, files, count, nbytes, earliest, latest, fingerprint)


def split_into_blocks(
    given: InputSummary, size: int, source: ShuffleStore, target: ShuffleStore, group: str, threads: int
) -> Blocks:
    def put(numbered: tuple[int, tuple[pa.Table, pa.Table]]) -> tuple[ShuffleFile, ShuffleFile]:
        block, (columns, fields) = numbered
        return target.put(group, columns), target.put(group, _records_of(fields, given.layout, block * size).to_table())

    columns = (with_indices_of(given.schema, table) for file, _ in given.files for table in source.get_all(file))
    fields = (table for _, file in given.files for table in source.get_all(file))
    files = list(map_ahead(threads, put, enumerate(zip(rebatch(size, columns), rebatch(size, fields), strict=True))))
    return Blocks(given.count, size, tuple(file for file, _ in files), tuple(file for _, file in files))


def _records_of(fields: pa.Table, layout: RecordLayout, first_row: int) -> Records:
    count, strings, writer = len(fields), Strings(), RecordWriter(layout, len(fields))
    frame, positions = load_frame(fields.columns, count, strings), np.arange(count)
    headers = Headers(first_row + positions, frame.cells[0])
    writer.write(positions, headers, frame, np.arange(1, fields.num_columns, dtype=np.uint32), strings)
    return writer.records()


def discard_input(store: ShuffleStore) -> None:
    store.clear(_INPUT_GROUP)


def rebatch(size: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in tables of `size` rows, except the last."""
    waiting, count = list[pa.Table](), 0
    for table in tables:
        start = 0
        while count + len(table) - start >= size:
            yield pa.concat_tables([*waiting, table.slice(start, size - count)])
            start, waiting, count = start + size - count, [], 0
        if start < len(table):
            waiting.append(table.slice(start))
            count += len(table) - start
    if waiting:
        yield pa.concat_tables(waiting)
