"""Writes the result: the values of all stages side by side, in a file that appears whole or not at all."""

import os
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import Timeout
from pyarrow import fs

from fulmen.errors import InputError, StorageError
from fulmen.jobs.backfill.inputs import in_runs_of
from fulmen.jobs.backfill.manifest import SEAL_KEY, BackfillManifest, manifest_of, open_parquet, read_manifest
from fulmen.jobs.backfill.shuffle import ShuffleStore
from fulmen.jobs.backfill.stages import Lineup, digest_of
from fulmen.jobs.backfill.tasks import to_slots
from fulmen.operators.jit import Cells, Statuses
from fulmen.operators.types import VALID, DType
from fulmen.planner.packing import arrow_type, bits, unpack
from fulmen.platform.runtime.fs import Location, sync_folder
from fulmen.platform.scratch import claim_on, private_folder
from fulmen.platform.settings import Settings

# Puts the values of all stages side by side, a block at a time, in the order of the rows.

T = TypeVar("T")
R = TypeVar("R")


class Column(NamedTuple):
    name: str
    #: Of its node.
    id: str
    type: DType


def by_column(rows: Lineup, columns: Sequence[Column]) -> tuple[Cells, Statuses]:
    """Both are indexed [column, row]."""
    places = np.array([rows.form.places[column.id] for column in columns], np.uint32)
    cells, status = np.empty((len(columns), len(rows)), np.int64), np.empty((len(columns), len(rows)), np.uint8)
    to_slots(rows, places, np.arange(len(columns), dtype=np.uint32), cells, status)
    return cells, status


def _arrays_from(rows: Lineup, wanted: Sequence[Column]) -> dict[str, pa.Array]:
    """Of those that the records hold."""
    own = [column for column in wanted if column.id in rows.form.places]
    cells, status = by_column(rows, own)
    validity, arrays = np.packbits(status == VALID, axis=1, bitorder="little"), {}
    for number, (name, id, dtype) in enumerate(own):
        if dtype.is_pooled:
            arrays[name] = unpack(dtype, rows.packed_at([rows.form.places[id]]))
        else:
            body = bits(cells[number] != 0) if dtype is DType.BOOL else pa.py_buffer(cells[number])
            arrays[name] = pa.Array.from_buffers(arrow_type(dtype), len(rows), [pa.py_buffer(validity[number]), body])
    return arrays


def assemble(schema: pa.Schema, columns: Sequence[Column], values: Iterable[Lineup], *given: pa.Table) -> pa.Table:
    """A feature that is just a request field takes the place of the rows' own column."""
    arrays: dict[str, pa.Array | pa.ChunkedArray] = {}
    for table in given:
        arrays.update(zip(table.column_names, table.columns, strict=True))
    for rows in values:
        arrays.update(_arrays_from(rows, columns))
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)


def schema_of(own: pa.Schema, types: Mapping[str, DType]) -> pa.Schema:
    return pa.schema(
        dict(zip(own.names, own.types, strict=True)) | {name: arrow_type(one) for name, one in types.items()}
    )


