"""Owns the memory of a text pool, which kernels fill but cannot grow."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fulmen.operators.jit import Blob, Cells, FrozenInts, Ints, Kernel, Statuses
from fulmen.operators.status import VALID
from fulmen.operators.text import FULL, NO_CODE, SIZE, Pool, find_bucket, intern, text_of
from fulmen.planner.budget import BYTES_PER_UNIT, Meter

T = TypeVar("T")

_FIRST_CAPACITY = 64
_FIRST_HEAP_BYTES = 1024
_GROWTH = 4


@Kernel
def _intern_one(pool: Pool, text: Blob) -> int:
    return intern(pool, text)


@Kernel
def _intern_many(pool: Pool, offsets: FrozenInts, data: Blob, codes: Ints) -> None:
    for place in range(len(codes)):
        codes[place] = intern(pool, data[offsets[place] : offsets[place + 1]])


@Kernel
def _forget_after(pool: Pool, keep: int) -> None:
    # Newest first, which leaves the buckets just as they were before each was added.
    for code in range(pool.counters[SIZE] - 1, keep - 1, -1):
        pool.buckets[find_bucket(pool, text_of(pool, code))] = NO_CODE
    pool.counters[SIZE] = keep


@Kernel
def _fill_buckets(pool: Pool) -> None:
    for code in range(pool.counters[SIZE]):
        pool.buckets[find_bucket(pool, text_of(pool, code))] = code


KERNELS: tuple[Kernel[Any], ...] = (_intern_one, _intern_many, _forget_after, _fill_buckets)


def _empty_pool(capacity: int, heap_bytes: int) -> Pool:
    offsets = np.zeros(capacity + 1, np.int64)
    return Pool(offsets, np.empty(heap_bytes, np.uint8), np.full(2 * capacity, NO_CODE), np.zeros(2, np.int64))


class Strings:
    """Distinct byte strings, numbered from zero in the order they were added."""

    def __init__(self) -> None:
        #: Counts the pool's growth, for the length of a run that has a budget.
        self.meter: Meter | None = None
        self._use(_empty_pool(_FIRST_CAPACITY, _FIRST_HEAP_BYTES))

    def _use(self, pool: Pool) -> None:
        self.pool, self.nbytes = pool, pool.offsets.nbytes + pool.heap.nbytes + pool.buckets.nbytes
        # Python reads single values from these several times as fast as from the arrays.
        self._offsets, self._heap, self._counters = pool.offsets.data, pool.heap.data, pool.counters.data

    def __len__(self) -> int:
        return self._counters[SIZE]

    def fill(self, kernel: Callable[..., T], *arguments: object) -> T:
        """Runs `kernel(pool, *arguments)`, and again with more room for as long as it finds the pool full."""
        while True:
            result = kernel(self.pool, *arguments)
            if not self._counters[FULL]:
                return result
            self._grow()

    def grow_if_full(self) -> bool:
        """Whether a kernel found the pool full, and so has to run again with the new one."""
        if not self._counters[FULL]:
            return False
        self._grow()
        return True

    def code_of(self, text: bytes) -> int:
        return self.fill(_intern_one.run, np.frombuffer(text, np.uint8))

    def add_all(self, offsets: FrozenInts, data: Blob, codes: Ints) -> None:
        """Writes to `codes` the code of each string of an Arrow large-binary array."""
        self.fill(_intern_many.run, offsets, data, codes)

    def add_list(self, texts: Sequence[bytes]) -> Ints:
        codes = np.empty(len(texts), np.int64)
        self.add_all(np.cumsum([0, *map(len, texts)]), np.frombuffer(b"".join(texts), np.uint8), codes)
        return codes

    def forget_after(self, keep: int) -> None:
        _forget_after.run(self.pool, keep)

    def to_list(self) -> list[bytes]:
        size = self._counters[SIZE]
        heap = self._heap[: self._offsets[size]].tobytes()
        if size == 1:
            return [heap]
        offsets = self._offsets[: size + 1].tolist()
        return list(map(heap.__getitem__, map(slice, offsets, offsets[1:])))

    def bytes_of(self, cells: Cells, status: Statuses) -> int:
        """The size of a copy of the valid values among these. The pool holds each only once."""
        codes, offsets = cells[status == VALID], self.pool.offsets
        return int((offsets[codes + 1] - offsets[codes]).sum())

    def _grow(self) -> None:
        old, size = self.pool, len(self)
        capacity = len(old.offsets) - 1
        if size == capacity:
            new = _empty_pool(capacity * _GROWTH, len(old.heap))
        else:
            if self.meter:
                self.meter.add_work(len(old.heap) // BYTES_PER_UNIT)
            new = _empty_pool(capacity, len(old.heap) * _GROWTH)
        used = old.offsets[size]
        new.offsets[: size + 1], new.heap[:used], new.counters[SIZE] = old.offsets[: size + 1], old.heap[:used], size
        _fill_buckets.run(new)
        self._use(new)
