"""The embedded online store, in LMDB. Its records are:

format                                   the format version, as text
moving                                   present once another file is about to take this one's place
<source> a                               the source's state
<source> r <space> 00000000              the next chunk ID
<source> r <space> <index> c <chunk ID>  a chunk, which never changes
<source> r <space> <index> h <key>       a key's head
<source> u <space> <index> h <key>       in the journal: the head as it was at the watermark
<source> u <space> <index> c <chunk ID>  in the journal, and empty: the chunk is deleted once the watermark moves
"""

import hashlib
import json
import secrets
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from itertools import islice, repeat, takewhile
from operator import add, getitem
from pathlib import Path
from typing import Any, NamedTuple, Self

import lmdb
import numpy as np
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.planner.layout import CHUNK_WORDS, DamagedRecordError, Located, locate
from fulmen.planner.reader import (
    Fetch,
    FetchList,
    History,
    Index,
    Reader,
    RequestFetches,
    RequestHistories,
    SourceFacts,
    TileCache,
    Unavailable,
)
from fulmen.platform.eventlog.append import Listing
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.online.index import (
    ENTRY_BYTES,
    FIRST_TIME,
    HEAD_ENTRY_WORDS,
    ID,
    LAST_SEQUENCE,
    LAST_TIME,
    LONG_HISTORY_CHUNKS,
    MAX_PLAIN_KEY_BYTES,
    ONLY_TAIL_AT,
    TAIL_ID,
    WORD,
    choose,
    has_only_tail,
    outline,
    stored_key,
    tail,
)
from fulmen.platform.online.lmdb_files import INITIAL_MAP_SIZE, MOVING_KEY, Environment, LmdbFiles
from fulmen.platform.online.requests import facts_of, histories_of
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

#: With fewer keys, setting up the arrays costs more than a loop.
MIN_KEYS = 24
#: Copying a head of this many words costs less than finding out where it lies.
_SMALL_HEAD_WORDS = 256

_ABSENT = -1
_NO_HEAD = WORD.pack(_ABSENT)
_DIRECTORY = slice(WORD.size + LONG_HISTORY_CHUNKS * ENTRY_BYTES)
_INT64 = np.dtype(np.int64)
_NO_SPANS = np.empty((0, 2), _INT64)

#: Big-endian, so that new chunks go to the end of their index's.
CHUNK_ID = struct.Struct(">q")

_NAME_BYTES = 7
#: Where a record's key says whether it is a head or a chunk.
_KIND_AT = 3 * WORD.size - 1


class IndexKeys(NamedTuple):
    next_id: bytes
    heads: bytes
    chunks: bytes


@cache
def state_key(source: str) -> bytes:
    return _name_hash(source) + b"a"


def space_prefix(source: str, space: str = "") -> bytes:
    """With no space, what all of the source's spaces start with."""
    return _name_hash(source) + b"r" + bytes.fromhex(space)


@lru_cache(maxsize=1024)
def index_keys(space: str, index: Index) -> IndexKeys:
    prefix = space_prefix(index.source, space)
    start = prefix + _name_hash(*index.key)
    return IndexKeys(prefix + bytes(8), start + b"h", start + b"c")


def _twin(key: bytes, part: bytes) -> bytes:
    """The key of the same record among the rows (r) or in the journal (u)."""
    return key[:_NAME_BYTES] + part + key[_NAME_BYTES + 1 :]


