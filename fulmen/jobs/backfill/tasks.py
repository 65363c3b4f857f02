"""The tasks that shuffle and compute. Each may run twice."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.jobs.backfill.reader import Chunked, Directory, PartitionReader, SourceStats
from fulmen.jobs.backfill.scheduler import TaskContext, TaskResult, failures_in
from fulmen.jobs.backfill.shuffle import (
    Items,
    Partitioner,
    ShuffleFile,
    ShufflePart,
    ShuffleStore,
    hash_columns,
    hash_keys,
    order_by,
)
from fulmen.jobs.backfill.sources import PinnedFile, SourceSnapshot, read_file
from fulmen.jobs.backfill.stages import (
    AT,
    HASH,
    HEADER_WORDS,
    ROW,
    WORD_BYTES,
    Causes,
    Graph,
    Lineup,
    RecordLayout,
    Records,
    digest_of,
    join_packed,
    take_packed,
)
from fulmen.operators.aggregator import Aggregate, value_type
from fulmen.operators.jit import Cells, Ints, Kernel, Slots, Statuses
from fulmen.operators.machine import words_at
from fulmen.operators.types import VALID, DType, Kind
from fulmen.planner.arrow import pool_to_arrow, take_pooled
from fulmen.planner.buffer import Buffer, Frame, Strings, UdfExecutor
from fulmen.planner.chunks import key_parts
from fulmen.planner.layout import SEQUENCE, TIME, locate
from fulmen.planner.packing import parts_of_binary
from fulmen.planner.reader import Fetch, History, Index, Outline, Reader, Unavailable
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.online.index import bounds_of
from fulmen.platform.runtime.fs import Location
from fulmen.platform.source import Source

# The events that a stage reads, from the log or in place, and the shares in which tasks read them.

_FEW_ROWS = 1024


@dataclass(frozen=True)
class InputSplit:
    """The events with a sequence number past `after`, and not past `position`."""

    after: int
    position: int
    rows: int
    #: For a source that is read in place: its files, each after the sequence number of its first row.
    files: tuple[tuple[int, PinnedFile], ...] = ()
    #: The sequence numbers of its rows whose ID came earlier.
    repeats: tuple[ShufflePart, ...] = ()
    #: With all their columns, where that is known.
    event_bytes: int = 0


@dataclass(frozen=True)
class StageEvents:
    source: Source
    #: None for the event log.
    place: Location | None
    columns: Mapping[str, DType]
    since: int | None
    until: int | None

    def only(self, names: Sequence[str]) -> "StageEvents":
        return replace(self, columns={name: self.columns[name] for name in names})

    def scan(self, site: TaskContext, share: InputSplit) -> Iterator[pa.Table]:
        """Tables of `columns`, TIME and SEQUENCE, none of them empty, in sequence order."""
        repeats = [site.shelf.get(part)[SEQUENCE].to_numpy() for part in share.repeats]
        for table in self._tables(site.log, share):
            if repeats:
                table = table.filter(~np.isin(table[SEQUENCE].to_numpy(), np.concatenate(repeats)))
            if len(table):
                yield table

    def _tables(self, log: EventLog, share: InputSplit) -> Iterator[pa.Table]:
        source, columns, since, until = self.source, self.columns, self.since, self.until
        if self.place is None:
            yield from log.scan(source, columns, position=share.position, after=share.after, since=since, until=until)
            return
        for first, file in share.files:
            rows = range(share.after + 1 - first, share.position + 1 - first)
            yield from read_file(source, self.place, file, first, rows, columns, since, until)

    def runs(self, pin: SourceSnapshot, log: EventLog) -> list[InputSplit]:
        """A share for each file that may hold some."""
        if self.place is not None:
            firsts = accumulate([file.rows for file in pin.files], initial=1)
            # Which row of an ID is the first is settled among all of them.
            since, until = (None, None) if self.source.id else (self.since, self.until)
            return [
                InputSplit(first - 1, first - 1 + file.rows, file.rows, ((first, file),))
                for first, file in zip(firsts, pin.files, strict=False)
                if file.overlaps(since, until)
            ]
        files = log.files(self.source.name, position=pin.position)
        return [
            InputSplit(file.span[0] - 1, file.span[1], file.rows, event_bytes=file.memory_bytes // file.rows)
            for file in files
            if file.rows and self._may_lie_in(file.min_time, file.max_time)
        ]

    def _may_lie_in(self, first: int | None, last: int | None) -> bool:
        too_old = self.since is not None and last is not None and last < self.since
        return not (too_old or (self.until is not None and first is not None and first >= self.until))

    def bytes_of_one(self, site: TaskContext, runs: Sequence[InputSplit]) -> int:
        """A guess, if they hold text."""
        cells = WORD_BYTES * (2 + sum(getattr(dtype, "width", 1) for dtype in self.columns.values()))
        if DType.STR not in self.columns.values() or sum(run.rows for run in runs) <= _FEW_ROWS:
            return cells
        if self.place is None:
            return max(cells, *(run.event_bytes for run in runs))
        table = next(replace(self, since=None, until=None).scan(site, runs[0]), None)
        return cells if table is None else max(cells, int(table.nbytes // len(table)))


def share_out(runs: Sequence[InputSplit], size: int) -> tuple[InputSplit, ...]:
    """Small files go together. A large one of the user's is cut up, while the log's are read whole."""
    shares: list[InputSplit] = []
    for run in runs:
        count = max(1, round(run.rows / size)) if run.files else 1
        if shares and count == 1 and (last := shares[-1]).rows + run.rows <= size:
            shares[-1] = InputSplit(last.after, run.position, last.rows + run.rows, last.files + run.files)
            continue
        edges = [*(run.after + run.rows * number // count for number in range(count)), run.position]
        shares += [
            InputSplit(edges[number], edges[number + 1], run.rows // count, run.files) for number in range(count)
        ]
    return tuple(shares)


# Runs a graph over records: they are turned into the slots of a frame, and its outputs into records again.

#: Rows are turned this many at a time, so that both the records and the slots are touched a cache line at once.
_TILE = 64


@Kernel
def _to_slots(addresses: Ints, values: int, places: Slots, slots: Slots, cells: Cells, status: Statuses) -> None:
    for first in range(0, len(addresses), _TILE):
        some = addresses[first : first + _TILE]
        for number in range(len(places)):
            place, own_cells, own_status = places[number], cells[slots[number]][first:], status[slots[number]][first:]
            for row in range(len(some)):
                record = words_at(some[row] + HEADER_WORDS * WORD_BYTES, 2 * values)
                own_cells[row] = record[place]
                own_status[row] = record[np.uint32(values + (place >> 3))] >> ((place & 7) << 3)


@Kernel
def _to_records(cells: Cells, status: Statuses, slots: Slots, positions: Ints, words: Cells) -> None:
    for row in range(len(positions)):
        record = words[positions[row]][HEADER_WORDS:]
        record[len(record) - 1] = 0
        statuses = record[len(slots) :].view(np.uint8)
        for number in range(len(slots)):
            record[number], statuses[number] = cells[slots[number], row], status[slots[number], row]


def to_slots(rows: Lineup, places: Slots, slots: Slots, cells: Cells, status: Statuses) -> None:
    """The cells of pooled values mean nothing afterwards."""
    _to_slots.run(rows.addresses, len(rows.form.ids), places, slots, cells, status)


def to_records(
    form: RecordLayout, frame: Frame, strings: Strings, slots: Slots, positions: Ints, words: Cells
) -> pa.Array:
    """Writes the frame's rows to `words[positions]`, but for their headers. Returns their byte strings."""
    if len(slots):
        _to_records.run(frame.cells, frame.status, slots, positions, words)
    if not form.pooled:
        return join_packed([])
    pooled = slots[list(form.pooled)]
    cells, status = frame.cells[pooled].ravel("F"), frame.status[pooled].ravel("F")
    return take_pooled(cells, status, pool_to_arrow(strings, pa.large_binary()))


