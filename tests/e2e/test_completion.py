"""Shell completion, through the protocol that bash speaks."""

import pytest
from typer.testing import CliRunner

from fulmen.cli.app import app
from tests.support.api import new_project


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    project = new_project(tmp_path_factory)
    (project.settings.root / "features" / "model.py").write_text('import fulmen as fm\nfm.model("top", ["total"])')
    assert project.release("features/model.py").released == ["top"]
    return project.settings.root


def complete(line):
    words = {"_FULMEN_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    run = CliRunner().invoke(app, prog_name="fulmen", env=words)
    assert run.exit_code == 0, run.exception
    return run.output.split()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("rol", ["rollback"]),
        ("release --for", ["--force"]),
        ("explain to", ["total"]),
        ("history to", ["top", "total"]),
        ("get --model ", ["top"]),
        ("get -f count,item_d", ["count,item_double"]),
        ("ingest ", ["events", "orders"]),
    ],
)
def test_commands_options_and_live_names(root, typed, offered):
    assert complete(f"fulmen --project {root} {typed}") == offered


def test_the_current_folder_is_the_project_and_any_other_offers_nothing(root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    assert complete("fulmen retire me") == ["mean"]
    monkeypatch.chdir(tmp_path)
    assert complete("fulmen retire ") == []
    assert list(tmp_path.iterdir()) == []
