"""How an input spells its numbers and times: what the user says, and what is inferred from its columns.

`ReadOptions` holds what the user says. Three things may be left open: the decimal mark, the order of day and month, and
the unit of times that are numbers. `ColumnFormats` infers each of these from evidence in the column, as 13/04/2025
shows that the day comes first:

1. A block is read by the evidence seen so far.
2. A value that needs evidence when there is none yet makes it read ahead to the end of the input.
3. Evidence that disagrees with earlier evidence is an error, and so is a value that nothing explains.

So no value depends on where a block ends. Nothing is inferred for rows in a request, where each value is read alone.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from functools import cached_property, partial
from types import NoneType
from typing import Any, TypeAlias, TypedDict
from zoneinfo import ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError, suggestion
from fulmen.operators.temporal import load_zone, zone_names
from fulmen.operators.types import DType
from fulmen.platform.ingest.coerce import FEW_VALUES, RawColumn, decoded, is_number, is_text, is_utf8, unwrap
from fulmen.platform.ingest.rows import Input, RawRows
from fulmen.platform.ingest.times import (
    AS_DIGITS,
    COUNT,
    DAY_FIRST,
    DIGITS,
    EXCEL,
    ISO,
    MONTH_FIRST,
    NANOSECONDS,
    PLAUSIBLE_COUNTS,
    WEEKDAY,
    ParseOptions,
    parse_offset,
)
from fulmen.platform.ingest.values import GROUP_MARKS, MINUS, OTHER_MARK, read_value, show

STANDARD_QUOTES, BACKSLASH_QUOTES, NO_QUOTES = "standard", "backslash", "none"

#: Directives that `date` and C know, and Python's strptime does not.
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%e": "%d"}
_DIRECTIVE = re.compile(r"%-?(.)")
_EPOCH_SECONDS = "%s"
_SAMPLE = datetime(2024, 5, 17, 9, 30, tzinfo=UTC)

#: Kinds of evidence that settle nothing: a value with two readings, one of those with a comma, and a time in words
#: or with separators.
UNCLEAR, UNCLEAR_COMMA, WRITTEN_TIME = "unclear", "unclear comma", "written time"
#: A number such as 17.000, and one with no mark at all.
POINT_AND_ZEROS, ONLY_DIGITS = "point and zeros", "only digits"
#: A count since 1970 whose digits also spell a date and a clock, and one whose digits do not.
COUNT_OR_DATE, SURE_COUNT = "count or date", "sure count"
#: One of the first kind that is too small to start with a year from 2020 on, whether that has two digits or four.
LIKELY_COUNT = "likely count"

#: Kinds of evidence, each with a mask of the rows that give it. A kind is one of the above, or else an answer.
_Evidence: TypeAlias = Iterator[tuple[str, pa.ChunkedArray]]

_NUMBERS = (int, float, Decimal, np.integer, np.floating)
_SIGN = f"[+{MINUS}-]?"
_HEAD = r"[1-9]\d{0,2}"
_DAY, _MONTH, _SIXTY = r"(?:0[1-9]|[12]\d|3[01])", r"(?:0[1-9]|1[0-2])", r"[0-5]\d"
#: Meters and weather stations count hours from 1 to 24. One such hour must not pass for proof that all are counts.
_HOUR = r"(?:[01]\d|2[0-4])"
_SHORT_DATE = rf"(?:\d\d{_MONTH}{_DAY}|{_DAY}{_MONTH}\d\d|{_MONTH}{_DAY}\d\d)"
#: Like 2024051709, 2405170930 and 990517093000, which are also plausible counts.
_DATE_AND_CLOCK = rf"(?:19|20)\d\d{_MONTH}{_DAY}{_HOUR}|{_SHORT_DATE}{_HOUR}{_SIXTY}(?:{_SIXTY})?"
_LIKELY_COUNTS_BELOW = 2_000_000_000
_TRIAL_ROWS = 100
_COUNT_OR_DATE = (
    "may be a count since 1970 or the digits of a date, and no other value in the column tells. Say which with "
    "--epoch-unit or with a --time-format such as '%y%m%d%H%M', or write the times in ISO form"
)


class ReadArguments(TypedDict, total=False):
    """`ReadOptions` as keyword arguments."""

    time_format: str | None
    timezone: str | None
    epoch_unit: str | None
    decimal_mark: str | None
    encoding: str | None
    null_values: Sequence[str] | None
    quoting: str | None


@dataclass(frozen=True)
class ReadOptions:
    #: "day-first", "month-first" or a strptime pattern.
    time_format: str | None = None
    #: Of the times that name none: "Europe/Paris" or "+02:00". UTC by default.
    timezone: str | None = None
    #: Of times that are numbers: "s", "ms", "us", "ns" or "excel".
    epoch_unit: str | None = None
    #: "." or ",".
    decimal_mark: str | None = None
    encoding: str | None = None
    #: The words that are null in text columns, in place of the usual ones of CSV.
    null_values: Sequence[str] | None = None
    #: How CSV writes a quote inside a cell: "standard" (doubled), "backslash", or "none" if no cell is quoted.
    quoting: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "null_values" and not isinstance(value, str | None):
                raise InputError(f"{name} is text, not {type(value).__name__}.")
        if (words := self.null_values) is not None:
            if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
                raise InputError(f'null_values is a list of words, as in ["NA"] or [], not {show(words)}.')
            object.__setattr__(
                self, "null_values", tuple(read_value(word, DType.STR, "--null-values") for word in words)
            )
        if self.quoting not in (None, STANDARD_QUOTES, BACKSLASH_QUOTES, NO_QUOTES):
            raise InputError(f"--quoting is standard, backslash or none, not {self.quoting!r}.")
        if self.epoch_unit not in (None, *NANOSECONDS, EXCEL):
            raise InputError(f"--epoch-unit is s, ms, us, ns or excel, not {self.epoch_unit!r}.")
        if self.decimal_mark not in (None, *OTHER_MARK):
            raise InputError(f"--decimal-mark is '.' or ',', not {self.decimal_mark!r}.")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"--encoding: there is no text encoding {self.encoding!r}. Try utf-8 or cp1252.") from None
        # Refuses a bad format or zone before any file is read.
        _ = self.parse_options

    @cached_property
    def parse_options(self) -> ParseOptions:
        given = self.time_format
        order = given if given in (DAY_FIRST, MONTH_FIRST) else None
        return ParseOptions(
            in_rows=True,
            decimal_mark=self.decimal_mark or ".",
            date_order=order,
            time_pattern=None if given is None or given in (order, _EPOCH_SECONDS) else _pattern(given),
            time_numbers=self.epoch_unit or ("s" if given == _EPOCH_SECONDS else None),
            zone=UTC if self.timezone is None else _zone(self.timezone),
            null_values=tuple(self.null_values or ()),
        )


def _pattern(given: str) -> str:
    pattern = _DIRECTIVE.sub(lambda found: _SHORTHANDS.get(f"%{found[1]}", f"%{found[1]}"), given)
    directives = set(_DIRECTIVE.findall(pattern))
    try:
        if "Z" in directives:
            raise ValueError("%Z would drop the zone, so use %z, or its letters and --timezone")
        if "I" in directives and "p" not in directives:
            raise ValueError("%I needs %p")
        if not directives & set("YyG"):
            raise ValueError("it has no year")
        if directives & set("d") and not directives & set("mbB"):
            raise ValueError("it has no month, which is %m")
        datetime.strptime(_SAMPLE.strftime(pattern), pattern)  # noqa: DTZ007
    except (ValueError, re.error) as error:
        raise InputError(
            f"--time-format {given!r} cannot be used: {error}. "
            "Give day-first, month-first or a pattern such as '%d/%m/%Y %H:%M'. For numbers, use --epoch-unit."
        ) from None
    return pattern


def _zone(name: str) -> tzinfo:
    try:
        return parse_offset(name) or load_zone(name)
    except ZoneInfoNotFoundError:
        nearest = suggestion(name, zone_names())
        raise InputError(f"--timezone {name!r} is neither a zone, like Europe/Paris, nor an offset.{nearest}") from None


@dataclass(frozen=True)
class _Ambiguity:
    """One thing that a column's values may leave open."""

    #: The field of ParseOptions that its answer sets.
    setting: str
    #: Finds the evidence in some values. It need not look for the kinds that it is given, which are known already.
    find_evidence: Callable[[pa.ChunkedArray, Container[str]], _Evidence]
    #: Continues a sentence that starts with an unclear value.
    doubt: str
    advice: str
    #: For each answer, words that complete "this value has".
    answers: dict[str, str]


