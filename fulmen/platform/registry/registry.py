"""The registry's database, in SQLite or PostgreSQL, and what one transaction can read and write there."""

import json
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, NullPool, and_, create_engine, delete, func, insert, select, text, update

from fulmen.errors import NotFoundError, StorageError
from fulmen.operators.types import DType
from fulmen.platform.registry import schema
from fulmen.platform.registry.commits import ReleasedCommits
from fulmen.platform.registry.model_files import ModelFiles
from fulmen.platform.registry.queue import Queue, Workers
from fulmen.platform.registry.records import (
    ChangeNeeds,
    GitRevision,
    ItemKind,
    ModelColumn,
    Place,
    RequestField,
    Version,
    read_revision,
)
from fulmen.platform.registry.releases import ABANDONED, Releases
from fulmen.platform.registry.replicas import Replicas
from fulmen.platform.registry.schema import (
    head,
    live,
    live_nodes,
    model_columns,
    request_fields,
    source_versions,
    tokens,
    versions,
)
from fulmen.platform.runtime.sql import DatabaseOptions, PostgresDatabase, Prepared, open_database, rows_among
from fulmen.platform.source import ModelSpec, Source

_FEW_NAMES = 1_000
#: The only field of the version with which a source was dropped. Its value is the release that was live then.
_DROPPED = "dropped_in"
_IS_LIVE = and_(live.c.name == versions.c.name, live.c.version == versions.c.version)
_OF_A_LIVE_MODEL = and_(live.c.name == model_columns.c.model, live.c.version == model_columns.c.version)
_EDITS = Prepared(select(head.c.edits))
_FORMAT = Prepared(text("SELECT version_num FROM alembic_version"))
_SOURCES = Prepared(select(source_versions.c.name, source_versions.c.definition).order_by(source_versions.c.version))

_OPTIONS = DatabaseOptions(
    "The registry", marker_table="alembic_version", writer_lock=int.from_bytes(b"fulmen:r"), idle_seconds=60
)


class TokenRecord(NamedTuple):
    name: str
    #: The token's SHA-256, in hexadecimal. The token itself is stored nowhere.
    digest: str
    #: Joined by "+".
    scopes: str
    created_at: float | None = None
    revoked_at: float | None = None


_TOKENS = Prepared(select(*(tokens.c[name] for name in TokenRecord._fields)).order_by(tokens.c.created_at))


