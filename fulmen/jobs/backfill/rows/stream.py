"""Reads the rows to backfill: the columns that features need, and the ones that only pass through."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fulmen.errors import InputError
from fulmen.jobs.backfill.rows.own_columns import OwnColumns
from fulmen.operators.types import DType
from fulmen.platform.ingest.folders import missing_columns
from fulmen.platform.ingest.inputs import files_in, from_memory
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.reading import Block, read_blocks
from fulmen.platform.ingest.rejects import Rejects
from fulmen.platform.ingest.rows import Input, RawRows, Wanted, lacks_columns


@dataclass(frozen=True)
class Rows:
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
        wanted: Wanted,
        options: ReadOptions,
        aside: Rejects | None,
    ) -> None:
        self._inputs, self._time, self._fields = inputs, time, fields
        self._wanted, self._options, self._aside = wanted, options, aside
        self._own = OwnColumns(wanted.types, options)
        #: What is left of an only input that has been begun. It may be a stream, which cannot start again.
        self._begun: Iterator[RawRows] | None = None
        counts = [self._survey(given, headers) for given, headers in zip(inputs, folder_headers, strict=True)]
        self.schema: pa.Schema = self._own.schema(", ".join(each.name for each in inputs))
        #: Of all rows, bad ones too. None if only reading them would tell.
        self.count = None if None in counts else sum(filter(None, counts))
        if aside is not None:
            aside.columns = self.schema.names

    @property
    def rejected(self) -> int:
        return 0 if self._aside is None else self._aside.count

    @property
    def notes(self) -> list[str]:
        return [*(note for each in self._inputs for note in each.notes), *(self._aside.notes if self._aside else ())]

    def __iter__(self) -> Iterator[Rows]:
        aside = self._aside
        try:
            for each in self._inputs:
                blocks = self._begun or each.blocks()
                for block in read_blocks(
                    each, blocks, self._wanted.types, [self._time], self._options, aside.add if aside else None
                ):
                    yield from self._batches(each.name, block)
            if aside is not None:
                aside.publish()
        finally:
            if aside is not None:
                aside.close()

    def _survey(self, source: Input, headers: Iterable[Collection[str]]) -> int | None:
        """Learns an input's columns and their types, and returns its count of rows if that became known."""
        blocks = source.blocks()
        first = next(blocks)
        if first.form != "records":
            self._require(source.name, first, headers)
        if not self._own.needs_all_rows(first):
            self._own.add(source.name, first)
            if len(self._inputs) == 1:
                self._begun = chain([first], blocks)
            return first.total
        names: dict[str, None] = {}
        count = broken = 0
        for block in chain([first], blocks):
            self._own.add(source.name, block)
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

    def _batches(self, name: str, block: Block) -> Iterator[Rows]:
        try:
            own = self._own.table(block, self.schema)
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"The columns of {name} do not fit one type each: {error}") from error
        read = block.good(pa.table(block.columns))
        step = max(1, self._wanted.block_bytes * len(read) // max(1, own.nbytes))
        for start in range(0, len(read), step):
            part = read.slice(start, step)
            fields = {field: part[field].combine_chunks() for field in self._fields}
            yield Rows(own.slice(start, step), fields, part[self._time].cast(pa.int64()).to_numpy())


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
    wanted = Wanted({**fields, time: DType.DATETIME}, keep_others=True, block_bytes=batch_bytes)
    files = files_in(data, wanted, options)
    aside = None if rejects is None else Rejects(rejects, [file.path for file in files or ()], options)
    inputs = [from_memory(data, wanted)] if files is None else [file.input(wanted, options) for file in files]
    return RowStream(inputs, [()] if files is None else list(files.values()), time, fields, wanted, options, aside)
