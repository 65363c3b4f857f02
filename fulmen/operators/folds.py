"""An aggregate that takes in the values that are not null one by one, newest first, and keeps a small state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fulmen.operators.cells import reader_for, writer_for
from fulmen.operators.jit import inline
from fulmen.operators.machine import cell_from_float, float_from_cell
from fulmen.operators.status import NULL, VALID
from fulmen.operators.text import Pool
from fulmen.operators.types import DType
from fulmen.operators.windows import Fold, Form, Running, Scanned, Summary


def fold(gives: DType, running: Running, merge: Callable[..., Any], finish: Callable[..., tuple[Any, int]]) -> Form:
    """`merge(state, count, older, older_count, pool)` joins two states, neither of them empty."""
    empty, update = running.empty, running.update

    def summary(given: DType, form: Form, taken: DType) -> Summary:
        read, write = reader_for(given, taken), writer_for(form.gives)
        pack, unpack = packing(empty)

        @inline
        def of_events(scan: Scanned, chain: Any, far: int, near: int) -> tuple[int, int, int, int]:
            cells, status = scan.cells[chain["value"]], scan.status[chain["value"]]
            state, count, worst = empty, 0, VALID
            for rank in range(near - 1, far - 1, -1):
                event = scan.selected[np.uint32(rank)]
                if status[event] == VALID:
                    count += 1
                    state = update(state, read(cells[event]), count, scan.pool)
                elif status[event] > NULL:
                    worst = max(worst, status[event])
            a, b = pack(state)
            return count, worst, a, b

        @inline
        def merge_words(a: int, b: int, count: int, c: int, d: int, older: int, param: int, pool: Pool) -> Any:
            return pack(merge(unpack(a, b), count, unpack(c, d), older, pool))

        @inline
        def finish_words(a: int, b: int, count: int, at: int, param: int, pool: Pool) -> tuple[int, int]:
            value, outcome = finish(unpack(a, b) if count else empty, count)
            return write(value, outcome)

        return Summary(of_events, merge_words, finish_words, pooled=gives.is_pooled)

    return Form(gives, Fold(running, finish), summary)


def packing(state: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """How a number, or a pair of ints or of floats, like this one becomes two words, and back."""
    is_float = isinstance(state[0] if isinstance(state, tuple) else state, float)
    store, load = (cell_from_float, float_from_cell) if is_float else (int, int)
    if isinstance(state, tuple):
        return inline(lambda pair: (store(pair[0]), store(pair[1]))), inline(lambda a, b: (load(a), load(b)))
    return inline(lambda number: (store(number), 0)), inline(lambda a, b: load(a))
