"""The units of work. Each reads from the shelf or from a source, puts pieces in its group, and may run twice."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulmen.jobs.backfill.reader import Chunked, Facts, PartitionReader
from fulmen.jobs.backfill.sources.events import Events, Share
from fulmen.jobs.backfill.space.shelf import Part, Piece
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps.frames import run_graph
from fulmen.jobs.backfill.sweeps.graphs import Graph
from fulmen.jobs.backfill.sweeps.hot import HotReader, put_stretch
from fulmen.jobs.backfill.sweeps.partitions import Division, Items, hash_columns, order_by
from fulmen.jobs.backfill.sweeps.receipts import Receipt, failures_in
from fulmen.jobs.backfill.sweeps.records import AT, HASH, ROW, Form, Lineup, Records
from fulmen.operators.jit import Cells
from fulmen.operators.types import Kind
from fulmen.operators.windows import Aggregate, value_type
from fulmen.planner.chunks import SEQUENCE, TIME
from fulmen.planner.reader import Index, Reader

#: A batch of ordinary keys is smaller than `Program.batch_rows`, so that its frame stays in the processor's cache.
_COLD_BATCH_ROWS = 2047
_COLD_BATCH_SHARE = 8
#: Each merge of two lists or sketches leaves another in the pool until the batch ends.
_BATCH_ROWS_WITH_SKETCHES = 31


class Carried(NamedTuple):
    """What an earlier step computed for one block."""

    form: Form
    parts: Sequence[Part]

    def by_row(self, site: Site) -> Lineup:
        return Lineup.of(self.form, map(site.shelf.get, self.parts)).by_row()


class Sweep(NamedTuple):
    graph: Graph
    by: Index
    facts: Facts
    #: Of the records that rows bring along.
    form: Form
    block_rows: int
    blocks: int


def _items_of(words: Cells) -> Items:
    return Items(words[:, HASH], words[:, AT], words[:, ROW])


def _event_items(events: pa.Table, key: Sequence[str]) -> Items:
    ties = events[SEQUENCE].to_numpy()
    return Items(hash_columns([events[name] for name in key], ties), events[TIME].to_numpy(), ties)


def compute_block(site: Site, group: str, graph: Graph, inputs: Sequence[Carried]) -> Receipt:
    records = run_graph(graph, [one.by_row(site) for one in inputs], site.udfs)
    return Receipt((site.shelf.put(group, records.to_table()),), failures_in(records))


def prepare_block(
    site: Site, group: str, graph: Graph, inputs: Sequence[Carried], key: Sequence[str], stride: int, listed: bool
) -> Receipt:
    """Gives the rows' records, a sample of them and, if `listed`, the hashes of their keys."""
    records = run_graph(graph, [one.by_row(site) for one in inputs], site.udfs, key=key)
    tables = [records.to_table(), _items_of(records.words).sample(stride)]
    if listed:
        tables.append(pa.table({"hashes": np.unique(records.words[:, HASH])}))
    return Receipt(tuple(site.shelf.put(group, table) for table in tables), failures_in(records))


def route_rows(site: Site, group: str, form: Form, piece: Piece, division: Division) -> Receipt:
    (table,) = site.shelf.whole(piece)
    records = Records.from_table(form, table)
    order, sizes = order_by(division.assign(_items_of(records.words)), division.count)
    return Receipt((site.shelf.put(group, records.take(order).to_table(), sizes.tolist()),))


def _wanted_events(
    site: Site, events: Events, share: Share, key: Sequence[str], wanted: Piece | None, most_bytes: int
) -> Iterator[tuple[pa.Table, Items]]:
    """Tables of about so many bytes, with only the keys whose hashes are `wanted`, if those are given."""
    hashes = wanted and site.shelf.whole(wanted)[0]["hashes"].chunk(0)
    for table in _gathered(events.scan(site, share), most_bytes):
        items = _event_items(table, key)
        if hashes is not None:
            kept = np.flatnonzero(pc.is_in(items.hashes, hashes).to_numpy(zero_copy_only=False))
            if len(kept) < len(table):
                table, items = table.take(kept), Items(*(values[kept] for values in items))
        yield table, items


