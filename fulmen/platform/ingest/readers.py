"""Opens users' files and tables, and splits them into blocks of raw columns.

`files_in` finds the files and tables that a call names. `InputFile` knows a file's compression and format.
`from_memory` takes tables, DataFrames and lists of dicts. Either way the result is an `Input`, whose blocks have a
bounded size. Arrow IPC and JSON are read here, CSV in a module of its own, and Parquet by the connectors' reader.
"""

import bz2
import gzip
import hashlib
import json
import lzma
import os
import re
import shutil
import stat
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, combinations, product
from pathlib import Path
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.json

from fulmen.errors import InputError
from fulmen.operators.types import DType, Kind
from fulmen.planner.arrow import arrow_type
from fulmen.platform.ingest.coerce import RawColumn
from fulmen.platform.ingest.connectors.parquet import ParquetReader
from fulmen.platform.ingest.connectors.tables import TableInput, table_input
from fulmen.platform.ingest.csv import FORMATS, Lines, read_csv, read_lines
from fulmen.platform.ingest.folders import data_files, folder_columns, refuse_files_of_tables
from fulmen.platform.ingest.formats import ReadOptions, needs_inference
from fulmen.platform.ingest.nested import input_with_nested
from fulmen.platform.ingest.rows import (
    BrokenRow,
    ColumnSelection,
    Input,
    RawRows,
    from_batches,
    from_records,
    from_table,
)
from fulmen.platform.runtime.fs import Location

ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
_PARQUET = b"PAR1"
#: What Arrow raises for damaged data.
DAMAGE = (pa.ArrowException, OSError, ValueError, OverflowError)

_JSON_ADVICE = "Give one object on each line, or one list of objects"
#: A list, or objects that are spread over lines, as `jq` prints them.
_NOT_BY_LINE = re.compile(rb"\s*(?:\[|\{[ \t]*[\r\n])")
_SPACE = re.compile(r"[ \t\r\n]*")
_AFTER_ITEM = re.compile(r"[ \t\r\n]*(?:(,)[ \t\r\n]*|\][ \t\r\n]*\Z)")
_PLAIN_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), type(None): pa.null()}
#: Below this, starting Arrow's parser takes longer than Python's needs.
_MIN_LINES_FOR_ARROW = 50
_MAX_FIELDS_FOR_ARROW = 200

GZIP = b"\x1f\x8b"
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}

_ZIP = b"PK\x03\x04"
#: By the first bytes of a file, what decompresses it. Arrow's streams refuse the zeros that may pad gzip and bzip2.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    GZIP: gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
}
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_START_BYTES = 16
_FIRST_TEXT_BYTES = 4096
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xfe\xff"
_JSON_START = re.compile(rb"\s*(?:\{|\[\s*(?:[\[{\]]|\Z))")
#: Parsed text takes several times its size, and Python objects far more.
_TEXT_SHARE = 8
_UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)

_TABLE = "the table"


def _read_parquet(
    name: str, source: pa.NativeFile, wanted: ColumnSelection, progress: Callable[[float], None]
) -> Iterator[RawRows]:
    """Calls `progress` with the share of the file that has been read."""
    try:
        reader = ParquetReader(source)
        head = replace(next(from_batches(name, reader.schema, [], wanted)), total=reader.starts[-1])
        yield head
        named = zip(reader.schema.names, head.names, strict=True)
        titles = {title: column for title, column in named if wanted.keeps(column)}
        done = 0
        for batch, count in reader.batches(list(titles), reader.batch_rows(list(titles), wanted.block_bytes)):
            columns = {column: pa.chunked_array([batch[title]]) for title, column in titles.items()}
            for column, values in columns.items():
                # Parquet does not check that text is UTF-8. Declared text is checked by row, later.
                if column not in wanted.types or values.type not in (pa.string(), pa.large_string()):
                    values.validate(full=True)
            first, done = done + 1, done + count
            progress(done / reader.starts[-1])
            yield replace(head, columns=columns, count=count, number=first.__add__)
    except DAMAGE as error:
        raise InputError(f"{name} is not a readable Parquet file: {error}") from error


def _read_ipc(name: str, source: pa.NativeFile, is_file: bool, wanted: ColumnSelection) -> Iterator[RawRows]:
    try:
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from from_batches(name, reader.schema, map(_validated, batches), wanted)
    except DAMAGE as error:
        raise InputError(f"{name} is not a readable Arrow file: {error}") from error


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)
    return batch


