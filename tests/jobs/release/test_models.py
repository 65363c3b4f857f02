"""Models: their frozen columns, their versions, and the checks that protect them."""

import pyarrow as pa
import pytest

import fulmen as fm
from fulmen.jobs.release.sample import shifts
from fulmen.jobs.release.validate import ValidationLimits
from fulmen.platform.registry.views import describe_feature, describe_model
from fulmen.platform.request_log import RequestLog, Session
from fulmen.platform.stores import Stores
from tests.support.queues import (
    ROWS,
    SPEND,
    WAITING_CHECK,
    features,
    in_background,
    model,
    ship,
    states,
    values,
    wait_until,
    write,
)

HOLDOUT = "user,when,label\n1,2024-02-01,0\n2,2024-02-01,1\n"


@pytest.fixture
def released(make_project):
    """Makes a project with rows and a holdout, and releases all its files."""

    def make(**files):
        project = make_project({f"{name}.py": text for name, text in files.items()})
        (project.settings.root / "holdout.csv").write_text(HOLDOUT)
        assert project.release().rejected == {}
        project.ingest("events", ROWS)
        return project

    return make


def test_a_model_ships_with_its_features_and_its_columns_stay_frozen(released):
    counts = {"n_b": "mine().count() + 1", "n_a": "mine().count()"}
    project = released(a=features(spend=SPEND, **counts), m=model("ranker", ["spend", "n_*", "n_a@1"]))
    first = [("spend", 2.0), ("n_a", 1), ("n_b", 2), ("n_a@1", 1)]
    assert list(values(project, model="ranker").items()) == first

    write(project, b=features(n_0="mine().count() + 5"))
    assert "ranker" in project.release(force=True).unchanged
    assert list(values(project, model="ranker").items()) == first

    assert ship(project, m=model("ranker", ["n_*"])).versions == {"ranker": 2}
    assert list(values(project, model="ranker")) == list(values(project, model="ranker@2")) == ["n_0", "n_a", "n_b"]
    table = project.backfill([{"user": 2, "ts": "2024-02-01"}], model="ranker@1")
    assert list(table.to_pylist()[0].items())[2:] == first

    # Nothing checks `spend` for the first version any more, so that version keeps the `spend` that it had.
    report = ship(project, a=features(spend='mine().last("tag")', n_a="mine().count() + 0"))
    assert report.released == ["n_a", "spend"]
    assert list(values(project, model="ranker@1").items()) == first
    registry = Stores(project.settings).registry
    columns = describe_model(registry, "ranker@1")["columns"]
    assert [(column["version"], column["pinned"]) for column in columns] == [
        (1, True),
        (2, False),
        (1, False),
        (1, True),
    ]
    project.retire("spend")
    project.rollback("ranker")
    assert list(values(project, model="ranker").items()) == first
    assert describe_feature(registry, "n_a")["models"] == ["ranker"]


def test_versions_serve_side_by_side_and_share_their_nodes(released):
    project = released(a=features(spend=f"{SPEND} + 1"))
    ship(project, a=features(spend=f"{SPEND} + 2"))
    assert values(project, features=["spend@2", "spend@1", "spend"]) == {"spend@2": 4.0, "spend@1": 3.0, "spend": 4.0}
    assert project.backfill([{"user": 2, "ts": "2024-02-01"}], features=["spend@1"])["spend@1"].to_pylist() == [3.0]
    engine = project.engine()
    assert engine.plan.select(["spend@1", "spend"]).node_count == engine.plan.select(["spend"]).node_count + 2
    for selection, error, words in [
        ({"features": ["spend@3"]}, fm.NotFoundError, "its last is spend@2"),
        ({"features": ["spent@1"]}, fm.NotFoundError, 'Did you mean "spend"'),
        ({"features": ["spend@x"]}, fm.InputError, "not a name with a version"),
        ({"model": "spend@1"}, fm.NotFoundError, "no model"),
        ({"model": 7}, fm.InputError, "by name"),
        ({"model": "m", "features": ["spend"]}, fm.InputError, "not both"),
    ]:
        with pytest.raises(error, match=words):
            engine.get({"user": 2}, **selection)


