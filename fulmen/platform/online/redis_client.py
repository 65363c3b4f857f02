"""Reaches the Redis servers, and runs scripts on the shards."""

import hashlib
import ipaddress
import json
import os
import re
import socket
import ssl
import threading
import time
from binascii import crc_hqx
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl, unquote, urlsplit
from zlib import crc32

import hiredis
from redis import Connection, RedisError, ResponseError, SSLConnection, exceptions

from fulmen.errors import StorageError
from fulmen.masking import HIDDEN, masked_url
from fulmen.platform.online.redis_scripts import SCRIPTS, Script
from fulmen.platform.settings import bad_url, check_url

# What `online_url` says: redis[s][+cluster]://[USER][:PASSWORD]@HOST[:PORT][,HOST...][/DATABASE][?prefix=NAME].

_SETTING = "online_url"
_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_DEFAULT_PORT = 6379

Endpoint = tuple[str, int]


@dataclass(frozen=True)
class RedisAddress:
    #: The URL, fit to show.
    name: str
    #: Of a cluster, any of its nodes.
    endpoints: tuple[Endpoint, ...]
    is_cluster: bool
    database: int
    #: Starts every key, so that projects can share a server.
    prefix: str
    #: None without TLS.
    tls: Mapping[str, str] | None
    user: str
    password: str = field(repr=False)

    def without_password(self, text: str) -> str:
        """A server that does not know a command quotes its arguments."""
        return text.replace(f"'{self.password}'", HIDDEN) if self.password else text


def read_address(url: str) -> RedisAddress:
    check_url(url, _SETTING, _SCHEMES)
    scheme, _, rest = url.partition("://")
    credentials, _, rest = rest.rpartition("@")
    user, _, password = credentials.partition(":")
    rest, _, query = rest.partition("?")
    hosts, _, database = rest.partition("/")
    is_cluster, is_tls = scheme.endswith("+cluster"), scheme.startswith("rediss")

    options = dict(parse_qsl(query, keep_blank_values=True))
    known = ["prefix", *(_TLS_OPTIONS if is_tls else ())]
    if not options.keys() <= set(known):
        raise bad_url(url, _SETTING, f"its options can only be {', '.join(known)}")
    prefix = options.pop("prefix", "fulmen")
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", prefix):
        raise bad_url(url, _SETTING, "a prefix is letters, digits and _ . -")
    if not re.fullmatch("0?" if is_cluster else "[0-9]{0,9}", database):
        raise bad_url(url, _SETTING, "a cluster has only database 0" if is_cluster else "a database is a number")
    endpoints = tuple(_endpoint(url, host) for host in hosts.split(","))
    if len(endpoints) > 1 and not is_cluster:
        raise bad_url(url, _SETTING, f"only {scheme}+cluster:// takes several hosts")
    tls = options if is_tls else None
    return RedisAddress(
        masked_url(url), endpoints, is_cluster, int(database or 0), prefix, tls, unquote(user), unquote(password)
    )


def _endpoint(url: str, text: str) -> Endpoint:
    try:
        parts = urlsplit(f"//{text}")
        host, port = parts.hostname or "", parts.port
        if host.encode("idna"):
            return host, _DEFAULT_PORT if port is None else port
    except ValueError:
        pass
    raise bad_url(url, _SETTING, "a server is HOST or HOST:PORT")


# The names of the store's keys. A source is cut into shards, each of which lies in one slot of a cluster.
#
#     <prefix>:{<tag>}:<source>                        a shard's marker, a hash: see markers.py
#     <marker>:<space>:<index>:<key>                   a hash of the key's head, and of its chunks by ID
#     <marker>:<space>:retired:<chunk ID>              a chunk that was replaced, kept a while for requests under way
#     <marker>:<space>:keys:                           a hash of every <index>:<key>, so that a lost one is noticed
#     <marker>:lock                                    in the first shard: who writes the source
#
# Tags are four digits; <source> and <index> are hashes of the names, in hexadecimal.

#: The most primaries that a cluster can put to use. A lookup of many keys, and a commit, make a call for each.
CLUSTER_SHARDS = 64
_SLOTS = 16384
_NAME_DIGITS = 16
#: In a pattern, the hash of any name.
ANY_NAME = b"?" * _NAME_DIGITS


