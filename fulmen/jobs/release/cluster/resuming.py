"""A running server sees to it that the queue never stands still."""

import logging
import time
from typing import NoReturn

from fulmen.jobs.release.cluster.fleet import ServerFleet
from fulmen.jobs.release.commands import resume
from fulmen.jobs.release.lease import needs_a_runner
from fulmen.platform.fleet import Workers
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores

_SECONDS_BETWEEN_LOOKS = 0.5

_logger = logging.getLogger("fulmen.release")


def keep_resuming(settings: Settings, workers: Workers) -> NoReturn:
    """Takes over whatever nobody attends to, such as the work of a coordinator that died."""
    # The queue is the whole project's, whichever models this server is kept to.
    stores = Stores(settings.model_copy(update={"models": ()}))
    reported: set[str] = set()
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        try:
            with stores.registry.read() as registry:
                is_needed = needs_a_runner(registry)
            if is_needed:
                # One runner is enough: while its workers run a slow model check, it goes on taking over other work.
                resume(stores, ServerFleet(stores.settings), workers)
        except Exception as error:
            # Whatever it is, this loop is the last that would take the queue up again.
            if str(error) not in reported:
                reported.add(str(error))
                _logger.error("The release queue cannot go on: %s", error)
