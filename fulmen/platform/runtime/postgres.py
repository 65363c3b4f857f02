"""A connection that never waits for ever on a server that hangs or has vanished."""

import math
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from fulmen.platform.settings import bad_url

T = TypeVar("T")

#: In libpq's `options`, the settings that decide in which schema a table is found. A backslash escapes a space.
_SCHEMA_OPTION = re.compile(r"(?:^|\s)(?:-c\s*|--)(search[_-]path|role)=((?:\\.|\S)*)", re.IGNORECASE)


class _WatchedConnection(psycopg.Connection[Any]):
    """A statement may take any time, as one that waits for a lock does, while the server answers newcomers."""

    #: Of a new connection to this very server, among all that the URL lists.
    parameters: dict[str, Any]
    patience = math.inf

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return super().wait(self._watched(gen), *arguments, **options)

    def _watched(self, steps: PQGen[T]) -> PQGen[T]:
        look_at = time.monotonic() + self.patience
        try:
            awaited = next(steps)
            while True:
                ready = yield awaited
                if not ready and time.monotonic() > look_at:
                    self._check_server()
                    look_at = time.monotonic() + self.patience
                awaited = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result

    def _check_server(self) -> None:
        try:
            psycopg.connect(**self.parameters).close()
        except psycopg.errors.ConnectionTimeout:
            self.pgconn.finish()
            raise psycopg.OperationalError("the server has stopped answering") from None
        except psycopg.OperationalError:
            # A refusal, as when it has too many clients, is an answer.
            return


def connector(url: str, timeout: float) -> Callable[[], psycopg.Connection[Any]]:
    seconds = math.ceil(timeout)
    defaults = {
        "connect_timeout": seconds,
        "keepalives_idle": seconds,
        "keepalives_interval": seconds,
        "keepalives_count": 3,
        "tcp_user_timeout": 4000 * seconds,
        "fallback_application_name": "fulmen",
        "client_encoding": "utf8",
    }
    try:
        parameters: dict[str, Any] = defaults | conninfo_to_dict(url)
    except (psycopg.ProgrammingError, UnicodeError):
        # Its own words may quote the password.
        raise bad_url(url, "registry_url", "libpq cannot read it: check its options, and write % as %25") from None
    # Whatever the URL asks for: a standby may lag, and the online store would be rebuilt from its old manifest.
    parameters["target_session_attrs"] = "read-write"

    def connect() -> psycopg.Connection[Any]:
        # Nothing is prepared, so that a pooler may hand each transaction another session.
        connection = _WatchedConnection.connect(prepare_threshold=None, **parameters)
        info = connection.info
        server = {"host": info.host, "hostaddr": info.hostaddr, "port": info.port}
        connection.parameters, connection.patience = parameters | server, timeout
        try:
            _check_schema(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    return connect


def _check_schema(connection: psycopg.Connection[Any]) -> None:
    """A pooler may drop `options` without a word. Projects in different schemas would then share the same tables."""
    asked = {
        name.lower().replace("-", "_"): re.sub(r"\\(.)", r"\1", value)
        for name, value in _SCHEMA_OPTION.findall(connection.info.options)
    }
    for name, wanted in asked.items():
        [(actual,)] = connection.execute("SELECT current_setting(%s)", [name])
        # A session that has it from its user or its database spells the same list with other spaces.
        if actual.replace(" ", "") != wanted.replace(" ", ""):
            raise psycopg.OperationalError(
                f"its options set {name} to {wanted}, but the session has {actual}. A pooler such as PgBouncer drops "
                f"options: give the project a database of its own, or a user of its own with ALTER ROLE ... SET {name}"
            )
    connection.rollback()
