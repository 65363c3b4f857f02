"""Divides a stage's rows and events by the hash of their key, and those of a hot key by time.

Two keys with one hash only share a partition: within it, events are grouped by the key itself.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fulmen.operators.cells import canonical_float
from fulmen.operators.comparison import count_below
from fulmen.operators.jit import Cells, Ints, Kernel, Statuses
from fulmen.operators.machine import add_checked, float_from_cell, shift_right, unsigned_remainder
from fulmen.operators.status import VALID
from fulmen.operators.text import Pool, hash_bytes, mix, text_of
from fulmen.planner.arrow import dtype_of, load_frame
from fulmen.planner.buffer import Frame
from fulmen.planner.keys import KeyParts, key_parts
from fulmen.planner.strings import Strings

#: A sample holds about this many of the items of each partition.
_SAMPLED_OF_A_PARTITION = 128
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


class Items(NamedTuple):
    """Rows or events, as far as their partition depends on them."""

    hashes: Ints
    times: Ints
    #: The row's number or the event's sequence, by which those of one time are divided.
    ties: Ints

    def sample(self, stride: int) -> pa.Table:
        """One in `stride`. Each item is chosen or not by itself, however they come batched."""
        scattered = (self.ties * _GOLDEN_RATIO).view(np.uint64)
        chosen = np.flatnonzero(scattered <= np.uint64((2**64 - 1) // stride))
        return pa.table({name: values[chosen] for name, values in self._asdict().items()})

    @staticmethod
    def of(samples: list[pa.Table]) -> "Items":
        none = np.empty(0, np.int64)
        return Items(*(np.concatenate([none, *(one[name].to_numpy() for one in samples)]) for name in Items._fields))


def stride_for(partition_size: int) -> int:
    return max(1, partition_size // _SAMPLED_OF_A_PARTITION)


@Kernel
def _hash_keys(pool: Pool, cells: Cells, status: Statuses, parts: KeyParts, ties: Ints, hashes: Ints) -> None:
    for row in range(len(hashes)):
        state = 0
        for part in parts:
            cell = cells[part["slot"], row]
            if status[part["slot"], row] != VALID:
                # A null key matches nothing, so it may go anywhere, and many of them must not look like a hot key.
                state = mix(~ties[row])
                break
            if part["is_text"]:
                cell = hash_bytes(text_of(pool, cell))
            elif part["is_float"]:
                cell = canonical_float(float_from_cell(cell))
            state = mix(add_checked(state ^ cell, _GOLDEN_RATIO)[0])
        hashes[row] = state


def hash_keys(frame: Frame, strings: Strings, parts: KeyParts, ties: Ints) -> Ints:
    hashes = np.empty(len(ties), np.int64)
    _hash_keys.run(strings.pool, frame.cells, frame.status, parts, np.array(ties), hashes)
    return hashes


def hash_columns(columns: list[pa.ChunkedArray], ties: Ints) -> Ints:
    strings, parts = Strings(), key_parts(range(len(columns)), [dtype_of(column) for column in columns])
    return hash_keys(load_frame(columns, len(ties), strings), strings, parts, ties)


@Kernel
def _assign(items: Cells, cold: int, hot: Ints, firsts: Ints, cut_times: Ints, cut_ties: Ints, numbers: Ints) -> None:
    hashes, times, ties = items[0], items[1], items[2]
    for item in range(len(numbers)):
        key = count_below(hot, hashes[item]) if len(hot) else 0
        if key == len(hot) or hot[key] != hashes[item]:
            numbers[item] = unsigned_remainder(shift_right(hashes[item], 32), cold)
            continue
        low, high = firsts[key], firsts[key + 1] - 1
        while low < high:
            middle = (low + high + 1) >> 1
            if times[item] > cut_times[middle] or (times[item] == cut_times[middle] and ties[item] >= cut_ties[middle]):
                low = middle
            else:
                high = middle - 1
        numbers[item] = cold + low


@dataclass(frozen=True)
class Division:
    """The cold partitions come first, and then the stretches of each hot key, in time order."""

    cold: int
    #: Hashes, sorted. Hot key `k` has the stretches from `firsts[k]` up to `firsts[k + 1]`.
    hot: tuple[int, ...] = ()
    firsts: tuple[int, ...] = (0,)
    #: Where each stretch begins. That of a key's first is not looked at.
    cut_times: tuple[int, ...] = ()
    cut_ties: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return self.cold + self.firsts[-1]

    def stretches_of(self, key: int) -> range:
        return range(self.cold + self.firsts[key], self.cold + self.firsts[key + 1])

    def assign(self, items: Items) -> Ints:
        numbers = np.empty(len(items.hashes), np.int64)
        hot, firsts = np.array(self.hot, np.int64), np.array(self.firsts, np.int64)
        times, ties = np.array(self.cut_times, np.int64), np.array(self.cut_ties, np.int64)
        _assign.run(np.array(items, order="C"), self.cold, hot, firsts, times, ties, numbers)
        return numbers


def order_by(numbers: Ints, count: int) -> tuple[Ints, Ints]:
    """The stable order of small numbers, and how many there are of each."""
    # NumPy sorts 8 and 16 bits by radix.
    return np.argsort(numbers.astype(np.min_scalar_type(count)), kind="stable"), np.bincount(numbers, minlength=count)


def divide(rows: Items, most_rows: int, events: Items, most_events: int) -> tuple[Division, Division]:
    """The divisions of rows and of events, from samples that were taken with `stride_for` these sizes."""
    sides = [(rows, most_rows / stride_for(most_rows)), (events, most_events / stride_for(most_events))]
    hot = np.empty(0, np.int64)
    for sample, most in sides:
        hashes, counts = np.unique(sample.hashes, return_counts=True)
        hot = np.union1d(hot, hashes[counts > most])
    cold = max(1, *(math.ceil(np.count_nonzero(~np.isin(sample.hashes, hot)) / most) for sample, most in sides))
    by_rows, by_events = (_division(sample, most, cold, hot) for sample, most in sides)
    return by_rows, by_events


def _division(sample: Items, most: float, cold: int, hot: Ints) -> Division:
    order = np.lexsort((sample.ties, sample.times, sample.hashes))
    starts, stops = sample.hashes[order].searchsorted(hot), sample.hashes[order].searchsorted(hot, "right")
    firsts, times, ties = [0], list[int](), list[int]()
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        count = max(1, math.ceil((stop - start) / most))
        cuts = order[start + np.arange(1, count) * (stop - start) // count]
        times += [0, *sample.times[cuts].tolist()]
        ties += [0, *sample.ties[cuts].tolist()]
        firsts.append(len(times))
    return Division(cold, tuple(hot.tolist()), tuple(firsts), tuple(times), tuple(ties))
