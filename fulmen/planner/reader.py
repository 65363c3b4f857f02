"""What a plan asks of whatever holds the rows: the online store, or a part of the event log."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Index(NamedTuple):
    """One way to look a source up. The key's columns are sorted by name."""

    source: str
    key: tuple[str, ...]


class Fetch(NamedTuple):
    """The rows of some distinct keys, each from its `since` up to but excluding its `until`."""

    lookup: Index
    keys: list[bytes]
    since: list[int]
    until: list[int]
    #: A table also needs the last row before `since`, however old.
    with_previous: bool


class History(NamedTuple):
    """The answer to a fetch. It may hold more rows than were asked for, never fewer.

    `data[spans[k, 0]:spans[k, 1]]` is the chunks of key `k`, end to end and in order. The span of an unknown key is
    empty. Rows whose sequence number is past `watermark` are invisible.
    """

    #: Read-only and 8-byte aligned, as `np.frombuffer(some_bytes, np.uint8)` is.
    data: NDArray[np.uint8]
    spans: NDArray[np.int64]
    watermark: int


class Unavailable(NamedTuple):
    """A fetch that cannot be answered. What depends on it is not ready, for this cause."""

    cause: str


class Reader(Protocol):
    def read(self, fetches: Sequence[Fetch]) -> Sequence[History | Unavailable]:
        """One answer for each fetch. A plan calls this once for each depth of lookups."""
