"""Projects for the tests of what removes rows, and ways to look into their files."""

import shutil
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import fulmen as fm
from fulmen.cli.app import app
from fulmen.platform.eventlog.files import LogFolder
from fulmen.platform.online.lmdb_files import Environment
from fulmen.platform.runtime.sql import Database
from fulmen.platform.stores import Stores
from tests.support.storage import EVENTS, Storage, events


class Registered(Storage):
    """A project with one registered source and no definitions."""

    def __init__(self, root, source=EVENTS):
        (root / "features").mkdir()
        self.project, self.source = fm.Project(root), source
        self.stores = Stores(self.project.settings)
        self.path, self.log, self.store = self.project.settings.data_dir, self.stores.log, self.stores.online
        self.register(source)

    def register(self, source):
        with self.stores.registry.write() as registry:
            registry.add_sources([source])

    def add(self, users, times, values):
        return self.ingest(events(users, times, values), self.source)

    def command(self, *words):
        return CliRunner().invoke(app, ["--project", str(self.project.settings.root), *words])


def holding(folder, text):
    """The files that have it, in their bytes or once they are unpacked."""
    # Closing LMDB's lock file here would drop this process's locks on it.
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "lock.mdb"]
    return [
        path
        for path in files
        if text.encode() in path.read_bytes()
        or (path.suffix == ".parquet" and text in str(pq.read_table(path).to_pydict()))
    ]


@contextmanager
def killed_at_each_write(project):
    """Gives a list that gains, before each write of the block, a copy of the project as a kill would leave it."""
    root, copies = project.settings.root, []

    def copy():
        target = root.with_name(f"{root.name}-killed-{len(copies)}")
        copies.append(fm.Project(shutil.copytree(root, target, ignore=shutil.ignore_patterns("lock.mdb", "*.lock"))))

    def before(function, is_write=lambda **_: True):
        def call(*arguments, **keywords):
            if is_write(**keywords):
                copy()
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Database, "transaction", before(Database.transaction, lambda write=False, **_: write))
        for owner, name in ((LogFolder, "put"), (LogFolder, "delete"), (Environment, "write")):
            patch.setattr(owner, name, before(getattr(owner, name)))
        yield copies
