"""Who may do what over HTTP."""

import hmac
import logging
import threading
from typing import NamedTuple

from fulmen.errors import InputError
from fulmen.platform.registry import Registry
from fulmen.platform.registry.tokens import TokenRecord
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores
from fulmen.platform.tokens import digest_of, in_registry, in_settings, scopes_of
from fulmen.serve.addresses import is_loopback
from fulmen.serve.api.refusals import Refusal

_SECONDS_BETWEEN_POLLS = 0.5
_INDEX_BYTES = 8

_logger = logging.getLogger("fulmen.access")


def refuse_open_host(settings: Settings) -> None:
    """Raises if a server with these settings would face the network without a token."""
    if is_loopback(settings.host) or settings.insecure or settings.token_hashes:
        return
    if all(record.revoked_at is not None for record in in_registry(Stores(settings).registry)):
        raise InputError(
            f"Other machines can reach {settings.host}, and the project has no token, so anyone could read features "
            "and send rows. Create one with `fulmen token create NAME`, or serve all the same with --insecure."
        )


class _Holder(NamedTuple):
    name: str
    digest: bytes
    scopes: frozenset[str]


class Access:
    """The tokens as this replica last read them. No request waits for the registry, or fails with it."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings, self._registry = settings, registry
        #: Never goes back to false, whatever becomes of the tokens or the registry.
        self.requires_token = not (is_loopback(settings.host) or settings.insecure)
        self._holders: dict[bytes, _Holder] = {}
        self._registered: list[TokenRecord] = []
        self._reading = threading.Lock()
        self.refresh()

    def keep_refreshing(self, stop: threading.Event) -> None:
        is_reported = False
        while not stop.wait(_SECONDS_BETWEEN_POLLS):
            try:
                self.refresh()
                is_reported = False
            except Exception as error:
                if not is_reported:
                    _logger.error("The tokens stay as they were last read: %s", error)
                is_reported = True

    def refresh(self) -> None:
        with self._reading:
            registered = in_registry(self._registry)
            # A registry whose file has gone reads as empty, and counts as down.
            if registered or not self._registered or self._registry.exists():
                self._registered = registered
            records = [*self._registered, *in_settings(self._settings)]
            holders = (
                _Holder(one.name, bytes.fromhex(one.digest), scopes_of(one)) for one in records if not one.revoked_at
            )
            self._holders = {holder.digest[:_INDEX_BYTES]: holder for holder in holders}
            self.requires_token = self.requires_token or bool(records)

    def admit(self, authorization: bytes, scope: str) -> str:
        """The name of the header's token, if that has the scope."""
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            cause = 'This server requires a token. Send the header "Authorization: Bearer TOKEN".'
            raise Refusal(401, cause, {"WWW-Authenticate": "Bearer"})
        digest = digest_of(token.strip())
        # The lookup's time can tell only of a part of the hash, which says nothing of the token.
        holder = self._holders.get(digest[:_INDEX_BYTES])
        if holder is None or not hmac.compare_digest(holder.digest, digest):
            raise Refusal(401, "The token is unknown or revoked.", {"WWW-Authenticate": 'Bearer error="invalid_token"'})
        if scope not in holder.scopes:
            challenge = {"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="{scope}"'}
            raise Refusal(403, f'The token "{holder.name}" lacks the {scope} scope.', challenge)
        return holder.name
