"""Projects for the tests of what removes rows, and ways to look into their files."""

import shutil
import textwrap
from contextlib import contextmanager, suppress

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


def release_once(tmp_path_factory, definitions):
    """Releases them, and returns a function that copies that project into a folder."""
    root = tmp_path_factory.mktemp("released")
    (root / "features").mkdir()
    (file := root / "features" / "features.py").write_text(textwrap.dedent(definitions))
    assert fm.Project(root).release().rejected == {}
    # An ingest then takes the registered source, and starts no process to read the definitions.
    file.unlink()
    return lambda folder: fm.Project(shutil.copytree(root, folder / "project", ignore=shutil.ignore_patterns("online")))


def holding(folder, text):
    """The files that have it, in their bytes or once they are unpacked."""
    # Closing LMDB's lock file here would drop this process's locks on it.
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "lock.mdb"]

    def has_it(path):
        # An engine's thread may open and close a database meanwhile, and its journal goes with that.
        with suppress(FileNotFoundError):
            return text.encode() in path.read_bytes() or (
                path.suffix == ".parquet" and text in str(pq.read_table(path).to_pydict())
            )

    return list(filter(has_it, files))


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
