"""The plan step: checks the input, takes a snapshot of each source, and lays the work out as a `BackfillJob`.

Nothing is written beside the output until every check has passed. Unless a run is repeated, its values are those of
the log as it stands, so an earlier run's work is reused only if nothing that the rows can see has changed.
"""

import hashlib
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import NamedTuple

import pyarrow as pa

from fulmen.errors import DefinitionError, InputError, listed
from fulmen.jobs.backfill.inputs import (
    Blocks,
    InputSummary,
    RowStream,
    discard_input,
    read_input,
    split_into_blocks,
    stream_rows,
)
from fulmen.jobs.backfill.manifest import BackfillManifest, Fingerprint, ManifestFeature, ManifestScore
from fulmen.jobs.backfill.options import BackfillOptions, BackfillReport, FeatureSelection
from fulmen.jobs.backfill.output import Destination, FeatureColumn, OutputPlan
from fulmen.jobs.backfill.records import RECORD_FORMAT, RecordLayout
from fulmen.jobs.backfill.scheduler import TaskContext, TaskContextSpec, wants_ray
from fulmen.jobs.backfill.shuffle import MemoryBudget, ShuffleStore, private_store
from fulmen.jobs.backfill.sources import (
    InputSplit,
    SourceSnapshot,
    StageEvents,
    StageInput,
    gives_same_values,
    make_splits,
    snapshot_for_repeat,
    snapshot_source,
)
from fulmen.jobs.backfill.stage_run import work_of
from fulmen.jobs.backfill.stages import Stage, Stages, digest_of, split_into_stages
from fulmen.operators.node import Node, is_field
from fulmen.operators.streams import AFTER, ALL_HISTORY, LOOKUP, parts_of
from fulmen.operators.types import DType
from fulmen.planner.arrow import arrow_type
from fulmen.planner.config import Needs, needs_of
from fulmen.planner.reader import Index
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.runtime.fs import Location
from fulmen.platform.scratch import private_folder, recorded, scratch_of
from fulmen.platform.settings import Settings

#: The checkpoint that lists the unfinished runs for one output.
_ATTEMPTS = "attempts"
#: The input is read in batches of this fraction of a task's memory.
_BATCHES_IN_A_TASK = 8


@dataclass(frozen=True)
class BackfillJob:
    """All that is needed to carry a backfill out. It pickles, so another process can do that."""

    blocks: Blocks
    #: The layout of the blocks' records of request fields.
    fields: RecordLayout
    stages: Stages
    #: For each stage, the events of each index that it looks up or joins.
    stage_inputs: Sequence[Mapping[Index, StageInput]]
    output: OutputPlan
    #: It does not yet have what only the run can tell.
    report: BackfillReport


class PlannedBackfill(NamedTuple):
    job: BackfillJob
    context: TaskContext
    #: This process's private store, if it has one. The tasks use it too, unless the run can resume or is on Ray.
    private: ShuffleStore | None


@contextmanager
def plan_backfill(
    settings: Settings, log: EventLog, selection: FeatureSelection, rows: object, options: BackfillOptions
) -> Iterator[PlannedBackfill]:
    """The destination is claimed, and the stores exist, until the block ends."""
    budget = MemoryBudget.of(settings)
    with ExitStack() as stack:
        private = stack.enter_context(private_store(scratch_of(settings), budget.store_bytes))
        checked = _check(settings, log, selection, rows, options, private)
        if checked.destination:
            stack.enter_context(checked.destination.claimed())
            checked = _reuse_earlier_work(checked, checked.destination, log, selection)
        given, snapshots, output = checked.given, checked.snapshots, _plan_output(checked, selection, options)

        stages = split_into_stages(
            [selection.outputs[column.name] for column in output.computed] if given.count else []
        )
        reads = [
            _events_of(stage, index, settings, selection, given, snapshots)
            for stage in stages.in_order
            for index in stage.all_indexes
        ]
        files = [events.file_splits(snapshots[events.source.name], log) if events else [] for events in reads]
        values = given.count * len(output.computed)
        work = work_of(sum(file.rows for of_stage in files for file in of_stage), values)
        on_ray = values > 0 and wants_ray(settings, options.ray, work)

        store = _shared_store(stack, settings, checked.destination, on_ray, snapshots) or private
        context = stack.enter_context(closing(TaskContext(settings, budget, store, log)))
        inputs = (_stage_input(context, events, snapshots, found) for events, found in zip(reads, files, strict=True))
        stage_inputs = [{index: next(inputs) for index in stage.all_indexes} for stage in stages.in_order]
        blocks = _blocks(given, budget.block_rows(given.count, _row_bytes(given, selection, stages)), private, context)
        report = BackfillReport(
            out=None if checked.destination is None else str(checked.destination.place),
            rows=given.count,
            columns=output.schema.names,
            position=checked.position,
            computed=[column.name for column in output.computed],
            kept=list(output.kept),
            not_ready={},
            on_ray=on_ray,
            rejected_rows=checked.rejected_rows,
            notes=checked.notes,
        )
        yield PlannedBackfill(BackfillJob(blocks, given.layout, stages, stage_inputs, output, report), context, private)


