"""The records of bearer tokens. A revoked one stays, so that revoking the last does not open a server."""

import time
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from fulmen.platform.registry.schema import tokens


class TokenRecord(NamedTuple):
    name: str
    #: The token's SHA-256, in hexadecimal. The token itself is stored nowhere.
    digest: str
    #: Joined by "+".
    scopes: str
    created_at: float | None = None
    revoked_at: float | None = None


class Tokens:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def all(self) -> list[TokenRecord]:
        """Oldest first."""
        query = select(*(tokens.c[name] for name in TokenRecord._fields)).order_by(tokens.c.created_at)
        return list(map(TokenRecord._make, self._connection.execute(query).all()))

    def add(self, record: TokenRecord) -> None:
        self._connection.execute(insert(tokens), record._asdict())

    def revoke(self, name: str) -> None:
        is_it = tokens.c.name == name, tokens.c.revoked_at.is_(None)
        self._connection.execute(update(tokens).where(*is_it).values(revoked_at=time.time()))

    def forget_revoked(self) -> int:
        return self._connection.execute(delete(tokens).where(tokens.c.revoked_at.is_not(None))).rowcount
