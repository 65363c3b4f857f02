"""Iceberg tables, through pyiceberg. A snapshot is "iceberg:TABLE_UUID:SNAPSHOT_ID:SCHEMA_ID"."""

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyiceberg.catalog import load_catalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO, schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan, FileScanTask
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.table.snapshots import Operation, Snapshot, ancestors_of
from pyiceberg.transforms import IdentityTransform
from pyroaring import BitMap64

from fulmen.errors import InputError, listed
from fulmen.platform.ingest.connectors.connector import LakehouseConnector, Split
from fulmen.platform.ingest.connectors.parquet import FIELD_ID, ParquetReader, Projection, metadata_of
from fulmen.platform.ingest.folders import ICEBERG_METADATA
from fulmen.platform.runtime.fs import Location

_CATALOG_TABLE = re.compile(r"iceberg://([^/@]+)/([^/?]+\.[^/?]+)")
_SCHEME = re.compile(r"^\w+:(//)?")
#: Of the metadata files that the newest one does not descend from, only so many of the latest are read.
_MAX_STRAY_FILES = 20


class IcebergConnector(LakehouseConnector):
    """`root` may also be one of the table's metadata files."""

    format = "Iceberg"

    @classmethod
    def current(cls, root: Location | str) -> Self:
        with cls.blamed(root):
            metadata, _ = _load(root)
        return cls(root, _snapshot_of(metadata, metadata.current_snapshot()))

    @cached_property
    def _table(self) -> tuple[TableMetadata, FileIO]:
        """The current metadata, which describes the older snapshots too."""
        with self.blamed(self.root):
            metadata, io = _load(self.root)
        if str(metadata.table_uuid) != self.snapshot.split(":")[1]:
            raise InputError(f"The Iceberg table {self} has been replaced by another since it was read.")
        return metadata, io

    @cached_property
    def _snapshot(self) -> Snapshot | None:
        """None if nothing had been written yet."""
        if not (id := self.snapshot.split(":")[2]):
            return None
        if (snapshot := self._table[0].snapshot_by_id(int(id))) is None:
            raise InputError(f"The snapshot {id} of the Iceberg table {self} has expired since it was read.")
        return snapshot

    @cached_property
    def _schema(self) -> Schema:
        if (schema := self._table[0].schema_by_id(int(self.snapshot.split(":")[3]))) is None:
            raise InputError(f"The Iceberg table {self} no longer has the schema with which it was read.")
        return schema

    @cached_property
    def schema(self) -> pa.Schema:
        with self.blamed(self.root):
            return schema_to_pyarrow(self._schema)

    @cached_property
    def _schema_text(self) -> str:
        return f"{self._schema.model_dump_json()} {self._table[0].name_mapping()}"

    @cached_property
    def _files(self) -> dict[str, FileScanTask]:
        """The live files, in the order of their commits."""
        (metadata, io), snapshot = self._table, self._snapshot
        if snapshot is None:
            return {}
        with self.blamed(self.root):
            tasks = list(DataScan(metadata, io, snapshot_id=snapshot.snapshot_id).plan_files())
            # Format 1 has no sequence numbers.
            times = {each.snapshot_id: each.timestamp_ms for each in metadata.snapshots if metadata.format_version == 1}
            commits = {
                entry.data_file.file_path: entry.sequence_number or times.get(entry.snapshot_id or 0, 0)
                for manifest in snapshot.manifests(io)
                for entry in manifest.fetch_manifest_entry(io)
            }
        tasks.sort(key=lambda task: (commits[task.file.file_path], task.file.file_path))
        for file in (file for task in tasks for file in (task.file, *task.delete_files)):
            if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
                raise InputError(f"Cannot read the Iceberg table {self}: its file {file.file_path} is not Parquet.")
        files = {task.file.file_path: task for task in tasks}
        if len(files) < len(tasks):
            raise InputError(f"Cannot read the Iceberg table {self}: it lists one of its data files twice.")
        return files

    def splits(self, whose: str = "") -> list[Split]:
        return [
            Split(name, task.file.file_size_in_bytes, None, view=self._view(sorted(map(_identity, task.delete_files))))
            for name, task in self._files.items()
        ]

    @contextmanager
    def _open(self, split: Split) -> Iterator[ParquetReader]:
        (metadata, io), task = self._table, self._files[split.name]
        names = dict(_mapped_names(metadata.name_mapping() or ()))
        partition = {
            str(field.source_id): task.file.partition[position]
            for position, field in enumerate(metadata.specs()[task.file.spec_id].fields)
            if isinstance(field.transform, IdentityTransform)
        }

        def is_stored_as(field: pa.Field, stored: pa.Field) -> bool:
            if (id := metadata_of(stored, FIELD_ID)) is not None:
                return id == metadata_of(field, FIELD_ID)
            if not names:
                raise InputError(f"{split.name} has no field IDs, and the Iceberg table {self} has no name mapping.")
            return stored.name in names.get(str(metadata_of(field, FIELD_ID)), ())

        def default(field: pa.Field) -> object:
            """Unlike in Delta Lake, a partition's value counts only where the file has none."""
            id = str(metadata_of(field, FIELD_ID))
            return partition[id] if id in partition else self._schema.find_field(int(id)).initial_default

        with self.blamed(self.root):
            deleted = [rows for file in task.delete_files for rows in _deleted(io, file, split.name)]
        with io.new_input(split.name).open() as stream:
            projection = Projection(self.schema, is_stored_as, {}, default)
            yield ParquetReader(stream, projection, np.concatenate(deleted) if deleted else None)

    def _compactions_since(self, snapshot: str) -> list[tuple[str, str]] | None:
        metadata, compactions = self._table[0], list[tuple[str, str]]()
        for ancestor in ancestors_of(self._snapshot, metadata):
            if str(ancestor.snapshot_id) == snapshot.split(":")[2]:
                return compactions[::-1]
            if ancestor.summary and ancestor.summary.operation == Operation.REPLACE:
                parent = metadata.snapshot_by_id(ancestor.parent_snapshot_id or 0)
                compactions.append((_snapshot_of(metadata, parent), _snapshot_of(metadata, ancestor)))
        return None


