"""Chooses the connector for a path or a URL, and reads a whole table as the input of an ingest or a backfill."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pyarrow as pa
import pyarrow.compute as pc

from fulmen.errors import InputError
from fulmen.masking import masked_url
from fulmen.operators.types import DType
from fulmen.platform.ingest.connectors.connector import Connector, ParquetConnector, Split
from fulmen.platform.ingest.connectors.database import DATABASE_SCHEMES, NUMERIC, DatabaseConnector
from fulmen.platform.ingest.connectors.parquet import metadata_of
from fulmen.platform.ingest.folders import DELTA, ICEBERG, ICEBERG_METADATA, table_at
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.nested import input_with_nested
from fulmen.platform.ingest.rows import ColumnSelection, Input, RawRows, from_batches
from fulmen.platform.runtime.fs import Location
from fulmen.platform.settings import require_extra

if TYPE_CHECKING:
    from fulmen.platform.ingest.connectors.delta import DeltaConnector
    from fulmen.platform.ingest.connectors.iceberg import IcebergConnector

CATALOG_SCHEME = "iceberg://"

_URL = re.compile(r"([a-z][a-z0-9+]*)://")


def connect(given: str | os.PathLike[str], base: Path) -> Connector:
    """The table at a URL, or at a path from `base`, as it is now."""
    root = _root(given, base)
    if isinstance(root, str) or ICEBERG_METADATA.fullmatch(root.name) or (table := table_at(root)) is ICEBERG:
        return _iceberg(root).current(root)
    return _delta(root).current(root) if table is DELTA else ParquetConnector(root)


def reconnect(given: str, base: Path, snapshot: str | None) -> Connector:
    """The table as it was for the connector that had this snapshot. Nothing is read yet."""
    root = _root(given, base)
    if snapshot is not None and snapshot.startswith("iceberg:"):
        return _iceberg(root)(root, snapshot)
    # Only a table in a catalog has no folder.
    folder = Location.of(given, base)
    return ParquetConnector(folder) if snapshot is None else _delta(folder)(folder, snapshot)


def _root(given: str | os.PathLike[str], base: Path) -> Location | str:
    return given if isinstance(given, str) and given.startswith(CATALOG_SCHEME) else Location.of(given, base)


def _delta(root: Location) -> "type[DeltaConnector]":
    require_extra("deltalake", "delta", str(root), "The Delta Lake table")
    from fulmen.platform.ingest.connectors.delta import DeltaConnector

    return DeltaConnector


def _iceberg(root: Location | str) -> "type[IcebergConnector]":
    require_extra("pyiceberg", "iceberg", str(root), "The Iceberg table")
    from fulmen.platform.ingest.connectors.iceberg import IcebergConnector

    return IcebergConnector


class TableInput:
    """A table at one snapshot, or a query's result. Like an `InputFile`, it can be read any number of times."""

    format = "table"

    def __init__(self, connector: Connector, files: list[tuple[Connector, Split]] | None = None) -> None:
        """Reads only `files`, if they are given."""
        assert connector.schema is not None
        self._connector, self._schema, self._given_files = connector, connector.schema, files
        #: What errors, reports and the log's records of loads call it.
        self.path = str(connector)
        self.snapshot = str(connector.snapshot)
        #: The share of the files that the latest reading has passed.
        self.done = 0.0

    @cached_property
    def _files(self) -> list[tuple[Connector, Split]]:
        if self._given_files is not None:
            return self._given_files
        return [(self._connector, split) for split in self._connector.splits()]

    @cached_property
    def size(self) -> int:
        return sum(split.bytes for _, split in self._files)

    def digests(self, wanted: ColumnSelection) -> list[str]:
        return [hashlib.sha256(self.snapshot.encode()).hexdigest()]

    def added_since(self, snapshot: str) -> Self | None:
        """Only the rows that came after an earlier snapshot. None unless the log shows that no row has changed."""
        files = self._connector.appended_since(snapshot)
        return None if files is None else type(self)(self._connector, files)

    def input(self, wanted: ColumnSelection, options: ReadOptions) -> Input:
        return input_with_nested(Input(self.path, lambda: self._blocks(wanted), {}), wanted)

    def _blocks(self, wanted: ColumnSelection) -> Iterator[RawRows]:
        names = wanted.named(self.path, self._schema.names)
        kept = {name: field for name, field in zip(names, self._schema, strict=True) if wanted.keeps(name)}
        schema = pa.schema((name, field.type) for name, field in kept.items())
        numeric = [name for name, field in kept.items() if metadata_of(field, NUMERIC)]
        for block in from_batches(self.path, schema, self._batches(kept, schema, wanted.block_bytes), wanted):
            numbers = {name: _as_number(block.columns[name], wanted.types.get(name)) for name in numeric}
            yield replace(block, names=names, columns=block.columns | numbers)

    def _batches(self, kept: dict[str, pa.Field], schema: pa.Schema, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        titles, passed = [field.name for field in kept.values()], 0
        for connector, split in self._files:
            with connector.open(split) as reader:
                rows = 0
                for columns, count in reader.batches(titles, reader.batch_rows(titles, batch_bytes)):
                    rows += count
                    self.done = (passed + split.bytes * rows / reader.starts[-1]) / max(1, self.size)
                    yield pa.record_batch(list(columns.values()), schema=schema)
            passed += split.bytes


def table_input(given: str, query: str | None) -> TableInput | None:
    """The table that a path or a URL names, or the result of a query on it. None for files on this machine."""
    if query is not None:
        return TableInput(DatabaseConnector(given, query))
    if url := _URL.match(given):
        if url[1] in DATABASE_SCHEMES:
            raise InputError(f"{masked_url(given)} is a database. Ingest its rows with --query (query=).")
    elif not (os.path.isdir(given) or ICEBERG_METADATA.fullmatch(Path(given).name)):  # noqa: PTH112 (it never raises)
        return None
    if (connector := connect(given, Path.cwd())).schema is not None:
        return TableInput(connector)
    if url:
        raise InputError(f"There is no Delta Lake or Iceberg table at {connector}. Files are given by their paths.")
    return None


def _as_number(text: pa.ChunkedArray, dtype: DType | None) -> pa.ChunkedArray:
    """A database's 17.000 is seventeen, whatever decimal mark the text around it has."""
    if dtype is DType.INT:
        text = pc.replace_substring_regex(text, r"\.0*$", "")
        # With an exponent, what is left of a fraction cannot pass for a mark between thousands.
        return pc.replace_substring_regex(text, r"(\.\d+)$", r"\1e0")
    return text.cast(pa.float64()) if dtype is DType.FLOAT else text
