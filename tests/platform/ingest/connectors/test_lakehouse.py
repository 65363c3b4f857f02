"""Delta and Iceberg tables through each route that reads one: ingest, a backfill's rows and `path=`."""

import pickle
import shutil
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import fulmen as fm
from fulmen.jobs.backfill.manifest import read_manifest
from fulmen.jobs.backfill.options import BackfillOptions, FeatureSelection
from fulmen.jobs.backfill.run import backfill, write_backfill
from fulmen.platform.ingest.connectors.tables import connect, table_input
from fulmen.platform.ingest.formats import ReadOptions
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.runtime.fs import Location
from tests.support.harness import Workbench, config_of, plan_of, second
from tests.support.lakehouse import Delta, Iceberg, rows

REQUEST = fm.request({"user": int})
COLUMNS = {"id": int, "user": int, "shop": str}


@pytest.fixture(params=[Delta, Iceberg])
def kind(request):
    return request.param


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "lake house" / "orders"


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path / "project")


def declare(bench, name="orders", columns=COLUMNS, **options):
    return bench.declare(fm.events, name, columns, time="ts", keys=["user"], **options).lookup(user=REQUEST.user)


def value(bench, feature, at=9999, **options):
    return bench.backfill(plan_of({"x": feature}).select(), [{"user": 1, "at": second(at)}], **options)["x"][0].as_py()


def as_rows(bench, table):
    selection = FeatureSelection({"x": config_of(REQUEST.user).output}, {})
    return backfill(bench.settings, bench.log, selection, table, BackfillOptions("ts")).drop_columns("x")


def by_id(table):
    return sorted(table.to_pylist(), key=lambda row: row["id"])


def check_routes(bench, table, expected, columns=COLUMNS):
    """`expected` has the table's rows. Their times are in the order of their ids."""
    assert by_id(as_rows(bench, table)) == by_id(expected)
    name = f"orders{len(bench.sources)}"
    ingested, in_place = declare(bench, name, columns), declare(bench, f"{name}_in_place", columns, path=table)
    bench.ingest(name, table)
    names = sorted(columns.keys() - {"user"})
    for history in (ingested, in_place):
        program = plan_of({column: history.last_n(column, 99) for column in names}).select()
        (found,) = bench.backfill(program, [{"user": 1, "at": second(9999)}]).select(names).to_pylist()
        assert found == {column: [row[column] for row in by_id(expected)][::-1] for column in names}


def ids_in(given):
    blocks = given.input(ColumnSelection(COLUMNS), ReadOptions()).blocks()
    return [id for block in blocks for id in block.columns["id"].to_pylist()]


def test_appends_deletes_updates_compaction_and_added_columns(bench, kind, folder):
    table = kind(folder, partitioned=True)
    assert (len(as_rows(bench, folder)), value(bench, declare(bench, "empty", path=folder).count())) == (0, 0)
    table.append(pa.concat_tables([rows(1, 2, 3, shop="a b/%c=ü"), rows(4, shop=None)]))
    table.append(rows(5, 6, shop="007"))
    table.delete(2)
    table.move(5, "moved")
    check_routes(bench, folder, table.read())
    table.append(rows(7, shop="007"))
    table.compact()
    table.append(rows(8, total=2.5))
    assert [row["id"] for row in by_id(table.read())] == [1, 3, 4, 5, 6, 7, 8]
    check_routes(bench, folder, table.read(), COLUMNS | {"total": float})


def test_rows_that_are_marked_as_deleted_are_left_out_and_are_no_progress(bench, kind, folder):
    table = kind(folder, partitioned=True, **({"enableDeletionVectors": "true"} if kind is Delta else {}))
    table.append(rows(1, 2, shop="b"))
    table.append(rows(3, 4, 5, 50, shop="a b%"))
    table.mark_deleted(0, 3)
    assert [row["id"] for row in by_id(table.read())] == [1, 2, 4, 5]
    check_routes(bench, folder, table.read())
    label = declare(bench, path=folder).after("10s").count()
    selection = FeatureSelection({"x": label._node}, bench.sources)
    result = backfill(bench.settings, bench.log, selection, [{"user": 1, "ts": second(0)}], BackfillOptions())
    assert result["x"].to_pylist() == [None]


