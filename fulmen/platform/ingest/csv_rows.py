"""Splits CSV into columns of text, a block at a time. No type is guessed, so `007` stays `007`.

Arrow parses the cells. It knows no line numbers and lets an open quote swallow lines, so records are found here.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.csv_header import Header, find_header
from fulmen.platform.ingest.rows import BrokenRow, RawRows, Wanted
from fulmen.platform.ingest.text import Lines, count_lines

#: Null in every column, unless quoted.
CSV_NULLS = ["", "NA", "null", "NULL"]

#: A quote that is still open after this much is taken to have no end.
_LONGEST_RECORD = 64 * 2**20
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n)")
_OPEN_QUOTE = rb'"[^"]*+(?>(?:""[^"]*+)*)'


class _Grammar:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.separator = header.separator.encode()
        mark, pad = re.escape(self.separator), rb" *+" if header.is_padded else b""
        quoted, bare = _OPEN_QUOTE + b'"', rb'(?!")[^%s\r\n]*+' % mark
        cell = rb"%s(?>%s *+|%s)" % (pad, quoted, bare)
        leading = rb"(?>(?:%s%s)*)" % (cell, mark)
        self.record = re.compile(leading + cell + rb"(?>\r\n|\r|\n)")
        self.records = re.compile(rb"(?>(?:%s)*)" % self.record.pattern)
        self.unfinished = re.compile(leading + pad + _OPEN_QUOTE + rb"\Z")
        self.cell = re.compile(rb"%s(?:(%s) *|(%s))(%s|\r\n|\r|\n)" % (pad, quoted, bare, mark))
        spaced = rb" *+%s *+" % quoted
        full = rb"%s(?>(?:%s%s)*)%s" % (spaced, mark, spaced, b"" if header.titles[-1] else mark + b"?")
        self.all_quoted = re.compile(rb"(?>(?:(?>%s|[ %s]*+)[\r\n])*)" % (full, mark))
        self.spaces_after_quote = re.compile(rb'" +[%s\r\n]' % mark)

    def numbered(self, lines: Lines) -> Iterator[tuple[int, bytes]]:
        """Each record that Arrow gives, with the line where it starts."""
        line = lines.first
        for record in self.record.findall(lines.text):
            if record.strip(b"\r\n"):
                yield line, record
            line += count_lines(record)

    def width(self, record: bytes) -> int:
        return len(self.cell.findall(record)) if b'"' in record else record.count(self.separator) + 1


def read_csv(
    name: str, from_start: Callable[[], Iterator[Lines]], wanted: Wanted, notes: dict[str, None]
) -> Iterator[RawRows]:
    header, blocks = find_header(name, from_start(), wanted, notes)
    if header is None:
        yield RawRows([], {}, 0)
        return
    titles = wanted.named(name, [title or f"column {number}" for number, title in enumerate(header.titles, start=1)])
    grammar = _Grammar(header)
    typed = [title for title in titles if wanted.types.get(title, DType.STR) is not DType.STR]

    def again() -> Iterator[tuple[Lines, list[BrokenRow]]]:
        return _whole_records(find_header(name, from_start(), wanted, {})[1], grammar)

    @cache
    def quotes_everything() -> bool:
        """A program that quotes even numbers and times has no way to write null but in quotes."""
        return bool(typed) and all(grammar.all_quoted.fullmatch(lines.text) for lines, _ in again())

    def read(lines: Lines, broken: list[BrokenRow]) -> RawRows:
        try:
            return _read_block(lines, broken, grammar, titles, wanted)
        except pa.ArrowException as error:
            raise InputError(f"{name}, from line {lines.first} on, is not readable as CSV: {error}") from error

    @cache
    def writes_null_as(word: str) -> bool:
        """Whether the word stands for a number or a time anywhere. Otherwise "NA" may well be Namibia."""
        blocks = (read(*each) for each in again() if f'"{word}"'.encode() in each[0].text)
        return any(pc.any(pc.equal(block.columns[title], word)).as_py() for block in blocks for title in typed)

    for lines, broken in _whole_records(blocks, grammar):
        block = read(lines, broken)
        for word in CSV_NULLS if b'"' in lines.text else ():
            if f'"{word}"'.encode() in lines.text and quotes_everything() and (not word or writes_null_as(word)):
                block = replace(block, columns={title: _as_null(cells, word) for title, cells in block.columns.items()})
        yield block


def _whole_records(blocks: Iterator[Lines], grammar: _Grammar) -> Iterator[tuple[Lines, list[BrokenRow]]]:
    """Moves the end of each block out of any quotes, and blanks the lines whose quotes are wrong."""
    carried = Lines(0, b"")
    for block in chain(blocks, [None]):
        first = carried.first if carried.text or block is None else block.first
        text, carried = carried.text + (b"" if block is None else block.text), Lines(0, b"")
        if b'"' not in text:
            if block is not None:
                yield Lines(first, text), []
            continue
        pieces, broken = [], []
        start, line = 0, first
        while good := grammar.records.match(text, start):
            pieces.append(good[0])
            line += count_lines(good[0])
            bad = _LINE.match(text, good.end())
            if bad is None:
                break
            may_go_on = block is not None and len(text) - good.end() < _LONGEST_RECORD
            if may_go_on and grammar.unfinished.match(text, good.end()):
                carried = Lines(line, text[good.end() :])
                break
            broken.append(BrokenRow(line, "a quote is not closed, or text follows it", bad[1].decode()))
            pieces.append(b"\r\n")
            start, line = bad.end(), line + 1
        yield Lines(first, b"".join(pieces)), broken


def _read_block(
    lines: Lines, broken: list[BrokenRow], grammar: _Grammar, titles: Sequence[str], wanted: Wanted
) -> RawRows:
    numbered = cache(lambda: list(grammar.numbered(lines)))
    try:
        cells = _parse(lines.text, grammar)
    except pa.ArrowInvalid:
        whole = []
        for line, record in numbered():
            if (width := grammar.width(record)) == len(titles):
                whole.append((line, record))
            elif record.strip(grammar.separator + b" \t\r\n\x1a"):
                problem = f"{width} value{'s' * (width != 1)}, but the header has {len(titles)} columns"
                broken.append(BrokenRow(line, problem, record.decode().rstrip("\r\n")))
        numbered()[:] = whole
        cells = _parse(b"".join(record for _, record in whole), grammar)
    cells, kept = _drop_blank_rows(cells)
    # A separator at the end of each line makes a column with no name and no values.
    columns = {
        title: column
        for title, written, column in zip(titles, grammar.header.titles, cells.columns, strict=True)
        if written or column.null_count < len(column)
    }
    return RawRows(
        list(columns),
        {title: column for title, column in columns.items() if wanted.keeps(title)},
        cells.num_rows,
        lambda row: numbered()[row if kept is None else kept[row].as_py()][0],
        "line",
        "csv",
        grammar.header.separator,
        not all(grammar.header.titles),
        broken,
    )


def _parse(text: bytes, grammar: _Grammar) -> pa.Table:
    if grammar.header.is_padded or (b'"' in text and grammar.spaces_after_quote.search(text)):
        text = b"".join(chain.from_iterable(grammar.cell.findall(text)))
    names = [str(number) for number in range(len(grammar.header.titles))]
    return pyarrow.csv.read_csv(
        # Arrow refuses empty text, and would drop a byte-order mark at the start of a block.
        pa.BufferReader(b"\n" + text),
        pyarrow.csv.ReadOptions(column_names=names, block_size=min(len(text) + 2, 2**31 - 1), use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=grammar.header.separator, newlines_in_values=b'"' in text),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=CSV_NULLS,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )


def _drop_blank_rows(cells: pa.Table) -> tuple[pa.Table, pa.Array | None]:
    """Drops rows such as ",,,". Also returns the positions of the rest, if any may have been dropped."""
    if not pc.any(_is_blank(cells.column(0))).as_py():
        return cells, None
    kept = pc.invert(reduce(pc.and_, map(_is_blank, cells.columns)))
    return cells.filter(kept), pc.indices_nonzero(kept)


def _as_null(column: pa.ChunkedArray, word: str) -> pa.ChunkedArray:
    return pc.if_else(pc.equal(column, word), None, column)


def _is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.fill_null(pc.equal(pc.utf8_trim_whitespace(column), ""), True)