def test_a_bad_model_is_rejected_alone(make_project):
    faults = {
        '["spent"]': 'Did you mean "spend"',
        '["nothing_*"]': "matches",
        '["spend@2"]': "no such version",
        '["n_*"]': "n_broken, which is rejected",
        '["overflows"]': "not live",
        '["spend", "spend"]': "twice",
        '"spend"': "ordered list",
        "[]": "empty",
        '["spend"], holdout="nowhere.csv"': "does not exist",
        '["spend"], check=lambda only: True': "two tables",
        '["spend"], max_shift=-1': "max_shift",
    }
    text = features(spend=SPEND, n_fine="mine().count()", n_broken="1 / 0", overflows="request.user * 2**62")
    text += "".join(f'fm.model("m{number}", {arguments})\n' for number, arguments in enumerate(faults))
    project = make_project({"a.py": text + 'fm.model("good", ["spend@1", "n_fine"])'})
    project.ingest("events", ROWS)
    for report in (project.check(), project.release()):
        assert report.released == ["good", "n_fine", "spend"]
        for number, words in enumerate(faults.values()):
            assert words in report.rejected[f"m{number}"]
    assert "name of a feature" in ship(project, a=model("spend", ["n_fine"])).rejected["spend"]


def test_a_models_features_keep_their_type_nulls_and_distribution(released):
    names = ["typed", "nulled", "shifted", "nudged", "lax", "pinned", "unread"]
    project = released(
        a=features(**dict.fromkeys(names, SPEND)),
        m=model("ranker", [*names[:4], "pinned@1"]) + model("easy", ["lax"], max_shift=1e6),
    )
    changed = dict.fromkeys(names, f"{SPEND} * 1000") | {
        "typed": f"{SPEND}.cast(int)",
        "nulled": f"fm.when(request.user % 2 == 0).then({SPEND}).otherwise(None)",
        "nudged": f"{SPEND} + 0.01",
    }
    write(project, a=features(**changed))
    checked, report = project.check(), project.release()
    assert report.released == checked.released == ["lax", "nudged", "pinned", "unread"]
    assert (report.rejected, report.models["easy"]) == (checked.rejected, ["lax"])
    assert "from float to int" in report.rejected["typed"]
    assert "null rate goes from 0% to 50%" in report.rejected["nulled"]
    assert all(words in report.rejected["shifted"] for words in ("distribution", "ranker", "--accept"))
    assert list(values(project, model="ranker").values()) == [2.0, 2.0, 2.0, 2.01, 2.0]

    report = project.release(accept=True, force=True)
    assert (report.released, list(report.rejected)) == (list(report.accepted), ["typed"])
    assert "distribution" in project.history("shifted")["changes"][-1]["accepted"]

    # A model that pins the old version in the same release frees the feature.
    write(project, m=model("ranker", ["typed@1"]))
    assert project.check().released == project.release().released == ["ranker", "typed"]
    assert (values(project, model="ranker"), values(project, model="ranker@1")["typed"]) == ({"typed@1": 2.0}, 2.0)


PAYMENTS = """
import fulmen as fm
payments = fm.events("payments", {{"card": int, "lat": float}}, time="ts", keys=["card"]{options})
homes = fm.table("homes", {{"card": int, "lat": float}}, key="card", time="ts")
request = fm.request({{"card": int, "lat": float}})
mine = payments.lookup(card=request.card)
bodies = {{
    "from_last": (request.lat - mine.last("lat")).abs(),
    "from_home": (request.lat - homes.lookup(card=request.card).lat).abs(),
    "pause": mine.seconds_since_last(),
    "hour": fm.now().dt.hour(),
}}
for name, body in bodies.items():
    fm.feature(lambda: body * {scale}, name=name)
fm.model("fraud", list(bodies))
"""