@contextmanager
def reopen_plan(job: BackfillJob, spec: TaskContextSpec) -> Iterator[PlannedBackfill]:
    """Takes over a job that another process has planned and submitted."""
    destination = job.output.destination
    assert destination is not None
    if destination.work_store.load_checkpoint(_ATTEMPTS, _EarlierRuns) is None:
        raise InputError(f"The cluster does not see {destination.place}. Write to a bucket, or to a shared folder.")
    with destination.claimed(), closing(spec.open()) as context, ExitStack() as stack:
        for folder in {context.store.folder, destination.work_store.folder}:
            stack.enter_context(recorded(context.settings, folder, job.output.manifest.sources))
        yield PlannedBackfill(job, context, None)


@dataclass(frozen=True)
class _CheckedInput:
    given: InputSummary
    position: int
    snapshots: dict[str, SourceSnapshot]
    destination: Destination | None
    #: The manifest of the result that is at the destination, unless that is to be overwritten.
    earlier: BackfillManifest | None
    rejected_rows: int
    notes: list[str]
    #: The features that are copied from that result.
    kept: Collection[str] = ()


def _check(
    settings: Settings,
    log: EventLog,
    selection: FeatureSelection,
    rows: object,
    options: BackfillOptions,
    store: ShuffleStore,
) -> _CheckedInput:
    """Runs the checks that come before any work. That reads the rows into the store."""
    position, needs = _position(log, selection, options), needs_of(selection.nodes)
    destination = earlier = None
    if options.out is not None:
        read = [selection.sources[index.source] for index in needs.lookups if index.source in selection.sources]
        destination = Destination.of(options.out, settings, [source.path for source in read if source.path])
        earlier = None if options.overwrite else destination.earlier()
    stream, given = _read_rows(rows, selection, options, destination, store, MemoryBudget.of(settings))
    if destination and earlier and given.fingerprint:
        _refuse_other_job(destination, earlier, given.fingerprint, list(selection.outputs))
    snapshots = _snapshot_sources(settings, log, selection, needs, position)
    return _CheckedInput(given, position, snapshots, destination, earlier, stream.rejected, stream.notes)


def _position(log: EventLog, selection: FeatureSelection, options: BackfillOptions) -> int:
    now, asked = log.position(), options.position
    if selection.repeated is not None:
        if asked is not None:
            raise InputError("A run that is repeated has its own position. Leave out one of the two.")
        return selection.repeated.position
    if asked is not None and (type(asked) is not int or not 0 <= asked <= now):
        raise InputError(f"The event log's positions go from 0 to {now}, and {asked!r} is not one.")
    return now if asked is None else asked


