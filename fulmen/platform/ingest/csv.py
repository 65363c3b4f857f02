"""Reads CSV as columns of text, a block at a time. No type is guessed, so `007` stays `007`.

1. `read_lines` decodes the bytes, and cuts them into blocks of whole lines. JSON is read through it too.
2. `_find_header` finds the header below any title, and with it the separator.
3. Arrow splits each block into cells.
4. Arrow knows no line numbers, lets an open quote swallow the rows after it, and reads `"b"c` as `bc`. So a block whose
   quotes are not simple, or that Arrow refuses, first goes through Python's strict reader, which finds the bad lines.
5. `_CsvReader` decides what the file leaves open: whether a backslash escapes, and whether NA is null.
"""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from itertools import chain
from typing import Any, Final, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.coerce import as_null
from fulmen.platform.ingest.formats import BACKSLASH_QUOTES, NO_QUOTES, STANDARD_QUOTES, ReadOptions
from fulmen.platform.ingest.rows import BrokenRow, ColumnSelection, RawRows
from fulmen.platform.ingest.values import NULL_WORDS

FORMATS = "CSV, JSON Lines, Parquet or Arrow"

_ADVICE = (
    "Name its encoding with --encoding, as in cp1252, cp1250, shift_jis, utf-16-le or utf-32, or save it as UTF-8. "
    f"If it is not text, save it as {FORMATS}."
)
#: Bytes that do not fit become a character that cannot be encoded, so the error of encoding tells their line.
_MARK_BAD_BYTES = "fulmen-mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\ud800", getattr(error, "end", 0)))
_NUL_IN_FIRST_LINE = re.compile(rb"[^\r\n\0]*\0")

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 100
_BYTES_SEARCHED = 2**20
_MAX_COLUMNS = 50_000
_FIRST_LINES = re.compile(rb"\s*(?:[^\r\n]*(?:\r\n|\r|\n)){0,%d}" % _LINES_SEARCHED)

#: Null in every column unless quoted, if the user has not listed other words.
CSV_NULLS = ["", "NA", "null", "NULL", "\\N"]

#: R's word for null is also Namibia, North America and sodium, so a file has to show what it means by it.
_NA = "NA"
#: Numbers, dates and truth values as programs write them.
_NOT_TEXT = r"^(?:-?[0-9][0-9.,:/ TZeE+-]*|TRUE|FALSE|True|False|true|false)$"
#: What R writes without quotes.
_BARE_IN_R = r"[-+.0-9]|(?:Inf|NaN|NA|TRUE|FALSE)$"
_BAD_QUOTE = "a quote is not closed, or text follows it (if the file quotes no cell, give --quoting none)"
_QUOTE = ord('"')
_SPACE_AFTER_QUOTE = re.compile(rf'" +[{_SEPARATORS}\r\n]'.encode())
_ESCAPE = re.compile(rb'\\["\\]')
_UNESCAPED = {b'\\"': b'""', b"\\\\": b"\\"}

#: A quote that is still open after this much is taken to have no end.
_MAX_RECORD_BYTES = 64 * 2**20
# Python has one limit for all readers in a process, and its default of 128 kB is too low for a cell.
csv.field_size_limit(max(csv.field_size_limit(), _MAX_RECORD_BYTES))


class Lines(NamedTuple):
    #: The number of the first line.
    first: int
    #: Whole lines in UTF-8, each with its line end.
    text: bytes


def _count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def read_lines(name: str, stream: Any, encoding: str | None, block_bytes: int) -> Iterator[Lines]:
    """The text is UTF-8, unless a byte-order mark or else `encoding` says otherwise."""
    buffered, codec, first = io.BufferedReader(stream), codecs.lookup(encoding or "utf-8"), 1
    try:
        # webencodings would take the byte-order mark of UTF-32 for that of UTF-16, with which it begins.
        if not codec.name.startswith("utf-32"):
            codec = webencodings.decode(buffered.peek()[:4], webencodings.Encoding(codec.name, codec))[1].codec_info
        with io.TextIOWrapper(buffered, codec.name, _MARK_BAD_BYTES, newline="") as reader:
            while block := reader.read(block_bytes) + reader.readline():
                text = (block.removeprefix("\ufeff") if first == 1 else block).encode()
                if first == 1 and _NUL_IN_FIRST_LINE.match(text):
                    raise InputError(f"{name} has NUL characters in its first line. {_ADVICE}")
                yield Lines(first, text if text.endswith((b"\r", b"\n")) else text + b"\n")
                first += _count_lines(text)
    except UnicodeError as error:
        if isinstance(error, UnicodeEncodeError):
            first += _count_lines(error.object[: error.start].encode())
        raise InputError(f"{name}, line {first}: this is not {codec.name.upper()} text. {_ADVICE}") from None


