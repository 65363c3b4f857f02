"""Plans a backfill: checks its input, decides what it keeps of an earlier run, and lays out its work."""

import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import NamedTuple

from fulmen.errors import DefinitionError, InputError, listed
from fulmen.jobs.backfill.cluster import wants_ray
from fulmen.jobs.backfill.inputs import (
    Blocks,
    InputSummary,
    RowStream,
    cut_into_blocks,
    forget_input,
    read_input,
    stream_rows,
)
from fulmen.jobs.backfill.job import BackfillJob, StageInput, work_of
from fulmen.jobs.backfill.manifest import BackfillManifest, Fingerprint, Made
from fulmen.jobs.backfill.options import BackfillOptions, BackfillReport, FeatureSelection
from fulmen.jobs.backfill.output import Column, Destination, schema_of
from fulmen.jobs.backfill.scheduler import TaskContext
from fulmen.jobs.backfill.shuffle import MemoryBudget, ShuffleStore, private_shelf
from fulmen.jobs.backfill.sources import SourceSnapshot, is_as_good, pin_again, pin_source
from fulmen.jobs.backfill.stages import RecordLayout, Stage, Stages, cut_into_stages, digest_of, is_field
from fulmen.jobs.backfill.tasks import StageEvents
from fulmen.operators.node import Node
from fulmen.operators.streams import AFTER, ALL_HISTORY, LOOKUP, parts_of
from fulmen.operators.types import DType
from fulmen.planner.config import Needs, needs_of
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.runtime.fs import Location
from fulmen.platform.scratch import private_folder, recorded, scratch_of
from fulmen.platform.settings import Settings

# Decides which state of each source a run reads, and so what it can keep of an earlier run's work.
#
# Unless a run is repeated, its values are always those of the log as it stands. An earlier state is kept only if
# nothing that these rows could see has changed since.

_ATTEMPTS = "attempts"


@dataclass(frozen=True)
class _EarlierRun:
    position: int
    pins: dict[str, SourceSnapshot]


@dataclass(frozen=True)
class _EarlierRuns:
    """The runs for one output that have not finished."""

    oldest_first: tuple[_EarlierRun, ...]


def refuse_other_job(
    destination: Destination, earlier: BackfillManifest, rows: Fingerprint, names: Sequence[str]
) -> None:
    if earlier.rows and (difference := rows.difference(earlier.rows)):
        raise destination.refusal(difference)
    if lost := sorted(earlier.features.keys() - set(names)):
        raise destination.refusal(f"it has features that are not asked for now ({listed(lost)})")


def refuse_other_rows(repeated: BackfillManifest, rows: Fingerprint) -> None:
    if repeated.rows and (difference := rows.difference(repeated.rows)):
        raise InputError(f"These are not the rows of the run that is to be repeated: {difference}.")


def pin_sources(
    settings: Settings, log: EventLog, selection: FeatureSelection, needs: Needs, position: int
) -> dict[str, SourceSnapshot]:
    columns: dict[str, dict[str, DType]] = {}
    for index, own in needs.lookups.items():
        if index.source in selection.sources:
            columns.setdefault(index.source, {}).update(own)
    if selection.repeated is not None:
        old = selection.repeated.sources
        return {
            name: pin_again(old.get(name, SourceSnapshot()), selection.sources[name], log, settings.root)
            for name in columns
        }
    return {
        name: pin_source(selection.sources[name], own, log, position, settings.root) for name, own in columns.items()
    }


