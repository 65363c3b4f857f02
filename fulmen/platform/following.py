"""`project.engine(follow=True)`: an engine that moves to each committed release by itself.

It holds one plain engine, which a background thread replaces. As a replica's follower does, that thread builds only
what has changed, warms it, and then swaps one reference. Unlike a replica it only reads the registry, so it takes no
part in a release's gate, and no command waits for it.
"""

import inspect
import logging
import os
import weakref
from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import Any

from fulmen.errors import StorageError
from fulmen.platform.background import SyncProcess
from fulmen.platform.engine import Engine
from fulmen.platform.runtime.threads import ForkLock, Periodic, yielding_gil
from fulmen.platform.stores import Stores

POLL_SECONDS = 0.25
_RETRY_SECONDS = 2

_logger = logging.getLogger("fulmen.plan")

_building = ForkLock()


class ReleaseFollower:
    """Keeps `engine` on the committed release, until it is stopped."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._engine = stores.engine()
        self._threads: dict[int, Periodic] = {}
        self._start()

    def engine(self) -> Engine:
        # A fork has none of its parent's threads.
        if os.getpid() not in self._threads:
            self._start()
        return self._engine

    def stop(self) -> None:
        """Does not wait."""
        if thread := self._threads.get(os.getpid()):
            thread.stop()

    def _start(self) -> None:
        thread = Periodic(self._follow, POLL_SECONDS, "An engine stays on its release for now.", _logger)
        if self._threads.setdefault(os.getpid(), thread) is not thread:
            thread.stop()

    def _follow(self) -> None:
        stores, old, thread = self._stores, self._engine, self._threads[os.getpid()]
        thread.seconds = _RETRY_SECONDS
        with _building, stores.registry.read() as registry:
            committed = registry.live_release()
        if committed < old.release:
            # A registry that has been removed reads as empty.
            raise StorageError(f"The registry {stores.registry.name} is gone, or is older than release {old.release}.")
        if committed > old.release:
            with _building, yielding_gil():
                plan, release = stores.load_plan(committed, old.plan, stores.settings.models)
                new = Engine(plan, old.store, old.udfs, release)
                new.warm()
            self._build_indexes()
            self._engine = new
        thread.seconds = POLL_SECONDS

    def _build_indexes(self) -> None:
        """A release builds the index of a new key in its own online store, which need not be this machine's."""
        stores = self._stores
        try:
            with _building:
                states = [(source, stores.online.state(name)) for name, source in stores.registered_sources().items()]
            with closing(SyncProcess(stores.settings)) as process:
                for source, state in states:
                    if state is None or not set(source.keys) <= set(state.keys):
                        process.sync(source)
        except StorageError as error:
            # A rollback must not wait for a store that is down.
            _logger.warning("Features that read the online store may not be ready. %s", error)


class FollowingEngine(Engine):
    """The live features as one plan, in this process. It is thread-safe, and follows releases and rollbacks.

    Each call is answered wholly by the release that was served when it began.
    """

    def __init__(self, stores: Stores) -> None:
        self._follower = ReleaseFollower(stores)
        weakref.finalize(self, self._follower.stop)

    @property
    def release(self) -> int:  # type: ignore[override]
        return self._follower.engine().release

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._follower.engine(), name)

    def __repr__(self) -> str:
        return f"{repr(self._follower.engine()).removesuffix('>')}, following releases>"


def _on_one_release(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: FollowingEngine, /, *arguments: Any, **options: Any) -> Any:
        return method(self._follower.engine(), *arguments, **options)

    return call


for _name, _method in inspect.getmembers(Engine, inspect.isfunction):
    if not _name.startswith("_"):
        setattr(FollowingEngine, _name, _on_one_release(_method))
