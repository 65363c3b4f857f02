"""Corrects the loads that went on from an undone one, or took its place.

- A reload is compared with the last load of its path. If that one lacked rows of the load before it, the reload has
  stored them a second time, and an undo takes those duplicates out.
- A load that replaces another gets its times of ingest and its turn among rows with the same ids. An undo of the
  replaced load takes both back.
"""

from collections.abc import Sequence

import numpy as np

from fulmen.errors import InputError
from fulmen.planner.layout import SEQUENCE
from fulmen.platform.eventlog.files import LogFolder
from fulmen.platform.eventlog.handover import Handover
from fulmen.platform.eventlog.hashing import hash_rows, pair_equal
from fulmen.platform.eventlog.loads import Load, LoadTable, live_batches, rows_of, start_of, uses_ingest_time
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.eventlog.repeats import Ranks, files_with, rows_in
from fulmen.platform.eventlog.spans import Renumbering, Spans
from fulmen.platform.source import Source


def release_duplicates(
    manifest: ManifestTransaction, folder: LogFolder, source: Source, batch: int, own: Sequence[Load]
) -> Spans:
    """Has the loads after a batch's `own` follow those before them. Returns the duplicates, which no load has now."""
    table = LoadTable(manifest, source.name)
    later = table.among("batch", (load.followed_by for load in own if load.followed_by != batch))
    # A table's rows that replace others are later rows, even if they equal earlier ones.
    is_replacing = {load.batch for load in later if load.replaced and source.kind == "table"}
    next_batch = {mark: load.batch for load in later[::-1] if load.batch not in is_replacing for mark in _marks(load)}
    earlier = [load for load in table.among("followed_by", [batch]) if load.batch < batch]
    if not (earlier := [load for load in earlier if _marks(load) & next_batch.keys()]):
        return Spans()
    for load in earlier:
        table.change(load, followed_by=min(next_batch[mark] for mark in _marks(load) & next_batch.keys()))
    marks = {mark for load in earlier for mark in _marks(load)}
    later = [load for load in later if _marks(load) & marks and load.batch not in is_replacing]

    lacked = Spans.union(load.rows for load in earlier)
    for load in table.counting():
        if load.batch >= batch:
            lacked -= load.rows
    if not lacked:
        return lacked
    stored = Spans.union(load.rows - load.reservations().moved for load in later)
    columns = set.intersection(*(_columns_in(source, load) for load in earlier))
    hashes, numbers = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for rows in rows_in(folder, files_with(manifest, source.name, lacked | stored), lacked | stored):
        hashes.append(hash_rows(rows, columns & set(rows.column_names)).view(np.int64))
        numbers.append(rows[SEQUENCE].to_numpy())
    all_numbers = np.concatenate(numbers)
    originals, again = all_numbers.take(pair_equal(np.concatenate(hashes), all_numbers, lacked.contains(all_numbers)))
    to_earlier = Renumbering(np.column_stack([again, again + 1, originals - again]))
    duplicates = to_earlier.old

    for load in table.counting() if duplicates else ():
        if not (found := load.rows & duplicates):
            continue
        if _columns_in(source, load) - columns:
            raise InputError(
                f"Without batch {batch} of {source.name}, batch {load.batch} would have taken the place of rows of "
                f"batch {earlier[-1].batch}, since it has them with more columns. Undo one of those two first."
            )
        # The number of a duplicate is now reserved for the earlier row.
        reserved = load.reservations()
        reserved = Renumbering.union([reserved.after(to_earlier), to_earlier.within(found - reserved.old).inverse()])
        table.change(load, rows=to_earlier.of(load.rows), reserved=reserved.to_bytes())
    return duplicates


def _marks(load: Load) -> set[bytes]:
    """A load is compared with those that have its path or its folder."""
    return {mark for mark in (load.place, load.folder) if mark is not None}


def _columns_in(source: Source, load: Load) -> set[str]:
    return source.input_columns.keys() & set(load.reading["columns"]) - set(load.reading["absent"])


def disinherit(manifest: ManifestTransaction, source: Source, handover: Handover, batch: int) -> None:
    """Takes from later loads what they got by replacing a batch's rows. The handover gets the rows that change."""
    if source.id is None and not uses_ingest_time(source):
        return
    table, ranks = LoadTable(manifest, source.name), Ranks(manifest, source.name)
    # For each batch, those whose rows it has replaced, directly or not.
    lineage: dict[int, set[int]] = {}
    for number, replaced in table.replacements():
        ids = (int(id) for id, rows in replaced["by_load"].items() if Spans.from_hex(rows))
        parents = {load.batch for load in table.with_ids(ids)}
        lineage[number] = parents.union(*(lineage.get(parent, ()) for parent in parents))
        line = live_batches(manifest, source.name, {*lineage[number], number}) if batch in lineage[number] else {}
        if number not in line:
            continue
        # The rows would have had the turn and the times of the next batch in this line.
        heir, loads = line[min(other for other in line if other > batch)], table.of_batch(number)
        rows = rows_of(line[number])
        if min(line) == batch and (ranked := ranks.ranked() & rows):
            ranks.give(ranked, start_of(heir))
            handover.store_again(ranked)
        if uses_ingest_time(source):
            named = (load.as_of for load in (*loads, *table.of_batch(heir.number)) if load.reading.get("has_as_of"))
            handover.restamp(rows, [moment := line[batch].committed_at], heir.committed_at, as_of := next(named, None))
            for load in (load for load in loads if load.ingested_at == moment):
                table.change(load, ingested_at=heir.committed_at, as_of=as_of)
