"""JSON, Avro and Debezium's envelope."""

import json
from base64 import b64encode
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fulmen as fm
from fulmen.operators.types import DType, to_micros
from fulmen.platform.ingest import pipeline
from fulmen.platform.source import Source
from fulmen.platform.stream_settings import StreamSettings
from fulmen.platform.streams.decoding import Decoder
from fulmen.platform.streams.messages import MessageReader
from tests.support.kafka import SchemaRegistry, consuming, logged, stream_of, with_streams
from tests.support.servers import wait_until

COLUMNS = {"user": DType.INT, "price": DType.FLOAT, "page": DType.STR, "ok": DType.BOOL, "born": DType.DATETIME}
EVENTS = Source("events", "events", COLUMNS, "ts", (("user",),))
KAFKA_TIME = 1_700_000_000_123
DEBEZIUM = 'format = "debezium"'


def day(number):
    return datetime(2025, 3, number, tzinfo=UTC)


def read(messages, source=EVENTS, **stream):
    """For each message its row, or why it is bad."""
    stream = StreamSettings(url="kafka://host/topic", **stream)
    values = [value if isinstance(value, bytes) else json.dumps(value).encode() for value in messages]
    reader = MessageReader(source, is_debezium=stream.format == "debezium")
    batch, causes = reader.read(Decoder(stream).decode(values), lambda _: KAFKA_TIME)
    rows = iter([row for part in batch.parts if len(part.rows) for row in part.rows.to_pylist()])
    return [causes[place] if place in causes else next(rows) for place in range(len(values))]


TIMES = ["2025-03-01", "2025-03-01T10:00:00+02:00", "2025-03-01 10:00", "03/04/2025", "13/04/2025", "1712011200"]
TIMES += [1712011200, 1712011200123, 1712011200.5, 20250301, 0, None, "", "soon"]
FIELDS = {
    "user": [1, 2**63, 2**70, "7", "1,234", "0x10", 1.0, 1.5, True, None, [1]],
    "price": [1, 2.5, "1.234", "2,5", "1,234", "NA", float("nan"), False, None, {}],
    "page": ["a", "", "NA", "\ud800", 3, None],
    "ok": [True, 0, 2, "yes", "T", "maybe", None],
    "ts": TIMES,
    "born": TIMES,
    "User": [5],
    "USER": [6],
    "other": ["x"],
}
RECORDS = st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in FIELDS.items()})
PIECES = [b'{"user": 1}{"user": 2}', b'{"user": 1, "other":', b'{"a": 1}}', b'{\n"user": 3\n}', b"", b"[]", b"[" * 5000]


@settings(max_examples=120)
@given(st.lists(RECORDS.map(lambda record: {"user": 1} | record) | RECORDS | st.sampled_from(PIECES), max_size=4))
def test_a_message_means_the_same_in_any_batch(messages):
    alone = [read([message])[0] for message in messages]
    # Columns of this length are converted by Arrow, and single values by Python.
    assert read(messages * 20) == alone * 20


@pytest.mark.parametrize("column", ["user", "price", "page", "ok", "ts"])
def test_a_value_means_the_same_beside_any_other(column):
    messages = [{"user": 1, column: value} for value in FIELDS[column]]
    alone = [read([message])[0] for message in messages]
    for first in range(len(messages)):
        for second in range(first + 1):
            assert read([messages[first], messages[second]] * 9) == [alone[first], alone[second]] * 9


def test_what_producers_of_json_write():
    messages = [b'\xef\xbb\xbf{"user": 1}', b'{"user": 2, "price": NaN}', b'\0\0\0\0\x07{"user": 3}', {"USER": "4"}]
    assert [row["user"] for row in read(messages)] == [1, 2, 3, 4]
    assert "schema_registry_url" in read([b"\0\0\0\0\x07\x02"])[0]
    assert "time is missing" in read([{"user": 1, "ts": None}])[0]
    assert 'lacks the column "page"' in read([{"user": 1}], replace(EVENTS, id="page"))[0]
    assert read([{"page": "a"}], replace(EVENTS, keys=(("page",), ("user",))))[0]["page"] == "a"