class Tokens:
    """The records of bearer tokens. A revoked one stays, so that revoking the last does not open a server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def all(self) -> list[TokenRecord]:
        """Oldest first."""
        return list(map(TokenRecord._make, _TOKENS.run(self._connection).fetchall()))

    def add(self, record: TokenRecord) -> None:
        self._connection.execute(insert(tokens), record._asdict())

    def revoke(self, name: str) -> None:
        is_it = tokens.c.name == name, tokens.c.revoked_at.is_(None)
        self._connection.execute(update(tokens).where(*is_it).values(revoked_at=time.time()))

    def forget_revoked(self) -> int:
        return self._connection.execute(delete(tokens).where(tokens.c.revoked_at.is_not(None))).rowcount


class RegistryReader:
    """What is live is what is committed: a proposed release shows only where its number is asked for."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.queue = Queue(connection)
        self.releases = Releases(connection)
        self.replicas = Replicas(connection)
        self.workers = Workers(connection)
        self.tokens = Tokens(connection)
        self.model_files = ModelFiles(connection)
        self.commits = ReleasedCommits(connection)

    def live_release(self) -> int:
        """The number of the committed release; 0 before the first."""
        return int(self._connection.execute(select(head.c.release)).scalar_one())

    def edits(self) -> int:
        """Differs between two transactions if anything was written between them."""
        return int(_EDITS.run(self._connection).fetchall()[0][0])

    def live_versions(
        self, kind: ItemKind, names: Collection[str] | None = None, release: int | None = None
    ) -> dict[str, int]:
        """The version of each, in the committed release or in another, which may be an earlier or a proposed one."""
        query = select(live.c.name, live.c.version)
        if names is None:
            rows = rows_among(self._connection, query.where(live.c.kind == kind), live.c.name, None)
            found = {row[0]: row[1] for row in rows}
        else:
            # The query names no kind, or the database would go through every live feature.
            rows = rows_among(self._connection, query.add_columns(live.c.kind), live.c.name, names)
            found = {name: number for name, number, its_kind in rows if its_kind == kind}
        if release is None or release == (committed := self.live_release()):
            return found
        if release and self.releases.state(release) in (None, ABANDONED):
            raise NotFoundError(f"There is no release {release}: it was never proposed, or it was abandoned.")
        moves = self.releases.moves(min(release, committed), max(release, committed))
        wanted = None if names is None else set(names)
        for move in moves if release > committed else reversed(moves):
            if move.kind == kind and (wanted is None or move.name in wanted):
                found.pop(move.name, None)
                if (number := move.new_version if release > committed else move.old_version) is not None:
                    found[move.name] = number
        return found

    def live_configs(self) -> dict[str, str]:
        """The config of each live feature."""
        query = select(live.c.name, versions.c.config).join(versions, _IS_LIVE).where(live.c.kind == ItemKind.FEATURE)
        return {row[0]: row[1] for row in self._connection.execute(query).all()}

    def configs(self, wanted: Mapping[str, int]) -> dict[str, str]:
        """The config of one version of each name, if it has that version."""
        by_number: dict[int, list[str]] = {}
        for name, number in wanted.items():
            by_number.setdefault(number, []).append(name)
        found: dict[str, str] = {}
        for number, names in by_number.items():
            query = select(versions.c.name, versions.c.config).where(versions.c.version == number)
            found.update((name, text) for name, text in rows_among(self._connection, query, versions.c.name, names))
        return found

    def versions(self, names: Iterable[str], release: int | None = None) -> dict[str, list[Version]]:
        """Every version up to a release, oldest first. A name that was never released is left out."""
        stored = versions.c
        query = (
            select(stored.name, stored.version, stored.kind, stored.release, stored.output_id, stored.digest)
            .add_columns(stored.type, stored.file, stored.line, live.c.name.is_not(None))
            .outerjoin(live, _IS_LIVE)
            .where(stored.release <= (self.live_release() if release is None else release))
            .order_by(stored.name, stored.version)
        )
        found: dict[str, list[Version]] = {}
        for row in rows_among(self._connection, query, stored.name, names):
            name, number, kind, brought_by, output_id, digest, dtype, file, line, is_live = row
            version = Version(number, kind, brought_by, output_id, digest, dtype, Place(file, line), bool(is_live))
            found.setdefault(name, []).append(version)
        return found

    def names(self) -> list[str]:
        """Every name that was ever released."""
        return list(self._connection.scalars(select(versions.c.name).distinct()))

    def live_specs(self, models: Collection[str], release: int | None = None) -> dict[str, ModelSpec]:
        """Of those of the models that are live."""
        configs = self.configs(self.live_versions(ItemKind.MODEL, models, release))
        return {name: ModelSpec.from_json(text) for name, text in configs.items()}

    def model_columns(self, model: str, version: int, release: int | None = None) -> list[ModelColumn]:
        column = model_columns.c
        query = select(column.reference, column.feature, column.pin, column.pinned_in).order_by(column.position)
        rows = self._connection.execute(query.where(column.model == model, column.version == version)).all()
        release = self.live_release() if release is None else release
        return [
            ModelColumn(reference, feature, None if pinned_in and pinned_in > release else pin)
            for reference, feature, pin, pinned_in in rows
        ]

    def model_needs(self, model: str, version: int) -> ChangeNeeds:
        """Its columns, with the configs of those that its author pinned."""
        columns = self.model_columns(model, version)
        pinned = (self.configs({name: pin})[name] for reference, name, pin in columns if pin and reference != name)
        return ChangeNeeds(columns=tuple(column.reference for column in columns), pinned=tuple(pinned))

    def readers(self, features: Collection[str], *, pinned_too: bool = False) -> dict[str, list[str]]:
        """The live models that follow each feature, sorted. A feature with none is left out."""
        column = model_columns.c
        query = select(column.feature, column.model).join(live, _OF_A_LIVE_MODEL).distinct().order_by(column.model)
        if not pinned_too:
            query = query.where(column.pin.is_(None))
        found: dict[str, list[str]] = {}
        wanted = set(features)
        # A long list of names costs more to send than all columns do to read.
        among = wanted if len(wanted) <= _FEW_NAMES else None
        for feature, model in rows_among(self._connection, query, column.feature, among):
            if feature in wanted:
                found.setdefault(feature, []).append(model)
        return found

    def columns_reading(self, feature: str) -> list[tuple[str, int, int | None]]:
        """Each committed version of a live model that has the feature: its name, its number and the column's pin."""
        column, release = model_columns.c, self.live_release()
        query = (
            select(column.model, column.version, column.pin, column.pinned_in)
            .join(live, live.c.name == column.model)
            .join(versions, and_(versions.c.name == column.model, versions.c.version == column.version))
            .where(column.feature == feature, versions.c.release <= release)
            .order_by(column.model, column.version.desc(), column.position)
        )
        return [
            (model, version, None if pinned_in and pinned_in > release else pin)
            for model, version, pin, pinned_in in self._connection.execute(query).all()
        ]

    def live_nodes(self, ids: Iterable[str]) -> set[str]:
        """Those among the IDs that the live plan holds."""
        return {row[0] for row in rows_among(self._connection, select(live_nodes.c.id), live_nodes.c.id, ids)}

    def sources(self) -> dict[str, Source]:
        """The newest version of each source that has not been dropped."""
        newest: dict[str, str] = dict(_SOURCES.run(self._connection).fetchall())
        return {name: source for name, definition in newest.items() if (source := _source(definition))}

    def source_history(self, name: str) -> list[tuple[Source, GitRevision | None]]:
        """Each version since the name was last dropped, oldest first."""
        stored = source_versions.c
        query = select(stored.definition, stored.revision).where(stored.name == name).order_by(stored.version)
        history: list[tuple[Source, GitRevision | None]] = []
        for definition, revision in self._connection.execute(query).all():
            if source := _source(definition):
                history.append((source, read_revision(revision)))
            else:
                history.clear()
        return history

    def dropped_sources(self) -> dict[str, int]:
        """For each name that was ever dropped, the last release whose versions meant the dropped source by it."""
        query = select(source_versions.c.name, source_versions.c.definition).order_by(source_versions.c.version)
        rows = self._connection.execute(query.where(source_versions.c.definition.startswith(f'{{"{_DROPPED}"')))
        return {name: json.loads(definition)[_DROPPED] for name, definition in rows}

    def request_fields(self) -> dict[str, RequestField]:
        rows = self._connection.execute(select(request_fields))
        return {row.name: RequestField(DType(row.type), row.scope, Place(row.file, row.line)) for row in rows}


