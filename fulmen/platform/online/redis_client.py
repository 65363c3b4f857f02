"""Runs the store's scripts on one Redis, on the primary that Sentinel names, or on the nodes of a cluster.

redis-py's Redis, Sentinel and map of a cluster's slots find the servers and pool the connections. This adds:

1. One deadline for a whole round trip to all nodes, connecting included.
2. With each reply, the epoch of the server that gave it: its run ID, which a restart or a failover changes. A
   connection only ever reaches one run of one server, so the epoch is read once for each.
3. A circuit breaker for each node, so that requests do not wait for one that is down.

The round trip does not use RedisCluster's pipeline. That fails the calls to all nodes when it cannot connect to one,
and takes two to three times the CPU. A single server is the same round trip with one node.
"""

import ipaddress
import os
import random
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl, unquote, urlsplit

import hiredis
from redis import Connection, ConnectionPool, Redis, RedisError, ResponseError, SSLConnection, exceptions
from redis.cluster import ClusterNode, NodesManager
from redis.crc import key_slot
from redis.sentinel import MasterNotFoundError, Sentinel, SentinelManagedConnection

from fulmen.errors import StorageError
from fulmen.masking import HIDDEN, masked_url
from fulmen.platform.online.redis_layout import CLUSTER_SHARDS, SCRIPTS, Argument, Script, shard_tags
from fulmen.platform.runtime.threads import wait_until
from fulmen.platform.settings import bad_url, check_url

#: Redis checks a user's rights for each command inside a script too.
ACL_RULES = "+@read +@write +@scripting +@connection -@dangerous +info +cluster|slots"

_SETTING = "online_url"
_SCHEMES = tuple(scheme + mode for mode in ("", "+cluster", "+sentinel") for scheme in ("redis", "rediss"))
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_REDIS_PORT, _SENTINEL_PORT = 6379, 26379
_MIN_VERSION = 7

#: A call may meet a dead connection, then a redirection, and then a dead connection to the new node.
_ATTEMPTS = 4
_KEYS_IN_A_SCAN = 5_000
#: Past the deadline, what has already arrived is still taken.
_MIN_WAIT_SECONDS = 0.005
_TIMEOUT_TOLERANCE = 0.02

_PROBE_INTERVAL_SECONDS = 0.2
#: Probing ends when nobody has asked for the node for this long.
_PROBE_IDLE_SECONDS = 10
#: A node counts as down for this long after a failed probe, beyond the time that the next probe may take.
_DOWN_SECONDS = 1

_CLIENT_ERRORS = (RedisError, exceptions.RedisClusterException)
#: A new connection may not meet these refusals, since it loads the scripts and looks the primary up again.
_STALE_CONNECTION_ERRORS = (exceptions.NoScriptError, exceptions.ReadOnlyError)

Endpoint = tuple[str, int]
Command = tuple[Argument, ...]

# Its type stub allows a command only one argument.
_pack = cast(Callable[[Command], bytes], hiredis.pack_command)
_deadline: ContextVar[float] = ContextVar("redis_deadline")


@dataclass(frozen=True)
class RedisAddress:
    """What `online_url` says."""

    #: The URL without its secrets.
    name: str
    #: The server, some nodes of the cluster, or the Sentinels.
    endpoints: tuple[Endpoint, ...]
    is_cluster: bool
    #: The name under which the Sentinels know the primary. None without Sentinel.
    service: str | None
    database: int
    #: Starts every key, so that projects can share a server.
    prefix: str
    #: None without TLS.
    tls: Mapping[str, str] | None
    user: str
    password: str = field(repr=False)
    sentinel_user: str
    sentinel_password: str = field(repr=False)

    def without_passwords(self, text: str) -> str:
        """A server that does not know a command quotes its arguments."""
        for password in filter(None, (self.password, self.sentinel_password)):
            text = text.replace(f"'{password}'", HIDDEN)
        return text