class Keyspace:
    """Those of one source."""

    def __init__(self, address: RedisAddress, name: bytes) -> None:
        """`name` is the hash of the source's."""
        prefix = address.prefix.encode()
        tags = _tags(CLUSTER_SHARDS if address.is_cluster else 1)
        #: By shard.
        self.markers = [b"%s:{%s}:%s" % (prefix, tag, name) for tag in tags]
        self.any_marker = b"%s:{????}:%s" % (prefix, name)
        self._shards = {marker: shard for shard, marker in enumerate(self.markers)}

    def shard_of(self, key: bytes) -> int:
        return crc32(key) % len(self.markers)

    def by_shard(self, keys: Sequence[bytes]) -> dict[int, list[int]]:
        """The positions of each shard's keys."""
        if len(self.markers) == 1:
            return {0: list(range(len(keys)))}
        found: dict[int, list[int]] = {}
        for number, key in enumerate(keys):
            found.setdefault(self.shard_of(key), []).append(number)
        return found

    def pattern(self, start: bytes) -> bytes:
        """For SCAN: the keys that go on like this after their marker."""
        return self.any_marker + start + b"*"

    def split(self, name: bytes) -> tuple[int, bytes] | None:
        """The shard of a key that matched a pattern, and what follows its marker."""
        size = len(self.any_marker)
        shard = self._shards.get(name[:size])
        return None if shard is None else (shard, name[size:])


def place_of(suffix: bytes) -> tuple[bytes, bool] | None:
    """By what follows a key's marker: its space, and whether it is a retired chunk. The lock has no place."""
    found = re.match(rb":([^:]+):([^:]+):", suffix)
    return (found[1], found[2] == b"retired") if found else None


@cache
def name_hash(*names: str) -> bytes:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:_NAME_DIGITS].encode()


