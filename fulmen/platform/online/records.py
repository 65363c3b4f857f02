"""One source's records in LMDB, for a writer that has the source to itself."""

import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, takewhile

import lmdb

from fulmen.planner.reader import Index
from fulmen.platform.online.environment import Environment
from fulmen.platform.online.heads import WORD
from fulmen.platform.online.layout import CHUNK_ID, IndexKeys, index_keys, space_prefix, state_key
from fulmen.platform.online.protocol import Changes
from fulmen.platform.online.state import State, read_state

#: LMDB keeps a transaction's pages in memory, so a large batch takes several. Its watermark comes in the last.
TRANSACTION_BYTES = 128 * 2**20

_TRANSACTIONS_IN_BUDGET = 10
_KEYS_AT_ONCE = 4096
#: Pages that were read count as this process's memory until they are released, and so do their neighbours.
_MAPPED_BYTES = 2**23


def transaction_bytes(sync_bytes: int) -> int:
    """The memory that one transaction may take: its records, and the pages that they change."""
    return min(TRANSACTION_BYTES, sync_bytes // _TRANSACTIONS_IN_BUDGET)


def stored_state(environment: Environment, source: str) -> State | None:
    with environment.reading() as transaction:
        record = transaction.get(state_key(source))
        return None if record is None else read_state(bytes(record))


class LmdbWriter:
    def __init__(self, environment: Environment, source: str, sync_bytes: int) -> None:
        self.environment, self._source = environment, source
        self.sync_bytes = sync_bytes
        #: None deletes a record.
        self.pending: dict[bytes, bytes | None] = {}
        self._pending_bytes = self._read_bytes = 0

    def state(self) -> State | None:
        return stored_state(self.environment, self._source)

    def put_state(self, state: State) -> None:
        record = state.to_bytes()
        self.pending[state_key(self._source)] = record + b" " * (-len(record) % WORD.size)

    def records(self, space: str, index: Index) -> "LmdbRecords":
        return LmdbRecords(self, index_keys(space, index))

    def put(self, records: dict[bytes, bytes | None]) -> None:
        """They take effect together."""
        self.pending |= records
        # A value is held here and in LMDB's pages, and however small it is, it may change a page of its own.
        self._pending_bytes += 2 * sum(map(len, filter(None, records.values())))
        self._pending_bytes += len(records) * self.environment.page_size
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
        return values

    def flush(self) -> None:
        if self.pending:
            self.environment.write(self._apply)
            self.pending, self._pending_bytes = {}, 0

    def keep_only(self, space: str | None) -> None:
        self.flush()
        prefix, kept = space_prefix(self._source), None if space is None else space_prefix(self._source, space)
        at_once = min(_KEYS_AT_ONCE, 1 + transaction_bytes(self.sync_bytes) // self.environment.page_size)
        while True:
            with self.environment.reading() as transaction:
                keys = _keys(transaction, prefix, prefix, at_once, end=kept)
                if kept is not None and not keys:
                    keys = _keys(transaction, prefix, kept + b"\xff" * 8, at_once)
            if not keys:
                return
            self.environment.write(partial(_delete, keys=keys))
            self.environment.release_pages()

    def _apply(self, transaction: lmdb.Transaction) -> None:
        _delete(transaction, [key for key, value in self.pending.items() if value is None])
        transaction.cursor().putmulti([item for item in self.pending.items() if item[1] is not None])


class LmdbRecords:
    def __init__(self, writer: LmdbWriter, prefixes: IndexKeys) -> None:
        self._writer, self._prefixes = writer, prefixes

    def keys(self) -> Iterator[list[bytes]]:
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
        with self._writer.environment.reading() as transaction:
            # In a first load none of them is there, which one seek can tell.
            following = _keys(transaction, prefix, prefix + min(keys, default=b""), 1)
        if not keys or not following or following[0] > prefix + max(keys):
            return [None] * len(keys)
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
        self._writer.put(records)

    def _chunk_key(self, chunk_id: int) -> bytes:
        return self._prefixes.chunks + CHUNK_ID.pack(chunk_id)


def _keys(
    transaction: lmdb.Transaction, prefix: bytes, start: bytes, most: int, end: bytes | None = None
) -> list[bytes]:
    """Those from `start` up to `end` that have the prefix. Passing a key maps pages of its value, so it stops early."""
    cursor = transaction.cursor()
    if not cursor.set_range(start):
        return []
    keys = map(bytes, islice(cursor.iternext(values=False), most))
    return list(takewhile(lambda key: key.startswith(prefix) and (end is None or key < end), keys))


def _delete(transaction: lmdb.Transaction, keys: list[bytes]) -> None:
    for key in keys:
        transaction.delete(key)
