"""`fulmen migrate`: copies a project's embedded stores to the URLs in its settings.

1. Check that nothing serves from the embedded stores, and that no target holds another project.
2. Snapshot the SQLite databases. Only the snapshots are brought to the present format.
3. Copy the files of the event log and the request log, and read each back.
4. Copy every table in one transaction. It commits only if the rows read back the same, and if the embedded stores are
   still as they were in step 2.
5. Build the online store from the log.

Each step can be repeated, so a run that was killed is simply run again. `platform/embedded.py` keeps other commands
away from the targets until the copy is whole.
"""

import hashlib
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from fulmen.errors import InputError, StorageError, listed
from fulmen.platform.doctor import doctor
from fulmen.platform.embedded import (
    RECORD_FILE,
    CopiedFiles,
    EmbeddedStores,
    ProjectState,
    copied_state,
    has_table,
    migrations,
    shared_database,
    state_in,
)
from fulmen.platform.eventlog import schema as log_schema
from fulmen.platform.eventlog.files import ROWS_FOLDER, LogFolder
from fulmen.platform.eventlog.manifest import PATHS, LogManifest
from fulmen.platform.registry import schema as registry_schema
from fulmen.platform.registry.migrations import upgrade
from fulmen.platform.registry.queue import has_exited
from fulmen.platform.registry.registry import Registry
from fulmen.platform.runtime.fs import Location, drafted
from fulmen.platform.scratch import private_folder, scratch_of
from fulmen.platform.settings import ALL_STORES, Settings
from fulmen.platform.stores import Stores

_ALEMBIC_TABLE = "alembic_version"
_FILES_COPIED_AT_ONCE = 4
#: Few, since one row may hold a large config or a piece of the index of ids.
_ROWS_AT_ONCE = 200
_WAS_WRITTEN = "The embedded stores were written to during the copy. Stop what writes, and run `fulmen migrate` again."


@dataclass
class MigrateReport:
    #: The rows that this call copied, by table. Empty if the database had them all.
    tables: dict[str, int] = field(default_factory=dict)
    #: How many files it copied, and their size.
    files: int = 0
    bytes: int = 0
    #: The sources that `online_url` now serves.
    online: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def migrate(settings: Settings) -> MigrateReport:
    if not any(getattr(settings, name) for name in ALL_STORES):
        raise InputError(f"There is nowhere to migrate to. Set one or more of {', '.join(ALL_STORES)}.")
    embedded, report = EmbeddedStores(settings), MigrateReport()
    folder, state = LogFolder(settings.data_dir / "log", settings.log_url), embedded.state()
    copies_tables = False
    if settings.registry_url is not None and state != ProjectState():
        with shared_database(settings).transaction() as target:
            copies_tables = _needs_copy(target, state, settings)
    is_shared = settings.registry_url is not None and not copies_tables
    log_id, listed_files = _listed_files(settings, embedded, is_shared=is_shared)
    files = _FileCopy(embedded.files_to_copy(), folder.root, log_id, listed_files)

    if copies_tables or files.missing:
        _refuse_running(settings, embedded, is_shared=is_shared)
    if copies_tables:
        _claim_database(settings, state)
    files.run(report)
    if lost := sorted(folder.absent(listed_files)):
        if _listed_files(settings, embedded, is_shared=is_shared)[1] != listed_files:
            raise StorageError(_WAS_WRITTEN)
        raise StorageError(f"The event log lists files that are missing at {folder.root}: {listed(lost)}.")
    if copies_tables:
        report.tables = _copy_tables(settings, embedded, state, folder, listed_files)
    if not embedded.files_to_copy().keys() <= files.local.keys():
        raise StorageError(_WAS_WRITTEN)

    stores = Stores(settings)
    if settings.online_url is not None:
        report.online = _build_online_store(stores)
    copies = [embedded.registry_file, embedded.manifest_file] if settings.registry_url else []
    copies += sorted({_top_folder(name, path) for name, path in files.local.items()})
    copies += [settings.data_dir / "online"] if settings.online_url else []
    if unused := [str(path) for path in copies if path.exists()]:
        report.notes.append(
            f"No longer used, and out of the reach of `fulmen erase`: {listed(unused)}. "
            "Delete them once you are sure that you will not go back."
        )
    return report


def _top_folder(name: str, path: Path) -> Path:
    return path.parents[name.count("/") - 1]


@contextmanager
def _reading(
    settings: Settings, embedded: EmbeddedStores, path: Path, *, is_shared: bool
) -> Iterator[sa.Connection | None]:
    """An embedded database, or the one that has already taken its place."""
    with shared_database(settings).transaction() if is_shared else embedded.reading(path) as connection:
        yield connection


def _listed_files(settings: Settings, embedded: EmbeddedStores, *, is_shared: bool) -> tuple[str | None, set[str]]:
    """The log's ID, and the files in its manifest."""
    with _reading(settings, embedded, embedded.manifest_file, is_shared=is_shared) as manifest:
        if manifest is None or not has_table(manifest, log_schema.head.name):
            return None, set()
        return state_in(None, manifest).log_id, set(manifest.scalars(PATHS))


