"""Compares an online store with the event log, row for row, by sums of their hashes."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.operators.types import INT_MAX, DType
from fulmen.planner.chunks import SEQUENCE, TIME, decode_chunks
from fulmen.planner.keys import encode_keys
from fulmen.planner.reader import Index
from fulmen.platform.eventlog import Contents, EventLog
from fulmen.platform.eventlog.fingerprints import hash_rows
from fulmen.platform.grouping import bounds_of
from fulmen.platform.online.heads import FIRST_TIME, ID, LAST_TIME, ROWS, TAIL_ID, entries, tail
from fulmen.platform.online.layout import stored_key
from fulmen.platform.online.levelling import is_level
from fulmen.platform.online.protocol import OnlineStore, Records
from fulmen.platform.online.state import NO_BATCH, State
from fulmen.platform.online.writer import read_chunks
from fulmen.platform.source import Source

_CHUNKS_AT_ONCE = 512
_TURN_SECONDS = 1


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
            found = {
                key: _served(writer.records(state.space, Index(name, key)), key, state, contents) for key in state.keys
            }
        except (ValueError, pa.ArrowException) as error:
            return [f"The online store has a damaged record of {name}: {error}."]
    logged = _logged(log, contents, state)
    faults = [
        f"The online store's index of {name} by {', '.join(key) or 'nothing, for all()'} differs from the event log: "
        f"it has {tally['rows']:,} rows where the log has {logged[key]['rows']:,}"
        + (", with other values." if tally["rows"] == logged[key]["rows"] else ".")
        for key, tally in found.items()
        if (tally["rows"], tally["hash"] % 2**64) != (logged[key]["rows"], logged[key]["hash"] % 2**64)
    ]
    if not is_level(state, contents, source) and not _moves_on(store, name, state):
        faults.append(f"The online store is behind the event log for {name}, or lacks one of its indexes.")
    now = log.contents(name)
    if now is None or (now.generation, now.purged_before) != (contents.generation, contents.purged_before):
        raise StorageError(f"Rows of {name} were erased or purged while it was checked. Check again.")
    return faults


def _moves_on(store: OnlineStore, source: str, state: State) -> bool:
    """A live writer may have been between the log and the store, or waiting for this check."""
    time.sleep(_TURN_SECONDS)
    with store.writing(source) as writer:
        return writer.state() != state


def _tally(hashes: np.ndarray) -> dict[str, int]:
    return {"rows": len(hashes), "hash": int(hashes.sum())}


def _logged(log: EventLog, contents: Contents, state: State) -> dict[tuple[str, ...], Counter[str]]:
    tallies = {key: Counter[str]() for key in state.keys}
    files = log.files(contents.source, position=state.applied.last_sequence)
    for rows in log.tables(contents, files, contents.columns, (contents.whole_since, INT_MAX)):
        hashes = hash_rows(rows, rows.column_names)
        for key, tally in tallies.items():
            if set(key) <= set(contents.columns):
                has_key = np.ones(len(hashes), np.bool_)
                for name in key:
                    has_key &= rows[name].is_valid().to_numpy()
                tally.update(_tally(hashes[has_key]))
    return tallies


def _served(records: Records, key: tuple[str, ...], state: State, contents: Contents) -> Counter[str]:
    tally = Counter[str]()
    for keys in records.keys():  # noqa: SIM118
        for rows in _rows(records, Index(contents.source, key), contents.columns, keys):
            is_visible = rows[SEQUENCE].to_numpy() <= state.applied.last_sequence
            # The two stores remove purged rows at different moments.
            counts = is_visible & (rows[TIME].to_numpy() >= contents.whole_since)
            tally.update(_tally(hash_rows(rows, rows.column_names)[counts]))
    return tally


def _rows(records: Records, index: Index, columns: Mapping[str, DType], keys: list[bytes]) -> Iterator[pa.Table]:
    """Raises ValueError where chunks are not what their heads say."""
    heads = {key: head for key, head in zip(keys, records.heads(keys), strict=True) if head is not None}
    listed = [entries(head) for head in heads.values()]
    if any((one[1:, FIRST_TIME] < one[:-1, LAST_TIME]).any() for one in listed if len(one) > 1):
        raise ValueError("a key's chunks are out of order")
    owners = [key for key, one in zip(heads, listed, strict=True) for _ in range(len(one))]
    every = np.concatenate(listed) if listed else np.empty(0, np.int64)
    for start in range(0, len(owners), _CHUNKS_AT_ONCE):
        part = every[start : start + _CHUNKS_AT_ONCE]
        chunks = list(zip(owners[start : start + len(part)], part[:, ID].tolist(), strict=True))
        stored = iter(read_chunks(records, index, [chunk for chunk in chunks if chunk[1] != TAIL_ID]))
        pieces = [tail(heads[key]) if chunk_id == TAIL_ID else next(stored) for key, chunk_id in chunks]
        rows, bounds = decode_chunks(b"".join(pieces), columns), bounds_of(part[:, ROWS])
        times = rows[TIME].to_numpy()
        if (
            len(times) != bounds[-1]
            or (times[bounds[:-1]] != part[:, FIRST_TIME]).any()
            or (times[bounds[1:] - 1] != part[:, LAST_TIME]).any()
        ):
            raise ValueError("a head does not describe its chunks")
        if index.key:
            found = encode_keys([rows[name].take(bounds[:-1]) for name in index.key]).to_pylist()
            if [one and stored_key(one) for one in found] != [key for key, _ in chunks]:
                raise ValueError("rows are stored under another's key")
        yield rows
