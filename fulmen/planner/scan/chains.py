"""Orders a scan's aggregates into chains, gives them their slots, and counts the work of walking them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.jit import Ranks, Slots
from fulmen.operators.node import Node
from fulmen.operators.recency import LAST_N
from fulmen.operators.streams import StreamParts
from fulmen.operators.types import DType
from fulmen.operators.windows import CHAIN, TIME_SLOT, Aggregate, Chains, Fold, value_type
from fulmen.planner.budget import work_of_value
from fulmen.planner.steps import SlotMap

# A filter is an AND of bitmaps, which takes many events at once.
_FILTERS_PER_UNIT = 32


class Aggregation(NamedTuple):
    """All nodes of one aggregate over one type of value."""

    op: Aggregate
    given: DType | None
    first_slot: int
    chains: Chains
    far_cuts: Slots
    #: One node of each chain.
    heads: list[Node]

    @property
    def by_window(self) -> Chains:
        """The chain of each window."""
        return np.repeat(self.chains, self.chains["stop"] - self.chains["start"])


def chain_up(
    aggregates: Sequence[Node],
    streams: Mapping[str, StreamParts],
    cuts: Mapping[tuple[str, int], int],
    event_slots: SlotMap,
    slots: SlotMap,
) -> list[Aggregation]:
    """Puts the nested windows of one aggregate next to each other, shortest first. `streams` is by stream ID."""
    alike: dict[tuple[Any, DType | None], dict[tuple[int, int, int], list[tuple[int, Node]]]]
    alike = defaultdict(lambda: defaultdict(list))
    for node in aggregates:
        op, given, stream = node.op, value_type(node), streams[node.inputs[0].id]
        assert isinstance(op, Aggregate)
        value = event_slots[node.inputs[1].id] if given else TIME_SLOT
        chain = cuts[stream.filtered.id, stream.newest], value, op.param(node.params) if op.param else 0
        alike[op, given][chain].append((cuts[stream.filtered.id, stream.oldest], node))

    aggregations = []
    for (op, given), by_chain in alike.items():
        chains, heads, windows = [], [], list[tuple[int, Node]]()
        for (near_cut, value, param), own in sorted(by_chain.items()):
            chains.append((value, near_cut, len(windows), len(windows) + len(own), param))
            heads.append(own[0][1])
            windows += sorted(own, key=lambda window: window[0])
        far_cuts = np.array([cut for cut, _ in windows], np.uint32)
        first_slot = slots.add([node for _, node in windows])
        aggregations.append(Aggregation(op, given, first_slot, np.array(chains, CHAIN), far_cuts, heads))
    return aggregations


class ScanWork:
    """Counts a scan's work in the units of `planner.budget`, before it is done."""

    def __init__(self, aggregations: Sequence[Aggregation], event_work: int, filters: int, cuts: int) -> None:
        self._event_work, self._cuts = event_work + filters // _FILTERS_PER_UNIT, cuts
        #: A window's length is the rank of its near cut minus that of its far cut, so all walks are one dot product.
        self._weights = np.zeros(cuts, np.int64)
        #: For each `last_n`: the cuts of its windows, their `n`, and the work of one item.
        self._lists = []
        longest: dict[tuple[int, int], int] = {}
        for each in aggregations:
            form, taken = each.op.form_for(each.given)
            if isinstance(form.build, Fold):
                # The folds of one value share one walk, which serves the shorter windows on its way.
                for value, near_cut, _, stop, _ in each.chains.tolist():
                    longest[value, near_cut] = max(longest.get((value, near_cut), 0), int(each.far_cuts[stop - 1]))
            elif form.walks:
                chains, work = each.by_window, 1 + work_of_value(taken)
                if each.op is LAST_N:
                    self._lists.append((chains["near_cut"], each.far_cuts, chains["param"], work))
                else:
                    np.add.at(self._weights, chains["near_cut"], work)
                    np.subtract.at(self._weights, each.far_cuts, work)
        for (_, near_cut), far_cut in longest.items():
            self._weights[near_cut] += 1
            self._weights[far_cut] -= 1
        self.walks = bool(self._lists or self._weights.any())

    def of_loading(self, events: int, rows: int) -> int:
        """Reading and filtering the events, and finding the edges of each row's windows."""
        return events * self._event_work + rows * self._cuts

    def of_walking(self, ranks: Ranks) -> int:
        work = sum(ranks.dot(self._weights).tolist())
        for near_cuts, far_cuts, lengths, item_work in self._lists:
            work += item_work * int(np.minimum(ranks[:, near_cuts] - ranks[:, far_cuts], lengths).sum())
        return int(work)
