"""`project.engine(follow=True)`."""

import gc
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fulmen as fm
from fulmen.errors import StorageError
from fulmen.platform.registry.registry import Registry
from tests.support.servers import PATIENCE, wait_until

REQUEST, AT = {"user": 1, "ad": 5}, "2024-02-01"


def release(project, factor, more=""):
    keys = ["user", "ad"] if more else ["user"]
    (project.settings.root / "features" / "a.py").write_text(
        "import fulmen as fm\n"
        f'events = fm.events("events", {{"user": int, "ad": int}}, time="ts", keys={keys})\n'
        'request = fm.request({"user": int, "ad": int})\n'
        f'fm.feature(lambda: events.lookup(user=request.user).count() * {factor}, name="a")\n'
        f'fm.feature(lambda: request.ad * {factor}, name="b")\n{more}'
    )
    assert not project.release().rejected


def values(engine):
    result = engine.get(REQUEST, at=AT)
    assert result.errors == {}
    return tuple(result.to_dict().values())


@pytest.fixture
def project(make_project, monkeypatch):
    monkeypatch.setattr("fulmen.platform.following.POLL_SECONDS", 0.02)
    monkeypatch.setattr("fulmen.platform.following._RETRY_SECONDS", 0.02)
    project = make_project({"a.py": ""})
    release(project, 1)
    project.ingest("events", [REQUEST | {"ts": "2024-01-01"}])
    return project


def test_requests_go_through_releases_and_rollbacks_whole_and_no_thread_is_left(project):
    before = set(threading.enumerate())
    engine, fixed, done = project.engine(follow=True), project.engine(), threading.Event()
    assert isinstance(engine, fm.Engine)

    def keep_asking(get):
        seen = set()
        while not done.wait(0.001):
            seen.update(tuple(result.to_dict().values()) for result in get([REQUEST] * 2, at=AT))
        return seen

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking, engine.get_many)
        try:
            release(project, 2)
            wait_until(lambda: engine.release == 2)
            assert (values(engine), values(fixed)) == ((2, 10), (1, 5))
            project.rollback(release=2)
            wait_until(lambda: values(engine) == (1, 5))
        finally:
            done.set()
    assert asking.result() == {(1, 5), (2, 10)}
    assert repr(engine) == "<engine of release 3, with 2 features, following releases>"

    engine = fixed = None
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_it_serves_while_the_registry_is_down_or_gone_and_then_follows_again(project, monkeypatch, caplog):
    engine = project.engine(follow=True)

    def down(*_):
        raise StorageError("The registry does not answer.")

    # Before it is made, and so once it has been removed, a registry reads as empty.
    empty = Registry(project.settings.root / "none.sqlite").read
    for read, warning in ((down, "does not answer"), (empty, "is gone")):
        with monkeypatch.context() as outage:
            outage.setattr(project._stores.registry, "read", read)
            wait_until(lambda: any(warning in text and "stays on" in text for text in caplog.messages))
            assert values(engine) == (1, 5)
    release(project, 3)
    wait_until(lambda: values(engine) == (3, 15))


def test_a_new_key_is_indexed_in_the_engines_own_store_before_the_swap(project, monkeypatch):
    # As on another machine, which shares the registry and the log but has its own online store.
    monkeypatch.setattr("fulmen.platform.background.SYNC_SECONDS", 3600)
    elsewhere = fm.Project(project.settings.root)
    elsewhere.settings = project.settings.model_copy(update={"data_dir": project.settings.root / "elsewhere"})
    for name in ("registry.sqlite", "log"):
        elsewhere.settings.data_dir.mkdir(exist_ok=True)
        (elsewhere.settings.data_dir / name).symlink_to(project.settings.data_dir / name)
    engine = elsewhere.engine(follow=True)
    release(project, 1, 'fm.feature(lambda: events.lookup(ad=request.ad).count(), name="c")')
    wait_until(lambda: engine.release == 2)
    assert values(engine) == (1, 5, 1)


def test_a_forked_child_follows_too(project):
    engine = project.engine(follow=True)
    child = multiprocessing.get_context("fork").Process(target=wait_until, args=[lambda: values(engine) == (2, 10)])
    child.start()
    release(project, 2)
    child.join(PATIENCE)
    assert child.exitcode == 0


def test_warming_a_large_plan_leaves_the_first_requests_nothing_of_it_to_collect(project, monkeypatch):
    monkeypatch.setattr("fulmen.platform.engine._MANY_CONFIGS", 2)
    engine = project.engine()
    engine.warm()
    program = engine.plan.select()
    assert not any(young is program for young in gc.get_objects(0) + gc.get_objects(1))
