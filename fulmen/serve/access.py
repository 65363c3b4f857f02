"""The check that a server faces the network only with a token."""

from fulmen.serve.middleware import refuse_open_host

__all__ = ["refuse_open_host"]
