"""POST /v1/sources/{name}/rows."""

import asyncio
import gzip
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.platform.ingest.http import Body
from fulmen.platform.ingest.pipeline import prepare
from fulmen.platform.stores import Stores
from fulmen.serve.encoding import ARROW_STREAM
from fulmen.serve.ingest import PostedBatch, store_batches
from tests.support.api import new_project, row, samples, served
from tests.support.reading import SALES, utc
from tests.support.servers import is_alive, wait_until

USERS = itertools.count(1)
ARROW = {"Content-Type": ARROW_STREAM}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return new_project(tmp_path_factory)


@pytest.fixture(scope="module")
def client(project):
    with served(project, max_body_megabytes=1, max_rows=1_000, max_parsed_megabytes=1) as client:
        yield client


def send(client, rows, headers=None, source="events"):
    body = rows if isinstance(rows, bytes) else json.dumps(rows)
    return client.post(f"/v1/sources/{source}/rows", content=body, headers=headers)


def total(client, user):
    answer = client.post("/v1/features", json={"request": {"user_id": user}, "features": ["total"]}).json()
    return answer["features"]["total"]


def as_arrow(table, compression=None):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


FORMS = {
    "list": (lambda rows: json.dumps(rows).encode(), {"Content-Type": "application/json"}),
    "curl": (lambda rows: json.dumps(rows).encode(), {"Content-Type": "application/x-www-form-urlencoded"}),
    "lines": (lambda rows: "\n".join(map(json.dumps, rows)).encode(), {"Content-Type": "application/x-ndjson"}),
    "gzip": (lambda rows: gzip.compress(json.dumps(rows).encode()), {"Content-Encoding": "gzip"}),
    "arrow": (lambda rows: as_arrow(pa.Table.from_pylist(rows)), ARROW),
    "zstd": (lambda rows: as_arrow(pa.Table.from_pylist(rows), "zstd"), ARROW),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_next_request_sees_the_rows_and_equal_rows_are_separate(client, form):
    user, (encode, headers) = next(USERS), FORMS[form]
    for sent in (1, 2):
        answer = send(client, encode([row(user, amount=2**60) | {"extra": 1}, row(user) | {"extra": 2}]), headers)
        assert (answer.status_code, answer.json()["rows"], answer.json()["ignored_columns"]) == (200, 2, ["extra"])
        assert total(client, user) == sent * (2**60 + 1)


def test_a_key_counts_once_and_refuses_other_rows(client):
    user, key = next(USERS), {"Idempotency-Key": "'; one ../ key"}
    before = sum(sample.value for sample in samples(client, "fulmen_ingested_rows_total", source="events"))
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: send(client, [row(user)], key).json(), range(4)))
    assert sorted((answer["replayed"], answer["rows"]) for answer in answers) == [(False, 1)] + [(True, 1)] * 3
    assert send(client, as_arrow(pa.Table.from_pylist([row(user)])), key | ARROW).json()["replayed"]
    assert send(client, [row(user, amount=5)], key).status_code == 409
    assert total(client, user) == 1
    assert samples(client, "fulmen_ingested_rows_total", source="events")[0].value == before + 1
    assert samples(client, "fulmen_source_age_seconds", source="events")[0].value > 86_400
    assert samples(client, "fulmen_source_lag_seconds", source="events")[0].value == 0


def test_a_source_that_no_feature_reads_takes_rows_and_drops_repeated_ids(client):
    orders = [{"user_id": user, "order_id": "a", "ts": "2024-01-01"} for user in (1, 1, 2)]
    answer = send(client, orders, source="orders").json()
    assert (answer["rows"], answer["repeated_ids"], answer["differing_ids"]) == (1, 2, 1)


def test_a_column_may_be_left_out_but_not_misspelt(client):
    rows = [{"user_id": next(USERS), "ts": "2024-01-01", "action": "view"}]
    assert send(client, as_arrow(pa.Table.from_pylist(rows)), ARROW).json()["absent_columns"] == ["amount"]
    refusal = send(client, [rows[0] | {"amuont": 1}])
    assert (refusal.status_code, "amuont" in refusal.text) == (422, True)


