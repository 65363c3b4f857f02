"""Files that have been written for a change to the log, and wait for its commit."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import pyarrow as pa

from fulmen.errors import FulmenError, StorageError
from fulmen.platform.eventlog.files import LogFile, LogFolder, write_ahead_file
from fulmen.platform.eventlog.manifest import LogManifest, ManifestTransaction


class PendingFiles:
    """The files of one change to a source, until its commit. Those not kept are deleted when the `with` block ends."""

    def __init__(self, manifest: LogManifest, folder: LogFolder, source: str, begun: ManifestTransaction) -> None:
        """`begun` is any transaction from before the first file is written."""
        self.folder = folder
        self._manifest, self._source, self._head = manifest, source, begun.head
        self._unlisted: set[str] = set()
        self._kept: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, FulmenError) and self._kept:
            # A commit that reports a failure may have succeeded, and only the next writer can tell. Without this
            # check, each retry on a nearly full disk would leave more files on it.
            with suppress(StorageError), self._manifest.transaction(write=True) as manifest:
                self._unlisted |= self._kept - manifest.paths()
        self.folder.discard(self._unlisted)

    def write(self, rows: pa.Table, time: str | None) -> LogFile:
        file = self.folder.write(self._head.id, self._source, rows, time)
        self._unlisted.add(file.path)
        return file

    def keep(self, manifest: ManifestTransaction, files: Iterable[LogFile]) -> None:
        """Call it in the transaction that lists the files."""
        paths = {file.path for file in files}
        # A sweep raises this count before it moves any file, and moves them under the lock that is held here.
        if manifest.head.sweeps != self._head.sweeps and self.folder.absent(paths):
            raise StorageError(
                f"Nothing of {self._source} was changed: its new files were cleared away before the commit, by an "
                "erase that met them or because they had waited for a day. Try again."
            )
        self._unlisted -= paths
        self._kept |= paths


class WriteAheadFiles(PendingFiles):
    """They are stored by the very commit that lists them, so there is never one to delete."""

    def write(self, rows: pa.Table, time: str | None) -> LogFile:
        return write_ahead_file(rows, time)

    def keep(self, manifest: ManifestTransaction, files: Iterable[LogFile]) -> None:
        pass