def read_json(name: str, blocks: Iterator[Lines], wanted: ColumnSelection) -> Iterator[RawRows]:
    start = next((block for block in blocks if block.text.strip()), Lines(1, b""))
    if _NOT_BY_LINE.match(start.text):
        text = b"".join(block.text for block in chain([start], blocks)).decode()
        yield from _read_document(name, text, start.first, wanted)
    else:
        yield from (_read_lines(name, block, wanted) for block in chain([start], blocks))


def _read_lines(name: str, block: Lines, wanted: ColumnSelection) -> RawRows:
    lines = list(map(bytes.strip, block.text.splitlines()))
    numbers: Sequence[int] = range(block.first, block.first + len(lines))
    if not all(lines):
        numbers = [number for number, line in zip(numbers, lines, strict=True) if line]
        lines = list(filter(None, lines))
    table = _parse_plain(name, block.text, lines, wanted) if len(lines) >= _MIN_LINES_FOR_ARROW else None
    if table is not None:
        columns = {title: table[title] for title in table.column_names if wanted.keeps(title)}
        return RawRows(table.column_names, columns, len(table), numbers.__getitem__, "line", "records")
    records, kept, broken = [], [], []
    for number, line in zip(numbers, lines, strict=True):
        try:
            records.append(_decoder.decode(line.decode()))
            kept.append(number)
        except (ValueError, RecursionError) as error:
            broken.append(BrokenRow(number, _problem(error), line.decode()))
    return from_records(name, records, wanted, kept, "line", broken)


def _parse_plain(name: str, text: bytes, lines: Sequence[bytes], wanted: ColumnSelection) -> pa.Table | None:
    """Parses a block with Arrow. None unless its values have the declared types, and all other fields are in row 1."""
    if {line[0] for line in lines} != set(b"{"):
        return None
    try:
        first = _decoder.decode(lines[0].decode())
        if len(first) > _MAX_FIELDS_FOR_ARROW:
            return None
        names = wanted.named(name, list(first))
        lacking = [declared for declared in wanted.types if declared not in names]
        fields = [*zip(first, names, first.values(), strict=True), *((column, column, None) for column in lacking)]
        schema = pa.schema({title: _spelled_as(wanted, column, value) for title, column, value in fields})
        table = pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
        ).rename_columns([*names, *lacking])
        table.validate(full=True)
    except (pa.ArrowException, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    # Arrow does not tell a field that is always null from one that no row has.
    empty = [column for column in lacking if table[column].null_count == len(table)]
    if len(table) != len(lines) or any(json.dumps(column).encode() in text for column in empty):
        return None
    return table.drop_columns(empty)


def _spelled_as(wanted: ColumnSelection, column: str, sample: object) -> pa.DataType:
    dtype = wanted.types.get(column)
    if dtype is None:
        if isinstance(sample, dict) and not wanted.keep_others and (parent := wanted.parent_named(column)):
            return pa.struct({key: _spelled_as(wanted, f"{parent}.{key}", value) for key, value in sample.items()})
        return _PLAIN_TYPES[type(sample)] if wanted.keep_others else pa.infer_type([sample])
    if isinstance(sample, str):
        return pa.string()
    if dtype is DType.DATETIME:
        return pa.int64() if isinstance(sample, int) else pa.string()
    return pa.list_(pa.float64()) if dtype.kind is Kind.VECTOR else arrow_type(dtype)


def _read_document(name: str, text: str, first_line: int, wanted: ColumnSelection) -> Iterator[RawRows]:
    """Reads JSON that is not one object a line. Errors name a row by its line, or by its number if all share one."""
    unit: Literal["line", "row"] = "line" if "\n" in text.strip() else "row"
    records: list[object] = []
    numbers: list[int] = []
    line, counted, block_start = first_line, 0, 0
    for row, (start, record) in enumerate(_items(name, text, first_line), start=1):
        if start - block_start > wanted.block_bytes:
            yield from_records(name, records, wanted, numbers, unit)
            records, numbers, block_start = [], [], start
        if unit == "line":
            line, counted = line + text.count("\n", counted, start), start
        records.append(record)
        numbers.append(line if unit == "line" else row)
    yield from_records(name, records, wanted, numbers, unit)


def _items(name: str, text: str, first_line: int) -> Iterator[tuple[int, object]]:
    """Each value in a list, or in a sequence of values, with where it starts."""
    position = _after_space(text, 0)
    is_list = text[position] == "["
    try:
        if is_list:
            position = _after_space(text, position + 1)
            if text[position:].strip() == "]":
                return
        while is_list or position < len(text):
            record, end = _decoder.raw_decode(text, position)
            yield position, record
            if not is_list:
                position = _after_space(text, end)
            elif (after := _AFTER_ITEM.match(text, end)) is None:
                raise json.JSONDecodeError("Expecting ',' or the end of the list", text, _after_space(text, end))
            elif after[1] is None:
                return
            else:
                position = after.end()
    except (ValueError, RecursionError) as error:
        line = first_line + text.count("\n", 0, min(getattr(error, "pos", position), len(text.rstrip())))
        raise InputError(f"{name}, line {line}: {_problem(error)}.") from None


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return position if space is None else space.end()


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg} at character {error.colno}. {_JSON_ADVICE}"
    return f"cannot read the JSON: {'it is nested too deeply' if isinstance(error, RecursionError) else error}"


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(name for (name, _), first in zip(pairs, [*fields, None], strict=False) if name != first)
        raise ValueError(f'the field "{repeated[:60]}" stands twice in one object')
    return fields