@pytest.mark.parametrize(
    ("body", "headers", "status", "named"),
    [
        ([row(0), row(0, amount="many")], {}, 422, "amount"),
        ([row(0), {"user_id": 0}], {}, 422, "ts"),
        ([row(0), 7], {}, 422, "row 2"),
        (json.dumps(row(0)).encode() + b"\n{", {}, 422, "line 2"),
        (b"no arrow", ARROW, 422, "Arrow"),
        (as_arrow(pa.Table.from_pylist([row(0)]))[:-20], ARROW, 422, "Arrow"),
        (gzip.compress(json.dumps([row(0)]).encode())[:-9], {}, 422, "gzip"),
        ([row(0)], {"Idempotency-Key": "k" * 256}, 422, "Idempotency-Key"),
        ([row(0)], {"Content-Encoding": "br"}, 415, "gzip"),
        ([row(0)], {"Origin": "https://other.example"}, 403, "site"),
        ([row(0)] * 1_001, {}, 413, "max_rows"),
        ([row(0, amount=[{}] * 5_000)], {}, 413, "max_parsed_megabytes"),
        (b"[" * 1_000, {}, 413, "max_nesting"),
        (gzip.compress(b"[" * 1_000), {}, 413, "max_nesting"),
        (gzip.compress(b" " * 2**21), {}, 413, "max_body_megabytes"),
        (as_arrow(pa.table({"action": ["x" * 2**24]}), "zstd"), ARROW, 413, "max_body_megabytes"),
        (as_arrow(pa.table({"user_id": pa.nulls(2**22)})), ARROW, 413, "max_body_megabytes"),
        (as_arrow(pa.Table.from_pylist([row(0)] * 1_001)), ARROW, 413, "max_rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_names_the_cause_and_stores_nothing(client, body, headers, status, named):
    refusal = send(client, body, headers)
    assert (refusal.status_code, named in refusal.json()["detail"]) == (status, True), refusal.text
    assert total(client, 0) == 0


def test_an_unknown_source_gets_a_suggestion(client):
    refusal = send(client, [row(0)], source="evnts")
    assert (refusal.status_code, 'Did you mean "events"' in refusal.json()["detail"]) == (404, True)


def test_batches_that_share_a_commit_fail_alone(client, project):
    def batch(amount, key=None, source="events"):
        return PostedBatch(source, json.dumps([row(user, amount=amount)]).encode(), "", key)

    user, stores = next(USERS), Stores(project.settings)
    files = len(stores.log.files("events", position=stores.log.position()))
    outcomes = store_batches(stores, [batch(1, "a"), batch("bad"), batch(10), batch(1, "a"), batch(5, source="x")])
    assert [type(outcome).__name__ for outcome in outcomes] == [
        "BatchReport",
        "InputError",
        "BatchReport",
        "BatchReport",
        "NotFoundError",
    ]
    assert len(stores.log.files("events", position=stores.log.position())) == files + 1
    outcomes = store_batches(stores, [batch(100), batch(2, "a"), batch(1000, "b"), batch(3, "b")])
    assert [type(outcome).__name__ for outcome in outcomes] == [
        "BatchReport",
        "ConflictError",
        "BatchReport",
        "ConflictError",
    ]
    assert total(client, user) == 1111


def test_many_senders_are_stored_in_two_halves_and_each_gets_its_own_answer(client, project):
    user, writer = next(USERS), client.replica.service.rows

    async def send_together():
        # The names make the answer of a group longer than one read of its socket.
        bodies = [json.dumps([row(user) | {str(number) * 5_000: 1}] * number).encode() for number in range(1, 25)]
        return await asyncio.gather(*(writer.write(PostedBatch("events", body, "", None)) for body in bodies))

    reports = asyncio.run(send_together())
    assert [(report.rows, report.ignored_columns) for report in reports] == [
        (number, [str(number) * 5_000]) for number in range(1, 25)
    ]
    assert [batch["rows"] for batch in project.batches("events")[-2:]] == [sum(range(1, 13)), sum(range(13, 25))]
    assert total(client, user) == sum(range(1, 25))


def test_rows_are_durable_while_the_online_store_is_down(tmp_path_factory, redis_server):
    settings = new_project(tmp_path_factory).settings.model_copy(update={"online_url": redis_server.new_url()})
    stores = Stores(settings)
    with redis_server.stopped():
        (stored,) = store_batches(stores, [PostedBatch("events", json.dumps([row(1)]).encode(), "", None)])
    assert (stored.rows, stored.served) == (1, False)
    assert Stores(settings).engine().get({"user_id": 1}, features=["count"]).to_dict() == {"count": 1}


def test_a_killed_writer_is_replaced_and_a_retry_counts_once(client):
    user, key = next(USERS), {"Idempotency-Key": "killed"}
    send(client, [])
    writer = psutil.Process(client.replica.service.rows.start().child._process.pid)
    writer.suspend()
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(send, client, [row(user)], key)
        wait_until(lambda: samples(client, "fulmen_pending_requests")[0].value == 1)
        assert total(client, user) == 0
        writer.kill()
    assert (sending.result().status_code, "same Idempotency-Key" in sending.result().text) == (503, True)
    assert not is_alive(writer)
    assert send(client, [row(user)], key).status_code == 200
    assert total(client, user) == 1


def test_seconds_that_look_like_a_date_are_taken(client):
    user = next(USERS)
    assert send(client, [row(user) | {"ts": 1712011200}]).status_code == 200
    assert total(client, user) == 1


REFUSED = "refused"
ALONE = {
    "price": {"1.234": 1.234, "2,5": 2.5, "2.5": 2.5, "1.234,5": 1234.5, "1,234.5": 1234.5, "1,234": REFUSED},
    "count": {"17.000": 17, "1.000.000": 10**6, "1,000,000": 10**6, "17,000": REFUSED},
    "ts": {
        1712011200: utc(2024, 4, 1, 22, 40),
        1712011299: utc(2024, 4, 1, 22, 41, 39),
        1712011200000: utc(2024, 4, 1, 22, 40),
        "1712011200": utc(2024, 4, 1, 22, 40),
        20250403: utc(2025, 4, 3),
        "13/04/2025": utc(2025, 4, 13),
        "04/13/2025": utc(2025, 4, 13),
        "03/04/2025": REFUSED,
        86400: REFUSED,
    },
}


def as_csv(rows):
    return "".join(",".join(f'"{cell}"' for cell in cells) + "\n" for cells in [rows[0], *map(dict.values, rows)])


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.parametrize(
    ("encode", "media_type", "copies"),
    [(json.dumps, "", 1), (lambda rows: "\n".join(map(json.dumps, rows)), "", 30), (as_csv, "text/csv", 1)],
    ids=["list", "lines", "csv"],
)
def test_a_row_means_the_same_in_any_batch(name, encode, media_type, copies):
    plain = {"user_id": "a", "count": 1, "price": 1, "ts": "2025-01-01"}
    for values in itertools.product(ALONE[name], repeat=2):
        body = Body(encode([plain | {name: value} for value in values] * copies).encode(), media_type)
        expected = [ALONE[name][value] for value in values]
        if REFUSED in expected:
            with pytest.raises(fm.InputError, match=f'column "{name}": .?{values[expected.index(REFUSED)]}'):
                prepare(SALES, body)
        else:
            assert prepare(SALES, body).part.rows[name].to_pylist() == expected * copies


def test_no_other_row_makes_na_null():
    with pytest.raises(fm.InputError, match="NA may be null"):
        prepare(SALES, Body(b"user_id,count,price,ts\nNA,NA,1,2025-01-01", "text/csv"))
