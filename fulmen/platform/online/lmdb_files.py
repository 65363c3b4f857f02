"""The embedded store's folder: the LMDB file that `current` names, its replacement, and the writers' locks.

A process has one LMDB environment for each file, with a map that grows while threads read. LMDB keeps deleted bytes in
its free pages and never shrinks, so scrubbing and rebuilding both make a new file.

The event log is the truth, so a process that stores many small batches does not flush them (`deferring_flushes`). A
kill loses nothing, since the system has the pages. A crash of the machine may leave any mix of old and new ones, so:

1. Before an unflushed commit, a durable marker beside the file names this boot of the machine.
2. Whoever flushes the file removes the marker. Both steps hold LMDB's write lock, so no commit comes between.
3. A file whose marker names another boot is never opened. It counts as deleted, and is built anew from the log.
"""

import fcntl
import hashlib
import os
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from io import FileIO
from pathlib import Path

import lmdb

from fulmen.errors import StorageError
from fulmen.planner.reader import TileCache
from fulmen.platform.online.index import ONLINE_FORMAT, READABLE_FORMATS
from fulmen.platform.online.store import REMEDY
from fulmen.platform.runtime.fs import atomic_write, sync_folder
from fulmen.platform.runtime.threads import wait_until

#: Address space, not memory or disk. Large, because growing it makes a write start again.
INITIAL_MAP_SIZE = 16 * 2**30

FORMAT_KEY = b"format"
MOVING_KEY = b"moving"

_DATA_FILE = "data.mdb"
_GROWTH = 4
_MAX_READERS = 4096
_RESIZE_WAIT_SECONDS = 30

_POINTER = "current"
_FILE_CHECK_SECONDS = 1.0

_MARKER = "unflushed"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_FileId = tuple[int, int]

#: A writer finds its file anew for each batch, and joining paths would take most of that time.
_joined = lru_cache(maxsize=64)(Path.joinpath)

_defers_flushes = False


@contextmanager
def deferring_flushes() -> Iterator[None]:
    """For the whole process, and the files that it opens in the block. Its background tasks flush them in a pause."""
    global _defers_flushes
    before, _defers_flushes = _defers_flushes, _boot_id() is not None
    try:
        yield
    finally:
        _defers_flushes = before


@cache
def _boot_id() -> bytes | None:
    try:
        return _BOOT_ID.read_bytes().strip() or None
    except OSError:
        return None