# Not orjson, which rounds integers beyond 64 bits and refuses the NaN that Python writes.
_decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)


class InputFile:
    """A file that can be read any number of times. It is open only meanwhile, and reading fails if it has changed."""

    def __init__(self, path: Path, from_folders: Mapping[str, str | None] | None = None) -> None:
        """`from_folders` is given for a file that was found in a folder: the columns that its path gives."""
        self.path = path
        self._from_folders = from_folders
        #: The share of the file that the latest reading has passed.
        self.done = 0.0
        try:
            status = path.stat()
            self._stored = path if stat.S_ISREG(status.st_mode) else self._copy_of_pipe()
            self._version = self._current_version()
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from error
        self.size = self._version[0]

    def digests_by_length(self, wanted: ColumnSelection, sizes: Iterable[int]) -> dict[int, list[str]]:
        """Digests of the content, however it is compressed, and of the declared columns that its folders give.

        They are given by length, for the whole content and for each start of it that has one of the `sizes`. The
        first of a list has all those columns. The others are what it was before some of them were declared.
        """
        digest, length, by_length = hashlib.sha256(), 0, {}
        with self._open() as (_, content):
            for size in [*sorted(sizes), sys.maxsize]:
                while chunk := content.read(min(2**20, size - length)) if length < size else b"":
                    digest.update(chunk)
                    length += len(chunk)
                by_length[length] = digest.copy()
        # Equal files under shop=a and shop=b hold different rows.
        added = {}
        if self._from_folders:
            # The names in a text file cannot be known without the reading options, on which a digest must not depend.
            added = self._added(wanted, next(self._typed_blocks(wanted)).names if self._is_typed else ())
        subsets = [
            chosen for count in range(len(added), -1, -1) for chosen in combinations(sorted(added.items()), count)
        ]
        digests: dict[int, list[str]] = {length: [] for length in by_length}
        for length, columns in product(by_length, subsets):
            with_columns = by_length[length].copy()
            with_columns.update(repr(list(columns)).encode() if columns else b"")
            digests[length].append(with_columns.hexdigest())
        return digests

    def input(self, wanted: ColumnSelection, options: ReadOptions) -> Input:
        notes: dict[str, None] = {}
        return input_with_nested(Input(str(self.path), lambda: self._blocks(wanted, options, notes), notes), wanted)

    @cached_property
    def format(self) -> Literal["Parquet", "Arrow", "JSON", "CSV"] | None:
        """The format that its first bytes and its name show. None if it is empty."""
        with self._open() as (_, content):
            start = content.read(_FIRST_TEXT_BYTES)
        if not start:
            return None
        if start.startswith(_OLD_OFFICE):
            raise InputError(f"{self.path} is an Office document. Save it as {FORMATS}.")
        if start.startswith((ARROW_FILE, ARROW_STREAM)):
            return "Arrow"
        if start.startswith(_PARQUET) or self.path.suffix.lower() == ".parquet":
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

    def _blocks(self, wanted: ColumnSelection, options: ReadOptions, notes: dict[str, None]) -> Iterator[RawRows]:
        blocks = self._stored_blocks(wanted, options, notes)
        return map(partial(self._with_folder_columns, wanted), blocks) if self._from_folders else blocks

    def _added(self, wanted: ColumnSelection, stored_names: Sequence[str]) -> dict[str, str | None]:
        """The wanted columns that only the folders give."""
        given = self._from_folders or {}
        named = zip(wanted.named(str(self.path), list(given)), given.values(), strict=True)
        return {name: value for name, value in named if name not in stored_names and wanted.keeps(name)}

    def _with_folder_columns(self, wanted: ColumnSelection, block: RawRows) -> RawRows:
        if not (block.names or block.count):
            return block
        added: dict[str, RawColumn] = {}
        for name, value in self._added(wanted, block.names).items():
            # As Python objects, they take their declared type in a backfill's result too.
            values: list[object] = [value] * block.count
            added[name] = values if name in wanted.types else pa.chunked_array([values], pa.string())
        return replace(block, names=[*block.names, *added], columns=block.columns | added)

    def _stored_blocks(
        self, wanted: ColumnSelection, options: ReadOptions, notes: dict[str, None]
    ) -> Iterator[RawRows]:
        if self._is_typed:
            return self._typed_blocks(wanted)
        lines = partial(self._lines, options.encoding, max(1, wanted.block_bytes // _TEXT_SHARE))
        if self.format == "JSON":
            return read_json(str(self.path), lines(), wanted)
        return read_csv(str(self.path), lines, wanted, options, notes)

    def _typed_blocks(self, wanted: ColumnSelection) -> Iterator[RawRows]:
        with self._open() as (stored, content), ExitStack() as stack:
            file = self._seekable(stored, content, stack)
            if self.format == "Parquet":
                yield from _read_parquet(str(self.path), file, wanted, self._set_done)
                return
            size, is_file = 0, file.read_at(len(ARROW_FILE), 0) == ARROW_FILE
            file.seek(0)
            for block in _read_ipc(str(self.path), file, is_file, wanted):
                size += sum(column.nbytes for column in block.columns.values() if not isinstance(column, list))
                self._set_done(min(1.0, size / file.size()))
                yield block

    def _lines(self, encoding: str | None, block_bytes: int) -> Iterator[Lines]:
        with self._open() as (stored, content):
            for lines in read_lines(str(self.path), content, encoding, block_bytes):
                self._set_done(stored.tell() / max(1, self.size))
                yield lines

    def _set_done(self, done: float) -> None:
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
        for signature, decompress in _DECOMPRESSORS.items():
            if re.match(signature, start):
                return decompress(stored)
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
        path = _temporary_file(self)
        with path.open("wb") as copy, self.path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        return path

    def _current_version(self) -> tuple[int, int, int]:
        status = self._stored.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}")


def _temporary_file(owner: object) -> Path:
    """An empty file, which is removed when its owner is."""
    descriptor, name = tempfile.mkstemp(prefix="fulmen-")
    os.close(descriptor)
    weakref.finalize(owner, Path(name).unlink, missing_ok=True)
    return Path(name)


def files_at(path: Path) -> list[InputFile]:
    """The file, or the files below the folder, which must be of one format."""
    if not os.path.isdir(path):  # noqa: PTH112 (it raises nothing, and InputFile says what is wrong)
        return [InputFile(path)]

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}") from error

    found = os.walk(path, onerror=refuse, followlinks=True)
    below = [Path(folder, name).relative_to(path).as_posix() for folder, _, names in found for name in names]
    if not (names := data_files(path, below)):
        raise InputError(f"{path} is a folder with no Parquet, CSV or JSON file in it.")
    files = [InputFile(path / name, folder_columns(name)) for name in names]
    # A file of another format is most often a copy of the rows, or a note about them.
    by_format = {file.format: file.path for file in files if file.format is not None}
    if len(by_format) > 1:
        found_formats = ", and ".join(f"{example} is {kind}" for kind, example in by_format.items())
        raise InputError(f"The files in a folder must be of one format, but {found_formats}. Name the files to read.")
    if empty := [file.path for file in files if file.format is None and "Parquet" in by_format]:
        raise InputError(f"{empty[0]} is not Parquet: it is empty, so its writer may not have finished.")
    return files