def test_a_value_that_meets_a_fault_stops_no_other(monkeypatch):
    read_column = pipeline.read_column

    def faulty(column, *arguments):
        return 1 / 0 if isinstance(column, list) and 13 in column else read_column(column, *arguments)

    monkeypatch.setattr(pipeline, "read_column", faulty)
    rows = read([{"user": user} for user in range(20)])
    assert "ZeroDivisionError" in rows.pop(13)
    assert [row["user"] for row in rows] == [*range(13), *range(14, 20)]


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": name, "type": kind} for name, kind in fields.items()]}


@pytest.fixture
def registry():
    with SchemaRegistry() as registry:
        yield registry


def test_avro(registry):
    decimal = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 3}
    first = registry.register(1, record("Event", user="long", ts={"type": "long", "logicalType": "timestamp-millis"}))
    registry.register(2, {"type": "enum", "name": "Page", "symbols": ["home"]})
    second = registry.register(3, record("Newer", user="long", price=["null", decimal], page="Page"), references=[2])
    registry.entries["/schemas/ids/4"] = {"schemaType": "PROTOBUF", "schema": ""}
    good = [first({"user": 1, "ts": day(1)}), second({"user": 2, "price": Decimal("1.234"), "page": "home"})]
    bad = {
        good[0][:-2]: "not Avro of schema 1",
        good[0] + b"\0": "left over",
        b"{}": "zero byte",
        b"\0\0\0\0\x04": "is PROTOBUF",
        b"\0\0\0\0\x09": "schema 9 is not in the schema registry",
    }
    rows = read([*good, *bad] * 2, format="avro", schema_registry_url=registry.url)
    assert [(row["user"], row["price"], row["page"], to_micros(row["ts"])) for row in rows[:2]] == [
        (1, None, None, to_micros(day(1))),
        (2, 1.234, "home", KAFKA_TIME * 1000),
    ]
    assert all(words in cause for words, cause in zip(bad.values(), rows[2:], strict=False))
    assert len(registry.asked) == len(set(registry.asked))


def test_a_registry_that_fails_is_no_bad_message(bare, topic, registry, monkeypatch, tmp_path):
    encode = registry.register(1, record("Click", user="long", n="string"))
    topic.send(encode({"user": 1, "n": "1"}), encode({"user": 1, "n": "two"}), b"\0\0\0\0\x02\x02\x06")
    registry.login = "Basic " + b64encode(b"me:hush/hush").decode()
    url = registry.url.replace("://", "://me:${REGISTRY_PASSWORD}@")
    project = with_streams(bare, clicks=(topic, f'format = "avro"\nschema_registry_url = "{url}"'))
    monkeypatch.setenv("REGISTRY_PASSWORD", "hush")
    with pytest.raises(fm.InputError, match="status 401") as refusal:
        project.consume(until_idle=True)
    assert "hush" not in str(refusal.value)

    monkeypatch.setenv("REGISTRY_PASSWORD", "hush/hush")
    registry.status = 503
    with consuming(project):
        wait_until(lambda: "Waiting for the schema registry" in (stream_of(project)["error"] or ""))
        assert (stream_of(project)["lag"], stream_of(project)["rejected"]) == (3, 0)
        registry.status = None
        wait_until(lambda: stream_of(project)["messages"] == 3)
    registry.register(2, record("Later", user="long", n="long"))
    project.write_rejects("clicks", file := tmp_path / "bad.jsonl")
    file.write_text(file.read_text().replace('"n": "two"', '"n": 2'))
    assert project.load_rejects("clicks", file).loaded == 2
    assert logged(project, "clicks", "n") == [1, 2, 3]


def change(op, at, before=None, after=None):
    milliseconds = to_micros(day(at)) // 1000
    return {"op": op, "before": before, "after": after, "source": {"ts_ms": milliseconds}, "ts_ms": milliseconds + 5000}


