"""A commit decides what is live: reverts, old checkouts, `--sync` and the lock file, in real git repositories."""

import json
import os
import shutil
import subprocess

import pytest

import fulmen as fm
from fulmen.jobs.release.api import compile_changes, finish
from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.loader import file_text, load_definitions
from fulmen.jobs.release.report import ReleaseOptions
from fulmen.jobs.release.submit import submit_release
from fulmen.platform.registry.replicas import GateFailure
from fulmen.platform.runtime.executor import DaemonThreads
from fulmen.platform.scoring import Scorer, Weights
from fulmen.platform.stores import Stores
from tests.support.onnx_files import linear, save
from tests.support.queues import HEADER, ROWS, SPEND, features, model, values, write


def plus(number):
    return f"request.user + {number}"


def git(folder, *words):
    return subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


class Repository:
    """The project is in a subfolder, and each registry is outside the repository."""

    def __init__(self, folder):
        self.folder, self.top = folder, folder / "repository"
        self.root = self.top / "ml -x é"
        (self.root / "features").mkdir(parents=True)
        git(self.top, "init", "--initial-branch", "main")

    def open(self, registry="production", root=None):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FULMEN_DATA_DIR", str(self.folder / registry))
            return fm.Project(root or self.root)

    def commit(self, **files):
        write(self.open(), **files)
        git(self.top, "add", "--all")
        git(self.top, "commit", "--allow-empty", "--message", "Edit")
        return git(self.top, "rev-parse", "HEAD")

    def revert(self):
        git(self.top, "revert", "--no-edit", "HEAD")
        return git(self.top, "rev-parse", "HEAD")

    def clone(self, name, *options):
        git(self.folder, "clone", *options, self.top.as_uri(), name)
        return self.open(root=self.folder / name / self.root.name)


LOADED = {}