def _gathered(tables: Iterable[pa.Table], most_bytes: int) -> Iterator[pa.Table]:
    waiting, size = [], 0
    for table in tables:
        waiting.append(table)
        if (size := size + table.nbytes) >= most_bytes:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def sample_events(
    site: Site, group: str, events: Events, share: Share, key: Sequence[str], wanted: Piece | None, stride: int
) -> Receipt:
    samples = [items.sample(stride) for _, items in _wanted_events(site, events.only(key), share, key, wanted, 0)]
    return Receipt((site.shelf.put(group, pa.concat_tables(samples)),) if samples else ())


def route_events(
    site: Site, group: str, events: Events, share: Share, key: Sequence[str], wanted: Piece | None, division: Division
) -> Receipt:
    pieces = []
    for table, items in _wanted_events(site, events, share, key, wanted, site.budget.task_bytes // 8):
        order, sizes = order_by(division.assign(items), division.count)
        pieces.append(site.shelf.put(group, table if sizes.max() == len(table) else table.take(order), sizes.tolist()))
    return Receipt(tuple(pieces))


def order_stretch(site: Site, group: str, key: Sequence[str], events: Sequence[Part]) -> Receipt:
    return Receipt(put_stretch(site.shelf, group, Chunked.of([site.shelf.take(part) for part in events], key)))


def sweep_partition(site: Site, group: str, sweep: Sweep, rows: Sequence[Part], events: Sequence[Part]) -> Receipt:
    reader = PartitionReader(Chunked.of([site.shelf.take(part) for part in events], sweep.by.key), sweep.facts)
    lineup = _in_key_order(site, sweep, rows)
    size = min(_COLD_BATCH_ROWS, sweep.graph.program.batch_rows // _COLD_BATCH_SHARE | 1)
    return _sweep(site, group, sweep, lineup, reader, [*range(0, len(lineup), size), len(lineup)])


def sweep_hot_key(
    site: Site, group: str, sweep: Sweep, rows: Sequence[Part], stretches: Sequence[Sequence[Piece]], most_events: int
) -> Receipt:
    reader, lineup = HotReader(site, stretches, sweep.facts, most_events), _in_key_order(site, sweep, rows)
    size = sweep.graph.program.batch_rows
    if reader.is_too_long and _merges_sketches(sweep.graph):
        size = min(size, _BATCH_ROWS_WITH_SKETCHES)
    receipt = _sweep(site, group, sweep, lineup, reader, reader.batches(lineup.headers[:, AT], size))
    if reader.most_held <= 2 * most_events:
        return receipt
    warning = (
        f"A key of {sweep.by.source} has windows that hold more events than backfill_megabytes leaves room for, "
        "under an aggregate or a condition that needs them all at once. The backfill took more memory."
    )
    return Receipt(receipt.pieces, receipt.failures, (warning,))


def _merges_sketches(graph: Graph) -> bool:
    kinds = {(node.op, value_type(node), node.type) for node in graph.nodes if isinstance(node.op, Aggregate)}
    return any(
        (summary := op.build_summary(given)) and summary.pooled and (gives is not given or gives.kind is not Kind.PLAIN)
        for op, given, gives in kinds
    )


def _in_key_order(site: Site, sweep: Sweep, rows: Sequence[Part]) -> Lineup:
    lineup = Lineup.of(sweep.form, map(site.shelf.take, rows))
    return lineup[np.lexsort((lineup.headers[:, AT], lineup.headers[:, HASH]))]


def _sweep(site: Site, group: str, sweep: Sweep, rows: Lineup, reader: Reader, bounds: Sequence[int]) -> Receipt:
    """The piece has a section for each block."""
    order, sizes = order_by(rows.headers[:, ROW] // sweep.block_rows, sweep.blocks)
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    records = run_graph(sweep.graph, [rows], site.udfs, reader=reader, bounds=bounds, positions=positions)
    return Receipt((site.shelf.put(group, records.to_table(), sizes.tolist()),), failures_in(records))
