"""Finds the header of a CSV file, below any title, and with it the separator."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.rows import Wanted
from fulmen.platform.ingest.text import Lines, count_lines
from fulmen.platform.input_spelling import NULL_WORDS

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 100
_BYTES_SEARCHED = 2**20
_MOST_COLUMNS = 50_000
_FIRST_LINES = re.compile(rb"\s*(?:[^\r\n]*(?:\r\n|\r|\n)){0,%d}" % _LINES_SEARCHED)
_STARTS_AS_NUMBER = re.compile(r"[+-]?\.?\d")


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


def find_header(
    name: str, blocks: Iterator[Lines], wanted: Wanted, notes: dict[str, None]
) -> tuple[Header | None, Iterator[Lines]]:
    """The first line that names the most declared columns, and the lines after it. None for a blank file."""
    text = b""
    for block in blocks:
        text += block.text
        if len(text) > _BYTES_SEARCHED or count_lines(text.lstrip()) > _LINES_SEARCHED:
            break
    head = _FIRST_LINES.match(text, 0, _BYTES_SEARCHED)
    assert head is not None, "the pattern matches empty text"
    encoded = head[0].splitlines(keepends=True)
    lines = [line.decode() for line in encoded]
    filled = [number for number, line in enumerate(lines) if line.strip(f'{_SEPARATORS} "\r\n')]
    if not filled and head.end() == len(text):
        return None, blocks

    header, most = None, 0
    for number in filled:
        readings = filter(None, (_read(lines, number, separator) for separator in _SEPARATORS))
        best = max(readings, key=lambda each: (_named(each, wanted), len(each.titles)), default=None)
        if best is not None and _named(best, wanted) > most:
            header, most = best, _named(best, wanted)
        if most == len(wanted.types):
            break
    if header is None:
        first = (lines[filled[0]] if filled else text[:80].decode(errors="ignore")).strip()[:80]
        raise InputError(
            f"{name}: the first line, {first!r}, names none of the columns {', '.join(wanted.types)}, and nor do the "
            "next ones. A CSV file needs a header, with commas, semicolons, tabs or bars between the names."
        )
    for number in filled[: filled.index(header.start)]:
        if _is_data(_read(lines, number, header.separator), header, wanted):
            raise InputError(
                f"{name}, line {number + 1}: this looks like a row, but the header is on line {header.start + 1}."
            )
        notes[f"{name}: the header is on line {header.start + 1}. What stands above it was skipped."] = None
    rest = Lines(header.stop + 1, text[sum(map(len, encoded[: header.stop])) :])
    return header, chain([rest], blocks)


def _read(lines: Sequence[str], start: int, separator: str) -> Header | None:
    try:
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        titles = [title.strip() for title in next(reader)]
    except csv.Error:
        return None
    if len(titles) > _MOST_COLUMNS:
        return None
    spaces = lines[start].count(f"{separator} ")
    is_padded = spaces > 0 and spaces >= len(titles) - 1 - (titles[-1] == "")
    is_quoted = lines[start].count('"') >= 2 * len(titles)
    return Header(separator, titles, is_padded, is_quoted, start, start + reader.line_num)


def _named(header: Header, wanted: Wanted) -> int:
    return len(set(map(wanted.meant_by, header.titles)) - {None})


def _is_data(line: Header | None, header: Header, wanted: Wanted) -> bool:
    """Whether a line is as wide as the header, and has digits wherever it has something under a number or a time."""
    if line is None or len(line.titles) != len(header.titles):
        return False
    types = (wanted.types.get(wanted.meant_by(title) or "") for title in header.titles)
    numeric = (DType.INT, DType.FLOAT, DType.DATETIME)
    pairs = zip(line.titles, types, strict=True)
    cells = [cell for cell, dtype in pairs if dtype in numeric and cell.lower() not in NULL_WORDS]
    is_mostly_filled = 2 * line.titles.count("") < len(line.titles)
    return is_mostly_filled and bool(cells) and all(map(_STARTS_AS_NUMBER.match, cells))
