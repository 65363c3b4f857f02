"""Serves a long history from cached tiles, with exact window edges.

A tile is an aggregate's state over one part of the history. The edges of a scan's windows divide the history into
stretches. A stretch is the whole chunks inside it, whose tiles are cached, and the rows in the two chunks that its
edges fall in, which are read every time.

A tile is known by its aggregate, its filter and its chunks. The tiles that one scan needs of some chunks are cached
together as a row, since a request may need thousands. A scan that lacks a row takes what it can from the rows of other
scans, and builds only the rest. So a release, or another list of features, leaves the tiles warm.

In a source with `available_at` or `updated_at`, a tile holds what one request saw. It serves all other requests between
the last change in its chunks before that time and the next one, and is built again for any other.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Cells, Ints, Kernel, Slots
from fulmen.operators.streams import ALL_HISTORY
from fulmen.operators.types import CAUSES, INT_MAX, INT_MIN, TIME_MAX, VALID
from fulmen.operators.values import text_of
from fulmen.planner.buffer import GROUP, Buffer, Frame
from fulmen.planner.chunks import measure_groups
from fulmen.planner.layout import MAX_CHUNK_ROWS, locate
from fulmen.planner.reader import CachedTile, History, Outline, TileLayout
from fulmen.planner.scan.events import EventFrame
from fulmen.planner.scan.filters import FilteredEvents
from fulmen.planner.scan.inputs import visible_parts
from fulmen.planner.scan.kernels import NEST, WORST, Nests, Scanned, TileKernels, tile_kernels
from fulmen.planner.scan.loaded import EventSlice
from fulmen.planner.scan.slides import tile_slide_kernel
from fulmen.planner.scan.windows import FILTERED, Aggregation, ScanWork, spread_event_failures_to_tiles
from fulmen.planner.steps import SlotMap

#: A run of at most this many chunks is read. A longer one is merged from about as many shorter runs.
_FAN_OUT = 8
#: Of a batch: how many words of tiles it holds at once, and about how many chunks.
_MAX_WORDS = 1 << 20
_CHUNKS_READ_AT_ONCE = 32
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
#: The last two words of a row of tiles, if its source has versions: it holds for requests in (after, until].
_AFTER, _UNTIL = -2, -1
_NO_STATUSES = np.empty((0, 0), np.uint8)
_NAME_BYTES = 16
_ABSENT = -1


class HistoryPart(NamedTuple):
    """The events in `chunks[start:stop]` with a time in [since, until)."""

    start: int
    stop: int
    since: int
    until: int


class TiledAggregation(NamedTuple):
    aggregation: Aggregation
    kernels: TileKernels
    #: Where its tiles start in a part's row of words.
    first_word: int
    #: The aggregation's nests, each as one window that spans a whole part.
    whole_nests: Nests

    @property
    def tile_starts(self) -> Ints:
        return self.first_word + self.kernels.words * np.arange(len(self.whole_nests))


def _to_cached(buffer: Buffer, layout: TileLayout, words: Ints) -> CachedTile:
    pool = buffer.strings.pool
    return CachedTile(words, [text_of(pool, code).tobytes() for code in words[layout.pooled].tolist()], layout)


def _from_cached(buffer: Buffer, layout: TileLayout, cached: CachedTile) -> Ints:
    if not cached.texts:
        return cached.words
    words = cached.words.copy()
    words[layout.pooled] = buffer.strings.add_list(cached.texts)
    return words


@lru_cache(maxsize=64)
def _places_in(other: TileLayout, layout: TileLayout) -> Ints | None:
    """For each word of the layout's tiles, where the other layout has it. None if they have no tile in common."""
    order, sizes = other.names.argsort(), np.diff(layout.bounds)
    found = order.take(other.names.searchsorted(layout.names, sorter=order), mode="clip")
    places = np.arange(layout.bounds[-1]) + (other.bounds[found] - layout.bounds[:-1]).repeat(sizes)
    is_common = other.names[found] == layout.names
    return np.where(is_common.repeat(sizes), places, _ABSENT) if is_common.any() else None