def by_day(project, feature, days, user=1):
    """At noon, having checked that a backfill gives the same."""
    times, engine = [day(number).replace(hour=12) for number in days], project.engine()
    served = [engine.get({"user": user}, at=at, features=[feature]).to_dict()[feature] for at in times]
    assert (
        project.backfill([{"user": user, "ts": at} for at in times], features=[feature])[feature].to_pylist() == served
    )
    return served


def test_changes_of_events(bare, topic):
    project = with_streams(bare, payments=(topic, DEBEZIUM))
    first, second = ({"id": id, "user": 1, "amount": 1000, "ts": "2025-03-01T00:00:00Z"} for id in (1, 2))
    corrected = first | {"amount": 10, "changed_at": "2025-03-03T00:00:00Z"}
    topic.send(
        change("r", 1, after=first),
        change("c", 2, after=second | {"changed_at": None}),
        change("u", 4, first, corrected),
        change("d", 5, corrected),
        None,
        # PostgreSQL sends only the primary key, and makes up the columns that cannot be null.
        change("d", 6, {"id": 2, "user": 0, "amount": 0, "ts": 0, "changed_at": 0}),
        {"schema": None, "payload": None},
    )
    report = project.consume(until_idle=True).streams["payments"]
    assert (report.messages, report.rows, report.rejected) == (7, 5, 0)
    assert by_day(project, "paid", range(1, 7)) == [1000, 2000, 1010, 1010, 1000, 0]
    assert logged(project, "payments", "op") == list("rcudd")


def test_changes_of_tables(bare, broker, topic):
    untimed = broker.topic()
    project = with_streams(bare, accounts=(topic, DEBEZIUM), plans=(untimed, DEBEZIUM))
    ahead = {"user": 1, "limit": 3, "changed_at": "2025-03-07T00:00:00Z"}
    topic.send(
        change("c", 2, after={"user": 1, "limit": 1}),
        change("d", 3, {"user": 1}),
        change("d", 4, {"user": "one"}),
        change("c", 4, after={"user": 1, "limit": 2}),
        change("u", 5, after=ahead),
        change("d", 6, ahead),
    )
    plans = [change("r", 1, after={"user": user, "plan": "free", "__deleted": True}) for user in (1, 2)]
    untimed.send(*plans, change("d", 2, {"user": 2}), change("u", 2, after={"user": 1, "plan": "paid"}))
    assert [report.rejected for report in project.consume(until_idle=True).streams.values()] == [1, 0]
    assert by_day(project, "limit", [1, 2, 3, 4, 7]) == [None, 1, None, 2, None]
    engine = project.engine()
    assert [engine.get({"user": user}, features=["plan"]).to_dict()["plan"] for user in (1, 2)] == ["paid", None]