def test_a_large_file_with_deleted_rows_is_read_in_parts(bench, folder):
    table = Iceberg(folder, **{"write.parquet.row-group-limit": "500"})
    table.append(rows(*range(3000)))
    table.mark_deleted(*range(0, 3000, 7), *range(1000, 1500))
    kept = [id for id in range(3000) if id % 7 and not 1000 <= id < 1500]
    history = declare(bench, path=folder, id="id")
    assert value(bench, history.sum("id"), megabytes=0.2) == sum(kept)
    assert value(bench, history.within("900s").sum("id"), 2000) == sum(id for id in kept if 1100 <= id < 2000)


NESTED = {"props": {"a": 1, "b": 2}, "items": [{"c": 3}], "old": "x", "total": pa.scalar(0.5, pa.float32())}
EVOLVED = {"user": 1, "place": "a", "props": {"b": 1, "a": 2}, "items": [{"d": 3}], "old": None, "total": 0.5}
EVOLVED_COLUMNS = {"id": int, "user": int, "place": str, "old": str, "total": float}


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_columns_are_renamed_dropped_and_widened(bench, folder, mode):
    table = Delta(folder, partitioned=True, first=rows(1, **NESTED), columnMapping_mode=mode)
    table.append(rows(1, **NESTED))

    def change(named):
        named["shop"]["name"], named["id"]["type"], named["total"]["type"] = "place", "long", "double"
        first, second_ = named["props"]["type"]["fields"]
        first["name"], second_["name"] = "b", "a"
        named["items"]["type"]["elementType"]["fields"][0]["name"] = "d"
        named["old"]["metadata"] = {"delta.columnMapping.id": 99, "delta.columnMapping.physicalName": "col-new"}

    table.change_fields(change, partitionColumns=["place"])
    check_routes(bench, folder, pa.Table.from_pylist([{"id": 1, "ts": second(1)} | EVOLVED]), EVOLVED_COLUMNS)


def test_iceberg_columns_are_renamed_dropped_and_widened(bench, folder):
    from pyiceberg.types import DoubleType, LongType, StringType

    table = Iceberg(folder, partitioned=True, first=rows(1, **NESTED))
    table.append(rows(1, **NESTED))
    with table.table.update_schema() as update:
        update.rename_column("shop", "place").rename_column("items.c", "d").delete_column("old")
        update.update_column("id", LongType()).update_column("total", DoubleType()).rename_column("props.a", "z")
    table.table.update_schema().add_column("old", StringType()).rename_column("props.b", "a").commit()
    table.table.update_schema().rename_column("props.z", "b").commit()
    check_routes(bench, folder, pa.Table.from_pylist([{"id": 1, "ts": second(1)} | EVOLVED]), EVOLVED_COLUMNS)
    with pytest.raises(fm.InputError, match=r'orders of the source gone lacks the column "shop"'):
        value(bench, declare(bench, "gone", path=folder).last("shop"))


def test_delta_files_as_spark_leaves_them(bench, folder):
    """They have 96-bit times and no statistics. A nested field has the name of the partition's column."""
    more = {"props": {"shop": "inner"}, "counts": pa.scalar([("k", 1)], pa.map_(pa.string(), pa.int64()))}
    table = Delta(folder, partitioned=True, first=rows(1, **more))
    for id, shop in enumerate([None, "b"]):
        path = folder / f"{id}.parquet"
        pq.write_table(rows(id, shop="stale", **more), path, use_deprecated_int96_timestamps=True, store_schema=False)
        file = {"path": path.name, "size": path.stat().st_size, "modificationTime": id, "dataChange": True}
        table.commit({"add": file | {"partitionValues": {"shop": shop}}})
    table.table.create_checkpoint()
    check_routes(bench, folder, pa.concat_tables([rows(0, shop=None, **more), rows(1, shop="b", **more)]))


def test_files_that_were_added_to_an_iceberg_table_are_read_by_its_name_mapping(bench, folder, tmp_path):
    table = Iceberg(folder)
    pq.write_table(rows(1, 2), tmp_path / "outside.parquet")
    table.table.add_files([f"file://{tmp_path}/outside.parquet"])
    table.table.update_schema().rename_column("shop", "place").commit()
    assert as_rows(bench, folder)["place"].to_pylist() == ["a", "a"]


