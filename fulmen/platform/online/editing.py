"""Changes and deletes rows that an index already has. Only the chunks that hold them are written again.

Each function leaves alone what is already as it should be, so a writer that takes over after a kill repeats it.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.planner.arrow import bounds_of
from fulmen.planner.grouping import group_by_key
from fulmen.planner.layout import SEQUENCE, TIME
from fulmen.platform.online.index import (
    ENTRY_BYTES,
    FIRST_TIME,
    ID,
    LAST_SEQUENCE,
    LAST_TIME,
    ROWS,
    TAIL_ID,
    WORD,
    SlabReader,
    chunk_ref,
    entries,
    lists_only_tail,
    tail_start,
)
from fulmen.platform.online.merging import encode
from fulmen.platform.online.store import Changes

Mask = NDArray[np.bool_]

#: Takes the rows of some chunks, and the chunks' bounds among them. Gives the rows as they are to be, which of them
#: stay, and which have changed or go.
_Edit = Callable[[pa.Table, NDArray[np.int64]], tuple[pa.Table, Mask, Mask]]


def delete_rows(reader: SlabReader, rows: pa.Table, by_time: NDArray[np.int64]) -> None:
    """`rows` has the key's columns, TIME and SEQUENCE, and `by_time` is their `time_order`. Some may not be there."""
    numbers = np.sort(rows[SEQUENCE].to_numpy())

    def edit(stored: pa.Table, _: NDArray[np.int64]) -> tuple[pa.Table, Mask, Mask]:
        _, is_found = find(numbers, stored)
        return stored, ~is_found, is_found

    _edit_rows(reader, rows, by_time, edit)


def update_rows(reader: SlabReader, rows: pa.Table, by_time: NDArray[np.int64], column: str) -> None:
    """Gives the stored rows the values that `rows` has in a column. They are found as in `delete_rows`."""
    order = np.argsort(rows[SEQUENCE].to_numpy())
    numbers, values = rows[SEQUENCE].to_numpy()[order], rows[column].take(order)

    def edit(stored: pa.Table, _: NDArray[np.int64]) -> tuple[pa.Table, Mask, Mask]:
        places, is_found = find(numbers, stored)
        old = stored[column]
        new = pc.if_else(is_found, values.take(places), old)
        differs = pc.coalesce(pc.not_equal(old, new), pc.xor(old.is_null(), new.is_null()))
        edited = stored.set_column(stored.column_names.index(column), column, new)
        return edited, np.ones(len(stored), np.bool_), differs.to_numpy()

    _edit_rows(reader, rows, by_time, edit)


def delete_keys(reader: SlabReader, keys: pa.LargeBinaryArray) -> None:
    for _, heads in reader.heads_of(keys):
        removed = [(key, chunk_id) for key, head in heads.items() for chunk_id in _stored_ids(entries(head))]
        reader.write(Changes([(key, None) for key in heads], [], removed))


def trim_index(reader: SlabReader, before: int, *, keeps_last: bool) -> None:
    """Deletes the rows before a time. With `keeps_last`, each key keeps the last of them."""

    def edit(stored: pa.Table, bounds: NDArray[np.int64]) -> tuple[pa.Table, Mask, Mask]:
        is_old = stored[TIME].to_numpy() < before
        if keeps_last:
            is_old = np.append(is_old[1:], False)
            is_old[bounds[1:] - 1] = False
        return stored, ~is_old, is_old

    for heads in reader.all_heads():
        shortened: list[tuple[bytes, bytes | None]] = []
        removed, chosen = [], []
        for key, head in heads.items():
            if (listed := entries(head))[0, FIRST_TIME] >= before:
                continue
            if keeps_last:
                first = int(listed[:, FIRST_TIME].searchsorted(before)) - 1
            else:
                first = int(listed[:, LAST_TIME].searchsorted(before))
            if first:
                removed += [(key, chunk_id) for chunk_id in _stored_ids(listed[:first])]
                heads[key] = WORD.pack(len(listed) - first) + head[WORD.size + first * ENTRY_BYTES :]
                shortened.append((key, heads[key] if first < len(listed) else None))
            if first < len(listed) and listed[first, FIRST_TIME] < before and listed[first, ROWS] > 1:
                chosen.append((key, 0))
        if shortened:
            reader.write(Changes(shortened, [], removed))
        _rewrite(reader, heads, chosen, edit)


