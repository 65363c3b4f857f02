"""A server's consumers of streams. Each is a process that runs every stream, and takes its share of the partitions.

They are apart from the replicas, since reading and storing a batch would hold the GIL that requests need. Ray Serve
runs them as the replicas of a deployment (see `deployment.py`). Without Ray they are the server's children.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fulmen.platform.runtime.process import Channel, ChildProcess
from fulmen.platform.runtime.threads import Periodic
from fulmen.platform.settings import Settings, on_this_node
from fulmen.platform.stores import Stores
from fulmen.serve.logs import start_logging

_RESTART_SECONDS = 1

_logger = logging.getLogger("fulmen.streams")


def consumer_count(settings: Settings) -> int:
    return settings.consumers if settings.streams else 0


class ConsumerHost:
    """Consumes for as long as it lives. The process is its own."""

    def __init__(self, settings: Settings, *, logs_to_file: bool = True) -> None:
        self._running = ExitStack()
        from fulmen.jobs.consume import hosting_consumers
        from fulmen.platform.online.lmdb_files import deferring_flushes
        from fulmen.serve.ingest import prepare_for_writing

        settings = on_this_node(settings)
        start_logging(settings, f"consumer-{os.getpid()}", to_file=logs_to_file)
        self._running.enter_context(deferring_flushes())
        prepare_for_writing()
        self._running.enter_context(hosting_consumers(Stores(settings)))

    def __del__(self) -> None:
        """Serve calls it when it stops the actor."""
        self._running.close()


@contextmanager
def consumer_processes(settings: Settings) -> Iterator[None]:
    """One that dies is started again. They are killed with the server, which at no instant loses or doubles a row."""

    def start() -> ChildProcess:
        return ChildProcess(f"{__name__}:_consume_in_child", settings)

    def restart_the_dead() -> None:
        for place, child in enumerate(children):
            if not child.is_alive:
                _logger.warning("A consumer of streams has died, and is started again.")
                child.close()
                children[place] = start()

    children = [start() for _ in range(consumer_count(settings))]
    with ExitStack() as leaving:
        leaving.callback(lambda: [child.close() for child in children])
        if children:
            leaving.enter_context(Periodic(restart_the_dead, _RESTART_SECONDS))
        yield


def _consume_in_child(server: Channel, settings: Settings) -> None:
    host = ConsumerHost(settings, logs_to_file=False)
    server.poll(None)
    del host
