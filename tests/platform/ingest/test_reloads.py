"""Loading files of events again."""

import gzip
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.operators.types import DAY, HOUR, DType
from fulmen.planner.layout import TIME
from fulmen.platform import erase
from fulmen.platform.eventlog import schema
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.eventlog.loads import list_batches
from fulmen.platform.eventlog.manifest import LoadRecord
from fulmen.platform.eventlog.spans import Renumbering, Spans
from fulmen.platform.ingest.identity import NamedInput
from fulmen.platform.ingest.readers import InputFile
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.source import INGESTED
from tests.stored.make import order
from tests.support.loading import WITH_FEE, Loader, lines
from tests.support.projects import holding, killed_at_each_write
from tests.support.storage import EVENTS, events


@pytest.fixture
def loader(tmp_path):
    return Loader(tmp_path / "project")


def test_spans_behave_as_sets():
    chance = random.Random(1)
    for _ in range(200):
        left, right = ({number for number in range(30) if chance.random() < share} for share in (chance.random(), 0.5))
        first, second = (Spans.of(np.array(sorted(numbers), np.int64)) for numbers in (left, right))
        for spans, numbers in [
            (first | second, left | right),
            (first & second, left & right),
            (first - second, left - right),
        ]:
            stored = Spans.from_bytes(spans.to_bytes())
            assert set(np.flatnonzero(stored.contains(np.arange(31)))) == numbers
            assert (len(stored), stored.meets(5, 8)) == (len(numbers), bool(numbers & {5, 6, 7, 8}))


def test_renumberings_behave_as_dicts():
    chance = random.Random(2)

    def runs_to(first):
        starts = chance.sample(range(0, 30, 3), chance.randrange(10))
        return [(start, start + chance.randint(1, 3), first + 3 * place - start) for place, start in enumerate(starts)]

    def as_dict(renumbering):
        old = np.flatnonzero(renumbering.old.contains(np.arange(300)))
        assert set(np.flatnonzero(renumbering.new.contains(np.arange(300)))) == set(renumbering(old))
        return dict(zip(old, renumbering(old), strict=True))

    for _ in range(100):
        runs = runs_to(100), runs_to(200)
        first, second = (Renumbering.from_bytes(Renumbering(given).to_bytes()) for given in runs)
        one, other = ({old: old + shift for *span, shift in given for old in range(*span)} for given in runs)
        assert as_dict(first.inverse()) == {new: old for old, new in one.items()}
        assert as_dict(first.within(second.old)) == {old: new for old, new in one.items() if old in other}
        assert as_dict(first.after(second)) == {other.get(old, old): new for old, new in one.items()}
        assert as_dict(Renumbering.packing(first.old)) == {old: place for place, old in enumerate(sorted(one))}


@pytest.mark.parametrize(
    ("name", "content", "options", "values"),
    [
        ("copy.csv", lines(1, 2, 2), {}, [1, 2, 2]),
        ("log.csv", lines(1, 2, 2, 2, 3), {}, [1, 2, 2, 2, 3]),
        ("other.csv.gz", gzip.compress(lines(1, 2, 2, 3).encode(), mtime=0), {}, [1, 2, 2, 3]),
        ("other.csv", lines(2, 1), {}, [1, 2, 2, 2, 1]),
        ("log.csv", lines(4, 5), {}, [1, 2, 2, 4, 5]),
        ("log.csv", lines(2, 4, 2, 1, 1), {}, [1, 2, 2, 4, 1]),
        ("log.csv", lines(2, 1, 2).replace(",7,", ",8,"), {}, [1, 2, 2]),
        ("log.csv", lines(1, 2, 4), {"append": True}, [1, 2, 2, 4]),
        ("log.csv", lines(1, 2, 4), {"replace": True}, [1, 2, 4]),
        ("log.csv", lines(), {"replace": True}, []),
    ],
)
def test_a_second_load_adds_what_is_new(loader, name, content, options, values):
    loader.load("log.csv", lines(1, 2, 2))
    loader.load(name, content, **options)
    assert loader.column() == values
    assert loader.load(name, content).skipped_files == [str(loader.root / name)]
    assert loader.column() == values


