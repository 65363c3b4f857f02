"""Brings stored rows under a source's changed `time`, `id` or `available_at`. No row is dropped."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.operators.types import TIME_MIN, DType
from fulmen.planner.arrow import arrow_type
from fulmen.platform.eventlog.appending import widened
from fulmen.platform.eventlog.draft import Draft, drafting
from fulmen.platform.eventlog.ids import BatchIds, IdIndex
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Transaction, new_generation
from fulmen.platform.eventlog.records import Contents, LogFile
from fulmen.platform.source import INGESTED, Source


def lags_behind(contents: Contents | None, source: Source) -> bool:
    if contents is None:
        return False
    return not contents.has_shape_of(source) or (INGESTED in source.columns and INGESTED not in contents.columns)


def reshape(log: EventLog, name: str, registered: Callable[[], Source | None]) -> None:
    """All or nothing, and writers wait. The source is asked for under the lock, so no stale one can turn it back."""
    with ExitStack() as cleaning, log.manifest.transaction(write=True) as manifest:
        source, contents = registered(), manifest.contents(name)
        if source is None or contents is None or not lags_behind(contents, source):
            return
        if not contents.has_shape_of(source):
            replace(contents, time=source.time, id=source.id).check(source)
            draft = cleaning.enter_context(drafting(log.manifest, log.folder, name, manifest))
            contents = _rewrite(manifest, draft, contents, source, manifest.files(name))
        manifest.put_contents(widened(contents, source))


def _rewrite(manifest: Transaction, draft: Draft, contents: Contents, source: Source, files: list[LogFile]) -> Contents:
    written = []
    with BatchIds(source.id) as ids:
        for file in files:
            rows = _retimed(draft.folder.read(file), contents.time, source.time)
            ids.add(rows)
            written.append(draft.write(rows, source.time))
            manifest.replace_files(source.name, [file], written[-1:])
        IdIndex(manifest.connection, source.name).refill(ids)
    draft.keep(manifest, written)
    contents = replace(contents, id=source.id, generation=new_generation())
    if source.time == contents.time:
        return contents
    return replace(
        contents,
        time=source.time,
        columns=contents.columns | ({} if contents.time is None else {contents.time: DType.DATETIME}),
        newest=None if source.time is None else draft.folder.newest(written, source.time),
    )


def _retimed(rows: pa.Table, old: str | None, new: str | None) -> pa.Table:
    """A row with no value in the new column keeps the time that it had, so renaming the column moves nothing."""
    if new is None or new == old:
        return rows
    before = pa.repeat(pa.scalar(TIME_MIN, arrow_type(DType.DATETIME)), rows.num_rows) if old is None else rows[old]
    if new not in rows.column_names:
        return rows.append_column(new, before)
    return rows.set_column(rows.column_names.index(new), new, pc.coalesce(rows[new], before))
