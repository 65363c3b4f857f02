"""Compares an online store with the event log, row for row, by sums of their hashes."""

import time
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.planner.chunks import encode_keys
from fulmen.planner.layout import SEQUENCE, TIME
from fulmen.planner.reader import Index
from fulmen.platform.eventlog.dedup import hash_rows
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.online.index import (
    FIRST_TIME,
    HEAD_ENTRY_WORDS,
    ID,
    LAST_TIME,
    ROWS,
    TAIL_ID,
    ChunkRef,
    SlabReader,
    bounds_of,
    entries,
    stored_key,
    tail,
)
from fulmen.platform.online.store import NO_BATCH, OnlineStore, SourceState, SourceWriter
from fulmen.platform.online.sync import is_synced, log_pieces
from fulmen.platform.source import Source

#: How long a live writer gets to make progress before the store counts as behind.
_PROGRESS_SECONDS = 1


def check(store: OnlineStore, log: EventLog, source: Source) -> list[str]:
    """What is wrong with the source in the store, as sentences. Its writers wait while the store is read."""
    name = source.name
    with store.writing(name) as writer:
        state, contents = writer.state(), log.contents(name)
        if state is None:
            return [] if contents is None else [f"The online store does not hold {name}."]
        if state.begun != NO_BATCH and not log.has_batch(name, state.begun):
            return [f"The online store has rows of {name} from another event log, or from long ago."]
        if contents is None:
            return []
        if state.generation != contents.generation:
            return [f"The online store has rows of {name} that have since been erased or changed."]
        try:
            found = {key: _served(writer, key, state, contents) for key in state.keys}
        except (ValueError, pa.ArrowException) as error:
            return [f"The online store has a damaged record of {name}: {error}."]
    logged = _logged(log, contents, state, writer.sync_bytes)
    faults = [
        f"The online store's index of {name} by {', '.join(key) or 'nothing, for all()'} differs from the event log: "
        f"it has {tally['rows']:,} rows where the log has {logged[key]['rows']:,}"
        + (", with other values." if tally["rows"] == logged[key]["rows"] else ".")
        for key, tally in found.items()
        if (tally["rows"], tally["hash"] % 2**64) != (logged[key]["rows"], logged[key]["hash"] % 2**64)
    ]
    if not is_synced(state, contents, source) and not _makes_progress(store, name, state):
        faults.append(f"The online store is behind the event log for {name}, or lacks one of its indexes.")
    now = log.contents(name)
    if now is None or (now.generation, now.purged_before) != (contents.generation, contents.purged_before):
        raise StorageError(f"Rows of {name} were erased or purged while it was checked. Check again.")
    return faults


def _makes_progress(store: OnlineStore, source: str, state: SourceState) -> bool:
    """A live writer may have been between the log and the store, or waiting for this check."""
    time.sleep(_PROGRESS_SECONDS)
    with store.writing(source) as writer:
        return writer.state() != state


def _tally(hashes: np.ndarray) -> dict[str, int]:
    return {"rows": len(hashes), "hash": int(hashes.sum())}


def _logged(
    log: EventLog, contents: Contents, state: SourceState, sync_bytes: int
) -> dict[tuple[str, ...], Counter[str]]:
    tallies = {key: Counter[str]() for key in state.keys}
    files = log.files(contents.source, position=state.applied.last_sequence)
    for rows in log_pieces(log, contents, files, sync_bytes, contents.whole_since):
        hashes = hash_rows(rows, rows.column_names)
        for key, tally in tallies.items():
            if set(key) <= set(contents.columns):
                has_key = np.ones(len(hashes), np.bool_)
                for name in key:
                    has_key &= rows[name].is_valid().to_numpy()
                tally.update(_tally(hashes[has_key]))
    return tallies


def _served(writer: SourceWriter, key: tuple[str, ...], state: SourceState, contents: Contents) -> Counter[str]:
    index = Index(contents.source, key)
    reader = SlabReader(writer.records(state.space, index), index, contents.columns, writer.sync_bytes)
    tally = Counter[str]()
    for heads in reader.all_heads():
        for rows in _rows(reader, heads):
            is_visible = rows[SEQUENCE].to_numpy() <= state.applied.last_sequence
            # The two stores remove purged rows at different moments.
            counts = is_visible & (rows[TIME].to_numpy() >= contents.whole_since)
            tally.update(_tally(hash_rows(rows, rows.column_names)[counts]))
    return tally


def _rows(reader: SlabReader, heads: dict[bytes, bytes]) -> Iterator[pa.Table]:
    """Raises ValueError where chunks are not what their heads say."""
    listed = [entries(head) for head in heads.values()]
    if any((table[1:, FIRST_TIME] < table[:-1, LAST_TIME]).any() for table in listed if len(table) > 1):
        raise ValueError("a key's chunks are out of order")
    owners = [key for key, table in zip(heads, listed, strict=True) for _ in range(len(table))]
    all_entries = np.concatenate(listed) if listed else np.empty((0, HEAD_ENTRY_WORDS), np.int64)
    chunks: list[ChunkRef] = [
        bytes(tail(heads[key])) if chunk_id == TAIL_ID else (key, chunk_id)
        for key, chunk_id in zip(owners, all_entries[:, ID].tolist(), strict=True)
    ]
    for start, stop, rows in reader.decoded(chunks, all_entries[:, ROWS]):
        assert rows is not None
        part = all_entries[start:stop]
        bounds = bounds_of(part[:, ROWS])
        times = rows[TIME].to_numpy()
        if (
            len(times) != bounds[-1]
            or (times[bounds[:-1]] != part[:, FIRST_TIME]).any()
            or (times[bounds[1:] - 1] != part[:, LAST_TIME]).any()
        ):
            raise ValueError("a head does not describe its chunks")
        if reader.index.key:
            found = encode_keys([rows[name].take(bounds[:-1]) for name in reader.index.key]).to_pylist()
            if [key and stored_key(key) for key in found] != owners[start:stop]:
                raise ValueError("rows are stored under another's key")
        yield rows