def test_other_events_that_share_some_rows_need_a_choice(loader):
    loader.load("log.csv", lines(1, 2, 2))
    with pytest.raises(
        fm.InputError, match=r"log.csv was loaded before \(batch 1\).* 2 are here.* 1 are not.*replace.*append"
    ):
        loader.load("log.csv", lines(1, 2, 4))
    assert (loader.column(), len(loader.log.batches("events")), loader.log.orphans()) == ([1, 2, 2], 1, {})


def test_a_rolling_export_is_appended_and_replace_takes_all_rows_of_the_last(loader):
    for values in [(1, 2, 3), (2, 3, 4), (3, 4, 5)]:
        report = loader.load("log.csv", lines(*values), append=True)
    assert (report.rows, report.skipped_rows, report.batch) == (1, 2, 3)
    assert loader.load("log.csv", lines(4, 6), replace=True).replaced_rows == 3
    assert loader.column() == [1, 2, 4, 6]
    loader.assert_sound()


def test_a_replaced_file_can_be_loaded_again(loader):
    loader.load("log.csv", lines(1, 2))
    loader.load("log.csv", lines(1, 2, 3))
    loader.load("log.csv", lines(9), replace=True)
    assert loader.load("old.csv", lines(1, 2)).rows == 2
    assert loader.column() == [9, 1, 2]


def test_a_last_line_that_was_cut_short_gives_way_to_the_whole_one(loader):
    loader.load("log.csv", lines(1, 250)[:-2])
    assert loader.column() == [1, 25]
    report = loader.load("rotated.csv", lines(1, 250, 3))
    assert (loader.column(), report.rows, report.skipped_rows, report.replaced_rows) == ([1, 250, 3], 2, 1, 1)
    loader.assert_sound()


def test_of_two_files_in_one_call_the_start_of_the_other_counts_once(loader):
    report = loader.ingest([loader.write("a.csv", lines(1, 2)), loader.write("b.csv", lines(1, 2, 3))])
    assert (loader.column(), report.skipped_files) == ([1, 2, 3], [str(loader.root / "a.csv")])


@pytest.mark.parametrize("values", [(1, 2), (1, 2, 3), (3, 2, 1)])
def test_a_file_is_read_again_for_a_column_that_it_always_had(loader, values):
    loader.load("log.csv", lines(1))
    loader.load("log.csv", lines(1, 2))
    loader.load("no_fee.csv", "user,ts,value\na,2025-03-01,9\n")
    loader.declare(WITH_FEE)
    assert loader.ingest(loader.root / "no_fee.csv").skipped_files
    assert loader.load("log.csv", lines(*values)).replaced_rows == 2
    assert loader.load("first.csv", lines(1)).skipped_files
    assert (loader.column(), loader.column("fee")) == ([9, *values], [None] + [7] * len(values))
    loader.assert_sound()


def test_a_file_that_is_read_with_other_options_takes_its_own_place(loader):
    def times():
        return next(loader.log.scan(EVENTS, {}, position=loader.log.position()))[TIME].to_pylist()

    loader.load("log.csv", lines(1, 2))
    before = times()
    assert loader.load("log.csv", lines(1, 2), timezone="+02:00").replaced_rows == 2
    assert times() == [time - 2 * HOUR for time in before]
    assert loader.load("log.csv", lines(1, 2), timezone="+02:00").batch is None


def test_rows_that_are_read_again_keep_their_times_of_ingest(tmp_path):
    late = {"available_at": INGESTED, "columns": EVENTS.columns | {INGESTED: DType.DATETIME}}
    loader = Loader(tmp_path, replace(EVENTS, **late))
    loader.load("log.csv", lines(1))
    loader.load("log.csv", lines(1, 2))
    before = loader.column(INGESTED)
    loader.declare(replace(loader.source, columns=loader.source.columns | WITH_FEE.columns))
    loader.load("log.csv", lines(1, 2, 3))
    assert loader.column(INGESTED)[:2] == before
    assert loader.column(INGESTED)[2] > before[1] > before[0]
    loader.assert_sound()


