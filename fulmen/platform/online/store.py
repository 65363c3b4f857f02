"""The interface of an online store, and the state that it keeps for each source.

Requests read through `OnlineStore.snapshot`. Syncing, trimming and checking are written once for all stores, against
`SourceWriter` and `IndexRecords`.

A request sees a batch whole or not at all, by two means. New rows are invisible until the watermark has reached them.
And while a sync changes rows that are already visible, the store keeps a journal of the heads and chunks as they were,
which readers consult first. So moving the watermark shows all of it at once.
"""

import base64
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, starmap
from typing import NamedTuple, Protocol

import orjson

from fulmen.operators.types import DType
from fulmen.planner.layout import SEQUENCE, WORD_BYTES, Schema, register_schema, tag_of
from fulmen.planner.reader import Fetch, Index, Reader, Unavailable
from fulmen.platform.eventlog.append import Listing
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import Batch
from fulmen.platform.source import Source

#: The watermark of a source that has no rows.
NO_BATCH = Batch("", 0)

REMEDY = "A running server, or the next ingest, release or engine start, builds it from the event log."

#: Stands for the derivation of rows in format 1, which cannot be read. No source has it, so they are rebuilt.
_FORMAT_1 = '{"format": 1}'

#: Carries a request's deadline to a store that waits on the network.
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


@dataclass(frozen=True)
class SourceState:
    """It is stored as one record, so that all of it changes at once."""

    #: Random hex digits that name the source's heads and chunks. A rebuild fills a new space, and then moves here.
    space: str
    #: The watermark: the last batch that every index has in full. Later rows are invisible.
    applied: Batch
    #: The last batch of which any row may have been written.
    begun: Batch
    #: The keys whose indexes are built.
    keys: tuple[tuple[str, ...], ...]
    generation: int = 0
    purged_before: int | None = None
    #: The time before which the log has deleted its rows, and the one to which this store was last trimmed.
    dropped_before: int | None = None
    trimmed_before: int | None = None
    newest: int | None = None
    #: The source has a `path`, and nothing has been ingested: its rows exist, but not here.
    is_elsewhere: bool = False
    #: The parts of the declaration that the stored rows were derived by.
    derivation: str = ""
    #: The last watermark to be reached by changing visible rows, and the last to be reached by removing some.
    changed: int = 0
    removed: int = 0
    #: By `online_retention`, rows before this time are not loaded, except for a table's last one of each key.
    horizon: int | None = None
    online_retention: int | None = None
    #: The columns that once had another type, each with the one that the rows have.
    retyped: tuple[tuple[str, str], ...] = ()
    #: The schemas of the chunks, oldest first. Each is the tags that it adds to the one before, in base64.
    #: A schema is put here before any chunk names it, so whoever has read the state can read the chunks.
    schemas: tuple[str, ...] = ()

    @property
    def is_changing(self) -> bool:
        """Whether a sync that changes visible rows is under way, or was killed. Its writes go through the journal."""
        return self.changed > self.applied.last_sequence

    @cached_property
    def whole_since(self) -> int | None:
        """Windows that reach further back are not ready."""
        return latest(self.purged_before, self.horizon)

    @cached_property
    def traits(self) -> tuple[int | None, bool, bool, tuple[tuple[str, str], ...]]:
        """The fields of a `History` after `purged_before`."""
        has_versions = orjson.loads(self.derivation or "{}").get("updated_at") is not None
        return self.newest, self.whole_since != self.purged_before, has_versions, self.retyped

    @property
    def loaded_since(self) -> int | None:
        """Earlier rows are not loaded, and are trimmed."""
        return latest(self.dropped_before, self.horizon)

    def serves(self, space: str, index: Index) -> bool:
        return space == self.space and index.key in self.keys

    def schema_for(self, columns: Mapping[str, DType]) -> Schema | None:
        """The newest, if it has these columns. Without one, a chunk lists its own."""
        return _register(self.schemas) if self.schemas_with(columns) == self.schemas else None

    def schemas_with(self, columns: Mapping[str, DType]) -> tuple[str, ...]:
        return _extended(self.schemas, tuple(columns.items()))

    def to_bytes(self) -> bytes:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return orjson.dumps(fields)


@lru_cache(maxsize=1024)
def _register(schemas: tuple[str, ...]) -> Schema | None:
    """Returns the last."""
    return [None, *map(register_schema, accumulate(map(base64.b64decode, schemas)))][-1]


@lru_cache(maxsize=1024)
def _extended(schemas: tuple[str, ...], columns: tuple[tuple[str, DType], ...]) -> tuple[str, ...]:
    last = _register(schemas)
    known = set(last.tags if last else ())
    added = [tag for tag in starmap(tag_of, [(SEQUENCE, DType.INT), *columns]) if tag not in known]
    packed = b"".join(tag.to_bytes(WORD_BYTES, "little", signed=True) for tag in added)
    return (*schemas, base64.b64encode(packed).decode()) if added else schemas


