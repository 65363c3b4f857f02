"""What an online store offers, and what the shared logic of levelling asks of the place where it keeps its records."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from fulmen.planner.reader import Index, Reader
from fulmen.platform.eventlog import EventLog
from fulmen.platform.online.state import State
from fulmen.platform.source import Source


class OnlineStore(Protocol):
    """Safe to share among threads, and to open in any number of processes. All but `snapshot` raise StorageError."""

    def snapshot(self) -> AbstractContextManager[Reader]:
        """Whole batches only. A store that cannot be read gives Unavailable, not an exception."""

    def state(self, source: str) -> State | None:
        """Waits for no writer. Forgets the cached summaries of rows that have been erased."""

    def writing(self, source: str) -> AbstractContextManager["Writer"]:
        """Waits until nobody else writes the source. A writer that dies must not hold it for ever."""

    def catch_up(self, log: EventLog, sources: Iterable[Source]) -> None:
        """Applies what the store lacks of the log, and builds missing indexes."""

    def rebuild(self, log: EventLog, sources: Iterable[Source]) -> None:
        """Builds the sources from the log alone. The old rows are served until the new ones are whole."""

    def scrub(self) -> None:
        """Leaves no bytes of deleted records behind, as far as the store has a say in that."""


class Writer(Protocol):
    """One source's records. Writes take effect in the order given, at the next `flush` or sooner."""

    #: The memory that applying rows may take, counting the stored rows that they are merged with.
    sync_bytes: int

    def state(self) -> State | None: ...

    def put_state(self, state: State) -> None: ...

    def records(self, space: str, index: Index) -> "Records": ...

    def flush(self) -> None:
        """Nothing that was written is read back before this."""

    def keep_only(self, space: str | None) -> None:
        """Deletes the source's records in every other space."""


class Changes(NamedTuple):
    """All that concerns one key has to take effect at once."""

    #: The key and its new head. None deletes it.
    heads: Iterable[tuple[bytes, bytes | None]]
    #: The key, the chunk's ID and the chunk.
    added: Sequence[tuple[bytes, int, bytes]]
    removed: Sequence[tuple[bytes, int]]


class Records(Protocol):
    """The heads and chunks of one index. Keys are as `layout.stored_key` gives them."""

    def keys(self) -> Iterator[list[bytes]]:
        """Every key once, some thousands at a time. Keys already given may be changed or deleted meanwhile."""

    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def chunks(self, wanted: Sequence[tuple[bytes, int]]) -> list[bytes | None]:
        """By key and chunk ID."""

    def new_ids(self, count: int) -> int:
        """The first of `count` positive chunk IDs, which no other rows have ever had, in any space."""

    def write(self, changes: Changes) -> None: ...
