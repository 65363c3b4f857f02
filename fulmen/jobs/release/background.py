"""Sees the queue through when no command waits."""

import logging
import time
from concurrent.futures import Executor
from typing import NoReturn

from fulmen.errors import StorageError
from fulmen.jobs.release.api import resume
from fulmen.jobs.release.fleet import ServerFleet
from fulmen.jobs.release.rollout import needs_a_runner
from fulmen.platform.runtime.executor import DaemonThreads
from fulmen.platform.runtime.process import Channel, start_detached
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores

# A process that sees the queue through when no command waits and no server runs. It ends when the queue is empty.

LOG_FILE = "queue.log"


def leave_to_background(stores: Stores, *, even_if_fresh: bool) -> None:
    """Starts one if something in the queue is unattended. A fresh submission is else left to its own command."""
    if not stores.registry.exists():
        return
    with stores.registry.read() as registry:
        if not (needs_a_runner(registry, grace=0) if even_if_fresh else needs_a_runner(registry)):
            return
    settings = stores.settings
    try:
        start_detached(f"{__name__}:_resume", settings, log=settings.data_dir / LOG_FILE)
    except OSError as error:
        raise StorageError(f"The changes are queued, but no process could be started for them: {error}") from None


def _resume(_: Channel, settings: Settings) -> None:
    resume(Stores(settings), ServerFleet(settings), DaemonThreads())


# A running server sees to it that the queue never stands still.

_SECONDS_BETWEEN_LOOKS = 0.5

_logger = logging.getLogger("fulmen.release")


def keep_resuming(settings: Settings, workers: Executor) -> NoReturn:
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
