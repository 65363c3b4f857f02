"""What a shuffle is made of: a memory budget, a store for the tables that pass between tasks, and a partitioner.

Rows and events are partitioned by the hash of their key. Two keys with one hash merely end up in one partition, where
events are grouped by the key itself. A hot key, which has too many rows or events for one partition, is split into
time ranges.
"""

import math
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from fulmen.operators.jit import Blob, Bytes, Cells, FrozenInts, Ints, Kernel, Statuses
from fulmen.operators.machine import add_checked, float_from_cell, shift_right
from fulmen.operators.scalar import count_below
from fulmen.operators.types import VALID, DType
from fulmen.operators.values import Pool, canonical_float, hash_bytes, mix, text_of
from fulmen.planner.arrow import dtype_of, load_frame, parts_of_binary
from fulmen.planner.buffer import Frame, Strings
from fulmen.planner.chunks import KeyParts, key_parts
from fulmen.platform.runtime.fs import Location, atomic_write
from fulmen.platform.scratch import private_folder
from fulmen.platform.settings import Settings

_MEGABYTE = 1 << 20
_DEFAULT_MEGABYTES = 2048
_MEGABYTES_FOR_A_CORE = 256
_MIN_MEGABYTES_FOR_A_THREAD = 64

#: Work is cut into about this many tasks, to keep the cores evenly busy, but into none smaller than these minimums.
_TARGET_TASKS = 32
_MIN_ROWS = 1 << 15
_MIN_EVENTS = 1 << 18
_AMPLE_ROWS = 1 << 17
_TASKS_FOR_A_THREAD = 2
_MAX_ROWS = 1 << 20
#: Arrow's text arrays end at 2 GiB.
_MAX_TASK_BYTES = 2 << 30

#: An event is held as it was read, in order and in chunks, beside the arrays that sort it.
_COPIES_OF_AN_EVENT = 4
_BYTES_TO_SORT_AN_EVENT = 64
#: A row is held as records, as columns, and on its way to a file.
_COPIES_OF_A_ROW = 3
#: Hashing is uneven, so a partition may be this many times its intended size.
SLACK = 2

#: A private store starts a new file after so many bytes, so that it can delete files early without making too many.
_SPILL_FILE_BYTES = 1 << 20
#: A private store is nearly empty while this share of its memory is free.
_AMPLE_SHARE = 3 / 4
#: A sample holds about this many rows or events of each partition.
_SAMPLED_OF_A_PARTITION = 128
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64

