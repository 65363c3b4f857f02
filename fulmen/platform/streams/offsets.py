"""Who reads a source's topic, and how far it has been read. Both are kept in the event log's manifest.

That each message counts once rests on `move_offsets` alone. It runs in the transaction that commits the messages' rows,
and fails unless the offsets are still those from which they were read. Sharing out the partitions only saves work, so
it does no harm if two consumers believe for a while that one is theirs.
"""

import os
import secrets
import socket
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import psutil
import sqlalchemy as sa

from fulmen.errors import ConflictError
from fulmen.operators.types import SECOND
from fulmen.platform.eventlog.schema import stream_consumers, stream_offsets, stream_rejects


@dataclass(frozen=True)
class PartitionOffset:
    """A row of `stream_offsets`, which describes the fields."""

    topic: str
    next_offset: int
    end_offset: int
    last_offset: int | None = None
    last_checksum: int | None = None
    messages: int = 0
    rejected: int = 0

    @property
    def lag(self) -> int:
        return max(0, self.end_offset - self.next_offset)


Offsets = Mapping[int, PartitionOffset]

_offsets, _consumers = stream_offsets.c, stream_consumers.c
_SOURCE = sa.bindparam("of", type_=sa.Text)
# These run for each batch, and building a statement costs more than running it.
_READ = sa.select(_offsets.partition, *(_offsets[field.name] for field in fields(PartitionOffset))).where(
    _offsets.source == _SOURCE
)
_SET = stream_offsets.update().where(_offsets.source == _SOURCE, _offsets.partition == sa.bindparam("number"))


class OffsetsMovedError(ConflictError):
    """Another process has moved a stream's offsets since they were read."""


def read_offsets(connection: sa.Connection, source: str) -> dict[int, PartitionOffset]:
    return {partition: PartitionOffset(*rest) for partition, *rest in connection.execute(_READ, {"of": source})}


def move_offsets(connection: sa.Connection, source: str, before: Offsets, after: Offsets) -> None:
    """Sets the partitions in `after`, provided that each is as in `before`, or else absent from it and not stored."""
    stored = read_offsets(connection, source)
    if any(_position(stored.get(partition)) != _position(before.get(partition)) for partition in after):
        raise OffsetsMovedError(f"Another process has moved the offsets of {source} meanwhile. Try again.")
    if known := [vars(after[p]) | {"of": source, "number": p} for p in after.keys() & stored.keys()]:
        connection.execute(_SET, known)
    if new := [vars(after[p]) | {"source": source, "partition": p} for p in after.keys() - stored.keys()]:
        connection.execute(stream_offsets.insert(), new)


def _position(offset: PartitionOffset | None) -> object:
    return offset and (offset.topic, offset.next_offset, offset.last_checksum, offset.messages)


def note_ends(connection: sa.Connection, source: str, ends: Mapping[int, int]) -> None:
    stored = read_offsets(connection, source)
    changed = [p for p in ends.keys() & stored.keys() if ends[p] != stored[p].end_offset]
    if changed:
        connection.execute(_SET, [{"of": source, "number": p, "end_offset": ends[p]} for p in changed])


def forget_partitions(connection: sa.Connection, source: str, first: int) -> None:
    connection.execute(stream_offsets.delete().where(_offsets.source == source, _offsets.partition >= first))


def forget_stream(connection: sa.Connection, source: str) -> None:
    """For a source that is dropped. If it is released again, its topic is read from the oldest message."""
    for table in (stream_offsets, stream_consumers, stream_rejects):
        connection.execute(table.delete().where(table.c.source == source))


def new_consumer_name() -> str:
    return f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(3)}"


def read_consumers(connection: sa.Connection, source: str) -> tuple[list[Any], list[Any]]:
    """The rows of the consumers that are running, and of those that have ended, each by name."""
    rows = sorted(connection.execute(sa.select(stream_consumers).filter_by(source=source)), key=lambda row: row.name)
    now = time.time() * SECOND
    running = [row for row in rows if row.expires_at > now and not _has_died(row.name)]
    return running, [row for row in rows if row not in running]


def _has_died(name: str) -> bool:
    """Of a consumer on this machine, nobody has to wait for the lease to tell."""
    host, pid, _ = name.rsplit("/", 2)
    return host == socket.gethostname() and not psutil.pid_exists(int(pid))


def renew_consumer(
    connection: sa.Connection, source: str, name: str, lease_seconds: float, rate: float, error: str | None
) -> list[str]:
    """Returns the names of the running consumers in order. With no lease, the row stays only to show its error."""
    running = forget_ended_consumers(connection, source, name)
    if lease_seconds or error:
        expires_at = int((time.time() + lease_seconds) * SECOND) if lease_seconds else 0
        row = {"source": source, "name": name, "expires_at": expires_at, "rate": rate, "error": error}
        connection.execute(stream_consumers.insert(), row)
    return sorted({name, *running})


def forget_ended_consumers(connection: sa.Connection, source: str, *others: str) -> list[str]:
    """Returns the names of the running ones."""
    running, ended = read_consumers(connection, source)
    gone = [*others, *(row.name for row in ended)]
    connection.execute(stream_consumers.delete().where(_consumers.source == source, _consumers.name.in_(gone)))
    return [row.name for row in running]


def share_of(name: str, names: list[str], source: str, partitions: int) -> list[int]:
    """A consumer's partitions. Each source starts at another consumer, so that small topics are spread too."""
    start = zlib.crc32(source.encode())
    return [partition for partition in range(partitions) if names[(start + partition) % len(names)] == name]
