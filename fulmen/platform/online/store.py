"""The embedded online store."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import lmdb

from fulmen.errors import StorageError
from fulmen.planner.cache import SummaryCache
from fulmen.planner.reader import Reader
from fulmen.platform.eventlog import EventLog
from fulmen.platform.online import levelling
from fulmen.platform.online.environment import INITIAL_MAP_SIZE, Environment
from fulmen.platform.online.files import Files
from fulmen.platform.online.layout import MOVING_KEY
from fulmen.platform.online.protocol import Writer
from fulmen.platform.online.records import LmdbWriter, stored_state, transaction_bytes
from fulmen.platform.online.snapshot import Snapshot
from fulmen.platform.online.state import State
from fulmen.platform.source import Source

_NO_ROOM_BYTES = 2**20
#: What Python's objects for a key and a value take.
_RECORD_OVERHEAD = 160


class LmdbStore:
    """An OnlineStore. It opens its file on first use, so one that is damaged can still be rebuilt."""

    def __init__(
        self, path: Path, map_size: int = INITIAL_MAP_SIZE, cache_bytes: int = 256 << 20, sync_bytes: int = 1280 << 20
    ) -> None:
        self._sync_bytes = sync_bytes
        self.path = path.absolute()
        self.files = Files(self.path, map_size, cache_bytes)

    @property
    def cache(self) -> SummaryCache:
        """Summaries of long histories. They are keyed by chunk ID, so none is ever out of date."""
        return self.files.recent()[1]

    def snapshot(self) -> AbstractContextManager[Reader]:
        """The store as it is now, whatever is ingested while the block runs."""
        return Snapshot(self.files)

    def state(self, source: str) -> State | None:
        with self._explaining("read"):
            return stored_state(self.files.current()[0], source) if self.files.exists() else None

    @contextmanager
    def writing(self, source: str) -> Iterator[Writer]:
        with self._explaining("update"), self.files.writing(source) as environment:
            yield LmdbWriter(environment, source, self._sync_bytes)

    def catch_up(self, log: EventLog, sources: Iterable[Source]) -> None:
        levelling.catch_up(self, log, sources)

    def rebuild(self, log: EventLog, sources: Iterable[Source]) -> None:
        """Into a new file, so nothing of the old one has to be sound, and no other source is kept."""
        with self._explaining("rebuild"), self.files.replacing() as environment:
            for source in sources:
                levelling.rebuild(LmdbWriter(environment, source.name, self._sync_bytes), log, source)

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
