"""The embedded online store, in LMDB. Its records are:

format                      the format version, as text
moving                      present once another file is about to take this one's place
next <rows>                 an index's next chunk ID. It also shows that <rows> is taken
<source> a                  the source's state
<source> i <space> <index>  the index's <rows>
<source> r ...              the rows in format 1, until they are rebuilt
<source> u <rows> c <ID>    in the journal, and empty: the chunk is deleted once the watermark moves
<source> u <rows> h <key>   in the journal: the head as it was at the watermark
<rows> c <ID>               a chunk, which never changes
<rows> h <key>              a key's head

<source> and <index> are hashes of their names. <rows> is a short prefix that ends in a number, since every key carries
it. A new one sorts after all other records, and LMDB fills its pages only for records that are added at the very end.
"""

import hashlib
import json
import secrets
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from itertools import chain, islice, repeat, takewhile
from operator import add
from pathlib import Path
from typing import Any, NamedTuple, Self

import lmdb

from fulmen.errors import StorageError
from fulmen.planner.layout import DamagedRecordError
from fulmen.planner.reader import (
    Fetch,
    FetchList,
    History,
    Index,
    Reader,
    RequestFetches,
    RequestHistories,
    TileCache,
    Unavailable,
)
from fulmen.platform.eventlog.append import Listing
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.online.histories import NO_HEAD, RequestRead, find_chunks, request_read, wanted_of
from fulmen.platform.online.index import MAX_PLAIN_KEY_BYTES, WORD, stored_key
from fulmen.platform.online.lmdb_files import INITIAL_MAP_SIZE, MOVING_KEY, Environment, LmdbFiles
from fulmen.platform.online.store import Changes, SourceState, SourceWriter, lost_chunk, read_state, refusal
from fulmen.platform.online.sync import catch_up, rebuild, trim_source
from fulmen.platform.source import Source

#: LMDB keeps a transaction's pages in memory, so a large batch takes several. Its watermark comes in the last.
TRANSACTION_BYTES = 128 * 2**20

_TRANSACTIONS_IN_BUDGET = 10
_KEYS_AT_ONCE = 4096
#: Pages that were read count as this process's memory until they are released, and so do their neighbours.
_MAPPED_BYTES = 2**23
_NO_ROOM_BYTES = 2**20
_SMALL_STORE_BYTES = 2**23
#: What Python's objects for a key and a value take.
_RECORD_OVERHEAD = 160

#: With fewer keys, looking whether any of them is stored costs more than it saves.
MIN_KEYS = 24

#: Big-endian, so that new chunks go to the end of their index's.
CHUNK_ID = struct.Struct(">q")

#: A transaction of this size is worth one more commit, which lets it use the pages that the last one has freed.
_RECLAIM_BYTES = 2**18

_NAME_BYTES = 7
_ROWS, _NUMBER_BYTES = b"\xff" * 3, 2
_NUMBERS = range(1, 256**_NUMBER_BYTES)
#: Stands for an index that has never been written. No record has it.
_NO_ROWS = _ROWS + bytes(_NUMBER_BYTES)
_NEXT_ID = b"next"


class IndexKeys(NamedTuple):
    next_id: bytes
    heads: bytes
    chunks: bytes


@cache
def state_key(source: str) -> bytes:
    return _name_hash(source) + b"a"


@cache
def _journal_prefix(source: str) -> bytes:
    return _name_hash(source) + b"u"


def _space_prefix(source: str, space: str = "") -> bytes:
    """With no space, what all of the source's spaces start with."""
    return _name_hash(source) + b"i" + bytes.fromhex(space)


@lru_cache(maxsize=1024)
def _index_key(space: str, index: Index) -> bytes:
    return _space_prefix(index.source, space) + _name_hash(*index.key)


def _rows_prefix(get: Callable[..., Any], space: str, index: Index) -> bytes:
    return bytes(get(_index_key(space, index), _NO_ROWS))


