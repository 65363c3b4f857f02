"""Stores the project in today's format: python -m tests.stored.make"""

import shutil
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import fulmen as fm
from fulmen.platform.eventlog.manifest import LOG_FORMAT

DEFINITIONS = """\
import fulmen as fm

columns = {"order": str, "user": int, "shop": str, "amount": float, "paid": bool, "taste": fm.vector(2)}
orders = fm.events("orders", columns, time="ts", keys=["user", ("shop", "user")], id="order", retention="30d")
visits = fm.events("visits", {"user": int}, time="ts", keys=["user"], available_at=fm.INGESTED)
shops = fm.table("shops", {"shop": str, "city": str}, key="shop")
request = fm.request({"user": int, "shop": str})
own = orders.lookup(user=request.user)

fm.feature(lambda: own.count(), name="orders")
fm.feature(lambda: own.where(paid=True).within("7d").sum("amount"), name="paid_7d")
fm.feature(lambda: own.last("taste"), name="taste")
fm.feature(lambda: orders.lookup(user=request.user, shop=request.shop).last("order"), name="last_here")
fm.feature(lambda: orders.all().count(), name="all_orders")
fm.feature(lambda: visits.lookup(user=request.user).count(), name="visits")
fm.feature(lambda: shops.lookup(shop=request.shop).city, name="city")
fm.model("ranker", features=["orders", "paid_7d"])
"""

START = datetime(2025, 1, 1, tzinfo=UTC)
RECEIPT = "the first batch"


def order(number, user=1):
    """One an hour."""
    row = {"order": f"order {number}", "user": user, "shop": ["north", "süd", None][number % 3]}
    return row | {
        "amount": number / 2,
        "paid": number % 2 == 0,
        "taste": [number, 1],
        "ts": START + timedelta(hours=number),
    }


def make(root):
    """It has merged and fresh files, chunks and tails, ids, a receipt, a purge, an erasure and a replaced version."""
    definitions = root / "features" / "features.py"
    definitions.parent.mkdir(parents=True)
    definitions.write_text(DEFINITIONS.replace('"7d"', '"3d"'))
    project = fm.Project(root)
    project.ingest("orders", [order(number) for number in range(1000)], idempotency_key=RECEIPT)
    project.ingest("orders", [order(1000, user=2), order(1001, user=3)])
    project.ingest("visits", [{"user": 1, "ts": START}])
    project.ingest("shops", [{"shop": "süd", "city": "Graz"}])
    assert not project.release().rejected
    definitions.write_text(DEFINITIONS)
    assert project.release(accept=True).released == ["paid_7d"]
    project.compact()
    project.erase("orders", user=3)
    project.ingest("orders", [order(1002)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder))
        print(shutil.make_archive(Path(__file__).with_name(f"format-{LOG_FORMAT}"), "zip", folder))
