"""Lets the writers of a source take turns. It only saves work: what keeps them from harm is the fence of each shard."""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fulmen.errors import StorageError
from fulmen.platform.online.redis.client import Call, Client
from fulmen.platform.online.redis.keyspace import Keyspace
from fulmen.platform.online.redis.scripts import LOCK

_RENEWALS_IN_A_LEASE = 4
_LONGEST_PAUSE = 0.1


class BusyError(StorageError):
    """Another writer is at work, and this one was not to wait."""


@contextmanager
def locked(client: Client, keys: Keyspace, token: str, lease: float, *, wait: bool) -> Iterator[None]:
    """A holder that dies, or stalls, loses the lock within `lease` seconds."""

    def hold(seconds: float) -> bool:
        return bool(client.run([Call(0, LOCK, keys.markers[0], (token, round(seconds * 1000)))])[0].value)

    def keep_holding() -> None:
        while not ended.wait(lease / _RENEWALS_IN_A_LEASE):
            with suppress(StorageError):
                hold(lease)

    started = time.monotonic()
    while not hold(lease):
        if not wait:
            raise BusyError("Another process is writing to the online store.")
        time.sleep(min(0.002 + (time.monotonic() - started) / 10, _LONGEST_PAUSE) * random.uniform(0.5, 1))
    ended = threading.Event()
    renewer = threading.Thread(target=keep_holding, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        ended.set()
        renewer.join()
        with suppress(StorageError):
            hold(0)
