"""The write step: puts the values of all stages beside the input's columns, a block at a time, in the rows' order.

The result goes to a table, to a Parquet file, or to both. The file appears in one step, whole, or not at all.
"""

import json
import logging
import os
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import Timeout
from numpy.typing import NDArray
from pyarrow import fs

from fulmen.errors import InputError, StorageError
from fulmen.jobs.backfill.inputs import Blocks, rebatch
from fulmen.jobs.backfill.manifest import (
    COMPLETE_KEY,
    MANIFEST_KEY,
    NOT_READY_KEY,
    BackfillManifest,
    manifest_of,
    open_parquet,
    read_manifest,
)
from fulmen.jobs.backfill.options import ProgressMeter
from fulmen.jobs.backfill.records import RecordView
from fulmen.jobs.backfill.scheduler import TaskContext, map_ahead
from fulmen.jobs.backfill.shuffle import ShuffleStore
from fulmen.jobs.backfill.stage_run import ComputedValues
from fulmen.jobs.backfill.stages import digest_of
from fulmen.operators.types import NULL, VALID, DType
from fulmen.planner.arrow import arrow_type, bits, unpack
from fulmen.platform.ingest.connectors.tables import CATALOG_SCHEME
from fulmen.platform.runtime.fs import Location, publish
from fulmen.platform.scoring import NoScoreError, Scorer, Weights
from fulmen.platform.scratch import claim_on, private_folder, scratch_of
from fulmen.platform.settings import Settings

_LONGEST_NAME = 50
#: S3 copies no larger object in one step.
_MAX_BYTES_MOVED = 5 * 10**9
#: In a bucket, the checkpoint that holds the fencing token of the run that may write the result.
_OWNER = "owner"
#: The cost of writing one value, in the unit of `work_of`.
_WORK_IN_MEMORY, _WORK_TO_PARQUET = 0.25, 1.0

_logger = logging.getLogger("fulmen.backfill")


@dataclass(frozen=True)
class Destination:
    """The Parquet file that a backfill writes."""

    place: Location
    #: The size and modification time of what was there when the run began.
    initial_version: tuple[int | None, int | None]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @staticmethod
    def of(out: object, settings: Settings, read_in_place: Sequence[str]) -> "Destination":
        if not isinstance(out, str | os.PathLike):
            raise InputError(f"out= is the path of a Parquet file. It cannot be {type(out).__name__}.")
        place = Location.of(out, Path.cwd())
        folders = [path for path in read_in_place if not path.startswith(CATALOG_SCHEME)]
        for other in (settings.log_url or settings.data_dir / "log", *folders):
            if place.is_within(Location.of(other, settings.root)):
                whose = "a source's" if other in read_in_place else "the event log's"
                raise InputError(f"Cannot write {place}: that place is {whose}.")
        if place.url is not None:
            if place.is_folder():
                raise InputError(f"Cannot write {place}: it is a folder. Name a Parquet file.")
            return Destination(place, _file_version(place))
        try:
            path = Path(place.path)
            if path.exists() and not path.is_file():
                raise InputError(f"Cannot write {place}: it is a folder or a device. Name a Parquet file.")
            folder = next(parent for parent in path.parents if parent.exists())
        except OSError as error:
            raise InputError(f"Cannot write {place}: {error}") from error
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"Cannot write {place}: {folder} is not a writable folder.")
        return Destination(place, _file_version(place))

    @property
    def work_store(self) -> ShuffleStore:
        """Holds unfinished work. It is hidden, so that no reader of the folder around it takes it for data."""
        name = self.place.name if len(self.place.name) <= _LONGEST_NAME else digest_of(self.place.name)
        return ShuffleStore(self.place.parent / f".{name}.partial", durable=True)

    def earlier(self) -> BackfillManifest | None:
        """The manifest of the result that is there already. Raises if any other file is there."""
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
                stack.enter_context(claim_on(self.work_store.folder))
            except Timeout:
                raise InputError(f"Another backfill is writing {self.place}.") from None
            except OSError as error:
                raise InputError(f"Cannot write {self.place}: {error}") from None
            if self.place.url is not None:
                self.work_store.save_checkpoint(_OWNER, self.token)
            if _file_version(self.place) != self.initial_version:
                raise InputError(f"{self.place} was written after this backfill began. Run it again.")
            try:
                yield
            except StorageError:
                # The run that took over removes the shared work when it ends.
                self._require_ownership()
                raise

    def _require_ownership(self) -> None:
        if self.place.url is not None and self.work_store.load_checkpoint(_OWNER, str) != self.token:
            raise InputError(f"Another backfill has taken over {self.place}, or this one's work was deleted.")

    def read_columns(self, names: Sequence[str], size: int, manifest_id: str) -> Generator[pa.Table, None, None]:
        """Some columns of the result that is there already."""
        with self.place.blamed("read"), self.place.filesystem.open_input_file(self.place.path) as file:
            parquet = open_parquet(file)
            if (manifest := manifest_of(parquet)) is None or manifest.id != manifest_id:
                raise StorageError(f"{self.place} was replaced while a backfill was adding to it. Run that again.")
            batches = parquet.iter_batches(size, columns=list(names))
            yield from rebatch(size, (pa.Table.from_batches([batch]).select(names) for batch in batches))

    @contextmanager
    def writing(
        self, schema: pa.Schema, input_columns: Sequence[str], scratch: Path
    ) -> Iterator[Callable[[pa.Table], None]]:
        """Each table becomes a row group. Only the input's columns get statistics."""
        with ExitStack() as stack, self.place.blamed("write"):
            is_local = self.place.url is None
            folder = Path(self.work_store.folder.path) if is_local else stack.enter_context(private_folder(scratch))
            draft = folder / "result.tmp"
            stack.callback(draft.unlink, missing_ok=True)
            with _writer(str(draft), schema, input_columns) as writer:
                yield lambda table: writer.write_table(table, row_group_size=len(table))
                writer.add_key_value_metadata({COMPLETE_KEY: b"true"})
            if is_local:
                publish(draft, Path(self.place.path))
            else:
                self._upload(draft)

    def _upload(self, draft: Path) -> None:
        # Arrow completes an upload that breaks off, so where it can, this one goes under another name first.
        is_moved = draft.stat().st_size <= _MAX_BYTES_MOVED
        target, system = (
            self.work_store.folder / f"{uuid.uuid4().hex}.tmp" if is_moved else self.place,
            self.place.filesystem,
        )
        self._require_ownership()
        fs.copy_files(str(draft), target.path, source_filesystem=fs.LocalFileSystem(), destination_filesystem=system)
        if is_moved:
            self._require_ownership()
            system.move(target.path, self.place.path)

    def refuse_unwritable(self, schema: pa.Schema) -> None:
        try:
            with _writer(pa.BufferOutputStream(), schema, schema.names) as writer:
                writer.write_table(schema.empty_table())
        except pa.ArrowException as error:
            raise InputError(f"Cannot write {self.place}: Parquet cannot hold a column of the rows: {error}") from None