class Environment:
    def __init__(self, path: Path, map_size: int) -> None:
        self.path = path
        #: Stands for this environment where a reference to it would keep its file open.
        self.token = object()
        #: The ID of the last snapshot that was found not to have `MOVING_KEY`.
        self.unmoved_snapshot: int | None = None
        self._marker, self._marked_at = path / _MARKER, 0
        # LMDB takes this choice only when it opens a file.
        self._commits_flush = not _defers_flushes
        # The log is the truth, so a power cut may cost the last commit (metasync) but not the store's integrity.
        self._lmdb = lmdb.open(
            str(path),
            map_size=map_size,
            max_readers=_MAX_READERS,
            # A spare transaction keeps its reader's slot, which a forked child would take from under its parent.
            max_spare_txns=0,
            sync=self._commits_flush,
            metasync=False,
            readahead=False,
            create=False,
            mode=0o755,
        )
        pages = self._lmdb.stat()
        self.page_size = pages["psize"]
        # Reading a mapped page past the end of its file would kill the process.
        in_use = pages["branch_pages"] + pages["leaf_pages"] + pages["overflow_pages"]
        if (path / _DATA_FILE).stat().st_size < in_use * self.page_size:
            self._lmdb.close()
            raise lmdb.CorruptedError("its file is cut short")
        self._readers: set[object] = set()
        self._resizing = False
        # Held to write and to resize.
        self._lock = threading.Lock()
        try:
            self._check_format()
        except BaseException:
            # The error's traceback would keep the file open, and LMDB refuses to open it twice in one process.
            self._lmdb.close()
            raise

    def begin_read(self, reader: object) -> lmdb.Transaction:
        """The map stays where it is until `end_read(reader)`."""
        while True:
            # A reader announces itself and then looks for a resize, and a resize does the reverse, so one of them
            # always sees the other and reading takes no lock.
            self._readers.add(reader)
            try:
                if not self._resizing:
                    return self._lmdb.begin(buffers=True)
            except lmdb.MapResizedError:
                pass
            except lmdb.ReadersFullError:
                if not self._lmdb.reader_check():
                    self._readers.discard(reader)
                    raise
            except BaseException:
                self._readers.discard(reader)
                raise
            self._readers.discard(reader)
            with self._lock:
                self._adopt_size()

    def end_read(self, reader: object, transaction: lmdb.Transaction) -> None:
        transaction.abort()
        self._readers.discard(reader)

    @contextmanager
    def reading(self) -> Iterator[lmdb.Transaction]:
        reader = object()
        transaction = self.begin_read(reader)
        try:
            yield transaction
        finally:
            self.end_read(reader, transaction)

    def used_bytes(self) -> int:
        return int((self._lmdb.info()["last_pgno"] + 1) * self.page_size)

    def write(self, change: Callable[[lmdb.Transaction], object]) -> None:
        """Runs `change` in one transaction, and again from the start if the map had to grow."""

        def mark_and_change(transaction: lmdb.Transaction) -> None:
            self._mark()
            change(transaction)

        self._transact(change if self._commits_flush else mark_and_change)
        if (self._commits_flush or not _defers_flushes) and self._marker.exists():
            self.flush()

    def reclaim_pages(self) -> None:
        """LMDB uses the pages that a commit has freed only after the next one, so this makes a very small one.

        Without it, the file keeps room for the pages of two batches and not of one.
        """
        self.write(lambda writing: writing.put(FORMAT_KEY, writing.get(FORMAT_KEY, b"")))

    def flush(self) -> None:
        """Makes the commits of all processes durable."""

        def unmark(_: lmdb.Transaction) -> None:
            self._lmdb.sync(True)
            # A rebuild may have deleted the whole folder.
            with suppress(FileNotFoundError):
                self._marker.unlink()
                sync_folder(self.path)

        # Most pages are written before the lock is taken, so that writers hardly wait.
        self._lmdb.sync(True)
        self._transact(unmark)

    def _mark(self) -> None:
        try:
            marked_at = self._marker.stat().st_ctime_ns
        except FileNotFoundError:
            with atomic_write(self._marker) as file:
                file.write(_boot_id() or b"")
            self._marked_at = self._marker.stat().st_ctime_ns
        else:
            if marked_at != self._marked_at:
                # The process that wrote it may have been killed before its name was durable.
                sync_folder(self.path)
                self._marked_at = marked_at

    def _transact(self, change: Callable[[lmdb.Transaction], object]) -> None:
        with self._lock:
            # The slot of a killed reader would keep old pages from being used again.
            self._lmdb.reader_check()
            while True:
                try:
                    with self._lmdb.begin(write=True) as transaction:
                        change(transaction)
                    return
                except lmdb.MapResizedError:
                    self._adopt_size()
                except lmdb.MapFullError:
                    self._resize(self._lmdb.info()["map_size"] * _GROWTH)

    def release_pages(self) -> None:
        """Maps the file anew, unless someone is reading, so that the pages read so far leave this process's memory."""
        with self._lock:
            self._resizing = True
            try:
                if not self._readers:
                    self._lmdb.set_mapsize(self._lmdb.info()["map_size"])
            finally:
                self._resizing = False

    def close_inherited(self) -> bool:
        """In a forked child, closes the parent's handle. False if it was in use, and so has to be shared.

        Closing it would then end the parent's transactions, whose slots are in memory that both processes map.
        """
        is_in_use = bool(self._readers) or self._lock.locked()
        self._lock, self._resizing = threading.Lock(), False
        if not is_in_use:
            self._lmdb.close()
        return not is_in_use

    def _adopt_size(self) -> None:
        """Follows another process that has written past the end of this one's map."""
        used = self.used_bytes()
        if used > self._lmdb.info()["map_size"]:
            self._resize(used * _GROWTH)

    def _resize(self, size: int) -> None:
        self._resizing = True
        try:
            if not wait_until(lambda: not self._readers, _RESIZE_WAIT_SECONDS, interval=0.001):
                raise StorageError(f"The online store at {self.path} cannot grow while a snapshot stays open.")
            self._lmdb.set_mapsize(size)
        finally:
            self._resizing = False

    def _check_format(self) -> None:
        with self.reading() as transaction:
            stamp = bytes(transaction.get(FORMAT_KEY, b""))
        if stamp in (b"", *READABLE_FORMATS[:-1]):
            self.write(lambda writing: writing.put(FORMAT_KEY, READABLE_FORMATS[-1]))
        elif stamp not in READABLE_FORMATS:
            raise StorageError(
                f"The online store at {self.path} has format {stamp.decode(errors='replace')}, and this Fulmen reads "
                f"{ONLINE_FORMAT}. Upgrade Fulmen, or build it anew with `fulmen doctor --rebuild`."
            )


