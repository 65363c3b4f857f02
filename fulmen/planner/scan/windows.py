"""Plans the kernel calls for a scan's windows, counts their work, and marks the windows that cannot be answered.

`kernels.py` explains the words *bound* and *nest*.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.aggregator import TIME_SLOT, Aggregate, Reads
from fulmen.operators.jit import Cells, Ints, Kernel, Ranks, Slots, Statuses
from fulmen.operators.node import Node
from fulmen.operators.streams import StreamParts
from fulmen.operators.types import INT_MIN, NULL, VALID, DType, from_micros
from fulmen.planner.buffer import Buffer, Frame, work_of_value
from fulmen.planner.reader import History
from fulmen.planner.scan.kernels import (
    NEST,
    NO_SLOT,
    WALK,
    Nests,
    Scanned,
    Signature,
    fused_walk,
    walk_kernel,
)
from fulmen.planner.scan.loaded import is_seen
from fulmen.planner.steps import SlotMap

# A filter is an AND of bitmaps, which takes many events at once.
_FILTERS_PER_UNIT = 32


class Aggregation(NamedTuple):
    """All nodes of a scan that have one signature."""

    signature: Signature
    first_slot: int
    nests: Nests
    #: For each nest, the slots of its values in the frame of events.
    inputs: Cells
    far_bounds: Slots
    #: One node of each nest.
    heads: list[Node]

    @property
    def tables(self) -> tuple[int, Nests, Cells, Slots]:
        """What a `WindowKernel` takes after the scan."""
        return self.first_slot, self.nests, self.inputs, self.far_bounds

    @property
    def window_counts(self) -> Slots:
        counts: Slots = self.nests["stop"] - self.nests["start"]
        return counts

    @property
    def by_window(self) -> Nests:
        """The nest of each window."""
        return np.repeat(self.nests, self.window_counts)


#: A far bound and its node for each window, by the near bound, the slots of the values and the parameter.
_Windows = dict[tuple[int, tuple[int, ...], int], list[tuple[int, Node]]]


def nest_windows(
    aggregates: Sequence[Node],
    streams: Mapping[str, StreamParts],
    bounds: Mapping[tuple[str, int], int],
    event_slots: SlotMap,
    slots: SlotMap,
) -> list[Aggregation]:
    """Gives the nested windows of one aggregate neighbouring slots, shortest first. `streams` is by stream ID."""
    by_signature: dict[Signature, _Windows] = defaultdict(lambda: defaultdict(list))
    # Thousands of aggregates share a few operators and values.
    known: dict[tuple[object, tuple[Node, ...]], tuple[_Windows, tuple[int, ...], Any]] = {}
    edges = {
        id: (bounds[own.filtered.id, own.newest], bounds[own.filtered.id, own.oldest]) for id, own in streams.items()
    }
    for node in aggregates:
        op, values, (near_bound, far_bound) = node.op, node.inputs[1:], edges[node.inputs[0].id]
        if (found := known.get((op, values))) is None:
            assert isinstance(op, Aggregate)
            signature = Signature(op, tuple(value.type for value in values))
            times = [TIME_SLOT] if signature.aggregator.reads_time else []
            value_slots = *(event_slots[value.id] for value in values), *times
            found = known[op, values] = by_signature[signature], value_slots, op.param
        by_nest, value_slots, param_of = found
        by_nest[near_bound, value_slots, param_of(node.params) if param_of else 0].append((far_bound, node))

    aggregations = []
    for signature, by_nest in by_signature.items():
        nests, inputs, heads, windows = [], [], [], list[tuple[int, Node]]()
        for (near_bound, value_slots, param), nested in sorted(by_nest.items()):
            nests.append((near_bound, len(windows), len(windows) + len(nested), param))
            inputs.append(value_slots)
            heads.append(nested[0][1])
            windows += sorted(nested, key=itemgetter(0))
        tables = np.array(nests, NEST), np.array(inputs, np.int64), np.array([far for far, _ in windows], np.uint32)
        aggregations.append(Aggregation(signature, slots.add([node for _, node in windows]), *tables, heads))
    return aggregations


class ScanWork:
    """Counts a scan's work in the units of `planner.budget`, before it is done."""

    def __init__(self, aggregations: Sequence[Aggregation], event_work: int, filters: int, bounds: int) -> None:
        self.event_work, self._bounds = event_work + filters // _FILTERS_PER_UNIT, bounds
        #: A window's length is its near bound's rank minus its far bound's, so all walks are one dot product.
        self._weights = np.zeros(bounds, np.int64)
        #: For each aggregate of the newest n events: the bounds of its windows, their `n`, and the work of one item.
        self._lists = []
        longest: dict[tuple[int, int], int] = {}
        for aggregation in aggregations:
            aggregator, far_bounds = aggregation.signature.aggregator, aggregation.far_bounds
            if aggregator.fused:
                # The fused aggregates of one value share one walk, which serves the shorter windows on its way.
                walks = zip(aggregation.inputs[:, 0].tolist(), aggregation.nests["near_bound"].tolist(), strict=True)
                for walk, far_bound in zip(walks, far_bounds[aggregation.nests["stop"] - 1].tolist(), strict=True):
                    longest[walk] = max(longest.get(walk, 0), far_bound)
            elif aggregator.reads in (Reads.ALL, Reads.NEWEST_N):
                nests, work = aggregation.by_window, len(aggregator.takes) + work_of_value(aggregator.takes[-1])
                if aggregator.reads is Reads.NEWEST_N:
                    self._lists.append((nests["near_bound"], far_bounds, nests["param"], work))
                else:
                    np.add.at(self._weights, nests["near_bound"], work)
                    np.subtract.at(self._weights, far_bounds, work)
        for (_, near_bound), far_bound in longest.items():
            self._weights[near_bound] += 1
            self._weights[far_bound] -= 1
        self.walks = bool(self._lists or self._weights.any())

    def of_loading(self, events: int, rows: int) -> int:
        """Reading and filtering the events, and finding the bounds of each row's windows."""
        return events * self.event_work + rows * self._bounds

    def of_walking(self, ranks: Ranks) -> int:
        work = sum(ranks.dot(self._weights).tolist())
        for near_bounds, far_bounds, lengths, item_work in self._lists:
            work += item_work * int(np.minimum(ranks[:, near_bounds] - ranks[:, far_bounds], lengths).sum())
        return int(work)


