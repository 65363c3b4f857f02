"""The loop for aggregates that need only the edges of a window."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fulmen.operators.cells import writer_for
from fulmen.operators.jit import Slots
from fulmen.operators.types import DType
from fulmen.operators.windows import Chains, Form, Scanned, Summary, fill_results


def by_edges(
    gives: DType, rule: Callable[..., tuple[Any, int]], over_nothing: tuple[int, int], summary: Summary
) -> Form:
    """`rule(scan, row, value_slot, far_rank, near_rank)` gives (value, status) for a window that holds events."""

    def build(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
        # A rule that passes on an event's value does so as a cell, whatever its type.
        write = writer_for(DType.INT if form.gives is taken else form.gives)

        def read_edges(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
            fill_results(scan, first_slot, first_slot + len(far_cuts), over_nothing)
            for position in range(len(scan.rows)):
                row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
                for chain in chains:
                    near, window = np.int64(ranks[chain["near_cut"]]), np.int64(chain["stop"]) - 1
                    while window >= chain["start"]:
                        far = np.int64(ranks[far_cuts[np.uint64(window)]])
                        if far == near:
                            break
                        value, outcome = rule(scan, row, chain["value"], far, near)
                        slot = np.uint64(first_slot + window)
                        scan.results[slot, row], scan.result_status[slot, row] = write(value, outcome)
                        window -= 1

        return read_edges

    return Form(gives, build, lambda given, form, taken: summary, walks=False)
