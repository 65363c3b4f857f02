"""Chooses the kernel calls that compute a scan's aggregates."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fulmen.operators.jit import Kernel, Ranks
from fulmen.operators.sliding import sliding_kernel
from fulmen.operators.types import DType
from fulmen.operators.windows import Aggregate
from fulmen.planner.scan.chains import Aggregation
from fulmen.planner.scan.walking import NO_SLOT, WALK, walker_for

EVENTS_WORTH_SLIDING = 4096
# About what putting one window together from its halves costs, in events walked.
_EVENTS_WORTH_A_WINDOW = 12

_kernel_for = cache(Aggregate.build_kernel)


class Pass(NamedTuple):
    """One call, `kernel.run(scanned, *tables)`, and what it computes."""

    kernel: Kernel[Any]
    tables: tuple[Any, ...]
    aggregations: Sequence[Aggregation]


def passes_for(aggregations: Sequence[Aggregation]) -> list[Pass]:
    """All folds over one type of value share a pass. Any other aggregate has its own."""
    passes, folds = [], defaultdict(list)
    for each in aggregations:
        if kernel := _kernel_for(each.op, each.given):
            passes.append(_alone(kernel, each))
        else:
            assert each.given is not None
            folds[each.given].append(each)
    return passes + [_together(given, siblings) for given, siblings in folds.items()]


def sliding_where_quicker(passes: Sequence[Pass], ranks: Ranks) -> list[Pass]:
    """For a batch, in which walking every window may visit the same events again and again."""
    chosen, totals = [], ranks.sum(axis=0, dtype=np.int64)
    for walking in passes:
        sliding = [_alone(own, each) for each in walking.aggregations if (own := sliding_kernel(each.op, each.given))]
        all_can = len(sliding) == len(walking.aggregations)
        slides = all_can and any(_gains_by_sliding(each, ranks, totals) for each in walking.aggregations)
        chosen += sliding if slides else [walking]
    return chosen


def _gains_by_sliding(aggregation: Aggregation, ranks: Ranks, totals: np.ndarray) -> bool:
    chains, far_cuts = aggregation.chains, aggregation.far_cuts
    windows, longest = chains["stop"] - chains["start"], chains["stop"] - 1
    walks = totals[aggregation.by_window["near_cut"]] - totals[far_cuts]
    spanned = ranks[-1, chains["near_cut"]].astype(np.int64) - ranks[0, far_cuts[longest]]
    slid = np.minimum(walks, 2 * np.repeat(spanned, windows)).sum()
    return bool(walks[longest].sum() > slid + _EVENTS_WORTH_A_WINDOW * len(ranks) * len(walks))


def _alone(kernel: Kernel[Any], aggregation: Aggregation) -> Pass:
    return Pass(kernel, (aggregation.first_slot, aggregation.chains, aggregation.far_cuts), [aggregation])


def _together(given: DType, siblings: Sequence[Aggregation]) -> Pass:
    """Chains with one filter, near edge and value become one walk, which has the windows of them all."""
    walker = walker_for(given)
    spans, nodes = np.zeros((len(walker.folds), 2), np.uint32), []
    for each in siblings:
        fold, chains = walker.folds[each.op], each.by_window
        spans[fold] = each.first_slot, each.first_slot + len(each.far_cuts)
        own = chains["near_cut"], chains["value"], each.far_cuts, np.full(len(chains), fold), np.arange(*spans[fold])
        nodes.append(np.array(own, np.int64))
    listed = np.concatenate(nodes, axis=1)
    near_cuts, values, far_cuts, folds, node_slots = listed[:, np.lexsort(listed[2::-1])]

    starts_walk = (np.diff(near_cuts, prepend=-1) != 0) | (np.diff(values, prepend=-1) != 0)
    starts_window = starts_walk | (np.diff(far_cuts, prepend=-1) != 0)
    window_of, firsts = np.cumsum(starts_window) - 1, np.flatnonzero(starts_walk)
    slots = np.full((window_of[-1] + 1, len(walker.folds)), NO_SLOT, np.uint32)
    slots[window_of, folds] = node_slots

    walks = np.empty(len(firsts), WALK)
    walks["value"], walks["near_cut"] = values[firsts], near_cuts[firsts]
    walks["start"], walks["stop"] = window_of[firsts], [*window_of[firsts[1:]], len(slots)]
    walks["wanted"] = np.bitwise_or.reduceat(np.array(walker.bits)[folds], firsts)
    return Pass(walker.kernel, (walks, far_cuts[starts_window].astype(np.uint32), slots, spans), siblings)