class Pass(NamedTuple):
    """One call, `kernel.run(scanned, *tables)`, and what it computes."""

    kernel: Kernel[Any]
    tables: tuple[Any, ...]
    aggregations: Sequence[Aggregation]


def passes_for(aggregations: Sequence[Aggregation]) -> list[Pass]:
    """All fused aggregates over one type of value share a pass. Any other aggregate has its own."""
    passes, fused = [], defaultdict(list)
    for aggregation in aggregations:
        if aggregation.signature.aggregator.fused:
            fused[aggregation.signature.given[0]].append(aggregation)
        else:
            passes.append(Pass(walk_kernel(aggregation.signature), aggregation.tables, [aggregation]))
    return passes + [_fused_pass(given, siblings) for given, siblings in fused.items()]


def _fused_pass(given: DType, siblings: Sequence[Aggregation]) -> Pass:
    """Nests with the same near bound and value become one walk, which has the windows of them all."""
    fused = fused_walk(given)
    spans, nodes = np.zeros((len(fused.numbers), 2), np.uint32), []
    for sibling in siblings:
        number, count = fused.numbers[sibling.signature.op], len(sibling.far_bounds)
        spans[number] = sibling.first_slot, sibling.first_slot + count
        windows = (
            sibling.by_window["near_bound"],
            sibling.inputs[:, 0].repeat(sibling.window_counts),
            sibling.far_bounds,
        )
        nodes.append(np.array([*windows, np.full(count, number), np.arange(*spans[number])], np.int64))
    listed = np.concatenate(nodes, axis=1)
    near_bounds, values, far_bounds, numbers, node_slots = listed[:, np.lexsort(listed[2::-1])]

    starts_walk = (np.diff(near_bounds, prepend=-1) != 0) | (np.diff(values, prepend=-1) != 0)
    starts_window = starts_walk | (np.diff(far_bounds, prepend=-1) != 0)
    window_of, firsts = np.cumsum(starts_window) - 1, np.flatnonzero(starts_walk)
    slots = np.full((window_of[-1] + 1, len(fused.numbers)), NO_SLOT, np.uint32)
    slots[window_of, numbers] = node_slots

    walks = np.empty(len(firsts), WALK)
    walks["value"], walks["near_bound"] = values[firsts], near_bounds[firsts]
    walks["start"], walks["stop"] = window_of[firsts], [*window_of[firsts[1:]], len(slots)]
    walks["wanted"] = np.bitwise_or.reduceat(np.array(fused.bits)[numbers], firsts)
    return Pass(fused.kernel, (walks, far_bounds[starts_window].astype(np.uint32), slots, spans), siblings)