def _file_version(place: Location) -> tuple[int | None, int | None]:
    info = place.info()
    return info.size, info.mtime_ns


def _writer(where: str | pa.NativeFile, schema: pa.Schema, input_columns: Sequence[str]) -> pq.ParquetWriter:
    # Dictionaries of numbers cost more time than all else, and statistics of thousands of features swell the footer.
    texts = [
        field.name
        for field in schema
        if field.type in (pa.string(), pa.large_string()) or pa.types.is_dictionary(field.type)
    ]
    return pq.ParquetWriter(where, schema, use_dictionary=texts, write_statistics=list(input_columns))


class FeatureColumn(NamedTuple):
    name: str
    #: The ID of its output node.
    id: str
    type: DType


@dataclass(frozen=True)
class OutputPlan:
    """What the result consists of, and where it goes."""

    schema: pa.Schema
    input_columns: Sequence[str]
    computed: Sequence[FeatureColumn]
    #: The features that are copied from the result that is at the destination, and the ID of that result's manifest.
    kept: Sequence[str]
    earlier_id: str
    destination: Destination | None
    #: It does not yet have the counts of values that are not ready.
    manifest: BackfillManifest
    strict: bool
    weights: Weights | None

    def not_ready(self, values: ComputedValues) -> dict[str, int]:
        return {name: values.failures[id].count for name, id, _ in self.computed if id in values.failures}

    def schema_with_metadata(self, not_ready: Mapping[str, int]) -> pa.Schema:
        features = dict(self.manifest.features)
        features |= {name: replace(features[name], not_ready=count) for name, count in not_ready.items()}
        metadata = {MANIFEST_KEY: replace(self.manifest, features=features).to_json()}
        if not self.strict:
            metadata[NOT_READY_KEY] = json.dumps(not_ready).encode()
        return self.schema.with_metadata(metadata)


