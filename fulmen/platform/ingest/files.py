"""Opens a user's file: its compression and its format."""

import bz2
import gzip
import hashlib
import lzma
import os
import re
import shutil
import stat
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import IO, Any, Literal

import pyarrow as pa

from fulmen.errors import InputError
from fulmen.platform.ingest.arrow_rows import ARROW_FILE, ARROW_STREAM, PARQUET, read_ipc, read_parquet
from fulmen.platform.ingest.columns import RawColumn
from fulmen.platform.ingest.csv_rows import read_csv
from fulmen.platform.ingest.folders import data_files, folder_columns
from fulmen.platform.ingest.json_rows import read_json
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.rows import Input, RawRows, Wanted
from fulmen.platform.ingest.text import FORMATS, Lines, read_lines

GZIP = b"\x1f\x8b"
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}

_ZIP = b"PK\x03\x04"
_XZ = b"\xfd7zXZ\0"
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_BZIP2 = re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)")
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_START_BYTES = 16
_FIRST_TEXT_BYTES = 4096
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xfe\xff"
_JSON_START = re.compile(rb"\s*(?:\{|\[\s*(?:[\[{\]]|\Z))")
#: Parsed text takes several times its size, and Python objects far more.
_TEXT_SHARE = 8
_UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


class File:
    """Can be read any number of times, and is open only meanwhile. It refuses to go on if it has changed."""

    def __init__(self, path: Path, from_folders: Mapping[str, str | None] | None = None) -> None:
        """`from_folders` is given for a file that was found in a folder: the columns that its path gives."""
        self.path = path
        self._from_folders = from_folders
        #: The share of it that the latest reading has passed.
        self.done = 0.0
        try:
            status = path.stat()
            self._stored = path if stat.S_ISREG(status.st_mode) else self._copy_of_pipe()
            self._version = self._current_version()
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from error
        self.size = self._version[0]

    def digests(self, wanted: Wanted) -> list[str]:
        """The first is the same for the same content, however it is compressed.

        The others are what it was before some of the columns that its folders give were declared.
        """
        digest = hashlib.sha256()
        with self._open() as (_, content):
            while chunk := content.read(2**20):
                digest.update(chunk)
        # Equal files under shop=a and shop=b hold different rows.
        added = {}
        if self._from_folders:
            # The names in a text file cannot be known without the reading options, on which a digest must not depend.
            added = self._added(wanted, next(self._typed_blocks(wanted)).names if self._is_typed else ())
        digests = []
        for count in range(len(added), 0, -1):
            for columns in combinations(sorted(added.items()), count):
                with_columns = digest.copy()
                with_columns.update(repr(list(columns)).encode())
                digests.append(with_columns.hexdigest())
        return [*digests, digest.hexdigest()]

    def input(self, wanted: Wanted, options: ReadOptions) -> Input:
        notes: dict[str, None] = {}
        return Input(str(self.path), lambda: self._blocks(wanted, options, notes), notes)

    @cached_property
    def format(self) -> Literal["Parquet", "Arrow", "JSON", "CSV"] | None:
        """By its first bytes and its name. None if it is empty."""
        with self._open() as (_, content):
            start = content.read(_FIRST_TEXT_BYTES)
        if not start:
            return None
        if start.startswith(_OLD_OFFICE):
            raise InputError(f"{self.path} is an Office document. Save it as {FORMATS}.")
        if start.startswith((ARROW_FILE, ARROW_STREAM)):
            return "Arrow"
        if start.startswith(PARQUET) or self.path.suffix.lower() == ".parquet":
            return "Parquet"
        suffixes = {suffix.lower() for suffix in self.path.suffixes[-2:]}
        if suffixes & {".csv", ".tsv"}:
            return "CSV"
        # The brackets of JSON are ASCII in every encoding, but for a byte-order mark and the zeros of wide ones.
        first = start.translate(None, b"\0").lstrip(_BYTE_ORDER_MARKS)
        return "JSON" if suffixes & JSON_SUFFIXES or _JSON_START.match(first) else "CSV"

    @property
    def _is_typed(self) -> bool:
        return self.format in ("Parquet", "Arrow")

    def _blocks(self, wanted: Wanted, options: ReadOptions, notes: dict[str, None]) -> Iterator[RawRows]:
        blocks = self._own_blocks(wanted, options, notes)
        return map(partial(self._with_folder_columns, wanted), blocks) if self._from_folders else blocks

    def _added(self, wanted: Wanted, own_names: Sequence[str]) -> dict[str, str | None]:
        """The wanted columns that only the folders give."""
        given = self._from_folders or {}
        named = zip(wanted.named(str(self.path), list(given)), given.values(), strict=True)
        return {name: value for name, value in named if name not in own_names and wanted.keeps(name)}

    def _with_folder_columns(self, wanted: Wanted, block: RawRows) -> RawRows:
        if not (block.names or block.count):
            return block
        added: dict[str, RawColumn] = {}
        for name, value in self._added(wanted, block.names).items():
            # As Python objects, they take their declared type in a backfill's result too.
            values: list[object] = [value] * block.count
            added[name] = values if name in wanted.types else pa.chunked_array([values], pa.string())
        return replace(block, names=[*block.names, *added], columns=block.columns | added)

    def _own_blocks(self, wanted: Wanted, options: ReadOptions, notes: dict[str, None]) -> Iterator[RawRows]:
        if self._is_typed:
            return self._typed_blocks(wanted)
        lines = partial(self._lines, options.encoding, max(1, wanted.block_bytes // _TEXT_SHARE))
        if self.format == "JSON":
            return read_json(str(self.path), lines(), wanted)
        return read_csv(str(self.path), lines, wanted, options, notes)

    def _typed_blocks(self, wanted: Wanted) -> Iterator[RawRows]:
        with self._open() as (stored, content), ExitStack() as stack:
            file = self._seekable(stored, content, stack)
            if self.format == "Parquet":
                yield from read_parquet(str(self.path), file, wanted, self._tell)
                return
            size, is_file = 0, file.read_at(len(ARROW_FILE), 0) == ARROW_FILE
            file.seek(0)
            for block in read_ipc(str(self.path), file, is_file, wanted):
                size += sum(column.nbytes for column in block.columns.values() if not isinstance(column, list))
                self._tell(min(1.0, size / file.size()))
                yield block

    def _lines(self, encoding: str | None, block_bytes: int) -> Iterator[Lines]:
        with self._open() as (stored, content):
            for lines in read_lines(str(self.path), content, encoding, block_bytes):
                self._tell(stored.tell() / max(1, self.size))
                yield lines

    def _tell(self, done: float) -> None:
        self.done = done

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, IO[bytes]]]:
        """The file as it is stored, and its content."""
        try:
            with self._stored.open("rb") as stored, ExitStack() as stack:
                yield stored, stack.enter_context(self._decompressed(stored, stack))
            has_changed = self._current_version() != self._version
        except _UNREADABLE as error:
            raise self._unreadable(error) from error
        if has_changed:
            raise InputError(f"{self.path} changed while it was being read. Try again once it is complete.")

    def _decompressed(self, stored: IO[bytes], stack: ExitStack) -> Any:
        start = stored.read(_START_BYTES)
        stored.seek(0)
        if start.startswith(GZIP):
            return gzip.open(stored)
        if start.startswith(_XZ):
            return lzma.open(stored)
        if _BZIP2.match(start):
            return bz2.open(stored)
        if start.startswith(_ZSTANDARD):
            return pa.CompressedInputStream(stored, "zstd")
        if not start.startswith(_ZIP):
            return stored
        archive = stack.enter_context(zipfile.ZipFile(stored))
        names = [name for name in archive.namelist() if not name.endswith(("/", ".DS_Store"))]
        names = [name for name in names if not name.startswith("__MACOSX/")]
        if "[Content_Types].xml" in names or "META-INF/manifest.xml" in names:
            raise InputError(f"{self.path} is an Office document. Save it as {FORMATS}.")
        if len(names) != 1:
            raise InputError(f"{self.path} holds {len(names)} files. Unpack it and name the ones to read.")
        return archive.open(names[0])

    def _seekable(self, stored: IO[bytes], content: IO[bytes], stack: ExitStack) -> pa.NativeFile:
        path = self._stored
        if content is not stored:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fulmen-"))) / "unpacked"
            with path.open("wb") as copy:
                shutil.copyfileobj(content, copy)
        return stack.enter_context(pa.OSFile(os.fsencode(path)))

    def _copy_of_pipe(self) -> Path:
        descriptor, name = tempfile.mkstemp(prefix="fulmen-")
        weakref.finalize(self, Path(name).unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as copy, self.path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        return Path(name)

    def _current_version(self) -> tuple[int, int, int]:
        status = self._stored.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}")


def files_at(path: Path) -> list[File]:
    """The file, or the files below the folder, which must be of one format."""
    if not os.path.isdir(path):  # noqa: PTH112 (it raises nothing, and File says what is wrong)
        return [File(path)]

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}") from error

    found = os.walk(path, onerror=refuse, followlinks=True)
    below = [Path(folder, name).relative_to(path).as_posix() for folder, _, names in found for name in names]
    if not (names := data_files(path, below)):
        raise InputError(f"{path} is a folder with no Parquet, CSV or JSON file in it.")
    files = [File(path / name, folder_columns(name)) for name in names]
    # A file of another format is most often a copy of the rows, or a note about them.
    by_format = {file.format: file.path for file in files if file.format is not None}
    if len(by_format) > 1:
        found_formats = ", and ".join(f"{example} is {kind}" for kind, example in by_format.items())
        raise InputError(f"The files in a folder must be of one format, but {found_formats}. Name the files to read.")
    if empty := [file.path for file in files if file.format is None and "Parquet" in by_format]:
        raise InputError(f"{empty[0]} is not Parquet: it is empty, so its writer may not have finished.")
    return files
