"""Applying, trimming and checking rows stay within `sync_megabytes`, whatever the store already holds."""

import itertools
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from fulmen.operators.types import DType, vector_of
from fulmen.planner.chunks import decode_chunks, encode_chunks, text_bytes_of_chunks
from fulmen.planner.layout import MAX_CHUNK_ROWS, SEQUENCE, TIME
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.online import index, lmdb, sync
from fulmen.platform.online.check import check
from fulmen.platform.online.lmdb import LmdbStore
from fulmen.platform.online.lmdb_files import Environment
from tests.platform.online.test_changing_rows import remove_from_log
from tests.support.remote import Deployment, history
from tests.support.storage import EVENTS, Storage, chunks_of, events, fetch, rows_of

pytestmark = pytest.mark.slow

BUDGET = 4 * 2**20
#: Decoding takes this much whatever the budget.
DECODING_SCRATCH = MAX_CHUNK_ROWS * 8
WIDTH = 64
VECTORS = replace(EVENTS, columns=EVENTS.columns | {"payload": vector_of(WIDTH)})
TEXTS = replace(EVENTS, columns=EVENTS.columns | {"payload": DType.STR})


def vectors(values):
    return pa.FixedSizeListArray.from_arrays((np.array(values)[:, None] + np.arange(WIDTH) / 100).ravel(), WIDTH)


def texts(values):
    return pa.array([f"{value:0512d}" for value in values])


def same_text(values):
    """A chunk stores it once, so it is hundreds of times as large when it is decoded."""
    return texts([7] * len(values))


PAYLOADS = {"vectors": (VECTORS, vectors), "texts": (TEXTS, texts), "one text": (TEXTS, same_text)}
#: Buffers may outlive the block in which they were made, and must not outlive their pool.
_POOLS = []


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """They keep their proportion to a slab, at a budget that is so much smaller than the default."""
    monkeypatch.setattr(index, "CHUNK_BYTES", 2**15)
    monkeypatch.setattr(index, "TAIL_BYTES", 2**14)


@pytest.fixture
def online(request, tmp_path):
    url = request.getfixturevalue("redis_url") if getattr(request, "param", None) == "redis" else None
    return Deployment(tmp_path, online_url=url, sync_megabytes=BUDGET >> 20)


@contextmanager
def arrow_pool():
    """A pool that counts what Arrow allocates in the block."""
    default = pa.default_memory_pool()
    _POOLS.append(pa.proxy_memory_pool(default))
    pa.set_memory_pool(_POOLS[-1])
    try:
        yield _POOLS[-1]
    finally:
        pa.set_memory_pool(default)


@contextmanager
def within_budget(allowance=0):
    """Counts the bytes of Python and NumPy, and those of Arrow. Their peaks are added as if they came together."""
    tracemalloc.start()
    try:
        with arrow_pool() as pool:
            yield
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
    assert peak <= BUDGET + DECODING_SCRATCH + allowance


class History:
    """Rows whose payload follows from their value, which counts them."""

    def __init__(self, online, source, payload):
        self.online, self.source, self.payload, self.rows = online, source, payload, []
        # The first merge and check load kernels and modules.
        for _ in range(2):
            self.append(["first"], [0])
            self.sync()
        self.check()

    def append(self, users, times, file_rows=1000):
        values = range(len(self.rows), len(self.rows) + len(users))
        self.rows += zip(users, times, values, strict=True)
        table = events(users, times, values).append_column("payload", self.payload(values))
        for start in range(0, len(table), file_rows):
            self.online.append(table[start : start + file_rows], self.source)

    def sync(self):
        self.online.catch_up(self.source)

    def load(self):
        """As `sync`, but quickly, with a large budget."""
        self.online.another_process(sync_megabytes=1024).catch_up(self.source)

    def check(self):
        assert check(self.online.store, self.online.log, self.source) == []

    def assert_served(self):
        users = sorted({user for user, _, _ in self.rows})
        with self.online.store.snapshot() as reader:
            [answer] = reader.read([fetch(*users)])
            served = decode_chunks(b"".join(chunks_of(answer)), self.source.columns)
        values = [value for _, _, value in sorted(self.rows)]
        assert served["value"].to_pylist() == values
        assert served["payload"].combine_chunks() == self.payload(values)