@cache
def _tags(shards: int) -> list[bytes]:
    """One in each equal range of slots, so that nodes with equal ranges get equal shares."""
    found: dict[int, bytes] = {}
    numbers = count()
    while len(found) < shards:
        tag = b"%04d" % next(numbers)
        found.setdefault(crc_hqx(tag, 0) % _SLOTS * shards // _SLOTS, tag)
    return [found[shard] for shard in range(shards)]


# One connection to one server, which knows the life of the server that it speaks to.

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

    def __init__(self, address: RedisAddress, endpoint: Endpoint, deadline: float) -> None:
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

    def _greet(self, address: RedisAddress, deadline: float) -> None:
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


def _check_server(facts: dict[str, str], address: RedisAddress) -> None:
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


# One server: its idle connections, and whether it is down.

#: Redis checks a user's rights for each command inside a script too.
ACL_RULES = "+@read +@write +@scripting +@connection -@dangerous +info +cluster|slots"

_SECONDS_BETWEEN_PROBES = 0.1
#: Probing ends when nobody has asked for the node for this long.
_SECONDS_OF_INTEREST = 10
#: A node is down only for as long as probes keep saying so. This is the most between two, beside their time-out.
_SECONDS_OF_SLACK = 1


class RedisNode:
    """While it is down, a thread finds out when it is back, so that no request has to wait for that."""

    def __init__(self, address: RedisAddress, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self._address, self._timeout = address, timeout
        self._idle: deque[Link] = deque()
        self._cause, self._down_until, self._asked_at = "", 0.0, 0.0
        self._probing = threading.Lock()

    def failure(self) -> str | None:
        """Why it is down, if it is."""
        self._asked_at = now = time.monotonic()
        return self._cause if now < self._down_until else None

    def take_idle(self) -> Link | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def connect(self, deadline: float) -> Link:
        return Link(self._address, self.endpoint, deadline)

    def give_back(self, link: Link) -> None:
        self._idle.append(link)
        self._down_until = 0

    def close_idle(self) -> None:
        while link := self.take_idle():
            link.close()

    def suspect(self, cause: str | None) -> None:
        """With a cause, it counts as down at once. Without, the probe decides."""
        if cause is not None:
            self._mark_down(cause)
        if self._probing.acquire(blocking=False):
            self._asked_at = time.monotonic()
            threading.Thread(target=self._probe, daemon=True).start()

    def describe(self, error: RedisError) -> str:
        host, port = self.endpoint
        return self._address.without_password(f"{host}:{port}: {_explained(error)}").rstrip(".")

    def _mark_down(self, cause: str) -> None:
        self._cause, self._down_until = cause, time.monotonic() + self._timeout + _SECONDS_OF_SLACK
        self.close_idle()

    def _probe(self) -> None:
        try:
            while time.monotonic() < self._asked_at + _SECONDS_OF_INTEREST:
                try:
                    link = self.connect(time.monotonic() + self._timeout)
                    # In place of another, or probes would add connections without end.
                    if replaced := self.take_idle():
                        replaced.close()
                    self.give_back(link)
                    return
                except RedisError as error:
                    self._mark_down(self.describe(error))
                time.sleep(_SECONDS_BETWEEN_PROBES)
        finally:
            self._probing.release()


def _explained(error: RedisError) -> RedisError:
    if isinstance(error, exceptions.AskError) or "non local key" in str(error):
        return RedisError("a slot is moving to another node")
    if isinstance(error, exceptions.OutOfMemoryError):
        return RedisError("it is full: raise its maxmemory")
    if isinstance(error, exceptions.NoPermissionError) or re.search(
        "ACL failure|user executing the script", str(error)
    ):
        return RedisError(f"its user lacks a right ({error}). It needs the ACL rules ~PREFIX:* {ACL_RULES}")
    return error


# Runs scripts on the shards, with all nodes at work at once and one deadline for the lot.
#
# redis-py's own clients retry each command by themselves and hide which connection answered. Here a request has one
# time-out, and each answer has to come with the life of the server that gave it.

#: A dead connection, a redirection, and a dead connection at its end.
_ATTEMPTS = 4
_KEYS_IN_A_SCAN = 5_000
#: Refusals that a new connection may not meet: it loads the scripts, and looks the primary's name up again.
_OF_THE_CONNECTION = (exceptions.NoScriptError, exceptions.ReadOnlyError)


class ScriptCall(NamedTuple):
    shard: int
    script: Script
    key: bytes
    #: The script gets the server's life before these.
    arguments: Sequence[bytes | str | int] = ()


class Reply(NamedTuple):
    value: Any
    #: The server's, after the script ran.
    life: bytes


class RedisClient:
    """Thread-safe. It connects on first use, and learns a cluster's layout from its redirections."""

    def __init__(self, address: RedisAddress, read_timeout: float, write_timeout: float) -> None:
        self.address, self.read_timeout, self._write_timeout = address, read_timeout, write_timeout
        self._start_afresh()

    def ask(self, calls: Sequence[ScriptCall], seconds: float) -> list[Reply | str]:
        """For requests. A call that fails gives its cause, and does so at once if its node is down."""
        return self._run(calls, seconds, is_patient=False)

    def run(self, calls: Sequence[ScriptCall]) -> list[Reply]:
        """For writers. A call may run twice, and if one fails the others may have run."""
        return self.all_of(self._run(calls, self._write_timeout, is_patient=True))

    def all_of(self, outcomes: Sequence[Reply | str]) -> list[Reply]:
        for outcome in outcomes:
            if isinstance(outcome, str):
                raise self.error(outcome)
        return [outcome for outcome in outcomes if isinstance(outcome, Reply)]

    def error(self, cause: str) -> StorageError:
        return StorageError(f"The online store {self.address.name} cannot be used: {cause}.")

    def primaries(self) -> list[RedisNode]:
        """Those of the shards that have been called."""
        return list(dict.fromkeys(self._owners.copy().values()))

    def command(self, node: RedisNode, command: Command) -> Any:
        deadline = time.monotonic() + self._write_timeout
        try:
            link = node.take_idle() or node.connect(deadline)
            link.send([command], deadline)
            (answer,) = link.receive(1, deadline)
            node.give_back(link)
            if isinstance(answer, RedisError):
                raise answer
        except RedisError as error:
            raise self.error(node.describe(error)) from None
        return answer

    def scan(self, pattern: bytes) -> Iterator[list[bytes]]:
        """A key may come twice."""
        for node in self.primaries():
            cursor = None
            while cursor != b"0":
                cursor, keys = self.command(node, ("SCAN", cursor or b"0", "MATCH", pattern, "COUNT", _KEYS_IN_A_SCAN))
                if keys:
                    yield keys

    def _start_afresh(self) -> None:
        self._nodes = {
            endpoint: RedisNode(self.address, endpoint, self.read_timeout) for endpoint in self.address.endpoints
        }
        self._owners: dict[int, RedisNode] = {}
        self._process = os.getpid()

    def _run(self, calls: Sequence[ScriptCall], seconds: float, *, is_patient: bool) -> list[Reply | str]:
        if self._process != os.getpid():
            self._start_afresh()
        deadline = time.monotonic() + seconds
        outcomes: list[Reply | str] = ["its slots keep moving"] * len(calls)
        targets = {number: self._route(call.shard) for number, call in enumerate(calls)}
        for _ in range(_ATTEMPTS):
            by_node: dict[RedisNode, list[int]] = {}
            for number, node in targets.items():
                if not is_patient and (cause := node.failure()):
                    outcomes[number] = cause
                else:
                    by_node.setdefault(node, []).append(number)
            targets = self._exchange(calls, by_node, outcomes, deadline)
            if not targets:
                break
        return outcomes

    def _exchange(
        self,
        calls: Sequence[ScriptCall],
        by_node: dict[RedisNode, list[int]],
        outcomes: list[Reply | str],
        deadline: float,
    ) -> dict[int, RedisNode]:
        """Fills in the outcomes. Returns the calls to make again, and where."""
        again: dict[int, RedisNode] = {}
        sent: list[tuple[RedisNode, Link, bool]] = []

        def fail(node: RedisNode, error: RedisError, was_idle: bool) -> None:
            cause, is_late = node.describe(error), isinstance(error, exceptions.TimeoutError)
            if is_late:
                cause = node.describe(RedisError("no answer in time"))
            for number in by_node[node]:
                outcomes[number] = cause
            if was_idle and not is_late:
                node.close_idle()
                again.update(dict.fromkeys(by_node[node], node))
            else:
                # A late answer may be the fault of this request alone, so only a probe can count the node as down.
                node.suspect(None if is_late else cause)
                # Its calls now go to the others, which the same fault may have cut off.
                for other in self._nodes.copy().values():
                    other.suspect(None)

        for node, numbers in by_node.items():
            idle = node.take_idle()
            try:
                link = idle or node.connect(deadline)
                link.send([_command(calls[number], link.life) for number in numbers], deadline)
                sent.append((node, link, idle is not None))
            except RedisError as error:
                fail(node, error, idle is not None)
        for node, link, was_idle in sent:
            try:
                answers = link.receive(len(by_node[node]), deadline)
                for number, answer in zip(by_node[node], answers, strict=True):
                    if not isinstance(answer, RedisError):
                        outcomes[number] = Reply(answer, link.life)
                        self._owners[calls[number].shard] = node
                    elif isinstance(answer, exceptions.MovedError):
                        again[number] = self._node((answer.host or node.endpoint[0], answer.port))
                    elif isinstance(answer, _OF_THE_CONNECTION):
                        link.close()
                        raise answer
                    else:
                        outcomes[number] = node.describe(answer)
                node.give_back(link)
            except RedisError as error:
                fail(node, error, was_idle)
        return again

    def _route(self, shard: int) -> RedisNode:
        owner = self._owners.get(shard)
        if owner is not None and owner.failure() is None:
            return owner
        # Any node of a cluster says who has the shard now.
        nodes = list(self._nodes.values())
        return next((node for node in nodes if node.failure() is None), owner or nodes[0])

    def _node(self, endpoint: Endpoint) -> RedisNode:
        return self._nodes.get(endpoint) or self._nodes.setdefault(
            endpoint, RedisNode(self.address, endpoint, self.read_timeout)
        )


def _command(call: ScriptCall, life: bytes) -> Command:
    return b"EVALSHA", call.script.digest, 1, call.key, life, *call.arguments
