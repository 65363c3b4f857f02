"""A runner's lease in the registry. Whoever finds it lapsed takes over the runner's work."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self
from uuid import uuid4

from fulmen.errors import StorageError
from fulmen.platform.registry import Registry, Writing

_RENEWALS_IN_A_LEASE = 4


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