@pytest.mark.parametrize(
    ("cards", "options"),
    [(4, ""), (24, ""), (24, ", available_at=fm.INGESTED")],
    ids=["histories", "one row for each key", "loaded today"],
)
def test_a_change_of_unit_is_a_shift_though_a_row_is_at_no_distance_from_itself(make_project, cards, options):
    project = make_project({"a.py": PAYMENTS.format(scale=111_000, options=options)})
    rows = [{"card": n % cards, "lat": n * n / 10, "ts": f"2024-01-01T{n:02}:{n * n % 60:02}Z"} for n in range(24)]
    project.ingest("payments", rows)
    project.ingest("homes", rows[:cards])
    assert project.release().rejected == {}

    report = ship(project, a=PAYMENTS.format(scale=111, options=options))
    assert list(report.rejected) == ["from_home", "from_last", "hour", "pause"]
    assert all("distribution shifts" in reason for reason in report.rejected.values())
    assert ship(project, a=PAYMENTS.format(scale=111_001, options=options)).released == list(report.rejected)


UNSTORED_FIELDS = """
import fulmen as fm
from datetime import datetime
payments = fm.events("payments", {{"card": int, "fee": float, "lat": float}}, time="ts", keys=["card"])
request = fm.request({{"card": int, "here": float, "there": float, "due": datetime, "cents": int}})
mine = payments.lookup(card=request.card)
bodies = {{
    "combined": (request.here - mine.last("lat")).abs(),
    "filtered": mine.where(payments.lat < request.here).count(),
    "alone": request.cents,
    "two": (request.here - request.there).abs(),
    "timed": request.due - mine.last("ts"),
}}
for name, body in bodies.items():
    fm.feature(lambda: body * {scale}, name=name)
fm.model("fraud", list(bodies))
"""


def test_a_change_of_unit_is_a_shift_though_no_column_has_the_fields_name(make_project):
    project = make_project({"a.py": UNSTORED_FIELDS.format(scale=111)})
    rows = [{"card": n % 4, "fee": n % 5 - 9, "lat": n * n / 10, "ts": f"2024-01-01T{n:02}:00Z"} for n in range(24)]
    project.ingest("payments", rows)
    assert project.release().rejected == {}

    report = ship(project, a=UNSTORED_FIELDS.format(scale=111_000))
    assert list(report.rejected) == ["alone", "combined", "filtered", "timed", "two"]
    assert all("distribution shifts" in reason for reason in report.rejected.values())
    assert all('"here" from payments.lat' in report.rejected[name] for name in ("combined", "filtered"))

    harmless = ship(project, a=UNSTORED_FIELDS.format(scale=112))
    assert harmless.released == list(report.rejected)
    assert '"cents" from payments.card' in harmless.warnings["alone"]


def test_a_field_that_no_column_gives_is_sampled_from_the_request_log(released):
    def declared(limit):
        # Every stored int is far below both limits.
        return features(capped=f'fm.request({{"cents": int}}).cents.clip(0, {limit})')

    project = released(a=declared(90_000), m=model("ranker", ["capped"]))
    session = Session(1, "plan", "layout", (), None, "ranker", {}, {})
    RequestLog(project.settings).write(session, pa.table({"request.cents": range(0, 90_000, 1000)}))
    assert "distribution shifts" in ship(project, a=declared(900)).rejected["capped"]
    report = ship(project, a=declared(90_001))
    assert (report.released, report.warnings) == (["capped"], {})


def test_shifts_are_measured_on_the_holdout_if_there_is_one(make_project, monkeypatch):
    def declared(scale):
        # No stored column gives this field, and no rows are stored at all.
        return features(amount=f'fm.request({{"cents": int}}).cents * {scale}')

    monkeypatch.setenv("FULMEN_SAMPLE_SIZE", "50")
    project = make_project({"a.py": declared(1), "m.py": model("m", ["amount"], holdout='"holdout.csv"')})
    # Only a sample of the whole file sees anything but zeros.
    lines = [f"{max(0, number - 100)},2024-02-01\n" for number in range(200)]
    (project.settings.root / "holdout.csv").write_text("cents,ts\n" + "".join(lines))
    assert project.release().rejected == {}
    write(project, a=declared(100))
    for report in (project.check(), project.release()):
        assert "on 50 rows of the holdout" in report.rejected["amount"]


