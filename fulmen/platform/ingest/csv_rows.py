"""Splits CSV into columns of text. No type is guessed, so `007` stays `007`."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.columns import RawColumn, first_true
from fulmen.platform.ingest.rows import RawRows, refuse_repeats

#: Null in every column, unless quoted.
_NULLS = ["", "NA", "null", "NULL"]
#: Null in a column that is not text, quoted or not.
_NON_TEXT_NULLS = [*_NULLS, "N/A", "n/a", "None"]

_SEPARATORS = ",;\t|"
_BLOCK_BYTES = 4 * 2**20
_LONGEST_CELL = 2**31 - 1
_HEADER = re.compile(rb'(?:[ \t]*(?:\r\n|\r|\n))*+((?:"[^"]*"|[^\r\n])*+)')
_MAYBE_THOUSANDS = r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$"


def read_csv(name: str, text: bytes, types: Mapping[str, DType]) -> RawRows:
    header = _HEADER.match(text)
    assert header is not None, "the pattern matches empty text"
    if not header[1].strip():
        return RawRows(name, {}, 0)
    separator, titles = _split_header(name, header[1].decode(), types)
    body = text[header.end() :]
    if len(titles) > 1 and all(title.startswith(" ") for title in titles[1:]):
        # Written as "a, b, c": the spaces are part of the separator.
        padding = re.compile(rb'("[^"]*")|(%s) +' % re.escape(separator.encode()))
        text, body = padding.sub(rb"\1\2", text), padding.sub(rb"\1\2", body)
        titles = next(csv.reader([header[1].decode()], delimiter=separator, skipinitialspace=True))

    cells, kept = _drop_blank_rows(_parse(name, text, body, separator, len(titles)))
    named = [
        (title.strip() or f"column {number}", column)
        for number, (title, column) in enumerate(zip(titles, cells.columns, strict=True), start=1)
        # A separator at the end of each line makes a column with no name and no values.
        if title.strip() or column.null_count < len(column)
    ]
    refuse_repeats(name, [title for title, _ in named])
    columns: dict[str, RawColumn] = {
        title: column if types.get(title, DType.STR) is DType.STR else _with_non_text_nulls(column)
        for title, column in named
    }
    rows = RawRows(name, columns, cells.num_rows, "csv", partial(_line_of, name, text, separator, kept))
    if separator == ";":
        _refuse_thousands(rows, types)
    return rows


def _split_header(name: str, header: str, types: Mapping[str, DType]) -> tuple[str, list[str]]:
    """Chooses the separator that reveals the most declared columns."""
    try:
        splits = {mark: next(csv.reader(io.StringIO(header, newline=""), delimiter=mark)) for mark in _SEPARATORS}
    except csv.Error as error:
        raise InputError(f"{name}: the first line is not a CSV header: {error}") from None

    def fit(separator: str) -> tuple[int, int]:
        return sum(title.strip(' "') in types for title in splits[separator]), len(splits[separator])

    separator = max(splits, key=fit)
    if fit(separator)[0] == 0:
        raise InputError(
            f"{name}: the first line, {header[:80]!r}, names none of the columns {', '.join(types)}. "
            "A CSV file starts with a header that spells them as they are declared."
        )
    return separator, splits[separator]


def _parse(name: str, text: bytes, body: bytes, separator: str, width: int) -> pa.Table:
    names = [str(number) for number in range(width)]
    parse = partial(
        pyarrow.csv.read_csv,
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=_NULLS,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    layout = partial(pyarrow.csv.ParseOptions, delimiter=separator, newlines_in_values=b'"' in body)
    body = body or b"\n"
    try:
        table = parse(
            pa.BufferReader(body), pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES), layout()
        )
    except pa.ArrowInvalid:
        _check_strictly(name, text, separator, width)
        # What is left is lines of spaces, which are skipped, or a cell longer than a block.
        whole = pyarrow.csv.ReadOptions(
            column_names=names, block_size=min(len(body) + 1, _LONGEST_CELL), use_threads=False
        )
        try:
            return parse(pa.BufferReader(body), whole, layout(invalid_row_handler=_skip_if_blank))
        except pa.ArrowInvalid as error:
            raise InputError(f"{name} is not readable as CSV: {error}") from error
    # Arrow lets a quote that is never closed swallow the lines after it.
    if b'"' in body and (body.count(b'"') % 2 or any(_has_line_break(column) for column in table.columns)):
        _check_strictly(name, text, separator, width)
    return table


def _skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"


def _has_line_break(column: pa.ChunkedArray) -> bool:
    return any(pc.any(pc.match_substring(column, mark)).as_py() for mark in "\r\n")


def _check_strictly(name: str, text: bytes, separator: str, width: int) -> None:
    for line, cells in _records(name, text, separator):
        if len(cells) != width:
            raise InputError(f"{name}, line {line}: {len(cells)} values, but the header has {width} columns.")


def _records(name: str, text: bytes, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows that Arrow gives, each with the line where it starts. Slow, so only for trouble."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), _LONGEST_CELL)))
    reader = csv.reader(io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""), delimiter=separator, strict=True)
    line = 1
    width = 0
    try:
        for cells in reader:
            is_spaces = len(cells) == 1 and not cells[0].strip()
            if cells and (width == 1 or not is_spaces):
                width = width or len(cells)
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: a quote is not closed, or text follows it ({error}).") from None


def _line_of(name: str, text: bytes, separator: str, kept: NDArray[np.int64] | None, row: int) -> str:
    record = 1 + (row if kept is None else int(kept[row]))
    for line, _ in islice(_records(name, text, separator), record, None):
        return f"line {line}"
    return f"row {record}"


def _drop_blank_rows(cells: pa.Table) -> tuple[pa.Table, NDArray[np.int64] | None]:
    """Drops rows such as ",,,". Also returns the positions of the rest, if any was dropped."""
    if not pc.any(_is_blank(cells.column(0))).as_py():
        return cells, None
    kept = pc.invert(reduce(pc.and_, map(_is_blank, cells.columns)))
    return cells.filter(kept), np.flatnonzero(kept.to_numpy())


def _is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.fill_null(pc.equal(pc.utf8_trim_whitespace(column), ""), True)


def _with_non_text_nulls(column: pa.ChunkedArray) -> pa.ChunkedArray:
    is_null = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(_NON_TEXT_NULLS))
    return pc.if_else(is_null, None, column) if pc.any(is_null).as_py() else column


def _refuse_thousands(rows: RawRows, types: Mapping[str, DType]) -> None:
    """Where semicolons separate cells, 1.234 often means 1234. Only another use of the point settles that."""
    for name, column in rows.columns.items():
        if types.get(name) not in (DType.INT, DType.FLOAT):
            continue
        unclear = pc.match_substring_regex(column, _MAYBE_THOUSANDS)
        if pc.any(unclear).as_py() and pc.all(pc.equal(unclear, pc.match_substring(column, "."))).as_py():
            row = first_true(unclear)
            raise rows.error_at(
                row,
                name,
                f"the point in '{column[row]}' may mark thousands or decimals. "
                "Save the file with commas between cells and no thousands marks",
            )
