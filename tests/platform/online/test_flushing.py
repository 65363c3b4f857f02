"""Small batches do not flush LMDB's file, and a file that was unflushed when its machine stopped is never read."""

import shutil
import signal

import pytest

import fulmen as fm
from fulmen.platform import background
from fulmen.platform.online import lmdb_files
from fulmen.platform.online.lmdb import LmdbStore
from fulmen.platform.online.lmdb_files import Environment, deferring_flushes
from tests.support.projects import Registered, holding
from tests.support.servers import fulmen_serve, wait_until
from tests.support.storage import EVENTS, Storage, events


@pytest.fixture(autouse=True)
def _first_boot(monkeypatch):
    monkeypatch.setattr(lmdb_files, "_boot_id", lambda: b"first")


def markers(path):
    return [marker.read_bytes() for marker in path.glob("online/*/unflushed")]


def copy_of(storage, path):
    """Its file is not open in this process, as after a kill or a restart."""
    return shutil.copytree(storage.path, path, ignore=shutil.ignore_patterns("lock.mdb"))


@pytest.fixture
def unflushed(tmp_path):
    """Gives the store, and the bytes that its file had before the second of two batches."""
    with deferring_flushes():
        storage = Storage(tmp_path / "data")
        storage.commit(events(["someone"], [1], [1]))
        [file] = storage.path.glob("online/*/data.mdb")
        old = file.read_bytes()
        storage.commit(events(["someone"], [2], [2]))
    assert markers(storage.path) == [b"first"]
    return storage, old


@pytest.mark.parametrize("boot", [b"second", None])
@pytest.mark.parametrize("is_garbled", [True, False])
def test_a_file_that_another_boot_left_unflushed_is_rebuilt_unread(unflushed, tmp_path, monkeypatch, boot, is_garbled):
    storage, old = unflushed
    path = copy_of(storage, tmp_path / "copy")
    [file] = path.glob("online/*/data.mdb")
    # Garbled, it has sound meta pages that point at nonsense.
    sound = 2 * storage.store.files.current()[0].page_size
    file.write_bytes(file.read_bytes()[:sound].ljust(file.stat().st_size, b"\xa5") if is_garbled else old)
    monkeypatch.setattr(lmdb_files, "_boot_id", lambda: boot)

    restarted = Storage(path)
    restarted.store.flush()
    assert "The machine stopped before the online store" in restarted.read("someone").cause
    assert restarted.store.state("events") is None
    assert not file.with_name("lock.mdb").exists()

    restarted.store.catch_up(restarted.log, [EVENTS])
    assert restarted.served("someone") == [1, 2]
    assert not file.parent.exists()
    assert markers(path) == []


@pytest.mark.parametrize("replace", [LmdbStore.scrub, lambda store: store.rebuild(None, [])])
def test_a_scrub_or_rebuild_deletes_a_file_that_was_lost(unflushed, tmp_path, monkeypatch, replace):
    online = copy_of(unflushed[0], tmp_path / "copy") / "online"
    monkeypatch.setattr(lmdb_files, "_boot_id", lambda: b"second")
    assert holding(online, "someone")
    replace(LmdbStore(online))
    assert not holding(online, "someone")


def test_a_killed_writer_loses_nothing_and_a_flushed_commit_removes_its_marker(unflushed, tmp_path):
    survivor = Storage(copy_of(unflushed[0], tmp_path / "copy"))
    assert survivor.served("someone") == [1, 2]
    assert markers(survivor.path) == [b"first"]
    survivor.ingest(events(["someone"], [3], [3]))
    assert markers(survivor.path) == []


def test_a_flushed_file_outlives_a_restart(unflushed, tmp_path, monkeypatch):
    storage = unflushed[0]
    storage.store.flush(idle_seconds=3600)
    assert markers(storage.path) == [b"first"]
    storage.store.flush()
    monkeypatch.setattr(lmdb_files, "_boot_id", lambda: b"second")
    assert Storage(copy_of(storage, tmp_path / "copy")).served("someone") == [1, 2]


def test_each_unflushed_commit_comes_after_a_marker(tmp_path, monkeypatch):
    write, seen = Environment.write, []

    def watched(self, change):
        write(self, lambda transaction: (seen.append((self.path / "unflushed").exists()), change(transaction)))

    monkeypatch.setattr(Environment, "write", watched)
    with deferring_flushes():
        storage = Storage(tmp_path)
        for number, between in enumerate([storage.store.flush, storage.store.scrub, storage.store.flush]):
            storage.commit(events(["a"], [number], [number]))
            between()
            assert markers(tmp_path) == []
    # The file is still open as it was, but nothing else would flush it now.
    storage.commit(events(["a"], [3], [3]))
    assert markers(tmp_path) == []
    assert set(seen) == {True}
    assert storage.served("a") == [0, 1, 2, 3]


def test_nothing_is_committed_if_the_marker_cannot_be_written(unflushed, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    storage = unflushed[0]
    storage.store.flush()
    monkeypatch.setattr(lmdb_files, "atomic_write", fail)
    with pytest.raises(fm.StorageError, match="No space left"):
        storage.commit(events(["someone"], [3], [3]))
    assert storage.served("someone") == [1, 2]


def test_with_no_boot_id_every_commit_is_flushed(tmp_path, monkeypatch):
    monkeypatch.setattr(lmdb_files, "_boot_id", lambda: None)
    with deferring_flushes():
        storage = Storage(tmp_path)
        storage.commit(events(["a"], [1], [1]))
    assert storage.store.files.current()[0]._lmdb.flags()["sync"]
    assert markers(tmp_path) == []


def test_background_tasks_flush_in_a_pause_and_when_they_end(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "SYNC_SECONDS", 0.01)
    monkeypatch.setattr(background, "FLUSH_SECONDS", 0)
    with deferring_flushes():
        stored = Registered(tmp_path)
        stored.commit(events(["a"], [1], [1]))
        assert markers(stored.path)
        with background.BackgroundTasks(stored.stores, compacts=lambda: False):
            wait_until(lambda: not markers(stored.path))
        monkeypatch.setattr(background, "FLUSH_SECONDS", 3600)
        with background.BackgroundTasks(stored.stores, compacts=lambda: False):
            stored.commit(events(["a"], [2], [2]))
            assert markers(stored.path)
        assert not markers(stored.path)


@pytest.mark.skipif(not lmdb_files._BOOT_ID.exists(), reason="needs a boot ID")
def test_a_server_flushes_posted_rows_only_later_and_when_it_stops(tmp_path):
    stored = Registered(tmp_path)
    with fulmen_serve(tmp_path, "--no-ray") as server:
        row = {"user": "a", "value": 1, "ts": "2024-01-01T00:00:00Z"}
        assert server.client.post("/v1/sources/events/rows", json=[row]).raise_for_status().json()["served"]
        assert markers(stored.path) == [lmdb_files._BOOT_ID.read_bytes().strip()]
        server.stop(signal.SIGTERM)
    assert markers(stored.path) == []
    assert stored.served("a") == [1]
