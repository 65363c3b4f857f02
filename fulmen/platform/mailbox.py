"""How commands and replicas on different machines reach each other: two tables in the registry's PostgreSQL.

Whoever can commit a release can therefore see every replica, however it was deployed, and no port is opened for it.
The tables hold nothing that lasts. They stand outside the registry's schema, so that no replica waits for its writers.
Its format number covers them all the same, since every replica and command checks that first: to change them, raise it
and drop them in the migration. All times are the database's.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    DateTime,
    Integer,
    MetaData,
    Table,
    Text,
    delete,
    func,
    select,
    update,
)
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from fulmen.errors import StorageError
from fulmen.platform.replicas import ReplicaState
from fulmen.platform.runtime.sql import postgres_engine
from fulmen.platform.settings import Settings

#: For this long after it fell silent, a replica is expected back, or another in its place.
_MISSED_FOR = timedelta(seconds=60)
_CALLS_KEPT_FOR = timedelta(hours=1)
_CREATION_LOCK = 0x666C656574

_metadata = MetaData()
_replicas = Table(
    "fleet_replicas",
    _metadata,
    Column("name", Text, primary_key=True),
    Column("release", Integer, nullable=False),
    Column("plan", Text, nullable=False),
    Column("expires_at", DateTime(timezone=True), nullable=False),
)
_calls = Table(
    "fleet_calls",
    _metadata,
    Column("id", BigInteger, primary_key=True),
    Column("replica", Text, nullable=False, index=True),
    Column("method", Text, nullable=False),
    Column("arguments", Text, nullable=False),
    Column("answer", Text),
    Column("sent_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
)
_IS_ALIVE = _replicas.c.expires_at > func.now()


class ReplicaCall(NamedTuple):
    id: int
    method: str
    #: A JSON list.
    arguments: str


class Mailbox:
    def __init__(self, settings: Settings) -> None:
        assert settings.registry_url is not None
        self._url = settings.registry_url
        self._engine = postgres_engine(settings.registry_url, settings.registry_timeout)

    def create(self) -> None:
        with self._transaction() as connection:
            if not _exists(connection):
                connection.execute(select(func.pg_advisory_xact_lock(_CREATION_LOCK)))
                _metadata.create_all(connection)

    def report(self, state: ReplicaState, seconds: float, answers: Mapping[int, str]) -> None:
        """A replica counts as alive for that many seconds. Whoever gets an answer also sees the state after it."""
        row = {"release": state.release, "plan": state.plan, "expires_at": func.now() + timedelta(seconds=seconds)}
        reporting = insert(_replicas).values(name=state.name, **row)
        with self._transaction() as connection:
            connection.execute(reporting.on_conflict_do_update(index_elements=["name"], set_=row))
            for id, answer in answers.items():
                connection.execute(update(_calls).where(_calls.c.id == id).values(answer=answer))

    def unanswered(self, replica: str) -> list[ReplicaCall]:
        query = select(_calls.c.id, _calls.c.method, _calls.c.arguments).order_by(_calls.c.id)
        with self._transaction() as connection:
            rows = connection.execute(query.where(_calls.c.replica == replica, _calls.c.answer.is_(None)))
            return [ReplicaCall(*row) for row in rows]

    def leave(self, replica: str) -> None:
        with self._transaction() as connection:
            connection.execute(delete(_replicas).where(_replicas.c.name == replica))

    def alive(self) -> list[ReplicaState]:
        query = select(_replicas.c.name, _replicas.c.release, _replicas.c.plan).where(_IS_ALIVE)
        with self._transaction() as connection:
            return [ReplicaState(*row) for row in connection.execute(query)] if _exists(connection) else []

    def expects_replicas(self) -> bool:
        """Whether any is alive, or fell silent lately without taking its leave."""
        query = select(func.count()).where(_replicas.c.expires_at > func.now() - _MISSED_FOR)
        with self._transaction() as connection:
            return _exists(connection) and bool(connection.scalar(query))

    def send(self, replicas: Collection[str], method: str, arguments: str) -> dict[int, str]:
        """The replica for each new call's ID."""
        rows = [{"replica": replica, "method": method, "arguments": arguments} for replica in replicas]
        with self._transaction() as connection:
            sent = connection.execute(insert(_calls).returning(_calls.c.id, _calls.c.replica), rows)
            return {row.id: row.replica for row in sent}

    def answers(self, ids: Collection[int]) -> dict[int, str | None]:
        """None for a call that is still to be answered. One whose replica died first is left out."""
        query = (
            select(_calls.c.id, _calls.c.answer)
            .outerjoin(_replicas, _replicas.c.name == _calls.c.replica)
            .where(_calls.c.id.in_(ids), _calls.c.answer.is_not(None) | _IS_ALIVE)
        )
        with self._transaction() as connection:
            return {row.id: row.answer for row in connection.execute(query)}

    def forget(self, ids: Collection[int]) -> None:
        """Also sweeps out what killed commands and replicas have left."""
        with self._transaction() as connection:
            connection.execute(delete(_calls).where(_calls.c.id.in_(ids)))
        with self._transaction() as connection:
            connection.execute(delete(_calls).where(_calls.c.sent_at < func.now() - _CALLS_KEPT_FOR))
            connection.execute(delete(_replicas).where(_replicas.c.expires_at < func.now() - _MISSED_FOR))

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]
            raise StorageError(f"The list of replicas in {self._url} cannot be used: {cause}") from None


def _exists(connection: Connection) -> bool:
    """The first replica creates the tables."""
    return connection.scalar(select(func.to_regclass(_replicas.name))) is not None