class HistoryBounds:
    """Marks the windows that reach past the rows at hand: back into purged history, or ahead of the newest row."""

    def __init__(self, source: str, lookup_slot: int, aggregations: Sequence[Aggregation], bound_ages: Ints) -> None:
        self._source, self._lookup_slot = source, lookup_slot
        slots, far_bounds, near_bounds = [], [], []
        for aggregation in aggregations:
            slots.append(aggregation.first_slot + np.arange(len(aggregation.far_bounds)))
            far_bounds.append(aggregation.far_bounds)
            near_bounds.append(aggregation.by_window["near_bound"])
        self._slots = np.concatenate(slots)
        self._oldest = bound_ages[np.concatenate(far_bounds), None]
        self._ahead = -bound_ages[np.concatenate(near_bounds), None]
        self._longest = int(self._oldest.max())
        self.looks_ahead = bool(self._ahead.max() > 0)

    def blank_unfinished(self, frame: Frame, newest: int | None) -> None:
        """A window after the request is null until the source has a row at or past its end."""
        ends = frame.cells[TIME_SLOT] + self._ahead
        self._overwrite(frame, (self._ahead > 0) & (ends > newest if newest is not None else True), NULL)

    def fail_purged(self, frame: Frame, buffer: Buffer, history: History) -> None:
        times = frame.cells[TIME_SLOT]
        purged_before, status = self.purged(frame, buffer, history, self._longest)
        if status != VALID:
            # A null key never had any rows.
            reaches = (times - self._oldest < purged_before) & (frame.status[self._lookup_slot] == VALID)
            self._overwrite(frame, reaches, status)

    def purged(self, frame: Frame, buffer: Buffer, history: History, longest: int) -> tuple[int, int]:
        """The time before which rows may be gone, and the status of what needs them. VALID if no window gets there."""
        times, purged_before = frame.cells[TIME_SLOT], history.purged_before
        if purged_before is None or not len(times) or times.min() - longest >= purged_before:
            return INT_MIN, VALID
        since = from_micros(purged_before).isoformat()
        gone = "are past its online_retention" if history.is_trimmed else "were purged"
        cause = f"its window reaches rows of {self._source} that {gone}, those before {since}"
        return purged_before, buffer.status_for(cause)

    def _overwrite(self, frame: Frame, where: np.ndarray, status: int) -> None:
        frame.cells[self._slots] = np.where(where, 0, frame.cells[self._slots])
        frame.status[self._slots] = np.where(where, status, frame.status[self._slots])


# These kernels mark the aggregates that are downstream of a failure. They run only when something has failed.

#: A nest's slots, and the slot of a value of the request that it depends on, with or without events.
DEPENDENCY = np.dtype([(name, np.uint32) for name in ("start", "stop", "source")])
Dependencies = Annotated[NDArray[np.void], DEPENDENCY, 1, True]

#: An aggregate's slot and window, and the slot among the events of a condition that filters it.
FILTERED = np.dtype([(name, np.uint32) for name in ("slot", "near_bound", "far_bound", "condition")])
Filtered = Annotated[NDArray[np.void], FILTERED, 1, True]


@Kernel
def spread_request_failures(cells: Cells, status: Statuses, dependencies: Dependencies) -> None:
    for dependency in dependencies:
        source = dependency["source"]
        for row in range(cells.shape[1]):
            if status[source, row] > NULL:
                for slot in range(dependency["start"], dependency["stop"]):
                    cells[slot, row], status[slot, row] = 0, max(status[slot, row], status[source, row])


@Kernel
def spread_event_failures(scan: Scanned, filtered: Filtered, marks: Cells) -> None:
    """A condition that fails for an event counts in the windows that hold it, unless another condition drops it.

    `marks` is empty unless events are in flux.
    """
    for aggregate in filtered:
        slot, states = aggregate["slot"], scan.status[aggregate["condition"]]
        for position in range(len(scan.rows)):
            row, ranks = scan.rows[position], scan.ranks[position]
            for event in scan.selected[ranks[aggregate["far_bound"]] : ranks[aggregate["near_bound"]]]:
                if states[event] > NULL and (not len(marks) or is_seen(marks, event, position)):
                    scan.results[slot, row] = 0
                    scan.result_status[slot, row] = max(scan.result_status[slot, row], states[event])


@Kernel
def spread_event_failures_to_tiles(scan: Scanned, filtered: Filtered) -> None:
    """The same for tiles, where `slot` is the word of a part's row that holds the worst failure."""
    for nest in filtered:
        word, states = nest["slot"], scan.status[nest["condition"]]
        for part in range(len(scan.rows)):
            for event in scan.selected[scan.ranks[part, nest["far_bound"]] : scan.ranks[part, nest["near_bound"]]]:
                if states[event] > NULL:
                    scan.results[part, word] = max(scan.results[part, word], states[event])
