"""Orders a scan's aggregates into chains, and gives them their slots."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.jit import Slots
from fulmen.operators.node import Node
from fulmen.operators.streams import StreamParts
from fulmen.operators.types import DType
from fulmen.operators.windows import CHAIN, TIME_SLOT, Aggregate, Chains, value_type
from fulmen.planner.steps import SlotMap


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
