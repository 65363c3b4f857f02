"""Tells whether the stores at a project's URLs have all that its embedded stores hold.

`fulmen migrate` never writes to the embedded stores. It leaves a record at each URL of what it has copied there, and
every command compares the embedded stores with those records. So none starts an empty project beside an embedded one,
uses half a copy, or misses what a process with the old settings has written since.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from fulmen.errors import StorageError
from fulmen.platform.eventlog.files import log_location
from fulmen.platform.eventlog.manifest import MANIFEST_FILE
from fulmen.platform.runtime.fs import DRAFT_SUFFIX, Location
from fulmen.platform.runtime.sql import MIGRATION_TABLE, Database, DatabaseOptions, open_database
from fulmen.platform.settings import Settings

#: One row, with the `ProjectState` that was copied as JSON. It has none while the first copy is unfinished.
migrations = sa.Table(MIGRATION_TABLE, sa.MetaData(), sa.Column("state", sa.Text, nullable=False))

RECORD_FILE = "migration.json"
_OPTIONS = DatabaseOptions(
    "The database", marker_table=MIGRATION_TABLE, writer_lock=int.from_bytes(b"fulmen:m"), idle_seconds=3600
)


class ProjectState(NamedTuple):
    """Which project a registry and a manifest belong to, and how far they have come. Every format has these values."""

    log_id: str | None = None
    first_submitted_at: float | None = None
    position: int = 0
    erasures: int = 0
    edits: int = 0

    def follows(self, earlier: "ProjectState") -> bool:
        is_same_project = all(old in (None, new) for old, new in zip(earlier[:2], self[:2], strict=True))
        return is_same_project and self.position >= earlier.position and self.edits >= earlier.edits


def has_table(connection: sa.Connection | None, name: str) -> bool:
    return connection is not None and connection.dialect.has_table(connection, name)


def state_in(registry: sa.Connection | None, manifest: sa.Connection | None) -> ProjectState:
    values: dict[str, Any] = {}
    if registry is not None and has_table(registry, "head"):
        query = "SELECT edits, (SELECT min(created_at) FROM submissions) AS first_submitted_at FROM head"
        values |= registry.execute(sa.text(query)).one()._asdict()
    if manifest is not None and has_table(manifest, "log"):
        # A log with no rows is made by any command that looks at it, and tells nothing.
        query = "SELECT id AS log_id, position, erasures FROM log WHERE position > 0"
        values |= next((row._asdict() for row in manifest.execute(sa.text(query))), {})
    return ProjectState(**values)


def copied_state(connection: sa.Connection) -> ProjectState | None:
    text = connection.scalar(sa.select(migrations)) if has_table(connection, MIGRATION_TABLE) else None
    return None if text is None else ProjectState(*json.loads(text))


def shared_database(settings: Settings) -> Database:
    assert settings.registry_url is not None
    return open_database(settings.registry_url, _OPTIONS, settings.registry_timeout)


@dataclass
class CopiedFiles:
    """The record in the folder of `log_url`. Files go by their paths in that folder."""

    log_id: str | None = None
    verified: list[str] = field(default_factory=list)
    #: Those that a run has set out to copy, and that may or may not be there.
    pending: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, root: Location) -> "CopiedFiles":
        with (
            root.blamed("read the event log at"),
            suppress(FileNotFoundError),
            root.filesystem.open_input_file((root / RECORD_FILE).path) as file,
        ):
            return cls(**json.loads(file.read()))
        return cls()

    def write(self, root: Location) -> None:
        with root.blamed("write to the event log at"):
            (root / RECORD_FILE).write(pa.py_buffer(json.dumps(asdict(self)).encode()))


class EmbeddedStores:
    """Reads the files in `data_dir` in whatever format they have, and changes none."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.registry_file = settings.data_dir / "registry.sqlite"
        self.manifest_file = settings.data_dir / "log" / MANIFEST_FILE

    @contextmanager
    def reading(self, path: Path) -> Iterator[sa.Connection | None]:
        """None if there is no such database."""
        if not path.exists():
            yield None
            return
        with open_database(path, _OPTIONS, 0).transaction() as connection:
            yield connection

    def state(self) -> ProjectState:
        with self.reading(self.registry_file) as registry, self.reading(self.manifest_file) as manifest:
            return state_in(registry, manifest)

    def files_to_copy(self) -> dict[str, Path]:
        """Those of the event log and the request log, by the paths that they get under `log_url`."""
        data_dir, url = self._settings.data_dir, self._settings.log_url
        if url is None:
            return {}
        found = {
            path.relative_to(root).as_posix(): path
            for root, below in [(data_dir / "log", data_dir / "log"), (data_dir, data_dir / "requests")]
            for folder, _, names in os.walk(below)
            for path in (Path(folder, name) for name in names if not name.endswith(DRAFT_SUFFIX))
            # The databases lie at the top.
            if path.parent != root
        }
        if not found or (target := log_location(url)).url:
            return found
        return {name: path for name, path in found.items() if Path(target.path, name) != path.resolve()}


def require_migrated(settings: Settings) -> None:
    """Asks no server unless `data_dir` holds a store that the settings place elsewhere."""
    embedded, lacking = EmbeddedStores(settings), []
    if settings.registry_url is not None and (state := embedded.state()) != ProjectState():
        with shared_database(settings).transaction() as connection:
            lacking += ["registry_url"] if copied_state(connection) != state else []
    if files := embedded.files_to_copy():
        copied = CopiedFiles.read(log_location(str(settings.log_url)))
        lacking += ["log_url"] if copied.pending or not files.keys() <= {*copied.verified} else []
    if lacking:
        raise StorageError(
            f"The stores in {settings.data_dir} hold data that has not been copied to {' and '.join(lacking)}. "
            "Run `fulmen migrate`, or move that folder away to do without its data."
        )
