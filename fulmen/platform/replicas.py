"""How a command reaches the replicas that serve its project."""

import json
import logging
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from functools import cache
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any, Protocol, TypeVar

from fulmen.errors import FulmenError, StorageError
from fulmen.platform.runtime.executor import CallOutcome, LostError, RayAccess
from fulmen.platform.settings import Settings

# What the release queue asks of the replicas that serve a project, and of wherever its work runs.

T = TypeVar("T")

#: Long enough for a replica to compile every kernel on a busy machine.
SECONDS_FOR_A_CALL = 600


@dataclass(frozen=True)
class ReplicaState:
    name: str
    release: int
    #: The ID of its plan.
    plan: str


@dataclass(frozen=True)
class Probe:
    """A request made from a stored row. Candidate fields stand in the request."""

    request: Mapping[str, object]
    at: datetime


@dataclass(frozen=True)
class GateRules:
    """Those of a command's settings that its rollout holds the replicas to."""

    lease_seconds: float
    error_rate: float
    latency_ms: float

    @staticmethod
    def of(settings: Settings) -> "GateRules":
        return GateRules(settings.lease_seconds, settings.gate_error_rate, settings.gate_latency_ms)


@dataclass(frozen=True)
class GateFailure:
    cause: str
    #: The changed features to blame, where the gate can tell.
    guilty: tuple[str, ...] = ()


class Fleet(Protocol):
    def replicas(self) -> list[ReplicaState]: ...

    def roll_out(self, release: int, probes: Sequence[Probe], changed: Sequence[str]) -> GateFailure | None:
        """Activates a proposed release one replica at a time, gating the `changed` features.

        Raises for a fault that is no feature's. After that or a failure, every replica is on the committed release.
        """

    def settle(self, release: int) -> None:
        """Returns once every replica is on this committed release, or a later one."""


# How a command reaches the running servers of its project.
#
# Each server listens on a Unix socket in a private folder, and leaves a record in the project that only its user can
# read. Both ends prove that they hold the record's key before anything is unpickled. A record whose socket takes no
# connection was left by a server that was killed.

Methods = Mapping[str, Callable[..., object]]

#: Raise it when a call, or a class that one pickles, changes. A record may gain fields, but never loses one.
_PROTOCOL = 1
_FOLDER = "servers"
_SECONDS_TO_GREET = 60

_logger = logging.getLogger("fulmen.servers")


@dataclass(frozen=True)
class RunningServer:
    socket: str
    key: str = field(repr=False)
    pid: int
    #: Tells a copy of the project's folder from the one that is served.
    data_dir: str
    python: str
    ray: RayAccess | None
    protocol: int = _PROTOCOL

    def call(self, method: str, *arguments: object) -> Any:
        """Raises what the method raised, or LostError."""
        if self.protocol != _PROTOCOL:
            raise FulmenError(
                f"This project's server, process {self.pid}, runs another version of Fulmen than this command. "
                "Restart it with this version, or run the command with the server's."
            )
        try:
            with Client(self.socket, "AF_UNIX") as connection:
                if not connection.poll(_SECONDS_TO_GREET):
                    raise FulmenError(f"This project's server, process {self.pid}, does not answer. Is it suspended?")
                answer_challenge(connection, self.key.encode())
                deliver_challenge(connection, self.key.encode())
                connection.send((method, arguments))
                outcome = connection.recv()
        except (OSError, EOFError, AuthenticationError):
            raise LostError(f"This project's server, process {self.pid}, has stopped.") from None
        return outcome.result()

    def is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(self.socket)
            except BlockingIOError:
                return True
            except OSError:
                return False
        return True


def find_ray(settings: Settings) -> RayAccess | None:
    """The Ray of the project's server on this machine, or else the one that its settings name."""
    if server := server_with_ray(running_servers(settings)):
        return server.ray
    return None if settings.ray_address is None else RayAccess(settings.ray_address, {})


def running_servers(settings: Settings) -> list[RunningServer]:
    return [server for _, server in _records(settings) if server and server.is_listening()]


def server_with_ray(servers: Iterable[RunningServer]) -> RunningServer | None:
    """One that can work for this process: another Python may hold another Fulmen, or lack what definitions import."""
    # By folder, since `python` and `python3` there are one environment, and links lead out of it.
    ours = Path(sys.executable).parent
    return next((server for server in servers if server.ray and Path(server.python).parent == ours), None)


def _records(settings: Settings) -> Iterator[tuple[Path, RunningServer | None]]:
    """Every record of this user's, and its server unless the record is damaged or came with a copied folder."""
    for path in sorted((settings.data_dir / _FOLDER).glob("*.json")):
        try:
            if path.stat().st_uid != os.getuid():
                _warn_of_stranger(path)
                continue
            server = _from_record(json.loads(path.read_bytes()))
            yield path, server if server.data_dir == str(settings.data_dir.resolve()) else None
        except (OSError, ValueError, TypeError, KeyError):
            yield path, None


def _from_record(record: dict[str, Any]) -> RunningServer:
    """Passes over what a later version has added, lest its server be taken for dead and miss the gate."""
    known = {one.name: record[one.name] for one in fields(RunningServer)}
    if ray := known["ray"]:
        known["ray"] = RayAccess(ray["address"], ray["environment"])
    return RunningServer(**known)


@cache
def _warn_of_stranger(path: Path) -> None:
    """Once for each record."""
    _logger.warning("%s is another user's. If that server is running, it follows releases without a gate.", path)


@contextmanager
def listening(settings: Settings, methods: Methods, folder: Path, ray: RayAccess | None = None) -> Iterator[None]:
    """Answers calls to `methods` for the length of the block, each in a thread. `folder` is private to this user."""
    address = str(folder / "control")
    data_dir = str(settings.data_dir.resolve())
    server = RunningServer(address, secrets.token_hex(32), os.getpid(), data_dir, sys.executable, ray)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        threading.Thread(target=_accept, args=(listener, server.key.encode(), methods), daemon=True).start()
        record = _publish(settings, server)
        try:
            yield
        finally:
            record.unlink(missing_ok=True)
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def _publish(settings: Settings, server: RunningServer) -> Path:
    folder = settings.data_dir / _FOLDER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, other in _records(settings):
            if other is None or not other.is_listening():
                path.unlink(missing_ok=True)
        # A temporary file is readable by its owner alone.
        with tempfile.NamedTemporaryFile("w", dir=folder, prefix="", delete=False) as draft:
            json.dump(asdict(server), draft)
        return Path(draft.name).rename(f"{draft.name}.json")
    except OSError as error:
        raise StorageError(f"The server cannot leave its record in {folder}: {error}") from None


def _accept(listener: socket.socket, key: bytes, methods: Methods) -> None:
    with suppress(OSError):
        while True:
            connection = Connection(listener.accept()[0].detach())
            threading.Thread(target=_answer, args=(connection, key, methods), daemon=True).start()


def _answer(connection: Connection, key: bytes, methods: Methods) -> None:
    with connection, suppress(OSError, EOFError, AuthenticationError):
        deliver_challenge(connection, key)
        answer_challenge(connection, key)
        method, arguments = connection.recv()
        connection.send(CallOutcome.of(methods[method], *arguments))