def test_a_release_says_when_it_could_not_have_seen_a_shift(released):
    def declared(scale):
        return features(
            rare=f'mine().where(tag="never").count() * {scale}',
            unsampled=f'fm.request({{"taste": fm.vector(2)}}).taste.dot([{scale}, 1])',
            spend=f"{SPEND} + {scale} / 1000",
        )

    with_holdout = model("held", ["unsampled", "spend"], holdout='"holdout.csv"', time='"when"')
    project = released(a=declared(1), m=model("ranker", ["rare", "spend"]) + with_holdout)
    write(project, a=declared(2))
    for report in (project.check(), project.release()):
        assert (report.released, report.accepted) == (["rare", "spend", "unsampled"], {})
        assert list(report.warnings) == ["rare", "unsampled"]
        assert "constant on 40 sampled requests" in report.warnings["rare"]
        assert all(words in report.warnings["unsampled"] for words in ("model held", '"taste"', "stored rows"))
    assert report.warnings["rare"] in project.history("rare")["changes"][-1]["accepted"]


def test_a_models_list_or_map_may_not_turn_empty(released):
    bodies = {"latest": '{}.last_n("price", 3)', "tags": '{}.counts_by("tag")'}
    before, after = (
        features(**{name: body.format(rows) for name, body in bodies.items()})
        for rows in ("mine()", 'mine().where(tag="typo")')
    )
    report = ship(released(a=before, m=model("ranker", list(bodies))), a=after)
    assert all("empty values goes from 0% to 100%" in report.rejected[name] for name in bodies)


CRASHING_UDF = """
@fm.udf(returns=float)
def fragile(values):
    import os
    if max(values.to_pylist()) > 1000: os._exit(3)
    return values
"""


def test_a_feature_that_crashes_a_udf_decides_nothing_for_the_others_that_call_it(released):
    def calling(**bodies):
        return features() + CRASHING_UDF + features(**bodies).removeprefix(features())

    project = released(a=calling(read=f"fragile({SPEND})"), m=model("ranker", ["read"]))
    changed = calling(bad=f"fragile({SPEND} * 1000)", good=f"fragile(fragile({SPEND}))", read=f"fragile({SPEND}) * 9")
    report = ship(project, a=changed)
    assert report.released == ["good"]
    assert "crashed" in report.rejected["bad"]
    assert "distribution" in report.rejected["read"]


def test_a_model_that_pins_the_coming_version_still_checks_the_change(released):
    project = released(a=features(spend=SPEND), m=model("ranker", ["spend"]))
    write(project, a=features(spend=f"{SPEND} * 1000"), m=model("ranker", ["spend@2"]))
    checked, report = project.check(), project.release()
    assert (checked.rejected, list(report.rejected)) == (report.rejected, ["ranker", "spend"])
    assert project.check(accept=True).released == project.release(accept=True).released == ["ranker", "spend"]


@pytest.mark.parametrize(
    ("old", "new", "has_shifted"),
    [
        ([0.0] * 97 + [1.0] * 3, [0.0] * 97 + [1000.0] * 3, True),
        ([0.0] * 50 + [1.0] * 50, [0.001] * 50 + [1.001] * 50, False),
        ([5, 5], [5, 5], False),
        ([5, 5], [50, 50], True),
        ([1e308, -1e308], [1e308, -1e308], False),
        ([True, False], [True, True], True),
        (["a", "b"], ["b", "a"], False),
        (["a", "b"], ["A", "B"], True),
        ([[1.0, 2.0], []], [[100.0], [200.0]], True),
        ([[1.0], [2.0]], [[], []], True),
        ([[1.0], [2.0], []], [[], [2.0], [1.0]], False),
    ],
)
def test_what_counts_as_a_shift(old, new, has_shifted):
    assert bool(list(shifts(pa.array(old), pa.array(new), [ValidationLimits("m", 0.1, 0.25)]))) == has_shifted


CHECK = """
import os, time
from limits import MOST
def check(old, new):
    assert old.column_names == new.column_names == ["user", "when", "label", *"abcdefg"]
    assert old["label"].to_pylist() == [0, 1]
    changed = next(name for name in "abcdefg" if old[name] != new[name])
    if changed == "c": raise ValueError("no good")
    if changed == "d": os._exit(3)
    if changed == "e": time.sleep(600)
    if changed == "f": return 0.4
    return sum(new[name][1].as_py() - 2 for name in "abg") <= MOST
"""


