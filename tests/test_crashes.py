import json
import subprocess
import sys
from pathlib import Path


def run(kind, folder):
    command = [sys.executable, "-m", "tests.crashes", kind, folder]
    return json.loads(subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout)


def test_a_hundred_kills_among_three_writers_lose_double_and_tear_nothing(tmp_path):
    outcome = run("kills", tmp_path)
    assert outcome["acknowledged"] > outcome["kills"] == 100


def test_a_full_disk_loses_doubles_and_tears_nothing_wherever_it_strikes(tmp_path):
    assert run("full", tmp_path).keys() == {"event log", "manifest", "online store"}