@pytest.mark.parametrize(
    ("online", "payload", "user_count"),
    [("lmdb", "vectors", 1), ("lmdb", "texts", 400), ("lmdb", "one text", 1), ("redis", "vectors", 400)],
    indirect=["online"],
)
def test_late_rows_that_reopen_more_than_the_budget(online, payload, user_count):
    """They reopen every chunk of one key, or the tails of many."""
    rows = History(online, *PAYLOADS[payload])
    users = [str(number % user_count) for number in range(10_000)]
    rows.append(users, range(10_000))
    rows.load()
    rows.append(users[:400], range(0, 10_000, 25))
    with within_budget():
        rows.sync()
        rows.check()
    rows.assert_served()


def test_chunks_and_tails_that_were_cut_by_rows_alone(online, monkeypatch):
    rows = History(online, VECTORS, vectors)
    users = [str(number % 70) for number in range(70 * 140)]
    with monkeypatch.context() as earlier:
        for name in ("CHUNK_BYTES", "TAIL_BYTES"):
            earlier.setattr(index, name, 2**40)
        rows.append(users + [f"tail {user}" for user in users[: 70 * 120]], range(70 * 260))
        rows.load()
    rows.append(users[:70] + [f"tail {user}" for user in users[:70]], [0] * 140)
    with within_budget():
        rows.sync()
    rows.assert_served()


