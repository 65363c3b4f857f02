"""The folders that backfills work in. Each has a lock, so that one whose owner was killed can be told and removed."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree

from filelock import FileLock

from fulmen.errors import StorageError
from fulmen.platform.settings import Settings


def scratch_of(settings: Settings) -> Path:
    return settings.data_dir / "scratch"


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


def remove_abandoned(parent: Path) -> None:
    for folder in parent.glob("*"):
        if folder.is_dir():
            with suppress(OSError), FileLock(folder.with_suffix(".lock"), blocking=False):
                remove_folder(folder)


def remove_folder(folder: Path) -> None:
    rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
