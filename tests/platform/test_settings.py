import pickle

import pytest

import fulmen as fm
from fulmen.platform.settings import load_settings


def test_every_setting_has_a_default_and_nothing_is_created(tmp_path):
    settings = load_settings(tmp_path)
    assert (settings.host, settings.port, settings.replicas, settings.ray_address) == ("127.0.0.1", 8000, 1, None)
    assert settings.data_dir == tmp_path / ".fulmen"
    assert pickle.loads(pickle.dumps(settings)) == settings
    assert list(tmp_path.iterdir()) == []


def test_a_variable_overrides_the_file(tmp_path, monkeypatch):
    (tmp_path / "fulmen.toml").write_text('port = 9000\nreplicas = 3\ndata_dir = "state"')
    monkeypatch.setenv("FULMEN_PORT", "9001")
    monkeypatch.setenv("HOST", "not-ours")
    settings = load_settings(tmp_path)
    assert (settings.port, settings.replicas, settings.host) == (9001, 3, "127.0.0.1")
    assert settings.data_dir == tmp_path / "state"


def test_what_kubernetes_sets_for_a_service_named_fulmen_is_ignored(tmp_path, monkeypatch):
    for name in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT", "PORT_8000_TCP", "PORT_80_TCP_PORT"):
        monkeypatch.setenv(f"FULMEN_{name}", "tcp://127.0.0.1:80")
    assert load_settings(tmp_path).port == 8000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", 'no setting "prot". Did you mean "port"'),
        ('root = "/"', 'no setting "root"'),
        ('port = "eighty"', "fulmen.toml: port cannot be 'eighty'"),
        ("port = 70000", "port cannot be 70000"),
        ("replicas = true", "replicas cannot be True"),
        ("max_rows = true", "max_rows cannot be True"),
        ("load_timeout = 0", "load_timeout cannot be 0"),
        ('data_dir = ""', "data_dir cannot be '': it has to name a folder"),
        ('data_dir = " "', "data_dir cannot be ' ': it has to name a folder"),
        ("port = ", "fulmen.toml cannot be read.*line 1|fulmen.toml cannot be read.*end of document"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "fulmen.toml").write_text(text)
    with pytest.raises(fm.InputError, match=message):
        load_settings(tmp_path)


@pytest.mark.parametrize(
    ("variable", "message"), [("FULMEN_PORT", "FULMEN_PORT cannot be 'x'"), ("FULMEN_REPLICA", "mean FULMEN_REPLICAS")]
)
def test_a_bad_variable_is_named(tmp_path, monkeypatch, variable, message):
    monkeypatch.setenv(variable, "x")
    with pytest.raises(fm.InputError, match=message):
        load_settings(tmp_path)
