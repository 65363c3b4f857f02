"""What other engines write into a table is read rightly, or refused with its cause."""

import json

import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.platform.ingest.connectors.tables import connect
from tests.support.harness import second
from tests.support.lakehouse import Delta, Iceberg, deletion_vector, rows


def read(folder, title="id"):
    connector, values = connect(folder, folder), []
    for split in connector.splits():
        with connector.open(split) as reader:
            values += [value for batch, _ in reader.batches([title], 2) for value in batch[title].to_pylist()]
    return values


def test_iceberg_3_with_deletion_vectors_and_default_values(tmp_path):
    table = Iceberg(tmp_path / "orders")
    table.append(rows(1, 2, 3))
    table.append(rows(4, 5, 6))
    table.add_vectors([0], [1, 2])
    table.append(rows(7))
    defaults = [("long", 9, 9), ("timestamptz", second(5).isoformat(), second(5)), ("string", "x", "x")]

    def upgrade(metadata):
        metadata |= {"format-version": 3, "next-row-id": 0, "last-column-id": 30}
        for id, (kind, default, _) in enumerate(defaults, 20):
            field = {"id": id, "name": kind, "type": kind, "required": False, "initial-default": default}
            metadata["schemas"][-1]["fields"].append(field)

    table.edit_metadata(upgrade)
    assert read(table.folder) == [1, 5, 6, 7]
    assert [read(table.folder, kind) for kind, _, _ in defaults] == [[value] * 4 for _, _, value in defaults]


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_damaged_deletion_vector_is_refused(tmp_path, kind):
    table = kind(tmp_path / "orders", **({"enableDeletionVectors": "true"} if kind is Delta else {}))
    table.append(rows(1, 2, 3))
    table.mark_deleted(2) if kind is Delta else table.add_vectors([2])
    (path,) = table.folder.rglob("*.bin" if kind is Delta else "*.puffin")
    path.write_bytes(path.read_bytes().replace(deletion_vector([2])[:-4], deletion_vector([1])[:-4]))
    with pytest.raises(fm.InputError, match=r"(?i)checksum|crc"):
        read(table.folder)


def test_iceberg_tables_that_cannot_be_read_are_refused(tmp_path):
    table = Iceberg(tmp_path / "orders")
    table.append(rows(1))
    (orc := table.folder / "data/rows.orc").write_bytes(b"ORC")
    table.add_file(orc, next(iter(table.table.scan().plan_files())).file, 1, 0)
    with pytest.raises(fm.InputError, match=r"rows\.orc is not Parquet"):
        read(table.folder)
    path = max(table.folder.glob("metadata/*.metadata.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format-version": 4}))
    with pytest.raises(fm.InputError, match=r"'4' .*format-version"):
        read(table.folder)


@pytest.mark.parametrize("scheme", ["file://", "file:", ""])
def test_a_shallow_clone_reads_the_files_of_its_original(tmp_path, scheme):
    original = Delta(tmp_path / "the original", partitioned=True, enableDeletionVectors="true")
    original.append(rows(1, 2, 3, shop="a b%"))
    original.mark_deleted(1)
    clone = Delta(tmp_path / "clone", partitioned=True, enableDeletionVectors="true")
    added = original.actions("add")[-1]
    clone.commit(
        {"add": added | {"path": f"{scheme}{original.folder.as_uri().removeprefix('file://')}/{added['path']}"}}
    )
    clone.append(rows(4))
    assert (read(clone.folder), read(clone.folder, "shop")) == ([1, 3, 4], ["a b%", "a b%", "a"])


def test_a_delta_file_in_another_store_is_refused(tmp_path):
    table = Delta(tmp_path)
    table.append(rows(1))
    table.commit({"add": table.actions("add")[-1] | {"path": "gs://bucket/rows.parquet"}})
    with pytest.raises(fm.InputError, match="another store, gs://bucket"):
        read(tmp_path)


@pytest.mark.parametrize(("version", "features"), [(3, ["catalogManaged"]), (3, ["variantShredding"]), (4, None)])
def test_a_delta_table_that_needs_a_newer_reader_is_refused(tmp_path, version, features):
    table = Delta(tmp_path)
    table.append(rows(1))
    listed = {"readerFeatures": features, "writerFeatures": [*features, "inCommitTimestamp"]} if features else {}
    table.commit({"protocol": {"minReaderVersion": version, "minWriterVersion": 7 if features else 6} | listed})
    with pytest.raises(fm.InputError, match=r"(?i)catalog.?managed|variantShredding|version 4"):
        read(tmp_path)


def test_a_delta_file_with_no_field_ids_is_matched_by_its_physical_names(tmp_path):
    table = Delta(tmp_path, columnMapping_mode="id")
    fields = json.loads(table.actions("metaData")[-1]["schemaString"])["fields"]
    path = tmp_path / "rows.parquet"
    pq.write_table(
        rows(1).rename_columns([field["metadata"]["delta.columnMapping.physicalName"] for field in fields]), path
    )
    file = {"path": path.name, "size": path.stat().st_size, "modificationTime": 1, "dataChange": True}
    table.commit({"add": file | {"partitionValues": {}}})
    assert read(tmp_path) == [1]