# By file and not by path: LMDB's locks belong to the file, and a path may come to name a new one.
_open: weakref.WeakValueDictionary[_FileId | None, Environment] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def _close_inherited() -> None:
    """LMDB protects a reader's pages only while the process that opened the file lives, so a child opens its own."""
    global _opening
    _opening = threading.Lock()
    for file_id, environment in list(_open.items()):
        if environment.close_inherited():
            del _open[file_id]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def open_environment(path: Path, map_size: int, *, create: bool = False) -> Environment:
    with _opening:
        file_id = _file_id(path)
        if file_id is None and not create:
            raise StorageError(f"The online store at {path} has lost its file. Run `fulmen doctor --rebuild`.")
        with suppress(KeyError):
            return _open[file_id]
        try:
            environment = Environment(path, map_size)
        except lmdb.LockError as error:
            raise StorageError(
                f"Cannot open the online store at {path}: a process in another container has it open under the same "
                f"process ID ({os.getpid()}), and LMDB tells its readers apart by that. The store is sound. Give the "
                "containers one PID namespace (`docker run --pid=container:NAME`, or `shareProcessNamespace` in a "
                "pod), or move the online store to Redis with `online_url`."
            ) from error
        except (lmdb.Error, OSError) as error:
            raise StorageError(
                f"Cannot open the online store at {path}: {error}. "
                "If it is damaged, `fulmen doctor --rebuild` builds it anew from the event log."
            ) from error
        _open[_file_id(path)] = environment
        return environment


