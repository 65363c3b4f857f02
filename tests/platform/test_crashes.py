"""What the scenes of tests/support/crashes.py come to."""

import json
import os
import subprocess
import sys
from collections import ChainMap
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    command = [sys.executable, "-m", "tests.support.crashes", tmp_path_factory.mktemp("crashes")]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True)
    return ChainMap(*map(json.loads, done.stdout.splitlines()))


def test_a_forked_child_reads_and_ingests(outcomes):
    assert outcomes["ingest_in_a_child"] == [1, 2]


def test_a_forked_child_keeps_its_snapshot_after_its_parent_has_ended(outcomes):
    assert outcomes["outlive_the_parent"]


def test_threads_read_whole_batches_while_two_processes_grow_the_map(outcomes):
    assert outcomes["grow_the_map"] == [11] * 8


def test_a_full_disk_loses_doubles_and_tears_nothing_wherever_it_strikes(outcomes):
    assert outcomes["fill_disk"].keys() == {"event log", "manifest", "online store"}


def test_a_correction_killed_after_any_write_shows_every_event_once_in_one_version(outcomes):
    outcome = outcomes["kill_a_correction_at_each_write"]
    assert outcome["kills"] > 4
    assert outcome["faults"] == []


def test_an_undo_that_is_killed_reaches_the_log_and_then_the_online_store_whole(outcomes):
    assert outcomes["kill_an_undo_at_each_write"] == [["before", "before"], ["after", "before"], ["after", "after"]]


def test_a_hundred_kills_among_three_writers_lose_double_and_tear_nothing(outcomes):
    assert outcomes["kill_writers"]["acknowledged"] > outcomes["kill_writers"]["kills"] == 100
