"""Backfill on a cluster of two nodes, and as a job of its own."""

import os
import subprocess
import threading
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.platform.eventlog.append import BatchPart
from fulmen.platform.examples import TRAINING_ROWS, create_project
from fulmen.platform.ingest.coerce import read_column
from fulmen.platform.stores import Stores
from tests.e2e.test_flights import assert_equals_sql
from tests.support.servers import FULMEN, wait_until
from tests.support.two_nodes import two_nodes

pytestmark = pytest.mark.ray

WITH_A_UDF = """
import fulmen as fm
from sources import departures, flight

@fm.udf(returns=int)
def doubled(values):
    import pyarrow.compute as pc
    return pc.multiply(values, 2)

fm.feature(lambda: doubled(departures.lookup(tailnum=flight.tailnum).within("7d").count()), name="twice")
"""
FEATURE = "plane_departures_7d"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("flights")
    files, project = create_project(root, "flights"), fm.Project(root)
    assert project.release().rejected == {}
    # Into the log alone: a backfill reads no online store, and filling one takes most of the time.
    stores = Stores(project.settings)
    with stores.registry.read() as registry:
        sources = registry.sources()
    for name, paths in files.items():
        given, types = pq.read_table(paths), sources[name].input_columns
        typed = pa.table({column: read_column(given[column], dtype) for column, dtype in types.items()})
        stores.log.append(sources[name], [BatchPart(typed)])
    (root / "features" / "draft.py").write_text(WITH_A_UDF)
    return project


@pytest.fixture(scope="module")
def rows(project):
    flights = pq.read_table(project.settings.root / TRAINING_ROWS)
    rows = flights.take(np.random.default_rng(2).choice(len(flights), 200))
    pq.write_table(rows, project.settings.root / "rows.parquet")
    return rows


@pytest.fixture(scope="module")
def expected(project, rows):
    return project.backfill(rows, features=[FEATURE], ray=False)


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as cluster:
        yield cluster


def command(project, out, *options, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "FULMEN_"))}
    arguments = ["backfill", "rows.parquet", "--time", "ts", "--out", out, "-f", FEATURE, *options]
    done = subprocess.run(
        [*FULMEN, *arguments], cwd=project.settings.root, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def _from_a_dataset(cluster, root, rows):
    import ray.data

    dataset = ray.data.from_arrow([rows[:70], rows[70:71], rows[71:]])
    result = fm.Project(root).backfill(dataset, features=[FEATURE, "twice"], draft=True, ray=True)
    return type(result).__name__, pa.concat_tables(ray.get(result.to_arrow_refs()))


def test_a_dataset_goes_in_and_comes_out_in_order_and_udfs_run_in_tasks(cluster, project, rows, expected):
    kind, table = cluster.call(_from_a_dataset, project.settings.root, rows)
    assert "Dataset" in kind
    assert table.drop_columns("twice") == expected
    assert table["twice"].to_pylist() == [2 * count for count in expected[FEATURE].to_pylist()]


def _with_every_cpu_taken(cluster, root, rows, out):
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group

    taken = placement_group([{"CPU": 1}] * 2)
    wait_until(lambda: not ray.available_resources().get("CPU"))
    os.environ["FULMEN_BACKFILL_LOCAL_VALUES"] = "1000"
    try:
        return fm.Project(root).write_backfill(rows, out, features=[FEATURE]).on_ray
    finally:
        del os.environ["FULMEN_BACKFILL_LOCAL_VALUES"]
        remove_placement_group(taken)


def test_a_large_job_goes_to_the_cluster_and_ends_though_others_hold_every_cpu(
    cluster, project, rows, expected, tmp_path
):
    assert cluster.call(_with_every_cpu_taken, project.settings.root, rows, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet") == expected


def _losing_a_node(cluster, root, rows):
    (node,), killed, ended = cluster.worker_nodes, [], threading.Event()
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)

    def kill_in_a_task():
        while not killed and not ended.wait(0.002):
            for worker in raylet.children():
                with suppress(psutil.NoSuchProcess):
                    if "fulmen backfill" in " ".join(worker.cmdline()):
                        worker.kill()
                        killed.append(worker.pid)
        cluster.remove_node(node)

    def watch(progress):
        if progress.total and progress.rows > progress.total / 20 and not killer.ident:
            killer.start()

    killer = threading.Thread(target=kill_in_a_task)
    try:
        return fm.Project(root).backfill(rows, ray=True, progress=watch), killed
    finally:
        ended.set()


def test_the_flights_equal_sql_though_a_worker_and_its_node_are_killed_in_mid_run(cluster, project, rows, tmp_path):
    table, killed = cluster.call(_losing_a_node, project.settings.root, rows)
    assert killed
    assert_equals_sql(table, tmp_path)
    assert not list((project.settings.data_dir / "scratch").iterdir())


def test_with_no_cluster_a_job_outlives_its_command_on_a_ray_of_its_own(project, expected, tmp_path):
    out, home = tmp_path / "out.parquet", tmp_path / "home"
    home.mkdir()
    assert command(project, out, "--submit", "--no-wait", HOME=str(home)).startswith("Submitted.")
    (log,) = (project.settings.data_dir / "jobs").glob("*.log")
    wait_until(lambda: '["result"' in log.read_text() or "rror" in log.read_text())
    assert '"on_ray": true' in log.read_text()
    assert pq.read_table(out) == expected
    assert not (home / ".ray").exists()


CORRECTED = """
import fulmen as fm

orders = fm.events("orders", {"id": int, "user": int}, "ts", ["user"], id="id", updated_at="changed")
fm.feature(lambda: orders.lookup(user=fm.request({"user": int}).user).count(), name="orders")
"""


def _in_small_tasks(cluster, root, rows):
    project = fm.Project(root)
    project.settings = project.settings.model_copy(update={"backfill_megabytes": 1})
    return project.backfill(rows, ray=True)["orders"].to_pylist()


def test_versions_that_move_between_keys_are_resolved_across_tasks(cluster, make_project):
    project, ids = make_project(CORRECTED), np.arange(900)
    assert project.release().rejected == {}
    for user, moved, day in [(3, ids[:100], "05"), (1, ids, "01"), (2, ids[:600], "03")]:
        version = {"user": user, "ts": "2025-01-01", "changed": f"2025-01-{day}"}
        project.ingest("orders", [version | {"id": id} for id in moved.tolist()])
    rows = [{"user": user, "ts": f"2025-01-{day}"} for day in ("02", "04", "06") for user in (1, 2, 3)]
    assert cluster.call(_in_small_tasks, project.settings.root, rows) == [900, 0, 0, 300, 600, 0, 300, 500, 100]