def write_result(
    output: OutputPlan,
    values: ComputedValues,
    context: TaskContext,
    meter: ProgressMeter,
    table_store: ShuffleStore | None,
) -> pa.Table | None:
    """Writes the destination, if there is one, and uses the values up.

    With `table_store` it also returns the result. The blocks that do not fit in that store's memory are mapped from
    deleted files, which the system frees with the table.
    """
    blocks, store, destination = values.blocks, context.store, output.destination
    schema, tables = output.schema_with_metadata(output.not_ready(values)), []
    scorer, scored = (output.weights.load(), output.weights.columns) if output.weights else (None, {})
    failing = [column for column in output.computed if column.name in scored and column.id in values.failures]
    refusals: list[str] = []

    def assemble(item: tuple[int, pa.Table | None]) -> tuple[pa.Table, list[pa.Table]]:
        block, kept = item
        arrays: dict[str, pa.Array | pa.ChunkedArray] = {}
        for given in [*store.get_all(blocks.columns[block]), *([] if kept is None else [kept])]:
            arrays.update(zip(given.column_names, given.columns, strict=True))
        # A feature that is just a request field replaces the input's column of that name.
        records = list(values.of_block(block, store.take))
        for rows in records:
            arrays.update(_to_arrays(rows, output.computed))
        if scorer:
            features = pa.table({name: arrays[name] for name in scored})
            ready = None if output.strict else _all_ready(records, failing, len(features))
            arrays.update(_scores(scorer, features, ready, refusals))
        table = pa.Table.from_arrays([arrays[name] for name in output.schema.names], schema=output.schema)
        return table, table_store.get_all(table_store.put("result", table)) if table_store else []

    meter.begin("writing")
    with ExitStack() as stack:
        if destination:
            write = stack.enter_context(destination.writing(schema, output.input_columns, scratch_of(context.settings)))
        items = enumerate(stack.enter_context(closing(_kept_columns(output, blocks))))
        for table, stored in stack.enter_context(closing(map_ahead(context.budget.threads, assemble, items))):
            if destination:
                write(table)
            tables += stored
            meter.advance(writing_work(output, len(table)))
    if refusals:
        _logger.warning("Some scores are null. %s", refusals[0])
    if destination:
        store.folder.remove_folder()
        destination.work_store.folder.remove_folder()
    if table_store is None:
        return None
    return pa.concat_tables(tables).replace_schema_metadata(schema.metadata) if tables else schema.empty_table()


def _scores(
    scorer: Scorer, features: pa.Table, ready: NDArray[np.bool_] | None, refusals: list[str]
) -> dict[str, pa.ChunkedArray]:
    """With `ready`, a row that the model refuses gets null, and the reason is added to `refusals`."""
    try:
        columns = scorer.score_table(features, ready)
    except NoScoreError as error:
        if ready is None:
            raise
        refusals.append(str(error))
        columns = scorer.score_table(features, scorer.scorable(features, ready))
    return dict(zip([field.name for field in scorer.fields], columns, strict=True))


def writing_work(output: OutputPlan, rows: int) -> float:
    return rows * len(output.schema) * (_WORK_TO_PARQUET if output.destination else _WORK_IN_MEMORY)


def ready_matrix(output: OutputPlan, values: ComputedValues, store: ShuffleStore) -> NDArray[np.bool_]:
    """Which values are ready, indexed [row, computed column]. Call it before `write_result`."""
    blocks = values.blocks
    ready = np.ones((blocks.count, len(output.computed)), np.bool_)
    for block in range(len(blocks.columns)) if values.failures else ():
        for rows in values.of_block(block, store.get):
            held = [number for number, column in enumerate(output.computed) if column.id in rows.layout.places]
            _, status = rows.columns([output.computed[number].id for number in held])
            ready[block * blocks.size :][: len(rows), held] = status.T <= NULL
    return ready


def _all_ready(records: Sequence[RecordView], columns: Sequence[FeatureColumn], count: int) -> NDArray[np.bool_]:
    ready = np.ones(count, np.bool_)
    for rows in records:
        _, status = rows.columns([column.id for column in columns if column.id in rows.layout.places])
        ready &= (status <= NULL).all(axis=0)
    return ready


def _kept_columns(output: OutputPlan, blocks: Blocks) -> Generator[pa.Table | None, None, None]:
    """The kept columns of each block."""
    if output.destination and output.kept:
        yield from output.destination.read_columns(output.kept, blocks.size, output.earlier_id)
    else:
        yield from [None] * len(blocks.columns)


def _to_arrays(rows: RecordView, wanted: Sequence[FeatureColumn]) -> dict[str, pa.Array]:
    """An array for each of the wanted columns that the records hold."""
    held = [column for column in wanted if column.id in rows.layout.places]
    cells, status = rows.columns([column.id for column in held])
    validity, arrays = np.packbits(status == VALID, axis=1, bitorder="little"), {}
    for number, (name, _, dtype) in enumerate(held):
        if dtype.is_pooled:
            arrays[name] = unpack(dtype, rows.strings_of(cells[number], status[number]))
        else:
            body = bits(cells[number] != 0) if dtype is DType.BOOL else pa.py_buffer(cells[number])
            arrays[name] = pa.Array.from_buffers(arrow_type(dtype), len(rows), [pa.py_buffer(validity[number]), body])
    return arrays
