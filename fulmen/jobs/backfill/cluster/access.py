"""Which Ray a backfill uses, and reaching it without loading Ray into the caller's process."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection

from fulmen.errors import InputError
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps.receipts import Receipt
from fulmen.jobs.backfill.sweeps.workers import Call, Threads, Workers
from fulmen.platform.local_ray_keeper import kept
from fulmen.platform.servers import LostError, RayAccess, running_servers, server_with_ray
from fulmen.platform.settings import Settings


def is_connected() -> bool:
    """Whether this process has initialised Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def ray_of(settings: Settings) -> RayAccess | None:
    """That of the project's server on this machine, or else the one that its settings name."""
    if server := server_with_ray(running_servers(settings)):
        return server.ray
    return None if settings.ray_address is None else RayAccess(settings.ray_address, {})


def wants_ray(settings: Settings, asked: bool | None, work: int) -> bool:
    """A Ray of its own would only be slower than this machine's threads, so size alone never starts one."""
    if asked is not None:
        return asked
    return work > settings.backfill_local_values and (is_connected() or ray_of(settings) is not None)


@contextmanager
def workers_for(site: Site, *, on_ray: bool) -> Iterator[Workers]:
    if not on_ray:
        yield Threads(site)
        return
    site.mark()
    if is_connected():
        from fulmen.jobs.backfill.cluster.on_ray import RayTasks

        yield RayTasks(site.address())
        return
    access = ray_of(site.settings)
    if access is None and site.settings.ray_dashboard_url is not None:
        raise InputError("From this machine the cluster takes only whole jobs: use --submit, or set ray_address.")
    with kept(f"{__package__}.bridge") as connection:
        yield _Bridged(connection, site, access)


class _Bridged:
    """Ray reads its token and its switches as it is imported, so a process of its own joins or starts it."""

    def __init__(self, connection: Connection, site: Site, access: RayAccess | None) -> None:
        self._connection = connection
        self._send((access, site.address()))
        self._receive()

    def run(self, group: str, calls: Sequence[Call]) -> Generator[tuple[int, Receipt], None, None]:
        self._send((group, calls))
        for _ in calls:
            finished = self._receive()
            assert finished is not None
            yield finished

    def _send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise _lost() from None

    def _receive(self) -> tuple[int, Receipt] | None:
        try:
            outcome = self._connection.recv()
        except (EOFError, OSError):
            raise _lost() from None
        finished: tuple[int, Receipt] | None = outcome.result()
        return finished


def _lost() -> LostError:
    return LostError("The backfill has lost its Ray. With an output file, running it again resumes it.")
