"""The parts of a command's work that can be sent to another process, and what such a process does between them."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from fulmen.errors import FulmenError
from fulmen.jobs.release.cluster.fleet import ServerFleet
from fulmen.jobs.release.lease import needs_a_runner
from fulmen.jobs.release.report import ReleaseReport, Ticket
from fulmen.jobs.release.run import finish, resume
from fulmen.platform.fleet import Workers
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores

#: It has to pickle: a module-level function, or a `partial` of one.
Step = Callable[[Stores, Workers], Any]

_SECONDS_BETWEEN_LOOKS = 0.5

_logger = logging.getLogger("fulmen.release")


@dataclass(frozen=True)
class Surroundings:
    """What a command's own children would inherit from it, and so what its definitions expect."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    folder: str = field(default_factory=os.getcwd)


def finish_on_servers(stores: Stores, workers: Workers, ticket: Ticket) -> ReleaseReport:
    return finish(stores, ServerFleet(stores.settings), workers, ticket)


def keep_resuming(settings: Settings, workers: Workers) -> NoReturn:
    """Takes over whatever nobody attends to, such as the work of a coordinator that died."""
    # The queue is the whole project's, whichever models this server is kept to.
    stores = Stores(settings.model_copy(update={"models": ()}))
    reported: set[str] = set()

    @contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except FulmenError as error:
            if str(error) not in reported:
                reported.add(str(error))
                _logger.error("The release queue cannot go on: %s", error)

    @reporting()
    def take_over() -> None:
        resume(stores, ServerFleet(stores.settings), workers)

    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        with reporting(), stores.registry.read() as registry:
            if needs_a_runner(registry):
                # In a new thread, since what the last one took over may be a slow model check.
                threading.Thread(target=take_over, daemon=True).start()
