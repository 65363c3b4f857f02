"""The folders that backfills work in. They hold copies of events, so those of a killed run must be found and removed.

A private folder has a lock file beside it. If that lock is free, its owner has died, and the folder can go.

Work that a later run may resume lies outside the project: beside the output, or in shared scratch space. Each such
folder has a record in the project's own scratch folder, by which an erase finds it. A running backfill locks its
record.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from shutil import rmtree

from filelock import FileLock, Timeout

from fulmen.errors import FulmenError, StorageError
from fulmen.platform.runtime.fs import Location, atomic_write
from fulmen.platform.settings import Settings

_FORMAT = 1
_SUFFIX = ".unfinished"
_NAME_DIGITS = 32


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


@contextmanager
def recorded(settings: Settings, folder: Location, sources: Collection[str]) -> Iterator[None]:
    """Records that a backfill of these sources works in the folder. The record stays for as long as the folder does."""
    record = scratch_of(settings) / (hashlib.sha256(os.fsencode(str(folder))).hexdigest()[:_NAME_DIGITS] + _SUFFIX)
    with ExitStack() as stack:
        try:
            # Nothing keeps two runs from sharing a folder in a bucket. The first one's lock then stands for both.
            with suppress(Timeout):
                stack.enter_context(_lock_of(record))
            _write(record, folder, {*sources, *(_read(record)[1] if record.exists() else ())})
        except OSError as error:
            raise StorageError(f"Cannot write to {record.parent}: {error}") from error
        stack.callback(_forget_if_gone, record, folder)
        yield


def remove_unfinished(settings: Settings, source: str) -> list[str]:
    """Removes the work of backfills that read the source. Returns a note on each folder that had to stay.

    The records stay, since a job on a cluster holds no lock here and may put more in its folder.
    """
    notes = []
    for record in sorted(scratch_of(settings).glob(f"*{_SUFFIX}")):
        try:
            folder, sources = _read(record)
            if source in sources:
                # A run that was started from another project folder holds only the folder's own claim.
                with _lock_of(record), claim_on(folder) if folder.is_folder() else nullcontext():
                    folder.remove_folder()
        except Timeout:
            notes.append(f"A running backfill has copies of {source} in {folder}. Erase again once it has ended.")
        except FileNotFoundError:
            continue  # Its backfill has just finished.
        except (OSError, FulmenError) as error:
            notes.append(f"An unfinished backfill may still have copies of {source} (see {record}). {error}")
    return notes


def claim_on(folder: Location) -> AbstractContextManager[object]:
    """The folder's own lock. Entering it raises Timeout if another process holds it. A bucket has no locks."""
    return FileLock(Path(folder.path, "lock"), blocking=False) if folder.url is None else nullcontext()


def _lock_of(record: Path) -> FileLock:
    return FileLock(record.with_suffix(".lock"), blocking=False, thread_local=False)


def _write(record: Path, folder: Location, sources: Collection[str]) -> None:
    content = {"format": _FORMAT, "path": folder.path, "url": folder.url, "sources": sorted(sources)}
    # The URL of a bucket may hold a password.
    with atomic_write(record, private=True) as file:
        file.write(json.dumps(content).encode())


def _read(record: Path) -> tuple[Location, list[str]]:
    try:
        content = json.loads(record.read_bytes())
        if content["format"] > _FORMAT:
            raise StorageError(f"{record} is from a newer Fulmen. Upgrade this one.")
        return Location(content["path"], content["url"]), content["sources"]
    except (KeyError, TypeError, ValueError):
        raise StorageError(f"{record} is damaged. Delete it.") from None


def _forget_if_gone(record: Path, folder: Location) -> None:
    with suppress(OSError, StorageError):
        if folder.is_gone():
            record.unlink()
            record.with_suffix(".lock").unlink()
