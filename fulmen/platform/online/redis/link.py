"""One connection to one server, which knows the life of the server that it speaks to."""

import ipaddress
import re
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import hiredis
from redis import Connection, RedisError, ResponseError, SSLConnection

from fulmen.platform.online.redis.address import Address, Endpoint
from fulmen.platform.online.redis.scripts import SCRIPTS

Command = tuple[bytes | str | int, ...]

#: Past the deadline, what has already arrived is still taken.
_LEAST_WAIT = 0.005
_OLDEST_VERSION = 7
# Its stub allows one argument only.
_pack = cast(Callable[[Command], bytes], hiredis.pack_command)
_STATS = _pack(("INFO", "stats"))
_EVICTIONS = re.compile(rb"\nevicted_keys:(\d+)")


class UnfitServerError(RedisError):
    """The server answers, but cannot hold the store."""


class TlsConnection(SSLConnection):
    """The nodes of a cluster announce one another by IP address, and their certificates are mostly for host names.

    So a node that is reached by such an address may show a certificate for any host that the URL names.
    """

    def __init__(self, seeds: Sequence[Endpoint], **options: Any) -> None:
        super().__init__(**options)
        self._names = list(dict.fromkeys([*(host for host, _ in seeds), self.host]))
        if (self.host, self.port) in seeds or not _is_ip_address(self.host):
            self._names = [self.host]

    def _connect(self) -> socket.socket:
        for name in self._names[:-1]:
            with suppress(ssl.SSLCertVerificationError):
                return self._connect_as(name)
        return self._connect_as(self._names[-1])

    def _connect_as(self, name: str) -> socket.socket:
        plain, host = Connection._connect(self), self.host  # type: ignore[no-untyped-call]
        # redis-py checks the certificate against `host`, and has no option for another name.
        self.host = name
        try:
            # Wrapping detaches the plain socket, so this closes it only after a failure.
            with plain:
                return cast(socket.socket, self._wrap_socket_with_ssl(plain))  # type: ignore[no-untyped-call]
        finally:
            self.host = host


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


class Link:
    """Used by one thread at a time. After any exception it is closed, and must not be used again."""

    def __init__(self, address: Address, endpoint: Endpoint, deadline: float) -> None:
        options: dict[str, Any] = {"protocol": 2, "driver_info": None, "socket_keepalive": True, **(address.tls or {})}
        options["socket_connect_timeout"] = _left(deadline)
        kind: Any = Connection if address.tls is None else partial(TlsConnection, address.endpoints)
        host, port = endpoint
        self._connection = kind(host=host, port=port, socket_timeout=_left(deadline), **options)
        self._run_id = b""
        #: The server's run ID and how many keys it has evicted, as of the last answer. Whatever makes a server lose
        #: some writes and keep others changes it: a restart from a snapshot, a failover, an eviction.
        self.life = b""
        try:
            self._connection.connect()
            self._greet(address, deadline)
        except BaseException:
            self.close()
            raise

    def send(self, commands: Sequence[Command], deadline: float) -> None:
        self._connection.update_current_socket_timeout(_left(deadline))
        packed = b"".join([*map(_pack, commands), _STATS])
        self._connection.send_packed_command([packed], check_health=False)

    def receive(self, count: int, deadline: float) -> list[Any]:
        """The answers to the commands sent. One that the server refused is a ResponseError among them."""
        answers = []
        for _ in range(count + 1):
            try:
                answers.append(self._connection.read_response(timeout=_left(deadline)))
            except ResponseError as error:
                answers.append(error)
        statistics = answers.pop()
        if isinstance(statistics, ResponseError):
            self.close()
            raise next(answer for answer in (*answers, statistics) if isinstance(answer, ResponseError))
        evictions = _EVICTIONS.search(statistics)
        if evictions is None:
            self.close()
            raise UnfitServerError("it does not say whether it has evicted keys")
        self.life = self._run_id + b" " + evictions[1]
        return answers

    def close(self) -> None:
        self._connection.disconnect()

    def _greet(self, address: Address, deadline: float) -> None:
        """In one round trip, so that one time-out covers it."""
        commands: list[Command] = []
        if address.user or address.password:
            commands.append(("AUTH", address.user or "default", address.password))
        if address.database:
            commands.append(("SELECT", address.database))
        commands.append(("INFO",))
        self.send([*commands, *(("SCRIPT", "LOAD", script.text) for script in SCRIPTS)], deadline)
        answers = self.receive(len(commands) + len(SCRIPTS), deadline)
        if isinstance(report := answers[len(commands) - 1], bytes):
            facts = read_info(report)
            _check_server(facts, address)
            self._run_id = facts["run_id"].encode()
            self.life = self._run_id + self.life
        for answer in answers:
            if isinstance(answer, ResponseError):
                raise answer


def read_info(report: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in report.decode(errors="replace").splitlines() if ":" in line)


def _check_server(facts: dict[str, str], address: Address) -> None:
    if int(facts.get("redis_version", "0").partition(".")[0]) < _OLDEST_VERSION:
        raise UnfitServerError(f"Fulmen needs Redis {_OLDEST_VERSION} or newer, or Valkey")
    if "run_id" not in facts:
        raise UnfitServerError("it reports no run_id, so a restart that lost writes would go unnoticed")
    if (facts.get("cluster_enabled") == "1") != address.is_cluster:
        advice = "is no cluster: take +cluster out of" if address.is_cluster else "is a cluster: add +cluster to"
        raise UnfitServerError(f"it {advice} the scheme of online_url")
    if not address.is_cluster and facts.get("role") != "master":
        raise UnfitServerError("it is a replica: online_url has to name the primary")


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), _LEAST_WAIT)
