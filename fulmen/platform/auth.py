"""Making, listing and revoking bearer tokens. Only their hashes are kept, in the registry or in the settings."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable
from typing import Any

from fulmen.errors import InputError, NotFoundError, suggestion
from fulmen.masking import TOKEN_PREFIX
from fulmen.operators.types import epoch_text
from fulmen.platform.registry.registry import Registry, TokenRecord
from fulmen.platform.settings import Settings

READ, INGEST, ADMIN = SCOPES = ("read", "ingest", "admin")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_SECRET_BYTES = 32


def digest_of(token: bytes) -> bytes:
    """A token is 256 random bits, so neither a salt nor a slow hash would make it harder to guess."""
    return hashlib.sha256(token).digest()


def scopes_of(record: TokenRecord) -> frozenset[str]:
    """All that the token may do."""
    listed = record.scopes.split("+")
    return frozenset(SCOPES if ADMIN in listed else listed)


def new_token(name: str, scopes: Iterable[str]) -> tuple[str, TokenRecord]:
    """The token, and what is kept of it. Stores nothing."""
    if not _NAME.fullmatch(name):
        raise InputError(
            f'A token\'s name is up to 64 letters, digits, "_", "." and "-", as in "ranker", not "{name}".'
        )
    wanted = set(scopes)
    if not wanted or not wanted <= set(SCOPES):
        unknown = min(wanted - set(SCOPES), default="")
        raise InputError(f'There is no scope "{unknown}".{suggestion(unknown, SCOPES)}')
    token = TOKEN_PREFIX + secrets.token_hex(_SECRET_BYTES)
    listed = "+".join(scope for scope in SCOPES if scope in wanted)
    return token, TokenRecord(name, digest_of(token.encode()).hex(), listed, time.time())


def as_setting(record: TokenRecord) -> str:
    return f"{record.name}:{record.scopes}:{record.digest}"


def in_settings(settings: Settings) -> list[TokenRecord]:
    entries = (entry.split(":") for entry in settings.token_hashes)
    return [TokenRecord(name, digest, scopes) for name, scopes, digest in entries]


def in_registry(registry: Registry) -> list[TokenRecord]:
    with registry.read() as reading:
        return reading.tokens.all()


def create_token(registry: Registry, settings: Settings, name: str, scopes: Iterable[str]) -> str:
    token, record = new_token(name, scopes)
    with registry.write(is_news=False) as writing:
        existing = (*writing.tokens.all(), *in_settings(settings))
        if any(other.name == name and other.revoked_at is None for other in existing):
            raise InputError(f'There is a token named "{name}" already. Revoke it first, or choose another name.')
        writing.tokens.add(record)
    return token


def revoke_token(registry: Registry, settings: Settings, name: str) -> None:
    """Revoking one again changes nothing."""
    if any(record.name == name for record in in_settings(settings)):
        raise InputError(
            f'The token "{name}" is in the token_hashes setting. Take it out there, and restart the server.'
        )
    names = {record.name for record in in_registry(registry)}
    if name not in names:
        raise NotFoundError(f'There is no token "{name}".{suggestion(name, names)}')
    with registry.write(is_news=False) as writing:
        writing.tokens.revoke(name)


def forget_revoked_tokens(registry: Registry) -> int:
    with registry.write(is_news=False) as writing:
        return writing.tokens.forget_revoked()


def describe_tokens(registry: Registry, settings: Settings) -> list[dict[str, Any]]:
    """Without their hashes."""
    return [
        {
            "name": record.name,
            "scopes": record.scopes.split("+"),
            "kept_in": place,
            "created_at": epoch_text(record.created_at, "seconds"),
            "revoked_at": epoch_text(record.revoked_at, "seconds"),
        }
        for place, records in (("settings", in_settings(settings)), ("registry", in_registry(registry)))
        for record in records
    ]