def test_a_rebuild_of_one_key_with_more_rows_than_the_budget(online):
    rows = History(online, VECTORS, vectors)
    rows.append(["a"] * 8000, [number // 50 for number in range(8000)])
    with within_budget():
        online.store.rebuild(online.log, [VECTORS])
    rows.assert_served()


def test_a_log_file_that_is_larger_than_the_budget_is_held_only_once(online):
    rows = History(online, TEXTS, texts)
    rows.append(["a", "b"] * 4000, range(8000), file_rows=8000)
    log = online.log
    with arrow_pool() as reading:
        log.read(log.contents("events"), log.files("events", position=log.position())[-1:], TEXTS.columns)
    with within_budget(allowance=reading.max_memory()):
        rows.sync()
    rows.assert_served()


def test_rows_that_each_have_a_key_of_their_own(online):
    online.ingest(history([1]))
    for start in range(0, 25_000, 5000):
        numbers = range(start, start + 5000)
        online.append(events([f"user {number}" for number in numbers], numbers, numbers))
    with within_budget():
        online.catch_up()
    assert online.served("user 0", "user 24999") == [[0], [24_999]]


def test_a_vector_column_that_older_files_lack(online):
    rows = History(online, EVENTS, lambda values: pa.nulls(len(values)))
    online.ingest(history(range(8000)))
    online.ingest(history([5]).append_column("payload", vectors([5])), VECTORS)
    rows.source = VECTORS
    with within_budget():
        online.store.rebuild(online.log, [VECTORS])
        rows.check()
    with online.store.snapshot() as reader:
        served = rows_of(reader.read([fetch("a")])[0], columns=VECTORS.columns)
    assert (len(served), served["payload"].drop_null().combine_chunks()) == (8001, vectors([5]))


@pytest.mark.parametrize("online", ["lmdb", "redis"], indirect=True)
def test_trimming_the_first_chunk_of_many_keys(online, monkeypatch):
    rows = History(online, VECTORS, vectors)
    rows.append([str(number % 250) for number in range(10_000)], range(10_000))
    rows.load()
    monkeypatch.setattr(sync, "_horizon", lambda *_: 1000)
    with within_budget():
        rows.sync()
    rows.rows = [row for row in rows.rows if row[1] >= 1000]
    rows.assert_served()


def test_corrections_and_their_undo_that_are_larger_than_the_budget(online):
    columns = TEXTS.columns | {"id": DType.INT, "changed": DType.DATETIME}
    source = replace(TEXTS, columns=columns, id="id", updated_at="changed")

    def append(ids, version):
        rows = events([str(number % 50) for number in ids], ids, ids)
        rows = rows.append_column("payload", [[f"{number:040000d}" for number in ids]])
        changed = pa.array([version] * len(ids), rows["ts"].type)
        online.append(rows.append_column("id", [ids]).append_column("changed", changed), source)

    for version in range(2):
        append([-1], version)
        online.catch_up(source)
    for version in range(2):
        before = online.log.position()
        for start in range(0, 120, 10):
            append(range(start, start + 10), version)
        with within_budget():
            online.catch_up(source)
    remove_from_log(online.log, [(before + 1, online.log.position())])
    with within_budget():
        online.catch_up(source)
    assert check(online.store, online.log, source) == []


def test_a_transaction_changes_few_pages_however_small_its_records(tmp_path, monkeypatch):
    storage = Storage(tmp_path, sync_bytes=BUDGET)
    users = [f"{number:05d}" for number in range(20_000)]
    Storage(tmp_path).ingest(events(users, [1] * len(users), range(len(users))))
    apply, counts = lmdb.LmdbWriter._apply, []
    monkeypatch.setattr(
        lmdb.LmdbWriter, "_apply", lambda self, *rest: (counts.append(len(self.pending)), apply(self, *rest))
    )
    storage.ingest(events(users[::10], [2] * 2000, range(2000)))
    assert sum(counts) > 2000
    assert max(counts) * storage.store.files.current()[0].page_size < BUDGET / 2
    assert storage.served("00010") == [10, 1]


def test_the_copy_after_an_erase(online):
    rows = History(online, VECTORS, vectors)
    rows.append(["a"] * 10_000, range(10_000))
    rows.load()
    with within_budget():
        online.store.scrub()
    rows.assert_served()


def test_no_chunk_or_tail_outgrows_its_limit_unless_it_is_one_row(tmp_path):
    storage = Storage(tmp_path)
    payloads = ["x" * length + str(number) for number, length in enumerate([1] * 900 + [9000] * 20 + [50_000, 20_000])]
    table = history(range(len(payloads))).append_column("payload", pa.array(payloads))
    storage.ingest(table, TEXTS)
    answer = storage.read("a")
    assert rows_of(answer, columns=TEXTS.columns)["payload"].to_pylist() == payloads
    for chunk in chunks_of(answer):
        assert len(chunk) < index.CHUNK_BYTES + 512 or len(decode_chunks(chunk, {})) == 1


def test_text_is_measured_as_it_will_be_decoded():
    rows = pa.table({"text": ["ab", "ab", "ab", "c", "defg", None], "number": range(6), TIME: [0] * 6})
    data, offsets = encode_chunks(rows.append_column(SEQUENCE, pa.array(range(6))), np.array([0, 3, 5, 6]))
    chunks = [data[start:stop].tobytes() for start, stop in itertools.pairwise(offsets)]
    assert text_bytes_of_chunks([*chunks, chunks[0][:40], b""]).tolist() == [6, 5, 0, 0, 0]


@pytest.mark.parametrize("spread", [1, 7, 5000])
def test_a_writer_that_dies_within_a_key_leaves_each_row_to_count_once(tmp_path, monkeypatch, spread):
    """Each writer dies after a few transactions, and the next has another budget, so it cuts the rows elsewhere."""
    random = np.random.default_rng(spread)
    storage, times = Storage(tmp_path), random.integers(0, spread, 9000)
    table = events(["a", "a", "b"] * 3000, times, range(9000))
    storage.ingest(table[:5000])
    storage.log.append(EVENTS, [BatchPart(table[5000:])])
    write = Environment.write

    def write_or_die(self, change):
        if next(transactions) == lifetime:
            raise KeyboardInterrupt
        write(self, change)

    monkeypatch.setattr(Environment, "write", write_or_die)
    monkeypatch.setattr(lmdb, "TRANSACTION_BYTES", 1)
    for lifetime in (2, 3, 5, 8):  # noqa: B007
        transactions = itertools.count()
        with pytest.raises(KeyboardInterrupt):
            LmdbStore(storage.store.path, sync_bytes=int(random.integers(2**17, 2**20))).catch_up(storage.log, [EVENTS])
        assert storage.read("a").watermark == 5000
    assert len(rows_of(storage.read("a"))) > 3334
    monkeypatch.undo()
    storage.store.catch_up(storage.log, [EVENTS])
    by_time = np.argsort(times, kind="stable")
    assert storage.served("a") == by_time[by_time % 3 < 2].tolist()
    assert storage.served("b") == by_time[by_time % 3 == 2].tolist()
