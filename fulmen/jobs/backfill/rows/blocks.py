"""Reads the rows once, before any work, and cuts them into blocks: runs of rows in the order that the result has."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.output.fingerprint import ColumnDigests, Fingerprint
from fulmen.jobs.backfill.progress import Progress, Watcher
from fulmen.jobs.backfill.rows.categories import Categories, with_indices_of
from fulmen.jobs.backfill.rows.stream import Rows, RowStream
from fulmen.jobs.backfill.space.shelf import Part, Piece, Shelf, by_section
from fulmen.jobs.backfill.sweeps.frames import to_records
from fulmen.jobs.backfill.sweeps.records import AT, HASH, ROW, Form, Records
from fulmen.operators.node import Node
from fulmen.operators.status import CAUSES
from fulmen.operators.types import TIME_MAX, TIME_MIN
from fulmen.planner.arrow import load_frame
from fulmen.planner.strings import Strings

_AS_READ = "read"


@dataclass(frozen=True)
class Input:
    """The rows as they were read: pairs of pieces, one with their own columns and one with records of their fields."""

    schema: pa.Schema
    form: Form
    pieces: Sequence[tuple[Piece, Piece]]
    count: int
    own_bytes: int
    earliest: int
    latest: int
    #: Taken only if it was asked for.
    fingerprint: Fingerprint | None


@dataclass(frozen=True)
class Blocks:
    count: int
    #: The rows in each block but the last.
    size: int
    own: tuple[Piece, ...]
    fields: tuple[Piece, ...]

    def own_part(self, block: int) -> Part:
        return by_section([self.own[block]], 1)[0][0]


def read_input(
    stream: RowStream, time: str, fields: Sequence[Node], shelf: Shelf, watcher: Watcher | None, *, fingerprinted: bool
) -> Input:
    form, names, categories = Form.of(fields), [node.params["name"] for node in fields], Categories(stream.schema)
    digests, pieces, count, own_bytes, earliest, latest = ColumnDigests(), [], 0, 0, TIME_MAX, TIME_MIN
    for rows in stream:
        records = _records_of(rows, form, names, count)
        pieces.append((shelf.put(_AS_READ, categories.widen(rows.table)), shelf.put(_AS_READ, records.to_table())))
        count, own_bytes = count + len(rows.times), own_bytes + rows.table.nbytes
        earliest, latest = min(earliest, int(rows.times.min())), max(latest, int(rows.times.max()))
        if watcher:
            watcher(Progress("reading the rows", count, None))
        if fingerprinted:
            own = dict(zip(rows.table.column_names, rows.table.columns, strict=True))
            digests.add(own | rows.fields | {time: pa.array(rows.times)})
    columns = {name: digests.digest(name) for name in stream.schema.names}
    fingerprint = Fingerprint(count, time, columns, tuple(sorted({*names} - {time}))) if fingerprinted else None
    return Input(categories.schema, form, pieces, count, own_bytes, earliest, latest, fingerprint)


def _records_of(rows: Rows, form: Form, names: Sequence[str], first: int) -> Records:
    count, strings = len(rows.times), Strings()
    frame = load_frame([rows.fields[name] for name in names], count, strings)
    words, positions = np.empty((count, form.words), np.int64), np.arange(count)
    words[:, ROW], words[:, AT], words[:, HASH] = first + positions, rows.times, 0
    packed = to_records(form, frame, strings, np.arange(len(names), dtype=np.uint32), positions, words)
    return Records(form, words, packed, CAUSES)


def cut_into_blocks(given: Input, size: int, source: Shelf, target: Shelf, group: str) -> Blocks:
    def cut(tables: Iterable[pa.Table]) -> tuple[Piece, ...]:
        return tuple(target.put(group, block) for block in in_runs_of(size, tables))

    own = cut(with_indices_of(given.schema, table) for piece, _ in given.pieces for table in source.whole(piece))
    return Blocks(given.count, size, own, cut(table for _, piece in given.pieces for table in source.whole(piece)))


def forget_input(shelf: Shelf) -> None:
    shelf.clear(_AS_READ)


def in_runs_of(size: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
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
