"""The scan as one step of a program."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, Statuses
from fulmen.operators.node import LITERAL, Node, make_node
from fulmen.operators.types import NULL, VALID, DType
from fulmen.planner.buffer import Buffer, Frame, Groups
from fulmen.planner.layout import MAX_CHUNK_ROWS
from fulmen.planner.reader import History
from fulmen.planner.scan.events import ONLY_ROW, EventFrame, form_groups, slices, sort_rows
from fulmen.planner.scan.filters import FilteredEvents, select_events
from fulmen.planner.scan.inputs import Inputs, needed_by_every_event
from fulmen.planner.scan.kernels import Scanned
from fulmen.planner.scan.loaded import ORDER, EventSlice
from fulmen.planner.scan.lookback import GROWTH, LookBack
from fulmen.planner.scan.positions import ClipWindows
from fulmen.planner.scan.slides import EVENTS_WORTH_SLIDING, Slides
from fulmen.planner.scan.tiles import LongHistories
from fulmen.planner.scan.visibility import visible_lists
from fulmen.planner.scan.windows import (
    DEPENDENCY,
    FILTERED,
    Filtered,
    HistoryBounds,
    Pass,
    ScanWork,
    nest_windows,
    passes_for,
    spread_event_failures,
    spread_request_failures,
)
from fulmen.planner.steps import Constants, Fill, SlotMap
from fulmen.planner.tape import FrameView, Recorder

# Groups are worked through in slices whose events fit the processor's cache.
_CELLS_IN_A_SLICE = 1 << 17
_MIN_EVENTS_IN_A_SLICE = 1 << 11
# For one row with no more events than this, counting the work of the walks would cost about as much as doing it.
_EVENTS_WALKED_UNCOUNTED = 1 << 12

_NO_MARKS = np.empty((0, 0), np.int64)


class Scan:
    """Computes aggregates that have the same `Inputs.scan_key`.

    A subclass that leaves itself no passes gets every window in `compute`, with the rows in the order of position.
    """

    def __init__(self, aggregates: Sequence[tuple[Node, Inputs]], slots: SlotMap, constants: Constants) -> None:
        nodes = [node for node, _ in aggregates]
        by_stream = {node.inputs[0].id: inputs for node, inputs in aggregates}
        streams = {stream_id: inputs.stream for stream_id, inputs in by_stream.items()}
        first = aggregates[0][1]
        lookup, match = first.stream.lookup, first.match
        distinct = [inputs for _, inputs in aggregates] if first.is_positional else list(by_stream.values())

        self._source, self._lookup_id, self._lookup_slot = lookup.params["source"], lookup.id, slots[lookup.id]
        arguments = {slots[node.id] for inputs in distinct for node in inputs.arguments if node.op is not LITERAL}
        self._argument_slots = sorted(arguments)
        values = dict.fromkeys(chain.from_iterable({node.inputs[1:]: None for node in nodes}))
        self.events = events = EventFrame(distinct, values, slots, constants)
        shared = [self._lookup_slot, *events.spread_from, *([TIME_SLOT] if first.needs_one_time else [])]
        self._shared = np.array(shared, np.uint32)
        self._selection = selection = FilteredEvents(list(streams.values()), events.masks.numbers)
        self._slice_events = max(_MIN_EVENTS_IN_A_SLICE, _CELLS_IN_A_SLICE // events.slots.size)
        self._aggregations = nest_windows(nodes, streams, selection.bounds, events.slots, slots)
        self._passes = passes_for(self._aggregations)
        self._long = None
        if first.allows_tiles and lookup.params["kind"] == "events":
            self._long = LongHistories(events, selection, self._aggregations, slots)

        bound_ages = selection.ages[selection.bound_edges]
        self._limits = HistoryBounds(self._source, self._lookup_slot, self._aggregations, bound_ages)
        self._look_back, self._clip = None, None
        if first.is_positional:
            self._look_back = LookBack(distinct, self._shared, slots)
            self._clip = ClipWindows(self._aggregations, selection.streams, bound_ages, selection.filter_bounds)

        dependencies, filtered, matched = [], [], []
        inputs_of = dict(aggregates) if first.values or first.is_positional else {}
        for _, first_slot, nests, _, far_bounds, heads in self._aggregations:
            for head, (near_bound, start, stop, _) in zip(heads, nests.tolist(), strict=True):
                inputs, span = (
                    inputs_of.get(head) or by_stream[head.inputs[0].id],
                    (first_slot + start, first_slot + stop),
                )
                read = needed_by_every_event([*inputs.stream.predicates, *head.inputs[1:]]) if inputs.values else []
                dependencies += [(*span, slots[source.id]) for source in (lookup, *inputs.arguments, *read)]
                for condition in inputs.stream.predicates if events.computed else ():
                    if condition.id in events.computed:
                        windows = enumerate(far_bounds[start:stop].tolist(), span[0])
                        filtered += [(slot, near_bound, far, events.slots[condition.id]) for slot, far in windows]
                if match and events.late_match_slot is not None:
                    windows = enumerate(far_bounds[start:stop].tolist(), span[0])
                    matched += [(slot, near_bound, far, events.late_match_slot) for slot, far in windows]
        self._dependencies = np.array(dependencies, DEPENDENCY)
        self._filtered, self._matched = np.array(filtered, FILTERED), np.array(matched, FILTERED)

    @property
    def bound_count(self) -> int:
        return len(self._selection.bounds)

    @cached_property
    def _work(self) -> ScanWork:
        return ScanWork(self._aggregations, self.events.work, self._selection.filter_count, self.bound_count)

    def run(self, frame: Frame, buffer: Buffer) -> None:
        history, rows = buffer.histories[self._lookup_id], sort_rows(frame, self._shared, buffer.slides)
        long = self._long if history.outlines and self._long and self._long.serves(buffer) else None
        if self._look_back:
            failed = self._run_by_position(frame, buffer, history, rows, long)
        else:
            failed = self._run_by_time(frame, buffer, history, rows)
            if long:
                failed |= long.run(frame, buffer, self._lookup_slot, history)
            if self._limits.looks_ahead:
                self._limits.blank_unfinished(frame, history.newest)
            if history.purged_before is not None:
                self._limits.fail_purged(frame, buffer, history)
        if failed or (self._argument_slots and frame.status[self._argument_slots].max(initial=0) > NULL):
            spread_request_failures.run(frame.cells, frame.status, self._dependencies)

    @property
    def can_record(self) -> bool:
        return bool(self._passes) and not self._limits.looks_ahead and self.events.can_record

    def record(self, frame: FrameView, tape: Recorder) -> None:
        """The course of `run` for one row, all of whose events are at hand, if no event fails."""
        history, ages, work = tape.histories[self._lookup_id], self._selection.ages, self._work
        tape.require_at_most(history.outline_count, 0)
        tape.require_at_most(history.purged_before, tape.compute(tape.at, plus=-int(ages[-1])))
        groups, scratch = tape.shaped(tape.groups, 2), tape.at_least(tape.scratch, MAX_CHUNK_ROWS)
        stored = history.chunks, history.spans, history.watermark
        _, count, failed = tape.call(form_groups, frame, ONLY_ROW, self._shared, ages, stored, groups)
        tape.require_at_most(failed, 0)
        tape.add_work(tape.compute(count, work.event_work, plus=work.of_loading(0, 1)))
        if work.walks:
            tape.require_at_most(tape.compute(count, tape.has_budget), _EVENTS_WALKED_UNCOUNTED)
        events, matches = self.events.record(tape, frame, history, groups, count)
        masks, at = self.events.masks.record(tape, events, events.cells.shape[1]), frame.slot(TIME_SLOT).cells
        ranks = self._selection.record(tape, events, (at, ONLY_ROW, groups, matches), masks)
        for kernel, tables, _ in self._passes:
            tape.call(kernel, (frame, ONLY_ROW, at, events, tape.selected, ranks, scratch, tape.strings), tables)
        if self._argument_slots:
            tape.call(spread_request_failures, frame, self._dependencies)

    def _run_by_time(self, frame: Frame, buffer: Buffer, history: History, rows: Ints) -> bool:
        """Returns whether a shared value has failed."""
        groups = buffer.groups.at_least(len(rows) + 1)
        chunks, watermark = history.chunks.addresses, history.watermark
        requests = frame.cells, frame.status, rows, self._shared, self._selection.ages
        count, events, failed = form_groups.run(*requests, chunks, history.spans, watermark, groups)
        for loaded, slice_events in self._slices(frame, buffer, rows, groups[: count + 1], events):
            self.events.load(loaded, chunks, watermark, slice_events, self.events.longest)
            self._aggregate(loaded)
        return failed

    def _run_by_position(
        self, frame: Frame, buffer: Buffer, history: History, rows: Ints, long: LongHistories | None
    ) -> bool:
        """Reads further back for as long as some window needs it. Returns whether a shared value has failed."""
        assert self._look_back
        assert self._clip
        look_back, events = self._look_back, self.events
        wanted, depth, is_partial = (
            look_back.wanted(frame),
            look_back.first_depth,
            np.zeros(len(history.spans), np.uint8),
        )
        if history.outlines and not long:
            is_partial[list(history.outlines)] = True
        purged = self._limits.purged(frame, buffer, history, events.longest)
        # Only one request's fetch brings the last rows of a long history with it.
        failed, failures, deepens = False, [], buffer.at is None
        while len(rows):
            if deepens and history.outlines:
                history = look_back.deepened(frame, buffer, history, rows, wanted, depth, is_partial)
            groups, count, any_failed = look_back.form_groups(frame, buffer, history, rows, wanted, depth, is_partial)
            again = []
            for loaded, slice_events in self._slices(frame, buffer, rows, groups, count):
                loaded.purged = purged
                events.load(loaded, history.chunks.addresses, history.watermark, slice_events, events.longest)
                events.find_cuts(loaded)
                if (found := self._clip.judge(loaded)) is None:
                    again.append(loaded.rows)
                    continue
                failures += [(slots, loaded.rows, status) for slots, status in found]
                self._aggregate(loaded)
            rows = np.concatenate(again) if again else rows[:0]
            failed, depth, deepens = failed or any_failed, depth * GROWTH, True
        if long:
            failed |= long.run(frame, buffer, self._lookup_slot, history)
        for slots, some, status in failures:
            # A null key never had any rows.
            _fail(frame, np.ix_(slots, some), np.where(frame.status[self._lookup_slot, some] == VALID, status, VALID))
        return failed

    def _slices(
        self, frame: Frame, buffer: Buffer, rows: Ints, groups: Groups, events: int
    ) -> Iterable[tuple[EventSlice, int]]:
        """Each with the number of its events, which have yet to be loaded."""
        if buffer.meter:
            buffer.meter.add_work(self._work.of_loading(events, len(rows)))
        at = frame.cells[TIME_SLOT]
        if len(groups) == 2 or events <= self._slice_events:
            return [(EventSlice(buffer, frame, rows, at, groups), events)]
        parts = slices(groups, self._slice_events)
        return ((EventSlice(buffer, frame, rows[start:stop], at, some), count) for some, count, (start, stop) in parts)

    def _select(self, loaded: EventSlice) -> tuple[Slots, Ranks, bool]:
        """Lists the events of each filter, and ranks the bounds. Also returns whether a condition has failed."""
        buffer = loaded.buffer
        masks, failed = self.events.masks.write(buffer, buffer.events.cells.shape[1])
        selected, ranks = self._selection.run(buffer, loaded.at, loaded.rows, loaded.groups, loaded.matches, masks)
        if self._clip:
            self._clip.clip(loaded, self.events.marks(buffer.events)[ORDER], selected, ranks)
        return selected, ranks, failed

    def _aggregate(self, loaded: EventSlice) -> None:
        frame, buffer, rows, unmatched = loaded.requests, loaded.buffer, loaded.rows, None
        events = buffer.events.cells.shape[1]
        if (column := self.events.late_match_slot) is not None:
            if buffer.events.status[column].max(initial=0) > NULL:
                # Such an event may match any value, so its failure counts in every window that holds it.
                unmatched = np.zeros_like(frame.status)
                selection = self._select(loaded)[:2]
                self._spread_failures(loaded, *selection, self._matched, np.empty_like(frame.cells), unmatched)
            self.events.group_by_match(loaded, self.events.slots.size)
        selected, ranks, failed = self._select(loaded)
        if buffer.meter and (events > _EVENTS_WALKED_UNCOUNTED or frame.cells.shape[1] > 1) and self._work.walks:
            buffer.meter.add_work(self._work.of_walking(ranks))
        walked = self._passes
        if events >= EVENTS_WORTH_SLIDING and buffer.slides and walked:
            walked = Slides(loaded, selected, ranks, self.events.marks(buffer.events)).compute(walked)
        if loaded.is_in_flux:
            self._walk_in_flux(loaded, selected, ranks, walked)
        else:
            self.compute(frame, buffer, rows, selected, ranks, walked, loaded.scratch)
        if failed:
            self._spread_failures(loaded, selected, ranks, self._filtered, frame.cells, frame.status)
        if unmatched is not None:
            _fail(frame, unmatched > NULL, unmatched[unmatched > NULL])

    def _walk_in_flux(self, loaded: EventSlice, selected: Slots, ranks: Ranks, walked: Sequence[Pass]) -> None:
        frame, buffer, marks = loaded.requests, loaded.buffer, self.events.marks(loaded.buffer.events)
        needed = [own for walking in walked for own in walking.aggregations] if self._passes else self._aggregations
        for some, listed, own_ranks in visible_lists(marks, selected, ranks, needed, self._selection.filter_bounds):
            self.compute(frame, buffer, loaded.rows[some], listed, own_ranks, walked, loaded.scratch)

    def compute(
        self,
        frame: Frame,
        buffer: Buffer,
        rows: Ints,
        selected: Slots,
        ranks: Ranks,
        passes: Sequence[Pass],
        scratch: Ints,
    ) -> None:
        """Aggregates the windows of some rows, whose events are in `buffer.events`."""
        at, events = frame.cells[TIME_SLOT], buffer.events
        given = frame.cells, frame.status, rows, at, events.cells, events.status, selected, ranks, scratch
        while True:
            scanned = Scanned(*given, buffer.strings.pool)
            for kernel, tables, _ in passes:
                kernel.run(scanned, *tables)
            if not buffer.strings.grow_if_full():
                break

    def _spread_failures(
        self, loaded: EventSlice, selected: Slots, ranks: Ranks, filtered: Filtered, cells: Cells, status: Statuses
    ) -> None:
        events, pool = loaded.buffer.events, loaded.buffer.strings.pool
        given = loaded.rows, loaded.at, events.cells, events.status, selected, ranks, loaded.scratch, pool
        marks = self.events.marks(events) if loaded.is_in_flux else _NO_MARKS
        spread_event_failures.run(Scanned(cells, status, *given), filtered, marks)

    def kernels(self) -> Iterable[Kernel[Any]]:
        yield from (select_events, spread_request_failures)
        yield from self.events.kernels()
        if self._look_back and self._clip:
            yield from (*self._look_back.kernels(), *self._clip.kernels())
        else:
            yield form_groups
        if len(self._filtered) or len(self._matched):
            yield spread_event_failures
        yield from (kernel for kernel, _, _ in self._passes)
        if self._long:
            yield from self._long.kernels()

    def describe(self) -> Iterable[tuple[str, int]]:
        counts = [*self.events.describe(), ("filters", self._selection.filter_count)]
        for aggregation in self._aggregations:
            op, given = aggregation.signature
            counts.append((f"{op.name}({', '.join(given)})", len(aggregation.far_bounds)))
        return [(f"{self._source}: {label}", count) for label, count in counts if count]


@Kernel
def _copy_slots(cells: Cells, status: Statuses, sources: Slots, targets: Slots, first_slot: int) -> None:
    for number in range(len(sources)):
        source, target = sources[number], first_slot + targets[number]
        for row in range(cells.shape[1]):
            cells[target, row], status[target, row] = cells[source, row], status[source, row]


class _OwnSlots(SlotMap):
    """Makes room for whatever a scan reads of its frame."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[str, int] = {}

    def __missing__(self, node_id: str) -> int:
        if node_id not in self.inputs:
            self.inputs[node_id] = self.size
            self.size += 1
        return self.inputs[node_id]


