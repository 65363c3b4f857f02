"""A runner's lease in the registry. Whoever finds it lapsed takes over the runner's work."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self
from uuid import uuid4

from fulmen.errors import StorageError
from fulmen.platform.registry import Reading, Registry, Writing

#: For this long a submission is left to the command that made it.
SECONDS_OF_GRACE = 5
_RENEWALS_IN_A_LEASE = 4


def unattended(registry: Reading, grace: float = 0) -> list[int]:
    """The submissions with open changes and no runner."""
    owners = registry.queue.open_submissions()
    alive = registry.runners.alive() if owners else set()
    orphans = registry.queue.submissions(id for id, owner in owners.items() if owner not in alive)
    return [id for id, one in sorted(orphans.items()) if one.owner or one.created_at <= time.time() - grace]


def needs_a_runner(registry: Reading, grace: float = SECONDS_OF_GRACE) -> bool:
    return bool(unattended(registry, grace)) or not (registry.releases.is_settled() or has_coordinator(registry))


def has_coordinator(registry: Reading) -> bool:
    token = registry.runners.coordinator()
    return token is not None and token in registry.runners.alive()


class Lease:
    """Held for the length of a `with` block. Each write checks for itself that the work is still this runner's."""

    def __init__(self, registry: Registry, seconds: float) -> None:
        self.token = uuid4().hex
        self._registry, self._seconds = registry, seconds
        self._ended = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._renewer.ident is not None:
            self._renewer.join()
            with suppress(StorageError), self._registry.write() as registry:
                registry.runners.leave(self.token)

    @contextmanager
    def write(self) -> Iterator[Writing]:
        """The first write takes the lease, so a runner that finds nothing to do leaves no trace."""
        with self._registry.write() as registry:
            yield registry
            # Last, since a long transaction keeps the renewing thread out.
            registry.runners.renew(self.token, self._seconds)
        if self._renewer.ident is None:
            self._renewer.start()

    def _keep_renewing(self) -> None:
        while not self._ended.wait(self._seconds / _RENEWALS_IN_A_LEASE):
            with suppress(StorageError), self._registry.write(is_news=False) as registry:
                registry.runners.renew(self.token, self._seconds)