class FolderHeaders:
    """The distinct lists of columns that the files of one folder have. They are read when first iterated."""

    def __init__(self, files: Sequence[InputFile], wanted: ColumnSelection, options: ReadOptions) -> None:
        self._files, self._wanted, self._options = files, wanted, options

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        return iter(self._headers)

    @cached_property
    def _headers(self) -> set[tuple[str, ...]]:
        return {tuple(next(file.input(self._wanted, self._options).blocks()).names) for file in self._files}


def files_in(
    data: object, wanted: ColumnSelection, options: ReadOptions, query: str | None = None
) -> dict[InputFile | TableInput, FolderHeaders] | None:
    """The files and tables that `data` names, each with the headers of its folder. None if it holds the rows itself."""
    paths: Any = data if isinstance(data, list | tuple) else [data]
    are_paths = bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)
    if query is not None and not (are_paths and len(paths) == 1):
        raise InputError("A query takes the URL of one database in place of the rows.")
    if not are_paths:
        return None
    if "" in paths:
        raise InputError("The path of the rows is empty.")
    files: dict[InputFile | TableInput, FolderHeaders] = {}
    for path in paths:
        if table := table_input(os.fspath(path), query):
            files[table] = FolderHeaders([], wanted, options)
        else:
            found = files_at(Path(path))
            files |= dict.fromkeys(found, FolderHeaders(found, wanted, options))
    refuse_files_of_tables(Location(str(file.path)) for file in files if isinstance(file, InputFile))
    return files