class _NoEvents:
    def read(self, fetches: Sequence[Fetch]) -> list[Unavailable]:
        return [Unavailable("only a sweep reads events")] * len(fetches)


_NO_EVENTS = _NoEvents()


class _Feed(NamedTuple):
    """What a program's fields take from some records."""

    rows: Lineup
    places: Slots
    slots: Slots
    is_pooled: np.ndarray

    def load(self, batch: slice, buffer: Buffer) -> None:
        rows, frame, causes = self.rows[batch], buffer.requests, Causes(buffer.causes)
        to_slots(rows, self.places, self.slots, frame.cells, frame.status)
        if (renumbered := causes.adopt(rows.causes)) is not None:
            frame.status[self.slots], buffer.causes = renumbered[frame.status[self.slots]], causes.known
        if len(pooled := self.slots[self.is_pooled]):
            codes = np.empty((len(pooled), len(rows)), np.int64)
            buffer.strings.add_all(
                *parts_of_binary(rows.packed_at(self.places[self.is_pooled].tolist())), codes.ravel()
            )
            frame.cells[pooled] = np.where(frame.status[pooled] == VALID, codes, 0)


def _feeds(graph: Graph, inputs: Iterable[Lineup]) -> list[_Feed]:
    feeds = []
    for rows in inputs:
        places = rows.form.places
        if fields := [field for field in graph.program.fields if field.name in places]:
            own = np.array([places[field.name] for field in fields], np.uint32)
            slots = np.array([field.slot for field in fields], np.uint32)
            feeds.append(_Feed(rows, own, slots, np.array([field.type.is_pooled for field in fields])))
    return feeds


