"""Changes and bad messages that are easily lost, misread or left behind."""

import json
from dataclasses import replace

import pytest

import fulmen as fm
from fulmen.operators.types import DType, list_of
from tests.streams.test_formats import DEBEZIUM, EVENTS, by_day, change, day, read
from tests.support.kafka import stream_of, with_streams

UNAVAILABLE = "__debezium_unavailable_value"
ORDERS = """
import fulmen as fm

orders = fm.events("orders", {"id": int, "user": int, "n": int}, time="ts", keys=["user"], id="id")
fm.feature(lambda: orders.lookup(user=fm.request({"user": int}).user).count(), name="count")
"""


def set_aside(project, source, folder):
    project.write_rejects(source, path := folder / "rejects.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("made_up", [None, 0, "1970-01-01T00:00:00Z"])
def test_a_delete_ends_an_update_of_the_same_millisecond(bare, broker, topic, made_up):
    table = broker.topic()
    project = with_streams(bare, payments=(topic, DEBEZIUM), accounts=(table, DEBEZIUM))
    own = {"changed_at": day(2).replace(microsecond=456).isoformat()}
    payment = {"id": 1, "user": 1, "amount": 5, "ts": "2025-03-01"}
    topic.send(change("u", 2, after=payment | own), change("d", 2, {"id": 1, "changed_at": made_up}))
    table.send(change("u", 2, after={"user": 1, "limit": 5} | own), change("d", 2, {"user": 1, "changed_at": made_up}))
    project.consume(until_idle=True)
    assert by_day(project, "paid", [2]) == [0]
    assert by_day(project, "limit", [2]) == [None]


def test_a_row_with_no_time_of_its_own_comes_back_in_the_millisecond_of_its_delete(bare, topic):
    project = with_streams(bare, accounts=(topic, DEBEZIUM))
    row = {"user": 1, "limit": 5}
    topic.send(change("c", 2, after=row), change("d", 2, {"user": 1}), change("c", 2, after=row))
    project.consume(until_idle=True)
    assert by_day(project, "limit", [2]) == [5]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("tags", [UNAVAILABLE]),
        ("ids", list(UNAVAILABLE.encode())),
        ("props.page", UNAVAILABLE),
        ("props.page", {UNAVAILABLE: UNAVAILABLE}),
        ("props.page", json.dumps({UNAVAILABLE: UNAVAILABLE}, separators=(",", ":"))),
    ],
)
def test_no_placeholder_for_a_large_value_is_stored(column, value):
    lists = {"tags": list_of(DType.STR), "ids": list_of(DType.INT)}
    source = replace(EVENTS, columns={"user": DType.INT, "props.page": DType.STR} | lists)
    title = column.partition(".")[0]
    messages = [change("c", 1, after={"user": 1, name: value}) for name in (title, "undeclared")]
    cause, row = read(messages, source, format="debezium")
    assert f'left out the value of "{title}"' in cause
    assert row["user"] == 1


@pytest.mark.parametrize("count", [9223372036825200000, -9223372036832400000])
def test_an_infinite_timestamp_is_null(count):
    (row,) = read([change("c", 1, after={"user": 1, "born": count})], format="debezium")
    assert (row["user"], row["born"]) == (1, None)


def test_a_long_number_keeps_its_digits_to_be_mended(project, topic, tmp_path):
    topic.send({"user": 1, "page": 12345678901234567890123})
    project.consume(until_idle=True)
    assert set_aside(project, "clicks", tmp_path)[0]["value"] == {"user": 1, "page": 12345678901234567890123}


def test_a_deep_message_fails_neither_an_erase_nor_the_file_of_rejects(project, topic, tmp_path):
    topic.send(*(b'{"user": 5, "n": %b}' % (b"[" * depth + b"]" * depth) for depth in range(900, 1030, 5)))
    project.consume(until_idle=True)
    project.erase("clicks", user=4711)
    assert len(set_aside(project, "clicks", tmp_path)) == 26


def test_an_erase_reaches_the_versions_that_have_only_an_events_id(bare, topic, tmp_path):
    project = with_streams(bare, payments=topic)
    topic.send({"id": 7, "user": 4711}, {"id": 7, "amount": 1}, {"id": 8, "amount": 7}, b'{"id": 8, "amount": 7')
    project.consume(until_idle=True)
    project.erase("payments", user=4711)
    assert [line["offset"] for line in set_aside(project, "payments", tmp_path)] == [2, 3]


def test_an_erase_leaves_no_copy_of_a_message_that_moved_between_pages(project, topic):
    for turn in range(4):
        users = [(turn + number * number) % 7 for number in range(300)]
        topic.send(
            *({"user": user, "n": "x", "page": f"<{user}>" * (3 + place % 41)} for place, user in enumerate(users))
        )
    project.consume(until_idle=True)
    for user in range(6):
        project.erase("clicks", user=user)
        files = [path for path in project.settings.data_dir.rglob("*") if path.is_file()]
        assert [path for path in files if f"<{user}><{user}>".encode() in path.read_bytes()] == []
    assert stream_of(project)["set_aside"] > 0


def test_a_message_with_other_values_under_a_known_id_is_reported(tmp_path, topic, caplog):
    (tmp_path / "features").mkdir()
    (tmp_path / "features" / "all.py").write_text(ORDERS)
    fm.Project(tmp_path).release()
    project = with_streams(fm.Project(tmp_path), orders=topic)
    topic.send(*({"id": 1, "user": 1, "n": n, "ts": "2025-03-01"} for n in (1, 1, 5)))
    report = project.consume(until_idle=True).streams["orders"]
    assert (report.messages, report.rows, report.differing_ids) == (3, 1, 1)
    assert "declare orders with updated_at" in caplog.text


def test_a_parent_that_is_no_object_is_bad_beside_a_message_with_the_flat_field():
    source = replace(EVENTS, columns={"user": DType.INT, "props.price": DType.FLOAT})
    values = [{"props": 4}, {"props.price": 1}, {"props": {"price": 2}}, {"props.price": 3, "props": 4}]
    messages = [{"user": 1} | fields for fields in values]
    assert read(messages, source) == [read([message], source)[0] for message in messages]
