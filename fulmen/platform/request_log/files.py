"""Where the request log's files are: beside the event log's, so that every replica and command reaches them."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from fulmen.errors import StorageError
from fulmen.platform.eventlog.folder import locate
from fulmen.platform.request_log.records import Session
from fulmen.platform.settings import Settings

_FOLDER = "requests"
_SUFFIX, _PARTIAL = ".parquet", ".partial"
#: The files are listed again once a writer has added this share of the limit.
_SHARE_BETWEEN_TRIMS = 0.05
_SECONDS_UNTIL_ABANDONED = 3600


class File(NamedTuple):
    #: In microseconds. It starts the file's name.
    written_at: int
    path: str
    size: int


class RequestLog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limit = settings.request_log_megabytes * 2**20
        self._written_since_trim = 0.0
        self._has_trimmed = False

    @cached_property
    def _place(self) -> tuple[fs.FileSystem, str]:
        url = self._settings.log_url
        system, base = locate(url) if url else (fs.LocalFileSystem(), str(self._settings.data_dir))
        return system, f"{base}/{_FOLDER}"

    @contextmanager
    def _using(self) -> Iterator[tuple[fs.FileSystem, str]]:
        try:
            yield self._place
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"Cannot use the request log: {error}") from error

    def files(self, suffix: str = _SUFFIX) -> list[File]:
        """Oldest first."""
        with self._using() as (system, folder):
            found = system.get_file_info(fs.FileSelector(folder, allow_not_found=True))
        stamped = [
            (one.base_name.removeprefix(".").partition("-")[0], one) for one in found if one.path.endswith(suffix)
        ]
        return sorted(File(int(stamp), one.path, one.size) for stamp, one in stamped if stamp.isdecimal())

    def read(self, file: File) -> tuple[Session, pa.Table] | None:
        """None if it has been deleted since it was listed."""
        with self._using() as (system, _), suppress(FileNotFoundError):
            try:
                with system.open_input_file(file.path) as source:
                    rows = pq.ParquetFile(source, page_checksum_verification=True).read()
                return Session.from_metadata(rows.schema.metadata), rows
            except (StorageError, pa.ArrowException) as error:
                raise StorageError(
                    f"Cannot read {file.path}: {error}. Delete it, or upgrade Fulmen if it is newer."
                ) from error
        return None

    def write(self, session: Session, rows: pa.Table, written_at: int | None = None) -> File:
        written_at = time.time_ns() // 1000 if written_at is None else written_at
        sink = pa.BufferOutputStream()
        pq.write_table(
            rows.replace_schema_metadata(session.to_metadata()),
            sink,
            use_dictionary=False,
            write_statistics=["at"],
            write_page_checksum=True,
        )
        content, name = sink.getvalue(), f"{written_at}-{uuid.uuid4().hex}"
        with self._using() as (system, folder):
            path = draft = f"{folder}/{name}{_SUFFIX}"
            # An object appears whole by itself. A file has to be moved into place.
            if isinstance(system, fs.LocalFileSystem):
                system.create_dir(folder)
                draft = f"{folder}/.{name}{_PARTIAL}"
            with system.open_output_stream(draft) as stream:
                stream.write(content)
            if draft != path:
                system.move(draft, path)
        self._written_since_trim += content.size
        return File(written_at, path, content.size)

    def delete(self, file: File) -> None:
        with self._using() as (system, _), suppress(FileNotFoundError):
            system.delete_file(file.path)

    def delete_drafts(self, older_than: float = 0) -> None:
        """Of writers that were killed. Their age is in seconds."""
        for draft in self.files(_PARTIAL):
            if draft.written_at / 1e6 <= time.time() - older_than:
                self.delete(draft)

    def trim(self) -> None:
        """Deletes the oldest files beyond the limit."""
        if self._written_since_trim <= (self._limit * _SHARE_BETWEEN_TRIMS if self._has_trimmed else 0):
            return
        self._written_since_trim, self._has_trimmed = 0, True
        self.delete_drafts(_SECONDS_UNTIL_ABANDONED)
        total = 0
        for file in reversed(self.files()):
            total += file.size
            if total > self._limit:
                self.delete(file)
