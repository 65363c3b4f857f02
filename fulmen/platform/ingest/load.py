"""Loads rows into the event log, and from there into the online store."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.operators.types import DType
from fulmen.platform.eventlog import EventLog, Part
from fulmen.platform.ingest.files import open_file, read_file
from fulmen.platform.ingest.inputs import from_memory, paths_in
from fulmen.platform.ingest.rows import RawRows
from fulmen.platform.online import OnlineStore
from fulmen.platform.source import Source


@dataclass(frozen=True)
class IngestReport:
    source: str
    #: Added by this call.
    rows: int
    #: In the input, but not declared.
    ignored_columns: list[str]
    #: Lacking in an input that may leave them out, and so stored as null.
    absent_columns: list[str]
    #: Their content had been loaded before.
    skipped_files: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class _Input:
    name: str
    part: Part
    ignored: list[str]
    absent: list[str]


def ingest(
    source: Source,
    data: object,
    log: EventLog,
    store: OnlineStore,
    before_commit: Callable[[Collection[str]], None] | None = None,
    optional: Collection[str] = (),
) -> IngestReport:
    """Stores all of `data` as one batch, or none of it.

    `before_commit` runs once the input has proved good, and gets the columns that will be ignored. Any input may lack
    the `optional` columns.
    """
    inputs, skipped = _read_inputs(source, data, log, optional)
    contents = log.contents(source.name)
    if contents is not None:
        contents.check(source)
    if before_commit is not None:
        before_commit({name for each in inputs for name in each.ignored})
    counted = log.append(source, [each.part for each in inputs])
    # The log has the last word: a file may be named twice, or have been loaded by another process meanwhile.
    skipped += [each.name for each, is_new in zip(inputs, counted, strict=True) if not is_new]
    inputs = [each for each, is_new in zip(inputs, counted, strict=True) if is_new]
    report = IngestReport(
        source.name,
        rows=sum(each.part.rows.num_rows for each in inputs),
        ignored_columns=list(dict.fromkeys(name for each in inputs for name in each.ignored)),
        absent_columns=list(dict.fromkeys(name for each in inputs for name in each.absent)),
        skipped_files=skipped,
    )
    # The store reads the rows back from the log, and should not find memory full of them.
    del inputs
    try:
        store.catch_up(log, [source])
    except StorageError as error:
        raise StorageError(
            f"The rows are safe in the event log, so do not load them again, but they are not served yet. {error}"
        ) from error
    return report


def _read_inputs(
    source: Source, data: object, log: EventLog, optional: Collection[str]
) -> tuple[list[_Input], list[str]]:
    paths = paths_in(data)
    if paths is None:
        return [_read(source, from_memory(data), optional, receipt=None)], []
    inputs, skipped = [], []
    for path in paths:
        file = open_file(path)
        receipt = file.receipt()
        if log.has_receipt(source.name, receipt):
            skipped.append(str(path))
        else:
            inputs.append(_read(source, read_file(file, _declared(source), keep_others=False), optional, receipt))
    return inputs, skipped


def _declared(source: Source) -> dict[str, DType]:
    return source.columns | ({} if source.time is None else {source.time: DType.DATETIME})


def _read(source: Source, raw: RawRows, optional: Collection[str], receipt: str | None) -> _Input:
    declared = _declared(source)
    required = [name for name in declared if name not in optional]
    if raw.form == "records":
        # Records may leave a field out. But a row is useless without its time and keys, and a near miss is a typo.
        essential = {source.time, *(name for key in source.keys for name in key)}
        required = [name for name in required if name in essential or raw.misspelling_of(name, declared)]
    raw.require(required, f"by {source.name}", known=declared)
    columns = {
        name: raw.read_time(name) if name == source.time else raw.read(name, dtype) for name, dtype in declared.items()
    }
    return _Input(
        raw.name,
        Part(pa.table(columns), receipt),
        ignored=[name for name in raw.columns if name not in declared],
        absent=[name for name in declared if raw.count and name not in raw.columns],
    )
