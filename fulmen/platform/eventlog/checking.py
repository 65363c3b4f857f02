"""Reads a source's files in full, and compares them with what the manifest says of them."""

import numpy as np
import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.planner.chunks import SEQUENCE
from fulmen.platform.eventlog.ids import BatchIds, IdIndex
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.records import Contents, LogFile


def check_files(log: EventLog, source: str) -> list[str]:
    """What is wrong, as sentences."""
    with log.manifest.transaction() as manifest:
        contents, files, position = manifest.contents(source), manifest.files(source), manifest.head.position
    if contents is None:
        return []
    faults = []
    spans = [number for file in files for number in (file.first_sequence - 0.5, file.last_sequence)]
    if spans != sorted(spans) or max([*spans, contents.latest.last_sequence]) > position:
        faults.append(
            f"The manifest gives files of {source} sequence numbers that overlap, or pass the log's position."
        )
    if (listed := sum(file.rows for file in files)) != contents.rows:
        faults.append(f"The manifest counts {contents.rows:,} rows of {source}, and lists files with {listed:,}.")
    with BatchIds(contents.id) as ids:
        for file in files:
            try:
                rows = log.folder.read(file)
                _compare(file, rows, contents)
                ids.add(rows.select([name for name in rows.column_names if name == contents.id]))
            except StorageError as error:
                # Unless it has been merged into another meanwhile.
                if file in log.files(source, after=file.first_sequence - 1, position=file.last_sequence):
                    faults.append(f"{str(error).rstrip('.')}. Restore that file of {source} from a backup.")
        missing = 0
        for entries in ids.in_shares():
            with log.manifest.transaction() as manifest:
                now = manifest.contents(source)
                if now is not None and _has_lost_no_rows(contents, now):
                    missing += IdIndex(manifest.connection, source).count_missing(entries)
    if missing:
        faults.append(f"The manifest lacks {missing:,} of the ids of {source}, so their repeats would count again.")
    return faults


def _has_lost_no_rows(before: Contents, now: Contents) -> bool:
    return (now.generation, now.dropped_before) == (before.generation, before.dropped_before)


def _compare(file: LogFile, rows: pa.Table, contents: Contents) -> None:
    numbers = rows[SEQUENCE].to_numpy() if SEQUENCE in rows.column_names else np.zeros(1, np.int64)
    is_sound = (numbers[0], numbers[-1]) == file.span and bool((np.diff(numbers) > 0).all())
    if is_sound and contents.time is not None:
        times = rows[contents.time].cast(pa.int64()).to_numpy() if contents.time in rows.column_names else None
        is_sound = times is not None and (times.min(), times.max()) == (file.min_time, file.max_time)
    if not is_sound:
        raise StorageError(f"{file.path} of the event log has other rows than were committed")
