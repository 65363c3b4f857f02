"""Each shard has its own copy of the source's state, which it loses or keeps together with its rows.

A writer puts a batch's rows into all shards before it puts the new state into any. So a watermark that one shard shows
holds for all, and readers go by the lowest that they meet. With the state, the writer vouches for the server's life.
A server in another life may hold an older copy of the shard, which is not served until a writer has levelled it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fulmen.errors import StorageError
from fulmen.platform.online.redis.scripts import FORMAT
from fulmen.platform.online.state import State, read_state

FOREIGN = (
    "it holds {} from another event log. Give each project's online_url its own ?prefix=NAME, "
    "or replace those rows with `fulmen doctor --rebuild`"
)


class Marker(NamedTuple):
    state: State | None
    is_vouched: bool
    #: Counts the states that were put, so that the oldest copy can be told.
    serial: int
    #: The ID of the event log that the rows came from.
    log: bytes | None

    def is_foreign(self, log: bytes | None) -> bool:
        return log is not None and self.log not in (None, log)


def read_marker(fields: Sequence[bytes | None], life: bytes) -> Marker:
    stamp, record, vouched, serial, log = fields
    if stamp not in (None, FORMAT):
        raise StorageError(
            f"The online store has format {(stamp or b'').decode(errors='replace')}, and this Fulmen reads "
            f"{FORMAT.decode()}. Upgrade Fulmen, or give online_url another prefix to have it built again."
        )
    return Marker(None if record is None else read_state(record), vouched == life, int(serial or 0), log)


def are_sound(markers: Sequence[Marker]) -> bool:
    """Whether all shards are served, and from one state."""
    return all(marker.is_vouched and marker == markers[0] for marker in markers)


def oldest_state(markers: Sequence[Marker]) -> State | None:
    """One from which replaying the log mends every shard. None if a shard is lost, and only a rebuild will."""
    states = [marker.state for marker in sorted(markers, key=lambda marker: marker.serial) if marker.state]
    if len(states) < len(markers) or any(state.space != states[0].space for state in states):
        return None
    return replace(states[0], begun=max((state.begun for state in states), key=lambda batch: batch.last_sequence))