class MovableScan:
    """A scan that numbers its slots for itself, so that any program with the same aggregates can use its tables."""

    def __init__(self, aggregates: Sequence[tuple[Node, Inputs]], constants: Constants) -> None:
        slots = _OwnSlots()
        self.scan, self.nodes = Scan(aggregates, slots, constants), [node for node, _ in aggregates]
        self.size, self.input_ids, self.output_ids = slots.size, list(slots.inputs), list(slots)
        self.input_slots = np.array([TIME_SLOT, *slots.inputs.values()], np.uint32)
        self.output_slots = np.fromiter(slots.values(), np.uint32, len(slots))


class ScanStep:
    """Gives a scan a range of a frame's slots as a frame of its own, and copies its inputs there."""

    def __init__(self, movable: MovableScan, slots: SlotMap) -> None:
        self.movable, self._scan, self.can_record = movable, movable.scan, movable.scan.can_record
        sources = np.array([TIME_SLOT, *map(slots.__getitem__, movable.input_ids)], np.uint32)
        self._slots = slice(slots.size, slots.size + movable.size)
        self._copies = sources, movable.input_slots, slots.size
        slots.update(zip(movable.output_ids, (movable.output_slots + slots.size).tolist(), strict=True))
        slots.size += movable.size

    def as_nulls(self) -> Fill:
        """A step to stand in its place, which leaves none of its slots unwritten."""
        slots = SlotMap()
        slots.size = self._slots.start
        return Fill([make_node(LITERAL, (), DType.INT, value=None)] * self.movable.size, slots, Constants())

    @property
    def bound_count(self) -> int:
        return self._scan.bound_count

    def run(self, frame: Frame, buffer: Buffer) -> None:
        _copy_slots.run(frame.cells, frame.status, *self._copies)
        self._scan.run(frame.part(self._slots), buffer)

    def record(self, frame: FrameView, tape: Recorder) -> None:
        if frame is tape.requests:
            tape.call(_copy_slots, frame, self._copies)
            self._scan.record(frame.part(self._slots), tape)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [_copy_slots, *self._scan.kernels()]

    def describe(self) -> Iterable[tuple[str, int]]:
        return self._scan.describe()


def _fail(frame: Frame, where: Any, status: np.ndarray) -> None:
    """Gives the values at an index of the frame the failures among these statuses."""
    frame.cells[where] = np.where(status > NULL, 0, frame.cells[where])
    frame.status[where] = np.maximum(frame.status[where], status)
