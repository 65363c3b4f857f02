"""Orders a scan's aggregates into chains, and gives them their slots."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.jit import Ranks, Slots
from fulmen.operators.node import Node
from fulmen.operators.sliding import sliding_kernel
from fulmen.operators.streams import StreamParts
from fulmen.operators.types import DType
from fulmen.operators.windows import CHAIN, TIME_SLOT, Aggregate, AggregateKernel, Chains, value_type
from fulmen.planner.steps import SlotMap

EVENTS_WORTH_SLIDING = 4096
# About what putting one window together from its halves costs, in events walked.
_EVENTS_WORTH_A_WINDOW = 12

_kernel_for = cache(Aggregate.build_kernel)


class Aggregation(NamedTuple):
    """All nodes of one aggregate over one type of value."""

    op: Aggregate
    given: DType | None
    kernel: AggregateKernel
    first_slot: int
    chains: Chains
    far_cuts: Slots
    #: One node of each chain.
    heads: list[Node]

    def kernel_for_batch(self, ranks: Ranks, events: int) -> AggregateKernel:
        """The sliding one, if walking every window would visit the same events again and again."""
        sliding = sliding_kernel(self.op, self.given)
        if sliding is None or events < EVENTS_WORTH_SLIDING:
            return self.kernel
        totals, chains = ranks.sum(axis=0, dtype=np.int64), self.chains
        windows, longest = chains["stop"] - chains["start"], chains["stop"] - 1
        walks = np.repeat(totals[chains["near_cut"]], windows) - totals[self.far_cuts]
        spanned = ranks[-1, chains["near_cut"]].astype(np.int64) - ranks[0, self.far_cuts[longest]]
        slid = np.minimum(walks, 2 * np.repeat(spanned, windows)).sum()
        return (
            sliding if walks[longest].sum() > slid + _EVENTS_WORTH_A_WINDOW * len(ranks) * len(walks) else self.kernel
        )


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
        aggregations.append(
            Aggregation(op, given, _kernel_for(op, given), first_slot, np.array(chains, CHAIN), far_cuts, heads)
        )
    return aggregations
