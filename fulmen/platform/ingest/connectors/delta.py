"""Delta Lake tables, through deltalake. A snapshot is "delta:TABLE_ID:VERSION"."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from numpy.typing import NDArray

from fulmen.errors import InputError, listed
from fulmen.platform.ingest.connectors.connector import LakehouseConnector, Split
from fulmen.platform.ingest.connectors.parquet import FIELD_ID, ParquetReader, Projection, metadata_of
from fulmen.platform.runtime.fs import Location

_MAX_READER_VERSION = 3
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
_ACTION_FIELDS = ("path", "size_bytes", "modification_time", "partition", "deletion_vector")


class DeltaConnector(LakehouseConnector):
    root: Location
    format = "Delta Lake"

    @classmethod
    def current(cls, root: Location) -> Self:
        with cls.blamed(root):
            table = _load(root, None)
            return cls(root, f"delta:{table.metadata().id}:{table.version()}")

    @cached_property
    def _table(self) -> DeltaTable:
        _, id, version = self.snapshot.split(":")
        try:
            table = _load(self.root, int(version))
        except Exception as error:
            raise InputError(
                f"Cannot read version {version} of the Delta Lake table {self}, whose log may have been cleaned up "
                f"since: {error}"
            ) from None
        if str(table.metadata().id) != id:
            raise InputError(f"The Delta Lake table {self} has been replaced by another since it was read.")
        protocol = table.protocol()
        unknown = sorted({*(protocol.reader_features or ())} - _READER_FEATURES)
        if unknown or protocol.min_reader_version > _MAX_READER_VERSION:
            needs = listed(unknown) or f"version {protocol.min_reader_version}"
            raise InputError(f"Cannot read the Delta Lake table {self}: it needs a reader with {needs}.")
        return table

    @cached_property
    def schema(self) -> pa.Schema:
        with self.blamed(self.root):
            return pa.schema(self._table.schema().to_arrow())

    @cached_property
    def _schema_text(self) -> str:
        return json.dumps(json.loads(self._table.schema().to_json()), sort_keys=True)

    @cached_property
    def _files(self) -> dict[str, dict[str, Any]]:
        """The log's entry for each live file, oldest first."""
        with self.blamed(self.root):
            if not self._table.file_uris():
                return {}
            actions = pa.table(self._table.get_add_actions())
        files = actions.select([name for name in _ACTION_FIELDS if name in actions.column_names]).to_pylist()
        files.sort(key=lambda file: (file["modification_time"], file["path"]))
        return {unquote(file["path"]): file for file in files}

    @cached_property
    def _kept_rows(self) -> dict[str, pa.Array]:
        """For each file with a deletion vector, a bit for each row."""
        with self.blamed(self.root):
            return {
                self._place(unquote(uri.as_py())).path: kept.values
                for batch in pa.RecordBatchReader.from_stream(self._table.deletion_vectors())
                for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
            }

    def splits(self, whose: str = "") -> list[Split]:
        return [
            Split(name, file["size_bytes"], None, view=self._view((file.get("deletion_vector"), file.get("partition"))))
            for name, file in self._files.items()
        ]

    @contextmanager
    def _open(self, split: Split) -> Iterator[ParquetReader]:
        file, place = self._files[split.name], self._place(split.name)
        mapping = self._table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()

        def is_stored_as(field: pa.Field, stored: pa.Field) -> bool:
            if mapping == "id" and (id := metadata_of(stored, FIELD_ID)):
                return id == metadata_of(field, b"delta.columnMapping.id")
            name = field.name if mapping == "none" else metadata_of(field, b"delta.columnMapping.physicalName")
            return bool(stored.name.lower() == (name or field.name).lower())

        partition = {name: file["partition"][name] for name in self._table.metadata().partition_columns}
        projection = Projection(self.schema, is_stored_as, partition)
        with place.filesystem.open_input_file(place.path) as stream:
            yield ParquetReader(stream, projection, self._deleted(place, file.get("deletion_vector")))

    def _deleted(self, place: Location, vector: dict[str, Any] | None) -> NDArray[np.int64] | None:
        if vector is None:
            return None
        kept = self._kept_rows.get(place.path, pa.array([], pa.bool_()))
        deleted = np.flatnonzero(~kept.to_numpy(zero_copy_only=False))
        if len(deleted) != vector["cardinality"]:
            raise InputError(f"The deletion vector of {place} does not have the rows that the table's log states.")
        return deleted

    def _place(self, name: str) -> Location:
        """A shallow clone names the files of another table by their URLs."""
        scheme, separator, path = name.partition(":/")
        if not separator:
            return Location(name) if name.startswith("/") else self.root / name
        if scheme == "file":
            return Location(f"/{path.lstrip('/')}")
        if scheme in ("s3", "s3a") and self.root.url:
            return replace(self.root, path=path.lstrip("/"))
        raise InputError(f"The Delta Lake table {self} has a file in another store, {name}.")

    def _compactions_since(self, snapshot: str) -> list[tuple[str, str]] | None:
        table, _, last = self.snapshot.rpartition(":")
        versions = range(int(snapshot.rpartition(":")[2]) + 1, int(last) + 1)
        return [(f"{table}:{version - 1}", f"{table}:{version}") for version in filter(self._is_compaction, versions)]

    def _is_compaction(self, version: int) -> bool:
        with self.root.filesystem.open_input_file(f"{self.root.path}/_delta_log/{version:020}.json") as file:
            actions = [json.loads(line) for line in file.read().splitlines() if line.strip()]
        files = [action[kind] for action in actions for kind in ("add", "remove") if action.get(kind)]
        changes_schema = any(action.get("metaData") for action in actions)
        return bool(files) and not changes_schema and not any(file.get("dataChange", True) for file in files)


def _load(root: Location, version: int | None) -> DeltaTable:
    if root.url is None:
        return DeltaTable(Path(root.path).as_uri(), version)
    # deltalake has an S3 client of its own, which gets the options that Arrow's has.
    url = urlsplit(root.url)
    given, options = dict(parse_qsl(url.query)), {"aws_region": root.filesystem.region}
    if endpoint := given.get("endpoint_override"):
        endpoint = endpoint if "://" in endpoint else f"{given.get('scheme', 'https')}://{endpoint}"
        options |= {"aws_endpoint_url": endpoint, "aws_allow_http": str(endpoint.startswith("http:")).lower()}
    if url.username and url.password:
        options |= {"aws_access_key_id": unquote(url.username), "aws_secret_access_key": unquote(url.password)}
    return DeltaTable(str(root), version, options)
