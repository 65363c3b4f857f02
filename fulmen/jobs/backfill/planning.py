"""All that comes before the work: the rows are read and checked, and the job is laid out on a shelf."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

from fulmen.errors import DefinitionError, InputError
from fulmen.jobs.backfill.blocks import Blocks, Input, cut_into_blocks, forget_input, read_input
from fulmen.jobs.backfill.cluster.access import wants_ray
from fulmen.jobs.backfill.job import Job, listed
from fulmen.jobs.backfill.options import BackfillReport, Options, Selection
from fulmen.jobs.backfill.output import reuse
from fulmen.jobs.backfill.output.assembly import Column, schema_of
from fulmen.jobs.backfill.output.destination import Destination
from fulmen.jobs.backfill.output.manifest import Made, Manifest
from fulmen.jobs.backfill.rows import RowStream, stream_rows
from fulmen.jobs.backfill.sources.events import Events
from fulmen.jobs.backfill.sources.pins import Pin
from fulmen.jobs.backfill.space.budget import Budget
from fulmen.jobs.backfill.space.locations import Location
from fulmen.jobs.backfill.space.scratch import private_shelf, scratch_of
from fulmen.jobs.backfill.space.shelf import Shelf
from fulmen.jobs.backfill.space.site import Site
from fulmen.jobs.backfill.sweeps.graphs import digest_of, is_field
from fulmen.jobs.backfill.sweeps.records import Form
from fulmen.jobs.backfill.sweeps.stages import Stage, cut_into_stages
from fulmen.jobs.backfill.sweeps.sweeping import Reading, work_of
from fulmen.operators.node import Node, in_order
from fulmen.operators.streams import ALL_HISTORY
from fulmen.planner.config import needs_of
from fulmen.platform.eventlog import EventLog
from fulmen.platform.settings import Settings

_BATCHES_IN_A_TASK = 8


@contextmanager
def planned(
    settings: Settings, log: EventLog, selection: Selection, rows: object, options: Options
) -> Iterator[tuple[Job, Site]]:
    """Nothing is written beside the output until every check has passed."""
    budget, outputs, nodes = Budget.of(settings), selection.outputs, in_order(selection.outputs.values())
    position, needs = _position(log, selection, options), needs_of(nodes)
    destination = earlier = None
    if options.out is not None:
        in_place = [source.path for source in selection.sources.values() if source.path]
        destination = Destination.of(options.out, settings, in_place)
        earlier = None if options.overwrite else destination.earlier()
    with ExitStack() as stack:
        private = stack.enter_context(private_shelf(scratch_of(settings), budget.shelf_bytes))
        stream, given = _read(rows, selection, nodes, options, destination, private, budget)
        pins = reuse.pin_sources(settings, log, selection, needs, position)
        kept: list[str] = []
        if destination:
            if earlier and given.fingerprint:
                reuse.refuse_other_job(destination, earlier, given.fingerprint, list(outputs))
            stack.enter_context(destination.claimed())
            pins = reuse.prefer_earlier(pins, destination, earlier, log, selection, nodes, given.latest)
            kept = reuse.columns_to_keep(earlier, pins, selection, nodes) if earlier else []
        known = set(kept)
        columns = [Column(name, node.id, node.type) for name, node in outputs.items() if name not in known]
        stages = cut_into_stages([outputs[column.name] for column in columns] if given.count else [])
        read = [_events_of(stage, settings, selection, given) for stage in stages.in_order]
        runs = [events.runs(pins[events.source.name], log) if events else [] for events in read]
        work = work_of(sum(run.rows for own in runs for run in own), given.count * len(columns))
        on_ray = bool(columns and given.count) and wants_ray(settings, options.ray, work)

        shelf = _shelf_for(stack, settings, destination, on_ray) or private
        site = stack.enter_context(closing(Site(settings, budget, shelf, log)))
        carried = [
            Form.of(list(outputs.values())),
            *(graph.form for one in stages.in_order for graph in (one.before, one.sweep)),
        ]
        row_bytes = given.own_bytes // max(1, given.count) + max(
            carried[0].nbytes, sum(one.nbytes for one in carried[1:])
        )
        blocks = _blocks(given, budget.block_rows(given.count, row_bytes), private, shelf)
        readings = [
            Reading.plan(site, events, pins[events.source.name], own) if events else Reading(None, Pin())
            for events, own in zip(read, runs, strict=True)
        ]
        schema = schema_of(given.schema, {name: node.type for name, node in outputs.items()})
        made = {name: Made(selection.versions.get(name), node.id) for name, node in outputs.items()}
        out, computed = destination and str(destination.place), [column.name for column in columns]
        notes = [*stream.notes, *_recomputed(earlier, computed, position)]
        report = BackfillReport(
            out, given.count, schema.names, position, computed, kept, {}, on_ray, 0, 0, stream.rejected, notes
        )
        manifest, earlier_id = Manifest(position, given.fingerprint, made, pins), earlier.id if earlier else ""
        own_columns = given.schema.names
        yield (
            Job(
                columns,
                stages,
                readings,
                blocks,
                given.form,
                schema,
                own_columns,
                options.strict,
                destination,
                earlier_id,
                manifest,
                report,
            ),
            site,
        )


def _position(log: EventLog, selection: Selection, options: Options) -> int:
    now, asked = log.position(), options.position
    if selection.repeated is not None:
        if asked is not None:
            raise InputError("A run that is repeated has its own position. Leave out one of the two.")
        return selection.repeated.position
    if asked is not None and (type(asked) is not int or not 0 <= asked <= now):
        raise InputError(f"The event log's positions go from 0 to {now}, and {asked!r} is not one.")
    return now if asked is None else asked


def _read(
    rows: object,
    selection: Selection,
    nodes: Sequence[Node],
    options: Options,
    destination: Destination | None,
    shelf: Shelf,
    budget: Budget,
) -> tuple[RowStream, Input]:
    repeated = selection.repeated
    time = repeated.rows.time if repeated and repeated.rows else options.time
    if not isinstance(time, str):
        raise InputError(f"time= names the column that holds each row's time. It cannot be {type(time).__name__}.")
    fields = [node for node in nodes if is_field(node)]
    types = {node.params["name"]: node.type for node in fields}
    if other := next((node for node in fields if node.type is not types[node.params["name"]]), None):
        name = other.params["name"]
        raise DefinitionError(
            f'Some of these features read the field "{name}" as {other.type}, and some as {types[name]}.'
        )
    batch_bytes = budget.task_bytes // _BATCHES_IN_A_TASK
    stream = stream_rows(rows, time, types, options.reading, batch_bytes, rejects=options.rejects)
    _refuse_clashes(selection.outputs, stream.schema.names)
    if destination:
        destination.refuse_unwritable(stream.schema)
    given = read_input(stream, time, fields, shelf, options.progress, fingerprinted=bool(destination or repeated))
    if repeated and given.fingerprint:
        reuse.refuse_other_rows(repeated, given.fingerprint)
    return stream, given


def _refuse_clashes(outputs: Mapping[str, Node], columns: Sequence[str]) -> None:
    named = [(name, outputs[name]) for name in columns if name in outputs]
    if clashes := [f'"{name}"' for name, node in named if not (is_field(node) and node.params["name"] == name)]:
        raise InputError(
            f"The rows have a column with the name of a feature: {listed(clashes)}. "
            "Rename or drop the column, or leave the feature out."
        )


def _events_of(stage: Stage, settings: Settings, selection: Selection, given: Input) -> Events | None:
    source = selection.sources.get(stage.index.source)
    if source is None:
        return None
    program = stage.sweep.program
    back, ahead = program.reach[stage.index]
    since = None if back >= ALL_HISTORY else given.earliest - back
    place = None if source.path is None else Location.of(source.path, settings.root)
    return Events(source, place, program.needs.lookups[stage.index], since, given.latest + ahead)


def _shelf_for(stack: ExitStack, settings: Settings, destination: Destination | None, on_ray: bool) -> Shelf | None:
    """None if the private one will do."""
    shared = None
    if settings.scratch_url is not None:
        shared = Location.of(settings.scratch_url, settings.root)
    elif on_ray and settings.log_url is not None:
        shared = Location.of(settings.log_url, settings.root) / "scratch"
    if destination:
        return (
            Shelf(shared / f"backfill-{digest_of(str(destination.place))}", lasts=True) if shared else destination.work
        )
    if not on_ray:
        return None
    if shared is None:
        return stack.enter_context(private_shelf(scratch_of(settings), 0))
    shelf = Shelf(shared / f"backfill-{uuid.uuid4().hex}")
    stack.callback(shelf.folder.remove_folder)
    return shelf


def _blocks(given: Input, size: int, private: Shelf, shelf: Shelf) -> Blocks:
    name = f"rows-{digest_of(given.fingerprint, given.schema.serialize().to_pybytes().hex(), given.form, size)}"
    blocks = shelf.recall(name, Blocks) if shelf.lasts else None
    if blocks is None:
        blocks = cut_into_blocks(given, size, private, shelf, name)
        if shelf.lasts:
            shelf.note(name, blocks)
    forget_input(private)
    return blocks


def _recomputed(earlier: Manifest | None, computed: Sequence[str], position: int) -> list[str]:
    if not (again := [name for name in computed if earlier and name in earlier.features]) or earlier is None:
        return []
    return [
        f"Computed again at log position {position:,} (it was {earlier.position:,}), since their definition or "
        f"their events have changed, or they were not ready: {listed(again)}."
    ]