def from_memory(data: object, wanted: ColumnSelection) -> Input:
    return input_with_nested(_from_memory(data, wanted), wanted)


def _from_memory(data: object, wanted: ColumnSelection) -> Input:
    if isinstance(data, list | tuple):
        return _whole("the list", from_records("the list", data, wanted, range(1, len(data) + 1)))
    if is_pandas(data):
        return _whole("the DataFrame", _from_pandas(data, wanted))
    if isinstance(data, pa.RecordBatchReader):
        return _from_stream(data, wanted)
    if hasattr(data, "__arrow_c_stream__"):
        table = _as_table(data)
        return Input(_TABLE, lambda: _slices(table, wanted), {}, "memory")
    hint = " Put one row in a list, or columns in pyarrow.table()." if isinstance(data, Mapping) else ""
    raise InputError(
        "Rows must be a path, a list of paths, an Arrow table, a DataFrame or a list of dicts, "
        f"not {type(data).__name__}.{hint}"
    )


def whole_table(data: object) -> RawRows:
    """A table's or a DataFrame's columns, under their exact names."""
    every = ColumnSelection({}, keep_others=True)
    return _from_pandas(data, every) if is_pandas(data) else from_table(_TABLE, _as_table(data), every)


def is_pandas(data: object) -> bool:
    # Whoever holds a DataFrame has imported pandas. Others should not pay for that.
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def _as_table(data: object) -> pa.Table:
    try:
        return data if isinstance(data, pa.Table) else pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the {type(data).__name__} as a table: {error}") from error


def _from_pandas(frame: Any, wanted: ColumnSelection) -> RawRows:
    # A named index is data, as after `set_index("ts")`.
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    series = [(str(level), frame.index.get_level_values(level)) for level in levels]
    series += [(str(label), values) for label, values in frame.items()]
    names = wanted.named("the DataFrame", [label for label, _ in series])
    columns = {
        name: _from_series(values) for name, (_, values) in zip(names, series, strict=True) if wanted.keeps(name)
    }
    return RawRows(names, columns, len(frame))


def _whole(name: str, rows: RawRows) -> Input:
    return Input(name, [replace(rows, total=rows.count + len(rows.broken))].__iter__, {}, "memory")


def _slices(table: pa.Table, wanted: ColumnSelection) -> Iterator[RawRows]:
    for block in from_batches(_TABLE, table.schema, table.to_batches(), wanted):
        yield replace(block, total=table.num_rows)


def _from_stream(reader: pa.RecordBatchReader, wanted: ColumnSelection) -> Input:
    """A stream can be read only once. If its spelling may have to be settled by reading ahead, it goes to a file."""
    kinds = dict(zip(wanted.named(_TABLE, reader.schema.names), reader.schema.types, strict=True))
    may_read_ahead = any(needs_inference(kinds.get(name, pa.null()), dtype) for name, dtype in wanted.types.items())
    if not (may_read_ahead or any(map(wanted.parent_named, kinds))):
        return Input(_TABLE, lambda: from_batches(_TABLE, reader.schema, _batches(reader), wanted), {}, "memory")

    def blocks() -> Iterator[RawRows]:
        with pa.OSFile(str(path)) as file:
            yield from _read_ipc(_TABLE, file, False, wanted)

    path = _temporary_file(blocks)
    try:
        with path.open("wb") as file, pa.ipc.new_stream(file, reader.schema) as writer:
            for batch in _batches(reader):
                writer.write_batch(batch)
    except DAMAGE as error:
        raise InputError(f"Cannot copy the stream of rows to {path}: {error}") from error
    return Input(_TABLE, blocks, {}, "memory")


def _batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except DAMAGE as error:
        raise InputError(f"Cannot read the stream of rows: {error}") from error


def _from_series(series: Any) -> RawColumn:
    if series.dtype != object:
        try:
            array = pa.array(series, from_pandas=True)
            return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
        except (pa.ArrowException, TypeError, ValueError, OverflowError):
            # Such as categories of mixed types, which are then read one by one.
            pass
    return [None if is_missing else value for value, is_missing in zip(series.tolist(), series.isna(), strict=True)]
