"""The hosts and ports that a server listens on."""

from fulmen.platform.runtime.network import LOOPBACK, free_address, is_loopback, listen, port_in_use, url_of

__all__ = ["LOOPBACK", "free_address", "is_loopback", "listen", "port_in_use", "url_of"]