def _file_id(path: Path) -> _FileId | None:
    try:
        status = _joined(path, _DATA_FILE).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class LmdbFiles:
    def __init__(self, path: Path, map_size: int, cache_bytes: int) -> None:
        self.path, self._map_size, self._cache_bytes = path, map_size, cache_bytes
        self._pointer, self._locks = path / _POINTER, f"{path}/locks/"
        self._reset()
        _instances.add(self)

    def _reset(self) -> None:
        self._open: tuple[Environment, TileCache] | None = None
        self._check_at = 0.0

    def recent(self) -> tuple[Environment, TileCache]:
        # Deleted files stay readable, so a server would otherwise go on answering from a folder that is gone.
        opened = self._open
        return self.current() if opened is None or time.monotonic() > self._check_at else opened

    def current(self) -> tuple[Environment, TileCache]:
        """Each file has a cache of its own, so that the tiles of erased rows go with it."""
        try:
            environment = self._find()
        except StorageError:
            self._open = None
            raise
        opened = self._open
        if opened is None or opened[0] is not environment:
            self._open = opened = environment, TileCache(self._cache_bytes)
        self._check_at = time.monotonic() + _FILE_CHECK_SECONDS
        return opened

    def drop_cache(self) -> None:
        self._open = self.current()[0], TileCache(self._cache_bytes)

    def exists(self) -> bool:
        name = self._name()
        return name is not None and not self._has_crashed(name)

    def flush(self, idle_seconds: float) -> None:
        """If there are unflushed commits, and there has been none for so long."""
        if (name := self._name()) is None or not (self.path / name / _MARKER).exists() or self._has_crashed(name):
            return
        # A rebuild may delete the file meanwhile.
        with suppress(FileNotFoundError):
            if abs(time.time() - (self.path / name / _DATA_FILE).stat().st_mtime) >= idle_seconds:
                self.current()[0].flush()

    @contextmanager
    def writing(self, source: str) -> Iterator[Environment]:
        if not self.exists():
            with self._locked(None):
                if not self.exists():
                    self._point_to(self._create())
                    # There may be a file that was lost in a crash.
                    self._delete_others()
        with self._locked(source):
            yield self.current()[0]

    @contextmanager
    def replacing(self) -> Iterator[Environment]:
        """An empty file, which takes the present one's place if the block ends well. Writers wait, readers do not."""
        with self._locked(None):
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
            if self._has_crashed(name):
                raise StorageError(f"The machine stopped before the online store at {self.path} was flushed. {REMEDY}")
            try:
                return open_environment(_joined(self.path, name), self._map_size)
            except StorageError:
                # It may have been replaced since the pointer was read.
                if name == (name := self._name()):
                    raise

    def _has_crashed(self, name: str) -> bool:
        """Whether the file had unflushed commits when its machine stopped."""
        try:
            with FileIO(_joined(self.path, name, _MARKER)) as marker:
                return marker.readall() != _boot_id()
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise StorageError(f"Cannot read the online store at {self.path}: {error}") from error

    def _name(self) -> str | None:
        try:
            with FileIO(self._pointer) as file:
                return file.readall().decode("ascii", "replace").strip().replace("\0", "")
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
        environment.flush()
        sync_folder(environment.path)
        with atomic_write(self._pointer) as file:
            file.write(environment.path.name.encode())

    def _delete_others(self) -> None:
        name = self._name()
        for folder in list(self.path.glob("store-*")):
            if folder.name != name:
                # Moved first, or a process that is opening it just now could make new files in it.
                shutil.rmtree(folder.rename(folder.with_name(f"store-{uuid.uuid4().hex}")))

    @contextmanager
    def _locked(self, source: str | None) -> Iterator[None]:
        """Shuts out the other writers of a source, or with None all writers."""
        held = [] if source is None else [self._lock(_lock_name(source), fcntl.LOCK_EX)]
        try:
            # Writers of several sources may overlap for ever, so none enters while one waits for them all.
            held.append(self._lock("entry", fcntl.LOCK_EX))
            held.insert(0, self._lock("all", fcntl.LOCK_EX if source is None else fcntl.LOCK_SH))
            _unlock(held.pop())
            yield
        finally:
            for descriptor in held:
                _unlock(descriptor)

    def _lock(self, name: str, mode: int) -> int:
        """It also holds among threads. The system frees the locks of a process that dies."""
        try:
            descriptor = os.open(self._locks + name, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            Path(self._locks).mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._locks + name, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, mode)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor


@cache
def _lock_name(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def _unlock(descriptor: int) -> None:
    # Closing it would not be enough if the process has forked meanwhile.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


_instances: weakref.WeakSet[LmdbFiles] = weakref.WeakSet()


def _reset_all() -> None:
    """A forked child opens each store anew, with a cache of its own."""
    for files in _instances:
        files._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
