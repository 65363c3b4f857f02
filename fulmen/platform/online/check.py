"""Compares an online store with the event log, row for row, by sums of their hashes.

What the store should hold is derived from the log alone, and not by the steps that a sync takes.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MIN, DType
from fulmen.planner.arrow import bounds_of
from fulmen.planner.chunks import encode_keys
from fulmen.planner.grouping import group_by_key
from fulmen.planner.layout import SEQUENCE, TIME
from fulmen.planner.ordering import time_order
from fulmen.planner.reader import Index
from fulmen.platform import versions
from fulmen.platform.eventlog.deletion import removals
from fulmen.platform.eventlog.files import LogFile
from fulmen.platform.eventlog.hashing import hash_rows
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.online.editing import Mask
from fulmen.platform.online.index import FIRST_TIME, LAST_TIME, ROWS, SlabReader, entries, stored_key
from fulmen.platform.online.steps import LogPieces
from fulmen.platform.online.store import NO_BATCH, OnlineStore, SourceState
from fulmen.platform.online.sync import derivation_of, is_synced
from fulmen.platform.online.update import index_readers
from fulmen.platform.online.version_index import VersionIndex, stored_versions
from fulmen.platform.source import Source

#: How long a live writer gets to make progress before the store counts as behind.
_PROGRESS_SECONDS = 1
#: While rows are derived, it stands for the columns that have no say in that.
_OTHERS_HASH = "__hash"

#: By index: how many rows, and the sum of their hashes.
_Tallies = defaultdict[Index, Counter[str]]


def check(store: OnlineStore, log: EventLog, source: Source) -> list[str]:
    """What is wrong with the source in the store, as sentences. Its writers wait while the store is read."""
    name = source.name
    with store.writing(name) as writer:
        state = writer.state()
        applied = 0 if state is None else state.applied.last_sequence
        with log.manifest.transaction() as manifest:
            contents, files = manifest.contents(name), manifest.files(name, 0, applied)
            removed = removals(manifest, name, applied)
        if state is None:
            return [] if contents is None else [f"The online store does not hold {name}."]
        if state.begun != NO_BATCH and not log.has_batch(name, state.begun):
            return [f"The online store has rows of {name} from another event log, or from long ago."]
        if contents is None:
            return []
        if (state.generation, state.derivation) != (contents.generation, derivation_of(source)):
            return [f"The online store has rows of {name} from before its declaration or its format changed."]
        # Until it has caught up, the store may rightly have rows that the log no longer gives, or changed ones.
        is_comparable = not (state.is_changing or any(removal.changes(applied) for removal in removed))
        # The two stores remove old rows at different moments.
        since = max(contents.whole_since, INT_MIN if state.horizon is None else state.horizon)
        readers = index_readers(writer, state, source, contents.columns)
        by_id = VersionIndex(writer, state, source, contents.columns, since) if source.updated_at else None
        keeps_last = source.kind == "table" and since > INT_MIN
        try:
            found = {
                reader.index: _served(reader, applied, since, keeps_last)
                for reader in ([*readers, *([by_id.reader] if by_id else [])] if is_comparable else [])
            }
        except (ValueError, pa.ArrowException) as error:
            return [f"The online store has a damaged record of {name}: {error}."]
    faults = []
    if found:
        pieces = LogPieces(log, contents, writer.sync_bytes)
        logged = _logged(pieces, files, source, [reader.index for reader in readers], since, keeps_last)
        for rows in pieces.of(files, by_id.log_columns) if by_id else ():
            assert by_id is not None
            logged[by_id.index].update(_tally(_hashes(by_id.narrowed(rows))))
        for index, tally in found.items():
            rows, by = logged[index]["rows"], source.id if by_id and index == by_id.index else ", ".join(index.key)
            if (tally["rows"], tally["hash"] % 2**64) != (rows, logged[index]["hash"] % 2**64):
                faults.append(
                    f"The online store's index of {name} by {by or 'nothing, for all()'} differs from the event log: "
                    f"it has {tally['rows']:,} rows where the log has {rows:,}"
                    + (", with other values." if tally["rows"] == rows else ".")
                )
    if not is_synced(state, contents, source) and not _makes_progress(store, name, state):
        faults.append(f"The online store is behind the event log for {name}, or lacks one of its indexes.")
    with log.manifest.transaction() as manifest:
        now, has_lost_rows = manifest.contents(name), len(removals(manifest, name, applied)) > len(removed)
    if has_lost_rows or not now or (now.generation, now.whole_since) != (contents.generation, contents.whole_since):
        raise StorageError(f"Rows of {name} were erased or purged while it was checked. Check again.")
    return faults


def _makes_progress(store: OnlineStore, source: str, state: SourceState) -> bool:
    """A live writer may have been between the log and the store, or waiting for this check."""
    time.sleep(_PROGRESS_SECONDS)
    with store.writing(source) as writer:
        return writer.state() != state


def _hashes(rows: pa.Table) -> np.ndarray:
    hashes = hash_rows(rows, set(rows.column_names) - {_OTHERS_HASH})
    if _OTHERS_HASH in rows.column_names:
        hashes += rows[_OTHERS_HASH].fill_null(0).to_numpy().view(np.uint64)
    return hashes


def _tally(hashes: np.ndarray) -> dict[str, int]:
    return {"rows": len(hashes), "hash": int(hashes.sum())}


def _logged(
    log: LogPieces, files: Sequence[LogFile], source: Source, indexes: Sequence[Index], since: int, keeps_last: bool
) -> _Tallies:
    tallies: _Tallies = defaultdict(Counter)
    for rows in _stored_rows(log, files, source, indexes, since, keeps_last):
        hashes, times = _hashes(rows), rows[TIME].to_numpy()
        for index in indexes:
            if keeps_last:
                groups = group_by_key(rows, index.key, time_order(rows))
                counted = groups.order[_holds_from(since, times[groups.order], groups.bounds)]
            else:
                counted = times >= since
                for name in index.key:
                    counted &= rows[name].is_valid().to_numpy()
            tallies[index].update(_tally(hashes[counted]))
    return tallies


def _stored_rows(
    log: LogPieces, files: Sequence[LogFile], source: Source, indexes: Sequence[Index], since: int, keeps_last: bool
) -> Iterator[pa.Table]:
    """The log's rows in their stored form. Those that decide when each other holds are in one table."""
    columns = log.contents.columns
    log_columns = columns | versions.log_columns(source, columns)
    linking = source.keys[-1] if keeps_last else versions.linking_columns(source)
    if not linking:
        yield from (versions.stored_rows(source, rows, columns) for rows in log.of(files, log_columns, since))
        return
    deciding = versions.deciding_columns(source) | {name: columns[name] for index in indexes for name in index.key}
    others = versions.stored_columns(source, columns).keys() & log_columns.keys() - deciding.keys()
    wanted = {name: dtype for name, dtype in columns.items() if name not in others} | {_OTHERS_HASH: DType.INT}

    def narrow_pieces() -> Iterator[pa.Table]:
        for rows in log.of(files, log_columns):
            yield rows.drop_columns(others).append_column(_OTHERS_HASH, [hash_rows(rows, others).view(np.int64)])

    for rows in log.partitions(narrow_pieces, linking, sum(file.rows for file in files)):
        if source.updated_at is None:
            yield versions.stored_rows(source, rows, wanted)
        else:
            yield stored_versions(source, rows, wanted, versions.version_ends(source, rows))