@lru_cache(maxsize=4096)
def _source(definition: str) -> Source | None:
    """None for one that was dropped. It is cached, since every server reads all sources once a second."""
    fields = json.loads(definition)
    return None if _DROPPED in fields else Source.from_json(fields)


class RegistryWriter(RegistryReader):
    """Stores what it is given: whether a change is allowed is for the release job to judge."""

    def add_sources(self, sources: Iterable[Source], revision: GitRevision | None = None) -> None:
        """Stores each as the next version of its name."""
        for source in sources:
            self._add_source_version(source.name, self._with_former_types(source).to_json(), revision)

    def _with_former_types(self, source: Source) -> Source:
        """A plan from before a drop may still read a column by the type that it had then."""
        query = select(source_versions.c.definition).where(source_versions.c.name == source.name)
        former = filter(None, map(_source, self._connection.scalars(query).all()))
        retyped = {column for old in former for column in old.changed_types(source.columns)}
        return replace(source, retyped=tuple(sorted({*source.retyped, *retyped})))

    def drop_source(self, name: str) -> None:
        self._add_source_version(name, {_DROPPED: self.live_release()}, None)

    def _add_source_version(self, name: str, definition: Mapping[str, object], revision: GitRevision | None) -> None:
        query = select(func.max(source_versions.c.version)).where(source_versions.c.name == name)
        row = {
            "name": name,
            "version": (self._connection.scalar(query) or 0) + 1,
            "created_at": datetime.now(UTC),
            "definition": json.dumps(definition),
            "revision": revision and revision.to_json(),
        }
        self._connection.execute(insert(source_versions), row)

    def put_request_fields(self, fields: Mapping[str, RequestField]) -> None:
        for name, field in fields.items():
            self._connection.execute(delete(request_fields).where(request_fields.c.name == name))
            row = {"name": name, "type": field.type.value, "scope": field.scope, **field.place._asdict()}
            self._connection.execute(insert(request_fields), row)