@pytest.fixture(autouse=True)
def load_each_text_once(monkeypatch):
    """These tests release the same files over and over, and a child process for each would take most of their time."""

    def load(settings, wanted, with_features=True):
        key = with_features, *((file, file_text(settings.root, file)) for file in wanted)
        if key not in LOADED:
            LOADED[key] = load_definitions(settings, wanted, with_features=with_features)
        return LOADED[key]

    for module in ("source_finder", "loader"):
        monkeypatch.setattr(f"fulmen.jobs.release.{module}.load_definitions", load)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    (tmp_path / "gitconfig").write_text("[user]\nname = Test\nemail = test@example.invalid\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    return Repository(tmp_path)


def test_a_revert_is_released_and_an_old_checkout_is_held(repository):
    project = repository.open()
    good = repository.commit(a=features(a=plus(1)), m=model("ranker", ["a"]))
    project.release()
    old = repository.clone("old")
    bad = repository.commit(a=features(a=plus(2), b=plus(2)), m=model("ranker", ["a", "b"]))
    project.release()

    report = old.release(sync=True)
    assert (report.held, report.released, report.retired) == (["a", "b", "ranker"], [], [])
    assert all(f"does not descend from commit {bad[:10]}" in reason for reason in report.held_reasons.values())

    reverted = repository.revert()
    assert "too shallow" in repository.clone("shallow", "--depth", "1").check().held_reasons["a"]
    exported = repository.open(root=shutil.copytree(repository.root, repository.folder / "exported"))
    assert "no git checkout" in exported.check().held_reasons["a"]

    report = project.release()
    assert (report.released, report.undeclared, values(project, model="ranker")) == (["a", "ranker"], ["b"], {"a": 3})
    assert [version["commit"] for version in project.history("a")["versions"]] == [good, bad, reverted]


def test_what_was_rolled_back_or_retired_by_name_stays_held(repository):
    project = repository.open()
    for number in (1, 2, 3):
        repository.commit(a=features(a=plus(number), b=plus(1)))
        project.release()
    project.rollback("a", to=1)
    project.retire("b")
    for number in (2, 3):
        repository.commit(a=features(a=plus(number), b=plus(1)))
        reasons = project.release().held_reasons
        assert (f"version {number}, which was rolled back" in reasons["a"], "retired" in reasons["b"]) == (True, True)

    # Once it has been forced back, it is a version like any other.
    project.release(force=True)
    repository.commit(a=features(a=plus(4), b=plus(1)))
    project.release()
    repository.revert()
    assert (project.release().released, values(project)["a"]) == (["a"], 5)


def test_uncommitted_edits_are_undone_only_by_a_checkout_that_has_had_them(repository):
    project = repository.open()
    repository.commit(a=features(a=plus(1), b=plus(1)))
    project.release()
    repository.commit()
    other = repository.clone("other")
    git(other.settings.root, "commit", "--allow-empty", "--message", "Other work")
    write(project, a=features(a=plus(2), b=plus(1)))
    project.release()
    assert [version["dirty"] for version in project.history("a")["versions"]] == [False, True]
    assert "uncommitted edits" in other.release().held_reasons["a"]
    repository.commit()
    repository.revert()
    assert project.release().released == ["a"]


def test_a_version_with_no_commit_is_not_reverted_but_can_be_retired(repository):
    project = repository.open()
    for number in (1, 2):
        write(project, a=features(a=plus(number), b=plus(1)))
        project.release()
    assert project.features()[0]["commit"] is None
    repository.commit(a=features(a=plus(1)))
    report = project.release(sync=True)
    assert (report.retired, "No commit is on record" in report.held_reasons["a"]) == (["b"], True)


def test_a_checkout_is_read_in_a_hook_and_survives_a_broken_git(repository, monkeypatch, caplog):
    assert Checkout(repository.root).revision is None
    commit = repository.commit(a=HEADER)
    (repository.root / "features" / "dangling.py").symlink_to("nowhere")
    (repository.root / "notes.txt").write_text("This is no definition.")
    monkeypatch.setenv("GIT_DIR", str(repository.top / ".git"))
    checkout = Checkout(repository.root)
    assert checkout.revision == (commit, (), ())
    assert "does not descend" in checkout.lacks("--output=x")
    untracked = shutil.copytree(repository.root, repository.top / "untracked", symlinks=True)
    assert (Checkout(untracked).revision, caplog.text) == (None, "")
    monkeypatch.setenv("PATH", "")
    assert Checkout(repository.root).revision is None
    assert "git cannot be run" in caplog.text


def test_a_revert_or_a_commit_that_is_overtaken_is_held(repository):
    project = repository.open()
    for number in (1, 2):
        repository.commit(a=features(a=plus(number), b=plus(1)))
        project.release()
    repository.revert()
    stores, late = compile_changes(project.settings, DaemonThreads(), [], ReleaseOptions())
    skipped = repository.commit(a=features(a=plus(4), b=plus(1)))
    repository.commit(a=features(a=plus(3), b=plus(1)))
    project.release()
    git(repository.top, "checkout", skipped)
    assert "later than this checkout" in project.release().held_reasons["a"]
    assert finish(stores, DaemonThreads(), submit_release(stores, late)).held == ["a"]
    assert values(project) == {"a": 5, "b": 3}


def test_an_old_job_that_is_run_again_undoes_no_commit_that_changed_nothing(repository):
    project = repository.open()
    repository.commit(a=features(a=plus(1), kept=plus(1), spend=SPEND))
    project.release(sync=True)
    bad = features(a=plus(2), new=plus(2), spend=SPEND).replace('"tag": str}', '"tag": str, "oops": int}, path="old"')
    skipped = repository.commit(a=bad)
    old = repository.clone("old")
    stores, racing = compile_changes(old.settings, DaemonThreads(), ["a"], ReleaseOptions())
    reverted = repository.revert()
    assert project.release(sync=True).release is None
    assert submit_release(stores, racing).report.held == ["a"]

    # The first clone has never seen the later commit. An edit frees only what its own file declares.
    write(old, b="import fulmen as fm\nfm.feature(lambda: fm.lit(7), name='edited')")
    git(repository.top, "checkout", skipped)
    for report in (old.check(sync=True), project.release(sync=True)):
        assert (report.held, report.sources) == (["a", "events", "kept", "new"], [])
        assert all(f"{reverted[:10]}, which is later" in reason for reason in report.held_reasons.values())
    assert (old.release().released, list(values(project))) == (["edited"], ["a", "edited", "kept", "spend"])
    assert project.release("new", force=True).released == ["new"]


def test_a_release_by_name_or_file_holds_only_that_in_an_old_checkout(repository):
    project = repository.open()
    repository.commit(a=features(a=plus(1), gone=plus(1)), b=features(b=plus(1), other=plus(1)))
    old = repository.clone("old")
    repository.commit(a=features(a=plus(2)))
    project.release("features/a.py")
    repository.commit(b=features(b=plus(2), other=plus(2)))
    project.release("a", "b")
    # A clone that is too shallow to list its ancestors takes nothing from the record.
    repository.clone("shallow", "--depth", "1").release("a")
    report = old.release()
    assert (report.held, report.released) == (["a", "b", "gone"], ["other"])


def test_an_old_checkout_does_not_lift_a_retention(repository):
    def kept(retention):
        return features(spend=SPEND).replace('keys=["user"]', f'keys=["user"], retention={retention!r}')

    def days():
        retention = Stores(project.settings).registered_sources()["events"].retention
        return retention and retention // 86_400_000_000

    project, clones = repository.open(), []
    for retention in (None, "9000d", "8000d"):
        repository.commit(a=kept(retention))
        project.release(force=True)
        clones.append(repository.clone(f"clone{len(clones)}"))
    write(clones[0], b=kept(None).replace("spend", "other"))
    for old in clones[:2]:
        assert "keeps its retention" in old.release().held_reasons["events"]
        old.ingest("events", ROWS)
        assert days() == 8000
    assert "other" in values(project)
    repository.revert()
    assert (project.release().sources, days()) == (["events"], 9000)


def test_an_old_checkout_does_not_bring_back_a_columns_type(repository):
    project = repository.open()
    repository.commit(a=HEADER.replace('"price": float', '"price": int'))
    project.release()
    old = repository.clone("old")
    repository.commit(a=HEADER)
    assert project.release().sources == ["events"]
    assert "does not descend" in old.release().rejected["features/a.py"]
    with pytest.raises(fm.DefinitionError, match="does not descend"):
        old.ingest("events", ROWS)


def test_sync_retires_what_no_file_declares_after_the_models_have_let_go(repository, fulmen, monkeypatch):
    monkeypatch.setenv("FULMEN_DATA_DIR", str(repository.folder / "production"))
    project = repository.open()
    before = features(a=plus(1), n_1=plus(2), n_2=plus(3))
    repository.commit(a=before, m=model("ranker", ["a", "n_1"]) + model("old", ["n_2"]))
    project.release()
    repository.commit(a=features(n_1=plus(2)), m=model("ranker", ["n_*"]))
    with pytest.raises(fm.InputError, match="whole project"):
        project.release("n_1", sync=True)
    assert "Live, and declared in no file: a, n_2, old" in fulmen("--project", repository.root, "check")[1]
    for report in (project.check(sync=True), project.release(sync=True)):
        assert (report.released, report.retired, report.rejected) == (["ranker"], ["a", "n_2", "old"], {})
    assert values(project) == values(project, model="ranker") == {"n_1": 4}

    project.rollback("a")
    assert "a rollback brought it back" in project.release(sync=True).held_reasons["a"]

    repository.revert()
    assert project.release(sync=True).released == ["n_2", "old", "ranker"]
    project.rollback("ranker")
    assert fulmen("--project", repository.root, "release")[0] == 0
    status, printed, _ = fulmen("--project", repository.root, "release", "--sync")
    assert (status, "ranker: it equals version 3, which was rolled back" in printed) == (1, True)


def test_sync_retires_nothing_that_a_broken_file_or_a_model_may_want(make_project):
    project = make_project(
        {"a.py": features(a=plus(1), moved=plus(1)), "b.py": features(b=plus(1)), "m.py": model("ranker", ["moved"])}
    )
    project.release()
    write(project, a=features(a="1 / 0"), b=features(b=plus(1), moved=plus(1)) + "1 / 0")
    report = project.release(sync=True, force=True)
    assert (report.retired, report.undeclared, list(report.rejected)) == ([], ["moved"], ["a", "features/b.py"])
    assert "features/b.py, which does not load" in report.held_reasons["moved"]

    write(project, b=HEADER)
    for report in (project.check(sync=True), project.release(sync=True)):
        assert (report.retired, "the model ranker reads it" in report.rejected["moved"]) == (["b"], True)
    shutil.rmtree(project.settings.root / "features")
    with pytest.raises(fm.InputError, match="no features folder"):
        project.release(sync=True)
    assert values(project) == {"a": 3, "moved": 3}


def test_one_commit_gives_the_same_model_in_every_registry(repository):
    staging, production, empty = (repository.open(name) for name in ("staging", "production", "empty"))
    repository.commit(a=features(a=plus(10), n_experiment=plus(0)))
    staging.release()
    repository.commit(a=features(a=plus(1), n_1=plus(0)))
    staging.release(), production.release()
    repository.commit(a=features(a=plus(2), n_1=plus(0)))
    staging.release(), production.release()
    repository.commit(a=features(a=plus(3), n_1=plus(0)), m=model("ranker", ["n_*", "a@2", "a"]))

    # Without the lock file, the same files give other columns, other values, or no model at all.
    staging.release(), production.release()
    expected = {"n_1": 2, "a@2": 4, "a": 5}
    assert values(production, model="ranker") == expected
    assert values(staging, model="ranker") == {"n_1": 2, "n_experiment": 2, "a@2": 3, "a": 5}
    assert "no such version" in empty.check().rejected["ranker"]

    assert production.lock().models == {"ranker": ["n_1", "a@2", "a"]}
    repository.commit()
    assert (staging.lock().changed, empty.lock().changed, git(repository.top, "status", "--short")) == ([], [], "")
    assert empty.check(sync=True).rejected == {}
    assert production.release(sync=True).released == []
    diff = staging.check().diffs["ranker"].splitlines()
    assert {"- column n_experiment", "-     request.user + 1", "+     request.user + 2"} <= set(diff)
    for project in (staging, empty):
        assert "ranker" in project.release(sync=True).released
        assert list(values(project, model="ranker").items()) == list(expected.items())
        assert [feature["name"] for feature in project.features()] == ["a", "n_1"]
    assert staging.release(sync=True).released == []

    rows, out = [{"user": 2, "ts": "2024-02-01"}], repository.folder / "training.parquet"
    table = staging.backfill(rows, model="ranker", out=out)
    assert table["a@2"].to_pylist() == [4]
    assert staging.backfill(rows, repeat=out)["a@2"].to_pylist() == [4]
    assert staging.backfill(rows, model="ranker", draft=True)["a@2"].to_pylist() == [4]

    # The version that came from the lock file replaced nothing, so its definition is not held.
    write(empty, a=features(a=plus(2), n_1=plus(0)))
    assert empty.release().released == ["a"]


def test_a_pin_outlives_its_definition_and_brings_what_it_reads(repository, start_replica):
    production, empty, late = (repository.open(name) for name in ("production", "empty", "late"))
    repository.commit(a=features(spend=SPEND), m=model("ranker", ["spend@1"]))
    production.lock()
    production.release()
    repository.commit(a=HEADER.replace('"price": float, ', ""))
    assert production.release(sync=True).retired == ["spend"]

    # A release that fails its gate takes the pinned version along.
    refusals = ["the first try fails"]

    def gate(engine, changed):
        if refusals:
            raise fm.StorageError(refusals.pop())

    start_replica(empty, gate)
    assert empty.release(sync=True).released == ["ranker"]
    assert [version["place"] for version in empty.history("spend")["versions"]] == ["fulmen.lock"]
    for project in (production, empty):
        project.ingest("events", ROWS)
        assert values(project, model="ranker") == {"spend@1": 2.0}
    with pytest.raises(fm.InputError, match="never live"):
        empty.rollback("spend")

    late.ingest("events", ROWS)
    assert "stored without that" in late.check().rejected["ranker"]
    write(production, a="")
    with pytest.raises(fm.DefinitionError, match="source events, which no file declares"):
        production.lock()


def test_a_stale_or_damaged_lock_rejects_only_the_models_that_need_it(make_project):
    models = model("pins", ["n_a@1"]) + model("globs", ["n_*"]) + model("plain", ["n_a"])
    project = make_project({"a.py": features(n_a=plus(1)), "m.py": models})
    path = project.settings.root / "fulmen.lock"
    assert project.lock().changed == ["globs", "pins", "plain"]
    assert not project.settings.data_dir.exists()
    sound = path.read_text()

    def edited(edit):
        document = json.loads(sound)
        edit(document)
        return json.dumps(document)

    for text, rejected, words in [
        ("<<<<<<< HEAD\n" + sound, ["globs", "pins"], "cannot be read"),
        (edited(lambda lock: lock.update(format=2)), ["globs", "pins"], "upgrade"),
        (edited(lambda lock: lock["models"]["pins"].update(columns=7)), ["globs", "pins"], "damaged at"),
        (sound.replace('"value": 1', '"value": 2'), ["pins"], "altered"),
    ]:
        path.write_text(text)
        report = project.check()
        assert (list(report.rejected), words in report.rejected["pins"]) == (rejected, True)
        with pytest.raises(fm.FulmenError, match=words):
            project.lock()
        assert path.read_text() == text

    path.write_text(edited(lambda lock: lock["models"]["globs"]["columns"].append("x@@")))
    write(project, m=models.replace("'n_a@1'", "'n_a@1', 'n_a'"))
    assert ["Run `fulmen lock`" in reason for reason in project.check().rejected.values()] == [True, True]
    project.lock()
    write(project, a=features(n_a=plus(1), n_b=plus(2)))
    assert project.lock().models["globs"] == ["n_a"]
    assert project.lock(expand=["globs"]).models["globs"] == ["n_a", "n_b"]
    for listed, words in [(["n_a@2", "n_a@3"], "no such version"), (["n_c"], "no file declares")]:
        write(project, m=model("pins", listed))
        with pytest.raises(fm.DefinitionError, match=words):
            project.lock()


def test_the_commands_show_diffs_and_list_what_is_live(repository, fulmen, monkeypatch):
    def declared(window, values, factor):
        udf = f"@fm.udf(returns=float)\ndef scaled(x):\n    return x * {factor}\n"
        among = f"request.user.is_in({[*range(20), values]})"
        spend = f'mine().within("{window}").sum("price"), owner="\\x1b[2J{window}"'
        return udf.join(["import fulmen as fm\n", features(spend=spend, among=among, udf="scaled(request.user)")])

    def run(*words):
        status, printed, errors = fulmen("--project", repository.root, *words)
        assert (status, "\x1b" in printed) == (0, False), errors
        return printed

    monkeypatch.setenv("FULMEN_DATA_DIR", str(repository.folder / "production"))
    assert json.loads(run("list", "--json")) == {"features": [], "sources": [], "models": []}
    commit = repository.commit(a=declared("7d", 77, 2), m=model("ranker", ["among"]))
    run("release")
    write(repository.open(), a=declared("9d", 99, 3))
    checked = run("check")
    changed = [line.strip() for line in checked.splitlines() if line.startswith(("  -", "  +"))]
    assert '- events.lookup(user=request.user).within("7d").sum("price")' in changed
    assert '+ events.lookup(user=request.user).within("9d").sum("price")' in changed
    assert "+     return x * 3" in changed
    assert any(line.startswith("+") and "19, 99]" in line for line in changed)

    run("release")
    history = run("history", "spend")
    assert f"{commit[:10]}-dirty" in history
    assert '- events.lookup(user=request.user).within("7d").sum("price")' in history.partition("Version 2")[2]
    listed = json.loads(run("list", "--json"))
    assert [(entry["name"], entry["models"]) for entry in listed["features"]] == [
        ("among", ["ranker"]),
        ("spend", []),
        ("udf", []),
    ]
    assert (listed["sources"][0]["features"], listed["models"][0]["commit"]) == (["spend"], commit)
    assert all(word in run("list") for word in ("3 features", "1 source", "1 model", "features/a.py"))
    assert "spend" not in run("list", "models")
    assert "1 model" in run("lock")


def test_one_sync_retires_the_last_readers_of_a_type_and_brings_the_new_type(repository):
    def as_text(**bodies):
        return features(**bodies).replace('"user": int', '"user": str')

    project, zero = repository.open(), "fm.lit(0)"
    models = model("drops", ["old", "zero"]) + model("gone", ["old@1"]) + model("late", ["zero", "spare"])
    repository.commit(a=features(old=SPEND, zero=zero, spare=zero, other=plus(1)), m=models)
    project.release()

    bodies = {"new": SPEND, "zero": zero, "other": zero}
    repository.commit(a=as_text(**bodies), m=model("drops", ["zero"]) + model("late", ["zero", "new"]))
    for report in (project.check(sync=True), project.release(sync=True)):
        assert report.rejected == {}
        assert (report.released, report.retired) == (["drops", "late", "new", "other"], ["gone", "old", "spare"])
    project.ingest("events", [{"user": "a", "price": 2.0, "tag": "", "ts": "2024-01-01"}])
    assert project.engine().get({"user": "a"}, model="late").to_dict() == {"zero": 0, "new": 2.0}


def test_a_live_model_moves_to_a_fields_new_type_in_one_release_or_not_at_all(repository, start_replica):
    def declared(dtype, name):
        fields = f"import fulmen as fm\nrequest = fm.request({{'user': {dtype}}})\n"
        return f"{fields}fm.feature(lambda: request.user, name={name!r})\n" + model("ranker", [name])

    project, failures = repository.open(), [GateFailure("callers send ints")]
    repository.commit(a=declared("int", "old"))
    project.release()
    repository.commit(a=declared("str", "new"))
    assert "release the project with --sync" in project.release().rejected["new"]

    replica = start_replica(project, lambda engine, changed: failures.pop() if failures else None)
    report = project.release(sync=True)
    assert (list(report.rejected), report.released, report.retired) == (["new", "old", "ranker"], [], [])
    assert values(project, model="ranker") == {"old": 2}

    for report in (project.check(sync=True), project.release(sync=True)):
        assert (report.released, report.retired, report.rejected) == (["new", "ranker"], ["old"], {})
    assert replica.rollouts == [["new"], ["new"]]
    assert project.status()["releases"][0]["changes"] == 3
    assert replica.engine.get({"user": "a"}, model="ranker").to_dict() == {"new": "a"}
    assert project.rollback(release=report.release).rejected == {}
    assert values(project) == values(project, model="ranker") == {"old": 2}


def test_weights_follow_a_lock_a_sync_and_a_revert(repository, monkeypatch):
    def scores():
        return [project.engine().predict({"user": 2}, model="m")["score"].tolist() for project in projects]

    monkeypatch.setattr("fulmen.jobs.release.weights._try_in_child", lambda *given: Scorer(Weights(*given[:3])))
    production, empty = projects = [repository.open(), repository.open("empty")]
    write(production, a=features(n_a=plus(1), b=plus(2)), m=model("m", ["n_*", "b@1"], onnx='"m.onnx"'))
    save(production, linear(1, 10))
    production.lock()
    repository.commit()
    production.release(sync=True)
    old = repository.clone("old")

    write(production, a=features(n_a=plus(3), n_b=plus(4)))
    save(production, linear(1, 100, 10))
    production.lock(expand=["m"])
    repository.commit()
    assert (production.release(sync=True).retired, empty.release(sync=True).rejected) == (["b"], {})
    assert scores() == [[645], [645]]
    assert old.release(sync=True).held == ["b", "m", "n_a", "n_b"]

    repository.revert()
    for project in projects:
        report = project.release(sync=True)
        assert (report.released, report.retired, report.rejected) == (["b", "m", "n_a"], ["n_b"], {})
    assert scores() == [[43], [43]]


def test_uncommitted_weights_are_dirty_and_a_clean_checkout_does_not_undo_them(repository, monkeypatch):
    monkeypatch.setattr("fulmen.jobs.release.weights._try_in_child", lambda *given: Scorer(Weights(*given[:3])))
    project, external = repository.open(), {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    save(project, linear(1), **external)
    repository.commit(a=features(a=plus(1), b=plus(1)), m=model("m", ["a"], onnx='"m.onnx"'))
    project.release()
    repository.commit(a=features(a=plus(1), b=plus(2)))
    other = repository.clone("other")
    (repository.root / "m.data").unlink()
    save(project, linear(2), **external)
    assert git(repository.root, "status", "--short") == "M m.data"
    project.release()
    assert [version["dirty"] for version in project.history("m")["versions"]] == [False, True]

    # The weights say nothing of a feature that was released beside them.
    git(other.settings.root, "revert", "--no-edit", "HEAD")
    report = other.check()
    assert (report.released, "uncommitted edits" in report.held_reasons["m"]) == (["b"], True)
    repository.commit()
    repository.revert()
    assert project.release().released == ["m"]
    assert project.models()[0]["dirty"] is False


def test_only_the_files_that_differ_from_the_commit_are_edits(repository):
    root, outside = repository.root, repository.folder / "outside.onnx"
    (repository.top / "shared.py").write_text(HEADER)
    (root / "features" / "link.py").symlink_to("../../shared.py")
    files = {"above": root / "../above.onnx", "odd": root / ":*.onnx", "new": root / "new.onnx", "outside": outside}
    for name in ("above", "odd", "outside"):
        files[name].write_text(name)
    repository.commit()
    files["new"].write_text("new")
    checkout = Checkout(root)
    checkout.add_weights({name: [path] for name, path in files.items()})
    assert (checkout.revision.edits, [name for name, _ in checkout.revision.weights]) == ((), ["new", "outside"])
    (repository.top / "shared.py").write_text("")
    assert Checkout(root).edited_files == {"features/link.py"}


@pytest.mark.parametrize("sync", [False, True])
def test_a_revert_outlasts_what_a_cancelled_job_left_in_the_queue(repository, sync):
    project = repository.open()
    repository.commit(a=features(a=plus(1)))
    project.release()
    repository.commit(a=features(a=plus(2), b=plus(2)))
    submit_release(*compile_changes(project.settings, DaemonThreads(), [], ReleaseOptions()))
    repository.revert()
    report = project.release(sync=sync)
    assert (report.released, report.retired, project.status()["queued"]) == (["a"], ["b"] if sync else [], 0)
    assert values(project)["a"] == 3


def test_sync_holds_a_model_that_a_rollback_left_on_an_old_version_of_a_feature(repository):
    project = repository.open()
    repository.commit(a=features(a=plus(1), b=plus(1)), m=model("ranker", ["a"]))
    project.release()
    repository.commit(a=features(a=plus(2), b=plus(1)), m=model("ranker", ["b"]))
    project.release()
    project.rollback("ranker")
    repository.commit(m=model("ranker", ["a"]))
    assert "a@1" in project.release(sync=True).held_reasons["ranker"]
    assert values(project, model="ranker") == {"a": 3}
    assert project.release(sync=True, force=True).released == ["ranker"]
    assert (values(project, model="ranker"), project.release(sync=True).held) == ({"a": 4}, [])


def test_sync_retires_nothing_from_a_clone_that_lacks_a_part(repository):
    project, shared = repository.open(), repository.folder / "shared"
    git(repository.folder, "init", "shared")
    (shared / "s.py").write_text(features(s=plus(1)))
    git(shared, "add", "--all")
    git(shared, "commit", "--message", "Share")
    git(repository.root, "-c", "protocol.file.allow=always", "submodule", "add", shared, "features/shared")
    repository.commit(a=features(a=plus(1)), b=features(b=plus(1)))
    assert project.release(sync=True).released == ["a", "b", "s"]
    assert Checkout(repository.root).edited_files == set()
    assert "features/shared" in repository.clone("plain").release(sync=True).held_reasons["s"]

    (repository.root / "features" / "b.py").unlink()
    assert project.check(sync=True).retired == ["b"]
    git(repository.root, "update-index", "--skip-worktree", "features/b.py")
    assert "features/b.py" in project.release(sync=True).held_reasons["b"]
    (repository.root / "features" / "a_link").symlink_to("nowhere")
    git(repository.root, "add", "features/a_link")
    assert Checkout(repository.root).absent_part() == "features/a_link"