def test_rows_are_in_the_order_of_their_commits(bench, kind, folder):
    table = kind(folder)
    for number in range(6):
        table.append(rows(number + 10, 1, shop=str(number), time=5))
    assert as_rows(bench, folder)["id"].to_pylist()[::2] == list(range(10, 16))
    assert value(bench, declare(bench, path=folder, id="id").last_n("shop", 9)) == list("5432100")


def test_versions_and_deletes_with_no_time_are_read_in_place(bench, folder):
    def version(id, at, gone=False):
        table = rows(id, changed=second(at), gone=gone)
        return table.set_column(3, "ts", pa.nulls(1, table["ts"].type)) if gone else table

    table = Delta(folder, first=version(1, 1))
    for given in (version(1, 1), version(2, 2), version(1, 50, gone=True)):
        table.append(given)
    history = declare(bench, "o", COLUMNS | {"gone": bool}, path=folder, id="id", updated_at="changed", deleted="gone")
    assert [value(bench, history.sum("id"), at) for at in (50, 51)] == [3, 2]


def test_only_what_was_appended_is_read_again(kind, folder):
    table = kind(folder)
    table.append(rows(1))
    table.append(rows(2))
    first = table_input(str(folder), None)
    table.compact()
    assert ids_in(table_input(str(folder), None).added_since(first.snapshot)) == []
    table.append(rows(3))
    table.compact()
    table.append(rows(4))
    assert ids_in(table_input(str(folder), None).added_since(first.snapshot)) == [3, 4]
    assert ids_in(first) == [1, 2]
    later = table_input(str(folder), None)
    table.expire()
    assert table_input(str(folder), None).added_since(first.snapshot) is None
    table.delete(1)
    assert table_input(str(folder), None).added_since(later.snapshot) is None


def test_a_backfill_pins_the_snapshot_and_a_repeat_reads_it_again(bench, kind, folder, tmp_path):
    table = kind(folder)
    table.append(rows(1, 2))
    selection = FeatureSelection({"x": config_of(declare(bench, path=folder).sum("id")).output}, bench.sources)

    def run(selection, name="out", **options):
        out = tmp_path / f"{name}.parquet"
        options = BackfillOptions(out=out, **options)
        report = write_backfill(bench.settings, bench.log, selection, [{"user": 1, "ts": second(9)}], options)
        return report.computed, pq.read_table(out)["x"].to_pylist()

    def delete_meanwhile(progress):
        if progress.activity != "reading the rows" and len(table.read()) == 2:
            table.delete(2)

    assert run(selection, progress=delete_meanwhile) == (["x"], [3])
    again = replace(selection, repeated=read_manifest(Location(str(tmp_path / "out.parquet"))))
    assert run(selection) == (["x"], [1])
    table.append(rows(50))
    assert run(selection) == ([], [1])
    assert run(again, "again") == (["x"], [3])
    table.expire()
    with pytest.raises(fm.InputError, match="vacuumed" if kind is Delta else "has expired"):
        run(again, "third")
    shutil.rmtree(folder.parent)
    kind(folder).append(rows(1, 2))
    with pytest.raises(fm.InputError, match="replaced by another"):
        run(again, "third")


def test_the_tasks_of_a_worker_share_the_table_and_stay_at_its_snapshot(kind, folder):
    table = kind(folder)
    table.append(rows(1))
    connector = connect(folder, folder)
    splits, sent = connector.splits(), pickle.dumps(connector)
    table.append(rows(2))
    assert pickle.loads(sent) is pickle.loads(sent)
    assert pickle.loads(sent).splits() == splits


def test_a_table_is_read_from_a_bucket(bench, kind, folder, s3_url):
    table = kind(folder, partitioned=True)
    table.append(rows(1, 2, 3, shop="a b"))
    table.delete(2)
    expected = table.read()
    system, root = fs.FileSystem.from_uri(s3_url)
    for file in filter(lambda entry: entry.is_file(), folder.rglob("*")):
        with system.open_output_stream(f"{root}/{file.relative_to(folder)}") as stream:
            stream.write(file.read_bytes())
    shutil.rmtree(folder)
    check_routes(bench, s3_url, expected)
    with pytest.raises(fm.InputError, match="no Delta Lake or Iceberg table at s3://"):
        as_rows(bench, s3_url.replace("/log?", "/other?"))


