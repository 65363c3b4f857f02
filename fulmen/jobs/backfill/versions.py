"""Settles which rows count, and until when, before a stage divides them by key or cuts them by time.

A later row may supersede an earlier one that has another key or time, or lies in another file. So the few columns that
decide this go through a shuffle of their own, by id:

1. `partition_ids` divides each split's rows by the hash of their id, or of their key in a table with no time.
2. `resolve_ids` has all rows of its ids. It lists, for each split, those that another row bounds or repeats.

The stage then reads each split together with its list. A row that stands alone, as most do, is in no list.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.partitioning import Partitioner, ShuffleKeys, hash_columns
from fulmen.jobs.backfill.scheduler import Flow, Round, TaskContext, TaskResult
from fulmen.jobs.backfill.shuffle import MemoryBudget, ShufflePart, by_section
from fulmen.jobs.backfill.sources import InputSplit, StageEvents, StageInput
from fulmen.planner.layout import SEQUENCE, TIME
from fulmen.planner.ordering import order_by
from fulmen.platform.source import Source
from fulmen.platform.versions import bounding_columns, find_bounds, linking_columns


def resolved_splits(group: str, budget: MemoryBudget, read: StageInput) -> Flow[Sequence[InputSplit]]:
    """The stage's splits, each with what the others say about its rows."""
    events, splits = read.events, read.splits
    if events is None or not events.has_linked_rows:
        return splits
    count = -(-read.count // budget.partition_events(read.count, read.event_bytes))
    by_split = yield Round.of(
        group, partition_ids, [(replace(events, since=None, until=None), split, count) for split in splits]
    )
    partitions: list[dict[int, ShufflePart]] = [{} for _ in range(count)]
    for number, result in enumerate(by_split):
        for section, part in (numbered for file in result.files for numbered in file.parts()):
            partitions[section][number] = part
    found = yield Round.of(
        group, resolve_ids, [(events.source, [*parts.items()], len(splits)) for parts in partitions if parts]
    )
    listed = by_section(TaskResult.merge(found).files, len(splits))
    return [replace(split, resolved=tuple(parts)) for split, parts in zip(splits, listed, strict=True)]


def partition_ids(context: TaskContext, group: str, events: StageEvents, split: InputSplit, count: int) -> TaskResult:
    source = events.source
    ids = linking_columns(source) or (str(source.id),)
    columns = bounding_columns(source) or {name: source.columns[name] for name in ids}
    tables = list(events.as_logged(context.log, split, columns))
    if not sum(map(len, tables)):
        return TaskResult()
    rows = pa.concat_tables(tables)
    if source.time is None or source.updated_at != source.time:
        rows = rows.drop_columns([TIME])
    if count == 1:
        return TaskResult((context.store.put(group, rows),))
    sequences = rows[SEQUENCE].to_numpy()
    keys = ShuffleKeys(hash_columns([rows[name] for name in ids], sequences), sequences, sequences)
    order, sizes = order_by(Partitioner(count).assign(keys), count)
    return TaskResult((context.store.put(group, rows.take(order), sizes.tolist()),))


def resolve_ids(
    context: TaskContext, group: str, source: Source, parts: Sequence[tuple[int, ShufflePart]], split_count: int
) -> TaskResult:
    """Each part comes with the number of its split, and they are in sequence order."""
    tables = [context.store.take(part) for _, part in parts]
    rows = pa.concat_tables(tables)
    found = find_bounds(source, rows) if linking_columns(source) else _repeats(rows, str(source.id))
    starts = found[SEQUENCE].to_numpy().searchsorted([table[SEQUENCE][0].as_py() for table in tables])
    sizes = np.zeros(split_count, np.int64)
    sizes[[number for number, _ in parts]] = np.diff(starts, append=len(found))
    return TaskResult((context.store.put(group, found, sizes.tolist()),))


def _repeats(rows: pa.Table, id: str) -> pa.Table:
    """The rows whose id came earlier. The event log drops them at ingest, but a `path=` source has them."""
    rows = rows.drop_null().combine_chunks()
    is_repeat = np.ones(len(rows), np.bool_)
    if len(rows):
        is_repeat[np.unique(rows[id].chunk(0).dictionary_encode().indices.to_numpy(), return_index=True)[1]] = False
    return rows.select([SEQUENCE]).filter(is_repeat)
