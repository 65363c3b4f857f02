"""A model's ONNX file: its release, its rollback, its scores in a backfill, and its say in a feature's change."""

import hashlib
import shutil
from importlib.util import find_spec

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest

import fulmen as fm
from fulmen.jobs.release.weights import read_onnx
from fulmen.platform.registry.replicas import GateFailure
from fulmen.platform.registry.views import describe_model
from fulmen.platform.scoring import Scorer, Weights
from fulmen.platform.source import ModelSpec
from fulmen.platform.stores import Stores
from tests.support.onnx_files import linear, onnx_model, save
from tests.support.queues import ROWS, SPEND, features, model, ship, submit, write

HOLDOUT = [{"user": user, "ts": "2024-02-01"} for user in range(1, 41)]
BODIES = {"spend": SPEND, "twice": f"{SPEND} * 2"}
RANKER = model("m", ["spend", "tw*"], onnx='"m.onnx"', holdout='"holdout.csv"')


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """The score of user n is 10 n: `twice` has no weight."""
    root = tmp_path_factory.mktemp("weights")
    (root / "features").mkdir()
    (root / "holdout.csv").write_text("user,ts\n" + "".join("{user},{ts}\n".format(**row) for row in HOLDOUT))
    project = fm.Project(root)
    write(project, a=features(**BODIES), m=RANKER)
    save(project, linear(10, 0))
    assert project.release().released == ["m", "spend", "twice"]
    project.ingest("events", ROWS)
    return root


@pytest.fixture
def project(template, tmp_path, monkeypatch, request):
    # A child process for each release is slow, and only bad files need one.
    if "bad_file" not in request.node.name:
        monkeypatch.setattr("fulmen.jobs.release.weights._try_in_child", lambda *given: Scorer(Weights(*given[:3])))
    return fm.Project(shutil.copytree(template, tmp_path / "project"))


def score(project, reference="m"):
    return project.engine().predict({"user": 2}, model=reference)["score"].tolist()


def test_weights_are_versions_that_roll_back_and_need_no_file_once_released(project):
    first, content = project.engine(), (project.settings.root / "m.onnx").read_bytes()
    described = describe_model(Stores(project.settings).registry, "m")["onnx"]
    assert described == {"file": "m.onnx", "sha256": hashlib.sha256(content).hexdigest(), "bytes": len(content)}

    save(project, linear(1, 100))
    # New weights were trained on the columns that the glob had.
    write(project, b=features(two=SPEND))
    report = project.release()
    assert (report.versions, report.rejected) == ({"m": 2, "two": 1}, {})
    assert project.release("m").unchanged == ["m"]
    (project.settings.root / "m.onnx").unlink()
    assert [score(project, name) for name in ("m", "m@1", "m@2")] == [[402], [20], [402]]
    assert first.predict({"user": 2}, model="m")["score"].tolist() == [20]
    second = project.engine().plan.id
    project.rollback("m")
    assert (score(project), project.engine().plan.id != second) == ([20], True)


def test_the_same_weights_get_their_columns_in_another_order_only_if_accepted(project):
    write(project, m=RANKER.replace("'spend', 'tw*'", "'tw*', 'spend'"))
    assert ("twice changes place" in project.release().rejected["m"], score(project)) == (True, [20])
    assert (project.release(accept=True).released, score(project)) == (["m"], [40])


def test_predict_names_what_it_lacks(project):
    ship(project, n=model("plain", ["spend"]))
    engine = project.engine()
    assert engine.predict({"user": 2}, [{}, {}], model="m")["score"].tolist() == [20, 20]
    none = engine.predict({"user": 2}, [], model="m")["score"]
    assert (none.shape, none.dtype) == ((0,), np.float32)
    for request, reference, error, words in [
        ({}, "m", fm.NotReadyError, '"spend" is not ready: the request has no int field "user". Also: twice'),
        ({"user": 2}, "plain", fm.NotFoundError, "has no ONNX file"),
        ({"user": 2}, "plain@1", fm.NotFoundError, "has no ONNX file"),
        ({"user": 2}, "m@2", fm.NotFoundError, "no version 2"),
        ({"user": 2}, None, fm.InputError, "by name"),
    ]:
        with pytest.raises(error, match=words):
            engine.predict(request, model=reference)


