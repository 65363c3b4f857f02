import json
import logging
import pickle
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import fulmen as fm
from fulmen.masking import masked, masked_url
from fulmen.platform.settings import load_settings
from fulmen.serve.logs import LogFormatter


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at redis://:hunter2@cache:6379/0, and", "at redis://:***@cache:6379/0, and"),
        ("postgresql://me:h@un/t?e#r2@db/fulmen", "postgresql://me:***@db/fulmen"),
        ("postgresql://me:1234/5@db/fulmen", "postgresql://me:***@db/fulmen"),
        ('"postgresql://db/f?sslmode=require&password=hunter2".', '"postgresql://db/f?sslmode=require&password=***".'),
        ("s3://bucket/log?Secret_Key=a/b+c&region=x", "s3://bucket/log?Secret_Key=***&region=x"),
        ("redis://cache:1/0?password=hun@ter2&db=1", "redis://cache:***&db=1"),
        ("redis://a:x@one and rediss://b:y@two", "redis://a:***@one and rediss://b:***@two"),
        ("rediss+sentinel://hunter2@a:1,b:2/main", "rediss+sentinel://***@a:1,b:2/main"),
        ("redis+sentinel://a/main?sentinel_password=hunter2", "redis+sentinel://a/main?sentinel_password=***"),
        ("redis://hunter2@a:1 or rediss+cluster://hunter2@b", "redis://***@a:1 or rediss+cluster://***@b"),
        ("host=db password='hunter 2' user=me", "host=db password=*** user=me"),
        ("sent fulmen_" + "a1" * 32, "sent fulmen_***"),
    ],
)
def test_secrets_are_hidden(text, shown):
    assert masked(text) == masked(shown) == shown


@pytest.mark.parametrize(
    "text", ["http://host:8000/v1/models/ranker@4", "postgresql://me@db:5432/f", "redis://[::1]:6379", "file:///a:b@c"]
)
def test_other_urls_stay_as_they_are(text):
    assert masked(text) == text


@given(st.text(":@/?#&=%'\" a1", max_size=8), st.text(":@/?#&=%'\" a1", max_size=8), st.sampled_from(["redis://", ""]))
@example("", "://", "")
def test_no_spelling_of_a_password_shows(before, after, scheme):
    assert "SECRET" not in masked_url(f"{scheme}me:x{before}SECRET{after}@host:1/0")


def test_errors_hide_them():
    error = pickle.loads(pickle.dumps(fm.StorageError("redis://:hunter2@cache is down")))
    assert str(error) == "redis://:***@cache is down"


def test_settings_hide_them(tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_REGISTRY_URL", "postgresql://me:hunter2@db/f")
    settings = load_settings(tmp_path)
    assert settings.registry_url == "postgresql://me:hunter2@db/f"
    assert "me:***@db" in repr(settings)
    assert "hunter2" not in f"{settings!r} {settings}"
    (tmp_path / "fulmen.toml").write_text('online_url = ["redis://:hunter2@cache"]\ntoken_hashes = ["hunter2"]')
    with pytest.raises(fm.InputError, match=r"(?s)online_url.*token_hashes") as raised:
        load_settings(tmp_path)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("as_json", [False, True])
def test_logs_hide_them_in_tracebacks_and_fields_too(as_json):
    url = "redis://:" + "hunter2@cache"
    try:
        raise OSError(url)
    except OSError:
        record = logging.LogRecord("fulmen.x", logging.ERROR, "", 0, "%s is down\nforged", (url,), sys.exc_info())
    record.fields = {"cause": url + "\nforged"}
    line = LogFormatter("one", as_json=as_json).format(record)
    assert line.count("redis://:***@cache") == 3
    assert "hunter2" not in line
    assert "\nforged" not in line
    assert not as_json or json.loads(line)["replica"] == "one"
