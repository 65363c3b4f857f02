"""Leases: who is working on the queue, and which of them is the coordinator."""

import os
import socket
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from sqlalchemy import Connection, delete, insert, select, text, update

from fulmen.platform.registry.schema import head, runners


class Runners:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def alive(self) -> set[str]:
        """A runner on this machine is missed as soon as its process is gone, any other when its lease runs out."""
        rows = self._connection.execute(select(runners).where(runners.c.expires_at > self._now())).all()
        return {row.token for row in rows if row.machine != _machine() or _is_running(row.pid)}

    def renew(self, token: str, seconds: float) -> None:
        now = self._now()
        self._connection.execute(delete(runners).where((runners.c.token == token) | (runners.c.expires_at < now)))
        row = {"token": token, "machine": _machine(), "pid": os.getpid(), "expires_at": now + seconds}
        self._connection.execute(insert(runners), row)

    def leave(self, token: str) -> None:
        self._connection.execute(delete(runners).where(runners.c.token == token))

    def coordinator(self) -> str | None:
        """Whoever took the lease last and has not given it back, alive or not."""
        token: str | None = self._connection.scalar(select(head.c.coordinator))
        return token

    def set_coordinator(self, token: str | None) -> None:
        self._connection.execute(update(head).values(coordinator=token))

    def _now(self) -> float:
        """The clocks of several machines differ, so a lease goes by that of the database."""
        if self._connection.dialect.name == "sqlite":
            return time.time()
        return float(self._connection.execute(text("SELECT extract(epoch FROM clock_timestamp())")).scalar_one())


@cache
def _machine() -> str:
    """The same for processes that see each other's IDs. Machines and containers may share a host name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _is_running(pid: int) -> bool:
    if pid == os.getpid():
        return True
    import psutil

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