def prefer_earlier(
    pins: Mapping[str, SourceSnapshot],
    position: int,
    destination: Destination,
    earlier: BackfillManifest | None,
    log: EventLog,
    selection: FeatureSelection,
    latest: int,
) -> tuple[dict[str, SourceSnapshot], list[str]]:
    """`latest` is the time of the latest row. Also returns what the user should know."""
    attempts = (destination.work.recall(_ATTEMPTS, _EarlierRuns) or _EarlierRuns(())).oldest_first
    known = [earlier.sources if earlier else {}, *(attempt.pins for attempt in attempts)]
    ahead = dict.fromkeys(pins, 0)
    for stream in (parts_of(node) for node in selection.nodes if node.op is AFTER):
        source = stream.lookup.params["source"]
        ahead[source] = max(ahead.get(source, 0), -stream.newest)
    chosen, notes = dict(pins), []
    for name, pin in pins.items():
        for old in dict.fromkeys(one[name] for one in known if name in one):
            if is_as_good(old, pin, selection.sources[name], log, latest + ahead[name], looks_ahead=ahead[name] > 0):
                chosen[name] = old
                break
        else:
            if attempts and name in attempts[-1].pins:
                notes.append(
                    f"The events of {name} have changed since the unfinished run, which read log position "
                    f"{attempts[-1].position:,}, so they were read again, at {position:,}."
                )
    destination.work.note(_ATTEMPTS, _EarlierRuns((*attempts, _EarlierRun(position, chosen))))
    return chosen, notes


def was_planned_here(destination: Destination) -> bool:
    return destination.work.recall(_ATTEMPTS, _EarlierRuns) is not None


def columns_to_keep(
    earlier: BackfillManifest, pins: Mapping[str, SourceSnapshot], selection: FeatureSelection
) -> set[str]:
    stale: set[str] = set()
    for node in selection.nodes:
        source = node.params["source"] if node.op is LOOKUP else None
        if (source and earlier.sources.get(source) != pins.get(source)) or any(one.id in stale for one in node.inputs):
            stale.add(node.id)
    return {
        name
        for name, node in selection.outputs.items()
        if (made := earlier.features.get(name)) and made.id == node.id and not made.not_ready and node.id not in stale
    }


# The checks that come before any work. Nothing is written beside the output until all have passed.

_BATCHES_IN_A_TASK = 8


@dataclass(frozen=True)
class Checked:
    given: InputSummary
    position: int
    pins: dict[str, SourceSnapshot]
    destination: Destination | None
    #: Of the result that is at the destination, unless that is to be overwritten.
    earlier: BackfillManifest | None
    rejected_rows: int
    notes: list[str]


def check(
    settings: Settings,
    log: EventLog,
    selection: FeatureSelection,
    rows: object,
    options: BackfillOptions,
    shelf: ShuffleStore,
) -> Checked:
    """Reads the rows onto the shelf."""
    position, needs = _position(log, selection, options), needs_of(selection.nodes)
    destination = earlier = None
    if options.out is not None:
        read = [selection.sources[index.source] for index in needs.lookups if index.source in selection.sources]
        destination = Destination.of(options.out, settings, [source.path for source in read if source.path])
        earlier = None if options.overwrite else destination.earlier()
    stream, given = _read(rows, selection, options, destination, shelf, MemoryBudget.of(settings))
    if destination and earlier and given.fingerprint:
        refuse_other_job(destination, earlier, given.fingerprint, list(selection.outputs))
    pins = pin_sources(settings, log, selection, needs, position)
    return Checked(given, position, pins, destination, earlier, stream.rejected, stream.notes)


def _position(log: EventLog, selection: FeatureSelection, options: BackfillOptions) -> int:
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
    selection: FeatureSelection,
    options: BackfillOptions,
    destination: Destination | None,
    shelf: ShuffleStore,
    budget: MemoryBudget,
) -> tuple[RowStream, InputSummary]:
    repeated = selection.repeated
    time = repeated.rows.time if repeated and repeated.rows else options.time
    if not isinstance(time, str):
        raise InputError(f"time= names the column that holds each row's time. It cannot be {type(time).__name__}.")
    fields = [node for node in selection.nodes if is_field(node)]
    types = {node.params["name"]: node.type for node in fields}
    if other := next((node for node in fields if node.type is not types[node.params["name"]]), None):
        name = other.params["name"]
        raise DefinitionError(
            f'Some of these features read the field "{name}" as {other.type}, and some as {types[name]}.'
        )
    if types.get(time, DType.DATETIME) is not DType.DATETIME:
        raise InputError(
            f'The column "{time}" cannot be the time of each row, since features read it as {types[time]}. '
            "Give the rows a copy of it under another name, and use that as the time."
        )
    batch_bytes = budget.task_bytes // _BATCHES_IN_A_TASK
    stream = stream_rows(rows, time, types, options.reading, batch_bytes, rejects=options.rejects)
    _refuse_clashes(selection.outputs, stream.schema.names)
    if destination:
        destination.refuse_unwritable(stream.schema)
    given = read_input(stream, time, fields, shelf, options.progress, fingerprinted=bool(destination or repeated))
    if repeated and given.fingerprint:
        refuse_other_rows(repeated, given.fingerprint)
    return stream, given


