"""The store for the tables that pass between a backfill's tasks, and the memory budget that sizes those tasks."""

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

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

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

    def max_rows(self, row_bytes: int) -> int:
        """How many a task can hold at once."""
        return self.task_bytes // (2 * row_bytes)

    def partition_rows(self, rows: int, row_bytes: int) -> int:
        return _size(rows, self._min_rows(rows), self.max_rows(row_bytes) // SLACK)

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
