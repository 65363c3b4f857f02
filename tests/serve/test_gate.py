"""The gate, on a replica's engines and without a server."""

from fulmen.platform.registry.replicas import GateRules
from fulmen.platform.stores import Stores
from fulmen.serve.canary import judge
from fulmen.serve.schemas import Query
from tests.support.queues import features, ship

FRAGILE = """
amount = fm.request({"amount": float}).amount
@fm.udf(returns=float)
def fragile(values):
    import os
    if max(values.to_pylist()) > 1000: os._exit(3)
    return values
"""


def calling(**bodies):
    return features() + FRAGILE + features(**bodies).removeprefix(features())


def test_a_feature_that_crashes_a_live_udf_fails_the_gate_and_harms_no_other(make_project):
    project = make_project({"a.py": calling(live="fragile(amount)")})
    project.release()
    stores = Stores(project.settings)
    old = stores.engine()
    ship(project, b=calling(bad="fragile(amount * 1000)", good="fragile(fragile(amount))"))
    new, queries = stores.engine(None, old), [Query(request={"amount": 5.0})] * 5

    failure = judge(old, new, queries, ["bad"], GateRules.of(project.settings))
    assert failure.guilty == ("bad",)
    assert "crashed" in failure.cause
    assert "good" not in judge(old, new, queries, ["bad", "good"], GateRules.of(project.settings)).guilty
    assert old.get({"amount": 5.0}).to_dict() == {"live": 5.0}