def test_a_models_own_check_judges_each_change_as_it_was_released(released, monkeypatch):
    monkeypatch.setenv("FULMEN_CHECK_TIMEOUT", "3")
    declared = model("ranker", list("abcdefg"), CHECK, holdout='"holdout.csv"', time='"when"', check="check")
    project = released(a=features(**dict.fromkeys("abcdefg", SPEND)), m=declared, limits="MOST = 0.5")
    # Neither deleting the check nor loosening it without a release takes the protection away.
    (project.settings.root / "features/m.py").unlink()
    write(project, limits="MOST = 100")
    # Each of a and b would pass alone, and g must not cover for the second.
    changed = dict.fromkeys("abcdef", f"{SPEND} + 0.375") | {"g": f"{SPEND} + 0.125"}
    write(project, a=features(**changed))
    report = project.release("features/a.py", accept=True)
    assert report.released == ["a", "g"]
    causes = {"b": "returned False", "c": "no good", "d": "status 3", "e": "timed out", "f": "True or False"}
    assert all(words in report.rejected[name] and "ranker" in report.rejected[name] for name, words in causes.items())

    assert ship(project, m=declared).versions == {"ranker": 2}
    assert project.release("b", accept=True).released == ["b"]


def test_a_slow_check_delays_no_other_feature(released):
    quick = model("quick", ["beside"], check="lambda old, new: new.num_rows == 40")
    slow = model("slow", ["read"], WAITING_CHECK, check="check")
    project = released(a=features(read=SPEND, beside=SPEND), slow=slow, quick=quick)
    write(project, a=features(read=f"{SPEND} + 0.5", beside=f"{SPEND} + 0.5", fast=SPEND))
    waiting = in_background(project.release, "features/a.py")
    try:
        wait_until(lambda: project.history("beside")["live"] == 2)
        assert ship(project, b=features(other=SPEND)).released == ["other"]
        assert states(project, "read") == ["live", "model checks"]
        assert values(project) == {"beside": 2.5, "fast": 2.0, "other": 2.0, "read": 2.0}
    finally:
        (project.settings.root / "go").touch()
    report = waiting.result()
    assert report.released == ["beside", "fast", "read"]
    assert project.rollback(release=report.release).versions == {"beside": 1, "fast": None, "read": 1}


def test_a_change_is_judged_again_when_what_it_was_checked_against_changes(released):
    slow = model("slow", ["read", "sibling"], WAITING_CHECK, check="check")
    project = released(a=features(read=SPEND), b=features(sibling=SPEND), m=slow)
    began, go = project.settings.root / "began", project.settings.root / "go"
    go.touch()
    ship(project, b=features(sibling=f"{SPEND} + 0.5"))
    go.unlink()
    write(project, a=features(read=f"{SPEND} + 0.5"))
    waiting = in_background(project.release, "features/a.py")
    try:
        wait_until(lambda: began.read_text() == "xx")
        assert project.rollback("sibling").versions == {"sibling": 1}
    finally:
        go.touch()
    assert (waiting.result().released, began.read_text()) == (["read"], "xxx")


def test_a_service_has_a_plan_of_its_own(released):
    project = released(a=features(a=SPEND, b="mine().count()"), m=model("one", ["a"]) + model("two", ["b"]))

    def stores(*models):
        return Stores(project.settings.model_copy(update={"models": models}))

    engine = stores("one").engine()
    assert engine.get({"user": 2}).to_dict() == engine.get({"user": 2}, model="one@1").to_dict() == {"a": 2.0}
    for selection in ({"model": "two"}, {"model": "two@1"}, {"features": ["b"]}, {"features": ["b@1"]}):
        with pytest.raises(fm.NotFoundError):
            engine.get({"user": 2}, **selection)
    for unknown in ("on", "one@2"):
        with pytest.raises(fm.NotFoundError, match="Did you mean"):
            stores(unknown).engine()

    ship(project, m=model("one", ["b", "a@1"]))
    assert stores("one").engine(None, engine).get({"user": 2}, model="one").to_dict() == {"b": 1, "a@1": 2.0}
    assert stores("one@1").engine().get({"user": 2}).to_dict() == {"a": 2.0}
    project.retire("one")
    assert stores("one").engine(None, engine).plan.names == ()
