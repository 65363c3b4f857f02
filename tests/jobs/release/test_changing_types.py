"""A field is free once nothing live reads it, and a column's type while its source has no rows."""

import pytest

import fulmen as fm
from fulmen.platform.registry.replicas import GateFailure
from fulmen.platform.stores import Stores
from fulmen.serve.ingest import PostedBatch, store_batches
from tests.support.api import served
from tests.support.queues import ROWS, SPEND, features, model, write

AT = "2024-02-01"
POSTED = b'[{"user": 1, "price": 2.5, "ts": "2024-01-01"}]'
SUM, MEAN = 'mine.sum("price")', 'mine.mean("price")'


def define(project, *, price="int", user="int", scope="request", model=None, **features):
    lines = [
        "import fulmen as fm",
        f'events = fm.events("events", {{"user": {user}, "price": {price}}}, time="ts", keys=["user"])',
        f'fields = fm.{scope}({{"user": {user}}})',
        "mine = events.lookup(user=fields.user)",
        *(f'fm.feature(lambda: {body}, name="{name}")' for name, body in features.items()),
        f'fm.model("ranker", {model})' if model else "",
    ]
    (project.settings.root / "features" / "a.py").write_text("\n".join(lines))
    return project


@pytest.fixture
def project(make_project):
    return make_project({"a.py": ""})


def rows(*prices, user=1):
    return [{"user": user, "price": price, "ts": "2024-01-01"} for price in prices]


def values(project, user=1):
    """Served and backfilled alike."""
    result = project.engine().get({"user": user}, at=AT)
    (row,) = project.backfill([{"user": user, "ts": AT}]).select(result.names).to_pylist()
    assert (result.errors, result.to_dict()) == ({}, row)
    return row


def test_a_field_is_free_once_no_live_feature_or_pin_reads_it(project):
    define(project, echo="fields.user", model=["echo@1"]).release()
    assert define(project, echo="fm.lit(0)", model=["echo@1"]).release().released == ["echo"]
    report = define(project, user="str", text="fields.user", model=["echo@1"]).release("text")
    assert "it is already int" in report.rejected["text"]

    assert define(project, model=["echo"]).release().released == ["ranker"]
    define(project, user="str", scope="candidate", text="fields.user")
    assert project.check("text").released == project.release("text").released == ["text"]
    assert project.engine().get({}, [{"user": "a"}]).to_dict() == {"echo": 0, "text": ["a"]}

    # Nothing brings the old reading back beside the new one.
    old = 'echo@1 reads "user" as a request field of type int'
    with pytest.raises(fm.InputError, match=old):
        project.rollback("echo")
    with pytest.raises(fm.InputError, match=old):
        project.rollback("ranker")
    define(project, user="str", scope="candidate", model=["text", "echo@1"])
    assert old in project.check("ranker").rejected["ranker"]
    assert old in project.release("ranker").rejected["ranker"]

    # A rollback takes a free field back.
    project.retire("text")
    assert project.rollback("echo").released == ["echo"]
    assert (
        "already a request field"
        in define(project, user="str", scope="candidate", new="fields.user").release().rejected["new"]
    )


def test_force_changes_a_field_and_a_key_with_all_that_read_them(project):
    define(project, spend=SUM, count="mine.count()", model=["count"]).release()
    define(project, user="str", spend=SUM, count="mine.count()", model=["count"])
    assert "--sync" in project.release().rejected["spend"]
    assert "spend" in project.release("spend", force=True).rejected
    assert project.check(force=True).released == project.release(force=True).released == ["count", "spend"]
    project.ingest("events", rows(2, 3, user="a"))
    assert values(project, "a") == {"count": 2, "spend": 5}
    assert project.doctor().problems == []


def test_a_sync_changes_a_field_under_a_models_checks_or_changes_nothing(project):
    def declared(dtype, **bodies):
        fields = f'import fulmen as fm\nrequest = fm.request({{"user": int, "price": {dtype}}})\n'
        text = features(**bodies).replace('request = fm.request({"user": int})', "")
        write(project, a=fields + text + model("ranker", ["more"]))

    declared("int", more=f"{SPEND} + request.price", spare="request.price")
    project.release()
    project.ingest("events", ROWS)
    declared("float", more=f"{SPEND} + request.price * 100", half="request.price / 2")
    for report in (project.check(sync=True), project.release(sync=True)):
        assert "its distribution shifts" in report.rejected["more"]
        assert all("and more is rejected" in report.rejected[name] for name in ("half", "spare"))
    assert project.engine().get({"user": 2, "price": 1}).to_dict() == {"more": 3.0, "spare": 1}

    declared("list[int]", more=f"{SPEND} + request.price.sum()")
    assert "cannot be cast" in project.check(sync=True).warnings["more"]

    declared("float", more=f"{SPEND} + request.price", half="request.price / 2")
    report = project.release(sync=True)
    assert (report.released, report.retired) == (["half", "more"], ["spare"])
    assert project.engine().get({"user": 2, "price": 0.5}).to_dict() == {"more": 2.5, "half": 0.25}


