"""What a page takes for granted: a project, and the files that it names."""

import gzip
import shutil
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

import fulmen as fm
from tests.manual.pages import ROOT, blocks
from tests.manual.reader import Reader
from tests.support.api import served
from tests.support.kafka import Broker

#: These begin in an empty folder. All others begin in the quick start's project, as it is after its first release.
_FROM_NOTHING = {"README", "examples", "features", "from-feast", "quickstart", "udfs"}

_EVENT_COLUMNS = "user_id,action,category,ts\n"


def begin_quick_start(folder):
    """Makes that project by following the page, and gives its folder."""
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as leaving:
        monkeypatch.chdir(folder)
        reader = Reader(monkeypatch, leaving)
        for block in blocks(ROOT / "docs/quickstart.md"):
            if "fulmen serve" in block.text:
                return Path.cwd()
            reader.follow(block)
    raise AssertionError("The quick start no longer serves.")


def _rows():
    times = pd.to_datetime(["2025-03-02", "2025-03-03", "2025-03-05"], utc=True)
    return pd.DataFrame({"user_id": 7, "category": ["cars", "toys", "cars"], "ts": times, "clicked": [1, 0, 1]})


def _readme(reader):
    Path("events.csv").write_text(_EVENT_COLUMNS + "7,click,cars,2025-03-01\n7,click,toys,2025-03-02\n")
    _rows().to_parquet("rows.parquet")


def _backfill(reader):
    Path("features/more.py").write_text(
        "import fulmen as fm\n"
        "from sources import clicks, request\n"
        'payments = fm.events("payments", {"user_id": int, "cents": int}, time="ts", keys=["user_id"])\n'
        'fm.feature(lambda: payments.lookup(user_id=request.user_id).sum("cents"), name="spend_total")\n'
        'fm.label(lambda: clicks.after("1h").count() > 0, name="clicked_1h")\n'
        'fm.model("ranker", ["ctr_7d", "clicks_7d"])\n'
    )
    project = fm.Project(".")
    assert not project.release().rejected
    project.ingest("payments", [{"user_id": 7, "cents": 2**62, "ts": "2025-03-02T12:00Z"}] * 2)
    reader.names["rows"] = _rows()
    _rows().to_parquet("rows.parquet")


def few_ads(monkeypatch):
    monkeypatch.setattr("fulmen.platform.examples.ads._IMPRESSIONS", 2000)
    monkeypatch.setattr("fulmen.platform.examples.ads._USERS", 20)


def _from_feast(reader):
    stats = {"shop_id": [1], "refund_rate": [0.25], "event_timestamp": [datetime(2025, 3, 1, tzinfo=UTC)]}
    pd.DataFrame(stats).to_parquet("shop_stats.parquet")
    reader.names["project"] = fm.Project(".")


def _input(reader):
    Path("features/orders.py").write_text(
        'import fulmen as fm\norders = fm.events("orders", {"user_id": int}, time="ts", keys=["user_id"])\n'
    )
    Path("monday.csv").write_text(_EVENT_COLUMNS + "7,click,cars,2025-03-10\n")
    pd.read_csv("monday.csv").assign(ts="2025-03-11").to_parquet("tuesday.parquet")
    Path("export.csv.gz").write_bytes(gzip.compress(b"user_id,ts\n7,03/04/2025 10:00\nseven,03/04/2025 11:00\n"))
    Path("clicks.csv").write_text(_EVENT_COLUMNS + "7,click,cars,2025-03-10\n" * 4 + "7.5,click,cars,2025-03-10\n")
    reader.names["data"] = [{"user_id": 7, "ts": "05/04/2025 10:00"}]


def _models(reader):
    Path("data").mkdir()
    _rows().to_parquet("data/holdout.parquet")
    reader.names["rows"] = _rows()


def _changed_ctr(reader):
    definitions = Path("features/ctr.py")
    definitions.write_text(definitions.read_text().replace("clicks_7d() /", "(clicks_7d() + 1) /"))


def _serving(reader):
    reader.serve(fm.Project(".").settings)


def _streams(reader):
    broker = reader.leaving.enter_context(Broker())
    broker.topic("ad-events")
    reader.monkeypatch.setenv("KAFKA_BROKERS", broker.address)


def _flights(reader):
    shutil.copytree(ROOT / "configs/flights/features", "features", dirs_exist_ok=True)


def _logged_requests(reader):
    with served(fm.Project("."), request_log_share=1) as server:
        for days in (0, 10):
            at = datetime.now(UTC) - timedelta(days=days)
            server.post("/v1/features", json={"request": {"user_id": 7}, "at": at.isoformat()}).raise_for_status()


_SCENES = {
    "README": _readme,
    "backfill": _backfill,
    "client": _serving,
    "examples": lambda reader: few_ads(reader.monkeypatch),
    "from-feast": _from_feast,
    "input": _input,
    "models": _models,
    "releasing": _changed_ctr,
    "streams": _streams,
    "testing": _flights,
    "verify": _logged_requests,
}


def set_scene(page, reader, quick_start):
    if page.stem in _FROM_NOTHING:
        Path("features").mkdir()
    else:
        shutil.copytree(quick_start, ".", dirs_exist_ok=True)
        reader.names["project"] = fm.Project(".")
    if page.stem in _SCENES:
        _SCENES[page.stem](reader)
