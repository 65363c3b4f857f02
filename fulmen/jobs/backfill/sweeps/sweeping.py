"""Sees one stage through: rows and events are divided by key, and each partition is swept in time order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fulmen.jobs.backfill.reader import Facts, unregistered
from fulmen.jobs.backfill.rows.blocks import Blocks
from fulmen.jobs.backfill.sources.events import Events, Share, share_out
from fulmen.jobs.backfill.sources.pins import Pin
from fulmen.jobs.backfill.sources.repeats import without_repeats
from fulmen.jobs.backfill.space.shelf import Part, Piece, by_section
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps import tasks
from fulmen.jobs.backfill.sweeps.graphs import digest_of
from fulmen.jobs.backfill.sweeps.partitions import Division, Items, divide, stride_for
from fulmen.jobs.backfill.sweeps.receipts import Receipt, together
from fulmen.jobs.backfill.sweeps.stages import Stage
from fulmen.jobs.backfill.sweeps.tasks import Carried, Sweep
from fulmen.jobs.backfill.sweeps.workers import Call, Foreman

#: With no more rows than this, their keys are listed, and the events of all others are dropped as they are read.
_MOST_ROWS_LISTED = 1 << 16
#: What a value and an event cost, roughly, in the same unit. They decide only what progress shows, and where it runs.
_WORK_OF_A_VALUE = 1
_WORK_OF_AN_EVENT = 10
_SHARE_OF_READING = 0.4


@dataclass(frozen=True)
class Reading:
    """How one stage reads its events."""

    #: None if the source is not registered.
    events: Events | None
    pin: Pin
    shares: tuple[Share, ...] = ()
    event_bytes: int = 1

    @staticmethod
    def plan(site: Site, events: Events, pin: Pin, runs: Sequence[Share]) -> "Reading":
        name = f"shares-{digest_of(events, pin, site.budget)}"
        # Kept, since a compaction would change the shares, and with them the names of all that is finished.
        if (known := site.shelf.recall(name, _Shares) if site.shelf.lasts else None) is None:
            event_bytes = events.bytes_of_one(site, runs)
            size = site.budget.partition_events(sum(run.rows for run in runs), event_bytes)
            known = _Shares(share_out(runs, size), event_bytes)
            if site.shelf.lasts:
                site.shelf.note(name, known)
        return Reading(events, pin, *known)

    @property
    def count(self) -> int:
        return sum(share.rows for share in self.shares)


class _Shares(NamedTuple):
    shares: tuple[Share, ...]
    event_bytes: int


def work_of(events: int, values: int) -> int:
    return events * _WORK_OF_AN_EVENT + values * _WORK_OF_A_VALUE


class StageRun:
    def __init__(self, foreman: Foreman, stage: Stage, reading: Reading, blocks: Blocks) -> None:
        self._foreman, self._stage, self._reading, self._blocks = foreman, stage, reading, blocks
        self._shelf, budget = foreman.site.shelf, foreman.site.budget
        self._most_rows = budget.partition_rows(blocks.count, stage.before.form.nbytes + stage.sweep.form.nbytes)
        self._most_events = budget.partition_events(reading.count, reading.event_bytes)
        self._reading_work = work_of(reading.count, 0) * _SHARE_OF_READING
        self._work = work_of(reading.count, blocks.count * len(stage.sweep.outputs))

    def run(self, inputs: Sequence[Sequence[Carried]]) -> Receipt:
        """`inputs` is by block. Each piece of the receipt has a section for each block."""
        foreman, stage = self._foreman, self._stage
        parts = [[carried.parts for carried in block] for block in inputs]
        group = f"stage-{digest_of(stage.id, self._reading, self._blocks, parts, foreman.site.budget)}"
        foreman.meter.begin(f"{stage.index.source} by {', '.join(stage.index.key) or 'all'}")
        if done := foreman.recall(f"{group}/done"):
            foreman.meter.advance(self._work, was_done=True)
            return done
        before = foreman.tasks_run + foreman.tasks_reused
        calls = self._divide(passing := f"{group}/passing", inputs)
        done = together(foreman.run(f"{group}/values", calls, self._work - self._reading_work))
        foreman.note(f"{group}/done", replace(done, tasks=foreman.tasks_run + foreman.tasks_reused - before))
        self._shelf.clear(passing)
        return done

    def _divide(self, group: str, inputs: Sequence[Sequence[Carried]]) -> list[Call]:
        """Returns the sweeps."""
        foreman, stage, events, shares = self._foreman, self._stage, self._reading.events, self._reading.shares
        listed = bool(stage.key) and self._blocks.count <= _MOST_ROWS_LISTED
        options = stage.key, stride_for(self._most_rows), listed
        prepared = foreman.run(group, [Call(tasks.prepare_block, (stage.before, one, *options)) for one in inputs])
        wanted = None
        if listed:
            wanted = foreman.run(group, [Call(_list_keys, ([one.pieces[2] for one in prepared],))])[0].pieces[0]
        if events and events.place and events.source.id and shares:
            shares = tuple(without_repeats(foreman, group, events, events.source.id, shares))
        reads = [(events, share, stage.index.key, wanted) for share in shares]

        sampled, stride = [], stride_for(self._most_events)
        if self._reading.count > self._most_events:
            sampled = foreman.run(group, [Call(tasks.sample_events, (*read, stride)) for read in reads])
        of_rows, of_events = self._items([one.pieces[1] for one in prepared]), self._items(together(sampled).pieces)
        by_rows, by_events = divide(of_rows, self._most_rows, of_events, self._most_events)

        calls = [Call(tasks.route_events, (*read, by_events), read[1].rows) for read in reads]
        calls += [Call(tasks.route_rows, (stage.before.form, one.pieces[0], by_rows)) for one in prepared]
        routed = foreman.run(group, calls, self._reading_work)
        rows = by_section(together(routed[len(reads) :]).pieces, by_rows.count)
        own_events = by_section(together(routed[: len(reads)]).pieces, by_events.count)
        return self._sweeps(group, by_rows, rows, by_events, own_events)

    def _items(self, samples: Sequence[Piece]) -> Items:
        return Items.of([table for piece in samples for table in self._shelf.whole(piece)])

    def _sweeps(
        self, group: str, by_rows: Division, rows: list[list[Part]], by_events: Division, events: list[list[Part]]
    ) -> list[Call]:
        stage, pin = self._stage, self._reading.pin
        facts = Facts(pin.purged_before, pin.newest) if self._reading.events else unregistered(stage.index.source)
        sweep = Sweep(stage.sweep, stage.index, facts, stage.before.form, self._blocks.size, len(self._blocks.own))
        asked = [key for key in range(len(by_rows.hot)) if any(rows[one] for one in by_rows.stretches_of(key))]
        filled = [one for key in asked for one in by_events.stretches_of(key) if events[one]]
        ordered = self._foreman.run(group, [Call(tasks.order_stretch, (stage.index.key, events[n])) for n in filled])
        stretches = {
            one: receipt.pieces for one, receipt in zip(filled, ordered, strict=True) if any(receipt.pieces[0].rows)
        }

        def call(task: Callable[..., Receipt], own: list[Part], *more: object) -> Call:
            return Call(task, (sweep, own, *more), sum(part.rows for part in own))

        calls, most = [], self._foreman.site.budget.most_events(self._reading.event_bytes)
        for key in asked:
            history = [stretches[one] for one in by_events.stretches_of(key) if one in stretches]
            # The latest rows have the longest history behind them, so they start first.
            for own in filter(None, (rows[one] for one in reversed(by_rows.stretches_of(key)))):
                calls.append(
                    call(tasks.sweep_hot_key, own, history, most) if history else call(tasks.sweep_partition, own, [])
                )
        return calls + [call(tasks.sweep_partition, rows[one], events[one]) for one in range(by_rows.cold) if rows[one]]


def _list_keys(site: Site, group: str, pieces: Sequence[Piece]) -> Receipt:
    hashes = np.concatenate([site.shelf.whole(piece)[0]["hashes"].to_numpy() for piece in pieces])
    return Receipt((site.shelf.put(group, pa.table({"hashes": np.unique(hashes)})),))
