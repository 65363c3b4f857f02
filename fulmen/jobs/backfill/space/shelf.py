"""Where a backfill's tasks leave tables for each other.

Each piece gets a new name, so a task that runs twice disturbs nothing, and whatever was computed from the first run's
piece is not taken for the second's. A piece counts once a note lists it.
"""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from fulmen.platform.locations import Location
from fulmen.platform.syncing import sync_folder

T = TypeVar("T")

_adapter: Callable[..., Any] = cache(TypeAdapter)


def adapter_for(kind: type[T]) -> TypeAdapter[T]:
    adapter: TypeAdapter[T] = _adapter(kind)
    return adapter


class Part(NamedTuple):
    """One section of a piece."""

    name: str
    #: Among those that are not empty.
    number: int
    rows: int


@dataclass(frozen=True)
class Piece:
    name: str
    #: Of each section.
    rows: tuple[int, ...]

    def parts(self) -> Iterator[tuple[int, Part]]:
        """The sections that are not empty, each after its place among all."""
        filled = [(section, rows) for section, rows in enumerate(self.rows) if rows]
        return ((section, Part(self.name, number, rows)) for number, (section, rows) in enumerate(filled))


def by_section(pieces: Iterable[Piece], count: int) -> list[list[Part]]:
    sections: list[list[Part]] = [[] for _ in range(count)]
    for piece in pieces:
        for section, part in piece.parts():
            sections[section].append(part)
    return sections


class Shelf:
    """A folder with a file for each piece, which any thread or process can use. If `lasts`, it outlives a crash."""

    def __init__(self, folder: Location, *, lasts: bool = False) -> None:
        self.folder, self.lasts = folder, lasts

    def put(self, group: str, table: pa.Table, sizes: Sequence[int] | None = None) -> Piece:
        """Stores a table that is cut into sections of so many rows, each of which can be read alone."""
        piece = Piece(f"{group}/{uuid.uuid4().hex}.arrow", tuple(map(int, [len(table)] if sizes is None else sizes)))
        table, sections, start = table.combine_chunks(), [], 0
        for _, part in piece.parts():
            (batch,) = table.slice(start, part.rows).to_batches()
            sections.append(batch)
            start += part.rows
        if sections:
            self._store(piece, sections)
        return piece

    def _store(self, piece: Piece, sections: Sequence[pa.RecordBatch]) -> None:
        with self._writing(piece.name) as stream, pa.ipc.new_file(stream, sections[0].schema) as writer:
            for section in sections:
                writer.write_batch(section)

    def get(self, part: Part) -> pa.Table:
        place = self.folder / part.name
        with place.blamed("read"), place.filesystem.open_input_file(place.path) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            return pa.Table.from_batches([reader.get_batch(part.number)])

    def take(self, part: Part) -> pa.Table:
        """Reads a part that no other task needs. It stays all the same where a task may have to run again."""
        return self.get(part)

    def whole(self, piece: Piece) -> list[pa.Table]:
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
