"""Tables that are read in place by the tasks of a backfill on Ray."""

import subprocess

import pyarrow.parquet as pq
import pytest

from tests.support.lakehouse import Delta, Iceberg, rows
from tests.support.servers import FULMEN

pytestmark = pytest.mark.ray

DEFINITIONS = """
import fulmen as fm

user = fm.request({"user": int}).user
for name in ("delta", "iceberg"):
    orders = fm.events(name, {"id": int, "user": int}, time="ts", keys=["user"], path=f"lake/{name}")
    fm.feature(lambda: orders.lookup(user=user).sum("id"), name=f"in_{name}")
"""


def test_workers_leave_out_deleted_rows(make_project):
    root = make_project(DEFINITIONS).settings.root
    for table in (Delta(root / "lake/delta", enableDeletionVectors="true"), Iceberg(root / "lake/iceberg")):
        table.append(rows(1, 2))
        table.append(rows(4, 8, 16))
        table.mark_deleted(1)
    arguments = ["backfill", "lake/delta", "--time", "ts", "--out", "out.parquet", "--draft", "--ray"]
    done = subprocess.run([*FULMEN, *arguments], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = pq.read_table(root / "out.parquet")
    assert result["in_delta"].to_pylist() == result["in_iceberg"].to_pylist() == [0, 1, 3, 7]