def _refuse_clashes(outputs: Mapping[str, Node], columns: Sequence[str]) -> None:
    named = [(name, outputs[name]) for name in columns if name in outputs]
    if clashes := [f'"{name}"' for name, node in named if not (is_field(node) and node.params["name"] == name)]:
        raise InputError(
            f"The rows have a column with the name of a feature: {listed(clashes)}. "
            "Rename or drop the column, or leave the feature out."
        )


# Lays a backfill out as a job: what it keeps, its stages, where it runs, and its rows in blocks.


class Planned(NamedTuple):
    job: BackfillJob
    site: TaskContext
    #: This process's own. It is the site's shelf too, unless the run can resume or uses Ray.
    private: ShuffleStore


@contextmanager
def planned(
    settings: Settings, log: EventLog, selection: FeatureSelection, rows: object, options: BackfillOptions
) -> Iterator[Planned]:
    budget, outputs = MemoryBudget.of(settings), selection.outputs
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
        site = stack.enter_context(closing(TaskContext(settings, budget, shelf, log)))
        readings = [
            StageInput.plan(site, events, pins[events.source.name], own)
            if events
            else StageInput(None, SourceSnapshot())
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
        job = BackfillJob(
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
            manifest=BackfillManifest(checked.position, given.fingerprint, made, pins),
            report=report,
        )
        yield Planned(job, site, private)


def _taking_over(
    checked: Checked, destination: Destination, log: EventLog, selection: FeatureSelection
) -> tuple[Checked, set[str]]:
    """With the pins of earlier runs, where they are as good. Also the columns that are kept."""
    earlier, position = checked.earlier, checked.position
    pins, notes = prefer_earlier(checked.pins, position, destination, earlier, log, selection, checked.given.latest)
    kept = columns_to_keep(earlier, pins, selection) if earlier else set()
    if earlier and (again := [name for name in earlier.features if name not in kept]):
        notes.append(
            f"Computed again at log position {position:,} (it was {earlier.position:,}), since their definition or "
            f"their events have changed, or they were not ready: {listed(again)}."
        )
    return replace(checked, pins=pins, notes=[*checked.notes, *notes]), kept


def _row_bytes(given: InputSummary, selection: FeatureSelection, stages: Stages) -> int:
    carried = sum(stage.before.form.nbytes + stage.sweep.form.nbytes for stage in stages.in_order)
    return given.own_bytes // max(1, given.count) + max(
        RecordLayout.of(list(selection.outputs.values())).nbytes, carried
    )


def _events_of(
    stage: Stage, settings: Settings, selection: FeatureSelection, given: InputSummary
) -> StageEvents | None:
    source = selection.sources.get(stage.index.source)
    if source is None:
        return None
    program = stage.sweep.program
    back, ahead = program.reach[stage.index]
    since = None if back >= ALL_HISTORY else given.earliest - back
    place = None if source.path is None else Location.of(source.path, settings.root)
    return StageEvents(source, place, program.needs.lookups[stage.index], since, given.latest + ahead)


def _shelf_for(
    stack: ExitStack, settings: Settings, destination: Destination | None, on_ray: bool, sources: Collection[str]
) -> ShuffleStore | None:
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
        return ShuffleStore(folder, lasts=True)
    if not on_ray:
        return None
    if shared is None:
        return ShuffleStore(Location(str(stack.enter_context(private_folder(scratch_of(settings))))))
    folder = shared / f"backfill-{uuid.uuid4().hex}"
    stack.enter_context(recorded(settings, folder, sources))
    stack.callback(folder.remove_folder)
    return ShuffleStore(folder)


def _blocks(given: InputSummary, size: int, private: ShuffleStore, shelf: ShuffleStore) -> Blocks:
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