def find(numbers: NDArray[np.int64], rows: pa.Table) -> tuple[NDArray[np.intp], Mask]:
    """Where each row's sequence number is among some sorted ones, and whether it is. There is at least one."""
    wanted = rows[SEQUENCE].to_numpy()
    places = numbers.searchsorted(wanted).clip(0, len(numbers) - 1)
    return places, numbers[places] == wanted


def _stored_ids(listed: NDArray[np.int64]) -> list[int]:
    return [chunk_id for chunk_id in listed[:, ID].tolist() if chunk_id != TAIL_ID]


def _edit_rows(reader: SlabReader, rows: pa.Table, by_time: NDArray[np.int64], edit: _Edit) -> None:
    """Edits the chunks that may have some rows, going by their keys, times and sequence numbers."""
    groups = group_by_key(rows, reader.index.key, by_time)
    times, numbers = (rows[name].to_numpy()[groups.order] for name in (TIME, SEQUENCE))
    for places, heads in reader.heads_of(groups.keys):
        chosen = []
        for place, (key, head) in zip(places, heads.items(), strict=True):
            if lists_only_tail(head):
                chosen.append((key, 0))
                continue
            listed, span = entries(head), slice(groups.bounds[place], groups.bounds[place + 1])
            starts = times[span].searchsorted(listed[:, FIRST_TIME])
            overlaps = starts < times[span].searchsorted(listed[:, LAST_TIME], "right")
            positions = np.flatnonzero(overlaps & (listed[:, LAST_SEQUENCE] >= numbers[span].min()))
            chosen += [(key, position) for position in positions[::-1].tolist()]
        _rewrite(reader, heads, chosen, edit)


def _rewrite(
    reader: SlabReader, heads: Mapping[bytes, bytes], chosen: Sequence[tuple[bytes, int]], edit: _Edit
) -> None:
    """`chosen` has keys and positions among their entries. A key's last comes first, so that the others hold."""
    if not chosen:
        return
    listed = np.array([entries(heads[key])[position] for key, position in chosen])
    ids = listed[:, ID].tolist()
    old = [chunk_ref(key, heads[key], chunk_id) for (key, _), chunk_id in zip(chosen, ids, strict=True)]
    edited: dict[bytes, bytearray] = {}
    for start, stop, stored in reader.decoded(old, listed[:, ROWS]):
        assert stored is not None
        counts = listed[start:stop, ROWS]
        bounds = bounds_of(counts)
        rows, stays, has_changed = edit(stored, bounds)
        is_touched = np.logical_or.reduceat(has_changed, bounds[:-1])
        touched = (start + np.flatnonzero(is_touched)).tolist()
        if not touched:
            continue
        rows = rows.filter(stays & np.repeat(is_touched, counts))
        chunks = encode(reader, rows, np.diff(bounds_of(stays)[bounds])[is_touched], listed[touched, ID] == TAIL_ID)
        keys = [chosen[number][0] for number in touched]
        for number, key, (first, end) in zip(touched, keys, pairwise(chunks.run_bounds.tolist()), strict=True):
            head = edited[key] = edited.get(key) or bytearray(heads[key])
            if ids[number] == TAIL_ID:
                has_tail = end > first and chunks.entries[end - 1, ID] == TAIL_ID
                head[tail_start(head) :] = chunks.blob(end - 1) if has_tail else b""
            at = WORD.size + chosen[number][1] * ENTRY_BYTES
            head[at : at + ENTRY_BYTES] = chunks.entries[first:end].tobytes()
            WORD.pack_into(head, 0, WORD.unpack_from(head)[0] + end - first - 1)
        new_heads = [(key, bytes(edited[key]) if len(edited[key]) > WORD.size else None) for key in dict.fromkeys(keys)]
        removed = [(key, ids[number]) for number, key in zip(touched, keys, strict=True) if ids[number] != TAIL_ID]
        reader.write(Changes(new_heads, chunks.added(keys), removed))
        # Only the last key may have chunks to come.
        edited = {keys[-1]: edited[keys[-1]]}