def test_a_source_with_an_id_needs_no_choice_and_can_replace(tmp_path):
    loader = Loader(tmp_path, replace(WITH_FEE, id="value"))
    loader.load("log.csv", lines(1, 2))
    report = loader.load("log.csv", lines(2, 3))
    assert (report.rows, report.repeated_ids, loader.column()) == (1, 1, [1, 2, 3])
    loader.load("log.csv", lines(2, 3).replace(",7,", ",8,"), replace=True)
    assert loader.column("fee") == [7, 8, 8]
    loader.assert_sound()


def test_a_folder_whose_files_are_rewritten_adds_only_new_rows(loader):
    def put(name, *values):
        pq.write_table(pyarrow.csv.read_csv(loader.write("scratch.csv", lines(*values))), folder / name)

    (folder := loader.root / "rows").mkdir()
    put("expired.parquet", 9)
    put("0.parquet", 1, 2)
    put("1.parquet", 2, 3)
    loader.ingest(folder)
    shutil.rmtree(folder)
    folder.mkdir()
    put("0.parquet", 3, 2, 2)
    put("compacted.parquet", 1)
    assert loader.ingest(folder).batch is None
    (folder / "compacted.parquet").unlink()
    put("later.parquet", 4, 1)
    assert loader.ingest(folder).rows == 1
    assert sorted(loader.column()) == [1, 2, 2, 3, 4, 9]
    (folder / "0.parquet").unlink()
    put("mended.parquet", 3, 5)
    with pytest.raises(fm.InputError, match=r"has left its folder.*replace"):
        loader.ingest(folder)
    loader.ingest(folder, replace=True)
    assert sorted(loader.column()) == [1, 3, 4, 5, 9]


@pytest.mark.parametrize("values", [(1, 2), (1, 2, 3), (3, 2, 1)])
def test_a_reload_brings_an_erased_entity_back_only_with_replace(loader, values):
    erased = "zebediah,2025-03-01,7,50\n"
    path = "user=zebediah/log.csv"
    loader.load(path, lines() + erased + lines(1, 2).partition("\n")[2])
    loader.project.erase("events", user="zebediah")
    loader.declare(WITH_FEE)
    content = lines() + erased + lines(*values).partition("\n")[2]
    assert not holding(loader.log.path, "zebediah")
    assert loader.load("copy.csv" if values[0] == 1 else path, content).erased_rows == 1
    assert loader.column() == list(values)
    loader.load(path, content, replace=True)
    assert loader.column() == [50, *values]
    assert loader.load(path, content + "zebediah,2025-03-02,7,51\n").rows == 1


def test_rows_that_were_purged_are_neither_missed_nor_brought_back(tmp_path):
    loader = Loader(tmp_path, replace(EVENTS, retention=5 * DAY))
    loader.load("log.csv", lines(1, 20))
    assert loader.project.compact().purged_rows == {"events": 1}
    loader.load("log.csv", lines(21, 20, 1))
    assert loader.column() == [20, 21]


WITH_IDS = replace(WITH_FEE, id="value")
TIED = {"plain": WITH_FEE, "with_id": WITH_IDS, "versions": replace(WITH_IDS, updated_at="ts")}


def tied_lines(rows):
    """All have one time. A row is its value and its fee."""
    return "user,ts,value,fee\n" + "".join(f"a,2025-03-01,{value},{fee}\n" for value, fee in rows)


@pytest.mark.parametrize("kind", TIED)
def test_any_undo_leaves_the_rows_of_a_log_that_took_only_the_other_batches_and_in_their_order(tmp_path, kind):
    chance, loader, content, batches = random.Random(19), Loader(tmp_path, TIED[kind]), [], {}

    def send(to, rows, is_file):
        if is_file:
            return to.load("log.csv", tied_lines(rows)).batch
        return to.ingest([{"user": "a", "ts": "2025-03-01", "value": value, "fee": fee} for value, fee in rows]).batch

    for number in range(7):
        rows = [(chance.randrange(3), chance.randrange(2)) for _ in range(2)]
        if is_file := number % 2 == 0:
            rows = content = [*content, *rows, (10 + number, 0)]
            if chance.random() < 0.5:
                chance.shuffle(content)
        batches[send(loader, rows, is_file)] = rows, is_file
    for number in [3, *chance.sample([1, 2, 4, 5, 6], 4)]:
        loader.undo(number)
        del batches[number]
        other = Loader(tmp_path / f"without-{number}", TIED[kind])
        for batch in batches.values():
            send(other, *batch)
        assert (loader.column(), loader.column("fee")) == (other.column(), other.column("fee"))
    loader.assert_sound()