def test_a_bad_file_rejects_its_model_alone(project):
    root = project.settings.root
    (root / "fulmen.toml").write_text("max_model_megabytes = 1\nload_timeout = 2")
    (root / "text.onnx").write_text("version https, not a location")
    (root / "large.onnx").write_bytes(bytes(2 << 20))
    loop = "y = Loop(n, go, x) <body = turn (int64 i, bool on, float[N] a) => (bool again, float[N] b) {%s}>"
    endless = loop % "again = Identity(on) b = Neg(a)"
    save(project, onnx_model("(float[N] x) => (float[N] y)", endless, n=2**62, go=True), "endless.onnx")
    save(project, linear(1, 2), "wide.onnx")
    reasons = {
        "missing": "does not exist",
        "text": "is no ONNX model",
        "large": "has 2.0 MB, and the max_model_megabytes setting allows 1",
        "wide": 'has an input "x" of the shape',
        "endless": "is still being tried after 2 seconds",
    }
    declared = "".join(model(name, ["fresh"], onnx=repr(f"{name}.onnx")) for name in reasons)
    write(project, b=features(fresh=SPEND) + declared + model("typed", ["fresh"], onnx=3))
    report = fm.Project(root).release()
    assert (report.released, report.unchanged) == (["fresh"], ["m", "spend", "twice"])
    assert "onnx= is the path of a file" in report.rejected.pop("typed")
    for name, reason in reasons.items():
        assert f"its ONNX file, {name}.onnx, {reason}" in report.rejected[name]