def read_address(url: str) -> RedisAddress:
    check_url(url, _SETTING, _SCHEMES)
    scheme, _, rest = url.partition("://")
    credentials, _, rest = rest.rpartition("@")
    user, _, password = map(unquote, credentials.partition(":"))
    rest, _, query = rest.partition("?")
    hosts, _, database = rest.partition("/")
    is_tls, is_cluster, is_sentinel = scheme.startswith("rediss"), "+cluster" in scheme, "+sentinel" in scheme

    options = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    known = ["prefix", *(_TLS_OPTIONS if is_tls else ()), *(_SENTINEL_OPTIONS if is_sentinel else ())]
    if not options.keys() <= set(known):
        # The unknown name may be the rest of a password that holds a "&".
        raise bad_url(url.removesuffix(query), _SETTING, f"its options can only be {', '.join(known)}")
    prefix = options.get("prefix", "fulmen")
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", prefix):
        raise bad_url(url, _SETTING, "a prefix is letters, digits and _ . -")
    service = None
    if is_sentinel:
        service, _, database = map(unquote, database.partition("/"))
        if not service:
            raise bad_url(url, _SETTING, "after the Sentinels comes /SERVICE, the name that they have for the primary")
    if not re.fullmatch("0?" if is_cluster else "[0-9]{0,9}", database):
        raise bad_url(url, _SETTING, "a cluster has only database 0" if is_cluster else "a database is a number")
    endpoints = tuple(_endpoint(url, host, _SENTINEL_PORT if is_sentinel else _REDIS_PORT) for host in hosts.split(","))
    if len(endpoints) > 1 and not (is_cluster or is_sentinel):
        raise bad_url(url, _SETTING, f"only {scheme}+cluster:// and {scheme}+sentinel:// take several hosts")
    return RedisAddress(
        name=masked_url(url),
        endpoints=endpoints,
        is_cluster=is_cluster,
        service=service,
        database=int(database or 0),
        prefix=prefix,
        tls={name: options[name] for name in _TLS_OPTIONS if name in options} if is_tls else None,
        user=user,
        password=password,
        sentinel_user=options.get("sentinel_username", ""),
        sentinel_password=options.get("sentinel_password", password),
    )


def _endpoint(url: str, text: str, default_port: int) -> Endpoint:
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        host, port = parts.hostname or "", parts.port
        if host.encode("idna"):
            return host, default_port if port is None else port
    raise bad_url(url, _SETTING, "a server is HOST or HOST:PORT")


class _TimeLimit:
    """Bounds all that this thread waits for on any connection, also inside redis-py."""

    __slots__ = ("_token",)

    def __init__(self, seconds: float) -> None:
        self._token = _deadline.set(time.monotonic() + seconds)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _deadline.reset(self._token)


