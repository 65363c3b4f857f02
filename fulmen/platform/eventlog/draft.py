"""Files that are written but not yet listed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.platform.eventlog.folder import Folder
from fulmen.platform.eventlog.manifest import Manifest, Transaction
from fulmen.platform.eventlog.records import LogFile


class Draft:
    def __init__(self, folder: Folder, source: str, log_id: str, sweeps: int) -> None:
        self.folder, self.source = folder, source
        self._log_id, self._sweeps = log_id, sweeps
        self.unlisted: set[str] = set()
        self.kept: set[str] = set()

    def write(self, rows: pa.Table, time: str | None) -> LogFile:
        file = self.folder.write(self._log_id, self.source, rows, time)
        self.unlisted.add(file.path)
        return file

    def keep(self, manifest: Transaction, files: Iterable[LogFile]) -> None:
        """The last step of the transaction that lists them."""
        paths = {file.path for file in files}
        # A sweep counts itself before it deletes, and deletes under the lock that is held here.
        if manifest.head.sweeps != self._sweeps and not all(map(self.folder.exists, paths)):
            raise StorageError(
                f"Nothing of {self.source} was changed: its new files were cleared away before the commit, by an erase "
                "that met them or because they had waited for a day. Try again."
            )
        self.unlisted -= paths
        self.kept |= paths


@contextmanager
def drafting(manifest: Manifest, folder: Folder, source: str, begun: Transaction) -> Iterator[Draft]:
    """`begun` is any transaction from before the first file. What is not kept by the end is deleted."""
    draft = Draft(folder, source, begun.head.id, begun.head.sweeps)
    try:
        yield draft
    except StorageError:
        # A commit that fails may have held all the same, and only the next writer can be sure. Without this look,
        # each retry on a nearly full disk would fill it further.
        if draft.kept:
            with suppress(StorageError), manifest.transaction(write=True) as writing:
                draft.unlisted |= draft.kept - writing.paths()
        raise
    finally:
        folder.discard(draft.unlisted)


def unlisted_files(manifest: Manifest, folder: Folder) -> dict[str, float]:
    """When each was last written. They were replaced, or their writers were killed or are still at work."""
    found = folder.listing()
    with manifest.transaction() as reading:
        listed, mark = reading.paths(), f"{reading.head.id}-"
    return {
        path: (one.mtime_ns or 0) / 1e9
        for path, one in found.items()
        if path not in listed and one.base_name.startswith(mark)
    }


def orphans(manifest: Manifest, folder: Folder) -> dict[str, float]:
    """The unlisted files that the manifest has never listed, with when each was last written."""
    unlisted = unlisted_files(manifest, folder)
    with manifest.transaction() as reading:
        replaced = set(reading.replaced_paths())
    return {path: written for path, written in unlisted.items() if path not in replaced}


def missing_files(manifest: Manifest, folder: Folder) -> set[str]:
    """Those that are listed and not there. An unlisted file may then have the only copy of their rows."""
    with manifest.transaction() as reading:
        listed = reading.paths()
    if missing := folder.absent(listed):
        # Some may have been replaced and deleted meanwhile.
        with manifest.transaction() as reading:
            missing &= reading.paths()
    return missing


def sweep(manifest: Manifest, folder: Folder, paths: Iterable[str]) -> int:
    """Deletes those of some files that are still not listed. A writer that wanted one fails, and commits nothing."""
    doomed = set(paths)
    if not doomed:
        return 0
    with manifest.transaction(write=True) as writing:
        writing.set_head(sweeps=writing.head.sweeps + 1)
    with manifest.transaction(write=True) as writing:
        doomed -= writing.paths()
        folder.delete(doomed)
    return len(doomed)