def _holds_from(since: int, times: np.ndarray, bounds: np.ndarray) -> Mask:
    """Which rows of a table a request from `since` on can see. They are by key and time, with these bounds."""
    holds: Mask = np.append(times[1:] >= since, True)[: len(times)]
    holds[bounds[1:][np.diff(bounds) > 0] - 1] = True
    return holds


def _served(reader: SlabReader, watermark: int, since: int, keeps_last: bool) -> Counter[str]:
    tally = Counter[str]()
    for heads in reader.all_heads():
        #: With `keeps_last`, the hash of each key's last row before `since`, by its place among the heads.
        last_rows: dict[int, int] = {}
        for owners, rows in _rows(reader, heads):
            hashes, is_visible = _hashes(rows), rows[SEQUENCE].to_numpy() <= watermark
            is_old = rows[TIME].to_numpy() < since
            tally.update(_tally(hashes[is_visible & ~is_old]))
            if keeps_last:
                last_rows.update(zip(owners[is_visible & is_old].tolist(), hashes[is_visible & is_old], strict=True))
        tally.update(_tally(np.array(list(last_rows.values()), np.uint64)))
    return tally


def _rows(reader: SlabReader, heads: dict[bytes, bytes]) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """Rows, and the place of each one's key. Raises ValueError where chunks are not what their heads say."""
    tables = (table for table in map(entries, heads.values()) if len(table) > 1)
    if any((table[1:, FIRST_TIME] < table[:-1, LAST_TIME]).any() for table in tables):
        raise ValueError("a key's chunks are out of order")
    keys = list(heads)
    for owners, listed, rows in reader.rows_of(heads):
        bounds, times = bounds_of(listed[:, ROWS]), rows[TIME].to_numpy()
        if (
            len(times) != bounds[-1]
            or (times[bounds[:-1]] != listed[:, FIRST_TIME]).any()
            or (times[bounds[1:] - 1] != listed[:, LAST_TIME]).any()
        ):
            raise ValueError("a head does not describe its chunks")
        if reader.index.key:
            found = encode_keys([rows[name].take(bounds[:-1]) for name in reader.index.key]).to_pylist()
            if [key and stored_key(key) for key in found] != [keys[owner] for owner in owners.tolist()]:
                raise ValueError("rows are stored under another's key")
        yield np.repeat(owners, listed[:, ROWS]), rows
