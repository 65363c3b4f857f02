"""Folders as other programs write them, through each route that reads one: ingest, a backfill's rows and `path=`."""

import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import fulmen as fm
from fulmen.jobs.backfill.options import BackfillOptions, FeatureSelection
from fulmen.jobs.backfill.run import backfill
from fulmen.platform.eventlog.schema import receipts
from fulmen.platform.ingest.folders import folder_columns
from fulmen.platform.ingest.identity import NamedInput
from fulmen.platform.ingest.readers import InputFile
from fulmen.platform.ingest.rows import ColumnSelection
from tests.support.harness import Workbench, config_of, plan_of, second
from tests.support.storage import Storage

REQUEST = fm.request({"user": int, "tag": str})
ICEBERG = "metadata/00001-6b1f2c1e-9d0a-4c55-8a3e-0f6d2f1f7a11.metadata.json"


def write(path, time=1, **columns):
    """A file of one row. A column that is given as None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {"user": [1], "ts": [second(time)]} | columns
    pq.write_table(pa.table({name: values for name, values in columns.items() if values is not None}), path)


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def history_of(bench, **options):
    events = bench.declare(fm.events, "events", {"user": int, "tag": str}, time="ts", keys=["user"], **options)
    return events.lookup(user=REQUEST.user)


def oldest_first(bench, history):
    program = plan_of({"values": history.last_n("tag", 9), "count": history.count()}).select()
    (row,) = bench.backfill(program, [{"user": 1, "at": second(99)}]).to_pylist()
    assert len(row["values"]) == row["count"]
    return row["values"][::-1]


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path / "project")


@pytest.fixture(params=["ingest", "rows", "path", "bucket"])
def read(request, bench, tmp_path):
    """Gives the column `tag` of a file or folder below `tmp_path / "lake"`."""

    def by_ingest(path):
        history = history_of(bench)
        bench.ingest("events", path)
        return oldest_first(bench, history)

    def as_rows(path):
        selection = FeatureSelection({"x": config_of(REQUEST.tag).output}, {})
        return backfill(bench.settings, bench.log, selection, path, BackfillOptions("ts"))["x"].to_pylist()

    def in_place(path):
        return oldest_first(bench, history_of(bench, path=str(path)))

    def in_bucket(path):
        url = request.getfixturevalue("s3_url")
        system, root = fs.FileSystem.from_uri(url)
        for file in filter(lambda entry: entry.is_file(), (tmp_path / "lake").rglob("*")):
            with system.open_output_stream(f"{root}/{file.relative_to(tmp_path)}") as stream:
                stream.write(file.read_bytes())
        return in_place(url.replace("/log?", f"/log/{path.relative_to(tmp_path)}?"))

    return {"ingest": by_ingest, "rows": as_rows, "path": in_place, "bucket": in_bucket}[request.param]


@pytest.fixture
def lake(tmp_path):
    return tmp_path / "lake"


def test_a_table_is_refused_from_above_and_from_inside_and_at_its_root_if_it_has_no_connector(read, lake):
    for number, (kind, marker) in enumerate(
        [
            ("Delta Lake", "_delta_log/00000000000000000000.json"),
            ("Hudi", ".hoodie/hoodie.properties"),
            ("Iceberg", ICEBERG),
            ("Iceberg", "metadata/v2.gz.metadata.json"),
            ("Spark streaming", "_spark_metadata/0"),
        ]
    ):
        table = lake / f"db{number}/orders"
        write(table / "data/day=1/0.parquet", tag=["deleted"])
        touch(table / marker)
        roots = [] if kind in ("Delta Lake", "Iceberg") else [table]
        for path in (table.parent, *roots, table / "data", table / "data/day=1", table / "data/day=1/0.parquet"):
            with pytest.raises(fm.InputError, match=rf"the {kind} table \S*/db{number}/orders, whose files"):
                read(path)


@pytest.mark.parametrize("read", ["ingest", "rows", "path"], indirect=True)
def test_a_link_into_a_table_is_refused(read, lake):
    write(lake / "orders/data/0.parquet", tag=["deleted"])
    touch(lake / "orders" / ICEBERG)
    write(lake / "plain/0.parquet", tag=["a"])
    (lake / "plain/more").symlink_to(lake / "orders/data")
    for path in (lake / "plain", lake / "plain/more"):
        with pytest.raises(fm.InputError, match="inside the Iceberg table"):
            read(path)


def test_a_folder_beside_a_table_or_beside_other_metadata_is_read(read, lake):
    touch(lake / "orders/_delta_log/00000000000000000000.json")
    touch(lake / "metadata/2024-export.metadata.json")
    write(lake / "data/metadata/0.parquet", tag=["a"])
    assert read(lake / "data") == ["a"]


def test_partitions_may_start_with_an_underscore_while_markers_and_unfinished_files_are_skipped(read, lake):
    write(lake / "_day=1/0.parquet", 1, tag=["a"])
    write(lake / "_day=2/0.parquet", 2, tag=["b"])
    for name in ("_temporary/0/_day=2/0.parquet", ".staging/_day=2/0.parquet", "_day=2/_1.parquet"):
        write(lake / name, 3, tag=["unfinished"])
    for name in ("_SUCCESS", "_day=1_$folder$", "_day=2/hour=1_$folder$", "_day=1/.0.parquet.crc"):
        touch(lake / name)
    assert read(lake) == ["a", "b"]


def test_a_folder_with_no_data_file_is_an_error(read, lake):
    touch(lake / "_SUCCESS")
    touch(lake / "day=1_$folder$")
    with pytest.raises(fm.InputError, match=r"a folder with no .*file in it"):
        read(lake)


def test_the_partitions_of_nulls_are_null(read, lake):
    for time, value in enumerate(["%4EULL", "NULL", "__HIVE_DEFAULT_PARTITION__", "null"]):
        write(lake / f"tag={value}/0.parquet", time)
    assert read(lake) == ["NULL", None, None, "null"]


def test_a_file_that_was_loaded_with_the_text_null_does_not_count_again(bench, lake):
    write(lake / "tag=NULL/0.parquet")
    history = history_of(bench)
    bench.ingest("events", [{"user": 1, "ts": second(1), "tag": "NULL"}])
    # Only format 1 read the folder so, and all that it kept of the file was this receipt.
    as_text = InputFile(lake / "tag=NULL/0.parquet", folder_columns("tag=NULL/0.parquet", nulls=()))
    digest = NamedInput(as_text, ColumnSelection(bench.sources["events"].input_columns)).digests[0]
    with bench.log.manifest.transaction(write=True) as manifest:
        manifest.connection.execute(receipts.insert(), {"source": "events", "receipt": digest, "rows": 1})
        manifest.set_head(upgraded_at=manifest.head.position)
    with pytest.raises(fm.InputError, match="was loaded before this log was upgraded"):
        bench.ingest("events", lake)
    assert oldest_first(bench, history) == ["NULL"]


def test_equal_shards_count_once_at_ingest_and_the_report_says_so(tmp_path, lake):
    for name in ("0.parquet", "1.parquet"):
        write(lake / name, user=["a"], value=[1])
    report = Storage(tmp_path / "data").ingest(lake)
    assert (report.rows, report.skipped_files) == (1, [str(lake / "1.parquet")])
    assert f"{lake / '1.parquet'} has the same content as {lake / '0.parquet'}" in report.notes[0]


def test_a_column_is_null_in_the_files_that_lack_it(read, lake):
    write(lake / "1.parquet", 1, tags=["another column"])
    write(lake / "2.parquet", 2, tags=["another column"], tag=["a"])
    write(lake / "3.parquet", 3, Tag=["b"])
    write(lake / "4.parquet", 4)
    assert read(lake) == [None, "a", "b", None]


def test_a_new_file_may_lack_a_column_of_files_that_were_loaded_before(bench, lake):
    history = history_of(bench)
    for time, tag in enumerate([["a"], None]):
        write(lake / f"{time}.parquet", time, tag=tag)
        bench.ingest("events", lake)
    assert oldest_first(bench, history) == ["a", None]


def test_a_column_that_no_file_has_or_that_was_renamed_is_an_error_and_so_is_a_missing_time(read, lake):
    write(lake / "1.parquet")
    with pytest.raises(fm.InputError, match=r'1.parquet.* lacks the column "tag"'):
        read(lake)
    write(lake / "2.parquet", tag=["a"])
    write(lake / "1.parquet", tags=["a"])
    with pytest.raises(fm.InputError, match=r'1.parquet.* lacks the column "tag".*Did you mean "tags"'):
        read(lake)
    write(lake / "1.parquet", tag=["a"], ts=None)
    with pytest.raises(fm.InputError, match=r'1.parquet.* lacks the column "ts"'):
        read(lake)


@pytest.mark.parametrize("read", ["ingest", "path"], indirect=True)
def test_a_file_of_a_source_needs_a_key(read, lake):
    write(lake / "1.parquet", tag=["a"], user=None)
    write(lake / "2.parquet", tag=["b"])
    with pytest.raises(fm.InputError, match=r'1.parquet.* lacks the column "user"'):
        read(lake)


def test_uuid_and_json_columns_are_read_as_text(read, lake):
    id = uuid.UUID(int=2**100 + 7)
    write(lake / "1.parquet", 1, tag=pa.array([id.bytes], pa.uuid()))
    write(lake / "2.parquet", 2, tag=pa.array([None], pa.uuid()))
    write(lake / "3.parquet", 3, tag=pa.array(['{"a": 1}'], pa.json_()))
    assert read(lake) == [str(id), None, '{"a": 1}']


def test_uuid_and_json_columns_of_the_rows_reach_the_file_unchanged(bench, lake, tmp_path):
    ids = pa.array([uuid.UUID(int=7).bytes], pa.uuid())
    write(lake / "1.parquet", tag=ids, other=ids, props=pa.array(["[1]"], pa.json_()))
    write(lake / "2.parquet", tag=ids)
    selection = FeatureSelection({"x": config_of(REQUEST.tag).output}, {})
    backfill(bench.settings, bench.log, selection, lake, BackfillOptions("ts", tmp_path / "out.parquet"))
    table = pq.read_table(tmp_path / "out.parquet", columns=["tag", "other", "props", "x"])
    assert table.schema.types == [pa.uuid(), pa.uuid(), pa.json_(), pa.string()]
    assert list(table.to_pylist()[0].values()) == [uuid.UUID(int=7), uuid.UUID(int=7), "[1]", str(uuid.UUID(int=7))]
    assert table["other"].null_count == table["props"].null_count == 1


@pytest.mark.parametrize("read", ["ingest", "rows"], indirect=True)
def test_older_csv_shards_may_lack_a_column_too(read, lake):
    lake.mkdir()
    (lake / "1.csv").write_text(f"user,ts\n1,{second(1).isoformat()}\n")
    (lake / "2.csv").write_text(f"user,ts,tag\n1,{second(2).isoformat()},a\n")
    assert read(lake) == [None, "a"]