def test_models_that_move_drop_unpin_and_arrive_follow_a_fields_new_scope(project):
    def declared(field, models, **bodies):
        text = f"import fulmen as fm\nad = fm.{field}\n" + features(spend=SPEND, echo="ad.price", **bodies)
        write(project, a=text + "".join(model(name, listed) for name, listed in models.items()))

    declared(
        'request({"price": int})', {"moves": ["old"], "drops": ["echo", "spend"], "pins": ["echo@1"]}, old="ad.price"
    )
    project.release()
    models = {"moves": ["new"], "drops": ["spend"], "pins": ["echo"], "fresh": ["new"]}
    declared('candidate({"price": float})', models, new="ad.price")
    for report in (project.check(sync=True), project.release(sync=True)):
        assert (report.released, report.retired) == (sorted([*models, "echo", "new"]), ["old"])
    assert project.engine().get({}, [{"price": 0.5}], model="pins").to_dict() == {"echo": [0.5]}
    assert project.rollback(release=report.release).rejected == {}
    assert project.engine().get({"price": 1}, model="moves").to_dict() == {"old": 1}


def test_a_column_changes_with_its_readers_while_there_are_no_rows(project):
    define(project, spend=SUM, mean=MEAN, count="mine.count()", model=["mean"]).release()
    batch = project.ingest("events", rows(2, 3)).batch
    stale = project.engine()
    with served(project, request_log_share=1) as server:
        server.post("/v1/features", json={"request": {"user": 1}, "at": AT}).raise_for_status()
        define(project, price="float", spend=SUM, mean=MEAN, count="mine.count()", model=["mean"])
        assert "while the source has rows" in project.release().rejected["spend"]

        project.undo("events", batch)
        with pytest.raises(fm.DefinitionError, match=r"a release can change the type.*mean.*spend"):
            project.ingest("events", rows(2.5))
        assert "mean" in project.release("spend").rejected["spend"]
        checked, report = project.check(), project.release()
        assert checked.released == report.released == ["mean", "spend"]
        assert report.redefined == {"events": 'Its column "price" changes from int to float.'}

        server.post("/v1/sources/events/rows", json=rows(2.5, 3)).raise_for_status()
        answer = server.post("/v1/features", json={"request": {"user": 1}, "at": AT}).json()
        assert answer["features"] == values(project) == {"count": 2, "mean": 2.75, "spend": 5.5}

    assert 'reads "price" of events as int, not float' in stale.get({"user": 1}, at=AT).errors["spend"]
    assert "as int, not float" in project.engine().get({"user": 1}, at=AT, features=["spend@1"]).errors["spend@1"]
    with pytest.raises(fm.InputError, match='spend@1 reads "price" of events as int, and it is now float'):
        project.rollback("spend")
    verified = project.verify()
    assert (verified.features["spend"].mismatches, verified.features["spend"].unverifiable) == (0, 1)
    assert project.doctor().problems == []


def test_an_ingest_takes_a_new_type_that_nothing_reads(project, tmp_path):
    (file := tmp_path / "rows.csv").write_text("user,price,ts\n1,007,2024-01-01\n")
    project.undo("events", define(project).ingest("events", file).batch)
    assert define(project, price="str", last='mine.last("price")').ingest("events", file).rows == 1
    project.release()
    assert values(project) == {"last": "007"}

    stale = project.engine()
    project.retire("last")
    project.drop("events")
    assert define(project, price="float", last='mine.last("price")').release().released == ["last"]
    project.ingest("events", file)
    assert values(project) == {"last": 7.0}
    assert 'reads "price" of events as str, not float' in stale.get({"user": 1}, at=AT).errors["last"]


def test_a_column_keeps_its_type_if_a_reader_cannot_follow(project):
    define(project, spend=SUM, mean=MEAN, model=["spend"]).release()
    define(project, price="float", spend=SUM, mean=MEAN, model=["spend"])
    for report in (project.check(), project.release()):
        assert (report.released, report.redefined) == ([], {})
        assert "its type would change from int to float" in report.rejected["spend"]
        assert "brings all that read it up to date: spend" in report.rejected["mean"]
    assert project.doctor().problems == []

    define(project, price="float", total=SUM, mean=MEAN, model=["total"])
    report = project.release(sync=True)
    assert (report.released, report.retired) == (["mean", "ranker", "total"], ["spend"])
    project.ingest("events", rows(2.5))
    assert values(project) == {"mean": 2.5, "total": 2.5}


def test_a_source_takes_no_rows_while_a_live_feature_reads_a_former_type(project, start_replica):
    define(project, spend=SUM).release()
    replica = start_replica(project, lambda engine, changed: GateFailure("it is slow"))
    assert list(define(project, price="float", spend=SUM).release().rejected) == ["spend"]
    cause = '"price" is now float, and its former type is still read by spend'
    with pytest.raises(fm.StorageError, match=cause):
        project.ingest("events", rows(2.5))
    (outcome,) = store_batches(Stores(project.settings), [PostedBatch("events", POSTED, "application/json", None)])
    assert (outcome.status, cause in str(outcome)) == (503, True)
    assert values(project) == {"spend": 0}
    assert project.doctor().problems == ['Release or retire spend: defined when "price" of events had another type.']

    replica.gate = lambda engine, changed: None
    assert define(project, spend=SUM).release().sources == ["events"]
    project.ingest("events", rows(2))
    assert values(project) == {"spend": 2}


def test_a_new_type_brings_back_no_erased_or_replaced_rows(project, tmp_path):
    (file := tmp_path / "rows.csv").write_text("user,price,ts\n1,7,2024-01-01\n")
    define(project).ingest("events", file)
    project.erase("events", user=2)
    file.write_text("user,price,ts\n")
    emptying = project.ingest("events", file, replace=True)
    assert "were erased" in define(project, user="str").release().rejected["features/a.py"]
    assert define(project, price="float").release().sources == ["events"]
    with pytest.raises(fm.InputError, match='the type of "price" has changed since'):
        project.undo("events", emptying.batch)
