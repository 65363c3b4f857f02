"""Opens a user's file: its compression, its format and its text encoding."""

import codecs
import gzip
import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.csv_rows import read_csv
from fulmen.platform.ingest.json_rows import read_json
from fulmen.platform.ingest.rows import RawRows, from_table

_FORMATS = "CSV, JSON Lines, Parquet or Arrow"
_GZIP = b"\x1f\x8b"
_ZIP = b"PK\x03\x04"
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_JSON_START = re.compile(rb"\s*[\[{]")
_NUL_IN_FIRST_LINE = re.compile(rb"[^\r\n\0]*\0")
# UTF-32 first: its little-endian mark starts with that of UTF-16.
_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class File:
    """Read once, so that what is hashed is what is parsed, and a pipe works."""

    path: Path
    #: Decompressed.
    content: bytes

    def receipt(self) -> str:
        return f"sha256:{hashlib.sha256(self.content).hexdigest()}"


def open_file(path: Path) -> File:
    try:
        content = path.read_bytes()
        if content.startswith(_GZIP):
            content = gzip.decompress(content)
        elif content.startswith(_ZIP):
            content = _only_member(path, content)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name the files in it.") from None
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return File(path, content)


def read_file(file: File, types: Mapping[str, DType], *, keep_others: bool) -> RawRows:
    """`types` are the columns that will be read. Without `keep_others`, the others have only their names right."""
    name, content = str(file.path), file.content
    suffixes = {suffix.lower() for suffix in file.path.suffixes[-2:]}
    if not content:
        return RawRows(name, {}, 0)
    if content.startswith((_ARROW_FILE, _ARROW_STREAM)):
        return _read_arrow(name, content)
    if content.startswith(_PARQUET) or file.path.suffix.lower() == ".parquet":
        return _read_parquet(name, content, None if keep_others else types)
    text = _as_utf8(name, content)
    if suffixes & {".csv", ".tsv"} or not (suffixes & {".json", ".jsonl", ".ndjson"} or _JSON_START.match(text)):
        return read_csv(name, text, types)
    return read_json(name, text, types, keep_others=keep_others)


def _only_member(path: Path, content: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if "[Content_Types].xml" in names:
            raise InputError(f"{path} is an Office document. Save it as {_FORMATS}.")
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files. Unpack it and name the ones to read.")
        return archive.read(names[0])


def _read_arrow(name: str, content: bytes) -> RawRows:
    try:
        reader = pa.ipc.open_file(content) if content.startswith(_ARROW_FILE) else pa.ipc.open_stream(content)
        table = reader.read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{name} is not a readable Arrow file: {error}") from error
    return from_table(name, table)


def _read_parquet(name: str, content: bytes, wanted: Mapping[str, DType] | None) -> RawRows:
    try:
        # Spark's 96-bit times wrap around outside 1677 to 2262 when they are read as nanoseconds.
        parquet = pq.ParquetFile(
            pa.BufferReader(content), coerce_int96_timestamp_unit="us", page_checksum_verification=True
        )
        names = parquet.schema_arrow.names
        table = parquet.read(columns=None if wanted is None else [column for column in names if column in wanted])
        # Parquet does not check that text is UTF-8.
        for column in table.columns:
            if not pa.types.is_primitive(column.type):
                column.validate(full=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{name} is not a readable Parquet file: {error}") from error
    count = parquet.metadata.num_rows
    read = from_table(name, table).columns
    unread = pa.chunked_array([pa.nulls(count)])
    return RawRows(name, {column: read.get(column, unread) for column in names}, count)


def _as_utf8(name: str, content: bytes) -> bytes:
    encoding = next((encoding for mark, encoding in _WIDE_ENCODINGS.items() if content.startswith(mark)), "utf-8")
    try:
        text = content if content.isascii() else content.decode(encoding).encode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: this is not {encoding.upper()} text. Save it as {_FORMATS}, with text in UTF-8."
        ) from None
    if _NUL_IN_FIRST_LINE.match(text):
        raise InputError(f"{name} is not UTF-8 text. Save it as {_FORMATS}, with text in UTF-8.")
    return text.removeprefix(codecs.BOM_UTF8)
