import json
import pickle

import pytest

import fulmen as fm
from fulmen.platform.settings import load_settings
from tests.support.kafka import with_streams

URL = 'url = "kafka://one:9092,two:9092/payments.v1"\n'


def load(folder, table):
    (folder / "fulmen.toml").write_text(f"[streams.payments]\n{table}")
    return load_settings(folder)


def test_a_stream(tmp_path, monkeypatch):
    settings = load(tmp_path, URL + 'options = { sasl.password = "hush", "check.crcs" = true, "fetch.min.bytes" = 2 }')
    stream = settings.streams["payments"]
    assert (stream.address(), stream.format) == (("one:9092,two:9092", "payments.v1"), "json")
    assert stream.options == {"sasl.password": "hush", "check.crcs": "true", "fetch.min.bytes": "2"}
    assert "hush" not in f"{settings!r} {settings} {stream}"
    monkeypatch.setenv("FULMEN_STREAMS", json.dumps({"clicks": {"url": "kafka://${BROKERS}/clicks"}}))
    monkeypatch.setenv("BROKERS", "three")
    assert load_settings(tmp_path).streams["clicks"].address() == ("three", "clicks")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('url = "kafka://me:hush@one/payments"', "streams.payments.url: it has to be kafka://HOST:PORT/TOPIC"),
        ('url = "kafka://one:9092"', "kafka://HOST:PORT/TOPIC"),
        ('options = { "sasl.password" = "hush" }', "streams.payments.url: Field required"),
        (URL + 'option = { "sasl.password" = "hush" }', 'Did you mean "options"?'),
        (URL + 'options = { "sasl.password" = ["hush"] }', "streams.payments.options.sasl.password"),
        (URL + 'options = { "auto.offset.reset" = "latest" }', "Fulmen sets auto.offset.reset itself"),
        (URL + 'format = "avro"', "needs a schema_registry_url"),
        (URL + 'format = "protobuf"', "'json', 'avro' or 'debezium'"),
    ],
)
def test_a_bad_stream(tmp_path, table, cause):
    with pytest.raises(fm.InputError) as refusal:
        load(tmp_path, table)
    assert cause in str(refusal.value)
    assert "hush" not in str(refusal.value)


def test_a_secret_from_the_environment_shows_nowhere(bare, topic, monkeypatch, fulmen, caplog):
    project = with_streams(bare, clicks=(topic, 'options = { "security.protocol" = "${KAFKA_SECRET}" }'))
    with pytest.raises(fm.InputError, match="variable KAFKA_SECRET, which is not set"):
        project.consume(until_idle=True)
    monkeypatch.setenv("KAFKA_SECRET", "hush-hush")
    outputs = [fulmen("--project", project.settings.root, command) for command in ("consume", "status", "doctor")]
    assert all('Invalid value "***"' in out + err for _, out, err in outputs)
    assert "hush" not in f"{outputs} {caplog.text} {pickle.dumps(fm.Project(project.settings.root))}"
    assert b"hush" not in (project.settings.data_dir / "log" / "manifest.sqlite").read_bytes()
    monkeypatch.setenv("KAFKA_SECRET", "plaintext")
    topic.send({"user": 1})
    assert project.consume(until_idle=True).streams["clicks"].rows == 1
