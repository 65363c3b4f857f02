"""The checks that come before any work. Nothing is written beside the output until all have passed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fulmen.errors import DefinitionError, InputError, listed
from fulmen.jobs.backfill.options import Options, Selection
from fulmen.jobs.backfill.output import reuse
from fulmen.jobs.backfill.output.destination import Destination
from fulmen.jobs.backfill.output.manifest import Manifest
from fulmen.jobs.backfill.rows.blocks import Input, read_input
from fulmen.jobs.backfill.rows.stream import RowStream, stream_rows
from fulmen.jobs.backfill.sources.pins import Pin
from fulmen.jobs.backfill.space.budget import Budget
from fulmen.jobs.backfill.space.shelf import Shelf
from fulmen.jobs.backfill.sweeps.graphs import is_field
from fulmen.operators.node import Node
from fulmen.operators.types import DType
from fulmen.planner.config import needs_of
from fulmen.platform.eventlog import EventLog
from fulmen.platform.settings import Settings

_BATCHES_IN_A_TASK = 8


@dataclass(frozen=True)
class Checked:
    given: Input
    position: int
    pins: dict[str, Pin]
    destination: Destination | None
    #: Of the result that is at the destination, unless that is to be overwritten.
    earlier: Manifest | None
    rejected_rows: int
    notes: list[str]


def check(
    settings: Settings, log: EventLog, selection: Selection, rows: object, options: Options, shelf: Shelf
) -> Checked:
    """Reads the rows onto the shelf."""
    position, needs = _position(log, selection, options), needs_of(selection.nodes)
    destination = earlier = None
    if options.out is not None:
        read = [selection.sources[index.source] for index in needs.lookups if index.source in selection.sources]
        destination = Destination.of(options.out, settings, [source.path for source in read if source.path])
        earlier = None if options.overwrite else destination.earlier()
    stream, given = _read(rows, selection, options, destination, shelf, Budget.of(settings))
    if destination and earlier and given.fingerprint:
        reuse.refuse_other_job(destination, earlier, given.fingerprint, list(selection.outputs))
    pins = reuse.pin_sources(settings, log, selection, needs, position)
    return Checked(given, position, pins, destination, earlier, stream.rejected, stream.notes)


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
    options: Options,
    destination: Destination | None,
    shelf: Shelf,
    budget: Budget,
) -> tuple[RowStream, Input]:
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
        reuse.refuse_other_rows(repeated, given.fingerprint)
    return stream, given


def _refuse_clashes(outputs: Mapping[str, Node], columns: Sequence[str]) -> None:
    named = [(name, outputs[name]) for name in columns if name in outputs]
    if clashes := [f'"{name}"' for name, node in named if not (is_field(node) and node.params["name"] == name)]:
        raise InputError(
            f"The rows have a column with the name of a feature: {listed(clashes)}. "
            "Rename or drop the column, or leave the feature out."
        )
