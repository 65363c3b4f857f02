"""However a backfill is cut up (stages, partitions, hot keys, tiles), it gives what one program gives."""

import json

import numpy as np
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.jobs.backfill.manifest import NOT_READY_KEY, ColumnDigests
from fulmen.jobs.backfill.partitioning import (
    ShuffleKeys,
    choose_partitioners,
    hash_columns,
    hash_encoded_keys,
    sampled,
    stride_for,
)
from fulmen.jobs.backfill.shuffle import by_section, private_store
from fulmen.jobs.backfill.stages import split_into_stages
from fulmen.operators.types import SECOND, DType
from fulmen.planner.chunks import encode_keys
from fulmen.planner.layout import TIME
from fulmen.planner.ordering import time_order
from tests.support.harness import Workbench, config_of, plan_of, run_batch

EVENTS, ROWS, HOT = 20_000, 600, 0
TIMESTAMP = pa.timestamp("us", "UTC")


def with_nulls(random, values, share=0.05):
    return pa.array(values, mask=random.random(len(values)) < share)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    random, bench = np.random.default_rng(5), Workbench(tmp_path_factory.mktemp("shop"))
    columns = {"user": int, "ad": str, "price": float, "n": int}
    bench.clicks = bench.declare(fm.events, "clicks", columns, time="ts", keys=["user", "ad"], with_all=True)
    bench.ads = bench.declare(fm.table, "ads", {"ad": str, "owner": int, "floor": float}, key="ad", time="since")
    bench.names = bench.declare(fm.table, "names", {"user": int, "name": str}, key="user")
    ads = np.array([f"ad{number}" for number in range(60)])

    def users(count):
        return with_nulls(random, np.where(random.random(count) < 0.5, HOT, random.integers(1, 200, count)))

    def times(count):
        # So few that many are equal, within a key too.
        return pa.array(random.integers(0, 5000, count) * SECOND, TIMESTAMP)

    events = {"user": users(EVENTS), "ad": with_nulls(random, random.choice(ads, EVENTS)), "ts": times(EVENTS)}
    bench.ingest("clicks", pa.table(events | {"price": with_nulls(random, random.random(EVENTS)), "n": range(EVENTS)}))
    owners = {"owner": random.integers(0, 200, 300), "floor": random.random(300), "since": times(300)}
    bench.ingest("ads", pa.table({"ad": random.choice(ads, 300), **owners}))
    bench.ingest("names", pa.table({"user": random.integers(0, 150, 300), "name": [f"é{n}" for n in range(300)]}))
    factors = np.where(random.random(ROWS) < 0.02, 2**62, 1)
    bench.rows = pa.table(
        {"user": users(ROWS), "ad": with_nulls(random, random.choice(ads, ROWS)), "factor": factors, "at": times(ROWS)}
    )
    return bench


def features_of(shop):
    request, candidate, clicks = fm.request({"user": int, "factor": int}), fm.candidate({"ad": str}), shop.clicks
    own, of_ad, ad = clicks.lookup(user=request.user), clicks.lookup(ad=candidate.ad), shop.ads.lookup(ad=candidate.ad)
    return {
        "spend": own.within("1000s").sum("price"),
        "spread": own.within("3000s", offset="7s").std("price"),
        "first": own.first("n"),
        "last": own.last("n"),
        "recency": own.where(clicks.price > 0.9).seconds_since_last(),
        "last_ads": own.last_n("ad", 3),
        "first_ad": own.min("ad"),
        "ads_seen": own.within("30s").n_unique("ad"),
        "same_ad": own.where(ad=candidate.ad).within("200s").sum("price"),
        "prior": clicks.all().mean("price"),
        "risky": clicks.all().within("2000s").sum((clicks.n == 77).cast(int) * 2**62 * 2),
        "own_key": of_ad.within("40s").last_n("ad", 2),
        "usual_ads": own.within("900s").top_k("ad", 2),
        "share": own.count() / of_ad.count(),
        "above_own_mean": of_ad.where(clicks.price > own.mean("price")).within("500s").count(),
        "above_floor": own.where(clicks.price > ad.floor).within("50s").count(),
        "owner_name": shop.names.lookup(user=ad.owner).name,
        "owner_clicks": clicks.lookup(user=shop.ads.lookup(ad=own.last("ad")).owner).count(),
        "failed_key": shop.names.lookup(user=own.count() * request.factor).name.fill_null("none"),
        "failed_across": (own.count() * request.factor + of_ad.count()).fill_null(0),
        "name": shop.names.lookup(user=request.user).name,
        "name_if_seen": shop.names.lookup(user=request.user).name.is_null() | (own.count() > 50),
        "hour": fm.now().dt.hour(),
        "factor": request.factor,
    }


