"""Sets of sequence numbers, and maps from some of them to others. Both are kept as runs."""

import zlib
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.int64]

_WORD = np.dtype("<i8")


def _merged(*parts: Numbers) -> Numbers:
    """The distinct numbers, in order. `np.unique` hashes them, which takes many times as long."""
    numbers = np.sort(np.concatenate(parts))
    return np.concatenate([numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]])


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
        """`numbers` are in order."""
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

    @classmethod
    def from_hex(cls, text: str) -> Self:
        return cls.from_bytes(bytes.fromhex(text))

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
        edges = _merged(*near)
        is_inside = self.contains(edges) & other.contains(edges)
        return Spans(edges[np.diff(is_inside, prepend=False)])

    def contains(self, numbers: Numbers) -> NDArray[np.bool_]:
        is_inside: NDArray[np.bool_] = self.edges.searchsorted(numbers, "right") % 2 == 1
        return is_inside

    def meets(self, first: int, last: int) -> bool:
        before, after = self.edges.searchsorted([first, last], "right")
        return bool(before != after or before % 2)


class Renumbering:
    """Gives some numbers new ones, and leaves all others as they are. No two get the same."""

    def __init__(self, runs: ArrayLike = ()) -> None:
        """Each run is its first number, the one after its last, and what is added to them. They do not overlap."""
        runs = np.asarray(runs, np.int64).reshape(-1, 3)
        self._runs = runs[runs[:, 0].argsort(kind="stable")]
        self._starts, self._stops, self._shifts = np.ascontiguousarray(self._runs.T)

    @classmethod
    def packing(cls, spans: Spans) -> Self:
        """Numbers the spans from 0."""
        starts, stops = spans.edges[::2], spans.edges[1::2]
        return cls(np.column_stack([starts, stops, np.cumsum(stops - starts) - stops]))

    @classmethod
    def union(cls, parts: Iterable["Renumbering"]) -> Self:
        return cls(np.concatenate([np.empty((0, 3), np.int64), *(part._runs for part in parts)]))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        steps, lengths, shift_steps = np.frombuffer(zlib.decompress(data), _WORD).reshape(3, -1)
        stops = np.cumsum(steps + lengths)
        return cls(np.column_stack([stops - lengths, stops, np.cumsum(shift_steps)]))

    def to_bytes(self) -> bytes:
        lengths = self._stops - self._starts
        words = np.diff(self._stops, prepend=0) - lengths, lengths, np.diff(self._shifts, prepend=0)
        return zlib.compress(np.concatenate(words).astype(_WORD).tobytes(), 1)

    @property
    def old(self) -> Spans:
        return Spans(self._runs[:, :2])

    @property
    def new(self) -> Spans:
        return Spans(self._runs[:, :2] + self._runs[:, 2:])

    @property
    def moved(self) -> Spans:
        """The old numbers that differ from their new ones."""
        return Spans(self._runs[self._shifts != 0, :2])

    def __call__(self, numbers: Numbers) -> Numbers:
        if not len(self._runs):
            return numbers
        runs = self._starts.searchsorted(numbers, "right") - 1
        return numbers + np.where((runs >= 0) & (numbers < self._stops[runs]), self._shifts[runs], 0)

    def of(self, spans: Spans) -> Spans:
        moved = self.within(spans)
        return (spans - moved.old) | moved.new

    def within(self, spans: Spans) -> "Renumbering":
        """Only for the numbers in the spans."""
        runs = self._cut(spans.edges)
        return Renumbering(runs[spans.contains(runs[:, 0])])

    def plus(self, number: int) -> "Renumbering":
        return Renumbering(self._runs + np.array([0, 0, number]))

    def inverse(self) -> "Renumbering":
        return Renumbering(np.column_stack([self._runs[:, :2] + self._runs[:, 2:], -self._shifts]))

    def after(self, move: "Renumbering") -> "Renumbering":
        """Gives the same new numbers, once the old ones have been moved."""
        runs = self._cut(np.concatenate([[0], move._runs[:, :2].ravel(), self._stops[-1:]]))
        return Renumbering(runs + np.outer(move(runs[:, 0]) - runs[:, 0], [1, 1, -1]))

    def _cut(self, edges: Numbers) -> Numbers:
        """The runs that reach between the least and the greatest of some edges, cut at each of them."""
        if not len(edges):
            return self._runs[:0]
        near = self._runs[self._stops.searchsorted(edges.min(), "right") : self._starts.searchsorted(edges.max())]
        points = _merged(near[:, :2].ravel(), edges)
        runs = near[:, 0].searchsorted(points[:-1], "right") - 1
        (inside,) = np.nonzero(points[:-1] < np.append(near[:, 1], -1)[runs])
        return np.column_stack([points[inside], points[inside + 1], near[runs[inside], 2]])