def _is_chunk(key: bytes) -> bool:
    return key[_KIND_AT] == ord("c")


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
        self.environment, self._source = environment, source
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
        return LmdbRecords(self, index_keys(space, index), is_journaled)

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
            self.environment.write(self._apply)
            self.pending, self._journaled, self._pending_bytes = {}, set(), 0
        if self._may_have_journal:
            self._drop_journal()

    def keep_only(self, space: str | None) -> None:
        self.flush()
        self._drop_journal()
        self._delete_all(space_prefix(self._source), None if space is None else space_prefix(self._source, space))

    def _drop_journal(self) -> None:
        """Unless readers still need it. The chunks that it lists go with it."""
        state = stored_state(self.environment, self._source)
        if state is None or not state.is_changing:
            self._delete_all(_twin(space_prefix(self._source), b"u"))
            self._may_have_journal = False

    def _delete_all(self, prefix: bytes, kept: bytes | None = None) -> None:
        at_once = min(_KEYS_AT_ONCE, 1 + transaction_bytes(self.sync_bytes) // self.environment.page_size)
        while True:
            with self.environment.reading() as transaction:
                keys = _keys(transaction, prefix, prefix, at_once, end=kept)
                if kept is not None and not keys:
                    keys = _keys(transaction, prefix, kept + b"\xff" * 8, at_once)
            if not keys:
                return
            if prefix.endswith(b"u"):
                keys += [_twin(key, b"r") for key in keys if _is_chunk(key)]
            self.environment.write(partial(_delete, keys=keys))
            self.environment.release_pages()

    def _apply(self, transaction: lmdb.Transaction) -> None:
        deferred = set(filter(_is_chunk, self._journaled))
        for key in self._journaled:
            if (old := transaction.get(key)) is not None:
                transaction.put(_twin(key, b"u"), b"" if key in deferred else old, overwrite=False)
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
        # A random start keeps a new space from giving an old ID to other rows.
        first: int = 1 + secrets.randbits(62) if record is None else WORD.unpack(record)[0]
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


def _keys(
    transaction: lmdb.Transaction, prefix: bytes, start: bytes, limit: int, end: bytes | None = None
) -> list[bytes]:
    """Those from `start` up to `end` that have the prefix. Passing a key maps pages of its value, so it stops early."""
    cursor = transaction.cursor()
    if not cursor.set_range(start):
        return []
    keys = map(bytes, islice(cursor.iternext(values=False), limit))
    return list(takewhile(lambda key: key.startswith(prefix) and (end is None or key < end), keys))


def _delete(transaction: lmdb.Transaction, keys: list[bytes]) -> None:
    for key in keys:
        transaction.delete(key)


def read_in_bulk(
    get: Callable[..., Any], prefixes: IndexKeys, fetch: Fetch, watermark: int
) -> tuple[Located, NDArray[np.int64]] | None:
    """Reads many keys with no Python for each, since a ranking request has hundreds.

    Returns the chunks and each key's span among them, or None if some key needs `index.choose`.
    """
    if max(map(len, fetch.keys)) > MAX_PLAIN_KEY_BYTES:
        return None
    found = list(map(get, map(prefixes.heads.__add__, fetch.keys), repeat(_NO_HEAD)))
    if small := _small_tails(found):
        return small
    directories: list[Any] = list(map(getitem, found, repeat(_DIRECTORY)))
    sizes, odd_bytes = np.divmod(np.fromiter(map(len, directories), np.int64, len(found)), WORD.size)
    if odd_bytes.any() or not sizes.all():
        raise DamagedRecordError
    words = np.frombuffer(b"".join(directories), np.int64)
    starts = sizes.cumsum() - sizes
    only_tails, counts = np.flatnonzero(words[starts] == 0), words[starts].clip(0)
    if (sizes <= counts.clip(0, LONG_HISTORY_CHUNKS) * HEAD_ENTRY_WORDS).any():
        raise DamagedRecordError
    chosen = _last_chunks(found, counts, fetch, watermark) if fetch.with_previous and counts.max() > 1 else None
    if chosen is None and counts.max() <= LONG_HISTORY_CHUNKS:
        chosen = _overlapping_chunks(words, starts, counts, fetch, watermark)
    if chosen is None:
        return None
    owners, ids = chosen
    places = owners.searchsorted(only_tails)
    owners, ids = np.insert(owners, places, only_tails), np.insert(ids, places, TAIL_ID)

    is_tail = ids == TAIL_ID
    tail_starts = (WORD.size + counts[owners[is_tail]] * ENTRY_BYTES).tolist()
    with_tails = map(found.__getitem__, owners[is_tail].tolist())
    tails = locate(list(map(getitem, with_tails, map(slice, tail_starts, repeat(None)))))
    stored = list(map(get, map(prefixes.chunks.__add__, map(CHUNK_ID.pack, ids[~is_tail].tolist()))))
    if not all(stored):
        return None
    chunks, addresses = locate(stored), np.empty(len(ids), np.int64)
    addresses[is_tail], addresses[~is_tail] = tails.addresses, chunks.addresses
    bounds = owners.searchsorted(np.arange(len(found) + 1))
    return Located(addresses, (tails, chunks)), np.column_stack([bounds[:-1], bounds[1:]])


def _small_tails(heads: list[Any]) -> tuple[Located, NDArray[np.int64]] | None:
    """Copies the heads into one buffer, if they are small and sound and none has more than a tail."""
    sizes, odd_bytes = np.divmod(np.fromiter(map(len, heads), np.int64, len(heads)), WORD.size)
    ends, has_rows, tail_at = sizes.cumsum(), sizes > 1, ONLY_TAIL_AT // WORD.size
    if ends[-1] > _SMALL_HEAD_WORDS * len(heads) or odd_bytes.any() or not sizes.all():
        return None
    words, starts = np.frombuffer(b"".join(heads), np.int64), ends - sizes
    tails, tail_sizes = starts[has_rows] + tail_at, sizes[has_rows] - tail_at
    if (words[starts] != np.where(has_rows, 0, _ABSENT)).any() or (words[tails + CHUNK_WORDS] != tail_sizes).any():
        return None
    stops = has_rows.cumsum()
    return Located(words.ctypes.data + tails * WORD.size, words), np.column_stack([stops - has_rows, stops])


def _last_chunks(
    heads: list[Any], counts: NDArray[np.int64], fetch: Fetch, watermark: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
    """The keys that have rows, and the ID of the last chunk of each, if a table's fetch needs no other chunk."""
    owners = np.flatnonzero(counts)
    ends = WORD.size + counts[owners] * ENTRY_BYTES
    spans = map(slice, (ends - ENTRY_BYTES).tolist(), ends.tolist())
    joined = b"".join(map(getitem, map(heads.__getitem__, owners.tolist()), spans))
    if len(joined) != len(owners) * ENTRY_BYTES:
        raise DamagedRecordError
    last = np.frombuffer(joined, np.int64).reshape(-1, HEAD_ENTRY_WORDS)
    suffices = (last[:, FIRST_TIME] < np.array(fetch.since)[owners]) & (last[:, LAST_SEQUENCE] <= watermark)
    return (owners, last[:, ID]) if suffices.all() else None


def _overlapping_chunks(
    words: NDArray[np.int64], starts: NDArray[np.int64], counts: NDArray[np.int64], fetch: Fetch, watermark: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
    """The key and the ID of each chunk that the fetch needs. Each key's head begins at its start among the words."""
    owners = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    entries = starts[owners] + 1 + numbers * HEAD_ENTRY_WORDS
    since, until = np.array(fetch.since)[owners], np.array(fetch.until)[owners]
    first_times = words[entries + FIRST_TIME]
    if not fetch.with_previous:
        reaches = words[entries + LAST_TIME] >= since
    elif (words[entries + LAST_SEQUENCE] > watermark).any():
        return None
    else:
        reaches = (numbers == counts[owners] - 1) | (np.roll(first_times, -1) >= since)
    wanted = reaches & (first_times < until)
    return owners[wanted], words[entries[wanted] + ID]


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
            self._transaction = self._environment.begin_read(self)
            if self._transaction.get(MOVING_KEY) is not None:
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
                whole = _answer_request(get, fetches, self._cache) if type(fetches) is RequestFetches else None
                return whole or [_answer(get, fetch, self._cache) for fetch in fetches]
            except lmdb.Error as error:
                failure = str(error)
        return [Unavailable(f"the online store cannot be read: {failure}")] * len(fetches)


def _answer_request(get: Callable[..., Any], fetches: RequestFetches, cache: TileCache) -> RequestHistories | None:
    listed = fetches.listed
    found = _request_keys(listed, *map(bytes, map(get, map(state_key, listed.sources), repeat(b""))))
    if found is None or max(map(len, fetches.keys)) > MAX_PLAIN_KEY_BYTES:
        return None
    facts, heads, chunks = found

    def read(number: int, ids: list[int]) -> list[bytes]:
        return _read_chunks(get, listed.fetches[number].lookup, chunks[number], ids)

    return histories_of(fetches, facts, map(get, map(add, heads, fetches.keys)), read, cache)


@lru_cache(maxsize=256)
def _request_keys(listed: FetchList, *records: bytes) -> tuple[SourceFacts, list[bytes], list[bytes]] | None:
    """Given the state of each source: the facts, and for each fetch what its heads' and its chunks' keys start with."""
    states = dict(zip(listed.sources, map(read_state, records), strict=True))
    spaces = {source: state.space for source, state in states.items() if state and not state.is_changing}
    if len(spaces) < len(states) or (facts := facts_of(listed, states)) is None:
        return None
    prefixes = [index_keys(spaces[fetch.lookup.source], fetch.lookup) for fetch in listed.fetches]
    return facts, [own.heads for own in prefixes], [own.chunks for own in prefixes]


def _answer(get: Callable[[bytes], Any], fetch: Fetch, cache: TileCache) -> History | Unavailable:
    index = fetch.lookup
    record = get(state_key(index.source))
    state = None if record is None else read_state(bytes(record))
    refused = refusal(state, fetch)
    if refused is not None:
        return refused
    assert state is not None
    try:
        return _history(partial(_journal_first, get) if state.is_changing else get, fetch, state, cache)
    except DamagedRecordError as error:
        return Unavailable(str(error))


def _journal_first(get: Callable[..., Any], key: bytes, default: bytes | None = None) -> Any:
    return get(_twin(key, b"u")) or get(key, default)


def _history(get: Callable[[bytes], Any], fetch: Fetch, state: SourceState, cache: TileCache) -> History | Unavailable:
    index = fetch.lookup
    _, heads, chunks = prefixes = index_keys(state.space, index)
    watermark = state.applied.last_sequence
    if len(fetch.keys) >= MIN_KEYS and (bulk := read_in_bulk(get, prefixes, fetch, watermark)):
        return History(*bulk, watermark, {}, state.whole_since, *state.traits)

    pieces: list[memoryview] = []
    spans = []
    outlines = {}
    for number, key in enumerate(fetch.keys):
        start = len(pieces)
        head = get(heads + stored_key(key))
        if head is None:
            pass
        elif has_only_tail(head):
            # Most keys have only a tail, and the kernel that reads it cuts it by time anyway.
            pieces.append(head[ONLY_TAIL_AT:])
        else:
            ids, first = choose(head, fetch, number, watermark)
            if first is not None:
                outlines[number] = outline(head, first, watermark, partial(_read_chunks, get, index, chunks), cache)
            for chunk_id in ids:
                piece = tail(head) if chunk_id == TAIL_ID else get(chunks + CHUNK_ID.pack(chunk_id))
                if piece is None:
                    return Unavailable(lost_chunk(index))
                pieces.append(piece)
        spans.append((start, len(pieces)))
    bounds = np.array(spans, _INT64) if spans else _NO_SPANS
    return History(locate(pieces), bounds, watermark, outlines, state.whole_since, *state.traits)


def _read_chunks(get: Callable[[bytes], Any], index: Index, prefix: bytes, ids: list[int]) -> list[bytes]:
    try:
        chunks = [get(prefix + CHUNK_ID.pack(chunk_id)) for chunk_id in ids]
    except lmdb.Error as error:
        raise StorageError(f"the online store cannot be read: {error}") from error
    if not all(chunks):
        raise StorageError(lost_chunk(index))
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
        if self.files.exists():
            with self._explaining("rewrite"), self.files.replacing() as environment:
                _copy(self.files.current()[0], environment, transaction_bytes(self._sync_bytes))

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
