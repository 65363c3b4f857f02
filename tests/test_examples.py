"""Creating the examples, the ads example, and the demo."""

import os
import subprocess

import pandas as pd
import pytest

import fulmen as fm
from fulmen.cli.demo_steps import require_agreement
from fulmen.platform.examples import TRAINING_ROWS, create_project
from tests.servers import FULMEN, PATIENCE


def test_the_ads_example_releases_cleanly_and_counts_right(tmp_path):
    files = create_project(tmp_path, "ads")
    project = fm.Project(tmp_path)
    for source, paths in files.items():
        project.ingest(source, paths)
    assert project.release().rejected == {}
    events = pd.read_parquet(files["ad_events"][0])
    for row in project.backfill(pd.read_parquet(tmp_path / TRAINING_ROWS).tail(20), time="ts").to_pylist():
        before = events[(events.user_id == row["user_id"]) & (events.ts < row["ts"])]
        week = list(before[before.ts >= row["ts"] - pd.Timedelta(days=7)].action)
        category = list(before[before.category == row["category"]].action)
        assert row["ctr_7d"] == pytest.approx(week.count("click") / week.count("impression"))
        assert row["category_ctr_30d"] == pytest.approx(
            (category.count("click") + 1) / (category.count("impression") + 20)
        )


def test_an_example_overwrites_nothing(tmp_path):
    (tmp_path / "fulmen.toml").write_text("port = 1")
    with pytest.raises(fm.InputError, match="already exists"):
        create_project(tmp_path, "ads")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("fulmen.toml", "port = 1")]


def test_an_unknown_example_gets_a_suggestion(tmp_path):
    with pytest.raises(fm.NotFoundError, match='Did you mean "flights"'):
        create_project(tmp_path, "flight")


def test_the_demo_runs_through_and_keeps_out_of_the_users_stores(tmp_path):
    environment = os.environ | {"FULMEN_DATA_DIR": str(tmp_path / "mine"), "TMPDIR": str(tmp_path)}
    demo = subprocess.run([*FULMEN, "demo"], capture_output=True, text=True, timeout=2 * PATIENCE, env=environment)
    assert (demo.returncode, demo.stderr) == (0, "")
    assert "24 released, 1 rejected" in demo.stdout
    assert 'Did you mean "delay"?' in demo.stdout
    assert "336,776 flights by 24 features" in demo.stdout
    assert "agree on all 4,800 values" in demo.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("served", [{"a": 1.000001}, {"a": None}, {"a": True}, {}])
def test_the_demo_fails_on_any_difference(served):
    require_agreement([{"a": 1 + 1e-12}], [{"a": 1.0}])
    with pytest.raises(fm.FulmenError, match="a of flight 1 was served as"):
        require_agreement([served], [{"a": 1.0}])