class DeadlineConnection(Connection):
    """It waits for the server until the calling thread's deadline."""

    def __init__(self, address: RedisAddress, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self.address = address

    def seconds_left(self) -> float:
        return max(_deadline.get() - time.monotonic(), _MIN_WAIT_SECONDS)

    def _connect(self) -> Any:
        self.socket_timeout = self.socket_connect_timeout = self.seconds_left()
        return super()._connect()  # type: ignore[no-untyped-call]

    def limit_wait(self) -> None:
        """Setting a socket's time-out is a system call, and one request's is nearly that of the one before.

        The time-out never ends before the deadline, so a request that meets it has no time left for a second wait.
        """
        seconds, current = self.seconds_left(), self._sock and self._sock.gettimeout()
        if not current or not seconds <= current <= seconds * (1 + 2 * _TIMEOUT_TOLERANCE):
            self.update_current_socket_timeout(seconds * (1 + _TIMEOUT_TOLERANCE))

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        self.limit_wait()
        super().send_packed_command(command, check_health)  # type: ignore[no-untyped-call]


class SentinelConnection(DeadlineConnection):
    def seconds_left(self) -> float:
        """A Sentinel that hangs leaves time to ask the others."""
        return super().seconds_left() / len(self.address.endpoints)


class StoreConnection(DeadlineConnection):
    """On connecting, it checks that the server can hold the store, reads its epoch and loads the scripts."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.epoch = b""
        self.register_connect_callback(self._prepare)  # type: ignore[no-untyped-call]

    def send(self, commands: Sequence[Command]) -> None:
        # Several times as fast as redis-py's packing, which encodes each of a request's keys in Python.
        self.send_packed_command([b"".join(map(_pack, commands))], check_health=False)

    def receive(self, count: int) -> list[Any]:
        """The replies to the commands sent. One that the server refused is a ResponseError among them."""
        replies = []
        for _ in range(count):
            try:
                self.limit_wait()
                replies.append(self.read_response())
            except ResponseError as error:
                replies.append(error)
        return replies

    def _prepare(self, _: Connection) -> None:
        try:
            self.send([("INFO",), *(("SCRIPT", "LOAD", script.text) for script in SCRIPTS)])
            for number, reply in enumerate(self.receive(1 + len(SCRIPTS))):
                if isinstance(reply, ResponseError):
                    raise reply
                if number == 0:
                    self.epoch = self._checked_run_id(reply.decode(errors="replace")).encode()
        except BaseException:
            self.disconnect()  # type: ignore[no-untyped-call]
            raise

    def _checked_run_id(self, report: str) -> str:
        info = dict(line.split(":", 1) for line in report.splitlines() if ":" in line)
        is_cluster = self.address.is_cluster
        if int(info.get("redis_version", "0").partition(".")[0]) < _MIN_VERSION:
            raise RedisError(f"Fulmen needs Redis {_MIN_VERSION} or newer, or Valkey")
        if "run_id" not in info:
            raise RedisError("it reports no run_id, so a restart that lost writes would go unnoticed")
        if "sentinel_masters" in info:
            raise RedisError("it is a Sentinel: write online_url as redis+sentinel://HOST:PORT/SERVICE")
        if (info.get("cluster_enabled") == "1") != is_cluster:
            advice = "is no cluster: take +cluster out of" if is_cluster else "is a cluster: add +cluster to"
            raise RedisError(f"it {advice} the scheme of online_url")
        if not is_cluster and info.get("role") != "master":
            raise RedisError("it is a replica: online_url has to lead to the primary")
        return info["run_id"]


class TlsConnection(SSLConnection):
    """Clusters and Sentinels announce servers by IP address, and their certificates are mostly for host names.

    So a server that is reached by such an address may show a certificate for any host that the URL names.
    """

    address: RedisAddress

    def _connect(self) -> socket.socket:
        seeds = self.address.endpoints
        if (self.host, self.port) not in seeds and _is_ip_address(self.host):
            for name in dict.fromkeys(host for host, _ in seeds):
                with suppress(ssl.SSLCertVerificationError):
                    return self._connect_as(name)
        return self._connect_as(self.host)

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


def _pool_options(address: RedisAddress, user: str, password: str, *bases: type[Connection]) -> dict[str, Any]:
    bases += () if address.tls is None else (TlsConnection,)
    return {
        "connection_class": type("RedisConnection", bases, {}),
        "address": address,
        # With a user's name, a server that asks for no password accepts any.
        "username": user or ("default" if password else None),
        "password": password,
        "protocol": 2,
        "driver_info": None,
        "socket_keepalive": True,
        "max_connections": 2**31,
        **(address.tls or {}),
    }


class _SentinelClient(Redis):
    def __repr__(self) -> str:
        """redis-py quotes this when it says why no Sentinel has answered."""
        return "{host}:{port}".format_map(self.get_connection_kwargs())


def _open_primary(address: RedisAddress) -> Redis:
    """Nothing connects yet."""
    store_options = partial(_pool_options, address, address.user, address.password, StoreConnection)
    if address.service is None:
        ((host, port),) = address.endpoints
        return Redis.from_pool(ConnectionPool(host=host, port=port, db=address.database, **store_options()))
    options = _pool_options(address, address.sentinel_user, address.sentinel_password, SentinelConnection)
    sentinel = Sentinel([])
    sentinel.sentinels = [
        _SentinelClient.from_pool(ConnectionPool(host=host, port=port, **options)) for host, port in address.endpoints
    ]
    primary: Redis = sentinel.master_for(
        address.service, db=address.database, **store_options(SentinelManagedConnection)
    )
    return primary


class CircuitBreaker:
    """Knows whether a server is down. While it is, a thread probes it, so that no request has to wait for it."""

    def __init__(self, probe: Callable[[], str | None], probe_seconds: float) -> None:
        """`probe` takes at most that long, and says why the server is down, if it is."""
        self._probe, self._probe_seconds = probe, probe_seconds
        self._cause, self._down_until, self._asked_at = "", 0.0, 0.0
        self._probing = threading.Lock()

    def failure(self) -> str | None:
        self._asked_at = now = time.monotonic()
        return self._cause if now < self._down_until else None

    def record(self, cause: str | None) -> None:
        """Counts the server as down for that cause, or as up without one."""
        if cause is None:
            self._down_until = 0
        else:
            self._cause, self._down_until = cause, time.monotonic() + self._probe_seconds + _DOWN_SECONDS

    def start_probing(self) -> None:
        if self._probing.acquire(blocking=False):
            self._asked_at = time.monotonic()
            threading.Thread(target=self._probe_until_up, name="fulmen-redis-probe", daemon=True).start()

    def _probe_until_up(self) -> None:
        def is_over() -> bool:
            self.record(cause := self._probe())
            return cause is None or time.monotonic() > self._asked_at + _PROBE_IDLE_SECONDS

        try:
            wait_until(is_over, interval=_PROBE_INTERVAL_SECONDS)
        finally:
            self._probing.release()


@dataclass(frozen=True, eq=False)
class RedisNode:
    """One primary."""

    name: str
    redis: Redis
    breaker: CircuitBreaker


class ScriptCall(NamedTuple):
    shard: int
    script: Script
    key: bytes
    #: The script gets the server's epoch before these.
    arguments: Sequence[Argument] = ()


class Reply(NamedTuple):
    value: Any
    epoch: bytes


class RedisClient:
    """Thread-safe. It connects on first use."""

    def __init__(self, address: RedisAddress, read_timeout: float, write_timeout: float) -> None:
        self.address, self.read_timeout, self._write_timeout = address, read_timeout, write_timeout
        self._probe_timeout = read_timeout
        self._reset()

    def try_run(self, calls: Sequence[ScriptCall], seconds: float) -> list[Reply | str]:
        """For requests. A call that fails gives its cause, and does so at once if its node is down."""
        return self._run(calls, seconds, fail_fast=True)

    def run(self, calls: Sequence[ScriptCall]) -> list[Reply]:
        """For writers. A call may run twice, and if one fails the others may have run."""
        return self.require_all(self._run(calls, self._write_timeout, fail_fast=False))

    def require_all(self, outcomes: Sequence[Reply | str]) -> list[Reply]:
        for outcome in outcomes:
            if isinstance(outcome, str):
                raise self.error(outcome)
        return cast(list[Reply], outcomes)

    def error(self, cause: str) -> StorageError:
        return StorageError(f"The online store {self.address.name} cannot be used: {cause}.")

    def primaries(self) -> list[RedisNode]:
        """Of a cluster, those that had the shards when these were last called."""
        return list(dict.fromkeys(self._owners))

    def command(self, node: RedisNode, *command: Argument) -> Any:
        try:
            with _TimeLimit(self._write_timeout):
                return node.redis.execute_command(*command)  # type: ignore[no-untyped-call]
        except RedisError as error:
            raise self.error(self._describe(node.name, error)) from None

    def scan(self, pattern: bytes) -> Iterator[list[bytes]]:
        """A key may come twice."""
        for node in self.primaries():
            cursor = None
            while cursor != 0:
                cursor, keys = self.command(node, "SCAN", cursor or 0, "MATCH", pattern, "COUNT", _KEYS_IN_A_SCAN)
                if keys:
                    yield keys

    def _reset(self) -> None:
        """A forked child starts afresh, since it has none of the threads that probe, or that hold redis-py's locks."""
        self._cluster: NodesManager | None = None
        self._nodes: dict[Redis, RedisNode] = {}
        #: The primary of each shard. For a cluster, it is empty until a node has answered.
        self._owners: list[RedisNode] = []
        self._seeds_breaker = CircuitBreaker(self._probe_seeds, self._probe_timeout)
        if not self.address.is_cluster:
            name = self.address.service or "{}:{}".format(*self.address.endpoints[0])
            self._owners = [self._node(name, _open_primary(self.address))]
        self._pid = os.getpid()

    def _run(self, calls: Sequence[ScriptCall], seconds: float, *, fail_fast: bool) -> list[Reply | str]:
        if self._pid != os.getpid():
            self._reset()
        outcomes: list[Reply | str] = ["its slots keep moving"] * len(calls)
        pending: Sequence[int] = range(len(calls))
        with _TimeLimit(seconds):
            if not self._owners:
                try:
                    if fail_fast and (cause := self._seeds_breaker.failure()):
                        return [cause] * len(calls)
                    self._open_cluster()
                except _CLIENT_ERRORS as error:
                    return [self._report_failure("its nodes", self._seeds_breaker, error)] * len(calls)
            for _ in range(_ATTEMPTS):
                by_node: dict[RedisNode, list[int]] = {}
                for number in pending:
                    by_node.setdefault(self._owners[calls[number].shard], []).append(number)
                if not (pending := self._round_trip(calls, by_node, outcomes, fail_fast=fail_fast)):
                    break
        return outcomes

    def _round_trip(
        self,
        calls: Sequence[ScriptCall],
        by_node: dict[RedisNode, list[int]],
        outcomes: list[Reply | str],
        *,
        fail_fast: bool,
    ) -> list[int]:
        """Sends to all nodes before it reads from any, and fills in the outcomes. Returns the calls to make again."""
        again: list[int] = []
        connections: dict[RedisNode, StoreConnection] = {}
        failures: dict[RedisNode, str] = {}
        answered: set[RedisNode] = set()

        def fail(node: RedisNode, error: RedisError) -> None:
            if node not in connections or isinstance(error, exceptions.TimeoutError):
                failures[node] = self._report_failure(node.name, node.breaker, error)
            else:
                # The connection had gone bad while it was idle, and the other idle ones may have too.
                failures[node] = self._describe(node.name, error)
                node.redis.connection_pool.disconnect(inuse_connections=False)
                again.extend(by_node[node])

        try:
            for node, numbers in by_node.items():
                if fail_fast and (cause := node.breaker.failure()):
                    failures[node] = cause
                    continue
                try:
                    connections[node] = connection = cast(StoreConnection, node.redis.connection_pool.get_connection())
                    connection.send([_command(calls[number], connection.epoch) for number in numbers])
                except RedisError as error:
                    fail(node, error)
            for node, connection in connections.items():
                try:
                    if node not in failures:
                        again += self._receive(node, connection, by_node[node], outcomes)
                        answered.add(node)
                except RedisError as error:
                    fail(node, error)
        finally:
            for node, connection in connections.items():
                # Otherwise its next user would read these replies.
                if node not in answered:
                    connection.disconnect()  # type: ignore[no-untyped-call]
                node.redis.connection_pool.release(connection)
        for node, cause in failures.items():
            for number in by_node[node]:
                outcomes[number] = cause
        return again

    def _receive(
        self, node: RedisNode, connection: StoreConnection, numbers: list[int], outcomes: list[Reply | str]
    ) -> list[int]:
        """Returns the calls whose shards have moved to another node."""
        moved = []
        for number, reply in zip(numbers, connection.receive(len(numbers)), strict=True):
            if not isinstance(reply, RedisError):
                outcomes[number] = Reply(reply, connection.epoch)
            elif isinstance(reply, exceptions.MovedError) and self._cluster is not None:
                reply.host = reply.host or connection.host
                self._cluster.move_slot(reply)
                moved.append(number)
            elif isinstance(reply, _STALE_CONNECTION_ERRORS):
                raise reply
            else:
                outcomes[number] = self._describe(node.name, reply)
        if moved and self._cluster is not None:
            self._find_owners(self._cluster)
        node.breaker.record(None)
        return moved

    def _node(self, name: str, redis: Redis) -> RedisNode:
        if redis not in self._nodes:
            # A probe of a cluster's node may also have to ask the other nodes.
            breaker = CircuitBreaker(partial(self._probe, name, redis), 2 * self._probe_timeout)
            self._nodes.setdefault(redis, RedisNode(name, redis, breaker))
        return self._nodes[redis]

    def _open_cluster(self) -> None:
        """RedisCluster's map of slots is used alone, since RedisCluster cannot start while its default node is down."""
        address = self.address
        # In random order, so that a seed that hangs does not use up the time of every attempt.
        endpoints = random.sample(address.endpoints, len(address.endpoints))
        seeds = [ClusterNode(host, port) for host, port in endpoints]  # type: ignore[no-untyped-call]
        options = _pool_options(address, address.user, address.password, StoreConnection)
        self._cluster = NodesManager(seeds, require_full_coverage=True, **options)
        self._find_owners(self._cluster)

    def _find_owners(self, cluster: NodesManager) -> None:
        owners = [cluster.get_node_from_slot(key_slot(tag)) for tag in shard_tags(CLUSTER_SHARDS)]
        self._owners = [self._node(owner.name, owner.redis_connection) for owner in owners]

    def _probe_seeds(self) -> str | None:
        try:
            with _TimeLimit(self._probe_timeout):
                if not self._owners:
                    self._open_cluster()
        except _CLIENT_ERRORS as error:
            return self._describe("its nodes", error)
        return None

    def _probe(self, name: str, redis: Redis) -> str | None:
        try:
            with _TimeLimit(self._probe_timeout):
                redis.ping()
        except RedisError as error:
            # The next connection asks the Sentinels again. In a cluster, the other nodes know who has taken over.
            redis.connection_pool.disconnect(inuse_connections=False)
            if (cluster := self._cluster) is not None:
                with suppress(*_CLIENT_ERRORS), _TimeLimit(self._probe_timeout):
                    cluster.initialize(list(self.address.endpoints), last_failed_node_name=name)
                    self._find_owners(cluster)
            return self._describe(name, error)
        return None

    def _report_failure(self, name: str, breaker: CircuitBreaker, error: BaseException) -> str:
        cause = self._describe(name, error)
        # A late answer may be the fault of this request alone, so only a probe can count the node as down for that.
        # The same goes for Sentinels that did not answer.
        if not isinstance(_root_cause(error), exceptions.TimeoutError | MasterNotFoundError):
            breaker.record(cause)
        breaker.start_probing()
        return cause

    def _describe(self, name: str, error: BaseException) -> str:
        error = _root_cause(error)
        cause = str(error)
        if isinstance(error, exceptions.TimeoutError):
            cause = "no answer in time"
        elif isinstance(error, exceptions.AskError) or "non local key" in cause:
            cause = "a slot is moving to another node"
        elif isinstance(error, exceptions.OutOfMemoryError):
            cause = "it is full: raise its maxmemory"
        elif isinstance(error, exceptions.NoPermissionError) or re.search("ACL failure|user executing the", cause):
            cause = f"its user lacks a right ({cause}). It needs the ACL rules ~PREFIX:* {ACL_RULES}"
        return self.address.without_passwords(f"{name}: {cause}").rstrip(".")


def _root_cause(error: BaseException) -> BaseException:
    """redis-py wraps the errors that it meets while it looks for a cluster's nodes."""
    while isinstance(error, exceptions.RedisClusterException) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error


def _command(call: ScriptCall, epoch: bytes) -> Command:
    return b"EVALSHA", call.script.digest, 1, call.key, epoch, *call.arguments
