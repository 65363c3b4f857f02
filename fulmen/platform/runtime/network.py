"""Hosts and ports: telling loopback from the network, listening, and finding a free port."""

import errno
import ipaddress
import random
import socket
from contextlib import suppress

from fulmen.errors import InputError

LOOPBACK = "127.0.0.1"

# These lie below the ports that the system hands out. Ray takes dozens of those as it starts, and could take the
# one that we chose before it is bound.
_QUIET_PORTS = range(12_000, 20_000)
_ATTEMPTS = 20


def is_loopback(host: str) -> bool:
    """The only name that counts is "localhost", since the address of any other name may change."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    """A listening socket; port 0 picks a free port."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise port_in_use(host, port) from None
        raise InputError(f'Cannot listen on host "{host}", port {port}: {error}') from None


def port_in_use(host: str, port: int) -> InputError:
    return InputError(f"Port {port} on {host} is already in use. Choose another with --port.")


def free_address(host: str = LOOPBACK, port: int = 0) -> tuple[str, int]:
    """The numeric host and a port that is free on it, for another process to bind."""
    if port == 0:
        for candidate in random.sample(_QUIET_PORTS, _ATTEMPTS):
            with suppress(InputError):
                return free_address(host, candidate)
    with listen(host, port) as probe:
        host, port = probe.getsockname()[:2]
    return host, port


def url_of(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens there."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