def test_an_iceberg_table_is_found_through_its_catalog(bench, folder, tmp_path, monkeypatch):
    from pyiceberg.utils.config import Config

    table = Iceberg(folder)
    table.append(rows(1, 2))
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", table.options["uri"])
    monkeypatch.setattr("pyiceberg.catalog._ENV_CONFIG", Config())
    check_routes(bench, "iceberg://lake/db.orders", table.read())
    history = declare(bench, path="iceberg://lake/db.orders")
    assert value(bench, history.count(), out=tmp_path / "out.parquet") == 2
    for url, cause in [
        ("iceberg://lake/db.other", "catalog lake has no table db.other"),
        ("iceberg://lake/orders", "does not name a table"),
        ("iceberg://sea/db.orders", "PYICEBERG_CATALOG__SEA__URI"),
    ]:
        with pytest.raises(fm.InputError, match=cause):
            as_rows(bench, url)


def test_an_iceberg_folder_is_refused_if_it_is_unclear_which_metadata_is_current(bench, folder):
    table = Iceberg(folder)
    table.append(rows(1))
    table.append(rows(2))
    _, old, current = sorted(folder.glob("metadata/*.metadata.json"))
    lost = shutil.copy(old, current.with_name("00002-lost.metadata.json"))
    with pytest.raises(fm.InputError, match=rf"which metadata file is current: .*{current.name}"):
        as_rows(bench, folder)
    assert (len(as_rows(bench, current)), len(as_rows(bench, lost))) == (2, 1)
    (folder / "metadata/version-hint.text").write_text(current.name)
    assert len(as_rows(bench, folder)) == 2
    table.append(rows(3))
    with pytest.raises(fm.InputError, match="which metadata file is current"):
        as_rows(bench, folder)
    (folder / "metadata/version-hint.text").unlink()
    assert len(as_rows(bench, folder)) == 3
    table.catalog.drop_table("db.orders")
    Iceberg(folder).append(rows(4))
    with pytest.raises(fm.InputError, match="which metadata file is current"):
        as_rows(bench, folder)


def test_what_cannot_be_read_is_refused_with_its_cause(bench, folder, tmp_path, monkeypatch):
    iceberg, delta = Iceberg(folder), Delta(tmp_path / "delta")
    iceberg.append(rows(1))
    iceberg.mark_deleted(0, content=2)
    with pytest.raises(fm.InputError, match="equality deletes"):
        as_rows(bench, folder)
    features = {"readerFeatures": ["teleport"], "writerFeatures": ["teleport"]}
    delta.commit({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    with pytest.raises(fm.InputError, match="teleport"):
        as_rows(bench, delta.folder)
    monkeypatch.setattr("fulmen.platform.settings.find_spec", lambda _: None)
    for path, extra in [(folder, "iceberg"), (delta.folder, "delta")]:
        with pytest.raises(fm.FulmenError, match=rf"pip install 'fulmen\[{extra}\]'"):
            as_rows(bench, path)


def test_a_manifest_of_format_1_is_still_repeated(bench, tmp_path):
    pq.write_table(rows(1, 2), tmp_path / "orders.parquet")
    history, out = declare(bench, path=tmp_path / "orders.parquet"), tmp_path / "out.parquet"
    value(bench, history.sum("id"), out=out)
    manifest = read_manifest(Location(str(out))).to_json()
    old = manifest.replace(b'"format":2', b'"format":1').replace(b'"view":null,', b"").replace(b',"table":null', b"")
    assert not any(word in old for word in (b"view", b"table", b'"format":2'))
    with pq.ParquetWriter(out, pa.schema({"x": pa.int64()})) as writer:
        writer.add_key_value_metadata({b"fulmen.manifest": old, b"fulmen.complete": b""})
    repeated = read_manifest(Location(str(out)))
    selection = FeatureSelection({"x": config_of(history.sum("id")).output}, bench.sources, repeated=repeated)
    result = backfill(bench.settings, bench.log, selection, [{"user": 1, "at": second(9999)}], BackfillOptions())
    assert (repeated.format, result["x"].to_pylist()) == (1, [3])