@lru_cache(maxsize=1024)
def _index_keys(rows: bytes) -> IndexKeys:
    return IndexKeys(_NEXT_ID + rows, rows + b"h", rows + b"c")


def _add_index(transaction: lmdb.Transaction, space: str, index: Index) -> None:
    prefix = _NEXT_ID + _ROWS
    taken = {int.from_bytes(key[len(prefix) :]) for key in _keys(transaction, prefix, prefix, len(_NUMBERS))}
    free = (number for number in chain(_NUMBERS[max(taken, default=0) :], _NUMBERS) if number not in taken)
    if (number := next(free, None)) is None:
        raise StorageError(f"The embedded online store holds at most {len(_NUMBERS):,} indexes. Use Redis for more.")
    rows = _ROWS + number.to_bytes(_NUMBER_BYTES)
    transaction.put(_index_key(space, index), rows)
    # A random start keeps a new index from giving an old ID to other rows.
    transaction.put(_NEXT_ID + rows, WORD.pack(1 + secrets.randbits(62)))


def _is_chunk(key: bytes) -> bool:
    return key[len(_NO_ROWS)] == ord("c")


def _name_hash(*names: str) -> bytes:
    return hashlib.sha256(json.dumps(names).encode()).digest()[:_NAME_BYTES]


def transaction_bytes(sync_bytes: int) -> int:
    """The memory that one transaction may take: its records, and the pages that they change."""
    return min(TRANSACTION_BYTES, sync_bytes // _TRANSACTIONS_IN_BUDGET)


def stored_state(environment: Environment, source: str) -> SourceState | None:
    with environment.reading() as transaction:
        record = transaction.get(state_key(source))
        return None if record is None else read_state(bytes(record))


class LmdbWriter:
    """A SourceWriter."""

    def __init__(self, environment: Environment, source: str, sync_bytes: int) -> None:
        self.environment, self._source, self._journal = environment, source, _journal_prefix(source)
        self.sync_bytes = sync_bytes
        #: None deletes a record.
        self.pending: dict[bytes, bytes | None] = {}
        self._pending_bytes = self._read_bytes = 0
        #: The last state that was put, and the pending records that its readers still need as they are stored.
        self._state: SourceState | None = None
        self._journaled: set[bytes] = set()
        self._is_state_pending = self._may_have_journal = False

    def state(self) -> SourceState | None:
        return self._state or stored_state(self.environment, self._source)

    def put_state(self, state: SourceState) -> None:
        if state.is_changing:
            # A writer may have been killed between moving the watermark and dropping its journal.
            self._drop_journal()
            self._may_have_journal = True
        else:
            # What is pending takes effect together with the watermark, so a small sync writes no journal at all.
            self._journaled = set()
        self._state, self._is_state_pending = state, True

    def records(self, space: str, index: Index) -> "LmdbRecords":
        is_journaled = self._state is not None and self._state.is_changing and self._state.serves(space, index)
        return LmdbRecords(self, self.index_keys(space, index), is_journaled)

    def index_keys(self, space: str, index: Index) -> IndexKeys:
        """An index that is new gets its prefix at once, since the writers of all sources share the numbers."""
        while True:
            with self.environment.reading() as transaction:
                rows = _rows_prefix(transaction.get, space, index)
            if rows != _NO_ROWS:
                return _index_keys(rows)
            self.environment.write(partial(_add_index, space=space, index=index))

    def put(self, records: dict[bytes, bytes | None], is_journaled: bool) -> None:
        """They take effect together."""
        self.pending |= records
        if is_journaled:
            self._journaled.update(key for key, value in records.items() if value is None or not _is_chunk(key))
        # A value is held here and in LMDB's pages, and however small it is, it may change a page of its own.
        size = 2 * sum(map(len, filter(None, records.values()))) + len(records) * self.environment.page_size
        self._pending_bytes += 2 * size if is_journaled else size
        if self._pending_bytes > transaction_bytes(self.sync_bytes):
            self.flush()
            self.environment.release_pages()

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        with self.environment.reading() as transaction:
            values = [None if value is None else bytes(value) for value in map(transaction.get, keys)]
        self._read_bytes += sum(map(len, filter(None, values)))
        if self._read_bytes > _MAPPED_BYTES:
            self._read_bytes = 0
            self.environment.release_pages()
        return list(map(self.pending.get, keys, values))

    def flush(self) -> None:
        if self._state is not None and self._is_state_pending:
            self.pending[state_key(self._source)], self._is_state_pending = self._state.to_bytes(), False
        if self.pending:
            if self._pending_bytes >= _RECLAIM_BYTES:
                self.environment.reclaim_pages()
            self.environment.write(self._apply)
            self.pending, self._journaled, self._pending_bytes = {}, set(), 0
        if self._may_have_journal:
            self._drop_journal()

    def keep_only(self, space: str | None) -> None:
        self.flush()
        self._drop_journal()
        self._delete_all(_name_hash(self._source) + b"r")
        spaces = _space_prefix(self._source)
        with self.environment.reading() as transaction:
            indexes = {key: bytes(transaction.get(key)) for key in _keys(transaction, spaces, spaces, len(_NUMBERS))}
        for key, rows in indexes.items():
            if space is None or not key.startswith(_space_prefix(self._source, space)):
                self._delete_all(rows)
                self.environment.write(partial(_delete, keys=[key, _NEXT_ID + rows]))

    def _drop_journal(self) -> None:
        """Unless readers still need it. The chunks that it lists go with it."""
        state = stored_state(self.environment, self._source)
        if state is None or not state.is_changing:
            self._delete_all(self._journal)
            self._may_have_journal = False

    def _delete_all(self, prefix: bytes) -> None:
        at_once = min(_KEYS_AT_ONCE, 1 + transaction_bytes(self.sync_bytes) // self.environment.page_size)
        while True:
            with self.environment.reading() as transaction:
                keys = _keys(transaction, prefix, prefix, at_once)
            if not keys:
                return
            if prefix == self._journal:
                keys += filter(_is_chunk, [key.removeprefix(prefix) for key in keys])
            self.environment.write(partial(_delete, keys=keys))
            self.environment.release_pages()

    def _apply(self, transaction: lmdb.Transaction) -> None:
        deferred = set(filter(_is_chunk, self._journaled))
        for key in self._journaled:
            if (old := transaction.get(key)) is not None:
                transaction.put(self._journal + key, b"" if key in deferred else old, overwrite=False)
        _delete(transaction, [key for key, value in self.pending.items() if value is None and key not in deferred])
        transaction.cursor().putmulti([item for item in self.pending.items() if item[1] is not None])


class LmdbRecords:
    """An IndexRecords."""

    def __init__(self, writer: LmdbWriter, prefixes: IndexKeys, is_journaled: bool) -> None:
        self._writer, self._prefixes, self._is_journaled = writer, prefixes, is_journaled

    def keys(self) -> Iterator[list[bytes]]:
        self._writer.flush()
        prefix = start = self._prefixes.heads
        while True:
            with self._writer.environment.reading() as transaction:
                keys = _keys(transaction, prefix, start, _KEYS_AT_ONCE)
            if not keys:
                return
            yield [key[len(prefix) :] for key in keys]
            start = keys[-1] + b"\0"

    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        prefix = self._prefixes.heads
        if len(keys) >= MIN_KEYS:
            with self._writer.environment.reading() as transaction:
                # In a first load none of them is there, which one seek can tell.
                following = _keys(transaction, prefix, prefix + min(keys), 1)
            if not following or following[0] > prefix + max(keys):
                return list(map(self._writer.pending.get, map(prefix.__add__, keys)))
        return self._writer.get([prefix + key for key in keys])

    def chunks(self, wanted: Sequence[tuple[bytes, int]]) -> list[bytes | None]:
        return self._writer.get([self._chunk_key(chunk_id) for _, chunk_id in wanted])

    def new_ids(self, count: int) -> int:
        key = self._prefixes.next_id
        record = self._writer.pending.get(key) or self._writer.get([key])[0]
        if record is None:
            raise DamagedRecordError("the online store has lost a record. Run `fulmen doctor --rebuild`.")
        first: int = WORD.unpack(record)[0]
        self._writer.pending[key] = WORD.pack(first + count)
        return first

    def write(self, changes: Changes) -> None:
        prefix = self._prefixes.heads
        records: dict[bytes, bytes | None] = {self._chunk_key(chunk_id): None for _, chunk_id in changes.removed}
        records |= {self._chunk_key(chunk_id): chunk for _, chunk_id, chunk in changes.added}
        records |= {prefix + key: head for key, head in changes.heads}
        self._writer.put(records, self._is_journaled)

    def _chunk_key(self, chunk_id: int) -> bytes:
        return self._prefixes.chunks + CHUNK_ID.pack(chunk_id)


def _keys(transaction: lmdb.Transaction, prefix: bytes, start: bytes, limit: int) -> list[bytes]:
    """Those from `start` on that have the prefix. Passing a key maps pages of its value, so it stops early."""
    cursor = transaction.cursor()
    if not cursor.set_range(start):
        return []
    keys = map(bytes, islice(cursor.iternext(values=False), limit))
    return list(takewhile(lambda key: key.startswith(prefix), keys))


def _delete(transaction: lmdb.Transaction, keys: list[bytes]) -> None:
    for key in keys:
        transaction.delete(key)


class LmdbSnapshot:
    """A Reader inside a `with` block. A store that cannot be read gives Unavailable, not an exception."""

    __slots__ = ("_cache", "_environment", "_failure", "_files", "_transaction")

    def __init__(self, files: LmdbFiles) -> None:
        self._files = files
        self._transaction: lmdb.Transaction | None = None
        self._failure = "its snapshot is closed"

    def __enter__(self) -> Self:
        try:
            self._environment, self._cache = self._files.recent()
            transaction = self._transaction = self._environment.begin_read(self)
            if transaction.id() == self._environment.unmoved_snapshot:
                return self
            if transaction.get(MOVING_KEY) is None:
                self._environment.unmoved_snapshot = transaction.id()
            else:
                self.__exit__()
                self._environment, self._cache = self._files.current()
                self._transaction = self._environment.begin_read(self)
        except (lmdb.Error, StorageError) as error:
            self.__exit__()
            self._failure = str(error)
        return self

    def __exit__(self, *_: object) -> None:
        if self._transaction is not None:
            self._environment.end_read(self, self._transaction)
            self._transaction = None

    def read(self, fetches: Sequence[Fetch]) -> Sequence[History | Unavailable]:
        failure = self._failure
        if self._transaction is not None:
            try:
                get = self._transaction.get
                whole = self._answer_request(self._transaction, fetches) if type(fetches) is RequestFetches else None
                return [_answer(get, fetch, self._cache) for fetch in fetches] if whole is None else whole
            except lmdb.Error as error:
                failure = str(error)
        return [Unavailable(f"the online store cannot be read: {failure}")] * len(fetches)

    def _answer_request(self, transaction: lmdb.Transaction, fetches: RequestFetches) -> RequestHistories | None:
        """None if there is anything to explain, such as a missing index or a damaged record."""
        listed, get, version = fetches.listed, transaction.get, (self._environment.token, transaction.id())
        if (known := listed.last_read)[0] != version:
            known = listed.last_read = version, _request_keys(get, listed)
        if known[1] is None:
            return None
        (facts, wanted), head_prefixes, chunk_prefixes = known[1]
        heads = list(map(get, map(add, head_prefixes, _stored_keys(fetches.keys)), repeat(NO_HEAD)))
        read = partial(_read_chunks, get, listed.fetches, chunk_prefixes)
        try:
            return RequestHistories(facts, *find_chunks(heads, wanted, fetches.at, read, self._cache))
        except StorageError:
            return None


def _request_keys(get: Callable[..., Any], listed: FetchList) -> tuple[RequestRead, list[bytes], list[bytes]] | None:
    """Also gives what each fetch's keys of heads and of chunks start with."""
    found = _request_read(listed, *map(bytes, map(get, map(state_key, listed.sources), repeat(b""))))
    if found is None:
        return None
    prefixes = list(map(_index_keys, map(bytes, map(get, found[1], repeat(_NO_ROWS)))))
    return found[0], [keys.heads for keys in prefixes], [keys.chunks for keys in prefixes]


@lru_cache(maxsize=256)
def _request_read(listed: FetchList, *records: bytes) -> tuple[RequestRead, list[bytes]] | None:
    """Given the state of each source. Also gives the key under which each fetch's index has its prefix."""
    states = dict(zip(listed.sources, map(read_state, records), strict=True))
    spaces = {source: state.space for source, state in states.items() if state and not state.is_changing}
    if len(spaces) < len(states) or (shared := request_read(listed, states)) is None:
        return None
    return shared, [_index_key(spaces[fetch.lookup.source], fetch.lookup) for fetch in listed.fetches]


def _stored_keys(keys: list[bytes]) -> list[bytes]:
    return list(map(stored_key, keys)) if keys and max(map(len, keys)) > MAX_PLAIN_KEY_BYTES else keys


def _answer(get: Callable[..., Any], fetch: Fetch, cache: TileCache) -> History | Unavailable:
    index = fetch.lookup
    record = get(state_key(index.source))
    state = None if record is None else read_state(bytes(record))
    refused = refusal(state, fetch)
    if refused is not None:
        return refused
    assert state is not None
    prefixes, watermark = _index_keys(_rows_prefix(get, state.space, index)), state.applied.last_sequence
    if state.is_changing:
        get = partial(_journal_first, get, _journal_prefix(index.source))
    count = len(fetch.keys)
    heads = list(map(get, map(prefixes.heads.__add__, _stored_keys(fetch.keys)), repeat(NO_HEAD)))
    read = partial(_read_chunks, get, [fetch] * count, [prefixes.chunks] * count)
    try:
        chunks, spans, outlines = find_chunks(heads, wanted_of(fetch, watermark), 0, read, cache)
    except StorageError as error:
        return Unavailable(str(error))
    return History(chunks, spans, watermark, outlines, state.whole_since, *state.traits)


def _journal_first(get: Callable[..., Any], journal: bytes, key: bytes, default: bytes | None = None) -> Any:
    return get(journal + key) or get(key, default)


def _read_chunks(
    get: Callable[[bytes], Any], fetches: Sequence[Fetch], prefixes: Sequence[bytes], keys: list[int], ids: list[int]
) -> list[bytes]:
    """`fetches` and `prefixes` are by the number of a key."""
    try:
        chunks = list(map(get, map(add, map(prefixes.__getitem__, keys), map(CHUNK_ID.pack, ids))))
    except lmdb.Error as error:
        raise StorageError(f"the online store cannot be read: {error}") from error
    if not all(chunks):
        raise StorageError(lost_chunk(fetches[keys[list(map(bool, chunks)).index(False)]].lookup))
    return chunks


class LmdbStore:
    """An OnlineStore. It opens its file on first use, so one that is damaged can still be rebuilt."""

    def __init__(
        self, path: Path, map_size: int = INITIAL_MAP_SIZE, cache_bytes: int = 256 << 20, sync_bytes: int = 1280 << 20
    ) -> None:
        self._sync_bytes = sync_bytes
        self.path = path.absolute()
        self.files = LmdbFiles(self.path, map_size, cache_bytes)
        #: Of each source, the last removal that the cached tiles have come after.
        self._removed: dict[str, int] = {}

    @property
    def cache(self) -> TileCache:
        """Tiles of long histories. They are keyed by chunk ID, so none is ever out of date."""
        return self.files.recent()[1]

    def snapshot(self) -> AbstractContextManager[Reader]:
        """The store as it is now, whatever is ingested while the block runs."""
        return LmdbSnapshot(self.files)

    def state(self, source: str) -> SourceState | None:
        with self._explaining("read"):
            state = stored_state(self.files.current()[0], source) if self.files.exists() else None
            if state is not None and self._removed.setdefault(source, state.removed) != state.removed:
                # Rows may have been erased, so no tile of them may stay in memory.
                self._removed[source] = state.removed
                self.files.drop_cache()
            return state

    @contextmanager
    def writing(self, source: str) -> Iterator[SourceWriter]:
        with self._explaining("update"), self.files.writing(source) as environment:
            yield LmdbWriter(environment, source, self._sync_bytes)

    def catch_up(self, log: EventLog, sources: Iterable[Source], listing: Listing | None = None) -> None:
        catch_up(self, log, sources, listing)

    def rebuild(self, log: EventLog, sources: Iterable[Source]) -> None:
        """Into a new file, so nothing of the old one has to be sound, and no other source is kept."""
        with self._explaining("rebuild"), self.files.replacing() as environment:
            for source in sources:
                writer = LmdbWriter(environment, source.name, self._sync_bytes)
                rebuild(writer, log, source)
                trim_source(writer, log, source)

    def drop(self, source: str) -> None:
        if self.files.exists():
            with self._explaining("update"), self.files.writing(source) as environment:
                environment.write(partial(_delete, keys=[state_key(source)]))
                LmdbWriter(environment, source, self._sync_bytes).keep_only(None)

    def is_small(self) -> bool:
        with self._explaining("read"):
            return not self.files.exists() or self.files.current()[0].used_bytes() <= _SMALL_STORE_BYTES

    def scrub(self) -> None:
        if self.path.exists():
            with self._explaining("rewrite"), self.files.replacing() as environment:
                # A file that was lost in a crash is not copied, but its bytes have to go too.
                if self.files.exists():
                    _copy(self.files.current()[0], environment, transaction_bytes(self._sync_bytes))

    def flush(self, idle_seconds: float = 0) -> None:
        with self._explaining("flush"):
            self.files.flush(idle_seconds)

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except (lmdb.Error, OSError) as error:
            # LMDB calls a write that is cut short an input/output error.
            is_full = self.path.is_dir() and shutil.disk_usage(self.path).free < _NO_ROOM_BYTES
            cause = f"{error}. Its disk is full." if is_full else error
            raise StorageError(f"Cannot {action} the online store at {self.path}: {cause}") from error


def _copy(old: Environment, new: Environment, limit: int) -> None:
    """Record by record, since a page that is copied whole may keep deleted bytes in its unused part."""
    start = b""
    while records := _records_from(old, start, limit):
        new.write(lambda writing: writing.cursor().putmulti(records))
        start = records[-1][0] + b"\0"
        records.clear()
        old.release_pages()
        new.release_pages()


def _records_from(environment: Environment, start: bytes, limit: int) -> list[tuple[bytes, bytes]]:
    """As many as one transaction can write in `limit` bytes of memory."""
    records, size = [], 0
    with environment.reading() as transaction:
        cursor = transaction.cursor()
        for key, value in cursor.iternext() if cursor.set_range(start) else ():
            if key != MOVING_KEY:
                records.append((bytes(key), bytes(value)))
                size += 2 * (len(key) + len(value)) + _RECORD_OVERHEAD
            if size > limit:
                break
    return records