def latest(*times: int | None) -> int | None:
    return max((moment for moment in times if moment is not None), default=None)


@lru_cache(maxsize=256)
def read_state(record: bytes) -> SourceState | None:
    """None for a record that has been cut short, so that the source is rebuilt as one that was lost."""
    try:
        fields = orjson.loads(record)
    except ValueError:
        return None
    if "schemas" not in fields:
        fields["derivation"] = _FORMAT_1
    _register(schemas := tuple(fields.get("schemas", ())))
    batches = {name: Batch(**fields[name]) for name in ("applied", "begun")}
    tuples = {name: tuple(map(tuple, fields.get(name, ()))) for name in ("keys", "retyped")}
    return SourceState(**fields | batches | tuples | {"schemas": schemas})


def refusal(state: SourceState | None, fetch: Fetch) -> Unavailable | None:
    """Why a fetch cannot be answered, if it cannot."""
    index = fetch.lookup
    if state is None:
        return Unavailable(f"the online store does not hold {index.source}. {REMEDY}")
    if state.is_elsewhere:
        return Unavailable(
            f"{index.source} has its rows at its path=, which only backfill reads. "
            f"To serve it, run `fulmen ingest {index.source} FILE...`."
        )
    if index.key not in state.keys:
        return Unavailable(f"the online store has no index of {index.source} by {', '.join(index.key)}. {REMEDY}")
    if state.derivation == _FORMAT_1:
        return Unavailable(f"the online store has {index.source} in the format of an earlier Fulmen. {REMEDY}")
    return None


def lost_chunk(index: Index) -> str:
    return f"the online store has lost a chunk of {index.source}. Run `fulmen doctor --rebuild`."


class OnlineStore(Protocol):
    """Safe to share among threads, and to open in any number of processes. All but `snapshot` raise StorageError."""

    def snapshot(self) -> AbstractContextManager[Reader]:
        """Whole batches only. A store that cannot be read gives Unavailable, not an exception."""

    def state(self, source: str) -> SourceState | None:
        """Waits for no writer. Forgets the cached tiles of rows that have been erased."""

    def writing(self, source: str) -> AbstractContextManager["SourceWriter"]:
        """Waits until nobody else writes the source. A writer that dies must not hold it for ever."""

    def catch_up(self, log: EventLog, sources: Iterable[Source], listing: Listing | None = None) -> None:
        """Applies what the store lacks of the log, and builds missing indexes.

        The writer of a batch gives its `listing` and its one source, which mostly saves reading the log.
        """

    def rebuild(self, log: EventLog, sources: Iterable[Source]) -> None:
        """Builds the sources from the log alone. The old rows are served until the new ones are whole."""

    def drop(self, source: str) -> None:
        """Deletes the source's state and all its records."""

    def scrub(self) -> None:
        """Leaves no bytes of deleted records behind, in so far as the store controls its files. It visits all keys."""

    def flush(self, idle_seconds: float = 0) -> None:
        """Spares a rebuild after the machine stops. It does nothing if anyone has written within `idle_seconds`."""

    def is_small(self) -> bool:
        """Whether `scrub` takes less time than starting a process."""


class SourceWriter(Protocol):
    """One source's records. Writes take effect in the order given, at the next `flush` or sooner.

    The writer reads its own writes at once. While its state `is_changing`, it keeps the journal for readers.
    """

    #: The memory that applying rows may take, counting the stored rows that they are merged with.
    sync_bytes: int

    def state(self) -> SourceState | None: ...

    def put_state(self, state: SourceState) -> None: ...

    def records(self, space: str, index: Index) -> "IndexRecords": ...

    def flush(self) -> None: ...

    def keep_only(self, space: str | None) -> None:
        """Deletes the source's records in every other space."""


class Changes(NamedTuple):
    """All that concerns one key has to take effect at once."""

    #: The key and its new head. None deletes it.
    heads: Iterable[tuple[bytes, bytes | None]]
    #: The key, the chunk's ID and the chunk.
    added: Sequence[tuple[bytes, int, bytes]]
    removed: Sequence[tuple[bytes, int]]


class IndexRecords(Protocol):
    """The heads and chunks of one index. Keys are as `index.stored_key` gives them."""

    def keys(self) -> Iterator[list[bytes]]:
        """Every key once, some thousands at a time. Keys already given may be changed or deleted meanwhile."""

    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def chunks(self, wanted: Sequence[tuple[bytes, int]]) -> list[bytes | None]:
        """By key and chunk ID."""

    def new_ids(self, count: int) -> int:
        """The first of `count` positive chunk IDs, which no other rows have ever had, in any space."""

    def write(self, changes: Changes) -> None: ...


@contextmanager
def reading_until(deadline: float) -> Iterator[None]:
    """In this thread, what a store has not answered when `time.monotonic()` passes the deadline is not ready."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.monotonic()
