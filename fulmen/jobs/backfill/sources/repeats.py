"""Finds the rows of a `path=` source whose ID came earlier. The event log drops those at ingest; files cannot."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.sources.events import Events, Share
from fulmen.jobs.backfill.space.shelf import Part, by_section
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps.partitions import Division, Items, hash_columns, order_by
from fulmen.jobs.backfill.sweeps.receipts import Receipt, together
from fulmen.jobs.backfill.sweeps.workers import Call, Foreman
from fulmen.planner.chunks import SEQUENCE


def without_repeats(foreman: Foreman, group: str, events: Events, id: str, shares: Sequence[Share]) -> list[Share]:
    ids = replace(events, columns={id: events.source.columns[id]}, since=None, until=None)
    count = len(shares)
    routed = foreman.run(group, [Call(_route_ids, (ids, share, number, count)) for number, share in enumerate(shares)])
    partitions = by_section(together(routed).pieces, count)
    found = foreman.run(group, [Call(_find_repeats, (parts, count)) for parts in partitions if parts])
    by_share = by_section(together(found).pieces, count)
    return [replace(share, repeats=tuple(parts)) for share, parts in zip(shares, by_share, strict=True)]


def _route_ids(site: Site, group: str, events: Events, share: Share, number: int, count: int) -> Receipt:
    (id,) = events.columns
    tables = [table.select([id, SEQUENCE]).drop_null() for table in events.scan(site, share)]
    if not sum(map(len, tables)):
        return Receipt()
    table = pa.concat_tables(tables).rename_columns(["id", SEQUENCE])
    sequences = table[SEQUENCE].to_numpy()
    items = Items(hash_columns([table["id"]], sequences), sequences, sequences)
    order, sizes = order_by(Division(count).assign(items), count)
    table = table.take(order).append_column("share", pa.array(np.full(len(table), number)))
    return Receipt((site.shelf.put(group, table, sizes.tolist()),))


def _find_repeats(site: Site, group: str, parts: Sequence[Part], count: int) -> Receipt:
    """The parts are in sequence order. The piece has a section for each share."""
    table = pa.concat_tables(map(site.shelf.get, parts)).combine_chunks()
    codes = table["id"].chunk(0).dictionary_encode().indices.to_numpy()
    is_repeat = np.ones(len(codes), np.bool_)
    is_repeat[np.unique(codes, return_index=True)[1]] = False
    repeats = table.filter(is_repeat)
    sizes = np.bincount(repeats["share"].to_numpy(), minlength=count)
    return Receipt((site.shelf.put(group, repeats.select([SEQUENCE]), sizes.tolist()),))
