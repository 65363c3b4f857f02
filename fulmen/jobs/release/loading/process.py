"""A child process that runs users' code, and the socket to it."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from fulmen.errors import DefinitionError
from fulmen.jobs.release.loading.files import FOLDER
from fulmen.platform.children import Child, end_group, start_connected

_SECONDS_BETWEEN_CHECKS = 0.1


def refuse_nesting() -> None:
    """Keeps a definition file from starting the very work that runs it, over and over."""
    if any(argument.startswith("fulmen.jobs.release.") and argument.endswith(".child") for argument in sys.orig_argv):
        raise DefinitionError(f"a definition file cannot ingest, check or release. Move that code out of {FOLDER}/.")


@contextmanager
def start_child(module: str, request: Mapping[str, object]) -> Iterator[tuple[Child, Connection]]:
    """Sends it the request as JSON. When the block ends, so does the child, with all that a file has started."""
    child, connection = start_connected(module)
    with connection:
        try:
            # If it has died already, `receive` says so.
            with suppress(OSError):
                connection.send_bytes(json.dumps(request).encode())
            yield child, connection
        finally:
            end_group(child)


def receive(child: Child, connection: Connection) -> list[Any] | None:
    """The next message, or None if none comes in a moment. Raises EOFError once the child is gone."""
    # The end of the socket is not enough to go by: a process that a file forked may hold it open.
    ended = child.poll() is not None
    if connection.poll(0 if ended else _SECONDS_BETWEEN_CHECKS):
        message: list[Any] = json.loads(connection.recv_bytes())
        return message
    if ended:
        raise EOFError
    return None
