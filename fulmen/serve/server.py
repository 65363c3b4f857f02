"""Starting and stopping a server, on Ray Serve or in this process. The calling process never imports Ray."""

import os
import resource
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from fulmen.errors import FulmenError
from fulmen.platform.replicas import listening
from fulmen.platform.runtime.process import Channel, supervised, temp_root
from fulmen.platform.settings import Settings
from fulmen.serve.addresses import free_address, listen, url_of

REPLICA = "fulmen.serve.replica:Replica"

# The usual soft limit is 1,024, which a few callers with idle connections would use up. macOS allows no more than this.
_OPEN_FILES = 10_240


@dataclass(frozen=True)
class Server:
    """A deployment that is answering."""

    url: str
    _driver: Channel

    def wait(self) -> NoReturn:
        """Blocks until interrupted, or raises if Ray fails."""
        while True:
            _receive(self._driver)


@contextmanager
def serving(settings: Settings, replica: str = REPLICA) -> Iterator[Server]:
    """Serves on Ray for the length of the block, which is entered once every replica answers.

    `replica` names the class to deploy. Each actor calls it with the settings and its own name, and serves its `app`.
    """
    # A joined cluster may rightly hold the port already.
    if settings.ray_address is None or settings.port == 0:
        host, port = free_address(settings.host, settings.port)
        settings = settings.model_copy(update={"host": host, "port": port})
    with supervised("fulmen.serve.driver:drive", settings, replica) as driver:
        yield Server(_receive(driver), driver)


def _receive(driver: Channel) -> str:
    message: str | FulmenError = FulmenError("Ray stopped unexpectedly.")
    with suppress(EOFError, ConnectionError):
        message = driver.receive()
    if isinstance(message, FulmenError):
        raise message
    return message


def serve_without_ray(settings: Settings, on_ready: Callable[[str], None]) -> None:
    """Serves the same app in this process until SIGINT or SIGTERM. `on_ready` gets the URL."""
    import uvicorn

    from fulmen.jobs.release.background import keep_resuming
    from fulmen.platform.runtime.executor import DaemonThreads
    from fulmen.serve.middleware import HeaderTimeoutProtocol
    from fulmen.serve.replica import Replica

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    with (
        listen(settings.host, settings.port) as listener,
        tempfile.TemporaryDirectory(prefix="fulmen-", dir=temp_root()) as folder,
    ):
        # Containers that share a registry may have the same process ID.
        replica = Replica(settings, f"process-{os.getpid()}-{secrets.token_hex(3)}")
        protocol: Any = partial(HeaderTimeoutProtocol, settings.receive_timeout)
        server = uvicorn.Server(uvicorn.Config(replica.app, http=protocol, log_level="warning", access_log=False))
        with closing(replica), listening(settings, {"replicas": replica.control}, Path(folder)):
            replica.follow()
            threading.Thread(target=keep_resuming, args=(settings, DaemonThreads()), daemon=True).start()
            on_ready(url_of(*listener.getsockname()[:2]))
            server.run([listener])