@dataclass(frozen=True)
class Header:
    separator: str
    titles: list[str]
    #: Written as "a, b, c", so that spaces before a cell are part of the separator.
    is_padded: bool
    #: Every title is in quotes.
    is_quoted: bool
    #: The lines that it takes up, from 0.
    start: int
    stop: int


def _find_header(
    name: str, blocks: Iterator[Lines], wanted: ColumnSelection, notes: dict[str, None]
) -> tuple[Header | None, Iterator[Lines]]:
    """The first line that names the most declared columns, and the lines after it. None for a blank file."""
    text = b""
    for block in blocks:
        text += block.text
        if len(text) > _BYTES_SEARCHED or _count_lines(text.lstrip()) > _LINES_SEARCHED:
            break
    head = _FIRST_LINES.match(text, 0, _BYTES_SEARCHED)
    assert head is not None, "the pattern matches empty text"
    encoded = head[0].splitlines(keepends=True)
    lines = [line.decode() for line in encoded]
    filled = [number for number, line in enumerate(lines) if line.strip(f'{_SEPARATORS} "\r\n')]
    if not filled and head.end() == len(text):
        return None, blocks

    header, best_count = None, 0
    for number in filled:
        readings = filter(None, (_as_header(lines, number, separator) for separator in _SEPARATORS))
        best = max(readings, key=lambda reading: (_count_declared(reading, wanted), len(reading.titles)), default=None)
        if best is not None and _count_declared(best, wanted) > best_count:
            header, best_count = best, _count_declared(best, wanted)
        if best_count == len(wanted.types):
            break
    if header is None:
        first = (lines[filled[0]] if filled else text[:80].decode(errors="ignore")).strip()[:80]
        raise InputError(
            f"{name}: the first line, {first!r}, names none of the columns {', '.join(wanted.types)}, and nor do the "
            "next ones. A CSV file needs a header, with commas, semicolons, tabs or bars between the names."
        )
    for number in filled[: filled.index(header.start)]:
        cells = above.titles if (above := _as_header(lines, number, header.separator)) else []
        if 2 * cells.count("") < len(cells) and _has_values(cells, header, wanted):
            raise InputError(
                f"{name}, line {number + 1}: this looks like a row, but the header is on line {header.start + 1}."
            )
        notes[f"{name}: the header is on line {header.start + 1}. What stands above it was skipped."] = None
    rest = Lines(header.stop + 1, text[sum(map(len, encoded[: header.stop])) :])
    return header, chain([rest], blocks)


def _as_header(lines: Sequence[str], start: int, separator: str) -> Header | None:
    try:
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        titles = [title.strip() for title in next(reader)]
    except csv.Error:
        return None
    if len(titles) > _MAX_COLUMNS:
        return None
    spaces = lines[start].count(f"{separator} ")
    is_padded = spaces > 0 and spaces >= len(titles) - 1 - (titles[-1] == "")
    is_quoted = lines[start].count('"') >= 2 * len(titles)
    return Header(separator, titles, is_padded, is_quoted, start, start + reader.line_num)


def _count_declared(header: Header, wanted: ColumnSelection) -> int:
    return len(set(map(wanted.meant_by, header.titles)) - {None})


def _has_values(cells: list[str], header: Header, wanted: ColumnSelection, nulls: Sequence[str] = ()) -> bool | None:
    """Whether cells fill the header, with digits under each number and time. None if they have nothing there."""
    if len(cells) != len(header.titles):
        return False
    fits = [
        any(map(str.isdigit, cell))
        for title, cell in zip(header.titles, map(str.strip, cells), strict=True)
        if wanted.types.get(wanted.meant_by(title) or "") in (DType.INT, DType.FLOAT, DType.DATETIME)
        and not (cell.lower() in NULL_WORDS or cell in nulls)
    ]
    return all(fits) if fits else None


