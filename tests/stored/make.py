"""Stores the project in today's format: python -m tests.stored.make"""

import json
import shutil
import tempfile
from contextlib import chdir
from datetime import UTC, datetime, timedelta
from pathlib import Path

import fulmen as fm
from fulmen.platform.eventlog.manifest import LOG_FORMAT
from tests.support.api import served
from tests.support.kafka import Broker, with_streams
from tests.support.onnx_files import linear, save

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

#: From format 2 on, an archive has a second project in this folder.
CHANGING = "changing"
CHANGING_DEFINITIONS = """\
import fulmen as fm

columns = {"id": int, "card": int, "shop": str, "props.amount": float, "tags": list[str], "gone": bool}
payments = fm.events("payments", columns, time="ts", keys=["card"], id="id", updated_at="changed", deleted="gone")
shops = fm.table("shops", {"shop": str, "tier": int}, key="shop")
mine = payments.lookup(card=fm.request({"card": int}).card)

fm.feature(lambda: mine.sum("props.amount"), name="spent")
fm.feature(lambda: mine.last("tags"), name="tags")
fm.feature(lambda: mine.tail(2).sum(shops.lookup(shop=payments.shop).tier), name="tiers")
fm.model("risk", ["spent", "tiers"], onnx="m.onnx")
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
    """It has merged and fresh files, tails, ids, repeats, a receipt, a purge, an erasure and a replaced version."""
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
    project.ingest("orders", [order(1000, user=2), order(1002, user=4)])


def day(number):
    return (START + timedelta(days=number)).isoformat()


def payment(number, amount, changed=None, **more):
    """One a day, of card 1 unless told otherwise."""
    row = {"id": number, "card": 1, "shop": "ab"[number % 2], "props": {"amount": amount}, "tags": [f"t{number}"]}
    return row | {"ts": day(number), "changed": day(changed or number)} | more


#: A row for a backfill after each day on which card 1 changes, with what `spent`, `tags` and `tiers` are then.
HISTORY = {
    0.5: (1000.0, ["t0"], 1),
    1.5: (1002.0, ["t1"], 3),
    2.5: (12.0, ["t1"], 3),
    3.5: (10.0, ["t0"], 1),
    4.5: (14.0, ["t4"], 10),
    5.5: (22.0, ["t5"], 5),
}
ROWS = [{"card": 1, "ts": day(number)} for number in HISTORY]


def make_changing(root):
    """It has versions, snapshots, loads, an undo, an erasure, batches that are written ahead, a stream's offsets and a
    bad message, an ONNX file, a lock, a logged request and a backfill."""
    definitions = root / "features" / "features.py"
    definitions.parent.mkdir(parents=True)
    definitions.write_text(CHANGING_DEFINITIONS)
    project = fm.Project(root)
    save(project, linear(1, 100))
    # The log keeps the names of files as they are given, and the archive should hold no absolute path.
    with chdir(root):
        for number, text in [(-1, "a,1\nb,2"), (4, "a,5")]:
            Path("shops.csv").write_text(f"shop,tier\n{text}\n")
            project.ingest("shops", "shops.csv", snapshot=True, as_of=day(number))
        Path("payments.jsonl").write_text(f"{json.dumps(payment(0, 1000))}\n{json.dumps(payment(1, 2))}\n")
        project.ingest("payments", "payments.jsonl")
    project.ingest("payments", [payment(0, 10, 2), payment(1, 2, 3, gone=True), payment(9, 1, card=2)])
    project.undo("payments", project.ingest("payments", [payment(2, 64)]).batch)
    project.erase("payments", card=2)
    assert not project.release().rejected
    project.lock()
    with Broker() as broker:
        topic = broker.topic("payments")
        topic.send(payment(4, 4), payment(6, "many"))
        with_streams(project, payments=topic).consume(until_idle=True)
    (root / "fulmen.toml").unlink()
    with served(project, request_log_share=1) as client:
        client.post("/v1/sources/payments/rows", json=[payment(5, 8)]).raise_for_status()
        client.post("/v1/features", json={"request": {"card": 1}, "at": day(7)}).raise_for_status()
    project.write_backfill(ROWS, root / "training.parquet")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder))
        make_changing(Path(folder, CHANGING))
        print(shutil.make_archive(Path(__file__).with_name(f"format-{LOG_FORMAT}"), "zip", folder))