T = TypeVar("T")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class MemoryBudget:
    """Half of the memory setting is for the tasks that run at once, and half for the private store."""

    threads: int
    task_bytes: int
    store_bytes: int

    @staticmethod
    def of(settings: Settings) -> "MemoryBudget":
        megabytes = settings.backfill_megabytes or max(_DEFAULT_MEGABYTES, _MEGABYTES_FOR_A_CORE * _cores())
        threads = max(1, min(_cores(), int(megabytes // _MIN_MEGABYTES_FOR_A_THREAD)))
        total = int(megabytes * _MEGABYTE)
        return MemoryBudget(threads, min(total // 2 // threads, _MAX_TASK_BYTES), total // 2)

    def block_rows(self, rows: int, row_bytes: int) -> int:
        limit = self.task_bytes // (_COPIES_OF_A_ROW * row_bytes)
        return _size(rows, self._min_rows(rows), min(limit, _MAX_ROWS))

    def partition_rows(self, rows: int, row_bytes: int) -> int:
        return _size(rows, self._min_rows(rows), self.task_bytes // (SLACK * 2 * row_bytes))

    def _min_rows(self, rows: int) -> int:
        """Each block has a section for each partition, so fewer of both cost less, as long as all threads have work."""
        return max(_MIN_ROWS, min(_AMPLE_ROWS, -(-rows // (_TASKS_FOR_A_THREAD * self.threads))))

    def max_events(self, event_bytes: int) -> int:
        """How many a task can hold at once."""
        return max(1, self.task_bytes // (_COPIES_OF_AN_EVENT * event_bytes + _BYTES_TO_SORT_AN_EVENT))

    def partition_events(self, events: int, event_bytes: int) -> int:
        return _size(events, _MIN_EVENTS, self.max_events(event_bytes) // (SLACK * 2))


def _size(total: int, minimum: int, limit: int) -> int:
    return max(1, min(max(minimum, -(-total // _TARGET_TASKS)), limit))


_adapter: Callable[..., Any] = cache(TypeAdapter)


def adapter_for(kind: type[T]) -> TypeAdapter[T]:
    adapter: TypeAdapter[T] = _adapter(kind)
    return adapter


class ShufflePart(NamedTuple):
    """One section of a shuffle file, which can be read alone."""

    name: str
    #: Its position among the file's sections that are not empty.
    number: int
    rows: int


@dataclass(frozen=True)
class ShuffleFile:
    """A table that a task has stored, usually with a section for each partition or for each block."""

    name: str
    #: The number of rows in each section.
    rows: tuple[int, ...]

    def parts(self) -> Iterator[tuple[int, ShufflePart]]:
        """The sections that are not empty, each with its position among all sections."""
        filled = [(section, rows) for section, rows in enumerate(self.rows) if rows]
        return ((section, ShufflePart(self.name, number, rows)) for number, (section, rows) in enumerate(filled))


def by_section(files: Iterable[ShuffleFile], count: int) -> list[list[ShufflePart]]:
    sections: list[list[ShufflePart]] = [[] for _ in range(count)]
    for file in files:
        for section, part in file.parts():
            sections[section].append(part)
    return sections


class ShuffleStore:
    """Holds the tables that pass between tasks, as Arrow files in a folder, and checkpoints as JSON beside them.

    Every table gets a new name, so a task that runs twice overwrites nothing. Any process can read a shared store, and
    a `durable` one survives a crash, so that a run can resume.

    With `memory_bytes` the store is private to this process. It keeps sections in memory while they fit, spills the
    rest, and frees each section as soon as a task takes it. That matters for speed too: the system is slow to hand out
    pages that it has not used lately, and this way the task's output reuses those of its input.
    """

    def __init__(self, folder: Location, *, durable: bool = False, memory_bytes: int | None = None) -> None:
        self.folder, self.durable = folder, durable
        self.is_private, self._free_bytes = memory_bytes is not None, memory_bytes or 0
        self._ample_bytes = self._free_bytes * _AMPLE_SHARE
        self._lock = threading.Lock()
        self._in_memory: dict[ShufflePart, tuple[pa.RecordBatch, int]] = {}
        #: The file that each section was spilled to, and its number in that file.
        self._spilled: dict[ShufflePart, tuple[str, int]] = {}
        #: How many sections of each such file, or of a table that is held whole, have not been taken.
        self._untaken: Counter[str] = Counter()
        self._has_spilled, self._cleanup = False, ExitStack()

    def close(self) -> None:
        """Removes the folder of a private store."""
        self._cleanup.close()

    def put(self, group: str, table: pa.Table, sizes: Sequence[int] | None = None) -> ShuffleFile:
        """Stores a table in sections of so many rows. `clear` removes all tables of a group at once."""
        name = f"{group}/{uuid.uuid4().hex}.arrow"
        file = ShuffleFile(name, tuple(map(int, [len(table)] if sizes is None else sizes)))
        table, sections, start = table.combine_chunks(), {}, 0
        for _, part in file.parts():
            (sections[part],) = table.slice(start, part.rows).to_batches()
            start += part.rows
        if self.is_private:
            if not self._hold_whole(name, table, sections):
                self._hold_or_spill(sections)
        elif sections:
            self._write(name, list(sections.values()))
        return file

    def get(self, part: ShufflePart) -> pa.Table:
        """A private store maps what has spilled, so the table stays valid after the file is deleted."""
        if held := self._in_memory.get(part):
            return pa.Table.from_batches([held[0]])
        name, number = self._spilled.get(part, (part.name, part.number))
        place = self.folder / name
        open_file = pa.memory_map if self.is_private else place.filesystem.open_input_file
        with place.blamed("read"), open_file(place.path) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            return pa.Table.from_batches([reader.get_batch(number)])

    def get_all(self, file: ShuffleFile) -> list[pa.Table]:
        return [self.get(part) for _, part in file.parts()]

    def take(self, part: ShufflePart) -> pa.Table:
        """Reads a section that no other task needs. A shared store keeps it, since the task may have to run again."""
        table = self.get(part)
        if self.is_private:
            with self._lock:
                self._free(part)
        return table

    def clear(self, group: str) -> None:
        with self._lock:
            for part in [*self._in_memory, *self._spilled]:
                if part.name.startswith(f"{group}/"):
                    self._free(part)
        (self.folder / group).remove_folder()

    def save_checkpoint(self, name: str, value: Any) -> None:
        with self._writing(f"{name}.json") as stream:
            stream.write(adapter_for(type(value)).dump_json(value))

    def load_checkpoint(self, name: str, kind: type[T]) -> T | None:
        """None if there is none, or if it is not of this kind."""
        place = self.folder / f"{name}.json"
        with (
            place.blamed("read"),
            suppress(FileNotFoundError, ValidationError),
            place.filesystem.open_input_stream(place.path) as stream,
        ):
            return adapter_for(kind).validate_json(stream.read())
        return None

    def checkpointed(self, name: str, kind: type[T], compute: Callable[[], T]) -> T:
        """What `compute` gives, or what it gave in an earlier run on this store."""
        if not self.durable:
            return compute()
        if (value := self.load_checkpoint(name, kind)) is None:
            self.save_checkpoint(name, value := compute())
        return value

    def _hold_whole(self, name: str, table: pa.Table, sections: dict[ShufflePart, pa.RecordBatch]) -> bool:
        """While the store is nearly empty, sections are not copied. Their table then stays until the last is taken."""
        nbytes = table.get_total_buffer_size()
        with self._lock:
            if len(sections) < 2 or self._free_bytes - nbytes < self._ample_bytes:
                return False
            self._free_bytes -= nbytes
            self._in_memory |= {part: (batch, nbytes) for part, batch in sections.items()}
            self._untaken[name] = len(sections)
        return True

    def _hold_or_spill(self, sections: dict[ShufflePart, pa.RecordBatch]) -> None:
        spilling, spilling_bytes = {}, 0
        for part, batch in sections.items():
            nbytes = batch.nbytes
            if self._reserve(nbytes):
                if self._has_spilled and len(sections) == 1:
                    # Memory is short, and NumPy allocated this table, so it cannot reuse what Arrow's pool has kept.
                    pa.default_memory_pool().release_unused()
                # A slice is copied, or it would keep the whole table in memory.
                held = batch if len(sections) == 1 else pa.concat_batches([batch])
                with self._lock:
                    self._in_memory[part] = held, nbytes
                continue
            spilling[part], spilling_bytes = batch, spilling_bytes + nbytes
            if spilling_bytes >= _SPILL_FILE_BYTES:
                self._spill(spilling)
                spilling, spilling_bytes = {}, 0
        if spilling:
            self._spill(spilling)

    def _reserve(self, nbytes: int) -> bool:
        with self._lock:
            if fits := nbytes < self._free_bytes:
                self._free_bytes -= nbytes
        return fits

    def _spill(self, sections: dict[ShufflePart, pa.RecordBatch]) -> None:
        with self._lock:
            if not self._has_spilled:
                self._cleanup.enter_context(private_folder(Path(self.folder.parent.path), self.folder.name))
                self._has_spilled = True
        name = f"{uuid.uuid4().hex}.arrow"
        self._write(name, list(sections.values()))
        with self._lock:
            self._spilled |= {part: (name, number) for number, part in enumerate(sections)}
            self._untaken[name] = len(sections)

    def _free(self, part: ShufflePart) -> None:
        if part in self._in_memory:
            _, nbytes = self._in_memory.pop(part)
            self._free_bytes += nbytes if self._was_last_of(part.name) else 0
            return
        name, _ = self._spilled.pop(part)
        if self._was_last_of(name):
            with (place := self.folder / name).blamed("remove"):
                Path(place.path).unlink()

    def _was_last_of(self, name: str) -> bool:
        if (left := self._untaken.pop(name, 1) - 1) > 0:
            self._untaken[name] = left
        return not left

    def _write(self, name: str, batches: Sequence[pa.RecordBatch]) -> None:
        with self._writing(name) as stream, pa.ipc.new_file(stream, batches[0].schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    @contextmanager
    def _writing(self, name: str) -> Iterator[pa.NativeFile | BinaryIO]:
        place = self.folder / name
        with place.blamed("write"):
            if is_local := place.url is None:
                Path(place.parent.path).mkdir(parents=True, exist_ok=True)
            with (
                atomic_write(Path(place.path))
                if is_local and self.durable
                else place.filesystem.open_output_stream(place.path)
            ) as stream:
                yield stream


def private_store(parent: Path, memory_bytes: int) -> AbstractContextManager[ShuffleStore]:
    """The store makes a folder in `parent` only if it has to spill."""
    return closing(ShuffleStore(Location(str(parent / uuid.uuid4().hex)), memory_bytes=memory_bytes))


class ShuffleKeys(NamedTuple):
    """What decides the partition of each row or event."""

    hashes: FrozenInts
    times: FrozenInts
    #: The row's number or the event's sequence, which orders those that have the same time.
    ties: FrozenInts

    def sample(self, stride: int) -> pa.Table:
        """Picks one in `stride`. The choice does not depend on how they are batched."""
        scattered = (self.ties * _GOLDEN_RATIO).view(np.uint64)
        chosen = np.flatnonzero(scattered <= np.uint64((2**64 - 1) // stride))
        return pa.table({name: values[chosen] for name, values in self._asdict().items()})

    @staticmethod
    def of(samples: list[pa.Table]) -> "ShuffleKeys":
        none = np.empty(0, np.int64)
        return ShuffleKeys(
            *(np.concatenate([none, *(sample[name].to_numpy() for sample in samples)]) for name in ShuffleKeys._fields)
        )


def stride_for(partition_size: int) -> int:
    return max(1, partition_size // _SAMPLED_OF_A_PARTITION)


@Kernel
def _hash_keys(
    pool: Pool, known: Ints, cells: Cells, status: Statuses, parts: KeyParts, ties: FrozenInts, hashes: Ints
) -> None:
    """`known` has the hash of each text of the pool, or 0 until it is needed."""
    for row in range(len(hashes)):
        state = 0
        for part in parts:
            cell = cells[part["slot"], row]
            if status[part["slot"], row] != VALID:
                # A null key matches nothing, so it may go anywhere, and many of them must not look like a hot key.
                state = mix(~ties[row])
                break
            if part["is_text"]:
                if not known[cell]:
                    known[cell] = hash_bytes(text_of(pool, cell))
                cell = known[cell]
            elif part["is_float"]:
                cell = canonical_float(float_from_cell(cell))
            state = mix(add_checked(state ^ cell, _GOLDEN_RATIO)[0])
        hashes[row] = state


def hash_keys(frame: Frame, strings: Strings, parts: KeyParts, ties: Ints) -> Ints:
    hashes = np.empty(len(ties), np.int64)
    _hash_keys.run(strings.pool, np.zeros(len(strings), np.int64), frame.cells, frame.status, parts, ties, hashes)
    return hashes


@Kernel
def _hash_texts(offsets: FrozenInts, data: Blob, hashes: Ints) -> None:
    for row in range(len(hashes)):
        hashes[row] = hash_bytes(data[offsets[row] : offsets[row + 1]])


def _text_hashes(texts: pa.Array) -> pa.Array:
    hashes = np.empty(len(texts), np.int64)
    _hash_texts.run(*parts_of_binary(texts.cast(pa.large_binary())), hashes)
    return pa.array(hashes, mask=texts.is_null().to_numpy(zero_copy_only=False) if texts.null_count else None)


def hash_columns(columns: list[pa.ChunkedArray], ties: Ints) -> Ints:
    # Text is hashed where it lies. Pooling it first would take ten times as long for values that are all distinct.
    columns = [
        pa.chunked_array(map(_text_hashes, column.chunks), pa.int64()) if dtype_of(column) is DType.STR else column
        for column in columns
    ]
    strings, parts = Strings(), key_parts(range(len(columns)), [dtype_of(column) for column in columns])
    return hash_keys(load_frame(columns, len(ties), strings), strings, parts, ties)


@Kernel
def _hash_encoded_keys(offsets: FrozenInts, data: Blob, is_text: Bytes, hashes: Ints) -> None:
    for row in range(len(hashes)):
        state, place = 0, offsets[row]
        for part in range(len(is_text)):
            # A text's length has four bytes, and a cell has eight.
            cell = 0
            for _ in range(4 if is_text[part] else 8):
                cell, place = cell << 8 | int(np.int64(data[place])), place + 1
            if is_text[part]:
                cell, place = hash_bytes(data[place : place + cell]), place + cell
            state = mix(add_checked(state ^ cell, _GOLDEN_RATIO)[0])
        hashes[row] = state


def hash_encoded_keys(keys: pa.Array, types: Sequence[DType]) -> Ints:
    """What `hash_columns` gives for the columns that `encode_keys` made these keys from."""
    hashes, is_text = np.empty(len(keys), np.int64), np.array([dtype is DType.STR for dtype in types], np.uint8)
    _hash_encoded_keys.run(*parts_of_binary(keys), is_text, hashes)
    return hashes


@Kernel
def _assign(
    keys: ShuffleKeys, cold: int, hot: Ints, firsts: Ints, cut_times: Ints, cut_ties: Ints, numbers: Ints
) -> None:
    hashes, times, ties = keys
    for row in range(len(numbers)):
        key = count_below(hot, hashes[row]) if len(hot) else 0
        if key == len(hot) or hot[key] != hashes[row]:
            numbers[row] = shift_right(hashes[row], 32) * cold >> 32
            continue
        low, high = firsts[key], firsts[key + 1] - 1
        while low < high:
            middle = (low + high + 1) >> 1
            if times[row] > cut_times[middle] or (times[row] == cut_times[middle] and ties[row] >= cut_ties[middle]):
                low = middle
            else:
                high = middle - 1
        numbers[row] = cold + low


@dataclass(frozen=True)
class Partitioner:
    """The cold partitions come first, and then the time ranges of each hot key, in order."""

    cold: int
    #: The hashes of the hot keys, sorted. Hot key `k` has the time ranges from `firsts[k]` up to `firsts[k + 1]`.
    hot: tuple[int, ...] = ()
    firsts: tuple[int, ...] = (0,)
    #: Where each time range begins. The start of a key's first range is ignored.
    cut_times: tuple[int, ...] = ()
    cut_ties: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return self.cold + self.firsts[-1]

    def time_ranges_of(self, key: int) -> range:
        return range(self.cold + self.firsts[key], self.cold + self.firsts[key + 1])

    def assign(self, keys: ShuffleKeys) -> Ints:
        numbers = np.empty(len(keys.hashes), np.int64)
        hot, firsts = np.array(self.hot, np.int64), np.array(self.firsts, np.int64)
        times, ties = np.array(self.cut_times, np.int64), np.array(self.cut_ties, np.int64)
        _assign.run(ShuffleKeys(*map(np.ascontiguousarray, keys)), self.cold, hot, firsts, times, ties, numbers)
        return numbers


@Kernel
def _counting_sort(numbers: Ints, ends: Ints, order: Ints) -> None:
    for row in range(len(numbers)):
        number = np.uint64(numbers[row])
        order[np.uint64(ends[number])] = row
        ends[number] += 1


def order_by(numbers: Ints, count: int) -> tuple[Ints, Ints]:
    """The stable order of small numbers, and how many there are of each."""
    order, sizes = np.empty(len(numbers), np.int64), np.bincount(numbers, minlength=count)
    _counting_sort.run(numbers, sizes.cumsum() - sizes, order)
    return order, sizes


def choose_partitioners(
    rows: ShuffleKeys, max_rows: int, events: ShuffleKeys, max_events: int
) -> tuple[Partitioner, Partitioner]:
    """The partitioners of rows and of events, from samples that were taken with `stride_for` these sizes."""
    sides = [(rows, max_rows / stride_for(max_rows)), (events, max_events / stride_for(max_events))]
    hot = np.empty(0, np.int64)
    for sample, limit in sides:
        hashes, counts = np.unique(sample.hashes, return_counts=True)
        hot = np.union1d(hot, hashes[counts > limit])
    cold = max(1, *(math.ceil(np.count_nonzero(~np.isin(sample.hashes, hot)) / limit) for sample, limit in sides))
    by_rows, by_events = (_partitioner(sample, limit, cold, hot) for sample, limit in sides)
    return by_rows, by_events


def _partitioner(sample: ShuffleKeys, limit: float, cold: int, hot: Ints) -> Partitioner:
    order = np.lexsort((sample.ties, sample.times, sample.hashes))
    starts, stops = sample.hashes[order].searchsorted(hot), sample.hashes[order].searchsorted(hot, "right")
    firsts, times, ties = [0], list[int](), list[int]()
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        count = max(1, math.ceil((stop - start) / limit))
        cuts = order[start + np.arange(1, count) * (stop - start) // count]
        times += [0, *sample.times[cuts].tolist()]
        ties += [0, *sample.ties[cuts].tolist()]
        firsts.append(len(times))
    return Partitioner(cold, tuple(hot.tolist()), tuple(firsts), tuple(times), tuple(ties))
