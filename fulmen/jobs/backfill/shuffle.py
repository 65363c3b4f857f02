"""The shuffle: divides rows and events by key, and stores the parts between tasks."""

import math
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from fulmen.operators.jit import Cells, Ints, Kernel, Statuses
from fulmen.operators.machine import add_checked, float_from_cell, shift_right, unsigned_remainder
from fulmen.operators.scalar import count_below
from fulmen.operators.types import VALID
from fulmen.operators.values import Pool, canonical_float, hash_bytes, mix, text_of
from fulmen.planner.arrow import dtype_of, load_frame
from fulmen.planner.buffer import Frame, Strings
from fulmen.planner.chunks import KeyParts, key_parts
from fulmen.platform.runtime.fs import Location, sync_folder
from fulmen.platform.scratch import private_folder
from fulmen.platform.settings import Settings

# Turns the memory setting into the sizes of the pieces of work.
#
# Half of it is for the tasks that run at once, and half for what waits between them and for the result.

_MEGABYTE = 1 << 20
_DEFAULT_MEGABYTES = 2048
_MEGABYTES_FOR_A_CORE = 256
_MIN_MEGABYTES_FOR_A_THREAD = 64

#: Work is cut into about this many pieces, so that cores share it evenly, unless they would be too small to pay.
_PIECES = 32
_MIN_ROWS = 1 << 15
_MIN_EVENTS = 1 << 18
_MAX_ROWS = 1 << 20
#: Arrow's text arrays end at 2 GiB.
_MAX_TASK_BYTES = 2 << 30

