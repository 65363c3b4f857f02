"""Lays a backfill out as a job: what it keeps, its stages, where it runs, and its rows in blocks."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

from fulmen.errors import listed
from fulmen.jobs.backfill.checking import Checked, check
from fulmen.jobs.backfill.cluster.access import wants_ray
from fulmen.jobs.backfill.job import Job
from fulmen.jobs.backfill.options import BackfillReport, Options, Selection
from fulmen.jobs.backfill.output import reuse
from fulmen.jobs.backfill.output.assembly import Column, schema_of
from fulmen.jobs.backfill.output.destination import Destination
from fulmen.jobs.backfill.output.manifest import Made, Manifest
from fulmen.jobs.backfill.rows.blocks import Blocks, Input, cut_into_blocks, forget_input
from fulmen.jobs.backfill.sources.events import Events
from fulmen.jobs.backfill.sources.pins import Pin
from fulmen.jobs.backfill.space.budget import Budget
from fulmen.jobs.backfill.space.private_shelf import private_shelf
from fulmen.jobs.backfill.space.shelf import Shelf
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps.graphs import digest_of
from fulmen.jobs.backfill.sweeps.records import Form
from fulmen.jobs.backfill.sweeps.stages import Stage, Stages, cut_into_stages
from fulmen.jobs.backfill.sweeps.sweeping import Reading, work_of
from fulmen.operators.streams import ALL_HISTORY
from fulmen.platform.eventlog import EventLog
from fulmen.platform.locations import Location
from fulmen.platform.scratch import private_folder, scratch_of
from fulmen.platform.settings import Settings
from fulmen.platform.unfinished import recorded


class Planned(NamedTuple):
    job: Job
    site: Site
    #: This process's own. It is the site's shelf too, unless the run can resume or uses Ray.
    private: Shelf


@contextmanager
def planned(
    settings: Settings, log: EventLog, selection: Selection, rows: object, options: Options
) -> Iterator[Planned]:
    budget, outputs = Budget.of(settings), selection.outputs
    with ExitStack() as stack:
        private = stack.enter_context(private_shelf(scratch_of(settings), budget.shelf_bytes))
        checked, kept = check(settings, log, selection, rows, options, private), set[str]()
        if checked.destination:
            stack.enter_context(checked.destination.claimed())
            checked, kept = _taking_over(checked, checked.destination, log, selection)
        given, pins = checked.given, checked.pins

        columns = [Column(name, node.id, node.type) for name, node in outputs.items() if name not in kept]
        stages = cut_into_stages([outputs[column.name] for column in columns] if given.count else [])
        read = [_events_of(stage, settings, selection, given) for stage in stages.in_order]
        runs = [events.runs(pins[events.source.name], log) if events else [] for events in read]
        work = work_of(sum(run.rows for own in runs for run in own), given.count * len(columns))
        on_ray = bool(columns and given.count) and wants_ray(settings, options.ray, work)

        shelf = _shelf_for(stack, settings, checked.destination, on_ray, pins) or private
        site = stack.enter_context(closing(Site(settings, budget, shelf, log)))
        readings = [
            Reading.plan(site, events, pins[events.source.name], own) if events else Reading(None, Pin())
            for events, own in zip(read, runs, strict=True)
        ]
        schema = schema_of(given.schema, {name: node.type for name, node in outputs.items()})
        made = {name: Made(selection.versions.get(name), node.id) for name, node in outputs.items()}
        report = BackfillReport(
            out=None if checked.destination is None else str(checked.destination.place),
            rows=given.count,
            columns=schema.names,
            position=checked.position,
            computed=[column.name for column in columns],
            kept=[name for name in outputs if name in kept],
            not_ready={},
            on_ray=on_ray,
            rejected_rows=checked.rejected_rows,
            notes=checked.notes,
        )
        job = Job(
            columns=columns,
            stages=stages,
            readings=readings,
            blocks=_blocks(given, budget.block_rows(given.count, _row_bytes(given, selection, stages)), private, shelf),
            fields=given.form,
            schema=schema,
            own_columns=given.schema.names,
            strict=options.strict,
            destination=checked.destination,
            earlier_id=checked.earlier.id if checked.earlier else "",
            manifest=Manifest(checked.position, given.fingerprint, made, pins),
            report=report,
        )
        yield Planned(job, site, private)


def _taking_over(
    checked: Checked, destination: Destination, log: EventLog, selection: Selection
) -> tuple[Checked, set[str]]:
    """With the pins of earlier runs, where they are as good. Also the columns that are kept."""
    earlier, position = checked.earlier, checked.position
    pins, notes = reuse.prefer_earlier(
        checked.pins, position, destination, earlier, log, selection, checked.given.latest
    )
    kept = reuse.columns_to_keep(earlier, pins, selection) if earlier else set()
    if earlier and (again := [name for name in earlier.features if name not in kept]):
        notes.append(
            f"Computed again at log position {position:,} (it was {earlier.position:,}), since their definition or "
            f"their events have changed, or they were not ready: {listed(again)}."
        )
    return replace(checked, pins=pins, notes=[*checked.notes, *notes]), kept


def _row_bytes(given: Input, selection: Selection, stages: Stages) -> int:
    carried = sum(stage.before.form.nbytes + stage.sweep.form.nbytes for stage in stages.in_order)
    return given.own_bytes // max(1, given.count) + max(Form.of(list(selection.outputs.values())).nbytes, carried)


def _events_of(stage: Stage, settings: Settings, selection: Selection, given: Input) -> Events | None:
    source = selection.sources.get(stage.index.source)
    if source is None:
        return None
    program = stage.sweep.program
    back, ahead = program.reach[stage.index]
    since = None if back >= ALL_HISTORY else given.earliest - back
    place = None if source.path is None else Location.of(source.path, settings.root)
    return Events(source, place, program.needs.lookups[stage.index], since, given.latest + ahead)


def _shelf_for(
    stack: ExitStack, settings: Settings, destination: Destination | None, on_ray: bool, sources: Collection[str]
) -> Shelf | None:
    """None if the private one will do."""
    shared = None
    if settings.scratch_url is not None:
        shared = Location.of(settings.scratch_url, settings.root)
    elif on_ray and settings.log_url is not None:
        shared = Location.of(settings.log_url, settings.root) / "scratch"
    if destination:
        folder = shared / f"backfill-{digest_of(str(destination.place))}" if shared else destination.work.folder
        for one in {folder, destination.work.folder}:
            stack.enter_context(recorded(settings, one, sources))
        return Shelf(folder, lasts=True)
    if not on_ray:
        return None
    if shared is None:
        return Shelf(Location(str(stack.enter_context(private_folder(scratch_of(settings))))))
    folder = shared / f"backfill-{uuid.uuid4().hex}"
    stack.enter_context(recorded(settings, folder, sources))
    stack.callback(folder.remove_folder)
    return Shelf(folder)


def _blocks(given: Input, size: int, private: Shelf, shelf: Shelf) -> Blocks:
    # All later work is named after the blocks, so none is taken over from another Fulmen, whose records may differ.
    schema = given.schema.serialize().to_pybytes().hex()
    name = f"rows-{digest_of(version('fulmen'), given.fingerprint, schema, given.form, size)}"
    blocks = shelf.recall(name, Blocks) if shelf.lasts else None
    if blocks is None:
        blocks = cut_into_blocks(given, size, private, shelf, name)
        if shelf.lasts:
            shelf.note(name, blocks)
    forget_input(private)
    return blocks