class Registry:
    """Safe to share between threads, and to open from many processes. Only a write creates the database."""

    def __init__(self, location: Path | str, timeout: float = 3) -> None:
        """`location` is a SQLite file, or the URL of a PostgreSQL database. Nothing connects before the first use."""
        self._database = open_database(location, _OPTIONS, timeout)
        #: Where it is, without any password.
        self.name = self._database.name
        self._sources: tuple[int, dict[str, Source]] = (-1, {})

    def exists(self) -> bool:
        """Asks no server: a registry that a URL names is taken to exist."""
        return isinstance(self._database, PostgresDatabase) or self._database.is_created()

    @contextmanager
    def read(self) -> Iterator[RegistryReader]:
        """One consistent view, which waits for no writer. A registry not yet created reads as empty."""
        if self._database.is_created():
            with self._transaction(write=False) as connection:
                yield RegistryReader(connection)
            return
        with create_engine("sqlite://", poolclass=NullPool).connect() as connection:
            schema.metadata.create_all(connection)
            connection.execute(schema.head.insert().values(id=1, release=0, edits=0))
            yield RegistryReader(connection)

    @contextmanager
    def write(self, *, is_news: bool = True, idle_seconds: float | None = None) -> Iterator[RegistryWriter]:
        """One transaction, all or nothing. Writers take turns. With `is_news`, it wakes those who watch `edits`."""
        if not self._database.is_created():
            self._database.create(_migrate)
        with self._transaction(write=True, idle_seconds=idle_seconds) as connection:
            yield RegistryWriter(connection)
            if is_news:
                connection.execute(update(schema.head).values(edits=schema.head.c.edits + 1))

    def current_sources(self) -> Mapping[str, Source]:
        """`RegistryReader.sources`, for a writer that asks before each batch. They are read again after any edit."""
        known = self._sources
        if known[1] and self._database.is_created():
            with self._database.transaction() as connection:
                if _EDITS.run(connection).fetchall() == [(known[0],)]:
                    return known[1]
        with self.read() as registry:
            known = self._sources = registry.edits(), registry.sources()
        return known[1]

    def scrub(self) -> None:
        """Leaves no overwritten text in a SQLite file or in its write-ahead log. PostgreSQL's files are its own."""
        self._database.scrub()

    @contextmanager
    def _transaction(self, *, write: bool, idle_seconds: float | None = None) -> Iterator[Connection]:
        with self._database.transaction(write=write, idle_seconds=idle_seconds) as connection:
            if self._format(connection) == schema.FORMAT:
                yield connection
                return
        with self._database.transaction(write=True) as connection:
            _migrate(connection)
        with self._database.transaction(write=write, idle_seconds=idle_seconds) as connection:
            yield connection

    def _format(self, connection: Connection) -> int:
        stamp = str(next((row[0] for row in _FORMAT.run(connection).fetchall()), None))
        if not stamp.isdecimal():
            raise StorageError(
                f"{self.name} holds another application's tables, at Alembic revision {stamp}. "
                "Give the registry a database or a schema of its own."
            )
        if int(stamp) > schema.FORMAT:
            raise StorageError(
                f"The registry {self.name} has format {stamp}, and this Fulmen reads formats up to {schema.FORMAT}. "
                "A newer Fulmen wrote it: upgrade this one."
            )
        return int(stamp)


def _migrate(connection: Connection) -> None:
    # Alembic is slow to import, and a registry of the current format does not need it.
    from fulmen.platform.registry.migrations import upgrade

    upgrade(connection)
