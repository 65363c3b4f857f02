"""The scan as one step of a program."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Ints, Kernel
from fulmen.operators.node import NOW, Node, make_node
from fulmen.operators.types import NULL
from fulmen.planner.buffer import Buffer, Frame, Groups
from fulmen.planner.layout import MAX_CHUNK_ROWS
from fulmen.planner.reader import History
from fulmen.planner.scan.events import EventFrame, form_groups, slices, sort_rows
from fulmen.planner.scan.filters import FilteredEvents, Inputs, select_events
from fulmen.planner.scan.kernels import Scanned
from fulmen.planner.scan.tiles import LongHistories
from fulmen.planner.scan.windows import (
    DEPENDENCY,
    EVENTS_WORTH_SLIDING,
    FILTERED,
    HistoryBounds,
    ScanWork,
    nest_windows,
    passes_for,
    sliding_where_quicker,
    spread_event_failures,
    spread_request_failures,
)
from fulmen.planner.steps import Constants, SlotMap

# Groups are worked through in slices whose events fit the processor's cache.
_CELLS_IN_A_SLICE = 1 << 17
_MIN_EVENTS_IN_A_SLICE = 1 << 11
# For one row with no more events than this, counting the work of the walks would cost about as much as doing it.
_EVENTS_WALKED_UNCOUNTED = 1 << 12


class Scan:
    """The aggregates share a lookup and their match, if any. Either all of them read the request, or none does."""

    def __init__(self, aggregates: Sequence[tuple[Node, Inputs]], slots: SlotMap, constants: Constants) -> None:
        slots[make_node(NOW).id] = TIME_SLOT
        nodes = [node for node, _ in aggregates]
        by_stream = {node.inputs[0].id: inputs for node, inputs in aggregates}
        conditions = {stream_id: inputs.conditions for stream_id, inputs in by_stream.items()}
        streams = {stream_id: inputs.stream for stream_id, inputs in by_stream.items()}
        first = aggregates[0][1]
        lookup, match = first.stream.lookup, first.match

        self._source, self._lookup_id, self._lookup_slot = lookup.params["source"], lookup.id, slots[lookup.id]
        self._match_slot = slots[match.value.id] if match else None
        distinct = {node.id: node for listed in conditions.values() for node in listed}
        values = dict.fromkeys(value for node in nodes for value in node.inputs[1:])
        self.events = events = EventFrame(list(distinct.values()), values, match, slots, constants)
        self._shared = np.array([self._lookup_slot, *events.spread_from], np.uint32)
        self._selection = FilteredEvents(list(streams.values()), events.masks.numbers)
        self._slice_events = max(_MIN_EVENTS_IN_A_SLICE, _CELLS_IN_A_SLICE // events.slots.size)
        self._aggregations = nest_windows(nodes, streams, self._selection.bounds, events.slots, slots)
        self._passes = passes_for(self._aggregations)
        self._long = None
        if not first.any and lookup.params["kind"] == "events":
            self._long = LongHistories(events, self._selection, self._aggregations)

        bound_ages = self._selection.ages[self._selection.bound_edges]
        self._limits = HistoryBounds(self._source, self._lookup_slot, self._aggregations, bound_ages)

        dependencies, filtered = [], []
        always = [lookup, match.value] if match else [lookup]
        inputs_of = dict(aggregates)
        for _, first_slot, nests, _, far_bounds, heads in self._aggregations:
            for head, (near_bound, start, stop, _) in zip(heads, nests.tolist(), strict=True):
                span = first_slot + start, first_slot + stop
                dependencies += [(*span, slots[source.id]) for source in (*always, *inputs_of[head].values)]
                for condition in conditions[head.inputs[0].id]:
                    if condition.id in events.computed:
                        windows = enumerate(far_bounds[start:stop].tolist(), span[0])
                        filtered += [(slot, near_bound, far, events.slots[condition.id]) for slot, far in windows]
        self._dependencies, self._filtered = np.array(dependencies, DEPENDENCY), np.array(filtered, FILTERED)

    @property
    def bound_count(self) -> int:
        return len(self._selection.bounds)

    @cached_property
    def _work(self) -> ScanWork:
        return ScanWork(self._aggregations, self.events.work, self._selection.filter_count, self.bound_count)

    def run(self, frame: Frame, buffer: Buffer) -> None:
        history = buffer.histories[self._lookup_id]
        chunks, spans, watermark = history.chunks.addresses, history.spans, history.watermark
        outlines, purged_before, newest = history.outlines, history.purged_before, history.newest
        rows = sort_rows(frame, self._shared)
        groups = buffer.groups.at_least(len(rows) + 1)
        scratch = buffer.scratch.at_least(MAX_CHUNK_ROWS)
        count, events, failed = form_groups.run(
            frame.cells,
            frame.status,
            rows,
            self._shared,
            self._selection.ages,
            chunks,
            spans,
            watermark,
            groups,
            scratch,
        )
        if buffer.meter:
            buffer.meter.add_work(self._work.of_loading(events, len(rows)))
        if count == 1 or events <= self._slice_events:
            self._run_slice(frame, buffer, history, groups[: count + 1], events, rows)
        else:
            for some, slice_events, (start, stop) in slices(groups[: count + 1], self._slice_events):
                self._run_slice(frame, buffer, history, some, slice_events, rows[start:stop])
        if outlines and self._long:
            failed |= self._long.run(frame, buffer, self._lookup_slot, history)
        if self._limits.looks_ahead:
            self._limits.blank_unfinished(frame, newest)
        if purged_before is not None:
            self._limits.fail_purged(frame, buffer, purged_before)
        if failed or (self._match_slot is not None and frame.status[self._match_slot].max(initial=0) > NULL):
            spread_request_failures.run(frame.cells, frame.status, self._dependencies)

    def _run_slice(
        self, frame: Frame, buffer: Buffer, history: History, groups: Groups, events: int, rows: Ints
    ) -> None:
        masks, failed, matches, scratch = self.events.load(
            buffer, history.chunks.addresses, history.watermark, groups, events, frame, rows
        )
        at, loaded = frame.cells[TIME_SLOT], buffer.events
        selected, ranks = self._selection.run(buffer, at, rows, groups, matches, masks)
        if buffer.meter and (events > _EVENTS_WALKED_UNCOUNTED or frame.cells.shape[1] > 1) and self._work.walks:
            buffer.meter.add_work(self._work.of_walking(ranks))
        passes = self._passes
        if events >= EVENTS_WORTH_SLIDING and buffer.requests.cells.shape[1] > 1:
            if len(matches):
                # Windows slide only along the events of one value.
                order = np.argsort(matches[::2], kind="stable")
                rows, ranks = rows[order], ranks[order]
            passes = sliding_where_quicker(passes, ranks)
        given = frame.cells, frame.status, rows, at, loaded.cells, loaded.status, selected, ranks, scratch
        while True:
            scanned = Scanned(*given, buffer.strings.pool)
            for kernel, tables, _ in passes:
                kernel.run(scanned, *tables)
            if not buffer.strings.grow_if_full():
                break
        if failed:
            spread_event_failures.run(scanned, self._filtered)

    def kernels(self) -> Iterable[Kernel[Any]]:
        yield from (form_groups, select_events, spread_request_failures)
        yield from self.events.kernels()
        if len(self._filtered):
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