def _refuse_running(settings: Settings, embedded: EmbeddedStores, *, is_shared: bool) -> None:
    with _reading(settings, embedded, embedded.registry_file, is_shared=is_shared) as registry:
        for table in (registry_schema.replicas, registry_schema.runners):
            if registry is None or not has_table(registry, table.name):
                continue
            leases = sa.select(table.c.machine, table.c.pid).where(table.c.expires_at > time.time())
            for machine, pid in registry.execute(leases).all():
                if not has_exited(machine, pid):
                    raise InputError(
                        f"A server or a release still uses the embedded stores, in process {pid}. "
                        "Stop it, and run `fulmen migrate` again."
                    )


class _FileCopy:
    def __init__(self, local: dict[str, Path], root: Location, log_id: str | None, listed_files: set[str]) -> None:
        """Refuses a folder that holds another project, and writes nothing."""
        self.local, self._root, self._log_id = local, root, log_id
        self.missing, self._obsolete, self._record = list[str](), list[str](), CopiedFiles()
        if not local:
            return
        self._record = record = CopiedFiles.read(root)
        with root.blamed("list the event log at"):
            present = {f"{ROWS_FOLDER}/{name}" for name in (root / ROWS_FOLDER).files()}
        # The name of a file starts with the ID of its log, and that of its draft with a point before that.
        owners = {name.rpartition("/")[2].lstrip(".").partition("-")[0] for name in present - local.keys()}
        if not {*owners, record.log_id} <= {log_id, None}:
            raise InputError(f"{root} holds the event log of another project. Give log_url a folder of its own.")
        # A file that was copied once and is no longer listed may have been erased there, and must not come back.
        self.missing = sorted((local.keys() - {*record.verified}) | (local.keys() & listed_files - present))
        # And one that was erased here must not stay there. Verified files may just have been cleared away here.
        copied = {*record.pending, *(name for name in record.verified if name in present)}
        self._obsolete = sorted(copied - local.keys() - listed_files)

    def run(self, report: MigrateReport) -> None:
        if not (self.missing or self._obsolete or self._record.pending):
            return
        root, verified = self._root, self._record.verified
        CopiedFiles(self._log_id, verified, [*self.missing, *self._obsolete]).write(root)
        with ThreadPoolExecutor(_FILES_COPIED_AT_ONCE) as threads:
            sizes = [size for size in threads.map(self._copy, self.missing) if size is not None]
        for name in [*self._obsolete, *self._drafts()]:
            with root.blamed("write to the event log at"), suppress(FileNotFoundError):
                root.filesystem.delete_file((root / name).path)
        CopiedFiles(self._log_id, sorted({*verified, *self.missing})).write(root)
        report.files, report.bytes = len(sizes), sum(sizes)

    def _drafts(self) -> list[str]:
        """The half-written files of a run that was killed. They may have rows that were erased since."""
        begun = {RECORD_FILE, *self._record.pending}
        with self._root.blamed("list the event log at"):
            return [name for name in self._root.files() if drafted(name) in begun]

    def _copy(self, name: str) -> int | None:
        """The file's size, or None if an earlier run has copied it."""
        try:
            content = pa.py_buffer(self.local[name].read_bytes())
        except FileNotFoundError:
            raise StorageError(_WAS_WRITTEN) from None
        except OSError as error:
            raise StorageError(f"Cannot read {self.local[name]}: {error.strerror}") from None
        target = self._root / name
        with target.blamed("write"):
            if _holds(target, content):
                return None
            target.write(content)
            if not _holds(target, content):
                raise StorageError(f"{target} does not read back as it was written.")
        return int(content.size)


def _holds(file: Location, content: pa.Buffer) -> bool:
    with suppress(FileNotFoundError), file.filesystem.open_input_file(file.path) as stream:
        return bool(stream.read_buffer().equals(content))
    return False


def _present_tables(target: sa.Connection) -> list[str]:
    names = [_ALEMBIC_TABLE, *registry_schema.metadata.tables, *log_schema.tables.tables]
    return [name for name in names if has_table(target, name)]


def _needs_copy(target: sa.Connection, state: ProjectState, settings: Settings) -> bool:
    """Raises unless the database is empty, or has an earlier copy of this project that has not been used since."""
    copied, where = copied_state(target), shared_database(settings).name
    if copied == state:
        return False
    present = set(_present_tables(target))
    ours = {_ALEMBIC_TABLE, *registry_schema.metadata.tables} if {_ALEMBIC_TABLE, "head"} <= present else set()
    ours |= {*log_schema.tables.tables} if {log_schema.head.name, log_schema.files.name} <= present else set()
    advice = "Give registry_url a database or a schema of its own"
    if foreign := sorted(present - ours):
        raise InputError(f"{where} holds another application's tables: {listed(foreign)}. {advice}.")
    there = state_in(target, target)
    if there == ProjectState() or (there == copied and state.follows(copied)):
        return True
    if copied is None or not state.follows(copied):
        raise InputError(f"{where} holds another project. {advice}, or move {settings.data_dir} away to use that one.")
    raise InputError(
        f"Both {where} and the stores in {settings.data_dir} have been written to since they were migrated, and they "
        "cannot be merged. Move that folder away, and ingest and release again what only it has."
    )