@pytest.mark.parametrize(("megabytes", "is_shuffled"), [(None, False), (None, True), (1, True)])
def test_any_partitioning_gives_the_values_and_failures_of_one_program(
    shop, megabytes, is_shuffled, caplog, monkeypatch
):
    monkeypatch.setattr("fulmen.jobs.backfill.run._UNEVEN_SHARE", 0 if is_shuffled else 1000)
    monkeypatch.setattr("fulmen.jobs.backfill.shuffle._MIN_ROWS", ROWS // 5)
    monkeypatch.setattr("fulmen.jobs.backfill.shuffle._AMPLE_ROWS", ROWS // 5)
    if not is_shuffled:
        monkeypatch.delattr("fulmen.jobs.backfill.stage_run.partition_rows")
    program = plan_of(features_of(shop)).select()
    requests = shop.rows.to_pylist()
    whole = run_batch(program, requests, [row["at"] for row in requests], shop.log_reader(program))

    table = shop.backfill(program, shop.rows, megabytes, strict=False)

    assert table.select(["user", "ad", "at"]) == shop.rows.select(["user", "ad", "at"])
    for name, expected in whole.to_arrow().to_pydict().items():
        close = [pytest.approx(value, rel=1e-9) if isinstance(value, float) else value for value in expected]
        assert table[name].to_pylist() == close, name
    failures = dict(zip(program.names, (~whole.ready).sum(axis=0).tolist(), strict=True))
    assert {name for name, count in failures.items() if count} == {"failed_key", "failed_across", "risky"}
    assert json.loads(table.schema.metadata[NOT_READY_KEY]) == {name: n for name, n in failures.items() if n}
    assert "took more memory" not in caplog.text
    assert not list(shop.settings.data_dir.glob("scratch/*"))


def test_a_failure_that_crosses_stages_keeps_its_row_and_cause(shop):
    program = plan_of({"failed_key": features_of(shop)["failed_key"]}).select()
    rows = [{"user": HOT, "factor": factor, "at": "1970-01-02"} for factor in (1, 1, 2**62)]
    with pytest.raises(fm.NotReadyError, match="failed_key is not ready for row 3: overflow"):
        shop.backfill(program, rows)


def test_a_window_that_cannot_use_tiles_says_that_it_took_more_memory(shop, caplog):
    program = plan_of({"distinct": shop.clicks.all().n_unique("n")}).select()
    assert shop.backfill(program, [{"at": "1970-01-02"}], 1)["distinct"].to_pylist() == [EVENTS]
    assert "A key of clicks" in caplog.text


def test_the_lookups_of_one_key_are_one_stage_after_those_that_it_needs(shop):
    features = features_of(shop)

    def stages(*names):
        cut = split_into_stages([config_of(features[name]).output for name in names])
        return [sum(((source, *key) for source, key in stage.indexes), ()) for stage in cut.in_order], len(
            cut.last.outputs
        )

    assert stages("spend", "same_ad", "last_ads") == ([("clicks", "user")], 0)
    assert len(stages("last_ads", "name")[0]) == 2
    assert stages("spend", "name_if_seen") == ([("clicks", "user", "names", "user")], 0)
    assert stages("owner_clicks") == ([("clicks", "user"), ("ads", "ad"), ("clicks", "user")], 0)
    assert stages("above_own_mean", "hour") == ([("clicks", "user"), ("clicks", "ad")], 1)


@pytest.mark.parametrize("megabytes", [None, 1])
def test_sources_that_share_a_stage_may_differ_in_their_hot_keys_and_dictionaries(tmp_path, megabytes):
    random, bench, columns = np.random.default_rng(1), Workbench(tmp_path), {"page": str, "tag": str, "n": int}
    views, likes = (bench.declare(fm.events, name, columns, time="ts", keys=["page"]) for name in ("views", "likes"))

    def events(count, pages, hot):
        page = np.where(random.random(count) < 0.5, hot, random.integers(0, pages, count)).astype(str)
        tags, times = random.choice(["", "é", "b"], count), random.integers(0, 5000, count) * SECOND
        texts = {"page": with_nulls(random, page), "tag": with_nulls(random, tags)}
        return pa.table(texts | {"n": range(count), "ts": pa.array(times, TIMESTAMP)})

    # Only a file with many rows for each value is read with its dictionary.
    for count, pages in [(3000, 10), (3000, 20), (300, 1000)]:
        bench.ingest("views", events(count, pages, 1))
    nulls = pa.nulls(100, pa.string())
    bench.ingest("likes", events(3000, 5, 15))
    bench.ingest("likes", events(100, 5, 15).set_column(0, "page", nulls))
    bench.ingest("likes", events(100, 5, 15).set_column(1, "tag", nulls))
    page = fm.request({"page": str}).page
    seen, liked = views.lookup(page=page), likes.lookup(page=page)
    features = {
        "rate": liked.where(tag="é").within("900s").count() / seen.count(),
        "tag": seen.last("tag"),
        "own_key": liked.last("page"),
        "later": liked.where(likes.n > seen.last("n")).within("100s").count(),
    }
    program, rows = plan_of(features).select(), events(300, 25, 1).select(["page", "ts"]).rename_columns(["page", "at"])
    requests = rows.to_pylist()
    whole = run_batch(program, requests, rows["at"].to_pylist(), bench.log_reader(program)).to_arrow()
    assert len(split_into_stages([config_of(feature).output for feature in features.values()]).in_order) == 1

    table = bench.backfill(program, rows, megabytes)

    assert table.select(whole.column_names).to_pydict() == whole.to_pydict()


@pytest.mark.parametrize("distinct_times", [1, 10**6])
def test_a_hot_key_is_split_by_time_and_then_by_arrival(distinct_times):
    random, count, most = np.random.default_rng(0), 100_000, 5000
    hashes = np.where(random.random(count) < 0.5, 7, random.integers(-(2**63), 2**63 - 1, count))
    keys = ShuffleKeys(hashes, random.integers(0, distinct_times, count), np.arange(count))
    sample = keys.take(sampled(keys.ties, stride_for(most)))

    (partitioner,) = choose_partitioners([(sample, most)])

    numbers = partitioner.assign(keys)
    assert partitioner.hot == (7,)
    assert np.bincount(numbers).max() < 1.5 * most
    in_time_order = np.lexsort((keys.ties, keys.times))
    assert (np.diff(numbers[in_time_order][hashes[in_time_order] == 7]) >= 0).all()


@pytest.mark.parametrize(
    ("values", "other", "kind"),
    [
        ([1, None, 3], [1, 3, None], pa.int32()),
        (["a", "bc", None], ["ab", "c", None], pa.string()),
        ([True, False, None], [False, True, None], pa.bool_()),
        ([[1], [], [2, None]], [[], [1], [2, None]], pa.list_(pa.int8())),
        ([{"x": 1}, None, {"x": None}], [{"x": 1}, {"x": None}, None], pa.struct({"x": pa.int8()})),
        ([[("a", 1)], None, []], [[("a", 2)], None, []], pa.map_(pa.string(), pa.int8())),
        (["a", "b", "a"], ["a", "b", "b"], pa.dictionary(pa.int8(), pa.string())),
    ],
)
def test_a_fingerprint_follows_the_values_and_not_their_batches(values, other, kind):
    def digest(*batches):
        digests = ColumnDigests()
        for batch in batches:
            digests.add({"x": batch})
        return digests.digest("x")

    array = pa.array(values, kind)
    assert digest(array) == digest(array[:1], array[1:]) != digest(pa.array(other, kind))


def test_a_section_that_is_taken_gives_back_its_memory_and_its_file(tmp_path):
    def spilled():
        return len(list(tmp_path.glob("*/*")))

    rows = 2**17
    numbers = np.arange(6 * rows).reshape(3, 2, rows)
    with private_store(tmp_path, memory_bytes=17 * rows) as store:
        files = [store.put("group", pa.table({"n": pair.ravel()}), [rows, 0, rows]) for pair in numbers]
        first, _, last = by_section(files, 3)
        assert spilled() == 4
        taken = [store.take(part) for part in first]
        assert spilled() == 2
        store.put("other", pa.table({"n": np.arange(rows)}))
        assert spilled() == 2
        assert [store.get(part)["n"][0].as_py() for part in last] == [rows, 3 * rows, 5 * rows]
        store.clear("group")
        assert spilled() == 0
    assert np.array_equal(pa.concat_tables(taken)["n"], numbers[:, 0].ravel())


def test_small_sections_spill_into_one_file_that_goes_with_the_last(tmp_path):
    with private_store(tmp_path, memory_bytes=0) as store:
        file = store.put("group", pa.table({"n": range(3)}), [1, 1, 1])
        for section, part in file.parts():
            assert len(list(tmp_path.glob("*/*"))) == 1
            assert store.take(part)["n"].to_pylist() == [section]
        assert not list(tmp_path.glob("*/*"))
    assert not list(tmp_path.iterdir())


def test_a_table_that_is_held_whole_gives_back_its_memory_with_its_last_section(tmp_path):
    rows = 2**10
    with private_store(tmp_path, memory_bytes=80 * rows) as store:
        file = store.put("group", pa.table({"n": np.arange(2 * rows)}), [rows, rows])
        for (_, part), spills in zip(file.parts(), [True, False], strict=True):
            store.take(part)
            store.put("large", pa.table({"n": np.arange(9 * rows)}))
            assert bool(list(tmp_path.glob("*/*"))) == spills
            store.clear("large")


@pytest.mark.parametrize("disorder", [0, 50, 10**9])
def test_rows_are_put_in_time_order_stably_however_sorted_they_come(disorder):
    random = np.random.default_rng(3)
    times = np.roll(np.arange(50_000) // 3 + random.integers(0, disorder + 1, 50_000), 20_000)
    assert time_order(pa.table({TIME: times})).tolist() == sorted(range(len(times)), key=times.tolist().__getitem__)


def test_a_key_has_the_same_hash_once_it_is_encoded():
    texts = ["x" * length for length in (0, 1, 128, 254, 255, 256, 70_000)]
    columns = [pa.chunked_array([values]) for values in (texts, list(range(-3, 4)), texts[::-1])]
    encoded = hash_encoded_keys(encode_keys(columns), [DType.STR, DType.INT, DType.STR])
    assert encoded.tolist() == hash_columns(columns, np.arange(len(texts))).tolist()