def test_rows_that_pass_to_a_load_that_changed_nothing_go_with_its_batch(loader):
    loader.write("folder/a.csv", lines(1))
    loader.ingest(loader.root / "folder")
    loader.load("other.csv", lines(2))
    loader.write("folder/b.csv", lines(3))
    loader.ingest(loader.root / "folder")
    shutil.rmtree(loader.root / "folder")
    loader.write("folder/both.csv", lines(3, 1))
    assert loader.ingest(loader.root / "folder").batch is None
    loader.load("last.csv", lines(4))
    assert (loader.undo(1).rows, loader.column()) == (0, [2, 3, 1, 4])
    assert (loader.undo(3).rows, loader.column()) == (2, [2, 4])
    loader.assert_sound()


def test_undoing_a_batch_that_replaced_rows_brings_them_back_in_their_order(loader):
    loader.load("log.csv", lines(1, 2))
    loader.load("other.csv", lines(3))
    loader.load("log.csv", lines(1, 2, 4))
    loader.project.compact()
    loader.load("log.csv", lines(5), replace=True)
    report = loader.undo(4)
    assert (report.rows, report.notes) == (1, ["Rows that it had taken the place of are back: 3."])
    assert loader.column() == [1, 2, 3, 4]
    assert loader.load("log.csv", lines(1, 2, 4)).rows == 0
    assert (loader.undo(3).rows, loader.undo(1).rows, loader.column()) == (1, 2, [3])
    loader.assert_sound()


def test_replaced_rows_do_not_come_back_after_an_erase_has_deleted_their_file(loader):
    loader.load("log.csv", lines(1))
    loader.load("log.csv", lines(2, user="b"), replace=True)
    loader.project.erase("events", user="a")
    with pytest.raises(fm.InputError, match=r"those are gone.*undo batch 1 first"):
        loader.undo(2)
    assert (loader.undo(1).rows, loader.undo(2).rows, loader.column()) == (0, 1, [])


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_erase_reaches_the_repeats_of_its_rows_in_a_replaced_load(tmp_path, monkeypatch, is_killed):
    loader = Loader(tmp_path, replace(EVENTS, id="value"))
    loader.load("log.csv", lines(1, user="the secret"))
    loader.load("other.csv", lines(1, user="its repeat"))
    loader.load("other.csv", lines(2), replace=True)
    if is_killed:
        monkeypatch.setattr(erase, "scrub_after_erase", None)
        with pytest.raises(TypeError):
            loader.project.erase("events", user="the secret")
        monkeypatch.undo()
    loader.project.erase("events", user="the secret")
    assert holding(loader.project.settings.data_dir, "its repeat") == []
    with pytest.raises(fm.InputError, match="those are gone"):
        loader.undo(3)
    assert loader.column("user") == ["a"]


def test_replaced_rows_come_back_ahead_of_later_rows_with_their_ids(tmp_path):
    loader = Loader(tmp_path, replace(EVENTS, id="value"))
    loader.load("log.csv", lines(1))
    loader.load("log.csv", lines(2), replace=True)
    loader.load("other.csv", lines(1, user="b"))
    loader.undo(2)
    assert loader.column("user") == ["a"]
    loader.undo(1)
    assert loader.column("user") == ["b"]
    loader.assert_sound()


def test_a_replace_keeps_the_ids_that_it_has_again_and_leaves_the_others_to_later_rows(tmp_path):
    loader = Loader(tmp_path, replace(EVENTS, id="value"))
    loader.load("log.csv", lines(1, 2))
    loader.load("other.csv", lines(1, 2, user="b"))
    report = loader.load("log.csv", lines(1, user="c"), replace=True)
    assert (loader.column("user"), report.notes[0].endswith("now count: 1.")) == (["b", "c"], True)
    loader.load("log.csv", lines(3), replace=True)
    assert loader.column("user") == ["b", "b", "a"]
    loader.undo(4)
    assert loader.column("user") == ["b", "c"]
    loader.assert_sound()


