"""Settles how each column of one input spells its numbers or times, from the whole column.

A block is read by the clues seen so far. A later clue that disagrees is an error, and a value that needs a clue when
there is none yet makes it read ahead to the end. So no value depends on where a block ends.

Rows in a request are not settled here: each of their values speaks for itself.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.platform.ingest.clues import (
    COUNT_OR_DATE,
    DATE_ORDER,
    DECIMAL_MARK,
    ONLY_DIGITS,
    POINT_AND_ZEROS,
    RECENT_COUNT_OR_DATE,
    SURE_COUNT,
    TIME_NUMBERS,
    UNCLEAR,
    UNCLEAR_COMMA,
    WRITTEN_TIME,
    Question,
    examined,
)
from fulmen.platform.ingest.columns import FEW_VALUES, is_number
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.rows import Input, RawRows
from fulmen.platform.input_spelling import Spelling
from fulmen.platform.time_text import ISO
from fulmen.platform.values import show

_COUNT_OR_DATE = (
    "may be a count since 1970 or the digits of a date, and no other value in the column tells. Say which with "
    "--epoch-unit or with a --time-format such as '%y%m%d%H%M', or write the times in ISO form"
)


@dataclass(frozen=True)
class _Clue:
    value: object
    place: Callable[[], str]


class Conventions:
    def __init__(self, source: Input, types: Mapping[str, DType], options: ReadOptions) -> None:
        self._input = source
        self._types = types
        per_value = source.origin == "request"
        self._given = replace(options.spelling, per_value=True) if per_value else options.spelling
        self._questions = {name: [] if per_value else _open_questions(dtype, options) for name, dtype in types.items()}
        #: By column and setting, the first clue of each kind.
        self._clues: dict[tuple[str, str], dict[str, _Clue]] = defaultdict(dict)
        self._has_read_ahead = False

    def spelling(self, block: RawRows, column: str) -> Spelling:
        """How to read a column of the next block. Raises InputError if the input does not say."""
        if not (self._has_read_ahead or _is_a_few_iso_times(block.columns.get(column))):
            self._gather(block, column)
        answers: dict[str, Any] = {}
        for question in self._questions[column]:
            if answer := self._settle(column, question, block.separator):
                answers[question.setting] = answer
        return replace(self._given, **answers) if answers else self._given

    def read_ahead(self) -> None:
        """Gathers the clues of the whole input."""
        self._has_read_ahead = True
        for block in self._input.blocks():
            for name in self._types:
                self._gather(block, name)

    def _gather(self, block: RawRows, column: str) -> None:
        questions = self._questions[column]
        if not questions or not block.count or column not in block.columns:
            return
        values = examined(block.columns[column], with_numbers=TIME_NUMBERS in questions)
        if values is None:
            return
        for question in questions:
            clues = self._clues[column, question.setting]
            for kind, mask in question.clues(values, clues):
                if kind not in clues and pc.any(mask).as_py():
                    row = pc.index(mask, True).as_py()
                    given = block.columns[column]
                    value = given[row] if isinstance(given, list) else values[row].as_py()
                    clues[kind] = _Clue(value, _place(block.unit, block.number, row))

    def _settle(self, column: str, question: Question, separator: str) -> str | None:
        clues = self._clues[column, question.setting]
        answer = self._shown_by(column, question)
        # A program that ingests rows as they happen must not be refused whenever the present second looks like a
        # date. A file is read the same on any day.
        recent = None if self._input.origin == "memory" else clues.get(RECENT_COUNT_OR_DATE)
        may_be_date = None if SURE_COUNT in clues else recent or clues.get(COUNT_OR_DATE)
        if not may_be_date and (answer is not None or UNCLEAR not in clues):
            return answer
        if not self._has_read_ahead:
            self.read_ahead()
            return self._settle(column, question, separator)
        if may_be_date:
            raise self._error(column, may_be_date, _COUNT_OR_DATE)
        if question is TIME_NUMBERS and WRITTEN_TIME in clues:
            # A stray number among times that are written out is a bad row.
            return None
        if question is DECIMAL_MARK and (answer := self._usual_mark(column, separator)):
            return answer
        clue = clues.get(UNCLEAR_COMMA, clues[UNCLEAR])
        raise self._error(column, clue, f"{question.doubt}, and no other value in the column tells. {question.advice}")

    def _shown_by(self, column: str, question: Question) -> str | None:
        clues = self._clues[column, question.setting]
        answers = [answer for answer in question.answers if answer in clues]
        if len(answers) > 1:
            one, other = answers[:2]
            raise self._error(
                column,
                clues[other],
                f"has {question.answers[other]}, but {show(clues[one].value)} ({clues[one].place()}) has "
                f"{question.answers[one]}. {question.advice}, and the other kind are bad rows",
            )
        return answers[0] if answers else None

    def _usual_mark(self, column: str, separator: str) -> str | None:
        """For a column whose only marks are as in 1.234 or 1,234."""
        clues = self._clues[column, DECIMAL_MARK.setting]
        has_comma = UNCLEAR_COMMA in clues
        witnesses = [name for name in self._types if not (has_comma and self._has_ints_as_floats(name))]
        others = {self._shown_by(name, DECIMAL_MARK) for name in witnesses} - {None}
        if others and separator not in ("", ","):
            # One program wrote the whole file, so its other numbers count.
            return others.pop() if len(others) == 1 else None
        if "," in others:
            return None
        if has_comma:
            return "." if separator == "," and self._types[column] is DType.INT else None
        if not others and self._types[column] is DType.INT and POINT_AND_ZEROS in clues and ONLY_DIGITS in clues:
            # A program that writes 17 as 17.000 would not write 250 without its zeros.
            return None
        # Semicolons are the separator of the countries that write 1.234 for 1234.
        return None if separator == ";" else "."

    def _has_ints_as_floats(self, column: str) -> bool:
        """An ID such as 17850.0 is often text from an earlier program, and stands beside decimal commas too."""
        clue = self._clues[column, DECIMAL_MARK.setting].get(".")
        return self._types[column] is DType.INT and clue is not None and "," not in str(clue.value)

    def _error(self, column: str, clue: _Clue, text: str) -> InputError:
        return InputError(f'{self._input.name}, {clue.place()}, column "{column}": {show(clue.value)} {text}.')


def needs_clues(kind: pa.DataType, dtype: DType) -> bool:
    """Whether a value in a column of this Arrow type may depend on the others."""
    if pa.types.is_null(kind):
        return False
    if dtype is DType.DATETIME:
        return not pa.types.is_temporal(kind)
    return dtype in (DType.INT, DType.FLOAT) and not is_number(kind)


def _open_questions(dtype: DType, options: ReadOptions) -> list[Question]:
    if dtype in (DType.INT, DType.FLOAT):
        return [DECIMAL_MARK] if options.decimal_mark is None else []
    if dtype is not DType.DATETIME or options.spelling.time_pattern is not None:
        return []
    return [question for question in (DATE_ORDER, TIME_NUMBERS) if getattr(options.spelling, question.setting) is None]


def _is_a_few_iso_times(column: object) -> bool:
    """As in most small calls, which would spend most of their time looking for clues."""
    if not isinstance(column, list) or len(column) > FEW_VALUES:
        return False
    return all(type(value) is str and ISO.fullmatch(value) for value in column)


def _place(unit: str, number: Callable[[int], int], row: int) -> Callable[[], str]:
    return lambda: f"{unit} {number(row)}"