def _drop_tables(target: sa.Connection, state: ProjectState, settings: Settings) -> bool:
    """Makes room for the copy, unless another run has just made it."""
    names = ", ".join(map(target.dialect.identifier_preparer.quote, _present_tables(target)))
    if names:
        target.exec_driver_sql(f"LOCK TABLE {names}")
    if (needs_copy := _needs_copy(target, state, settings)) and names:
        target.exec_driver_sql(f"DROP TABLE {names}")
    return needs_copy


def _claim_database(settings: Settings, state: ProjectState) -> None:
    """With this table and no registry, a command on any machine knows that a migration is unfinished."""
    with shared_database(settings).transaction(write=True) as target:
        if state_in(target, target) == ProjectState():
            _drop_tables(target, state, settings)
        migrations.create(target, checkfirst=True)


def _copy_tables(
    settings: Settings, embedded: EmbeddedStores, state: ProjectState, folder: LogFolder, listed_files: set[str]
) -> dict[str, int]:
    counts: dict[str, int] = {}
    with ExitStack() as stack:
        # The snapshots have rows and tokens. If this run is killed, the next one or an erase deletes them.
        scratch = stack.enter_context(private_folder(scratch_of(settings)))
        if registry_file := _snapshot(embedded, embedded.registry_file, scratch):
            with Registry(registry_file).read():
                pass
        if manifest_file := _snapshot(embedded, embedded.manifest_file, scratch):
            LogManifest(manifest_file, 0, folder)
        registry, manifest = (
            stack.enter_context(embedded.reading(file)) if file else None for file in (registry_file, manifest_file)
        )
        in_snapshot = set(manifest.scalars(PATHS)) if manifest else set()
        target = stack.enter_context(shared_database(settings).transaction(write=True))
        if not _drop_tables(target, state, settings):
            return counts
        upgrade(target)
        if registry is not None:
            target.execute(registry_schema.head.delete())
            counts |= _copy_database(registry_schema.metadata, registry, target)
        if manifest is not None:
            log_schema.tables.create_all(target)
            counts |= _copy_database(log_schema.tables, manifest, target)
        if in_snapshot != listed_files or not state == state_in(target, target) == embedded.state():
            raise StorageError(_WAS_WRITTEN)
        target.execute(migrations.delete())
        target.execute(migrations.insert(), {"state": json.dumps(state)})
    return counts


def _snapshot(embedded: EmbeddedStores, path: Path, scratch: Path) -> Path | None:
    with embedded.reading(path) as connection:
        if connection is None:
            return None
        database: Any = connection.connection.driver_connection
        with closing(sqlite3.connect(scratch / path.name)) as copy:
            database.backup(copy)
    return scratch / path.name


def _copy_database(tables: sa.MetaData, source: sa.Connection, target: sa.Connection) -> dict[str, int]:
    if unknown := sorted({*sa.inspect(source).get_table_names()} - {*tables.tables, _ALEMBIC_TABLE}):
        raise StorageError(f"The embedded stores have tables that this Fulmen does not know: {listed(unknown)}.")
    counts = {}
    for table in tables.sorted_tables:
        read = partial(_rows, table)
        for rows in read(source):
            target.execute(table.insert(), rows)
        counts[table.name], digest = _checksum(read(source))
        if _checksum(read(target)) != (counts[table.name], digest):
            raise StorageError(f"The table {table.name} does not read back as it was written. Nothing was committed.")
        if (column := table.autoincrement_column) is not None:
            # Rows that bring their own numbers do not move the sequence.
            sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
            target.execute(sa.select(sa.func.setval(sequence, sa.func.coalesce(sa.func.max(column), 0) + 1, False)))
    return counts


def _rows(table: sa.Table, connection: sa.Connection) -> Iterator[list[dict[str, Any]]]:
    with connection.execute(sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE)) as result:
        for rows in result.mappings().partitions():
            yield [{name: _portable(value) for name, value in row.items()} for row in rows]


def _portable(value: object) -> object:
    """SQLite keeps no zone with a time, and PostgreSQL no NUL in text."""
    if isinstance(value, datetime):
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
    return value.replace("\0", "\N{REPLACEMENT CHARACTER}") if isinstance(value, str) else value


def _checksum(batches: Iterable[list[dict[str, Any]]]) -> tuple[int, int]:
    """The number of rows, and a digest of them in any order."""
    count = total = 0
    for rows in batches:
        count += len(rows)
        total += sum(int.from_bytes(hashlib.sha256(repr(row).encode()).digest()) for row in rows)
    return count, total


def _build_online_store(stores: Stores) -> list[str]:
    sources = stores.registered_sources()
    stores.apply_schema_change(sources.values())
    stores.online.catch_up(stores.log, sources.values())
    if problems := doctor(stores).problems:
        raise StorageError(f"The stores were copied, but `fulmen doctor` finds a problem. {problems[0]}")
    return sorted(sources)
