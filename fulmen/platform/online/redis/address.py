"""What `online_url` says: redis[s][+cluster]://[USER][:PASSWORD]@HOST[:PORT][,HOST...][/DATABASE][?prefix=NAME]."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from fulmen.masking import HIDDEN, masked_url
from fulmen.platform.urls import bad_url, check_url

_SETTING = "online_url"
_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_DEFAULT_PORT = 6379

Endpoint = tuple[str, int]


@dataclass(frozen=True)
class Address:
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


def read_address(url: str) -> Address:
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
    return Address(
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
