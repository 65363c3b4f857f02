"""A caller's Python values as the bodies of requests."""

import os
import sys
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from fulmen.errors import InputError
from fulmen.serve.api.dense import ARROW_STREAM

JSON = "application/json"

# Times go through `_plain`, which knows pandas' missing time and offsets that are no whole minutes.
_OPTIONS = orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_NON_STR_KEYS


def encode_query(
    request: object, candidates: object, at: object, features: Sequence[str] | None, model: object
) -> bytes:
    if not isinstance(request, Mapping):
        raise InputError(f'a request is a dict of fields, as in {{"user_id": 7}}, not a {type(request).__name__}')
    # The server would take these for "left out", and answer with every feature, or as of now.
    for name, value in (("model", model), ("at", at)):
        if isinstance(value, str) and not value:
            raise InputError(f"{name} is empty. Give it a value, or leave it out.")
    # NaT and NaN are sent as null, which would mean now.
    if at is not None and _to_json(at) == b"null":
        raise InputError(f'"at" is a datetime or ISO text, not {at!r}')
    if hasattr(candidates, "__arrow_c_stream__"):
        candidates = _table(candidates).to_pylist()
    query = {"request": request, "candidates": candidates, "at": at, "features": features, "model": model}
    return _to_json(query | {"keep_empty": True})


def encode_rows(data: object) -> tuple[bytes, str]:
    """The body and its media type."""
    if hasattr(data, "__arrow_c_stream__"):
        table, sink = _table(data), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue().to_pybytes(), ARROW_STREAM
    if isinstance(data, list | tuple) and not any(isinstance(row, str | os.PathLike) for row in data):
        return _to_json(data), JSON
    raise InputError(
        f"A client sends a list of dicts, an Arrow table or a DataFrame, not a {type(data).__name__}. "
        "Load files with `fulmen ingest`."
    )


def _table(given: Any) -> pa.Table:
    try:
        return pa.table(given)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The table cannot be sent as Arrow: {error}") from None


def _to_json(value: object) -> bytes:
    try:
        return orjson.dumps(value, _plain, _OPTIONS)
    except TypeError as error:
        raise InputError(f"A value cannot be sent as JSON: {error}") from None


def _plain(value: object) -> object:
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, datetime) and (offset := value.utcoffset()):
        return (value.replace(tzinfo=None) - offset).isoformat() + "Z"
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value.astype("M8[us]"))
    # Through Python's own numbers, so that a float32 is widened as the engine widens it.
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError
