"""Gives the input's own columns one type each in the output, whichever file or block a row is from."""

import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import date, datetime

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.planner.arrow import arrow_type
from fulmen.platform.ingest.columns import RawColumn, is_number
from fulmen.platform.ingest.options import ReadOptions
from fulmen.platform.ingest.reading import Block
from fulmen.platform.ingest.rows import RawRows

_FLOAT = r"^-?(0|[1-9]\d{{0,14}})([{mark}]\d+)?([eE][+-]\d\d?)?$"
#: CSV text becomes the first of these types that every value spells plainly, so `007` and long IDs stay text.
_PLAIN_SPELLINGS = {
    pa.int64(): r"^(0|-?[1-9]\d*)$",
    pa.float64(): _FLOAT,
    pa.bool_(): r"^(true|false|True|False|TRUE|FALSE)$",
}
_MAYBE_THOUSANDS = r"^-?[1-9]\d{0,2}[.,]\d{3}$"
#: Spellings that a float does not keep: 1.10 is not 1.1, and a column may tell 1 from 1.0.
_FLOAT_SPELLINGS = {"padded": r"[.,]\d+0([eE]|$)", "whole": r"^-?\d+$", "point zero": r"[.,]0$"}
#: A float keeps any number with this many digits.
_EXACT_DIGITS = 15


