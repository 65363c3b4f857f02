"""`n_unique`: the exact number of distinct values, by a hash table."""

from collections.abc import Callable

import numpy as np

from fulmen.operators.cells import canonical_float
from fulmen.operators.jit import Slots
from fulmen.operators.machine import float_from_cell, multiply_checked, shift_right
from fulmen.operators.status import NULL, VALID
from fulmen.operators.types import VALUE_TYPES, DType
from fulmen.operators.windows import Aggregate, Chains, Form, Scanned

#: 2**64 over the golden ratio. Multiplying by it spreads neighbouring cells evenly.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FEWEST_BUCKET_BITS = 8


def _build_n_unique(given: DType, form: Form, taken: DType) -> Callable[[Scanned, int, Chains, Slots], None]:
    is_float = given is DType.FLOAT

    def count_distinct(scan: Scanned, first_slot: int, chains: Chains, far_cuts: Slots) -> None:
        # A bucket is a cell and the number of the walk that put it there, so no walk has to empty the table.
        buckets, cleared, walks = scan.scratch, 0, 0
        for position in range(len(scan.rows)):
            row, ranks = np.uint32(scan.rows[position]), scan.ranks[position]
            for chain in chains:
                cells, status = scan.cells[chain["value"]], scan.status[chain["value"]]
                rank, bits = np.int64(ranks[chain["near_cut"]]), _FEWEST_BUCKET_BITS
                while 1 << bits < 2 * (rank - ranks[far_cuts[chain["stop"] - 1]]):
                    bits += 1
                while cleared < 1 << bits:
                    buckets[2 * cleared + 1] = 0
                    cleared += 1
                count, worst, walks = 0, 0, walks + 1
                for window in range(chain["start"], chain["stop"]):
                    far = np.int64(ranks[far_cuts[np.uint32(window)]])
                    while rank > far:
                        rank -= 1
                        event = scan.selected[np.uint64(rank)]
                        if status[event] != VALID:
                            worst = max(worst, status[event] if status[event] > NULL else VALID)
                            continue
                        cell = canonical_float(float_from_cell(cells[event])) if is_float else cells[event]
                        place = 2 * shift_right(multiply_checked(cell ^ shift_right(cell, 32), _GOLDEN)[0], 64 - bits)
                        while (buckets[np.uint64(place + 1)] == walks) & (buckets[np.uint64(place)] != cell):
                            place = (place + 2) & ((2 << bits) - 1)
                        count += buckets[np.uint64(place + 1)] != walks
                        buckets[np.uint64(place)], buckets[np.uint64(place + 1)] = cell, walks
                    slot = np.uint32(first_slot + window)
                    scan.results[slot, row], scan.result_status[slot, row] = count if worst == VALID else 0, worst

    return count_distinct


N_UNIQUE = Aggregate(name="n_unique", forms=dict.fromkeys(VALUE_TYPES, Form(DType.INT, _build_n_unique)))
