"""Sources that are read from the user's own Parquet, and backfills whose files are all in a bucket."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import fulmen as fm
from fulmen.jobs.backfill.manifest import read_manifest
from fulmen.jobs.backfill.options import BackfillOptions, FeatureSelection
from fulmen.jobs.backfill.output import Destination
from fulmen.jobs.backfill.run import backfill, write_backfill
from fulmen.platform.ingest.connectors.events import SourceFiles
from fulmen.platform.ingest.connectors.tables import connect
from fulmen.platform.runtime.fs import Location
from tests.support.harness import Workbench, config_of, plan_of, second

REQUEST = fm.request({"user": int})
COLUMNS = {"user": int, "value": int, "shop": str}


def write(path, times, values, user=1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {"user": pa.array([user] * len(times), pa.int32()), "value": values, "unread": [[1]] * len(times)}
    pq.write_table(pa.table(columns | {"ts": pa.array(times, pa.timestamp("s"))}), path, **options)


def declare(bench, path="events", **options):
    return bench.declare(fm.events, "events", COLUMNS, time="ts", keys=["user"], path=path, **options).lookup(
        user=REQUEST.user
    )


def values(bench, feature, times, **options):
    rows = [{"user": 1, "at": second(time)} for time in times]
    return bench.backfill(plan_of({"x": feature}).select(), rows, **options)["x"].to_pylist()


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


def test_hive_partitions_are_columns_and_ties_follow_file_name_then_row(bench, tmp_path):
    write(tmp_path / "events/shop=b%20c/1.parquet", [5, 5], [3, 4])
    write(tmp_path / "events/shop=007/2.parquet", [5, 1], [2, 0])
    write(tmp_path / "events/shop=007/10.parquet", [5], [1])
    write(tmp_path / "events/shop=__HIVE_DEFAULT_PARTITION__/0.parquet", [6], [5])
    (tmp_path / "events/_SUCCESS").touch()
    history = declare(bench)
    assert values(bench, history.last_n("value", 9), [5, 7]) == [[0], [5, 4, 3, 2, 1, 0]]
    assert values(bench, history.last_n("shop", 4), [7]) == [[None, "b c", "b c", "007"]]


def test_epoch_numbers_and_text_are_read_as_ingest_reads_them(bench, tmp_path):
    def save(times):
        table = pa.table({"user": [1, 1, 1], "value": ["1.234", "N/A", "1.000.000"], "ts": times})
        pq.write_table(table, tmp_path / "events", row_group_size=1)

    save([5_000, 6_000, 1743638400_000])
    total = declare(bench).sum("value")
    assert values(bench, total, [5, 6, 1743638401]) == [0, 1234, 1001234]
    for times, cause in [([5, 6, 7], "unit as a time is unclear"), ([1743638400, 5, 1743638400_000], "has seconds")]:
        save(times)
        with pytest.raises(fm.InputError, match=f"{cause}.*path= source"):
            values(bench, total, [9])


def test_only_the_columns_and_the_row_groups_that_are_needed_are_read(bench, tmp_path):
    path = tmp_path / "events.parquet"
    write(path, range(300), range(300), row_group_size=100)
    metadata, content = pq.read_metadata(path), bytearray(path.read_bytes())
    for group in range(3):
        for column in map(metadata.row_group(group).column, range(4)):
            if group != 1 or column.path_in_schema.startswith("unread"):
                start = column.dictionary_page_offset or column.data_page_offset
                content[start : start + column.total_compressed_size] = bytes(column.total_compressed_size)
    path.write_bytes(content)
    history = declare(bench, path.name)
    assert values(bench, history.within("50s").sum("value"), [150, 200]) == [sum(range(100, 150)), sum(range(150, 200))]
    with pytest.raises(fm.InputError, match=r"Cannot read .*events.parquet of the source events"):
        values(bench, history.within("51s").sum("value"), [150])


@pytest.mark.parametrize("megabytes", [None, 0.2])
def test_of_a_repeated_id_the_first_row_counts_whatever_its_key_or_time(bench, tmp_path, megabytes):
    random = np.random.default_rng(0)
    ids, times = random.integers(0, 900, (3, 600)), random.integers(0, 100, (3, 600))
    for number in range(3):
        write(
            tmp_path / f"events/{number}.parquet", times[number], ids[number], user=min(number, 1), row_group_size=150
        )
    firsts = np.unique(ids, return_index=True)[1]
    counted = times.ravel()[firsts[firsts >= 600]]
    expected = [np.count_nonzero((counted >= time - 10) & (counted < time)) for time in (30, 50)]
    assert values(bench, declare(bench, id="value").within("10s").count(), [30, 50], megabytes=megabytes) == expected


def test_files_that_do_not_fit_the_source_are_refused_before_any_work(bench, tmp_path):
    history, out = declare(bench), tmp_path / "results" / "out.parquet"

    def refused(cause, feature=None, out=out):
        with pytest.raises(fm.InputError, match=cause):
            values(bench, history.sum("value") if feature is None else feature, [9], out=out)
        assert not out.exists()

    refused("events, which does not exist")
    write(tmp_path / "events/a.parquet", [1], [1])
    refused('a.parquet of the source events lacks the column "shop"', history.last("shop"))
    refused("that place is a source's", out=tmp_path / "events/out.parquet")
    write(tmp_path / "events/b.parquet", [1, None], [1, 2])
    refused('b.parquet of the source events, row 2, column "ts": the time is missing')
    (tmp_path / "events/b.parquet").write_text("user,ts")
    refused("b.parquet of the source events as Parquet")
    assert not out.parent.exists()
    write(tmp_path / "events/b.parquet", [1, 2], [1.0, 2.5])
    refused('b.parquet of the source events, row 2, column "value": 2.5')


def test_a_rerun_follows_the_files_and_a_repeat_holds_to_them(bench, tmp_path):
    write(tmp_path / "events/a.parquet", [1], [1])
    selection = FeatureSelection({"x": config_of(declare(bench).sum("value")).output}, bench.sources)

    def run(selection, out=tmp_path / "out.parquet"):
        report = write_backfill(
            bench.settings, bench.log, selection, [{"user": 1, "ts": second(9)}], BackfillOptions(out=out)
        )
        return report.computed, pq.read_table(out)["x"].to_pylist()

    assert run(selection) == (["x"], [1])
    again = replace(selection, repeated=read_manifest(Location(str(tmp_path / "out.parquet"))))
    write(tmp_path / "events/later.parquet", [9], [10])
    assert run(selection) == ([], [1])
    write(tmp_path / "events/late.parquet", [2], [100])
    assert run(selection) == (["x"], [101])
    assert run(again, tmp_path / "again.parquet") == (["x"], [1])
    write(tmp_path / "events/a.parquet", [1, 1], [1, 1])
    with pytest.raises(fm.InputError, match=r"a.parquet of the source events has changed"):
        run(again)


def test_the_source_the_scratch_space_and_the_result_may_be_in_a_bucket(bench, tmp_path, s3_url):
    def url(name):
        return s3_url.replace("/log?", f"/{name}?")

    system, bucket = fs.FileSystem.from_uri(url(""))
    write(tmp_path / "a.parquet", [1, 2], [1, 2])
    with system.open_output_stream(f"{bucket}/events/shop=x/a.parquet") as stream:
        stream.write((tmp_path / "a.parquet").read_bytes())
    history = declare(bench, url("events"))
    bench.settings = bench.settings.model_copy(update={"scratch_url": url("scratch")})
    features = {"sum": history.sum("value"), "shop": history.last("shop")}

    for count in (1, 2):
        selection = FeatureSelection(
            {name: config_of(features[name]).output for name in list(features)[:count]}, bench.sources
        )
        rows, options = [{"user": 1, "ts": second(9)}], BackfillOptions(out=url("results/out.parquet"))
        report = write_backfill(bench.settings, bench.log, selection, rows, options)

    assert (report.out, report.kept) == (f"s3://{bucket}/results/out.parquet", ["sum"])
    written = pq.read_table(f"{bucket}/results/out.parquet", filesystem=system)
    assert written.select(["sum", "shop"]).to_pylist() == [{"sum": 3, "shop": "x"}]
    left = [info.base_name for info in system.get_file_info(fs.FileSelector(bucket, recursive=True)) if info.is_file]
    assert sorted(left) == ["a.parquet", "out.parquet"]


def test_rows_that_are_dated_after_the_time_of_reading_are_no_progress(bench, tmp_path):
    write(tmp_path / "events/a.parquet", [1, 2], [1, 1])
    write(tmp_path / "events/b.parquet", [3, 50, 7, 60, 70, 80], [1] * 6, row_group_size=2)
    write(tmp_path / "events/c.parquet", [90], [1])
    declare(bench)
    in_place = SourceFiles(bench.sources["events"], connect("events", tmp_path))
    files = in_place.snapshot({})
    for now, newest in [(0, None), (2, 2), (6, 3), (7, 7), (49, 7), (79, 70), (99, 90)]:
        assert in_place.newest_time(files, now * 10**6) == (newest and newest * 10**6)


@pytest.mark.parametrize("moment", ["reading the rows", "writing"])
@pytest.mark.parametrize("in_bucket", [False, True])
def test_of_two_runs_for_one_file_only_one_succeeds(bench, tmp_path, request, in_bucket, moment):
    out = request.getfixturevalue("s3_url") if in_bucket else tmp_path / "out.parquet"
    write(tmp_path / "events/a.parquet", [1], [1])
    history, written, refusals, waiting = declare(bench), [], [], [2]

    def run(time, **options):
        try:
            values(bench, history.count(), [time], out=out, **options)
            written.append(second(time))
        except fm.InputError as error:
            refusals.append(str(error))

    run(3, progress=lambda progress: progress.activity == moment and waiting and run(waiting.pop()))

    place = Location.of(out, tmp_path)
    assert pq.read_table(place.path, filesystem=place.filesystem)["at"].to_pylist() == written
    (refusal,) = refusals
    assert ("Another backfill" if moment == "writing" else "was written after this backfill began") in refusal


def test_a_run_in_a_bucket_does_not_publish_once_another_has_begun(bench, tmp_path, s3_url):
    first, later = (Destination.of(s3_url, bench.settings, []) for _ in range(2))
    table = pa.table({"x": [1]})

    def publish(destination):
        with destination.writing(table.schema, [], tmp_path) as write_table:
            write_table(table)

    with first.claimed(), later.claimed():
        with pytest.raises(fm.InputError, match="Another backfill has taken over"):
            publish(first)
        assert first.place.info().type == fs.FileType.NotFound
        publish(later)
    assert pq.read_table(later.place.path, filesystem=later.place.filesystem) == table


def test_a_row_of_the_far_future_closes_no_label(bench, tmp_path):
    write(tmp_path / "events/a.parquet", [5, 40, 2**33], [1, 1, 1], user=2)
    label = declare(bench).after("10s").count() > 0
    selection = FeatureSelection({"x": label._node}, bench.sources)
    rows = [{"user": 1, "ts": second(time)} for time in (20, 35)]
    assert backfill(bench.settings, bench.log, selection, rows, BackfillOptions())["x"].to_pylist() == [False, None]
