"""What becomes of the features from before a source had versions."""

import textwrap

import pytest

import fulmen as fm

BEFORE = """
    import fulmen as fm

    payments = fm.events("payments", {"id": str, "card": int, "amount": int}, time="ts", keys=["card"], id="id")
    own = payments.lookup(card=fm.request({"card": int}).card)

    @fm.udf(returns=int)
    def broken(count):
        raise ValueError("broken")

    fm.feature(lambda: own.sum("amount"), name="paid")
    fm.feature(lambda: own.count(), name="count")
"""
AFTER = BEFORE.replace('id="id"', 'id="id", updated_at="changed"').replace("own.count()", "broken(own.count())")


def test_a_feature_from_before_updated_at_is_not_ready_and_never_counts_every_version(make_project):
    project, payment = make_project(BEFORE), {"id": "p", "card": 1, "ts": "2025-03-01"}
    project.ingest("payments", [payment | {"amount": 1000}])
    assert not project.release().rejected
    held = project.engine()
    (project.settings.root / "features" / "features.py").write_text(textwrap.dedent(AFTER))
    assert list(project.release(force=True).rejected) == ["count"]
    project.ingest("payments", [payment | {"amount": 10, "changed": "2025-03-02"}])

    assert list(held.get({"card": 1}).errors) == ["count", "paid"]
    result = project.engine().get({"card": 1})
    assert result.to_dict() == {"count": None, "paid": 10}
    assert "updated_at" in result.errors["count"]
    rows = [{"card": 1, "ts": "2025-03-05"}]
    assert project.backfill(rows, strict=False).select(["count", "paid"]).to_pylist() == [{"count": None, "paid": 10}]
    with pytest.raises(fm.NotReadyError, match="updated_at"):
        project.backfill(rows)
