import shutil

import pytest

import fulmen as fm
from tests.support.kafka import Broker, with_streams

DEFINITIONS = """
import fulmen as fm

clicks = fm.events("clicks", {"user": int, "n": int, "page": str}, time="ts", keys=["user"])
payments = fm.events(
    "payments", {"id": int, "user": int, "amount": float, "op": str},
    time="ts", keys=["user"], id="id", updated_at="changed_at", deleted=("op", "d"),
)
accounts = fm.table("accounts", {"user": int, "limit": float}, key="user", time="changed_at")
plans = fm.table("plans", {"user": int, "plan": str}, key="user")
user = fm.request({"user": int}).user

fm.feature(lambda: clicks.lookup(user=user).count(), name="count")
fm.feature(lambda: clicks.lookup(user=user).sum("n"), name="total")
fm.feature(lambda: payments.lookup(user=user).sum("amount"), name="paid")
fm.feature(lambda: accounts.lookup(user=user).limit, name="limit")
fm.feature(lambda: plans.lookup(user=user).plan, name="plan")
"""


@pytest.fixture(scope="package")
def broker():
    with Broker() as broker:
        yield broker


@pytest.fixture(scope="package")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    (root / "features").mkdir()
    (root / "features" / "all.py").write_text(DEFINITIONS)
    assert not fm.Project(root).release().rejected
    # The registry is enough, and running the definitions would cost each test a process.
    shutil.rmtree(root / "features")
    return root


@pytest.fixture
def topic(broker):
    return broker.topic()


@pytest.fixture
def bare(released, tmp_path):
    """A released project with no stream."""
    return fm.Project(shutil.copytree(released, tmp_path / "project"))


@pytest.fixture
def project(bare, topic):
    return with_streams(bare, clicks=topic)


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr("fulmen.jobs.consume.BATCH_SECONDS", 0.02)
    monkeypatch.setattr("fulmen.jobs.consume.DESCRIBE_SECONDS", 0.1)
    monkeypatch.setattr("fulmen.jobs.consume.RETRY_SECONDS", (0.02, 0.1))
