"""Reads a small JSON body of plain values in Python, which for a few rows is many times quicker than Arrow's kernels.

It gives the same table and the same digest as the general readers. Whatever is unusual or wrong is left to those, so
every error has one wording.
"""

import hashlib
import json
import struct
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from fulmen.operators.types import DType
from fulmen.planner.arrow import ARROW_TYPES
from fulmen.platform.eventlog.append import PlainRows
from fulmen.platform.ingest.http import Body, is_json
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.ingest.times import EACH_ALONE, ParseError
from fulmen.platform.ingest.values import convert

MAX_FLAT_BYTES = 2**13

_PACKED_AS = {DType.INT: "q", DType.DATETIME: "q", DType.FLOAT: "d", DType.BOOL: "?"}
#: An object becomes a tuple of pairs, in which a repeated field still shows.
_decoder = json.JSONDecoder(object_pairs_hook=tuple)


class FlatRows(NamedTuple):
    types: Mapping[str, DType]
    #: The values of each row are in the order of `types`.
    rows: PlainRows
    #: Those that any row has, declared or not.
    fields: dict[str, None]

    def digest(self) -> str:
        """What `pipeline` computes from the table."""
        digest, columns = hashlib.sha256(), dict(zip(self.types, zip(*self.rows.values, strict=True), strict=True))
        for name in sorted(columns):
            if not (present := [value for value in columns[name] if value is not None]):
                continue
            digest.update(repr(name).encode() + bytes(value is None for value in columns[name]))
            if self.types[name] is DType.STR:
                texts = [text.encode() for text in present]
                digest.update(struct.pack(f"={len(texts)}i", *map(len, texts)) + b"".join(texts))
            else:
                digest.update(struct.pack(f"={len(present)}{_PACKED_AS[self.types[name]]}", *present))
        return digest.hexdigest()


def read_flat(body: Body, wanted: ColumnSelection, never_null: Collection[str]) -> FlatRows | None:
    """None unless the body is one object or a list of them, each with good values and with all of `never_null`."""
    types = wanted.types
    if len(body.content) > MAX_FLAT_BYTES or not is_json(body) or (row_type := _row_type(tuple(types.items()))) is None:
        return None
    try:
        parsed = _decoder.decode(text := body.content.decode())
        objects = (
            parsed if isinstance(parsed, list) else [] if "\n" in text.strip() or "\r" in text.strip() else [parsed]
        )
        records = [dict(pairs) for pairs in objects if isinstance(pairs, tuple)]
        if not records or len(records) < len(objects) or sum(map(len, records)) < sum(map(len, objects)):
            return None
        values = [
            tuple([convert(row.get(name), dtype, EACH_ALONE) for name, dtype in types.items()]) for row in records
        ]
    except (ValueError, RecursionError, ParseError):
        return None
    fields = dict.fromkeys(chain.from_iterable(records))
    for field in fields.keys() - types.keys():
        if wanted.meant_by(field) or any(isinstance(row.get(field), tuple | list) for row in records):
            return None
    places = [place for place, name in enumerate(types) if name in never_null]
    if any(row[place] is None for row in values for place in places):
        return None
    return FlatRows(types, PlainRows(row_type, values), fields)


@lru_cache(maxsize=1024)
def _row_type(columns: tuple[tuple[str, DType], ...]) -> pa.StructType | None:
    """None if a column is a list, a vector or a nested field."""
    if any(dtype not in ARROW_TYPES or "." in name for name, dtype in columns):
        return None
    return pa.struct({name: ARROW_TYPES[dtype] for name, dtype in columns})
