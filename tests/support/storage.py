"""What the tests of the event log, the online store and ingest share."""

from pathlib import Path

import pyarrow as pa

from fulmen.operators.types import TIME_MAX, TIME_MIN, DType
from fulmen.planner.arrow import ARROW_TYPES
from fulmen.planner.chunks import chunk_at, decode_chunks, encode_keys
from fulmen.planner.layout import locate
from fulmen.planner.reader import Fetch, History, Index
from fulmen.platform.eventlog.erasure import erase_rows, erase_unlisted
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.ingest.pipeline import commit, ingest, prepare
from fulmen.platform.online.lmdb import LmdbStore
from fulmen.platform.source import Source

EVENTS = Source("events", "events", {"user": DType.STR, "value": DType.INT}, "ts", (("user",),))


def events(users, times, values):
    """Rows of EVENTS, with times in microseconds."""
    return pa.table(
        {
            "user": pa.array(users, pa.string()),
            "value": pa.array(values, pa.int64()),
            "ts": pa.array(times, ARROW_TYPES[DType.DATETIME]),
        }
    )


def has_load_key(log, load_key):
    with log.manifest.transaction() as manifest:
        return manifest.load("events", load_key) is not None


def erase_in_log(log, **values):
    """From every file of EVENTS, the record of the removed rows too, so that an online store has to rebuild."""
    targets = [pa.Table.from_pylist([values])]
    rows = erase_rows(log, "events", targets, {})
    erase_unlisted(log, EVENTS, targets)
    return rows


def fetch(*keys, column="user", since=TIME_MIN, until=TIME_MAX, with_previous=False):
    encoded = encode_keys([pa.array(keys)]).to_pylist()
    return Fetch(Index("events", (column,)), encoded, [since] * len(keys), [until] * len(keys), with_previous)


def chunks_of(history):
    addresses = history.chunks.addresses.tolist()
    return [chunk_at(address).tobytes() for address in addresses]


def index_keys(store):
    """What the LMDB records of EVENTS start with."""
    with store.writing("events") as writer:
        return writer.index_keys(writer.state().space, EVENTS.indexes[0])


def rows_of(history, number=0, columns=EVENTS.columns):
    start, stop = history.spans[number]
    return decode_chunks(b"".join(chunks_of(history)[start:stop]), columns)


class Storage:
    def __init__(self, path, **options):
        self.path = Path(path)
        self.log = EventLog(self.path / "log")
        self.store = LmdbStore(self.path / "online", **options)

    def ingest(self, data, source=EVENTS, **options):
        return ingest(source, data, self.log, self.store, **options)

    def commit(self, data, source=EVENTS):
        """As a server or a stream does."""
        (committed,) = commit(source, [prepare(source, data)], self.log, lambda: self.store)
        if committed.sync_error:
            raise committed.sync_error

    def read(self, *keys, **options):
        with self.store.snapshot() as reader:
            (answer,) = reader.read([fetch(*keys, **options)])
            # An answer points into the store, and holds only while the snapshot is open.
            return answer._replace(chunks=locate(chunks_of(answer))) if isinstance(answer, History) else answer

    def served(self, key, **options):
        return rows_of(self.read(key, **options))["value"].to_pylist()

    def logged(self, source=EVENTS):
        files = self.log.files(source.name, position=self.log.position())
        return self.log.read(self.log.contents(source.name), files, source.columns)
