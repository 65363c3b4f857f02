"""Clears what an erase leaves: bytes in LMDB's free pages, replaced chunks in Redis, and rows in large log files.

That visits the whole store, so only a small one is scrubbed by the erase itself. For a larger one the erase leaves a
mark in `data_dir`, and starts a process that outlives it. The mark goes only once a scrub that began after it has
ended. If the process is killed, the next ingest, engine, server or `doctor` finds the mark and starts another.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fulmen.errors import StorageError
from fulmen.platform.eventlog.erasure import remove_traces
from fulmen.platform.runtime.fs import atomic_write
from fulmen.platform.runtime.process import Channel, start_detached
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores

#: The process waits this long, so that erases in a row share one scrub and do not wait for it.
DELAY_SECONDS = 10
#: The longest that the process is taken to need until it holds the lock.
_LOADING_SECONDS = 30


def scrub_after_erase(stores: Stores) -> None:
    """The online store must have caught up with the erase."""
    with _folder(stores.settings) as folder:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / f"due-{secrets.token_hex(8)}"):
            pass
    if stores.online.is_small():
        scrub(stores)
    else:
        resume_scrub(stores)


def scrub(stores: Stores) -> None:
    with _folder(stores.settings) as folder:
        marks = list(folder.glob("due-*"))
    remove_traces(stores.log, stores.catch_up, rewrite=True)
    for name in stores.log.all_contents():
        with stores.online.writing(name) as writer:
            # A rebuild that was killed may have left a partial copy of the source behind.
            if (state := writer.state()) is not None:
                writer.keep_only(state.space)
    stores.online.scrub()
    with _folder(stores.settings):
        for mark in marks:
            mark.unlink(missing_ok=True)


def is_scrub_due(stores: Stores) -> bool:
    with _folder(stores.settings) as folder:
        return any(folder.glob("due-*"))


def resume_scrub(stores: Stores) -> bool:
    """Whether a scrub is due. If so, it sees to it that a process is at work."""
    if not is_scrub_due(stores):
        return False
    with _folder(stores.settings) as folder, suppress(Timeout), FileLock(folder / "lock", timeout=0):
        if not _is_loading(folder / "pid"):
            process = start_detached(f"{__name__}:_scrub_later", stores.settings, DELAY_SECONDS, log=folder / "log")
            (folder / "pid").write_text(str(process.pid))
    return True


def _is_loading(pid_file: Path) -> bool:
    import psutil

    with suppress(FileNotFoundError, ValueError, psutil.Error):
        is_recent = abs(time.time() - pid_file.stat().st_mtime) < _LOADING_SECONDS
        return is_recent and psutil.Process(int(pid_file.read_text())).status() != psutil.STATUS_ZOMBIE
    return False


def _scrub_later(_: Channel, settings: Settings, delay: float) -> None:
    with _folder(settings) as folder:
        # An erase that finds the lock held starts no process, so its mark is looked for once the lock is free.
        while any(folder.glob("due-*")):
            with FileLock(folder / "lock"):
                (folder / "pid").unlink(missing_ok=True)
                time.sleep(delay)
                if any(folder.glob("due-*")):
                    scrub(Stores(settings))


@contextmanager
def _folder(settings: Settings) -> Iterator[Path]:
    folder = settings.data_dir / "scrub"
    try:
        yield folder
    except OSError as error:
        raise StorageError(f"Cannot record in {folder} that the online store is to be scrubbed: {error}") from error
