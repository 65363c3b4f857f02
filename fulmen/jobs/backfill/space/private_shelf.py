"""The shelf of a run that stays in one process and cannot resume: in memory as far as that goes, and then in files.

The system takes longer to hand out memory that it has not used lately, its cache of files included, than a backfill
takes to fill it. So a section is given up as soon as its task takes it, and what that task puts here gets the same
pages: events become values, and values the result. For that, what spills is filed by section and not by piece.
"""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from fulmen.jobs.backfill.space.shelf import Part, Piece, Shelf
from fulmen.platform.locations import Location
from fulmen.platform.scratch import private_folder


@dataclass
class _File:
    name: str
    #: The parts in it that have not been taken.
    parts: int = 0
    appending: threading.Lock = field(default_factory=threading.Lock)


class _Spilled(NamedTuple):
    file: _File
    offset: int


class _Held(NamedTuple):
    batch: pa.RecordBatch
    nbytes: int


class _PrivateShelf(Shelf):
    def __init__(self, parent: Path, memory_bytes: int, stack: ExitStack) -> None:
        super().__init__(Location(str(parent / uuid.uuid4().hex)))
        self._room, self._stack, self._has_folder = memory_bytes, stack, False
        self._lock = threading.Lock()
        self._parts: dict[Part, _Held | _Spilled] = {}
        #: By group and section, or by its own name for a piece of one section.
        self._files: dict[tuple[str, int], _File] = {}

    def _store(self, piece: Piece, sections: Sequence[pa.RecordBatch]) -> None:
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
                self._files[key] = _File(f"{uuid.uuid4().hex}.arrows")
            file = self._files[key]
            file.parts += 1
        place = self.folder / file.name
        with file.appending, place.blamed("write"), pa.OSFile(place.path, "ab") as stream:
            offset = Path(place.path).stat().st_size
            with pa.ipc.new_stream(stream, batch.schema) as writer:
                writer.write_batch(batch)
        return _Spilled(file, offset)

    def get(self, part: Part) -> pa.Table:
        """What has spilled is mapped. The table keeps the file's content, whether that is deleted or not."""
        stored = self._parts[part]
        if isinstance(stored, _Held):
            return pa.Table.from_batches([stored.batch])
        place = self.folder / stored.file.name
        with place.blamed("read"), pa.memory_map(place.path) as file:
            file.seek(stored.offset)
            return pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()

    def take(self, part: Part) -> pa.Table:
        table = self.get(part)
        with self._lock:
            self._forget(part)
        return table

    def clear(self, group: str) -> None:
        with self._lock:
            for part in [part for part in self._parts if part.name.startswith(f"{group}/")]:
                self._forget(part)

    def _forget(self, part: Part) -> None:
        stored = self._parts.pop(part)
        if isinstance(stored, _Held):
            self._room += stored.nbytes
            return
        stored.file.parts -= 1
        if not stored.file.parts:
            with (place := self.folder / stored.file.name).blamed("remove"):
                Path(place.path).unlink()


@contextmanager
def private_shelf(parent: Path, memory_bytes: int) -> Iterator[Shelf]:
    """It makes a folder in `parent` only once it has to. It keeps no notes."""
    with ExitStack() as stack:
        yield _PrivateShelf(parent, memory_bytes, stack)
