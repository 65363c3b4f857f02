"""How lists are written as text, and how one list is packed for the kernels.

JSON is the usual spelling. The others are what pandas, NumPy and PostgreSQL write into a CSV.
"""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from operator import is_not
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fulmen.operators.types import MAX_LIST_LENGTH, DType
from fulmen.operators.values import ENTRY_BYTES, LENGTH_BITS, WORD_BYTES
from fulmen.planner.arrow import arrow_type, parts_of_binary
from fulmen.platform.ingest.times import ParseError

TOO_LONG = f"has more than the {MAX_LIST_LENGTH:,} items that a list may have"

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
#: An item as Python or NumPy prints it, such as `'a'`, `1.` or `np.int64(1)`, and what follows it.
_PYTHON_ITEM = re.compile(rf"(np\.\w+\()?(?P<item>{_QUOTED}|[\w.+<>-]++)(?(1)\))(?P<gap>\s*+,\s*+|\s++|\Z)")
_POSTGRES_ITEM = re.compile(r'\s*+(?P<item>"(?:[^"\\]|\\.)*+"|[^{}",\\]++)\s*+(?P<gap>,|\Z)', re.DOTALL)
_PYTHON_NULLS = ("None", "nan", "<NA>", "null", "NULL")
#: As in `[1,000]`, where the comma may stand for thousands.
_LEADING_ZERO = re.compile(r"0\d")


def parse_list(text: str, element: DType) -> object:
    """The items that the text spells, of which numbers may still be text. JSON may also give what is no list."""
    with suppress(ValueError, RecursionError):
        # An empty array of PostgreSQL is an object in JSON.
        return [] if (value := json.loads(text)) == {} else value
    text = text.strip()
    ends, inside = text[:1] + text[-1:], text[1:-1].strip()
    if ends == "{}":
        return [_postgres_item(item) for item in _split(inside, _POSTGRES_ITEM, element)]
    if ends != "[]":
        raise _not_a_list(element)
    items = _split(inside, _PYTHON_ITEM, element)
    if "..." in items:
        raise ParseError("has lost items, as a long array does when NumPy prints it. Export it with .tolist()")
    return [_python_item(item, element) for item in items]


def _split(text: str, pattern: re.Pattern[str], element: DType) -> list[str]:
    items, commas, position = list[str](), set[bool](), 0
    while position < len(text):
        if (found := pattern.match(text, position)) is None:
            raise _not_a_list(element)
        if len(items) == MAX_LIST_LENGTH:
            raise ParseError(TOO_LONG)
        items.append(found["item"].rstrip())
        position = found.end()
        if found["gap"]:
            commas.add("," in found["gap"])
    if len(commas) > 1 or text.endswith(","):
        raise _not_a_list(element)
    return items


def _postgres_item(item: str) -> str | None:
    if item.startswith('"'):
        return re.sub(r"\\(.)", r"\1", item[1:-1], flags=re.DOTALL)
    return None if item.upper() == "NULL" else item


def _python_item(item: str, element: DType) -> object:
    if item in _PYTHON_NULLS:
        return None
    if item.startswith(("'", '"')):
        if "\\" not in item:
            return item[1:-1]
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="error"):
            return ast.literal_eval(item)
    elif element is not DType.STR and not _LEADING_ZERO.match(item):
        return item
    raise _not_a_list(element)


def _not_a_list(element: DType) -> ParseError:
    example = {DType.INT: "[1, 2]", DType.FLOAT: "[0.5, 1.0]"}.get(element, '["a", "b"]')
    return ParseError(f"is not a list. Write it as a JSON list, like {example}")


def parse_plain_lists(text: pa.ChunkedArray, dtype: DType) -> pa.ChunkedArray:
    """Parses a column with Arrow's JSON reader. Raises ArrowInvalid unless that reads it as `parse_list` would."""
    text = pc.if_else(pc.equal(text, ""), None, text.cast(pa.large_string())).combine_chunks()
    if dtype.element is not DType.STR:
        if pc.any(pc.starts_with(text, "{")).as_py():
            text = pc.replace_substring(pc.replace_substring_regex(text, r"^\{([^{}]*)\}$", r"[\1]"), "NULL", "null")
    elif not pc.any(pc.match_substring_regex(text, r'["\\]')).as_py():
        # Python prints text that has no quote and no escape as JSON does, but for its single quotes.
        text = pc.replace_substring(text, "'", '"')
    start, end, between = (pa.scalar(part, text.type) for part in ('{"list":', "}\n", ""))
    lines = pc.binary_join_element_wise(start, text.fill_null("null"), end, between)
    offsets, data = parts_of_binary(lines)
    if offsets[-1] >= 2**31:
        raise pa.ArrowInvalid("too much text for one block")
    table = pyarrow.json.read_json(
        pa.BufferReader(pa.py_buffer(data[: offsets[-1]])),
        pyarrow.json.ReadOptions(use_threads=False, block_size=int(offsets[-1]) + 1),
        pyarrow.json.ParseOptions(pa.schema({"list": arrow_type(dtype)}), unexpected_field_behavior="error"),
    )
    if len(table) != len(text):
        raise pa.ArrowInvalid("a cell holds more than one value")
    return table["list"]


def pack_list(items: Sequence[Any], element: DType, has_nulls: bool) -> bytes:
    """The bytes that `planner.arrow.pack` gives for one list, at a fraction of its cost for a call.

    The items are of their type, or None. Raises OverflowError for an int, and UnicodeError for text, that is not.
    """
    if not items:
        return b""
    words = np.ones(1 + 2 * len(items), np.int64)
    words[0], cells, counts = len(items), words[1::2], words[2::2]
    if has_nulls:
        counts[:] = list(map(is_not, items, repeat(None)))
        filler = "" if element is DType.STR else 0
        items = [filler if item is None else item for item in items]
    if element is DType.STR:
        texts = list(map(str.encode, items))
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        cells[:] = (WORD_BYTES + len(texts) * ENTRY_BYTES + lengths.cumsum() - lengths) << LENGTH_BITS | lengths
        return words.tobytes() + b"".join(texts)
    if element is DType.FLOAT:
        numbers = np.array(items, np.float64)
        counts &= np.isfinite(numbers)
        cells[:] = numbers.view(np.int64) * counts
    else:
        cells[:] = np.array(items, np.int64)
    return words.tobytes()
