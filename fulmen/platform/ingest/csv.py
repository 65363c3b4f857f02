"""Reads CSV as columns of text, a block at a time. No type is guessed, so `007` stays `007`.

1. `read_lines` decodes the bytes, and cuts them into blocks of whole lines. JSON is read through it too.
2. `_find_header` finds the header below any title, and with it the separator.
3. `_whole_records` moves the end of each block out of any quotes, and takes out the lines whose quotes are wrong.
4. Arrow splits the records into cells.

Step 3 is ours because Arrow knows no line numbers, lets an open quote swallow the rest of the file, reads `"b"c` as
`bc`, and with an escape character also drops the backslashes of unquoted cells.
"""

import codecs
import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce
from itertools import chain
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.coerce import as_null
from fulmen.platform.ingest.formats import BACKSLASH_QUOTES, NO_QUOTES, ReadOptions
from fulmen.platform.ingest.rows import BrokenRow, ColumnSelection, RawRows
from fulmen.platform.ingest.times import ParseError, ParseOptions
from fulmen.platform.ingest.values import NULL_WORDS, convert

FORMATS = "CSV, JSON Lines, Parquet or Arrow"

_ADVICE = (
    "Name its encoding with --encoding, as in cp1252, cp1250, shift_jis, utf-16-le or utf-32, or save it as UTF-8. "
    f"If it is not text, save it as {FORMATS}."
)
_NUL_IN_FIRST_LINE = re.compile(rb"[^\r\n\0]*\0")

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 100
_BYTES_SEARCHED = 2**20
_MAX_COLUMNS = 50_000
_FIRST_LINES = re.compile(rb"\s*(?:[^\r\n]*(?:\r\n|\r|\n)){0,%d}" % _LINES_SEARCHED)
_STARTS_AS_NUMBER = re.compile(r"[+-]?\.?\d")

#: Null in every column unless quoted, if the user has not listed other words.
CSV_NULLS = ["", "NA", "null", "NULL", "\\N"]

#: R's word for null is also Namibia, North America and sodium, so a file has to show what it means by it.
_NA = "NA"
#: Numbers, dates and truth values as programs write them.
_NOT_TEXT = r"^(?:-?[0-9][0-9.,:/ TZeE+-]*|TRUE|FALSE|True|False|true|false)$"
_LIKE_A_NUMBER = re.compile(r"[-+\u2212]?[\d.,][\d\s.,'eE+-]*")
_LIKE_A_TIME = re.compile(r"\d{4}|\d[-/.]\w+[-/.]\d")
#: A quote that is still open after this much is taken to have no end.
_MAX_RECORD_BYTES = 64 * 2**20
_BAD_QUOTE = "a quote is not closed, or text follows it (if the file quotes no cell, give --quoting none)"
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n)")
_OPEN_QUOTE = rb'"[^"]*+(?>(?:""[^"]*+)*)'
_OPEN_QUOTE_WITH_ESCAPES = rb'"[^"\\]*+(?>(?:(?:""|\\(?s:.))[^"\\]*+)*)'
_ESCAPE = re.compile(rb'\\["\\]')
_UNESCAPED = {b'\\"': b'""', b"\\\\": b"\\"}


class Lines(NamedTuple):
    #: The number of the first line.
    first: int
    #: Whole lines in UTF-8, each with its line end.
    text: bytes


def _count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def read_lines(name: str, stream: IO[bytes], encoding: str | None, block_bytes: int) -> Iterator[Lines]:
    """The text is UTF-8, unless a byte-order mark or else `encoding` says otherwise."""
    chunks = iter(partial(stream.read, block_bytes), b"")
    for lines in _whole_lines(_decoded(name, chunks, encoding or "utf-8"), block_bytes):
        if lines.first == 1 and _NUL_IN_FIRST_LINE.match(lines.text):
            raise InputError(f"{name} has NUL characters in its first line. {_ADVICE}")
        yield lines