def test_a_replace_gives_up_the_ids_that_it_had_from_a_load_which_is_undone(tmp_path):
    loader = Loader(tmp_path, replace(EVENTS, id="value"))
    loader.load("log.csv", lines(1))
    loader.load("other.csv", lines(1, user="b"))
    for user in "cd":
        loader.load("log.csv", lines(1, user=user), replace=True)
    loader.undo(1)
    assert loader.column("user") == ["b"]
    loader.undo(4)
    assert loader.column("user") == ["b"]
    loader.undo(2)
    assert loader.column("user") == ["c"]
    loader.assert_sound()


def test_a_replace_gives_up_the_time_of_ingest_of_a_load_which_is_undone(tmp_path):
    loader = Loader(
        tmp_path, replace(EVENTS, available_at=INGESTED, columns=EVENTS.columns | {INGESTED: DType.DATETIME})
    )
    for value in (1, 2, 3):
        loader.load("log.csv", lines(value), replace=True)
    second = loader.log.batches("events")[1]["at"]
    loader.undo(1)
    assert (loader.column(), loader.column(INGESTED)) == ([3], [second])
    loader.undo(3)
    assert (loader.column(), loader.column(INGESTED)) == ([2], [second])
    loader.assert_sound()


def test_rows_that_were_stored_again_because_an_undone_load_lacked_them_count_once(loader):
    for values in [(1, 2, 2), (4,), (5,), (2, 6, 1, 2, 2), (7, 2, 6, 1, 2, 2)]:
        loader.load("log.csv", lines(*values))
    loader.undo(3)
    assert "count once: 3." in loader.undo(2).notes[0]
    assert loader.column() == [1, 2, 2, 6, 2, 7]
    loader.undo(1)
    assert loader.column() == [2, 6, 1, 2, 2, 7]
    loader.undo(4)
    assert loader.column() == [7, 2, 6, 1, 2, 2]
    loader.assert_sound()


def test_so_they_do_in_a_folder(loader):
    for files in [{"a": (1, 2), "b": (3,)}, {"c": (4,)}, {"d": (5, 3), "e": (2, 1)}]:
        shutil.rmtree(loader.root / "folder", ignore_errors=True)
        for name, values in files.items():
            loader.write(f"folder/{name}.csv", lines(*values))
        loader.ingest(loader.root / "folder")
    assert (loader.undo(2).rows, loader.column()) == (4, [1, 2, 3, 5])
    assert (loader.undo(1).rows, loader.column()) == (0, [5, 3, 2, 1])


def test_such_an_undo_is_refused_if_the_rows_were_stored_again_with_more_columns(loader):
    loader.load("log.csv", lines(1, 2))
    loader.load("log.csv", lines(4))
    loader.declare(WITH_FEE)
    loader.load("log.csv", lines(2, 1))
    with pytest.raises(fm.InputError, match=r"batch 3 would have taken the place of rows of batch 1.*Undo one"):
        loader.undo(2)
    assert (loader.undo(1).rows, loader.undo(2).rows, loader.column()) == (2, 1, [2, 1])


def test_replacing_one_of_two_files_leaves_the_rows_that_the_other_has_too(tmp_path):
    loader = Loader(tmp_path, replace(EVENTS, id="value"))
    loader.load("monday.csv", lines(1, 2, 3))
    loader.load("tuesday.csv", lines(2, 3, 4))
    loader.load("tuesday.csv", lines(3, 5), replace=True)
    assert loader.column() == [1, 2, 3, 5]
    loader.load("monday.csv", lines(6), replace=True)
    assert loader.column() == [3, 5, 6]


def test_replace_takes_a_correction_that_a_plain_load_has_left_out_for_its_id(tmp_path):
    loader = Loader(tmp_path, replace(WITH_FEE, id="value"))
    loader.load("log.csv", lines(1, 2).replace(",7,1", ",700,1"))
    assert loader.load("log.csv", lines(1, 2, 3)).differing_ids == 1
    assert loader.load("log.csv", lines(1, 2, 3), replace=True).replaced_rows == 3
    assert loader.column("fee") == [7, 7, 7]