class TileBuilder:
    """Builds and merges the tiles of one scan. Those of one part of a history stand in one row of words."""

    def __init__(self, events: EventFrame, aggregations: Sequence[Aggregation]) -> None:
        self._events = events
        streams = [[visible_parts(node.inputs[0]) for node in aggregation.heads] for aggregation in aggregations]
        whole = [stream._replace(newest=0, oldest=ALL_HISTORY) for listed in streams for stream in listed]
        self._selection = FilteredEvents(whole, events.masks.numbers)

        self.aggregations: list[TiledAggregation] = []
        self.words, pooled, filtered, names, bounds = 0, [], [], [], [0]
        for aggregation, nest_streams in zip(aggregations, streams, strict=True):
            kernels, nests = tile_kernels(aggregation.signature), aggregation.nests.copy()
            nests["near_bound"] = [self._selection.bounds[stream.filtered.id, 0] for stream in nest_streams]
            nests["start"], nests["stop"] = np.arange(len(nests)), np.arange(len(nests)) + 1
            self.aggregations.append(TiledAggregation(aggregation, kernels, self.words, nests))
            for node, stream, nest in zip(aggregation.heads, nest_streams, nests.tolist(), strict=True):
                (near_bound, _, _, param), read = nest, (*stream.predicates, *node.inputs[1:])
                value_ids = " ".join([value.id for value in read])
                meaning = f"{node.op.name} {node.op.version} {param} {stream.filtered.id} {value_ids}"
                names.append(hashlib.sha256(meaning.encode()).digest()[:_NAME_BYTES])
                pooled += [self.words + place for place in kernels.codes]
                computed = [condition.id for condition in stream.predicates if condition.id in events.computed]
                filtered += [(self.words + WORST, near_bound, near_bound + 1, events.slots[id]) for id in computed]
                self.words += kernels.words
                bounds.append(self.words)
        self.words += 2 if events.visibility else 0
        tables = np.array(names, f"S{_NAME_BYTES}"), np.array(bounds), np.array(pooled, np.int64)
        self.layout = TileLayout(hashlib.sha256(b"".join(names)).digest(), whole[0].lookup.id, *tables)
        self._filtered = np.array(filtered, FILTERED)
        #: The last result of `narrowed`, and its tiles. After a release, all chunks mostly lack the same ones.
        self._narrowed: tuple[bytes, TileBuilder] | None = None
        in_a_part = [
            aggregation._replace(nests=nests, far_bounds=nests["near_bound"] + 1)
            for aggregation, _, _, nests in self.aggregations
        ]
        self._work = ScanWork(in_a_part, events.work, self._selection.filter_count, len(self._selection.bounds))

    def build(self, buffer: Buffer, chunks: Ints, watermark: int, parts: Sequence[HistoryPart], at: int) -> Cells:
        """A row of words for each part, as a request at that time sees it."""
        rows = np.arange(len(parts))
        groups = np.array([(*part, 0, number) for number, part in enumerate([*parts, HistoryPart(0, 0, 0, 0)])], GROUP)
        count = measure_groups.run(chunks, groups, watermark)
        if buffer.meter:
            buffer.meter.add_work(self._work.of_loading(count, len(parts)))
        read = EventSlice(buffer, buffer.requests, rows, np.full(len(parts), at), groups)
        self._events.load(read, chunks, watermark, count, ALL_HISTORY)
        masks, failed = self._events.masks.write(buffer, buffer.events.cells.shape[1])
        after_all = np.full(len(parts), TIME_MAX + 1)
        selected, ranks = self._selection.run(buffer, after_all, rows, read.groups, read.matches, masks)
        if buffer.meter:
            buffer.meter.add_work(self._work.of_walking(ranks))
        tiles, loaded = np.empty((len(parts), self.words), np.int64), buffer.events
        given = tiles, _NO_STATUSES, rows, after_all, loaded.cells, loaded.status, selected, ranks, read.scratch
        while True:
            scanned = Scanned(*given, buffer.strings.pool)
            for aggregation, kernels, first_word, nests in self.aggregations:
                kernels.build.run(scanned, first_word, nests, aggregation.inputs)
            if not buffer.strings.grow_if_full():
                break
        if failed:
            spread_event_failures_to_tiles.run(scanned, self._filtered)
        if read.validity is not None:
            tiles[:, _AFTER:] = read.validity
        return tiles

    def merge(self, buffer: Buffer, newest_first: Sequence[Ints]) -> Ints:
        tiles, merged = np.array(newest_first), np.empty(self.words, np.int64)
        for _, kernels, first_word, nests in self.aggregations:
            buffer.strings.fill(kernels.merge.run, tiles, first_word, nests, merged)
        if self._events.visibility:
            merged[_AFTER:] = tiles[:, _AFTER].max(), tiles[:, _UNTIL].min()
        return merged

    def borrow(self, reading: "_TileReading", ids: bytes) -> tuple[Ints, NDArray[np.bool_]]:
        """A row with the tiles of these chunks that other scans have cached, and which of its words are lacking."""
        cache, layout = reading.outline.cache, self.layout
        words, lacking = np.empty(self.words, np.int64), np.ones(layout.bounds[-1], np.bool_)
        if self._events.visibility:
            words[_AFTER:] = INT_MIN, INT_MAX
        for other in cache.layouts():
            is_related = other.lookup_id == layout.lookup_id and other.id != layout.id
            cached = cache.get((other.id, ids)) if is_related else None
            if cached is None or not self.holds_at(cached.words, reading.at):
                continue
            places = _places_in(other, layout)
            if places is not None and len(taken := np.flatnonzero(lacking & (places != _ABSENT))):
                self.copy(_from_cached(reading.buffer, other, cached), places[taken], words, taken)
                lacking[taken] = False
                if not lacking.any():
                    break
        return words, lacking

    def copy(self, source: Ints, places: Ints, target: Ints, target_places: Ints) -> None:
        """Copies tiles from one row to another, which then holds only for as long as both did."""
        target[target_places] = source[places]
        if self._events.visibility:
            target[_AFTER:] = max(target[_AFTER], source[_AFTER]), min(target[_UNTIL], source[_UNTIL])

    def narrowed(self, lacking: NDArray[np.bool_]) -> "TileBuilder":
        """A builder of only the tiles that have these words, in the same order."""
        wanted = lacking[self.layout.bounds[:-1]]
        if (known := self._narrowed) is None or known[0] != wanted.tobytes():
            some, counts = [], [len(tiled.whole_nests) for tiled in self.aggregations]
            for (own, *_), kept in zip(self.aggregations, np.split(wanted, np.cumsum(counts[:-1])), strict=True):
                if heads := list(compress(own.heads, kept)):
                    some.append(own._replace(nests=own.nests[kept], inputs=own.inputs[kept], heads=heads))
            known = self._narrowed = wanted.tobytes(), TileBuilder(self._events, some)
        return known[1]

    def holds_at(self, words: Ints, at: int) -> bool:
        return not self._events.visibility or bool(words[_AFTER] < at <= words[_UNTIL])

    def outlasts_the_run(self, buffer: Buffer, words: Ints) -> bool:
        """Not if it holds a UDF's failure, which may pass, and whose status has a meaning only in this run."""
        if len(buffer.causes) == len(CAUSES):
            return True
        # An aggregator that keeps nulls also keeps failures in its state, so only finalizing a tile shows them all.
        cells, status, rows = np.empty((1, 1), np.int64), np.empty((1, 1), np.uint8), np.zeros(1, np.int64)
        whole, far_bounds, newer_parts = np.array([(0, 0, 1, 0)], NEST), np.ones(1, np.uint32), np.arange(2)
        for _, kernels, first_word, nests in self.aggregations:
            for number, param in enumerate(nests["param"]):
                whole["param"] = param
                tile = words[np.newaxis], first_word + number * kernels.words, whole, far_bounds, newer_parts
                buffer.strings.fill(kernels.finalize.run, *tile, TIME_MAX, rows, 0, cells, status)
                if status[0, 0] >= len(CAUSES):
                    return False
        return True


