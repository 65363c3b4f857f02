"""Sets of sequence numbers, kept as runs."""

import zlib
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.int64]

_WORD = np.dtype("<i8")


class Spans:
    """It takes room by its runs, so the rows of one load are mostly two numbers."""

    def __init__(self, edges: ArrayLike = ()) -> None:
        """`edges` is the first number of each run and the one after its last, in any order."""
        self.edges: Numbers = np.asarray(edges, np.int64).ravel()
        if (self.edges[1:] <= self.edges[:-1]).any():
            # Where one run ends and the next begins, there is no edge.
            numbers, counts = np.unique(self.edges, return_counts=True)
            self.edges = numbers[counts % 2 == 1]

    @classmethod
    def of(cls, numbers: Numbers) -> Self:
        """`numbers` are distinct, and in order."""
        breaks = np.flatnonzero(np.diff(numbers) > 1)
        return cls(np.concatenate([numbers[:1], numbers[breaks] + 1, numbers[breaks + 1], numbers[-1:] + 1]))

    @classmethod
    def union(cls, sets: Iterable["Spans"]) -> Self:
        edges = [spans.edges for spans in sets if len(spans.edges)]
        if len(edges) < 2:
            return cls(*edges)
        runs = np.concatenate(edges).reshape(-1, 2)
        starts, stops = np.sort(runs[:, 0]), np.sort(runs[:, 1])
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        return cls(np.concatenate([starts[:1], stops[gaps], starts[gaps + 1], stops[-1:]]))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(np.cumsum(np.frombuffer(zlib.decompress(data), _WORD)))

    def to_bytes(self) -> bytes:
        return zlib.compress(np.diff(self.edges, prepend=0).astype(_WORD).tobytes())

    def __len__(self) -> int:
        return int((self.edges[1::2] - self.edges[::2]).sum())

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.union([self, other])

    def __sub__(self, other: "Spans") -> "Spans":
        return Spans(np.concatenate([self.edges, (self & other).edges]))

    def __and__(self, other: "Spans") -> "Spans":
        if not (len(self.edges) and len(other.edges)):
            return Spans()
        low, high = max(self.edges[0], other.edges[0]), min(self.edges[-1], other.edges[-1])
        near = (spans.edges[slice(*spans.edges.searchsorted([low, high + 1]))] for spans in (self, other))
        edges = np.union1d(*near)
        is_inside = self.contains(edges) & other.contains(edges)
        return Spans(edges[np.diff(is_inside, prepend=False)])

    def contains(self, numbers: Numbers) -> NDArray[np.bool_]:
        is_inside: NDArray[np.bool_] = self.edges.searchsorted(numbers, "right") % 2 == 1
        return is_inside

    def meets(self, first: int, last: int) -> bool:
        before, after = self.edges.searchsorted([first, last], "right")
        return bool(before != after or before % 2)