def _whole_lines(chunks: Iterable[bytes], block_bytes: int) -> Iterator[Lines]:
    first, size = 1, 0
    pending: list[bytes] = []
    for chunk in chunks:
        size += len(chunk)
        # A carriage return at the very end may be the first half of a line end.
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
        if end and size >= block_bytes:
            text = b"".join([*pending, chunk[:end]])
            yield Lines(first, text)
            first, pending, size = first + _count_lines(text), [chunk[end:]], len(chunk) - end
        else:
            pending.append(chunk)
    if rest := b"".join(pending):
        yield Lines(first, rest if rest.endswith(b"\n") else rest + b"\n")


def _decoded(name: str, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    codec = codecs.lookup(encoding)
    # webencodings would take the byte-order mark of UTF-32 for that of UTF-16, with which it begins.
    decoder = (
        codec.incrementaldecoder("strict")
        if codec.name.startswith("utf-32")
        else webencodings.IncrementalDecoder(webencodings.Encoding(encoding, codec), "strict")
    )
    line = 1
    for chunk in chain(chunks, [b""]):
        try:
            encoded = decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            used = getattr(decoder, "encoding", None) or webencodings.Encoding(encoding, codec)
            if isinstance(error, UnicodeDecodeError):
                line += used.codec_info.decode(error.object[: error.start], "ignore")[0].count("\n")
            raise InputError(f"{name}, line {line}: this is not {used.name.upper()} text. {_ADVICE}") from None
        line += encoded.count(b"\n")
        yield encoded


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
        if _is_data(_as_header(lines, number, header.separator), header, wanted):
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


def _is_data(line: Header | None, header: Header, wanted: ColumnSelection) -> bool:
    """Whether a line is as wide as the header, and has digits wherever it has something under a number or a time."""
    if line is None or len(line.titles) != len(header.titles):
        return False
    types = (wanted.types.get(wanted.meant_by(title) or "") for title in header.titles)
    numeric = (DType.INT, DType.FLOAT, DType.DATETIME)
    pairs = zip(line.titles, types, strict=True)
    cells = [cell for cell, dtype in pairs if dtype in numeric and cell.lower() not in NULL_WORDS]
    is_mostly_filled = 2 * line.titles.count("") < len(line.titles)
    return is_mostly_filled and bool(cells) and all(map(_STARTS_AS_NUMBER.match, cells))


class _Grammar:
    """The records and cells of standard CSV, or of CSV in whose quoted cells a backslash escapes, as Spark's does."""

    def __init__(self, header: Header, has_escapes: bool = False) -> None:
        self.header, self._has_escapes = header, has_escapes
        self.separator = header.separator.encode()
        mark, pad = re.escape(self.separator), rb" *+" if header.is_padded else b""
        open_quote = _OPEN_QUOTE_WITH_ESCAPES if has_escapes else _OPEN_QUOTE
        quoted, bare = open_quote + b'"', rb'(?!")[^%s\r\n]*+' % mark
        cell = rb"%s(?>%s *+|%s)" % (pad, quoted, bare)
        leading = rb"(?>(?:%s%s)*)" % (cell, mark)
        self.record = re.compile(leading + cell + rb"(?>\r\n|\r|\n)")
        self.records = re.compile(rb"(?>(?:%s)*)" % self.record.pattern)
        # Skips all but the quoted cells that hold a line end, and so fails if there is none.
        one_line = rb'"[^"\r\n]*+(?>(?:""[^"\r\n]*+)*)"'
        self.line_end_in_quotes = re.compile(rb'(?>(?:%s(?>%s *+|%s)[%s\r\n])*) *"' % (pad, one_line, bare, mark))
        self.unfinished = re.compile(leading + pad + open_quote + rb"\Z")
        self.cell = re.compile(rb"%s(?:(%s) *|(%s))(%s|\r\n|\r|\n)" % (pad, quoted, bare, mark))
        spaced = rb" *+%s *+" % quoted
        full = rb"%s(?>(?:%s%s)*)%s" % (spaced, mark, spaced, b"" if header.titles[-1] else mark + b"?")
        self.all_quoted = re.compile(rb"(?>(?:(?>%s|[ %s]*+)[\r\n])*)" % (full, mark))
        self.spaces_after_quote = re.compile(rb'" +[%s\r\n]' % mark)
        start, end = rb"(?<![^%s\r\n])%s" % (mark, pad), rb"(?=[%s\r\n])" % mark
        self._quoted_cell = re.compile(start + quoted)
        self._starts_with_quote = re.compile(start + rb'("[^%s\r\n]*+)' % mark)
        self.quoted_word = re.compile(start + rb'"\w+"' + end)
        self.quoted_phrase = re.compile(start + rb'"[^"%s\r\n]+"' % mark + end)
        self.quoted_na = re.compile(start + b'"%s"' % _NA.encode() + end)
        not_text = rb"[-+.0-9][^%s\r\n]*+|(?:Inf|NaN|NA|TRUE|FALSE|)%s" % (mark, end)
        self.all_text_quoted = re.compile(rb"(?>(?:%s(?>%s|%s)[%s\r\n])*)" % (pad, quoted, not_text, mark))

    def as_standard(self, records: bytes) -> bytes:
        """Whole records, with their escaped quotes doubled instead."""
        if not self._has_escapes:
            return records
        return self._quoted_cell.sub(lambda cell: _ESCAPE.sub(lambda found: _UNESCAPED[found[0]], cell[0]), records)

    def with_quotes_as_text(self, lines: Lines) -> Lines:
        """Lines in which a quote is a character like any other, as standard CSV."""
        text = self._starts_with_quote.sub(lambda cell: b'"%s"' % cell[1].replace(b'"', b'""'), lines.text)
        return Lines(lines.first, text)

    def numbered(self, lines: Lines) -> Iterator[tuple[int, bytes]]:
        """Each record that Arrow gives, with the line where it starts."""
        line = lines.first
        for record in self.record.findall(lines.text):
            if record.strip(b"\r\n"):
                yield line, record
            line += _count_lines(record)

    def may_have_unquoted(self, word: str, text: bytes) -> bool:
        """A quick test for a cell that is just this word. The word comes first, since a literal is found fastest."""
        literal, mark = word.encode(), re.escape(self.separator)
        return bool(re.search(rb"%s(?<![^%s\r\n ]%s)[%s\r\n]" % (literal, mark, literal, mark), text))

    def width(self, record: bytes) -> int:
        return len(self.cell.findall(record)) if b'"' in record else record.count(self.separator) + 1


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
        return _find_header(name, from_start(), wanted, {})[1]

    yield from _CsvReader(name, header, again if is_whole else None, wanted, options, notes).blocks(blocks)


class _CsvReader:
    """Reads the lines below a header. Where a block has two readings, it consults the whole file through `again`."""

    def __init__(
        self,
        name: str,
        header: Header,
        again: Callable[[], Iterator[Lines]] | None,
        wanted: ColumnSelection,
        options: ReadOptions,
        notes: dict[str, None],
    ) -> None:
        self._name, self._wanted, self._options, self._notes = name, wanted, options, notes
        self._is_whole, self._again = again is not None, again or (lambda: iter(()))
        self._grammar = _Grammar(header)
        titles = [title or f"column {number}" for number, title in enumerate(header.titles, start=1)]
        self._titles = wanted.named(name, titles)
        self._typed = [title for title in self._titles if wanted.types.get(title, DType.STR) is not DType.STR]
        self._texts = [title for title in self._titles if wanted.keeps(title) and title not in self._typed]
        self._stands_for_a_value = cache(self._find_among_values)
        #: For NA, null and NULL, the line and column where each first stands unquoted among text.
        self._first_places: dict[str, str] = {}
        #: A column that has NA, and so far only numbers, times or bools besides. It saves a pass over the file.
        self._na_witness: str | None = None

    def blocks(self, body: Iterator[Lines]) -> Iterator[RawRows]:
        """An unquoted NA is read as null at once. If the file never shows that it is, the error comes at the end."""
        for number, (lines, broken) in enumerate(self._records(body)):
            block = self._split(lines, broken, CSV_NULLS if self._options.null_values is None else [""])
            if self._options.quoting is None and b'"' in lines.text and block.count < _count_lines(lines.text):
                self._check_quoted_line_ends(lines)
            if self._options.null_values is None:
                block = self._with_carried_na_as_text(block, lines)
                self._track_null_words(block, lines, is_first=number == 0)
            yield self._wanted_part(_without_blank_rows(block), lines)
        if _NA in self._first_places and self._na_witness is None and not self._writes_null_as_na:
            raise InputError(
                f"{self._first_places[_NA]}: NA may be null, or text such as the code of Namibia, and nothing else in "
                "the file tells. Say which with --null-values NA, or with --null-values '' if no word is null. Or "
                "leave null cells empty, and quote the text."
            )

    def _records(self, body: Iterator[Lines]) -> Iterator[tuple[Lines, list[BrokenRow]]]:
        if self._options.quoting == NO_QUOTES:
            return ((self._grammar.with_quotes_as_text(lines), []) for lines in body)
        # Text with no escape in it reads the same by either grammar.
        return _whole_records(body, lambda text: self._grammar_of_file if _ESCAPE.search(text) else self._grammar)

    @cached_property
    def _grammar_of_file(self) -> _Grammar:
        """In `"27\\" monitor"` the backslash escapes, and in `"C:\\"` it does not. The wrong reading breaks rows."""
        standard, escaped = self._grammar, _Grammar(self._grammar.header, has_escapes=True)
        if self._options.quoting is not None:
            return escaped if self._options.quoting == BACKSLASH_QUOTES else standard
        if not any(b'\\"' in lines.text for lines in self._again()):
            return standard
        broken = self._count_broken(standard)
        return escaped if broken and self._count_broken(escaped) < broken else standard

    def _count_broken(self, grammar: _Grammar) -> int:
        records = _whole_records(self._again(), lambda _: grammar)
        return sum(len(self._split(lines, broken, [""]).broken) for lines, broken in records)

    def _split(self, lines: Lines, broken: list[BrokenRow], nulls: list[str]) -> RawRows:
        """All columns of some whole records. A record of the wrong width joins the broken rows."""
        grammar, titles = self._grammar, self._titles
        numbered = cache(lambda: list(grammar.numbered(lines)))
        try:
            cells = _parse(lines.text, grammar, nulls)
        except pa.ArrowException:
            whole = []
            for line, record in numbered():
                if (width := grammar.width(record)) == len(titles):
                    whole.append((line, record))
                elif record.strip(grammar.separator + b" \t\r\n\x1a"):
                    problem = f"{width} value{'s' * (width != 1)}, but the header has {len(titles)} columns"
                    broken.append(BrokenRow(line, problem, record.decode().rstrip("\r\n")))
            numbered()[:] = whole
            try:
                cells = _parse(b"".join(record for _, record in whole), grammar, nulls)
            except pa.ArrowException as error:
                raise InputError(
                    f"{self._name}, from line {lines.first} on, is not readable as CSV: {error}"
                ) from error
        columns = dict(zip(titles, cells.columns, strict=True))
        separator, has_untitled = grammar.header.separator, not all(grammar.header.titles)
        return RawRows(
            titles, columns, len(cells), lambda row: numbered()[row][0], "line", "csv", separator, has_untitled, broken
        )

    def _wanted_part(self, block: RawRows, lines: Lines) -> RawRows:
        """Arrow has made null of the unquoted words. This adds the words that are null even in quotes."""
        if (words := self._options.null_values) is None:
            quoted = [word for word in CSV_NULLS if b'"' in lines.text and f'"{word}"'.encode() in lines.text]
            words = list(filter(self._is_null_in_quotes, quoted))
        # A separator at the end of each line makes a column with no title and no values.
        columns = {
            title: block.columns[title]
            for title, written in zip(self._titles, self._grammar.header.titles, strict=True)
            if written or pc.count(block.columns[title]).as_py()
        }
        kept = {
            title: as_null(cells, words) if title in self._texts else cells
            for title, cells in columns.items()
            if self._wanted.keeps(title)
        }
        return replace(block, names=list(columns), columns=kept)

    def _check_quoted_line_ends(self, lines: Lines) -> None:
        """In a file that quotes nothing, `"red shoes` and a later `tv 55"` would swallow the rows between them."""
        grammar = self._grammar
        if not grammar.line_end_in_quotes.match(lines.text):
            return
        for line, record in grammar.numbered(lines):
            first, *others = record.splitlines()
            if others and self._is_row(first) and self._is_row(others[-1]):
                raise InputError(
                    f"{self._name}, line {line}: a quote opens here and closes on line {line + len(others)}, yet each "
                    "of the two lines looks like a row. Say which with --quoting none, if quotes are part of the "
                    "text, or --quoting standard, if they enclose one cell."
                )

    def _is_row(self, line: bytes) -> bool:
        """Whether a line, split at every separator, has the header's columns with numbers and times in their places."""
        separator = self._grammar.header.separator
        cells = line.decode().split(separator)
        if len(cells) != len(self._titles):
            return False
        fits = []
        for title, cell in zip(self._titles, map(str.strip, cells), strict=True):
            dtype = self._wanted.types.get(title)
            if dtype in (DType.INT, DType.FLOAT, DType.DATETIME) and cell.lower() not in NULL_WORDS:
                fits.append(_looks_like(cell, dtype, self._options.parse_options))
        # Commas are common in prose, so their count alone shows nothing.
        return all(fits) and (bool(fits) or (separator != "," and len(cells) > 1))

    def _is_null_in_quotes(self, word: str) -> bool:
        """A program that quotes even numbers and times has no way to write null but in quotes."""
        return self._quotes_everything and (word in ("", "\\N") or self._stands_for_a_value(word))

    @cached_property
    def _quotes_everything(self) -> bool:
        return bool(self._typed) and self._all_of_file(self._grammar.all_quoted)

    def _all_of_file(self, pattern: re.Pattern[bytes]) -> bool:
        matches = (pattern.fullmatch(lines.text) for lines, _ in self._records(self._again()))
        return bool(next(matches, None)) and all(matches)

    def _with_carried_na_as_text(self, block: RawRows, lines: Lines) -> RawRows:
        """In a column that is only carried, NA is never an error. It is text unless the file shows that it is null."""
        undeclared = {title: block.columns[title] for title in self._texts if title not in self._wanted.types}
        carried = [title for title, column in undeclared.items() if not isinstance(column, list) and column.null_count]
        if not carried or not self._grammar.may_have_unquoted(_NA, lines.text) or self._writes_null_as_na:
            return block
        with_na = self._split(lines, [], [word for word in CSV_NULLS if word != _NA]).columns
        return replace(block, columns=block.columns | {title: with_na[title] for title in carried})

    def _track_null_words(self, block: RawRows, lines: Lines, is_first: bool) -> None:
        """Finds the first place where each word that might also be text became null in a text column."""
        witness = self._na_witness
        if witness is not None and witness not in self._typed and _are_values(block.columns[witness], _NA) is False:
            self._na_witness = None
        with_nulls = [title for title in self._texts if pc.count(block.columns[title], "only_null").as_py()]
        declared = [title for title in with_nulls if title in self._wanted.types]
        sought = {
            word: titles
            for word, titles in {_NA: with_nulls, "null": declared, "NULL": declared}.items()
            if titles and word not in self._first_places and self._grammar.may_have_unquoted(word, lines.text)
        }
        if not sought:
            return
        written = self._split(lines, [], [""]).columns
        for word, titles in sought.items():
            # Only Arrow knows which cells were quoted: those are the ones that it left alone.
            masks = {
                title: pc.and_(pc.equal(written[title], word), pc.is_null(block.columns[title])) for title in titles
            }
            cells = [(pc.index(mask, True).as_py(), title) for title, mask in masks.items() if pc.any(mask).as_py()]
            if cells:
                row, title = min(cells, key=lambda cell: (cell[0], cell[1] not in self._wanted.types, cell[1]))
                place = self._first_places[word] = f'{self._name}, line {block.number(row)}, column "{title}"'
                if word != _NA:
                    self._notes[f"{place}: {word} was read as null. If it is text, quote it or give --null-values."] = (
                        None
                    )
        if is_first and self._is_whole and _NA in self._first_places:
            with_na = (title for title, cells in written.items() if _has(cells, _NA))
            self._na_witness = next((title for title in with_na if self._holds_values(block, title)), None)

    def _holds_values(self, block: RawRows, title: str) -> bool:
        return title in self._typed if title in self._wanted.types else bool(_are_values(block.columns[title], _NA))

    @cached_property
    def _writes_null_as_na(self) -> bool:
        """Whether NA also stands for a number, or the writer would have quoted it as text, as R and readr do."""
        grammar = self._grammar
        if self._stands_for_a_value(_NA) or self._anywhere(grammar.quoted_na):
            return True
        # Some writers quote only the header, and some quote any text with a space. Neither alone proves anything.
        needless_quotes = grammar.quoted_phrase if grammar.header.is_quoted else grammar.quoted_word
        return self._anywhere(needless_quotes) and self._all_of_file(grammar.all_text_quoted)

    def _anywhere(self, pattern: re.Pattern[bytes]) -> bool:
        return any(b'"' in lines.text and pattern.search(lines.text) for lines, _ in self._records(self._again()))

    def _find_among_values(self, word: str) -> bool:
        """Whether the word is in a column that is not text: by its declaration, or else by all its other cells."""
        has_word, has_values, has_text = set[str](), set[str](), set[str]()
        for lines, broken in self._records(self._again()):
            columns = self._split(lines, broken, [other for other in CSV_NULLS if other != _NA]).columns
            has_word.update(title for title, cells in columns.items() if _has(cells, word))
            if has_word.intersection(self._typed):
                return True
            for title in columns.keys() - self._wanted.types.keys() - has_text:
                if (are_values := _are_values(columns[title], word)) is not None:
                    (has_values if are_values else has_text).add(title)
        return bool(has_word & has_values - has_text)


def _has(cells: pa.ChunkedArray, word: str) -> bool:
    return bool(pc.any(pc.equal(cells, word)).as_py())


def _are_values(cells: pa.ChunkedArray, word: str) -> bool | None:
    """Whether the cells other than this word are all numbers, times or bools. None if there are no others."""
    are_values: bool | None = pc.all(pc.match_substring_regex(as_null(pc.unique(cells), [word]), _NOT_TEXT)).as_py()
    return are_values


def _looks_like(cell: str, dtype: DType, options: ParseOptions) -> bool:
    """Whether a cell is a number or a time under the user's options, or has the shape of one."""
    with suppress(ParseError):
        convert(cell, dtype, options)
        return True
    return bool(_LIKE_A_TIME.search(cell) if dtype is DType.DATETIME else _LIKE_A_NUMBER.fullmatch(cell))


def _whole_records(
    blocks: Iterator[Lines], grammar_for: Callable[[bytes], _Grammar]
) -> Iterator[tuple[Lines, list[BrokenRow]]]:
    """Moves the end of each block out of any quotes, and blanks the lines whose quotes are wrong."""
    carried = Lines(0, b"")
    for block in chain(blocks, [None]):
        first = carried.first if carried.text or block is None else block.first
        text, carried = carried.text + (b"" if block is None else block.text), Lines(0, b"")
        if b'"' not in text:
            if block is not None:
                yield Lines(first, text), []
            continue
        grammar, pieces, broken = grammar_for(text), [], []
        start, line = 0, first
        while good := grammar.records.match(text, start):
            pieces.append(grammar.as_standard(good[0]))
            line += _count_lines(good[0])
            bad = _LINE.match(text, good.end())
            if bad is None:
                break
            may_go_on = block is not None and len(text) - good.end() < _MAX_RECORD_BYTES
            if may_go_on and grammar.unfinished.match(text, good.end()):
                carried = Lines(line, text[good.end() :])
                break
            broken.append(BrokenRow(line, _BAD_QUOTE, bad[1].decode()))
            pieces.append(b"\r\n")
            start, line = bad.end(), line + 1
        yield Lines(first, b"".join(pieces)), broken


def _parse(text: bytes, grammar: _Grammar, nulls: list[str]) -> pa.Table:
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
            null_values=nulls,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )


def _without_blank_rows(block: RawRows) -> RawRows:
    """Drops rows such as ",,,"."""
    if not pc.any(_is_blank(block.columns[block.names[0]])).as_py():
        return block
    kept = pc.indices_nonzero(pc.invert(reduce(pc.and_, map(_is_blank, block.columns.values()))))
    if len(kept) == block.count:
        return block
    columns = {title: pc.take(cells, kept) for title, cells in block.columns.items()}
    return replace(block, columns=columns, count=len(kept), number=lambda row: block.number(kept[row].as_py()))


def _is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.fill_null(pc.equal(pc.utf8_trim_whitespace(column), ""), True)