def ahead(threads: int, function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`map`, working on only so many items at once."""
    with ThreadPoolExecutor(threads, "fulmen-backfill") as pool:
        started: deque[Future[R]] = deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) == threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


# The Parquet file that a backfill writes. It appears in one step, whole, or not at all.

_LONGEST_NAME = 50
#: S3 copies no larger object in one step.
_MAX_BYTES_MOVED = 5 * 10**9
#: The note, in the work folder in a bucket, with the token of the run that may write the result.
_OWNER = "owner"


@dataclass(frozen=True)
class Destination:
    place: Location
    #: The size and modification time of what was there when the run began.
    found: tuple[int | None, int | None]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @staticmethod
    def of(out: object, settings: Settings, read_in_place: Sequence[str]) -> "Destination":
        if not isinstance(out, str | os.PathLike):
            raise InputError(f"out= is the path of a Parquet file. It cannot be {type(out).__name__}.")
        place = Location.of(out, Path.cwd())
        for other in (settings.log_url or settings.data_dir / "log", *read_in_place):
            if place.is_within(Location.of(other, settings.root)):
                whose = "a source's" if other in read_in_place else "the event log's"
                raise InputError(f"Cannot write {place}: that place is {whose}.")
        if place.url is not None:
            if place.is_folder():
                raise InputError(f"Cannot write {place}: it is a folder. Name a Parquet file.")
            return Destination(place, _stamp(place))
        try:
            path = Path(place.path)
            if path.exists() and not path.is_file():
                raise InputError(f"Cannot write {place}: it is a folder or a device. Name a Parquet file.")
            folder = next(parent for parent in path.parents if parent.exists())
        except OSError as error:
            raise InputError(f"Cannot write {place}: {error}") from error
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"Cannot write {place}: {folder} is not a writable folder.")
        return Destination(place, _stamp(place))

    @property
    def work(self) -> ShuffleStore:
        """Hidden, so that no reader of the folder around it takes it for data."""
        name = self.place.name if len(self.place.name) <= _LONGEST_NAME else digest_of(self.place.name)
        return ShuffleStore(self.place.parent / f".{name}.partial", lasts=True)

    def earlier(self) -> BackfillManifest | None:
        """Of the result that is there already. Raises if there is any other file."""
        if not self.place.info().size:
            return None
        if manifest := read_manifest(self.place):
            return manifest
        raise self.refusal("no backfill wrote it, or it has been changed since")

    def refusal(self, why: str) -> InputError:
        return InputError(
            f"{self.place} exists and is another job's: {why}. "
            "Name another file, or replace it with --overwrite (overwrite=True)."
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """On a disk, a lock refuses a second run. A bucket has no locks, so there a fencing token stops the first."""
        with ExitStack() as stack:
            try:
                stack.enter_context(claim_on(self.work.folder))
            except Timeout:
                raise InputError(f"Another backfill is writing {self.place}.") from None
            except OSError as error:
                raise InputError(f"Cannot write {self.place}: {error}") from None
            if self.place.url is not None:
                self.work.note(_OWNER, self.token)
            if _stamp(self.place) != self.found:
                raise InputError(f"{self.place} was written after this backfill began. Run it again.")
            try:
                yield
            except StorageError:
                # The run that took over removes the shared work when it ends.
                self._require_ownership()
                raise

    def _require_ownership(self) -> None:
        if self.place.url is not None and self.work.recall(_OWNER, str) != self.token:
            raise InputError(f"Another backfill has taken over {self.place}, or this one's work was deleted.")

    def blocks_of(self, names: Sequence[str], size: int, manifest_id: str) -> Generator[pa.Table, None, None]:
        """Some columns of the result that is there already."""
        with self.place.blamed("read"), self.place.filesystem.open_input_file(self.place.path) as file:
            parquet = open_parquet(file)
            if (manifest := manifest_of(parquet)) is None or manifest.id != manifest_id:
                raise StorageError(f"{self.place} was replaced while a backfill was adding to it. Run that again.")
            batches = parquet.iter_batches(size, columns=list(names))
            yield from in_runs_of(size, (pa.Table.from_batches([batch]).select(names) for batch in batches))

    @contextmanager
    def writing(self, schema: pa.Schema, own: Sequence[str], scratch: Path) -> Iterator[Callable[[pa.Table], None]]:
        """Each table becomes a row group. `own` are the rows' own columns."""
        with ExitStack() as stack, self.place.blamed("write"):
            is_local = self.place.url is None
            folder = Path(self.work.folder.path) if is_local else stack.enter_context(private_folder(scratch))
            draft = folder / "result.tmp"
            stack.callback(draft.unlink, missing_ok=True)
            with _writer(str(draft), schema, own) as writer:
                yield lambda table: writer.write_table(table, row_group_size=len(table))
                writer.add_key_value_metadata({SEAL_KEY: b"true"})
            if is_local:
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                sync_folder(draft.replace(self.place.path).parent)
            else:
                self._upload(draft)

    def _upload(self, draft: Path) -> None:
        # Arrow completes an upload that breaks off, so where it can, this one goes under another name first.
        is_moved = draft.stat().st_size <= _MAX_BYTES_MOVED
        target, system = self.work.folder / f"{uuid.uuid4().hex}.tmp" if is_moved else self.place, self.place.filesystem
        self._require_ownership()
        fs.copy_files(str(draft), target.path, source_filesystem=fs.LocalFileSystem(), destination_filesystem=system)
        if is_moved:
            self._require_ownership()
            system.move(target.path, self.place.path)

    def refuse_unwritable(self, own: pa.Schema) -> None:
        try:
            with _writer(pa.BufferOutputStream(), own, own.names) as writer:
                writer.write_table(own.empty_table())
        except pa.ArrowException as error:
            raise InputError(f"Cannot write {self.place}: Parquet cannot hold a column of the rows: {error}") from None


def _stamp(place: Location) -> tuple[int | None, int | None]:
    info = place.info()
    return info.size, info.mtime_ns


def _writer(where: str | pa.NativeFile, schema: pa.Schema, own: Sequence[str]) -> pq.ParquetWriter:
    # Dictionaries of numbers cost more time than all else, and statistics of thousands of features swell the footer.
    texts = [
        field.name
        for field in schema
        if field.type in (pa.string(), pa.large_string()) or pa.types.is_dictionary(field.type)
    ]
    return pq.ParquetWriter(where, schema, use_dictionary=texts, write_statistics=list(own))
