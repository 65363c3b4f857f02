"""Where a command's release work runs: a server's warm actor, a Ray job of its own, or this process."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Protocol

from fulmen.jobs.release.command_step import CommandStep, Surroundings
from fulmen.jobs.release.loader import refuse_nesting
from fulmen.jobs.release.report import ReleaseReport, Ticket
from fulmen.platform.replicas import RunningServer, running_servers, server_with_ray
from fulmen.platform.runtime.executor import LostError, RayAccess
from fulmen.platform.runtime.process import Channel, _start
from fulmen.platform.settings import Settings, require_shared

_JOB = "fulmen.jobs.release.on_ray:run_steps"
_REVERTS = ("submit_rollback", "submit_retirement")

_logger = logging.getLogger("fulmen.release")


def carry_out(settings: Settings, submit: CommandStep, *, files: int = 0, wait: bool = True) -> ReleaseReport:
    """Queues some changes and sees them through. `submit` gives a ticket, and has to run `files` definition files."""
    with _venue_for(settings, submit, files) as venue:
        ticket = venue.run(submit)
        try:
            return _see_through(venue, ticket, wait)
        except LostError as error:
            _logger.warning("%s This command goes on with the release.", error)
    # The changes are in the queue, so this process can take them over, or wait for the one that does.
    return _see_through(_Here(settings), ticket, wait)


def _see_through(venue: "_Venue", ticket: Ticket, wait: bool) -> ReleaseReport:
    finish = CommandStep("finish", (ticket,))
    report: ReleaseReport = venue.run(finish if wait else CommandStep("report_of", (ticket,)))
    if not wait:
        venue.leave(finish)
    return report


def run_step(settings: Settings, step: CommandStep, *, files: int = 0) -> Any:
    with _venue_for(settings, step, files) as venue:
        return venue.run(step)


class _Venue(Protocol):
    """Where steps run."""

    def run(self, step: CommandStep) -> Any: ...

    def leave(self, finish: CommandStep) -> None:
        """Starts the step where it can go on after the command has ended."""


@contextmanager
def _venue_for(settings: Settings, first: CommandStep, files: int) -> Iterator[_Venue]:
    refuse_nesting()
    servers = running_servers(settings)
    server = server_with_ray(servers)
    if server is not None and files <= settings.warm_release_files:
        yield _OnServer(settings, server)
    elif server is not None and server.ray is not None:
        with _job(settings, server.ray) as job:
            yield job
    elif first.function in _REVERTS and settings.registry_url is not None:
        # It has no task to run, and has to work when the cluster's head does not.
        yield _Here(settings)
    elif settings.ray_dashboard_url is not None and first.function != "check":
        yield _ThroughJobsApi(settings)
    elif settings.ray_address is not None and not servers:
        with _job(settings, RayAccess(settings.ray_address, {})) as job:
            yield job
    else:
        yield _Here(settings)


class _Here:
    """Imports the queue only once it is chosen: that is most of what a command costs when a server does the work."""

    def __init__(self, settings: Settings) -> None:
        from fulmen.platform.stores import Stores

        self._stores = Stores(settings)

    def run(self, step: CommandStep) -> Any:
        from fulmen.jobs.release.background import leave_to_background
        from fulmen.platform.runtime.executor import DaemonThreads

        result = step.run(self._stores, DaemonThreads())
        if step.function == "finish" and not running_servers(self._stores.settings):
            # It may have taken over the work of others, which nobody would resume.
            leave_to_background(self._stores, even_if_fresh=False)
        return result

    def leave(self, finish: CommandStep) -> None:
        from fulmen.jobs.release.background import leave_to_background

        leave_to_background(self._stores, even_if_fresh=True)


class _ThroughJobsApi(_Here):
    """Definitions run here, where their files are. The cluster gets what they compile to, through the registry."""

    def __init__(self, settings: Settings) -> None:
        require_shared(settings, "The cluster at ray_dashboard_url has to reach this project's stores")
        from fulmen.jobs.release.dashboard import Dashboard

        super().__init__(settings)
        self._dashboard = Dashboard(self._stores)

    def run(self, step: CommandStep) -> Any:
        if step.function == "finish":
            self._send(step, wait=True)
            step = CommandStep("report_of", step.arguments)
        return super().run(step)

    def leave(self, finish: CommandStep) -> None:
        self._send(finish, wait=False)

    def _send(self, finish: CommandStep, *, wait: bool) -> None:
        (ticket,) = finish.arguments
        assert isinstance(ticket, Ticket)
        if ticket.submission is not None:
            self._dashboard.finish(ticket.submission, wait=wait)


class _OnServer:
    def __init__(self, settings: Settings, server: RunningServer) -> None:
        self._settings, self._server = settings, server

    def run(self, step: CommandStep) -> Any:
        return self._server.call("run", self._settings, Surroundings(), step)

    def leave(self, finish: CommandStep) -> None:
        self._server.call("leave", self._settings, Surroundings(), finish)


class _AsJob:
    def __init__(self, connection: Channel) -> None:
        self._connection = connection

    def run(self, step: CommandStep) -> Any:
        return self.ask((step, True))

    def leave(self, finish: CommandStep) -> None:
        self.ask((finish, False))

    def ask(self, message: object) -> Any:
        try:
            self._connection.send(message)
            outcome = self._connection.receive()
        except (EOFError, OSError):
            raise LostError("The release's Ray job ended before it answered.") from None
        return outcome.result()


@contextmanager
def _job(settings: Settings, ray: RayAccess) -> Iterator[_AsJob]:
    process, connection = _start(_JOB, ray.variables())
    connection.send(())
    with closing(connection):
        try:
            job = _AsJob(connection)
            job.ask((settings, ray))
            yield job
        except BaseException:
            process.kill()
            raise
        finally:
            # Leaving Ray takes a moment, for which the command need not wait.
            threading.Thread(target=process.wait, daemon=True).start()
