"""Local folders that last for one run. Each has a lock, so that the next run can remove one whose owner was killed."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from fulmen.errors import StorageError
from fulmen.jobs.backfill.space.locations import Location
from fulmen.jobs.backfill.space.shelf import Shelf
from fulmen.platform.scratch import SCRATCH_FOLDER, remove_abandoned, remove_folder
from fulmen.platform.settings import Settings


def scratch_of(settings: Settings) -> Path:
    return settings.data_dir / SCRATCH_FOLDER


@contextmanager
def private_folder(parent: Path, name: str | None = None) -> Iterator[Path]:
    folder = parent / (name or uuid.uuid4().hex)
    lock = FileLock(folder.with_suffix(".lock"), thread_local=False)
    try:
        lock.acquire()
        folder.mkdir()
    except OSError as error:
        raise StorageError(f"Cannot write to {parent}: {error}") from error
    remove_abandoned(parent)
    try:
        yield folder
    finally:
        remove_folder(folder)
        lock.release()


class _PrivateShelf(Shelf):
    def __init__(self, parent: Path, memory_bytes: int, stack: ExitStack) -> None:
        super().__init__(Location(str(parent / uuid.uuid4().hex)), memory_bytes)
        self._parent, self._stack, self._making, self._is_made = parent, stack, threading.Lock(), False

    def _open(self, place: Location) -> pa.NativeFile:
        """Mapped, which saves a copy. A table that is read from it keeps the file's content, deleted or not."""
        return pa.memory_map(place.path)

    @contextmanager
    def _writing(self, name: str) -> Iterator[pa.NativeFile]:
        with self._making:
            if not self._is_made:
                self._stack.enter_context(private_folder(self._parent, self.folder.name))
                self._is_made = True
        with super()._writing(name) as stream:
            yield stream


@contextmanager
def private_shelf(parent: Path, memory_bytes: int) -> Iterator[Shelf]:
    """It makes a folder only once it has to."""
    with ExitStack() as stack:
        yield _PrivateShelf(parent, memory_bytes, stack)