def test_an_undo_keeps_the_rows_that_a_later_file_repeated_by_their_ids(tmp_path):
    loader = Loader(tmp_path, replace(EVENTS, id="value"))
    loader.load("monday.csv", lines(1, 2))
    assert loader.load("tuesday.csv", lines(2, 3)).repeated_ids == 1
    assert (loader.undo(1).rows, loader.column()) == (2, [2, 3])
    assert (loader.undo(2).rows, loader.column()) == (2, [])


def test_a_row_that_passes_to_a_grown_file_gives_way_to_one_that_came_between(tmp_path):
    loader = Loader(tmp_path, replace(EVENTS, id="value"))
    loader.load("log.csv", lines(1))
    loader.load("other.csv", lines(1, user="b"))
    loader.load("log.csv", lines(1, 2))
    loader.undo(1)
    assert loader.column("user") == ["b", "a"]
    loader.undo(2)
    assert loader.column("user") == ["a", "a"]
    loader.assert_sound()


def test_batches_are_numbered_and_an_undo_frees_an_idempotency_key(loader):
    rows = [{"user": "a", "value": 1, "ts": "2025-03-01"}]
    assert loader.ingest(rows, idempotency_key="once").batch == 1
    assert loader.ingest(rows, idempotency_key="once").batch is None
    assert loader.load("log.csv", lines(2, 3)).batch == 2
    loader.undo(1)
    assert loader.ingest(rows, idempotency_key="once").batch == 3
    listed = [
        (batch["batch"], batch["rows"], batch["files"], batch["undone"]) for batch in loader.log.batches("events")
    ]
    assert listed == [(1, 1, [], True), (2, 2, [str(loader.root / "log.csv")], False), (3, 1, [], False)]


def test_statements_run_in_the_transaction_of_a_batch_even_if_it_has_no_rows(loader):
    def fenced(manifest):
        manifest.set_head(erasures=7)
        raise fm.ConflictError("fenced")

    with pytest.raises(fm.ConflictError):
        loader.log.append(EVENTS, [BatchPart(events(["a"], [1], [1]))], in_transaction=fenced)
    assert (loader.log.erasures(), loader.log.position()) == (0, 0)
    loader.log.append(EVENTS, [], in_transaction=lambda manifest: manifest.set_head(erasures=8))
    assert loader.log.erasures() == 8


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_two_loaders_at_once_store_each_row_once(request, tmp_path, monkeypatch, database):
    if database == "postgres":
        monkeypatch.setenv("FULMEN_REGISTRY_URL", request.getfixturevalue("postgres_url"))
    loader, both_have_read = Loader(tmp_path), Barrier(2)
    loader.load("log.csv", lines(1))

    def load(path):
        return loader.ingest(path, before_commit=lambda _: both_have_read.wait(60)).rows

    for count in (2, 3):
        paths = [loader.write(name, lines(*range(1, count + 1))) for name in ("log.csv", "copy.csv")]
        with ThreadPoolExecutor(2) as pool:
            assert sorted(pool.map(load, paths)) == [0, 1]
    loader.load("log.csv", lines(1, 2, 3), timezone="+01:00")
    loader.undo(1)
    assert loader.column() == [1, 2, 3]
    loader.assert_sound()


def test_a_replacement_that_is_killed_is_whole_or_absent(loader):
    loader.load("log.csv", lines(1, 2))
    path = loader.write("log.csv", lines(2, 3))
    with killed_at_each_write(loader.project) as copies:
        loader.ingest(path, replace=True)
    outcomes = set()
    for copy in copies:
        survivor = Loader(copy.settings.root)
        outcomes.add(tuple(survivor.column()))
        survivor.ingest(path, replace=True)
        assert survivor.column() == [2, 3]
        survivor.assert_sound()
    assert outcomes == {(1, 2), (2, 3)}


