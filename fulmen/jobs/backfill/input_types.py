"""Decides the type that each column of the rows to backfill has in the result.

The time and the request fields are read as their declared types. Every other column is only carried into the result,
where it needs one type, whichever file or batch a row came from.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import date, datetime
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError
from fulmen.operators.types import DType
from fulmen.planner.arrow import arrow_type
from fulmen.platform.ingest.coerce import RawColumn, is_number
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.pipeline import Block
from fulmen.platform.ingest.rows import RawRows

_WIDE = pa.int32()

#: An exponent with no sign counts only after one digit or a fraction, since `12e3` is more likely an ID.
_FLOAT = r"^-?((0|[1-9]\d{{0,14}})([{mark}]\d+)?([eE][+-]\d{{1,3}})?|\d([{mark}]\d+)?[eE]\d{{1,3}})$"
#: CSV text becomes the first of these types that every value spells plainly, so `007` and long IDs stay text.
_PLAIN_SPELLINGS = {
    pa.int64(): r"^(0|-?[1-9]\d*)$",
    pa.float64(): _FLOAT,
    pa.bool_(): r"^(true|false|True|False|TRUE|FALSE)$",
}
_MAYBE_THOUSANDS = r"^-?[1-9]\d{0,2}[.,]\d{3}$"
#: A float keeps any number with this many digits.
_EXACT_DIGITS = 15
#: With so many decimals in every value, zeros at the end come from a format such as %.6f. With fewer, as in the version
#: 3.10, they may mean something.
_MIN_FIXED_DECIMALS = 3


class DictionaryWidener:
    """pandas gives categories narrow indices, which may be too small for the values of all batches together."""

    def __init__(self, schema: pa.Schema) -> None:
        #: The rows' schema, with wider indices in the columns that have turned out to need them.
        self.schema = schema
        self._wide = pa.schema([_widened(field) if _is_narrow(field.type) else field for field in schema])
        self._seen = {field.name: pa.array([], field.type.value_type) for field in schema if _is_narrow(field.type)}

    def widen(self, table: pa.Table) -> pa.Table:
        """Notes the values of a batch, and gives it indices with which it can be joined to any other."""
        for name, seen in list(self._seen.items()):
            self._seen[name] = pc.unique(pa.chunked_array([seen, *(chunk.dictionary for chunk in table[name].chunks)]))
            field = self.schema.field(name)
            if len(self._seen[name]) > np.iinfo(str(field.type.index_type)).max:
                self.schema = self.schema.set(self.schema.get_field_index(name), _widened(field))
                del self._seen[name]
        return with_indices_of(self._wide, table)


def with_indices_of(schema: pa.Schema, table: pa.Table) -> pa.Table:
    for place, field in enumerate(schema):
        if pa.types.is_dictionary(field.type) and table[place].type != field.type:
            table = table.set_column(place, field, table[place].cast(field.type))
    return table


def _is_narrow(kind: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(kind) and kind.index_type.bit_width < _WIDE.bit_width)


def _widened(field: pa.Field) -> pa.Field:
    return field.with_type(pa.dictionary(_WIDE, field.type.value_type, field.type.ordered))


class _NumberSpellings:
    """How the numbers of one CSV column are written, as far as that decides whether floats keep them."""

    def __init__(self) -> None:
        #: How many decimals the numbers without an exponent have.
        self.decimals: set[int] = set()
        #: Some number ends in a zero after another decimal, as 1.10 does.
        self.is_padded = False
        self.has_point_zero = False
        #: Some number is too large, too small or too precise for a float.
        self.is_rounded = False

    @property
    def fit_floats(self) -> bool:
        is_fixed = len(self.decimals) == 1 and min(self.decimals) >= _MIN_FIXED_DECIMALS
        tells_1_from_1_0 = self.has_point_zero and 0 in self.decimals
        return not (self.is_rounded or tells_1_from_1_0 or (self.is_padded and not is_fixed))

    def add(self, text: pa.ChunkedArray) -> None:
        text = pc.replace_substring(text.drop_null(), ",", ".")
        has_exponent = pc.match_substring(text, "e", ignore_case=True)
        scientific, plain = text.filter(has_exponent), text.filter(pc.invert(has_exponent))
        points, lengths = pc.find_substring(plain, ".").to_numpy(), pc.binary_length(plain).to_numpy()
        self.decimals.update(np.unique(np.where(points < 0, 0, lengths - points - 1)).tolist())
        self.is_padded |= bool(pc.any(pc.match_substring_regex(plain, r"\.\d+0$")).as_py())
        self.has_point_zero |= bool(pc.any(pc.ends_with(plain, ".0")).as_py())
        self.is_rounded = (
            self.is_rounded
            or _exceeds_float_range(scientific)
            or _exceeds_float_precision(plain.filter(lengths > _EXACT_DIGITS))
        )


def _exceeds_float_range(numbers: pa.ChunkedArray) -> bool:
    values = numbers.cast(pa.float64()).to_numpy()
    vanished = pc.match_substring_regex(numbers.filter(values == 0), "[1-9].*[eE]")
    return bool(np.isinf(values).any() or pc.any(vanished).as_py())


def _exceeds_float_precision(numbers: pa.ChunkedArray) -> bool:
    """Whether some number is not what its float prints as: in the shortest form, or with as many decimals."""
    shortest = numbers.cast(pa.float64()).cast(numbers.type)
    longer = numbers.filter(pc.not_equal(_significant_digits(numbers), _significant_digits(shortest)))
    return any(f"{float(text):.{len(text.partition('.')[2])}f}" != text for text in longer.to_pylist())


class InputTypes:
    """Infers the type that each of the input's columns has in the result.

    Typed columns stay as they came. Text and Python objects take their declared type, where they have one.
    """

    def __init__(self, declared: Mapping[str, DType], options: ReadOptions) -> None:
        self._declared = declared
        self._decimal_mark = options.decimal_mark
        #: In the output's order, the types that each column has had outside CSV.
        self._types: dict[str, set[pa.DataType]] = {}
        #: For the undeclared columns of CSV, the types, each with a decimal mark, that all values so far would fit.
        self._fitting: dict[str, list[tuple[pa.DataType, str]]] = {}
        #: Whether those columns have had any "value", an "unclear" one such as 1.234, and a "clear" decimal mark.
        self._marks: dict[str, set[str]] = defaultdict(set)
        self._spellings: dict[str, _NumberSpellings] = defaultdict(_NumberSpellings)
        #: The CSV columns of numbers that stay text only because floats would not keep their spelling.
        self.kept_as_text: list[str] = []
        self._objects: dict[str, set[type]] = defaultdict(set)

    def needs_all_rows(self, first: RawRows) -> bool:
        if first.form == "csv":
            return first.has_untitled or any(name not in self._declared for name in first.columns)
        return first.form == "records"

    def add(self, input_name: str, block: RawRows) -> None:
        for name, column in block.columns.items():
            if name in block.nested:
                continue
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
        candidates = [(kind, mark) for kind in _PLAIN_SPELLINGS for mark in (marks if kind == pa.float64() else ".")]
        if text.null_count == len(text):
            self._fitting.setdefault(name, candidates)
            return
        self._marks[name].add("value")
        fitting = [fit for fit in self._fitting.get(name, candidates) if fit in candidates and _fits(text, *fit)]
        self._fitting[name] = fitting
        if fitting and fitting[0][0] == pa.int64():
            self._spellings[name].decimals.add(0)
        elif fitting and fitting[0][0] == pa.float64():
            self._spellings[name].add(text)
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
        if fitting and not spellings.fit_floats and not any(map(is_number, elsewhere)):
            self.kept_as_text.append(name)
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


def _significant_digits(numbers: pa.ChunkedArray) -> pa.ChunkedArray:
    mantissas = pc.replace_substring_regex(numbers, "[eE].*", "")
    return pc.ascii_trim(pc.replace_substring(mantissas, ".", ""), "-0")


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _from_objects(values: list[object]) -> pa.Array:
    values = [None if _is_null(value) else value for value in values]
    try:
        return pa.array(values)
    except pa.ArrowNotImplementedError:
        # Arrow makes no UUID inside a dict or a list.
        return pa.array(list(map(_with_uuids_as_text, values)))


def _with_uuids_as_text(value: object) -> object:
    if isinstance(value, dict):
        return {name: _with_uuids_as_text(field) for name, field in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_uuids_as_text, value))
    return str(value) if isinstance(value, UUID) else value