def _examined(column: RawColumn, with_numbers: bool) -> pa.ChunkedArray | None:
    """The column's trimmed text, or its numbers. None if it has nothing that could be evidence."""
    if isinstance(column, list):
        kinds = set(map(type, column)) - {NoneType}
        if not any(issubclass(kind, (str, *_NUMBERS) if with_numbers else str) for kind in kinds):
            return None
        column = pa.chunked_array([pa.array([_as_text(value, with_numbers) for value in column], pa.large_string())])
    column = unwrap(column)
    if is_text(column.type):
        return pc.utf8_trim_whitespace(column) if is_utf8(column) else _examined(decoded(column), with_numbers)
    return column if with_numbers and is_number(column.type) else None


def _as_text(value: object, with_numbers: bool) -> str | None:
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if not with_numbers or not isinstance(value, _NUMBERS) or isinstance(value, bool | np.timedelta64):
        return None
    try:
        return f"{float(value):.0f}" if float(value).is_integer() else f"{float(value):f}"
    except (OverflowError, ValueError):
        return None


def _matches(text: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def _bytes_of(text: pa.ChunkedArray) -> bytes:
    """The buffers that hold all its values. Searching them takes a fraction of the time of any kernel."""
    return b"".join(chunk.buffers()[2] or b"" for chunk in text.chunks)


def _is_iso(text: pa.ChunkedArray) -> bool:
    """Whether each value has its first dash where ISO has. No count does, nor any valid date that ends in its year."""
    return bool(pc.all(pc.equal(pc.find_substring(text, "-"), len("2025"))).as_py())


def _decimal_marks(text: pa.ChunkedArray, known: Container[str]) -> _Evidence:
    if ONLY_DIGITS not in known:
        yield ONLY_DIGITS, pc.ascii_is_decimal(text)
    content = _bytes_of(text)
    if b"." not in content and b"," not in content:
        return
    for mark, other in OTHER_MARK.items():
        if mark in known and other.encode() not in content and pc.max(pc.count_substring(text, mark)).as_py() in (0, 1):
            return
    unclear = _matches(text, rf"{_SIGN}{_HEAD}[.,]\d{{3}}")
    for mark, other in OTHER_MARK.items():
        decimals = rf"(?:\d+[{mark}]\d*|[{mark}]\d+)(?:[eE][+-]?\d+)?"
        grouped = rf"{_HEAD}(?:[{other}{GROUP_MARKS}]\d{{3}})+[{mark}]\d*|{_HEAD}(?:[{other}]\d{{3}})+"
        yield mark, pc.and_not(_matches(text, f"{_SIGN}(?:{decimals}|{grouped})"), unclear)
    yield UNCLEAR, unclear
    yield POINT_AND_ZEROS, pc.and_(unclear, pc.ends_with(text, ".000"))
    yield UNCLEAR_COMMA, pc.and_(unclear, pc.match_substring(text, ","))


def _date_orders(text: pa.ChunkedArray, known: Container[str]) -> _Evidence:
    if not is_text(text.type) or _is_iso(text):
        return
    small, large = r"(?:0?[1-9]|1[0-2])", r"(?:1[3-9]|2\d|3[01])"
    yield DAY_FIRST, _dates(text, f"{large}[-/.]{small}")
    yield MONTH_FIRST, _dates(text, f"{small}[-/.]{large}")
    if DAY_FIRST not in known and MONTH_FIRST not in known:
        same = "|".join(f"0?{number}[-/.]0?{number}" for number in range(1, 13))
        yield UNCLEAR, pc.and_not(_dates(text, f"{small}[-/.]{small}"), _dates(text, same))


def _dates(text: pa.ChunkedArray, day_and_month: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(text, rf"(?i)^{WEEKDAY}(?:{day_and_month})[-/.]\d{{4}}(?:\D|$)")


def _time_numbers(column: pa.ChunkedArray, known: Container[str]) -> _Evidence:
    if is_text(column.type):
        if WRITTEN_TIME not in known:
            yield WRITTEN_TIME, pc.match_substring_regex(column, r"\d[-/: ]\w")
        if _is_iso(column):
            return
        is_count = _matches(column, COUNT)
        if not pc.any(is_count).as_py():
            return
        column = pc.replace_substring(pc.if_else(is_count, column, None), ",", ".")
    numbers = column.cast(pa.float64(), safe=False)
    is_left = pc.is_finite(numbers)
    # Only numbers that start with 19 or 20 can be dates, and few counts do.
    may_be_date = pc.or_(
        _between(numbers, 19e6, 21e6), pc.or_(_between(numbers, 19e10, 21e10), _between(numbers, 19e12, 21e12))
    )
    if pc.any(may_be_date).as_py():
        is_date = _matches(_digits(numbers, may_be_date), DIGITS)
        yield AS_DIGITS, is_date
        is_left = pc.and_not(is_left, is_date)
    for unit, (low, high) in PLAUSIBLE_COUNTS.items():
        is_plausible = _between(numbers, low, high)
        if pc.any(is_plausible).as_py():
            yield unit, is_plausible
            # The first few rows nearly always tell.
            for rows in (_TRIAL_ROWS, len(numbers)):
                if SURE_COUNT not in known:
                    yield from _counts_or_dates(numbers[:rows], is_plausible[:rows])
            is_left = pc.and_not(is_left, is_plausible)
    yield UNCLEAR, is_left


def _counts_or_dates(numbers: pa.ChunkedArray, is_count: pa.ChunkedArray) -> _Evidence:
    is_short_and_whole = pc.and_(_between(numbers, 0, 1e12), pc.equal(pc.floor(numbers), numbers))
    # A date that was kept as a number has lost its leading zero.
    is_date = _matches(pc.utf8_lpad(_digits(numbers, is_short_and_whole), 10, "0"), _DATE_AND_CLOCK)
    is_small = pc.less(numbers, _LIKELY_COUNTS_BELOW)
    yield SURE_COUNT, pc.and_not(is_count, is_date)
    yield COUNT_OR_DATE, pc.and_not(pc.and_(is_count, is_date), is_small)
    yield LIKELY_COUNT, pc.and_(pc.and_(is_count, is_date), is_small)


def _digits(numbers: pa.ChunkedArray, is_wanted: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.floor(pc.if_else(is_wanted, numbers, 0)).cast(pa.int64()).cast(pa.string())


def _between(numbers: pa.ChunkedArray, low: float, high: float) -> pa.ChunkedArray:
    return pc.and_(pc.greater_equal(numbers, low), pc.less(numbers, high))


DECIMAL_MARK = _Ambiguity(
    "decimal_mark",
    _decimal_marks,
    "has a mark that may stand for thousands or decimals",
    "Say which with --decimal-mark '.' or --decimal-mark ','",
    {".": "a decimal point", ",": "a decimal comma"},
)
DATE_ORDER = _Ambiguity(
    "date_order",
    _date_orders,
    "is ambiguous: the day or the month may come first",
    "Say which with --time-format day-first or month-first, or with a pattern such as '%d/%m/%Y'",
    {DAY_FIRST: "the day first", MONTH_FIRST: "the month first"},
)
TIME_NUMBERS = _Ambiguity(
    "time_numbers",
    _time_numbers,
    "is a number whose unit as a time is unclear",
    "Give it with --epoch-unit s, ms, us, ns or excel, or describe the digits with --time-format",
    {
        "s": "seconds since 1970",
        "ms": "milliseconds since 1970",
        "us": "microseconds since 1970",
        "ns": "nanoseconds since 1970",
        AS_DIGITS: "the digits of a date",
    },
)


@dataclass(frozen=True)
class _Occurrence:
    value: object
    unit: str
    #: Gives its line or row. That may be slow, so only an error or a note asks.
    number: Callable[[], int]

    def place(self) -> str:
        return f"{self.unit} {self.number()}"


class ColumnFormats:
    """Infers how each column of one input is spelled."""

    def __init__(self, source: Input, types: Mapping[str, DType], options: ReadOptions) -> None:
        self._input = source
        self._types = types
        per_value = source.origin == "request"
        self._given = replace(options.parse_options, per_value=True) if per_value else options.parse_options
        self._ambiguities = {
            name: [] if per_value else _open_ambiguities(dtype, options) for name, dtype in types.items()
        }
        #: By column and setting, the first example of each kind of evidence.
        self._evidence: dict[tuple[str, str], dict[str, _Occurrence]] = defaultdict(dict)
        self._has_read_ahead = False

    def infer(self, block: RawRows, column: str) -> ParseOptions:
        """How to read a column of the next block. Raises InputError if the input does not say."""
        if not (self._has_read_ahead or _is_a_few_iso_times(block.columns.get(column))):
            self._gather(block, column)
        answers: dict[str, Any] = {}
        for ambiguity in self._ambiguities[column]:
            if answer := self._settle(column, ambiguity, block):
                answers[ambiguity.setting] = answer
        return replace(self._given, **answers) if answers else self._given

    def read_ahead(self) -> None:
        """Gathers the evidence of the whole input."""
        self._has_read_ahead = True
        for block in self._input.blocks():
            for name in self._types:
                self._gather(block, name)

    def _gather(self, block: RawRows, column: str) -> None:
        ambiguities = self._ambiguities[column]
        if not ambiguities or not block.count or column not in block.columns:
            return
        values = _examined(block.columns[column], with_numbers=TIME_NUMBERS in ambiguities)
        if values is None:
            return
        for ambiguity in ambiguities:
            evidence = self._evidence[column, ambiguity.setting]
            for kind, mask in ambiguity.find_evidence(values, evidence):
                if kind not in evidence and pc.any(mask).as_py():
                    row = pc.index(mask, True).as_py()
                    given = block.columns[column]
                    value = given[row] if isinstance(given, list) else values[row].as_py()
                    evidence[kind] = _Occurrence(value, block.unit, partial(block.number, row))

    def _settle(self, column: str, ambiguity: _Ambiguity, block: RawRows) -> str | None:
        evidence = self._evidence[column, ambiguity.setting]
        answer = self._shown_by(column, ambiguity)
        likely = None if SURE_COUNT in evidence else evidence.get(LIKELY_COUNT)
        if likely and self._input.origin == "memory" and block.form == "records":
            # A program that sends dicts as events happen must not fail whenever the present second looks like a date.
            note = f"{show(likely.value)} was read as seconds since 1970. If its digits are a date, give --time-format."
            self._input.notes[f'{self._input.name}, {likely.place()}, column "{column}": {note}'] = None
            likely = None
        may_be_date = None if SURE_COUNT in evidence else likely or evidence.get(COUNT_OR_DATE)
        if not may_be_date and (answer is not None or UNCLEAR not in evidence):
            return answer
        if not self._has_read_ahead:
            self.read_ahead()
            return self._settle(column, ambiguity, block)
        if may_be_date:
            raise self._error(column, may_be_date, _COUNT_OR_DATE)
        if ambiguity is TIME_NUMBERS and WRITTEN_TIME in evidence:
            # A stray number among times that are written out is a bad row.
            return None
        if ambiguity is DECIMAL_MARK and (answer := self._usual_mark(column, block.separator)):
            return answer
        example = evidence.get(UNCLEAR_COMMA, evidence[UNCLEAR])
        raise self._error(
            column, example, f"{ambiguity.doubt}, and no other value in the column tells. {ambiguity.advice}"
        )

    def _shown_by(self, column: str, ambiguity: _Ambiguity) -> str | None:
        evidence = self._evidence[column, ambiguity.setting]
        answers = [answer for answer in ambiguity.answers if answer in evidence]
        if len(answers) > 1:
            first, second = answers[:2]
            raise self._error(
                column,
                evidence[second],
                f"has {ambiguity.answers[second]}, but {show(evidence[first].value)} ({evidence[first].place()}) has "
                f"{ambiguity.answers[first]}. {ambiguity.advice}, and the other kind are bad rows",
            )
        return answers[0] if answers else None

    def _usual_mark(self, column: str, separator: str) -> str | None:
        """The decimal mark of a column whose only marks are as in 1.234 or 1,234, if the rest of the file tells."""
        evidence = self._evidence[column, DECIMAL_MARK.setting]
        has_comma = UNCLEAR_COMMA in evidence
        witnesses = [name for name in self._types if not (has_comma and self._has_ints_as_floats(name))]
        others = {self._shown_by(name, DECIMAL_MARK) for name in witnesses} - {None}
        if others and separator not in ("", ","):
            # One program wrote the whole file, so its other numbers count.
            return others.pop() if len(others) == 1 else None
        if "," in others:
            return None
        if has_comma:
            return "." if separator == "," and self._types[column] is DType.INT else None
        if not others and self._types[column] is DType.INT and POINT_AND_ZEROS in evidence and ONLY_DIGITS in evidence:
            # A program that writes 17 as 17.000 would not write 250 without its zeros.
            return None
        # Semicolons are the separator of the countries that write 1.234 for 1234.
        return None if separator == ";" else "."

    def _has_ints_as_floats(self, column: str) -> bool:
        """An ID such as 17850.0 is often text from an earlier program, and stands beside decimal commas too."""
        example = self._evidence[column, DECIMAL_MARK.setting].get(".")
        return self._types[column] is DType.INT and example is not None and "," not in str(example.value)

    def _error(self, column: str, example: _Occurrence, text: str) -> InputError:
        return InputError(f'{self._input.name}, {example.place()}, column "{column}": {show(example.value)} {text}.')


def needs_inference(kind: pa.DataType, dtype: DType) -> bool:
    """Whether a value in a column of this Arrow type may depend on the others."""
    if pa.types.is_null(kind):
        return False
    if dtype is DType.DATETIME:
        return not pa.types.is_temporal(kind)
    return dtype in (DType.INT, DType.FLOAT) and not is_number(kind)


def _open_ambiguities(dtype: DType, options: ReadOptions) -> list[_Ambiguity]:
    if dtype in (DType.INT, DType.FLOAT):
        return [DECIMAL_MARK] if options.decimal_mark is None else []
    if dtype is not DType.DATETIME or options.parse_options.time_pattern is not None:
        return []
    return [
        ambiguity
        for ambiguity in (DATE_ORDER, TIME_NUMBERS)
        if getattr(options.parse_options, ambiguity.setting) is None
    ]


def _is_a_few_iso_times(column: object) -> bool:
    """True in most small calls, which would otherwise spend most of their time looking for evidence."""
    if not isinstance(column, list) or len(column) > FEW_VALUES:
        return False
    return all(type(value) is str and ISO.fullmatch(value) for value in column)