def test_external_data_is_stored_with_the_model_and_no_other_file_is(project):
    root = project.settings.root
    save(project, linear(3, 0), save_as_external_data=True, location="m.onnx.data", size_threshold=0)
    assert project.release().released == ["m"]
    (root / "m.onnx.data").rename(root.parent / "outside.data")
    assert score(project) == [6]

    (root / "link.data").symlink_to(root.parent / "outside.data")
    (root / "short.data").write_bytes(b"x")
    spec = ModelSpec("m", [], None, "ts", 0, 0, None, onnx="m.onnx")
    proto = onnx.load(root / "m.onnx", load_external_data=False)
    places = (
        "../outside.data",
        str(root.parent / "outside.data"),
        "link.data",
        "holdout.csv",
        "m.onnx.data",
        "short.data",
    )
    for location in places:
        proto.graph.initializer[0].external_data[0].value = location
        (root / "m.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(fm.DefinitionError, match=r"keeps weights in|cannot be read"):
            read_onnx(project.settings, spec)


def test_without_onnxruntime_only_the_score_is_missing(project, monkeypatch):
    monkeypatch.setattr("fulmen.platform.settings.find_spec", lambda name: None if "onnx" in name else find_spec(name))
    # Other weights than any that this process may have loaded.
    save(project, linear(11, 0))
    report = ship(project, m=RANKER, b=features(fresh=SPEND))
    assert (report.released, "pip install 'fulmen[onnx]'" in report.rejected["m"]) == (["fresh"], True)
    engine = project.engine()
    engine.warm()
    assert engine.get({"user": 2}, model="m").to_dict() == {"spend": 2, "twice": 4}
    with pytest.raises(fm.FulmenError, match=r"fulmen\[onnx\]"):
        engine.predict({"user": 2}, model="m")


def test_a_change_is_judged_by_how_far_it_moves_the_score(project):
    # The first has the distribution that it had, and the second is far from its own but has no weight.
    write(project, a=features(spend=f"41 - {SPEND}", twice=f"{SPEND} * 1000"))
    for report in (project.check(), project.release()):
        assert report.released == ["twice"]
        assert "moves the score m.score by 1.73 standard deviations on 40 rows" in report.rejected["spend"]
    report = ship(project, a=features(spend=f"fm.when({SPEND} > 1).then({SPEND}).otherwise(None)"))
    assert "leaves 1 of the 40 rows" in report.rejected["spend"]
    write(project, a=features(spend=f"{SPEND} * 3"))
    assert "moves the score" in project.release(accept=True).accepted["spend"]
    assert score(project) == [60]


def test_new_weights_and_their_changed_features_ship_and_roll_back_as_one(project):
    write(project, a=features(**BODIES | {"spend": f"({SPEND} * 100).cast(int)"}))
    save(project, linear(0.5, 0))
    assert project.check().released == ["m", "spend"]
    report = project.release()
    releases = {project.history(name)["versions"][-1]["release"] for name in report.released}
    assert (report.released, releases) == (["m", "spend"], {report.release})
    assert (score(project), score(project, "m@1")) == ([100], [20])
    project.rollback(release=report.release)
    assert (score(project), score(project, "m@2")) == ([20], [100])
    save(project, linear(0.6, 0))
    assert "come with a change to spend, which is held" in project.release().rejected["m"]


def test_features_that_other_models_check_ship_with_the_weights_and_cannot_go_back_alone(project):
    # The two features have different checks to pass, which would otherwise put them in different rollouts.
    lenient = {"before": "def check(old, new): return True", "check": "check", "max_shift": 1e9}
    ship(project, n=model("both", ["spend", "twice"], **lenient) + model("one", ["twice"], **lenient))
    write(project, a=features(spend=f"{SPEND} * 100", twice=SPEND))
    save(project, linear(0.5, 0))
    assert project.release().released == ["m", "spend", "twice"]
    with pytest.raises(fm.InputError, match="changed together with the model m@2"):
        project.rollback("spend")
    project.rollback("m")
    assert score(project) == [20]
    project.rollback("spend")
    assert (score(project), score(project, "m@2")) == ([20], [100])


def test_new_weights_do_not_ship_without_their_features_nor_those_without_them(project, start_replica):
    ship(project, n=model("other", ["twice"]))
    save(project, linear(0.5, 0))
    write(project, a=features(spend=f"{SPEND} * 100", twice=f"{SPEND} * 100"), b=features(fresh=SPEND))
    for report in (project.check(), project.release()):
        assert (report.released, "the model other allows" in report.rejected["twice"]) == (["fresh"], True)
        assert all("and twice is rejected" in report.rejected[name] for name in ("m", "spend"))
    write(project, a=features(spend="mine().sum('prize')"))
    assert "come with a change to spend, which is rejected" in project.release().rejected["m"]

    # The gate fails whatever has the model in it, and blames nothing.
    start_replica(project, lambda _, changed: GateFailure("it is slow") if "m" in changed else None)
    write(project, a=features(**BODIES | {"spend": f"{SPEND} * 100"}), b=features(fresh=f"{SPEND} + 1"))
    report = project.release()
    assert (report.released, list(report.rejected), score(project)) == (["fresh"], ["m", "spend"], [20])


def test_a_file_is_deleted_once_no_version_or_queued_change_names_it(project, start_replica):
    def is_stored(weights):
        with Stores(project.settings).registry.read() as registry:
            return registry.model_files.size(hashlib.sha256(weights.SerializeToString()).hexdigest()) is not None

    start_replica(project, lambda _, changed: GateFailure("it is slow") if "slow" in changed else None)
    first, second, refused = linear(10, 0), linear(1, 0), linear(2, 0)
    slow = model("slow", ["spend", "twice"], onnx='"m.onnx"')
    save(project, second)
    assert project.release().released == ["m"]
    for weights in (first, refused):
        save(project, weights)
        assert list(ship(project, n=slow).rejected) == ["slow"]
    assert [is_stored(weights) for weights in (first, second, refused)] == [True, True, False]

    # It stays for a change that is still queued.
    submit(project, m=RANKER)
    with Stores(project.settings).registry.write() as registry:
        registry.model_files.delete_unnamed([hashlib.sha256(refused.SerializeToString()).hexdigest()])
    assert (is_stored(refused), score(project, "m@1")) == (True, [20])


def test_a_draft_has_the_columns_that_the_release_will_give_the_model(project):
    def drafted():
        return project.backfill(HOLDOUT[:1], model="m", draft=True).column_names[2:]

    write(project, b=features(twelve=f"{SPEND} * 12"))
    assert drafted() == ["spend", "twice"]
    write(project, m=model("m", ["spend", "tw*"]))
    assert drafted() == ["spend", "twelve", "twice"]
    with pytest.raises(fm.InputError, match='label "spend" has the name of a column'):
        project.backfill(HOLDOUT, model="m", labels=[fm.label(lambda: fm.request({"user": int}).user, name="spend")])


def test_a_backfill_that_is_not_strict_has_no_score_only_where_the_file_fails(project, caplog):
    body = "i = Cast<to=7>(x) y = Gather(w, i)"
    save(project, onnx_model("(float[N, 2] x) => (float[N, 2] y)", body, w=np.arange(7, dtype="f")))
    rows = [HOLDOUT[number] for number in (0, 9, 2, 1, 8)]
    with pytest.raises(fm.NotReadyError, match="out of data bounds"):
        project.backfill(rows, model="m", score=True, draft=True)
    table = project.backfill(rows, model="m", score=True, draft=True, strict=False)
    assert table["m.y"].to_pylist() == [[1, 2], None, [3, 6], [2, 4], None]
    assert "out of data bounds" in caplog.text


def test_a_backfill_adds_the_score(project, fulmen):
    out, rows = project.settings.root / "out.parquet", project.settings.root / "holdout.csv"
    table = project.backfill(HOLDOUT, model="m", score=True)
    assert table.column_names == ["user", "ts", "spend", "twice", "m.score"]
    assert table["m.score"].to_pylist() == [10 * user for user in range(1, 41)]
    assert project.backfill(table.select(["user", "ts"])[:0], model="m@1", score=True).schema == table.schema

    # The second run keeps the file's features, and adds the score.
    for options in ([], ["--score"]):
        command = "backfill", rows, "--time", "ts", "--model", "m", "--out", out, *options
        assert fulmen("--project", project.settings.root, *command)[0] == 0
    assert pq.read_table(out)["m.score"] == table["m.score"]
    save(project, linear(1, 1))
    assert project.backfill(HOLDOUT[:1], model="m", score=True, draft=True)["m.score"].to_pylist() == [3]
    ship(project, m=RANKER, n=model("n", ["spend", "huge"], onnx='"m.onnx"'), b=features(huge="request.user * 2**56"))
    overflowing = [HOLDOUT[0], HOLDOUT[0] | {"user": 1000}]
    assert project.backfill(rows, repeat=out)["m.score"] == table["m.score"]
    assert project.backfill(overflowing, model="n", score=True, strict=False)["n.score"].to_pylist() == [2**56, None]

    with pytest.raises(fm.InputError, match="needs a model"):
        project.backfill(HOLDOUT, score=True)
    with pytest.raises(fm.InputError, match=r'"m\.score"'):
        project.backfill([HOLDOUT[0] | {"m.score": 1}], model="m", score=True)


def test_weights_move_to_postgresql_and_are_released_there(project, postgres_url):
    root = project.settings.root
    (root / "fulmen.toml").write_text(f'registry_url = "{postgres_url}"')
    project = fm.Project(root)
    assert project.migrate().tables["model_files"] == 1
    in_pieces = linear(1, 100)
    in_pieces.doc_string = "long " * 200_000
    save(project, in_pieces)
    assert project.release().released == ["m"]
    assert (score(project), score(project, "m@1")) == ([402], [20])
    assert describe_model(Stores(project.settings).registry, "m")["onnx"]["bytes"] == in_pieces.ByteSize()