def run_graph(
    graph: Graph,
    inputs: Sequence[Lineup],
    udfs: UdfExecutor,
    *,
    key: Sequence[str] | None = None,
    reader: Reader = _NO_EVENTS,
    bounds: Sequence[int] | None = None,
    positions: Ints | None = None,
) -> Records:
    """`inputs` hold the same rows in the same order, and `bounds` cut them into batches.

    Each row's outputs go to the record at its one of `positions`, with the hash of the outputs that `key` names.
    """
    program, form, headers = graph.program, graph.form, inputs[0].headers
    positions = np.arange(len(headers)) if positions is None else positions
    words, feeds, causes, packed = np.empty((len(headers), form.words), np.int64), _feeds(graph, inputs), Causes(), []
    words[positions, :HEADER_WORDS] = headers
    for start, stop in pairwise(bounds or [*range(0, len(headers), program.batch_rows), len(headers)]):
        batch = slice(start, stop)
        with program.batch(headers[batch, AT], reader, udfs) as buffer:
            for feed in feeds:
                feed.load(batch, buffer)
            slots, frame = program.run_steps(buffer), buffer.requests
            if (renumbered := causes.adopt(buffer.causes)) is not None:
                frame.status[slots] = renumbered[frame.status[slots]]
            packed.append(to_records(form, frame, buffer.strings, slots, positions[batch], words))
            if key is not None:
                places = [form.places[id] for id in key]
                parts = key_parts(slots[places].tolist(), [graph.outputs[place].type for place in places])
                words[positions[batch], HASH] = hash_keys(frame, buffer.strings, parts, headers[batch, ROW])
    in_order = take_packed(join_packed(packed), form, np.argsort(positions)) if form.pooled else packed[0]
    return Records(form, words, in_order, causes.known)


# A hot key's history: put in order a stretch at a time, left on the shelf, and read as far as a batch needs it.

_CHUNKS_IN_A_SECTION = 16
_SECTIONS_KEPT = 4
_ID_DIGITS = 15
#: The rows of one batch lie among at most this share of the events that a task can hold.
_SHARE_OF_A_BATCH = 4