def _snapshot_of(metadata: TableMetadata, snapshot: Snapshot | None) -> str:
    """A change of the schema makes no snapshot, so the schema is pinned beside it."""
    return f"iceberg:{metadata.table_uuid}:{snapshot.snapshot_id if snapshot else ''}:{metadata.current_schema_id}"


def _identity(file: DataFile) -> tuple[str, int]:
    return file.file_path, file.record_count


def _mapped_names(fields: Iterable[MappedField]) -> Iterator[tuple[str, list[str]]]:
    for field in fields:
        yield str(field.field_id), field.names
        yield from _mapped_names(field.fields)


def _deleted(io: FileIO, file: DataFile, data_path: str) -> list[NDArray[np.int64]]:
    with io.new_input(file.file_path).open() as stream:
        if file.file_format == FileFormat.PARQUET:
            return [pq.read_table(stream, columns=["pos"], filters=[("file_path", "=", data_path)])["pos"].to_numpy()]
        puffin = PuffinFile(stream.read())
    blobs = (blob for blob in puffin.footer.blobs if blob.properties.get("referenced-data-file") == data_path)
    return [_positions(puffin.get_blob_payload(blob), file) for blob in blobs]


def _positions(vector: bytes, file: DataFile) -> NDArray[np.int64]:
    """A vector is its length, a magic number, a bitmap and a checksum. pyiceberg's reader ignores the checksum."""
    if zlib.crc32(vector[4:-4]) != int.from_bytes(vector[-4:]):
        raise InputError(f"A deletion vector in {file.file_path} is damaged: its checksum does not match.")
    return np.array(BitMap64.deserialize(vector[8:-4]).to_array(), np.int64)


class _FolderIO(PyArrowFileIO):
    """A table's files name each other by absolute paths. This finds them in a folder that was moved or copied too."""

    def __init__(self, folder: Location, written_at: str) -> None:
        super().__init__()
        self._folder, self._written_at = folder, _SCHEME.sub("", written_at).rstrip("/") + "/"

    def new_input(self, location: str) -> PyArrowFile:
        folder, path = self._folder, _SCHEME.sub("", location)
        if path.startswith(self._written_at):
            return PyArrowFile(location, (folder / path.removeprefix(self._written_at)).path, folder.filesystem)
        if folder.url and location.startswith(("s3:", "s3a:", "s3n:")):
            return PyArrowFile(location, path, folder.filesystem)
        return super().new_input(location)


def _load(root: Location | str) -> tuple[TableMetadata, FileIO]:
    if isinstance(root, Location):
        is_file = ICEBERG_METADATA.fullmatch(root.name)
        metadata = _read_metadata(root) if is_file else _current_metadata(root)
        return metadata, _FolderIO(root.parent.parent if is_file else root, metadata.location)
    if not (parts := _CATALOG_TABLE.fullmatch(root)):
        raise InputError(f"{root} does not name a table as iceberg://CATALOG/NAMESPACE.TABLE does.")
    try:
        table = load_catalog(parts[1]).load_table(parts[2])
    except (NoSuchTableError, NoSuchNamespaceError):
        raise InputError(f"The Iceberg catalog {parts[1]} has no table {parts[2]}.") from None
    return table.metadata, table.io


def _read_metadata(place: Location) -> TableMetadata:
    return FromInputFile.table_metadata(PyArrowFile(place.name, place.path, place.filesystem))


def _current_metadata(root: Location) -> TableMetadata:
    """Only a catalog knows for sure. So the file with the highest number counts only if nothing speaks against it."""
    folder = root / "metadata"
    files = folder.files()
    numbers = {name: int(match[1] or match[2]) for name in files if (match := ICEBERG_METADATA.fullmatch(name))}
    if not numbers:
        raise InputError(f"The Iceberg table {root} has no metadata file.")
    highest = max(numbers.values())
    rivals = sorted(name for name, number in numbers.items() if number == highest)
    # A file named v7 is committed by getting that name, and the hint may lag behind it.
    if "version-hint.text" in files and not rivals[0].startswith("v"):
        with folder.filesystem.open_input_file((folder / "version-hint.text").path) as file:
            hint = file.read().decode().strip()
        hinted = [name for name in numbers if name in (hint, f"{hint}.metadata.json")]
        rivals = hinted if hinted and hinted[0] in rivals else rivals + hinted
    metadata = _read_metadata(folder / rivals[0])
    lineage = {*rivals, *(entry.metadata_file.rpartition("/")[2] for entry in metadata.metadata_log)}
    for name in sorted(numbers.keys() - lineage, key=lambda name: files[name].mtime_ns or 0)[-_MAX_STRAY_FILES:]:
        # A table that was dropped and made again shares the folder with what the first one left.
        stray = _read_metadata(folder / name)
        if stray.table_uuid != metadata.table_uuid and stray.last_updated_ms > metadata.last_updated_ms:
            rivals.append(name)
    if len(rivals) > 1:
        raise InputError(
            f"The folder of the Iceberg table {root} does not tell which metadata file is current: {listed(rivals)}. "
            "Name the table as iceberg://CATALOG/NAMESPACE.TABLE, or give the path of the current file."
        )
    return metadata
