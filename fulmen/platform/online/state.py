"""What an online store knows of one source. It is one record, so that all of it changes at once."""

import json
from dataclasses import asdict, dataclass
from functools import lru_cache

from fulmen.planner.reader import Index, Unavailable
from fulmen.platform.eventlog import Batch

#: The watermark of a source that has no rows.
NO_BATCH = Batch("", 0)

REMEDY = "A running server, or the next ingest, release or engine start, builds it from the event log."


@dataclass(frozen=True)
class State:
    #: Random hex digits that name the source's heads and chunks. A rebuild fills a new space, and then moves here.
    space: str
    #: The watermark: the last batch that every index has in full. Later rows are invisible.
    applied: Batch
    #: The last batch of which any row may have been written.
    begun: Batch
    #: The keys whose indexes are built.
    keys: tuple[tuple[str, ...], ...]
    generation: int = 0
    purged_before: int | None = None
    #: No row before this time is left.
    trimmed_before: int | None = None
    newest: int | None = None
    #: The source has a `path`, and nothing has been ingested: its rows exist, but not here.
    is_elsewhere: bool = False

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()


@lru_cache(maxsize=256)
def read_state(record: bytes) -> State | None:
    """None for a record that has been cut short, so that the source is rebuilt as one that was lost."""
    try:
        fields = json.loads(record)
    except ValueError:
        return None
    batches = {name: Batch(**fields[name]) for name in ("applied", "begun")}
    return State(**fields | batches | {"keys": tuple(map(tuple, fields["keys"]))})


def refusal(state: State | None, index: Index) -> Unavailable | None:
    """Why a fetch from the index cannot be answered, if it cannot."""
    if state is None:
        return Unavailable(f"the online store does not hold {index.source}. {REMEDY}")
    if state.is_elsewhere:
        return Unavailable(
            f"{index.source} has its rows at its path=, which only backfill reads. "
            f"To serve it, run `fulmen ingest {index.source} FILE...`."
        )
    if index.key not in state.keys:
        return Unavailable(f"the online store has no index of {index.source} by {', '.join(index.key)}. {REMEDY}")
    return None


def lost_chunk(index: Index) -> str:
    return f"the online store has lost a chunk of {index.source}. Run `fulmen doctor --rebuild`."