def put_stretch(shelf: ShuffleStore, group: str, chunked: Chunked) -> tuple[ShuffleFile, ShuffleFile]:
    """A table that describes each chunk, and the chunks."""
    directory, count = chunked.directory, len(chunked.offsets) - 1
    keys = pa.array(list(directory.numbers), pa.large_binary())
    described = {
        "key": keys.take(np.repeat(np.arange(len(keys)), np.diff(directory.key_bounds[:-1]))),
        "first_time": directory.first_times,
        "last_time": directory.last_times,
        "events": np.diff(directory.event_bounds),
    }
    buffers = [None, pa.py_buffer(chunked.offsets), pa.py_buffer(chunked.data)]
    chunks = pa.table({"chunk": pa.Array.from_buffers(pa.large_binary(), count, buffers)})
    sizes = np.diff([*range(0, count, _CHUNKS_IN_A_SECTION), count]).tolist()
    return shelf.put(group, pa.table(described)), shelf.put(group, chunks, sizes)


class HotReader:
    """`stretches` are what `put_stretch` gave, in time order, and at least one of them has events."""

    def __init__(
        self, site: TaskContext, stretches: Sequence[Sequence[ShuffleFile]], facts: SourceStats, most_events: int
    ) -> None:
        self._site, self._facts, self._most_events = site, facts, most_events
        #: The most events that one batch needed at once.
        self.most_held = 0
        chunks = pa.concat_tables([table for described, _ in stretches for table in site.shelf.whole(described)])
        self._parts = [part for _, piece in stretches for _, part in piece.parts()]
        sizes = np.array([part.rows for part in self._parts])
        keys = chunks["key"].combine_chunks().dictionary_encode()
        order = np.argsort(keys.indices.to_numpy(), kind="stable")
        self._sections = np.repeat(np.arange(len(sizes)), sizes)[order]
        self._places = order - bounds_of(sizes)[self._sections]
        self._ids = order + int(digest_of(stretches)[:_ID_DIGITS], 16)
        first, last, events = (chunks[name].to_numpy()[order] for name in ("first_time", "last_time", "events"))
        key_bounds = bounds_of(np.bincount(keys.indices.to_numpy()))
        self._directory = Directory.of(keys.dictionary, key_bounds, first, last, bounds_of(events))
        self._section = lru_cache(_SECTIONS_KEPT)(lambda number: site.shelf.get(self._parts[number])["chunk"].chunk(0))

    @property
    def is_too_long(self) -> bool:
        return bool(self._directory.event_bounds[-1] > self._most_events)

    def batches(self, times: Ints, most_rows: int) -> list[int]:
        """Where to cut rows, which are in time order, so that no batch spans too many events."""
        by_time = np.argsort(self._directory.first_times)
        before = bounds_of(np.diff(self._directory.event_bounds)[by_time])
        spans = before[self._directory.first_times[by_time].searchsorted(times)]
        changes = np.flatnonzero(np.diff(spans * _SHARE_OF_A_BATCH // self._most_events)) + 1
        return sorted({*range(0, len(times), most_rows), *changes.tolist(), len(times)})

    def read(self, fetches: Sequence[Fetch]) -> list[History | Unavailable]:
        return [self._answer(fetch) for fetch in fetches]

    def _answer(self, fetch: Fetch) -> History | Unavailable:
        directory, outlines, needed = self._directory, {}, []
        for number, (start, stop) in enumerate(directory.spans(fetch).tolist()):
            if fetch.summarised_span and self._events_in(start, stop) > self._most_events:
                outlines[number] = self._outline(start, stop)
                start += int(directory.last_times[start:stop].searchsorted(fetch.since[number] + fetch.summarised_span))
            needed.append(range(start, stop))
            self.most_held = max(self.most_held, self._events_in(start, stop))
        bounds = bounds_of([len(chunks) for chunks in needed])
        located = locate(self._chunks(chunk for chunks in needed for chunk in chunks))
        return self._facts.answer(located, np.column_stack([bounds[:-1], bounds[1:]]), outlines)

    def _events_in(self, start: int, stop: int) -> int:
        return int(self._directory.event_bounds[stop] - self._directory.event_bounds[start])

    def _outline(self, start: int, stop: int) -> Outline:
        def read(positions: Iterable[int]) -> list[bytes]:
            return self._chunks(start + position for position in positions)

        own, times = slice(start, stop), self._directory
        return Outline(
            times.first_times[own], times.last_times[own], self._ids[own], stop - start, read, self._site.cache
        )

    def _chunks(self, numbers: Iterable[int]) -> list[pa.Buffer]:
        return [self._section(int(self._sections[one]))[self._places[one]].as_buffer() for one in numbers]


# The units of work. Each reads from the shelf or from a source, puts pieces in its group, and may run twice.

#: A batch of ordinary keys is smaller than `Program.batch_rows`, so that its frame stays in the processor's cache.
_COLD_BATCH_ROWS = 2047
_COLD_BATCH_SHARE = 8
#: Each merge of two lists or sketches leaves another in the pool until the batch ends.
_BATCH_ROWS_WITH_SKETCHES = 31


class Carried(NamedTuple):
    """What an earlier step computed for one block."""

    form: RecordLayout
    parts: Sequence[ShufflePart]

    def by_row(self, site: TaskContext) -> Lineup:
        return Lineup.of(self.form, map(site.shelf.get, self.parts)).by_row()


class Sweep(NamedTuple):
    graph: Graph
    by: Index
    facts: SourceStats
    #: Of the records that rows bring along.
    form: RecordLayout
    block_rows: int
    blocks: int


def _items_of(words: Cells) -> Items:
    return Items(words[:, HASH], words[:, AT], words[:, ROW])


def _event_items(events: pa.Table, key: Sequence[str]) -> Items:
    ties = events[SEQUENCE].to_numpy()
    return Items(hash_columns([events[name] for name in key], ties), events[TIME].to_numpy(), ties)


def compute_block(site: TaskContext, group: str, graph: Graph, inputs: Sequence[Carried]) -> TaskResult:
    records = run_graph(graph, [one.by_row(site) for one in inputs], site.udfs)
    return TaskResult((site.shelf.put(group, records.to_table()),), failures_in(records))


def prepare_block(
    site: TaskContext,
    group: str,
    graph: Graph,
    inputs: Sequence[Carried],
    key: Sequence[str],
    stride: int,
    listed: bool,
) -> TaskResult:
    """Gives the rows' records, a sample of them and, if `listed`, the hashes of their keys."""
    records = run_graph(graph, [one.by_row(site) for one in inputs], site.udfs, key=key)
    tables = [records.to_table(), _items_of(records.words).sample(stride)]
    if listed:
        tables.append(pa.table({"hashes": np.unique(records.words[:, HASH])}))
    return TaskResult(tuple(site.shelf.put(group, table) for table in tables), failures_in(records))


def route_rows(
    site: TaskContext, group: str, form: RecordLayout, piece: ShuffleFile, division: Partitioner
) -> TaskResult:
    (table,) = site.shelf.whole(piece)
    records = Records.from_table(form, table)
    order, sizes = order_by(division.assign(_items_of(records.words)), division.count)
    return TaskResult((site.shelf.put(group, records.take(order).to_table(), sizes.tolist()),))


def _wanted_events(
    site: TaskContext,
    events: StageEvents,
    share: InputSplit,
    key: Sequence[str],
    wanted: ShuffleFile | None,
    most_bytes: int,
) -> Iterator[tuple[pa.Table, Items]]:
    """Tables of about so many bytes, with only the keys whose hashes are `wanted`, if those are given."""
    hashes = wanted and site.shelf.whole(wanted)[0]["hashes"].chunk(0)
    for table in _gathered(events.scan(site, share), most_bytes):
        items = _event_items(table, key)
        if hashes is not None:
            kept = np.flatnonzero(pc.is_in(items.hashes, hashes).to_numpy(zero_copy_only=False))
            if len(kept) < len(table):
                table, items = table.take(kept), Items(*(values[kept] for values in items))
        yield table, items


def _gathered(tables: Iterable[pa.Table], most_bytes: int) -> Iterator[pa.Table]:
    waiting, size = [], 0
    for table in tables:
        waiting.append(table)
        if (size := size + table.nbytes) >= most_bytes:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def sample_events(
    site: TaskContext,
    group: str,
    events: StageEvents,
    share: InputSplit,
    key: Sequence[str],
    wanted: ShuffleFile | None,
    stride: int,
) -> TaskResult:
    samples = [items.sample(stride) for _, items in _wanted_events(site, events.only(key), share, key, wanted, 0)]
    return TaskResult((site.shelf.put(group, pa.concat_tables(samples)),) if samples else ())


def route_events(
    site: TaskContext,
    group: str,
    events: StageEvents,
    share: InputSplit,
    key: Sequence[str],
    wanted: ShuffleFile | None,
    division: Partitioner,
) -> TaskResult:
    pieces = []
    for table, items in _wanted_events(site, events, share, key, wanted, site.budget.task_bytes // 8):
        order, sizes = order_by(division.assign(items), division.count)
        pieces.append(site.shelf.put(group, table if sizes.max() == len(table) else table.take(order), sizes.tolist()))
    return TaskResult(tuple(pieces))


def order_stretch(site: TaskContext, group: str, key: Sequence[str], events: Sequence[ShufflePart]) -> TaskResult:
    return TaskResult(put_stretch(site.shelf, group, Chunked.of([site.shelf.take(part) for part in events], key)))


def sweep_partition(
    site: TaskContext, group: str, sweep: Sweep, rows: Sequence[ShufflePart], events: Sequence[ShufflePart]
) -> TaskResult:
    reader = PartitionReader(Chunked.of([site.shelf.take(part) for part in events], sweep.by.key), sweep.facts)
    lineup = _in_key_order(site, sweep, rows)
    size = min(_COLD_BATCH_ROWS, sweep.graph.program.batch_rows // _COLD_BATCH_SHARE | 1)
    return _sweep(site, group, sweep, lineup, reader, [*range(0, len(lineup), size), len(lineup)])


def sweep_hot_key(
    site: TaskContext,
    group: str,
    sweep: Sweep,
    rows: Sequence[ShufflePart],
    stretches: Sequence[Sequence[ShuffleFile]],
    most_events: int,
) -> TaskResult:
    reader, lineup = HotReader(site, stretches, sweep.facts, most_events), _in_key_order(site, sweep, rows)
    size = sweep.graph.program.batch_rows
    if reader.is_too_long and _merges_sketches(sweep.graph):
        size = min(size, _BATCH_ROWS_WITH_SKETCHES)
    receipt = _sweep(site, group, sweep, lineup, reader, reader.batches(lineup.headers[:, AT], size))
    if reader.most_held <= 2 * most_events:
        return receipt
    warning = (
        f"A key of {sweep.by.source} has windows that hold more events than backfill_megabytes leaves room for, "
        "under an aggregate or a condition that needs them all at once. The backfill took more memory."
    )
    return TaskResult(receipt.pieces, receipt.failures, (warning,))


def _merges_sketches(graph: Graph) -> bool:
    kinds = {(node.op, value_type(node), node.type) for node in graph.nodes if isinstance(node.op, Aggregate)}
    return any(
        (summary := op.build_summary(given)) and summary.pooled and (gives is not given or gives.kind is not Kind.PLAIN)
        for op, given, gives in kinds
    )


def _in_key_order(site: TaskContext, sweep: Sweep, rows: Sequence[ShufflePart]) -> Lineup:
    lineup = Lineup.of(sweep.form, map(site.shelf.take, rows))
    return lineup[np.lexsort((lineup.headers[:, AT], lineup.headers[:, HASH]))]


def _sweep(
    site: TaskContext, group: str, sweep: Sweep, rows: Lineup, reader: Reader, bounds: Sequence[int]
) -> TaskResult:
    """The piece has a section for each block."""
    order, sizes = order_by(rows.headers[:, ROW] // sweep.block_rows, sweep.blocks)
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    records = run_graph(sweep.graph, [rows], site.udfs, reader=reader, bounds=bounds, positions=positions)
    return TaskResult((site.shelf.put(group, records.to_table(), sizes.tolist()),), failures_in(records))
