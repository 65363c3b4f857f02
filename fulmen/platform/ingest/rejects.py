"""Sets bad rows aside, in a file that can be mended and loaded in its turn."""

import filecmp
import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fulmen.errors import InputError, StorageError
from fulmen.platform.ingest.csv import CSV_NULLS
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.readers import JSON_SUFFIXES
from fulmen.platform.ingest.rows import PROBLEM_COLUMN
from fulmen.platform.ingest.values import GivenTwice, NoObject
from fulmen.platform.runtime.fs import publish

_OTHER_FORMATS = {".parquet", ".arrow", ".arrows", ".feather", ".gz", ".zip", ".bz2", ".xz", ".zst", ".xlsx"}
_NEEDS_QUOTES = re.compile(r'[,;\t|"\r\n]|^\s|\s$')
_THREE_DECIMALS = re.compile(r"\.\d{3}$")
_FIRST_LINE_BYTES = 2**20


class Reject(NamedTuple):
    problem: str
    #: The values that were read. They are written so that they read the same without the rest of their columns.
    read: Mapping[str, object]
    #: The others, as they came.
    given: Mapping[str, object]
    #: Its line or its row in the input.
    number: int


class Rejects:
    """Writes to a hidden file until `publish`. Without a bad row, it writes nothing."""

    def __init__(self, path: object, inputs: Iterable[Path], options: ReadOptions) -> None:
        self.path = _checked(path, inputs)
        self.count = 0
        self.notes: list[str] = []
        #: The columns to write. They must be set before the first row is added.
        self.columns: Sequence[str] = ()
        self._decimal_mark = options.parse_options.decimal_mark
        self._is_json = self.path.suffix.lower() in JSON_SUFFIXES
        self._separator = "\t" if self.path.suffix.lower() == ".tsv" else ","
        self._partial = self.path.with_name(f".{uuid.uuid4().hex}.partial")
        self._file: IO[str] | None = None

    def add(self, rejects: Sequence[Reject]) -> None:
        try:
            if self._file is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._partial.open("w", encoding="utf-8", errors="backslashreplace", newline="")
                if not self._is_json:
                    self._file.write(self._csv_line([*self.columns, PROBLEM_COLUMN]))
            self._file.writelines(map(self._line, rejects))
        except OSError as error:
            raise StorageError(f"Cannot write {self.path}: {error}") from error
        self.count += len(rejects)

    def publish(self) -> None:
        """Puts the file in place. An earlier one is kept under another name, since its rows may exist nowhere else."""
        if self._file is None:
            return
        try:
            self._file.close()
            if self.path.exists() and self.path.stat().st_size and not filecmp.cmp(self.path, self._partial, False):
                names = (self.path.with_stem(f"{self.path.stem}.{number}") for number in count(1))
                earlier = self.path.rename(next(name for name in names if not name.exists()))
                self.notes.append(f"The rows that {self.path} held before are now in {earlier}.")
            publish(self._partial, self.path)
        except OSError as error:
            raise StorageError(f"Cannot write {self.path}: {error}") from error

    def close(self) -> None:
        """Drops what was not published."""
        if self._file is not None:
            self._partial.unlink(missing_ok=True)
            self._file.close()

    def _line(self, reject: Reject) -> str:
        if self._is_json:
            values = {**reject.given, **reject.read}
            fields = [(PROBLEM_COLUMN, reject.problem), *((name, values.get(name)) for name in self.columns)]
            return "{" + ", ".join(f"{_json(name)}: {_json(value)}" for name, value in fields) + "}\n"
        values = {**reject.given, **{name: self._spelled(value) for name, value in reject.read.items()}}
        return self._csv_line([*map(values.get, self.columns), reject.problem])

    def _spelled(self, value: object) -> object:
        if not isinstance(value, float):
            return value
        # 1.234 could be taken for 1234, and 1.2340 cannot.
        return _THREE_DECIMALS.sub(r"\g<0>0", repr(value)).replace(".", self._decimal_mark)

    def _csv_line(self, values: Iterable[object]) -> str:
        return self._separator.join(map(_csv_cell, values)) + "\n"


def _csv_cell(value: object) -> str:
    value = _plain(value)
    if value is None:
        return ""
    text = value if isinstance(value, str) else _json(value)
    return '"' + text.replace('"', '""') + '"' if text in CSV_NULLS or _NEEDS_QUOTES.search(text) else text


def _json(value: object) -> str:
    try:
        return json.dumps(_plain(value), ensure_ascii=False, default=_plain)
    except (TypeError, ValueError, RecursionError):
        return json.dumps(f"a {type(value).__name__} that cannot be written")


def _plain(value: object) -> object:
    # These are written so that they stay bad values until they are mended.
    if isinstance(value, NoObject):
        return {value.parent: value.value}
    if isinstance(value, GivenTwice):
        return {"flat": value.value, "nested": value.other}
    if isinstance(value, np.ndarray | np.number | np.bool_):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, str | int | float | list | tuple | dict | None):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, date) else str(value)


def _checked(given: object, inputs: Iterable[Path]) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"rejects= is the path of a file to write. It cannot be {type(given).__name__}.")
    try:
        path = Path(given)
        path = path.resolve() if path.is_symlink() else path
        if path.suffix.lower() in _OTHER_FORMATS:
            raise InputError(f"Rejects are written as CSV or JSON Lines. End the name {given} in .csv or .jsonl.")
        if not path.exists():
            return path
        if not path.is_file():
            raise InputError(f"Cannot write the rejects to {given}: it is a folder or a device.")
        if any(other.exists() and path.samefile(other) for other in inputs):
            raise InputError(f"Cannot write the rejects to {given}: it is being read. Name another file.")
        with path.open("rb") as file:
            line = file.readline(_FIRST_LINE_BYTES)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot write the rejects to {given}: {error}") from error
    if line and PROBLEM_COLUMN.encode() not in line:
        raise InputError(
            f"Cannot write the rejects to {given}: it exists, and holds something else. Name another file."
        )
    return path
