"""Choosing and checking the ports to listen on."""

import errno
import socket

from fulmen.errors import InputError

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int) -> socket.socket:
    """A listening socket; port 0 picks a free port."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"Port {port} on {host} is already in use. Choose another with --port.") from None
        raise InputError(f'Cannot listen on host "{host}", port {port}: {error}') from None


def free_address(host: str = LOOPBACK, port: int = 0) -> tuple[str, int]:
    """The numeric host and the port that `listen` would take, for another process to bind."""
    with listen(host, port) as probe:
        host, port = probe.getsockname()[:2]
    return host, port


def url_of(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens there."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
