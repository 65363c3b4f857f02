"""The queue and the replicas, which every open page asks for again and again."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from fulmen.errors import FulmenError
from fulmen.jobs.release.cluster.fleet import ServerFleet
from fulmen.platform.descriptions import describe_releases
from fulmen.platform.fleet import ReplicaState
from fulmen.platform.stores import Stores
from fulmen.serve.giving_way import giving_way

_MOST_QUEUED_LISTED = 100
_SECONDS_FOR_A_PART = 3
_SECONDS_OF_FRESHNESS = 0.5
#: A long queue is read less often, so that reading it takes at most this share of a core.
_SHARE_OF_A_CORE = 0.05


class _Reading:
    """One for all who ask: however many pages are open, and even if it hangs, it holds one thread."""

    def __init__(self, read: Callable[[], object]) -> None:
        self._read = read
        self._thread = ThreadPoolExecutor(1, "fulmen-console-status")
        self._latest: Future[dict[str, Any]] | None = None
        self._fresh_until = 0.0

    async def get(self) -> dict[str, Any]:
        """Has either `value` or `error`."""
        if self._latest is None or (self._latest.done() and time.monotonic() > self._fresh_until):
            self._latest = self._thread.submit(self._work)
        done, _ = await asyncio.wait([asyncio.wrap_future(self._latest)], timeout=_SECONDS_FOR_A_PART)
        return done.pop().result() if done else {"error": f"There was no answer within {_SECONDS_FOR_A_PART} s."}

    def _work(self) -> dict[str, Any]:
        started = time.thread_time()
        try:
            with giving_way():
                return {"value": self._read()}
        except FulmenError as error:
            return {"error": str(error)}
        finally:
            pause = max(_SECONDS_OF_FRESHNESS, (time.thread_time() - started) / _SHARE_OF_A_CORE)
            self._fresh_until = time.monotonic() + pause


class Status:
    """The parts are read apart, so that a registry that is down does not hide the replicas."""

    def __init__(self, stores: Stores, own: Callable[[], ReplicaState]) -> None:
        self._stores, self._own = stores, own
        self._releases = _Reading(lambda: describe_releases(stores.registry, _MOST_QUEUED_LISTED))
        self._replicas = _Reading(self._read_replicas)

    async def get(self) -> dict[str, Any]:
        releases, replicas = await asyncio.gather(self._releases.get(), self._replicas.get())
        return {"answered_by": asdict(self._own()), "releases": releases, "replicas": replicas}

    def _read_replicas(self) -> list[dict[str, Any]]:
        # An app that is mounted in someone's own server has left no record for the fleet to find.
        states = {state.name: state for state in (self._own(), *ServerFleet(self._stores.settings).replicas())}
        return [asdict(states[name]) for name in sorted(states)]