def _read_rows(
    rows: object,
    selection: FeatureSelection,
    options: BackfillOptions,
    destination: Destination | None,
    store: ShuffleStore,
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
    given = read_input(stream, time, fields, store, options.progress, fingerprinted=bool(destination or repeated))
    if repeated and given.fingerprint:
        _refuse_other_rows(repeated, given.fingerprint)
    return stream, given


def _refuse_clashes(outputs: Mapping[str, Node], columns: Sequence[str]) -> None:
    named = [(name, outputs[name]) for name in columns if name in outputs]
    if clashes := [f'"{name}"' for name, node in named if not (is_field(node) and node.params["name"] == name)]:
        raise InputError(
            f"The rows have a column with the name of a feature: {listed(clashes)}. "
            "Rename or drop the column, or leave the feature out."
        )


@dataclass(frozen=True)
class _EarlierRun:
    position: int
    snapshots: dict[str, SourceSnapshot]


@dataclass(frozen=True)
class _EarlierRuns:
    """The runs for one output that have not finished."""

    oldest_first: tuple[_EarlierRun, ...]


def _refuse_other_job(
    destination: Destination, earlier: BackfillManifest, rows: Fingerprint, names: Sequence[str]
) -> None:
    if earlier.rows and (difference := rows.difference(earlier.rows)):
        raise destination.refusal(difference)
    if lost := sorted(earlier.features.keys() - set(names)):
        raise destination.refusal(f"it has features that are not asked for now ({listed(lost)})")


def _refuse_other_rows(repeated: BackfillManifest, rows: Fingerprint) -> None:
    if repeated.rows and (difference := rows.difference(repeated.rows)):
        raise InputError(f"These are not the rows of the run that is to be repeated: {difference}.")


def _snapshot_sources(
    settings: Settings, log: EventLog, selection: FeatureSelection, needs: Needs, position: int
) -> dict[str, SourceSnapshot]:
    columns: dict[str, dict[str, DType]] = {}
    for index, read in needs.lookups.items():
        if index.source in selection.sources:
            columns.setdefault(index.source, {}).update(read)
    if selection.repeated is not None:
        old = selection.repeated.sources
        return {
            name: snapshot_for_repeat(old.get(name, SourceSnapshot()), selection.sources[name], log, settings.root)
            for name in columns
        }
    return {
        name: snapshot_source(selection.sources[name], read, log, position, settings.root)
        for name, read in columns.items()
    }


def _prefer_earlier_snapshots(
    snapshots: Mapping[str, SourceSnapshot],
    position: int,
    destination: Destination,
    earlier: BackfillManifest | None,
    log: EventLog,
    selection: FeatureSelection,
    latest: int,
) -> tuple[dict[str, SourceSnapshot], list[str]]:
    """`latest` is the time of the latest row. Also returns what the user should know."""
    attempts = (destination.work_store.load_checkpoint(_ATTEMPTS, _EarlierRuns) or _EarlierRuns(())).oldest_first
    known = [earlier.sources if earlier else {}, *(attempt.snapshots for attempt in attempts)]
    ahead = dict.fromkeys(snapshots, 0)
    for stream in (parts_of(node) for node in selection.nodes if node.op is AFTER):
        source = stream.lookup.params["source"]
        ahead[source] = max(ahead.get(source, 0), -stream.newest)
    chosen, notes = dict(snapshots), []
    for name, snapshot in snapshots.items():
        for old in dict.fromkeys(sources[name] for sources in known if name in sources):
            if gives_same_values(
                old, snapshot, selection.sources[name], log, latest + ahead[name], looks_ahead=ahead[name] > 0
            ):
                chosen[name] = old
                break
        else:
            if attempts and name in attempts[-1].snapshots:
                notes.append(
                    f"The events of {name} have changed since the unfinished run, which read log position "
                    f"{attempts[-1].position:,}, so they were read again, at {position:,}."
                )
    destination.work_store.save_checkpoint(_ATTEMPTS, _EarlierRuns((*attempts, _EarlierRun(position, chosen))))
    return chosen, notes


def _columns_to_keep(
    earlier: BackfillManifest, snapshots: Mapping[str, SourceSnapshot], selection: FeatureSelection
) -> set[str]:
    stale: set[str] = set()
    for node in selection.nodes:
        source = node.params["source"] if node.op is LOOKUP else None
        if (source and earlier.sources.get(source) != snapshots.get(source)) or any(
            operand.id in stale for operand in node.inputs
        ):
            stale.add(node.id)
    return {
        name
        for name, node in selection.outputs.items()
        if (feature := earlier.features.get(name))
        and feature.id == node.id
        and not feature.not_ready
        and node.id not in stale
    }


def _reuse_earlier_work(
    checked: _CheckedInput, destination: Destination, log: EventLog, selection: FeatureSelection
) -> _CheckedInput:
    """Takes the snapshots of earlier runs where they give the same values, and finds the columns that can be kept."""
    earlier, position = checked.earlier, checked.position
    snapshots, notes = _prefer_earlier_snapshots(
        checked.snapshots, position, destination, earlier, log, selection, checked.given.latest
    )
    kept = _columns_to_keep(earlier, snapshots, selection) if earlier else set()
    if earlier and (again := [name for name in earlier.features if name not in kept]):
        notes.append(
            f"Computed again at log position {position:,} (it was {earlier.position:,}), since their definition or "
            f"their events have changed, or they were not ready: {listed(again)}."
        )
    return replace(checked, snapshots=snapshots, notes=[*checked.notes, *notes], kept=kept)


def _row_bytes(given: InputSummary, selection: FeatureSelection, stages: Stages) -> int:
    carried = sum(stage.before_shuffle.layout.nbytes + stage.after_shuffle.layout.nbytes for stage in stages.in_order)
    result = RecordLayout.of(list(selection.outputs.values())).nbytes
    return given.nbytes // max(1, given.count) + max(result, carried)


def _events_of(
    stage: Stage,
    index: Index,
    settings: Settings,
    selection: FeatureSelection,
    given: InputSummary,
    snapshots: Mapping[str, SourceSnapshot],
) -> StageEvents | None:
    source = selection.sources.get(index.source)
    if source is None:
        return None
    program = stage.after_shuffle.program
    back, ahead = program.reach[index]
    since = None if back >= ALL_HISTORY else given.earliest - back
    files = snapshots[source.name].source_files(source, settings.root)
    return StageEvents(source, files, program.needs.lookups[index], since, given.latest + ahead)


def _shared_store(
    stack: ExitStack, settings: Settings, destination: Destination | None, on_ray: bool, sources: Collection[str]
) -> ShuffleStore | None:
    """A store that other processes or a later run can read. None if the private store will do."""
    shared = None
    if settings.scratch_url is not None:
        shared = Location.of(settings.scratch_url, settings.root)
    elif on_ray and settings.log_url is not None:
        shared = Location.of(settings.log_url, settings.root) / "scratch"
    if destination:
        folder = shared / f"backfill-{digest_of(str(destination.place))}" if shared else destination.work_store.folder
        for used in {folder, destination.work_store.folder}:
            stack.enter_context(recorded(settings, used, sources))
        return ShuffleStore(folder, durable=True)
    if not on_ray:
        return None
    if shared is None:
        return ShuffleStore(Location(str(stack.enter_context(private_folder(scratch_of(settings))))))
    folder = shared / f"backfill-{uuid.uuid4().hex}"
    stack.enter_context(recorded(settings, folder, sources))
    stack.callback(folder.remove_folder)
    return ShuffleStore(folder)


def _plan_output(checked: _CheckedInput, selection: FeatureSelection, options: BackfillOptions) -> OutputPlan:
    given, outputs = checked.given, selection.outputs
    types = dict(zip(given.schema.names, given.schema.types, strict=True))
    features = {name: ManifestFeature(selection.versions.get(name), node.id) for name, node in outputs.items()}
    types |= {name: arrow_type(node.type) for name, node in outputs.items()}
    score = None
    if weights := selection.weights:
        score = ManifestScore(weights.model, hashlib.sha256(weights.content).hexdigest(), tuple(weights.columns))
        scores = {field.name: field.type for field in weights.load().fields}
        if clash := next((name for name in scores if name in types), None):
            raise InputError(f'The score would go in a column "{clash}", which is there already. Rename or drop that.')
        types |= scores
    return OutputPlan(
        schema=pa.schema(types),
        input_columns=given.schema.names,
        computed=[
            FeatureColumn(name, node.id, node.type) for name, node in outputs.items() if name not in checked.kept
        ],
        kept=[name for name in outputs if name in checked.kept],
        earlier_id=checked.earlier.id if checked.earlier else "",
        destination=checked.destination,
        manifest=BackfillManifest(checked.position, given.fingerprint, features, checked.snapshots, score),
        strict=options.strict,
        weights=weights,
    )


class _Splits(NamedTuple):
    splits: tuple[InputSplit, ...]
    event_bytes: int


def _stage_input(
    context: TaskContext,
    events: StageEvents | None,
    snapshots: Mapping[str, SourceSnapshot],
    files: Sequence[InputSplit],
) -> StageInput:
    if events is None:
        return StageInput(None, SourceSnapshot())

    def split() -> _Splits:
        event_bytes = events.event_bytes(context.log, context.store, files)
        size = context.budget.partition_events(sum(file.rows for file in files), event_bytes)
        return _Splits(make_splits(files, size), event_bytes)

    # Finished tasks are named after their splits, so a run that resumes after a compaction needs the same splits.
    snapshot = snapshots[events.source.name]
    name = f"splits-{digest_of(events, snapshot, context.budget)}"
    return StageInput(events, snapshot, *context.store.checkpointed(name, _Splits, split))


def _blocks(given: InputSummary, size: int, private: ShuffleStore, context: TaskContext) -> Blocks:
    # All later work is named after the blocks, so none is reused from another version, whose records may differ.
    store, threads, schema = context.store, context.budget.threads, given.schema.serialize().to_pybytes().hex()
    name = f"rows-{digest_of(version('fulmen'), RECORD_FORMAT, given.fingerprint, schema, given.layout, size)}"
    blocks = store.checkpointed(name, Blocks, lambda: split_into_blocks(given, size, private, store, name, threads))
    discard_input(private)
    return blocks