def as_in_format_1(loader, *paths):
    """Turns the log into what format 1 kept of the same loads, and opens it again."""
    with loader.log.manifest.transaction(write=True) as manifest:
        for path, batch in zip(paths, list_batches(manifest, "events"), strict=True):
            identity = NamedInput(InputFile(path), ColumnSelection(EVENTS.input_columns)).identities[0]
            manifest.add_loads("events", {identity: LoadRecord(None, batch["rows"])})
        manifest.set_head(format=1)
        schema.loads.drop(manifest.connection)
        for table, column in [
            ("log", "upgraded_at"),
            ("log_batches", "number"),
            ("log_batches", "rows"),
            ("log_ids", "sequences"),
            ("log_sources", "batch_count"),
        ]:
            manifest.connection.exec_driver_sql(f"ALTER TABLE {table} DROP COLUMN {column}")
    return Loader(loader.root, loader.source)


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_files_that_were_loaded_in_format_1_are_found_by_their_rows(request, tmp_path, monkeypatch, database):
    if database == "postgres":
        monkeypatch.setenv("FULMEN_REGISTRY_URL", request.getfixturevalue("postgres_url"))
    loader = Loader(tmp_path)
    files = {"same.csv": (1, 2), "grown.csv": (3, 4, 5), "changed.csv": (6, 7, 8, 9), "undone.csv": (10,)}
    for name, values in files.items():
        loader.load(name, lines(*values))
    loader = as_in_format_1(loader, *(loader.root / name for name in files))
    with pytest.raises(fm.InputError, match=r"before this log was upgraded.*undo it"):
        loader.ingest(loader.root / "same.csv", timezone="+02:00")
    with pytest.raises(fm.InputError, match=r"Of its 3 rows, 2 are stored.*append"):
        loader.load("changed.csv", lines(6, 7, 20))
    assert loader.ingest(loader.root / "undone.csv").skipped_files
    assert loader.load("grown.csv", lines(3, 4, 5, 11)).rows == 1
    assert loader.load("changed.csv", lines(6, 7, 20), append=True).rows == 1
    loader.undo(4)
    assert loader.ingest(loader.root / "undone.csv").rows == 1
    loader.declare(WITH_FEE)
    assert loader.ingest(loader.root / "same.csv").replaced_rows == 2
    assert (sorted(loader.column()), loader.column("fee").count(7)) == ([*range(1, 12), 20], 2)
    loader.assert_sound()


def test_a_file_of_format_1_counts_once_after_its_reload_was_undone(loader):
    loader.load("log.csv", lines(1, 2))
    loader = as_in_format_1(loader, loader.root / "log.csv")
    with pytest.raises(fm.InputError, match="Then load this without replace"):
        loader.load("log.csv", lines(7), replace=True)
    for source in (EVENTS, WITH_FEE):
        loader.declare(source)
        loader.undo(loader.load("log.csv", lines(1, 2, 3)).batch)
        assert loader.column() == [1, 2]
    loader.load("log.csv", lines(1, 2, 3))
    assert loader.column() == [1, 2, 3]
    loader.assert_sound()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_row_of_format_1_that_passes_to_a_later_load_gives_way_too(request, tmp_path, monkeypatch, database):
    if database == "postgres":
        monkeypatch.setenv("FULMEN_REGISTRY_URL", request.getfixturevalue("postgres_url"))
    loader = Loader(tmp_path, replace(EVENTS, id="value"))
    loader.load("days/monday.csv", lines(1, 2))
    loader = as_in_format_1(loader, loader.root / "days" / "monday.csv")
    loader.load("other.csv", lines(1, user="b"))
    loader.ingest(loader.write("days/tuesday.csv", lines(3, user="c")).parent)
    loader.undo(1)
    assert sorted(zip(loader.column(), loader.column("user"), strict=True)) == [(1, "b"), (2, "a"), (3, "c")]
    loader.undo(2)
    assert sorted(zip(loader.column(), loader.column("user"), strict=True)) == [(1, "a"), (2, "a"), (3, "c")]
    loader.assert_sound()


def test_the_batches_of_a_project_in_format_1_are_numbered_and_can_be_undone(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "stored" / "format-1.zip", tmp_path)
    project = fm.Project(tmp_path)
    assert [(batch["batch"], batch["rows"]) for batch in project.batches("orders")] == [(1, 1000), (2, 2), (3, 1)]
    assert project.undo("orders", 3).rows == 1
    assert project.ingest("orders", [order(1002)]).batch == 4
    assert project.ingest("shops", [{"shop": "north", "city": "Linz"}], snapshot=True).deleted_keys == 1
    assert project.engine().get({"user": 1, "shop": "süd"}, features=["city"]).to_dict() == {"city": None}
    assert project.doctor().problems == []