class OwnColumns:
    """Typed columns stay as they came. Text and Python objects take their declared type, where they have one."""

    def __init__(self, declared: Mapping[str, DType], options: ReadOptions) -> None:
        self._declared = declared
        self._decimal_mark = options.decimal_mark
        #: In the output's order, the types that each column has had outside CSV.
        self._types: dict[str, set[pa.DataType]] = {}
        #: For the undeclared columns of CSV, the types, each with a decimal mark, that all values so far would fit.
        self._fitting: dict[str, list[tuple[pa.DataType, str]]] = {}
        #: What those have had: any "value", an "unclear" one such as 1.234, and a "clear" use of the mark.
        self._marks: dict[str, set[str]] = defaultdict(set)
        #: Which of the spellings that a float does not keep they have had, and whether it has "rounded" one.
        self._spellings: dict[str, set[str]] = defaultdict(set)
        self._objects: dict[str, set[type]] = defaultdict(set)

    def needs_all_rows(self, first: RawRows) -> bool:
        if first.form == "csv":
            return first.has_untitled or any(name not in self._declared for name in first.columns)
        return first.form == "records"

    def add(self, input_name: str, block: RawRows) -> None:
        for name, column in block.columns.items():
            types = self._types.setdefault(name, set())
            if name in self._declared:
                kind = _typed_as(block, column)
                types.add(arrow_type(self._declared[name]) if kind is None else kind)
            elif isinstance(column, list):
                types.add(self._type_of_objects(input_name, name, column))
            elif block.form == "csv":
                self._narrow(name, column, block.separator)
            else:
                types.add(column.type)

    def schema(self, input_names: str) -> pa.Schema:
        if not self._types:
            return pa.schema({name: arrow_type(dtype) for name, dtype in self._declared.items()})
        return pa.schema({name: self._common_type(input_names, name) for name in self._types})

    def table(self, block: Block, schema: pa.Schema) -> pa.Table:
        raw, columns = block.raw, {}
        for name in schema.names:
            column = raw.columns.get(name)
            if column is None:
                column = pa.nulls(raw.count, schema.field(name).type)
            elif name in self._declared and (_typed_as(raw, column) is None or len(self._types[name]) > 1):
                column = block.columns[name]
            elif isinstance(column, list):
                column = _from_objects(column)
            elif raw.form == "csv" and schema.field(name).type == pa.float64():
                column = pc.replace_substring(column, ",", ".")
            columns[name] = column
        table = block.good(pa.table(columns))
        return table if table.schema == schema else table.cast(schema)

    def _narrow(self, name: str, text: pa.ChunkedArray, separator: str) -> None:
        marks = self._decimal_mark or ("." if separator == "," else ".,")
        every = [(kind, mark) for kind in _PLAIN_SPELLINGS for mark in (marks if kind == pa.float64() else ".")]
        if text.null_count == len(text):
            self._fitting.setdefault(name, every)
            return
        self._marks[name].add("value")
        fitting = [each for each in self._fitting.get(name, every) if each in every and _fits(text, *each)]
        self._fitting[name] = fitting
        if fitting and fitting[0][0] == pa.int64():
            self._spellings[name].add("whole")
        elif fitting and fitting[0][0] == pa.float64():
            self._spellings[name] |= _float_spellings(text)
        if self._decimal_mark is None and fitting and fitting[0][0] == pa.float64():
            is_unclear = pc.match_substring_regex(text, _MAYBE_THOUSANDS)
            if (separator == ";" or fitting[0][1] == ",") and pc.any(is_unclear).as_py():
                self._marks[name].add("unclear")
            if pc.any(pc.and_not(pc.match_substring_regex(text, "[.,]"), is_unclear)).as_py():
                self._marks[name].add("clear")

    def _type_of_objects(self, input_name: str, name: str, values: list[object]) -> pa.DataType:
        kinds = self._objects[name]
        kinds |= {type(value) for value in values if not _is_null(value)}
        try:
            if {date, datetime} <= kinds or {bool, float} <= kinds:
                raise TypeError("Arrow would blend them")
            return _from_objects(values).type
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            held = " and ".join(sorted(kind.__name__ for kind in kinds))
            raise InputError(
                f'{input_name}, column "{name}": its values ({held}) do not fit one column type: {error}'
            ) from error

    def _common_type(self, input_names: str, name: str) -> pa.DataType:
        types = self._types[name]
        if name in self._declared and len(types) > 1:
            return arrow_type(self._declared[name])
        if name in self._fitting:
            types = types | {self._csv_type(name, types)}
        try:
            schemas = [pa.schema({name: kind}) for kind in sorted(types, key=str)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException as error:
            raise InputError(f'The values of the column "{name}" in {input_names} do not match: {error}') from error

    def _csv_type(self, name: str, elsewhere: set[pa.DataType]) -> pa.DataType:
        """`elsewhere` are the column's types outside CSV. A number there shows that 1.10 is one here too."""
        marks, fitting, spellings = self._marks[name], self._fitting[name], self._spellings[name]
        if not marks:
            return pa.null() if elsewhere else pa.string()
        is_harmed = bool(spellings & {"padded", "rounded"}) or spellings >= {"whole", "point zero"}
        if is_harmed and not any(map(is_number, elsewhere)):
            return pa.string()
        return fitting[0][0] if fitting and ("unclear" not in marks or "clear" in marks) else pa.string()


def _typed_as(block: RawRows, column: RawColumn) -> pa.DataType | None:
    return None if block.form != "table" or isinstance(column, list) else column.type


def _fits(text: pa.ChunkedArray, kind: pa.DataType, mark: str) -> bool:
    if not pc.all(pc.match_substring_regex(text, _PLAIN_SPELLINGS[kind].format(mark=mark))).as_py():
        return False
    try:
        # Only an int may be too large.
        text.cast(kind if kind == pa.int64() else text.type)
    except pa.ArrowInvalid:
        return False
    return True


def _float_spellings(text: pa.ChunkedArray) -> set[str]:
    found = {name for name, form in _FLOAT_SPELLINGS.items() if pc.any(pc.match_substring_regex(text, form)).as_py()}
    long = pc.replace_substring(text.filter(pc.greater(pc.binary_length(text), _EXACT_DIGITS)), ",", ".")
    printed = long.cast(pa.float64()).cast(long.type)
    if pc.any(pc.not_equal(_significant_digits(long), _significant_digits(printed))).as_py():
        found.add("rounded")
    return found


def _significant_digits(numbers: pa.ChunkedArray) -> pa.ChunkedArray:
    mantissas = pc.replace_substring_regex(numbers, "[eE].*", "")
    return pc.ascii_trim(pc.replace_substring(mantissas, ".", ""), "-0")


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _from_objects(values: list[object]) -> pa.Array:
    return pa.array([None if _is_null(value) else value for value in values])
