"""Marks the aggregates that are downstream of a failure. These kernels run only when something has failed."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from fulmen.operators.jit import Cells, Kernel, Statuses
from fulmen.operators.status import NULL
from fulmen.operators.windows import Scanned

#: A chain's slots, and the slot of a value of the request that it depends on, with or without events.
DEPENDENCY = np.dtype([(name, np.uint32) for name in ("start", "stop", "source")])
Dependencies = Annotated[NDArray[np.void], DEPENDENCY, 1, True]

#: An aggregate's slot and window, and the slot among the events of a condition that filters it.
FILTERED = np.dtype([(name, np.uint32) for name in ("slot", "near_cut", "far_cut", "condition")])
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
def spread_event_failures(scan: Scanned, filtered: Filtered) -> None:
    """A condition that fails for an event counts in the windows that hold it, unless another condition drops it."""
    for aggregate in filtered:
        slot, states = aggregate["slot"], scan.status[aggregate["condition"]]
        for position in range(len(scan.rows)):
            row, ranks = scan.rows[position], scan.ranks[position]
            for event in scan.selected[ranks[aggregate["far_cut"]] : ranks[aggregate["near_cut"]]]:
                if states[event] > NULL:
                    scan.results[slot, row] = 0
                    scan.result_status[slot, row] = max(scan.result_status[slot, row], states[event])


@Kernel
def spread_event_failures_to_summaries(scan: Scanned, filtered: Filtered) -> None:
    """The same for summaries, where `slot` is the word of a part's row that holds the worst failure."""
    for chain in filtered:
        word, states = chain["slot"], scan.status[chain["condition"]]
        for part in range(len(scan.rows)):
            for event in scan.selected[scan.ranks[part, chain["far_cut"]] : scan.ranks[part, chain["near_cut"]]]:
                if states[event] > NULL:
                    scan.results[part, word] = max(scan.results[part, word], states[event])