def _divide(ids: Ints) -> list[int]:
    """Where to split a run of chunks into shorter runs.

    The IDs decide, not the positions, so a late row changes only the runs that touch its chunk. If a split stood at
    that chunk, the runs on both sides of it are read again.
    """
    scattered = (ids[1:].view(np.uint64) * _GOLDEN_RATIO | np.uint64(1)) / 2.0**64
    heights = np.floor(-np.log(scattered) / np.log(_FAN_OUT))
    return [0, *(np.flatnonzero(heights == heights.max()) + 1).tolist(), len(ids)]


class _TileReading(NamedTuple):
    """One key's long history, as a request sees it, and the builder of the tiles that are wanted of it."""

    buffer: Buffer
    outline: Outline
    watermark: int
    at: int
    builder: TileBuilder


class LongHistories:
    """Computes, for the keys that were answered with an outline, those aggregates of a scan that can merge."""

    def __init__(
        self, events: EventFrame, selection: FilteredEvents, aggregations: Sequence[Aggregation], slots: SlotMap
    ) -> None:
        self._events, self._selection = events, selection
        self._aggregations = [aggregation for aggregation in aggregations if aggregation.signature.aggregator.merge]
        #: By the slot of a time that was given to `since`, the bounds that lie no earlier.
        self._since: dict[int, list[int]] = defaultdict(list)
        for bound, stream in enumerate(selection.streams):
            for cut in stream.cuts:
                self._since[slots[cut.inputs[1].id]].append(bound)

    def __bool__(self) -> bool:
        return bool(self._aggregations)

    def serves(self, buffer: Buffer) -> bool:
        """The rows of a batch can slide along the same tiles only if they see the same events, at fixed ages."""
        return not (buffer.slides and (self._events.visibility or self._since))

    @cached_property
    def _builder(self) -> TileBuilder:
        return TileBuilder(self._events, self._aggregations)

    def run(self, frame: Frame, buffer: Buffer, lookup_slot: int, history: History) -> bool:
        """Returns whether a lookup has failed on the way."""
        times, failed = frame.cells[TIME_SLOT], False
        for key, outline in history.outlines.items():
            rows = np.flatnonzero((frame.cells[lookup_slot] == key) & (frame.status[lookup_slot] == VALID))
            try:
                if buffer.slides:
                    reading = _TileReading(buffer, outline, history.watermark, int(times[0]), self._builder)
                    self._run_batch(frame, reading, rows)
                    continue
                for at in set(times[rows].tolist()):
                    reading = _TileReading(buffer, outline, history.watermark, at, self._builder)
                    same = rows[times[rows] == at]
                    if self._since:
                        self._run_since(frame, reading, same)
                    else:
                        self._run_request(frame, reading, same, at - self._selection.ages, self._selection.bound_edges)
            except StorageError as error:
                frame.status[lookup_slot, rows], failed = buffer.status_for(str(error)), True
        return failed

    def _run_request(
        self, frame: Frame, reading: _TileReading, rows: Ints, edges: Ints, bound_edges: Ints | Slots
    ) -> None:
        """`edges` are times, newest first, and `bound_edges` has each bound's place among them."""
        tiles, newer_parts = self._stretches(reading, edges)
        newer_parts = newer_parts[bound_edges]
        for aggregation, kernels, first_word, _ in self._builder.aggregations:
            windows = aggregation.nests, aggregation.far_bounds, newer_parts
            outputs = rows, aggregation.first_slot, frame.cells, frame.status
            reading.buffer.strings.fill(kernels.finalize.run, tiles, first_word, *windows, reading.at, *outputs)

    def _run_since(self, frame: Frame, reading: _TileReading, rows: Ints) -> None:
        """Candidates may differ in where their windows start. With a null start, a window is empty."""
        at, slots, by_starts = reading.at, list(self._since), defaultdict(list)
        starts = np.where(frame.status[slots] == VALID, frame.cells[slots], at)[:, rows].clip(max=at)
        for row, own in zip(rows.tolist(), starts.T.tolist(), strict=True):
            by_starts[tuple(own)].append(row)
        for own, same in by_starts.items():
            times = at - self._selection.ages[self._selection.bound_edges]
            for start, bounds in zip(own, self._since.values(), strict=True):
                times[bounds] = times[bounds].clip(min=start)
            edges = np.array(sorted(set(times.tolist()), reverse=True))
            self._run_request(frame, reading, np.array(same), edges, (-edges).searchsorted(-times))

    def _run_batch(self, frame: Frame, reading: _TileReading, rows: Ints) -> None:
        """The edges of all rows' windows cut the history into parts, along whose tiles the windows slide."""
        buffer = reading.buffer
        at, ages, bound_edges = frame.cells[TIME_SLOT], self._selection.ages, self._selection.bound_edges
        rows, size = rows[np.argsort(at[rows])], max(1, _MAX_WORDS // (len(ages) * self._builder.words))
        for some in (rows[start : start + size] for start in range(0, len(rows), size)):
            edges, places = np.unique(at[some][:, None] - ages, return_inverse=True)
            opened, closed = (np.bincount(places[:, edge], minlength=len(edges)) for edge in (-1, 0))
            tiles = self._parts(reading, edges, np.flatnonzero(np.cumsum(opened - closed)))
            ranks, scratch = (
                places[:, bound_edges].astype(np.uint32, order="C"),
                buffer.scratch.at_least(MAX_CHUNK_ROWS),
            )
            while True:
                results, pool = (frame.cells, frame.status, some, at), buffer.strings.pool
                scanned = Scanned(*results, tiles, frame.status, bound_edges, ranks, scratch, pool)
                for tiled in self._builder.aggregations:
                    signature, first_slot, nests, _, far_bounds, _ = tiled.aggregation
                    tile_slide_kernel(signature).run(scanned, first_slot, nests, tiled.tile_starts[:, None], far_bounds)
                if not buffer.strings.grow_if_full():
                    break

    def _parts(self, reading: _TileReading, edges: Ints, needed: Ints) -> Cells:
        """The tiles of what lies from each edge to the next, oldest first. Those not `needed` are left empty."""
        outline = reading.outline
        ended, begun = outline.last_times.searchsorted(edges).tolist(), outline.first_times.searchsorted(edges).tolist()
        times, tiles = edges.tolist(), np.zeros((len(edges), self._builder.words), np.int64)
        short: dict[int, dict[int, tuple[range, int, int]]] = defaultdict(dict)
        for part in needed.tolist():
            chunks, span = range(ended[part], begun[part + 1]), (times[part], times[part + 1])
            if len(chunks) > _FAN_OUT and (start := begun[part]) < (stop := min(ended[part + 1], outline.closed)):
                ends = [(range(stop, chunks.stop), *span), (range(chunks.start, start), *span)]
                newer, older = self._read(reading, ends)
                whole = self._whole_chunks(reading, start, stop)
                tiles[part] = self._builder.merge(reading.buffer, [newer, whole, older])
            elif chunks:
                short[chunks.start // _CHUNKS_READ_AT_ONCE][part] = (chunks, *span)
        for parts in short.values():
            tiles[list(parts)] = self._read(reading, list(parts.values()))
        return tiles

    def _stretches(self, reading: _TileReading, edges: Ints) -> tuple[Cells, Ints]:
        """The tiles of the parts between the edges, newest first, and how many are newer than each edge."""
        # The chunks before `ended` lie wholly before an edge, and those from `begun` on lie wholly after it.
        outline = reading.outline
        ended, begun = outline.last_times.searchsorted(edges).tolist(), outline.first_times.searchsorted(edges).tolist()
        times = edges.tolist()
        read: list[tuple[range, int, int]] = []
        cached: dict[int, Ints] = {}
        newer_parts = [0]
        for near, far in pairwise(range(len(times))):
            start, stop = begun[far], min(ended[near], outline.closed)
            if start < stop:
                read.append((range(stop, begun[near]), times[far], times[near]))
                cached[len(read) + len(cached)] = self._whole_chunks(reading, start, stop)
                read.append((range(ended[far], start), times[far], times[near]))
            else:
                read.append((range(ended[far], begun[near]), times[far], times[near]))
            newer_parts.append(len(read) + len(cached))

        tiles = np.empty((newer_parts[-1], self._builder.words), np.int64)
        if read:
            fresh = [part for part in range(len(tiles)) if part not in cached]
            tiles[fresh] = self._read(reading, read)
        for part, words in cached.items():
            tiles[part] = words
        return tiles, np.array(newer_parts)

    def _read(self, reading: _TileReading, parts: Sequence[tuple[range, int, int]]) -> Cells:
        positions = sorted({position for chunks, _, _ in parts for position in chunks})
        located = locate(reading.outline.read(positions))
        number = {position: number for number, position in enumerate(positions)}
        spans = [
            HistoryPart(number[chunks[0]], number[chunks[-1]] + 1, since, until) if chunks else HistoryPart(0, 0, 0, 0)
            for chunks, since, until in parts
        ]
        return reading.builder.build(reading.buffer, located.addresses, reading.watermark, spans, reading.at)

    def _whole_chunks(self, reading: _TileReading, start: int, stop: int) -> Ints:
        buffer, outline, _, at, builder = reading
        layout, ids = builder.layout, outline.ids[start:stop].tobytes()
        if (cached := outline.cache.get((layout.id, ids))) is not None and builder.holds_at(cached.words, at):
            return _from_cached(buffer, layout, cached)
        words, lacking = builder.borrow(reading, ids)
        if lacking.all():
            words = self._build_whole(reading, start, stop)
        elif len(places := np.flatnonzero(lacking)):
            rest = self._build_whole(reading._replace(builder=builder.narrowed(lacking)), start, stop)
            builder.copy(rest, np.arange(len(places)), words, places)
        if builder.outlasts_the_run(buffer, words):
            outline.cache.put((layout.id, ids), _to_cached(buffer, layout, words))
        return words

    def _build_whole(self, reading: _TileReading, start: int, stop: int) -> Ints:
        buffer = reading.buffer
        if stop - start <= _FAN_OUT:
            with buffer.meter.caching() if buffer.meter else nullcontext():
                words: Ints = self._read(reading, [(range(start, stop), INT_MIN, INT_MAX)])[0]
            return words
        runs = [(start + first, start + last) for first, last in pairwise(_divide(reading.outline.ids[start:stop]))]
        return reading.builder.merge(buffer, [self._whole_chunks(reading, *run) for run in runs[::-1]])

    def kernels(self) -> Iterable[Kernel[Any]]:
        yield measure_groups
        if self._events.computed:
            yield spread_event_failures_to_tiles
        for aggregation in self._aggregations:
            kernels = tile_kernels(aggregation.signature)
            yield from (kernels.build, kernels.merge, kernels.finalize)