def test_a_flattened_delete_is_one(bare, topic):
    project = with_streams(bare, accounts=topic)
    row = {"user": 1, "limit": 5, "changed_at": "2025-03-01T00:00:00Z"}
    topic.send(row | {"__deleted": "false"}, row | {"__deleted": "true"}, timestamp=to_micros(day(3)) // 1000)
    project.consume(until_idle=True)
    assert by_day(project, "limit", [2, 3]) == [5, None]


@pytest.mark.parametrize("added", [{}, {"__deleted": "false"}])
def test_a_flattened_update_whose_large_value_was_left_out_is_set_aside(added):
    row, placeholder = {"user": 1, "ts": "2025-03-01T00:00:00Z"} | added, "__debezium_unavailable_value"
    whole, lacking = read([row | {"page": "a", "undeclared": placeholder}, row | {"Page": placeholder}], EVENTS)
    assert whole["page"] == "a"
    assert 'left out the value of "Page"' in lacking


def test_changes_that_a_source_cannot_hold_are_set_aside():
    row, versions = {"user": 1, "page": "a"}, replace(EVENTS, id="page", updated_at="born")
    deletable = replace(versions, deleted=("ok", False))
    for source, message, cause in [
        (EVENTS, change("u", 1, row, row), "an update, which events cannot hold"),
        (versions, change("d", 1, row), "a delete, which events cannot hold"),
        (deletable, change("d", 1, {"user": 1}), 'a delete with no "page"'),
        (deletable, change("d", 1), 'no row in "before"'),
        (deletable, change("t", 1), "truncates"),
        (deletable, change("u", 1, after=row | {"page": "__debezium_unavailable_value"}), "REPLICA IDENTITY FULL"),
        (EVENTS, row, "not a change event"),
        (EVENTS, {"schema": 3, "payload": change("c", 1, after=row)}, "its schema"),
    ]:
        assert cause in read([message], source, format="debezium")[0]


@pytest.mark.parametrize("milliseconds", [0, 10**18, None])
def test_a_change_with_no_time_in_the_database_takes_the_connectors(milliseconds):
    message = change("r", 1, after={"user": 1}) | {"source": {"ts_ms": milliseconds}}
    assert read([message], replace(EVENTS, kind="table"), format="debezium")[0]["ts"] == day(1).replace(second=5)


BORN = datetime(1965, 2, 3, tzinfo=UTC)
LOGICAL_TYPES = [
    ("io.debezium.time.Date", "born", -1793, BORN),
    ("org.apache.kafka.connect.data.Date", "born", -1793, BORN),
    ("io.debezium.time.Timestamp", "born", to_micros(BORN) // 1000, BORN),
    ("org.apache.kafka.connect.data.Timestamp", "born", 5000, datetime(1970, 1, 1, 0, 0, 5, tzinfo=UTC)),
    ("io.debezium.time.MicroTimestamp", "born", to_micros(BORN), BORN),
    ("io.debezium.time.NanoTimestamp", "born", to_micros(BORN) * 1000, BORN),
    ("io.debezium.time.ZonedTimestamp", "born", "1965-02-03T01:00:00+01:00", BORN),
    ("org.apache.kafka.connect.data.Decimal", "price", "+y4=", -12.34),
    ("org.apache.kafka.connect.data.Decimal", "price", 12.34, 12.34),
    ("org.apache.kafka.connect.data.Decimal", "user", "ZA==", 1),
    ("io.debezium.data.VariableScaleDecimal", "price", {"scale": 3, "value": "BNI="}, 1.234),
]


@pytest.mark.parametrize(("name", "column", "value", "expected"), LOGICAL_TYPES)
def test_logical_types_in_json(name, column, value, expected):
    fields = [
        {"field": column, "name": name, "parameters": {"scale": "2"}},
        {"field": "ends", "name": "io.debezium.time.MicroTimestamp"},
    ]
    schema = {"type": "struct", "fields": [{"field": image, "fields": fields} for image in ("before", "after")]}
    payload = change("c", 1, after={"user": 1, "ends": 9223372036825200000, column: value})
    assert read([{"schema": schema, "payload": payload}], format="debezium")[0][column] == expected


def test_times_with_no_schema():
    values = [-1793, to_micros(day(1)) // 1000, to_micros(day(1))]
    rows = read([change("c", 1, after={"user": 1, "born": value}) for value in values], format="debezium")
    assert [row["born"] for row in rows] == [BORN, day(1), day(1)]


def test_changes_in_avro(registry):
    variable = record("VariableScaleDecimal", scale="int", value="bytes")
    variable |= {"namespace": "io.debezium.data", "connect.name": "io.debezium.data.VariableScaleDecimal"}
    born = ["null", {"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}]
    value = record("Value", user="long", born=born, tax=variable, price="io.debezium.data.VariableScaleDecimal")
    source = record("Source", ts_ms="long")
    encode = registry.register(
        1, record("Envelope", before=["null", value], after=["null", "Value"], source=source, op="string")
    )
    amount = {"scale": 1, "value": b"\x19"}
    message = encode(change("c", 2, after={"user": 1, "born": to_micros(BORN), "tax": amount, "price": amount}))
    table = replace(EVENTS, kind="table")
    (row,) = read([message], table, format="debezium", schema_registry_url=registry.url)
    assert (row["born"], row["price"], row["ts"]) == (BORN, 2.5, day(2))