@dataclass(frozen=True)
class _Dialect:
    header: Header
    quoting: str

    def is_simple(self, text: bytes) -> bool:
        """Whether Arrow can be trusted with it: each line is a row, and quotes stand only around whole cells."""
        if self.header.is_padded or (self.quoting == BACKSLASH_QUOTES and _ESCAPE.search(text)):
            return False
        if self.quoting == NO_QUOTES or b'"' not in text:
            return True
        data = np.frombuffer(text, np.uint8)
        quotes, line_ends = np.flatnonzero(data == _QUOTE), np.flatnonzero((data == ord("\n")) | (data == ord("\r")))
        if (np.searchsorted(quotes, line_ends) % 2).any():
            return False
        # Before the first byte, index -1 finds the line end that the text ends with.
        neighbours = data[quotes[::2] - 1].tobytes() + data[quotes[1::2] + 1].tobytes()
        return not neighbours.translate(None, b'"\r\n' + self.header.separator.encode())

    def records(self, lines: Sequence[bytes], start: int) -> Iterator[tuple[list[bytes], int]]:
        """From that line on, the lines of each record as standard CSV, and its width. Raises csv.Error."""
        taken: list[bytes] = []

        def as_needed() -> Iterator[str]:
            for number in range(start, len(lines)):
                line = lines[number]
                if self.header.is_padded or _QUOTE in line or taken:
                    # The reader takes another line for the same record only while a quote is open.
                    line = self._as_standard(b'"' + line)[1:] if taken else self._as_standard(line)
                taken.append(line)
                yield line.decode()

        quoting: Final = csv.QUOTE_NONE if self.quoting == NO_QUOTES else csv.QUOTE_MINIMAL
        for cells in csv.reader(as_needed(), delimiter=self.header.separator, quoting=quoting, strict=True):
            yield taken, len(cells)
            taken = []

    def _as_standard(self, line: bytes) -> bytes:
        """Removes spaces around cells, and doubles escaped quotes.

        Neither library allows a space after a quote, and their escape character also drops the backslash of C:\\temp.
        """
        has_escapes = self.quoting == BACKSLASH_QUOTES and b"\\" in line
        if not (has_escapes or self.header.is_padded or _SPACE_AFTER_QUOTE.search(line)):
            return line
        parts = self._cell_start.split(line)
        if has_escapes:
            parts[1::2] = [_ESCAPE.sub(lambda found: _UNESCAPED[found[0]], cell or b"") for cell in parts[1::2]]
        return b"".join(filter(None, parts))

    @cached_property
    def _cell_start(self) -> re.Pattern[bytes]:
        """Matches the spaces that start a cell, and a quoted cell, which it captures, with the spaces after it."""
        mark, pad = re.escape(self.header.separator), " *" if self.header.is_padded else ""
        inside = r'[^"\\]+|""|\\.' if self.quoting == BACKSLASH_QUOTES else '[^"]+|""'
        quoted = "()" if self.quoting == NO_QUOTES else rf'(?:("(?:{inside})*+"?)(?: +(?=[{mark}\r\n]))?)?'
        return re.compile(f"(?<![^{mark}]){pad}{quoted}".encode(), re.DOTALL)

    def parse(self, text: bytes, titles: list[str], nulls: list[str]) -> dict[str, pa.ChunkedArray]:
        """The columns of standard CSV. A word is null only without quotes."""
        names = [str(number) for number in range(len(titles))]
        table = pyarrow.csv.read_csv(
            # Arrow refuses empty text, and would drop a byte-order mark at the start of a block.
            pa.BufferReader(b"\n" + text),
            pyarrow.csv.ReadOptions(column_names=names, block_size=min(len(text) + 2, 2**31 - 1), use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self.header.separator,
                quote_char=self.quoting != NO_QUOTES and '"',
                newlines_in_values=b'"' in text,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=nulls,
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        return dict(zip(titles, table.columns, strict=True))


class _ParsedLines:
    """The cells of some lines, under their titles."""

    def __init__(self, lines: Lines, dialect: _Dialect, titles: list[str], nulls: list[str], may_go_on: bool) -> None:
        self._lines, self._dialect, self._titles = lines, dialect, titles
        #: The good rows, as standard CSV.
        self.text = lines.text
        self.broken: list[BrokenRow] = []
        #: The lines of each record that has several, by the number of its first.
        self.spanning: dict[int, list[bytes]] = {}
        #: A last record whose quote the next block may close.
        self.unfinished: Lines | None = None
        if dialect.is_simple(lines.text):
            with suppress(pa.ArrowInvalid):
                self.cells = dialect.parse(lines.text, titles, nulls)
                return
        good = dict(self._read_strictly(may_go_on))
        self.text, self.numbers = b"".join(good.values()), list(good)
        self.cells = dialect.parse(self.text, titles, nulls)

    def _read_strictly(self, may_go_on: bool) -> Iterator[tuple[int, bytes]]:
        """Each good record, with the number of its first line."""
        lines, first, start = self._lines.text.splitlines(keepends=True), self._lines.first, 0
        columns, blank = len(self._titles), self._dialect.header.separator.encode() + b" \t\r\n\x1a"
        while start < len(lines):
            try:
                for taken, width in self._dialect.records(lines, start):
                    if len(taken) > 1:
                        self.spanning[first + start] = taken
                    if width == columns:
                        yield first + start, b"".join(taken)
                    elif (text := b"".join(lines[start : start + len(taken)])).strip(blank):
                        problem = f"{width} value{'s' * (width != 1)}, but the header has {columns} columns"
                        self.broken.append(BrokenRow(first + start, problem, text.decode().rstrip("\r\n")))
                    start += len(taken)
            except csv.Error as error:
                if may_go_on and "end of data" in str(error) and sum(map(len, lines[start:])) < _MAX_RECORD_BYTES:
                    self.unfinished = Lines(first + start, b"".join(lines[start:]))
                    return
                # Only its first line is given up, so that the rows after a stray quote are still read.
                self.broken.append(BrokenRow(first + start, _BAD_QUOTE, lines[start].decode().rstrip("\r\n")))
                start += 1

    @cached_property
    def numbers(self) -> list[int]:
        """The line of each row. Unless the strict reader has set them, each line that is not empty is a row."""
        return [number for number, line in enumerate(self.text.splitlines(), self._lines.first) if line]

    def rows(self, cells: dict[str, pa.ChunkedArray]) -> RawRows:
        """All but the blank ones, such as ",,,"."""
        header, first = self._dialect.header, cells[self._titles[0]]
        kept: Sequence[int] = range(len(first))
        if pc.any(_is_blank(first)).as_py():
            indices = pc.indices_nonzero(pc.invert(reduce(pc.and_, map(_is_blank, cells.values()))))
            kept, cells = indices.to_numpy(), {title: pc.take(column, indices) for title, column in cells.items()}
        return RawRows(
            self._titles,
            dict(cells),
            len(kept),
            lambda row: self.numbers[kept[row]],
            "line",
            "csv",
            header.separator,
            not all(header.titles),
            self.broken,
        )

    @cached_property
    def written(self) -> dict[str, pa.ChunkedArray]:
        """The cells with their quotes, if they have any. Arrow leaves those in when each is written three times."""
        return self._dialect.parse(self.text.replace(b'"', b'"""'), self._titles, [""])

    def may_have_unquoted(self, word: str) -> bool:
        """A quick test for a cell that is just this word. The word comes first, since a literal is found fastest."""
        mark = re.escape(self._dialect.header.separator)
        return bool(re.search(rf"{word}(?<![^{mark}\r\n]{word})[{mark}\r\n]".encode(), self.text))


def read_csv(
    name: str,
    from_start: Callable[[], Iterator[Lines]],
    wanted: ColumnSelection,
    options: ReadOptions,
    notes: dict[str, None],
    is_whole: bool = True,
) -> Iterator[RawRows]:
    """`from_start` gives the lines anew at each call. In a request `is_whole` is False: no row explains another."""
    header, blocks = _find_header(name, from_start(), wanted, notes)
    if header is None:
        yield RawRows([], {}, 0)
        return

    def again() -> Iterator[Lines]:
        return _find_header(name, from_start(), wanted, {})[1] if is_whole else iter(())

    yield from _CsvReader(name, header, again, wanted, options, notes).blocks(blocks)


class _CsvReader:
    """Reads the lines below a header. Where a block has two readings, it consults the whole file through `again`."""

    def __init__(
        self,
        name: str,
        header: Header,
        again: Callable[[], Iterator[Lines]],
        wanted: ColumnSelection,
        options: ReadOptions,
        notes: dict[str, None],
    ) -> None:
        self._name, self._wanted, self._options, self._notes = name, wanted, options, notes
        self._header, self._again = header, again
        titles = [title or f"column {number}" for number, title in enumerate(header.titles, start=1)]
        self._titles = wanted.named(name, titles)
        self._typed = [title for title in self._titles if wanted.types.get(title, DType.STR) is not DType.STR]
        self._texts = [title for title in self._titles if wanted.keeps(title) and title not in self._typed]
        self._stands_for_a_value = cache(self._find_among_values)
        #: For NA, null and NULL, the line and column where each first stands unquoted among text.
        self._first_places: dict[str, str] = {}

    def blocks(self, body: Iterator[Lines]) -> Iterator[RawRows]:
        """An unquoted NA is read as null at once. If the file never shows that it is, the error comes at the end."""
        for block in self._split(body, CSV_NULLS if self._options.null_values is None else [""]):
            if self._options.quoting is None:
                self._check_quoted_line_ends(block)
            if self._options.null_values is None:
                self._keep_carried_na(block)
                self._track_null_words(block)
            yield self._wanted_part(block.rows(block.cells), block.text)
        if _NA in self._first_places and not self._writes_null_as_na:
            raise InputError(
                f"{self._first_places[_NA]}: NA may be null, or text such as the code of Namibia, and nothing else in "
                "the file tells. Say which with --null-values NA, or with --null-values '' if no word is null. Or "
                "leave null cells empty, and quote the text."
            )

    def _split(self, body: Iterator[Lines], nulls: list[str], quoting: str | None = None) -> Iterator[_ParsedLines]:
        """A record that a block leaves unfinished is read with the next one."""
        unfinished: Lines | None = None
        for lines in chain(body, [None]):
            text = Lines(unfinished.first, unfinished.text + (lines.text if lines else b"")) if unfinished else lines
            if text is None:
                return
            dialect = _Dialect(self._header, quoting or self._options.quoting or self._quoting_for(text))
            try:
                block = _ParsedLines(text, dialect, self._titles, nulls, may_go_on=lines is not None)
            except pa.ArrowException as error:
                raise InputError(f"{self._name}, from line {text.first} on, is not readable as CSV: {error}") from error
            unfinished = block.unfinished
            yield block

    def _quoting_for(self, lines: Lines) -> str:
        """Text with no escape in it reads the same either way."""
        return BACKSLASH_QUOTES if _ESCAPE.search(lines.text) and self._has_escapes else STANDARD_QUOTES

    @cached_property
    def _has_escapes(self) -> bool:
        """In `"27\\" monitor"` the backslash escapes, and in `"C:\\"` it does not. The wrong reading breaks rows."""

        def count_broken(quoting: str) -> int:
            return sum(len(block.broken) for block in self._split(self._again(), [""], quoting))

        if not any(b'\\"' in lines.text for lines in self._again()):
            return False
        broken = count_broken(STANDARD_QUOTES)
        return broken > 0 and count_broken(BACKSLASH_QUOTES) < broken

    def _wanted_part(self, block: RawRows, text: bytes) -> RawRows:
        """Arrow has made null of the unquoted words. This adds the words that are null even in quotes."""
        if (words := self._options.null_values) is None:
            quoted = [word for word in CSV_NULLS if b'"' in text and f'"{word}"'.encode() in text]
            words = list(filter(self._is_null_in_quotes, quoted))
        # A separator at the end of each line makes a column with no title and no values.
        columns = {
            title: block.columns[title]
            for title, written in zip(self._titles, self._header.titles, strict=True)
            if written or pc.count(block.columns[title]).as_py()
        }
        kept = {
            title: as_null(cells, words) if title in self._texts else cells
            for title, cells in columns.items()
            if self._wanted.keeps(title)
        }
        return replace(block, names=list(columns), columns=kept)

    def _check_quoted_line_ends(self, block: _ParsedLines) -> None:
        """In a file that quotes nothing, `"red shoes` and a later `tv 55"` would swallow the rows between them."""
        for line, (first, *others) in block.spanning.items():
            if self._is_row(first) and self._is_row(others[-1]):
                raise InputError(
                    f"{self._name}, line {line}: a quote opens here and closes on line {line + len(others)}, yet each "
                    "of the two lines looks like a row. Say which with --quoting none, if quotes are part of the "
                    "text, or --quoting standard, if they enclose one cell."
                )

    def _is_row(self, line: bytes) -> bool:
        """Whether a line, split at every separator, has the header's columns with numbers and times in their places."""
        separator = self._header.separator
        cells = line.decode().split(separator)
        has_values = _has_values(cells, self._header, self._wanted, self._options.null_values or ())
        # Commas are common in prose, so their count alone shows nothing.
        return separator != "," and len(cells) > 1 if has_values is None else has_values

    def _is_null_in_quotes(self, word: str) -> bool:
        """A program that quotes even numbers and times has no way to write null but in quotes."""
        return self._quotes_everything and (word in ("", "\\N") or self._stands_for_a_value(word))

    @cached_property
    def _quotes_everything(self) -> bool:
        return bool(self._typed) and self._quotes_all_but(None)

    def _quotes_all_but(self, bare: str | None) -> bool:
        """Whether every cell is in quotes, but for empty ones and those that start like `bare`, if that is given."""
        has_quotes = False
        for block in self._split(self._again(), [""]):
            has_quotes = has_quotes or b'"' in block.text
            columns = block.rows(block.written).columns
            for cells, title in zip(columns.values(), self._header.titles, strict=True):
                fits = pc.match_substring_regex(cells, f'^(?:"|{bare})') if bare else pc.starts_with(cells, '"')
                if not pc.all(pc.fill_null(fits, bool(bare) or not title), min_count=0).as_py():
                    return False
        return has_quotes and self._options.quoting != NO_QUOTES

    def _keep_carried_na(self, block: _ParsedLines) -> None:
        """In a column that is only carried, NA is never an error. It is text unless the file shows that it is null."""
        carried = [title for title in self._texts if title not in self._wanted.types and block.cells[title].null_count]
        if carried and block.may_have_unquoted(_NA) and not self._writes_null_as_na:
            for title in carried:
                block.cells[title] = pc.if_else(pc.equal(block.written[title], _NA), _NA, block.cells[title])

    def _track_null_words(self, block: _ParsedLines) -> None:
        """Finds the first place where each word that might also be text became null in a declared text column."""
        titles = [title for title in self._texts if title in self._wanted.types and block.cells[title].null_count]
        for word in (_NA, "null", "NULL"):
            if not titles or word in self._first_places or not block.may_have_unquoted(word):
                continue
            firsts = [(pc.index(block.written[title], word).as_py(), title) for title in titles]
            if found := [(row, title) for row, title in firsts if row >= 0]:
                row, title = min(found)
                place = self._first_places[word] = f'{self._name}, line {block.numbers[row]}, column "{title}"'
                if word != _NA:
                    note = f"{place}: {word} was read as null. If it is text, quote it or give --null-values."
                    self._notes[note] = None

    @cached_property
    def _writes_null_as_na(self) -> bool:
        """Whether NA also stands for a number, or the writer would have quoted it as text, as R and readr do."""
        if self._stands_for_a_value(_NA) or self._has_quoted(_NA):
            return True
        # Some writers quote only the header, and some quote any text with a space. Neither alone proves anything.
        needs_no_quotes = rf'[^"{self._header.separator}\r\n]+' if self._header.is_quoted else r"\w+"
        return self._has_quoted(needs_no_quotes) and self._quotes_all_but(_BARE_IN_R)

    def _has_quoted(self, pattern: str) -> bool:
        blocks = self._split(self._again(), [""]) if self._options.quoting != NO_QUOTES else ()
        columns = (cells for block in blocks if b'"' in block.text for cells in block.written.values())
        return any(pc.any(pc.match_substring_regex(cells, f'^"{pattern}"$')).as_py() for cells in columns)

    def _find_among_values(self, word: str) -> bool:
        """Whether the word is in a column that is not text: by its declaration, or else by all its other cells."""
        has_word, has_values, has_text = set[str](), set[str](), set[str]()
        for block in self._split(self._again(), [other for other in CSV_NULLS if other != _NA]):
            columns = block.cells
            has_word.update(title for title, cells in columns.items() if pc.index(cells, word).as_py() >= 0)
            if has_word.intersection(self._typed):
                return True
            for title in columns.keys() - self._wanted.types.keys() - has_text:
                if (are_values := _are_values(columns[title], word)) is not None:
                    (has_values if are_values else has_text).add(title)
        return bool(has_word & has_values - has_text)


def _are_values(cells: pa.ChunkedArray, word: str) -> bool | None:
    """Whether the cells other than this word are all numbers, times or bools. None if there are no others."""
    are_values: bool | None = pc.all(pc.match_substring_regex(as_null(pc.unique(cells), [word]), _NOT_TEXT)).as_py()
    return are_values


def _is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.fill_null(pc.equal(pc.utf8_trim_whitespace(column), ""), True)