#: An event is held as it was read, in order and in chunks, beside the arrays that sort it.
_COPIES_OF_AN_EVENT = 4
_BYTES_TO_SORT_AN_EVENT = 64
#: A row is held as records, as columns, and on its way to a file.
_COPIES_OF_A_ROW = 3
#: Hashing is uneven, so a partition may be this many times its intended size.
_SLACK = 2


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class MemoryBudget:
    threads: int
    task_bytes: int
    shelf_bytes: int

    @staticmethod
    def of(settings: Settings) -> "MemoryBudget":
        megabytes = settings.backfill_megabytes or max(_DEFAULT_MEGABYTES, _MEGABYTES_FOR_A_CORE * cores())
        threads = max(1, min(cores(), int(megabytes // _MIN_MEGABYTES_FOR_A_THREAD)))
        total = int(megabytes * _MEGABYTE)
        return MemoryBudget(threads, min(total // 2 // threads, _MAX_TASK_BYTES), total // 2)

    def block_rows(self, rows: int, row_bytes: int) -> int:
        most = self.task_bytes // (_COPIES_OF_A_ROW * row_bytes)
        return _size(rows, _MIN_ROWS, min(most, _MAX_ROWS))

    def partition_rows(self, rows: int, row_bytes: int) -> int:
        return _size(rows, _MIN_ROWS, self.task_bytes // (_SLACK * 2 * row_bytes))

    def most_events(self, event_bytes: int) -> int:
        """How many a task can hold at once."""
        return max(1, self.task_bytes // (_COPIES_OF_AN_EVENT * event_bytes + _BYTES_TO_SORT_AN_EVENT))

    def partition_events(self, events: int, event_bytes: int) -> int:
        return _size(events, _MIN_EVENTS, self.most_events(event_bytes) // (_SLACK * 2))


def _size(total: int, fewest: int, most: int) -> int:
    return max(1, min(max(fewest, -(-total // _PIECES)), most))


# Where a backfill's tasks leave tables for each other.
#
# Each piece gets a new name, so a task that runs twice disturbs nothing, and whatever was computed from the first run's
# piece is not taken for the second's. A piece counts once a note lists it.

T = TypeVar("T")

_adapter: Callable[..., Any] = cache(TypeAdapter)


def adapter_for(kind: type[T]) -> TypeAdapter[T]:
    adapter: TypeAdapter[T] = _adapter(kind)
    return adapter


class ShufflePart(NamedTuple):
    """One section of a piece."""

    name: str
    #: Among those that are not empty.
    number: int
    rows: int


@dataclass(frozen=True)
class ShuffleFile:
    name: str
    #: Of each section.
    rows: tuple[int, ...]

    def parts(self) -> Iterator[tuple[int, ShufflePart]]:
        """The sections that are not empty, each after its place among all."""
        filled = [(section, rows) for section, rows in enumerate(self.rows) if rows]
        return ((section, ShufflePart(self.name, number, rows)) for number, (section, rows) in enumerate(filled))


def by_section(pieces: Iterable[ShuffleFile], count: int) -> list[list[ShufflePart]]:
    sections: list[list[ShufflePart]] = [[] for _ in range(count)]
    for piece in pieces:
        for section, part in piece.parts():
            sections[section].append(part)
    return sections


class ShuffleStore:
    """A folder with a file for each piece, which any thread or process can use. If `lasts`, it outlives a crash."""

    def __init__(self, folder: Location, *, lasts: bool = False) -> None:
        self.folder, self.lasts = folder, lasts

    def put(self, group: str, table: pa.Table, sizes: Sequence[int] | None = None) -> ShuffleFile:
        """Stores a table that is cut into sections of so many rows, each of which can be read alone."""
        piece = ShuffleFile(
            f"{group}/{uuid.uuid4().hex}.arrow", tuple(map(int, [len(table)] if sizes is None else sizes))
        )
        table, sections, start = table.combine_chunks(), [], 0
        for _, part in piece.parts():
            (batch,) = table.slice(start, part.rows).to_batches()
            sections.append(batch)
            start += part.rows
        if sections:
            self._store(piece, sections)
        return piece

    def _store(self, piece: ShuffleFile, sections: Sequence[pa.RecordBatch]) -> None:
        with self._writing(piece.name) as stream, pa.ipc.new_file(stream, sections[0].schema) as writer:
            for section in sections:
                writer.write_batch(section)

    def get(self, part: ShufflePart) -> pa.Table:
        place = self.folder / part.name
        with place.blamed("read"), place.filesystem.open_input_file(place.path) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            return pa.Table.from_batches([reader.get_batch(part.number)])

    def take(self, part: ShufflePart) -> pa.Table:
        """Reads a part that no other task needs. It stays all the same where a task may have to run again."""
        return self.get(part)

    def whole(self, piece: ShuffleFile) -> list[pa.Table]:
        return [self.get(part) for _, part in piece.parts()]

    def clear(self, group: str) -> None:
        (self.folder / group).remove_folder()

    def note(self, name: str, value: Any) -> None:
        with self._writing(f"{name}.json") as stream:
            stream.write(adapter_for(type(value)).dump_json(value))

    def recall(self, name: str, kind: type[T]) -> T | None:
        """None too for a note whose writer was killed half-way."""
        place = self.folder / f"{name}.json"
        with (
            place.blamed("read"),
            suppress(FileNotFoundError, ValidationError),
            place.filesystem.open_input_stream(place.path) as stream,
        ):
            return adapter_for(kind).validate_json(stream.read())
        return None

    @contextmanager
    def _writing(self, name: str) -> Iterator[pa.NativeFile]:
        place = self.folder / name
        with place.blamed("write"):
            if place.url is None:
                Path(place.parent.path).mkdir(parents=True, exist_ok=True)
            with place.filesystem.open_output_stream(place.path) as stream:
                yield stream
            if self.lasts and place.url is None:
                with Path(place.path).open("rb") as file:
                    os.fsync(file.fileno())
                sync_folder(Path(place.parent.path))


# The shelf of a run that stays in one process and cannot resume: in memory as far as that goes, and then in files.
#
# The system takes longer to hand out memory that it has not used lately, its cache of files included, than a backfill
# takes to fill it. So a section is given up as soon as its task takes it, and what that task puts here gets the same
# pages: events become values, and values the result. For that, what spills is filed by section and not by piece.


@dataclass
class _SpillFile:
    name: str
    #: The parts in it that have not been taken.
    parts: int = 0
    appending: threading.Lock = field(default_factory=threading.Lock)


class _Spilled(NamedTuple):
    file: _SpillFile
    offset: int


class _Held(NamedTuple):
    batch: pa.RecordBatch
    nbytes: int


class _LocalShuffleStore(ShuffleStore):
    def __init__(self, parent: Path, memory_bytes: int, stack: ExitStack) -> None:
        super().__init__(Location(str(parent / uuid.uuid4().hex)))
        self._room, self._stack, self._has_folder = memory_bytes, stack, False
        self._lock = threading.Lock()
        self._parts: dict[ShufflePart, _Held | _Spilled] = {}
        #: By group and section, or by its own name for a piece of one section.
        self._files: dict[tuple[str, int], _SpillFile] = {}

    def _store(self, piece: ShuffleFile, sections: Sequence[pa.RecordBatch]) -> None:
        owner = piece.name.rpartition("/")[0] if len(piece.rows) > 1 else piece.name
        for (section, part), batch in zip(piece.parts(), sections, strict=True):
            stored = self._hold(batch, is_slice=len(sections) > 1) or self._spill((owner, section), batch)
            with self._lock:
                self._parts[part] = stored

    def _hold(self, batch: pa.RecordBatch, *, is_slice: bool) -> _Held | None:
        """None if there is no room. A slice is copied, or it would keep the whole piece in memory."""
        nbytes = batch.nbytes
        with self._lock:
            if nbytes >= self._room:
                return None
            self._room -= nbytes
        if self._has_folder and not is_slice:
            # Memory is short, and this is NumPy's. Arrow would keep that of the copies which have been taken.
            pa.default_memory_pool().release_unused()
        return _Held(pa.concat_batches([batch]) if is_slice else batch, nbytes)

    def _spill(self, key: tuple[str, int], batch: pa.RecordBatch) -> _Spilled:
        with self._lock:
            if not self._has_folder:
                self._stack.enter_context(private_folder(Path(self.folder.parent.path), self.folder.name))
                self._has_folder = True
            if key not in self._files or not self._files[key].parts:
                self._files[key] = _SpillFile(f"{uuid.uuid4().hex}.arrows")
            file = self._files[key]
            file.parts += 1
        place = self.folder / file.name
        with file.appending, place.blamed("write"), pa.OSFile(place.path, "ab") as stream:
            offset = Path(place.path).stat().st_size
            with pa.ipc.new_stream(stream, batch.schema) as writer:
                writer.write_batch(batch)
        return _Spilled(file, offset)

    def get(self, part: ShufflePart) -> pa.Table:
        """What has spilled is mapped. The table keeps the file's content, whether that is deleted or not."""
        stored = self._parts[part]
        if isinstance(stored, _Held):
            return pa.Table.from_batches([stored.batch])
        place = self.folder / stored.file.name
        with place.blamed("read"), pa.memory_map(place.path) as file:
            file.seek(stored.offset)
            return pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()

    def take(self, part: ShufflePart) -> pa.Table:
        table = self.get(part)
        with self._lock:
            self._forget(part)
        return table

    def clear(self, group: str) -> None:
        with self._lock:
            for part in [part for part in self._parts if part.name.startswith(f"{group}/")]:
                self._forget(part)

    def _forget(self, part: ShufflePart) -> None:
        stored = self._parts.pop(part)
        if isinstance(stored, _Held):
            self._room += stored.nbytes
            return
        stored.file.parts -= 1
        if not stored.file.parts:
            with (place := self.folder / stored.file.name).blamed("remove"):
                Path(place.path).unlink()


@contextmanager
def private_shelf(parent: Path, memory_bytes: int) -> Iterator[ShuffleStore]:
    """It makes a folder in `parent` only once it has to. It keeps no notes."""
    with ExitStack() as stack:
        yield _LocalShuffleStore(parent, memory_bytes, stack)


# Divides a stage's rows and events by the hash of their key, and those of a hot key by time.
#
# Two keys with one hash only share a partition: within it, events are grouped by the key itself.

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
class Partitioner:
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


def divide(rows: Items, most_rows: int, events: Items, most_events: int) -> tuple[Partitioner, Partitioner]:
    """The divisions of rows and of events, from samples that were taken with `stride_for` these sizes."""
    sides = [(rows, most_rows / stride_for(most_rows)), (events, most_events / stride_for(most_events))]
    hot = np.empty(0, np.int64)
    for sample, most in sides:
        hashes, counts = np.unique(sample.hashes, return_counts=True)
        hot = np.union1d(hot, hashes[counts > most])
    cold = max(1, *(math.ceil(np.count_nonzero(~np.isin(sample.hashes, hot)) / most) for sample, most in sides))
    by_rows, by_events = (_division(sample, most, cold, hot) for sample, most in sides)
    return by_rows, by_events


def _division(sample: Items, most: float, cold: int, hot: Ints) -> Partitioner:
    order = np.lexsort((sample.ties, sample.times, sample.hashes))
    starts, stops = sample.hashes[order].searchsorted(hot), sample.hashes[order].searchsorted(hot, "right")
    firsts, times, ties = [0], list[int](), list[int]()
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        count = max(1, math.ceil((stop - start) / most))
        cuts = order[start + np.arange(1, count) * (stop - start) // count]
        times += [0, *sample.times[cuts].tolist()]
        ties += [0, *sample.ties[cuts].tolist()]
        firsts.append(len(times))
    return Partitioner(cold, tuple(hot.tolist()), tuple(firsts), tuple(times), tuple(ties))
