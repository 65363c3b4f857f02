"""Delta and Iceberg tables, written by their own libraries, behind the same few methods.

Neither library writes deletion vectors or renames a Delta column, so those commits are made by the specifications.
"""

import json
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.harness import second

SCHEMA = pa.schema({"id": pa.int32(), "user": pa.int64(), "shop": pa.string(), "ts": pa.timestamp("us", "UTC")})
_DELETION_VECTOR_MAGIC = 1681511377


def rows(*ids, shop="a", time=None, **more):
    """Each row's time is its id in seconds, unless one is given for all."""
    table = pa.Table.from_pylist(
        [{"id": id, "user": 1, "shop": shop, "ts": second(id if time is None else time)} for id in ids], SCHEMA
    )
    for name, value in more.items():
        table = table.append_column(name, pa.array([value] * len(ids)))
    return table


def deletion_vector(positions):
    """With its length before it and its checksum after it, as both formats store one."""
    from pyroaring import BitMap64

    data = struct.pack("<I", _DELETION_VECTOR_MAGIC) + BitMap64(positions).serialize()
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


class Delta:
    def __init__(self, folder, *, partitioned=False, first=None, **configuration):
        self.library = pytest.importorskip("deltalake")
        self.folder = Path(folder)
        configuration = {f"delta.{name.replace('_', '.')}": value for name, value in configuration.items()}
        schema, partition_by = SCHEMA if first is None else first.schema, ["shop"] if partitioned else None
        self.library.DeltaTable.create(self.folder, schema, partition_by=partition_by, configuration=configuration)

    @property
    def table(self):
        return self.library.DeltaTable(self.folder)

    def append(self, table):
        is_wider = table.num_columns > len(self.table.schema().fields)
        self.library.write_deltalake(self.folder, table, mode="append", schema_mode="merge" if is_wider else None)

    def delete(self, id):
        self.table.delete(f"id = {id}")

    def move(self, id, shop):
        self.table.update(new_values={"shop": shop}, predicate=f"id = {id}")

    def compact(self):
        self.table.optimize.compact()

    def expire(self):
        self.table.vacuum(0, dry_run=False, enforce_retention_duration=False)

    def read(self):
        return pa.table(self.table.scan())

    def commit(self, *actions):
        path = self.folder / "_delta_log" / f"{self.table.version() + 1:020}.json"
        path.write_text("\n".join(map(json.dumps, [{"commitInfo": {"operation": "WRITE"}}, *actions])))

    def actions(self, kind):
        lines = [
            line for path in sorted(self.folder.glob("_delta_log/*.json")) for line in path.read_text().splitlines()
        ]
        return [action[kind] for action in map(json.loads, lines) if kind in action]

    def mark_deleted(self, *positions):
        """In the file that was added last."""
        framed, path = deletion_vector(positions), self.folder / f"deletion_vector_{uuid.uuid4()}.bin"
        path.write_bytes(b"\1" + framed)
        vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1, "sizeInBytes": len(framed) - 8}
        old = self.actions("add")[-1]
        self.commit({"remove": old}, {"add": old | {"deletionVector": vector | {"cardinality": len(positions)}}})

    def change_fields(self, change, **more):
        metadata = self.actions("metaData")[-1]
        schema = json.loads(metadata["schemaString"])
        change({field["name"]: field for field in schema["fields"]})
        self.commit({"metaData": metadata | more | {"schemaString": json.dumps(schema)}})


class Iceberg:
    def __init__(self, folder, *, partitioned=False, first=None, **properties):
        pytest.importorskip("pyiceberg")
        from pyiceberg.catalog.sql import SqlCatalog

        self.folder = Path(folder)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.options = {"uri": f"sqlite:///{self.folder.parent}/catalog.db", "warehouse": str(self.folder.parent)}
        self.catalog = SqlCatalog("lake", **self.options)
        self.catalog.create_namespace_if_not_exists("db")
        schema = SCHEMA if first is None else first.schema
        self.table = self.catalog.create_table("db.orders", schema, f"file://{self.folder}", properties=properties)
        if partitioned:
            self.table.update_spec().add_identity("shop").commit()

    def append(self, table):
        if table.num_columns > len(self.table.schema().fields):
            self.table.update_schema().union_by_name(table.schema).commit()
        self.table.append(table)

    def delete(self, id):
        self.table.delete(f"id = {id}")

    def move(self, id, shop):
        self.table.overwrite(rows(id, shop=shop), f"id = {id}")

    def compact(self):
        """pyiceberg rewrites files only as an overwrite, where Spark would call it a replace."""
        from pyiceberg.io.pyarrow import _dataframe_to_data_files

        table = self.table
        with table.transaction() as transaction, transaction.update_snapshot().overwrite() as update:
            for task in table.scan().plan_files():
                update.delete_data_file(task.file)
            for file in _dataframe_to_data_files(table.metadata, self.read().sort_by("id"), table.io):
                update.append_data_file(file)
        self.edit_metadata(lambda metadata: metadata["snapshots"][-1]["summary"].update(operation="replace"))

    def edit_metadata(self, change):
        path = Path(self.table.metadata_location.removeprefix("file://"))
        metadata = json.loads(path.read_text())
        change(metadata)
        path.write_text(json.dumps(metadata))
        self.table.refresh()

    def expire(self):
        old = [snapshot.snapshot_id for snapshot in self.table.snapshots()[:-1]]
        self.table.maintenance.expire_snapshots().by_ids(old).commit()

    def read(self):
        return self.table.scan().to_arrow()

    def mark_deleted(self, *positions, content=1):
        """In the file that was added last. Content 2 stands for equality deletes."""
        data = next(iter(self.table.scan().plan_files())).file
        path = self.folder / "data" / f"{uuid.uuid4()}-deletes.parquet"
        pq.write_table(pa.table({"file_path": [data.file_path] * len(positions), "pos": positions}), path)
        self.add_file(path, data, len(positions), content)

    def add_vectors(self, *positions):
        """One Puffin file, with a deletion vector for each data file, the newest first."""
        content, blobs = b"PFA1", []
        files = [task.file for task in self.table.scan().plan_files()]
        for data, deleted in zip(files, positions, strict=True):
            framed, properties = deletion_vector(deleted), {"referenced-data-file": data.file_path}
            blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
            blobs.append(blob | {"offset": len(content), "length": len(framed), "properties": properties})
            content += framed
        footer, path = json.dumps({"blobs": blobs}).encode(), self.folder / "data" / f"{uuid.uuid4()}.puffin"
        path.write_bytes(content + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1")
        self.add_file(path, files[0], sum(map(len, positions)), 1)

    def add_file(self, path, beside, records, content):
        from pyiceberg.manifest import DataFile, DataFileContent, FileFormat

        file = DataFile.from_args(
            content=DataFileContent(content),
            file_path=f"file://{path}",
            file_format=FileFormat(path.suffix[1:].upper()),
            partition=beside.partition,
            record_count=records,
            file_size_in_bytes=path.stat().st_size,
        )
        file.spec_id = beside.spec_id
        with self.table.transaction() as transaction, transaction.update_snapshot().fast_append() as update:
            update.append_data_file(file)
