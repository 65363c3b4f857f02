"""The online store's folder: the LMDB file that `current` names, its replacement by a new one, and the writers' locks.

LMDB keeps deleted bytes in its free pages and never shrinks, so erasing and rebuilding both make a new file.
"""

import os
import shutil
import threading
import time
import uuid
import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import lmdb

from fulmen.errors import StorageError
from fulmen.planner.cache import SummaryCache
from fulmen.platform.online.environment import Environment, open_environment
from fulmen.platform.online.layout import MOVING_KEY
from fulmen.platform.online.state import REMEDY
from fulmen.platform.syncing import sync_folder

_POINTER = "current"
#: Sources share this many locks, so that there is a known set to take when all must wait.
_LOCKS = 16
_LOCK_POLL_SECONDS = 0.004
_FILE_CHECK_SECONDS = 1.0


class Files:
    def __init__(self, path: Path, map_size: int, cache_bytes: int) -> None:
        self.path, self._map_size, self._cache_bytes = path, map_size, cache_bytes
        self._reset()
        _instances.add(self)

    def _reset(self) -> None:
        self._open: tuple[Environment, SummaryCache] | None = None
        self._check_at = 0.0
        # The file locks poll, so threads queue here.
        self._turns = [threading.Lock() for _ in range(_LOCKS)]

    def recent(self) -> tuple[Environment, SummaryCache]:
        # Deleted files stay readable, so a server would otherwise go on answering from a folder that is gone.
        opened = self._open
        return self.current() if opened is None or time.monotonic() > self._check_at else opened

    def current(self) -> tuple[Environment, SummaryCache]:
        """Each file has a cache of its own, so that the summaries of erased rows go with it."""
        try:
            environment = self._find()
        except StorageError:
            self._open = None
            raise
        opened = self._open
        if opened is None or opened[0] is not environment:
            self._open = opened = environment, SummaryCache(self._cache_bytes)
        self._check_at = time.monotonic() + _FILE_CHECK_SECONDS
        return opened

    def exists(self) -> bool:
        return (self.path / _POINTER).exists()

    @contextmanager
    def writing(self, source: str) -> Iterator[Environment]:
        if not self.exists():
            with self._locked(*range(_LOCKS)):
                if not self.exists():
                    self._point_to(self._create())
        with self._locked(zlib.crc32(source.encode()) % _LOCKS):
            yield self.current()[0]

    @contextmanager
    def replacing(self) -> Iterator[Environment]:
        """An empty file, which takes the present one's place if the block ends well. Writers wait, readers do not."""
        with self._locked(*range(_LOCKS)):
            try:
                environment = self._create()
                yield environment
                # Readers of the old file then look at the pointer every time, so none misses a later write. If that
                # file is too damaged to take the mark, they move within a second.
                with suppress(StorageError, lmdb.CorruptedError, lmdb.PageNotFoundError):
                    self._find().write(lambda transaction: transaction.put(MOVING_KEY, b"1"))
                self._point_to(environment)
            finally:
                self._delete_others()
            self.current()

    def _find(self) -> Environment:
        name = self._name()
        while True:
            if name is None:
                raise StorageError(f"There is no online store at {self.path}. {REMEDY}")
            try:
                return open_environment(self.path / name, self._map_size)
            except StorageError:
                # It may have been replaced since the pointer was read.
                if name == (name := self._name()):
                    raise

    def _name(self) -> str | None:
        try:
            return (self.path / _POINTER).read_bytes().decode("ascii", "replace").strip().replace("\0", "")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StorageError(f"Cannot read the online store at {self.path}: {error}") from error

    def _create(self) -> Environment:
        self._delete_others()
        folder = self.path / f"store-{uuid.uuid4().hex[:16]}"
        folder.mkdir()
        return open_environment(folder, self._map_size, create=True)

    def _point_to(self, environment: Environment) -> None:
        environment.sync()
        sync_folder(environment.path)
        draft = self.path / f"{_POINTER}.new"
        with draft.open("w") as file:
            file.write(environment.path.name)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / _POINTER)
        sync_folder(self.path)

    def _delete_others(self) -> None:
        name = self._name()
        for folder in list(self.path.glob("store-*")):
            if folder.name != name:
                # Moved first, or a process that is opening it just now could make new files in it.
                shutil.rmtree(folder.rename(folder.with_name(f"store-{uuid.uuid4().hex}")))

    @contextmanager
    def _locked(self, *numbers: int) -> Iterator[None]:
        """The system frees the locks of a process that dies."""
        from filelock import FileLock

        with ExitStack() as held:
            for number in numbers:
                held.enter_context(self._turns[number])
                held.enter_context(
                    FileLock(self.path / "locks" / str(number)).acquire(poll_interval=_LOCK_POLL_SECONDS)
                )
            yield


_instances: weakref.WeakSet[Files] = weakref.WeakSet()


def _reset_all() -> None:
    """A forked child opens each store anew, and has none of the threads that held its locks."""
    for files in _instances:
        files._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
