"""Applies what the online store lacks in a child process, for an engine that lives in its user's program.

That program may fork or exit at any moment. A thread in the middle of a rebuild holds locks in Python, LMDB, SQLite and
Numba, so the fork would have to wait for the whole rebuild, or leave its child with locks that nobody releases.
"""

import os
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from fulmen.errors import FulmenError, StorageError
from fulmen.platform.children import Child, connection_to_parent, describe_ending, end_group, start_connected
from fulmen.platform.maintenance.tidying import conform
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores

IDLE_SECONDS = 60.0

_PARENT_CHECK_SECONDS = 0.5


class SyncProcess:
    """For one thread. The process starts on first use, and stays a while, since more work tends to follow."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._running: tuple[Child, Connection] | None = None
        self._used_at = 0.0

    def sync(self, source: Source) -> None:
        if self._running is None:
            self._running = start_connected(__name__)
        child, channel = self._running
        try:
            channel.send((self._settings, os.getpid(), source))
            failure = channel.recv()
        except (EOFError, OSError):
            self.close()
            failure = f"The process that updates the online store {describe_ending(child)}."
        self._used_at = time.monotonic()
        if failure is not None:
            raise StorageError(failure)

    def close_if_idle(self) -> None:
        if time.monotonic() > self._used_at + IDLE_SECONDS:
            self.close()

    def close(self) -> None:
        if self._running is not None:
            (child, channel), self._running = self._running, None
            end_group(child)
            channel.close()


def _exit_with(parent: int) -> None:
    """The end of the connection is not enough to go by: a fork of the parent holds it open. A kill tears no batch."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(0)


def _main(channel: Connection) -> None:
    settings, parent, source = channel.recv()
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    stores = Stores(settings)
    while True:
        failure = None
        try:
            conform(stores, [source])
            stores.online.catch_up(stores.log, [source])
        except Exception as error:
            failure = str(error) if isinstance(error, FulmenError) else traceback.format_exc()
        channel.send(failure)
        _, _, source = channel.recv()


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _main(connection_to_parent())
