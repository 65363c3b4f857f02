"""Decides which state of each source a run reads, and so what it can keep of an earlier run's work.

Unless a run is repeated, its values are always those of the log as it stands. An earlier state is kept only if nothing
that these rows could see has changed since.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fulmen.errors import InputError
from fulmen.jobs.backfill.job import listed
from fulmen.jobs.backfill.options import Selection
from fulmen.jobs.backfill.output.destination import Destination
from fulmen.jobs.backfill.output.fingerprint import Fingerprint
from fulmen.jobs.backfill.output.manifest import Manifest
from fulmen.jobs.backfill.sources.pins import Pin, is_as_good, pin_again, pin_source
from fulmen.operators.node import Node
from fulmen.operators.streams import AFTER, LOOKUP, parts_of
from fulmen.operators.types import DType
from fulmen.planner.config import Needs
from fulmen.platform.eventlog import EventLog
from fulmen.platform.settings import Settings

_PINS = "pins"


@dataclass(frozen=True)
class _Pins:
    by_source: dict[str, Pin]


def refuse_other_job(destination: Destination, earlier: Manifest, rows: Fingerprint, names: Sequence[str]) -> None:
    if earlier.rows and (difference := rows.difference(earlier.rows)):
        raise destination.refusal(difference)
    if lost := sorted(earlier.features.keys() - set(names)):
        raise destination.refusal(f"it has features that are not asked for now ({listed(lost)})")


def refuse_other_rows(repeated: Manifest, rows: Fingerprint) -> None:
    if repeated.rows and (difference := rows.difference(repeated.rows)):
        raise InputError(f"These are not the rows of the run that is to be repeated: {difference}.")


def pin_sources(settings: Settings, log: EventLog, selection: Selection, needs: Needs, position: int) -> dict[str, Pin]:
    columns: dict[str, dict[str, DType]] = {}
    for index, own in needs.lookups.items():
        if index.source in selection.sources:
            columns.setdefault(index.source, {}).update(own)
    if selection.repeated is not None:
        old = selection.repeated.sources
        return {name: pin_again(old.get(name, Pin()), selection.sources[name], log, settings.root) for name in columns}
    return {
        name: pin_source(selection.sources[name], own, log, position, settings.root) for name, own in columns.items()
    }


def prefer_earlier(
    pins: Mapping[str, Pin],
    destination: Destination,
    earlier: Manifest | None,
    log: EventLog,
    selection: Selection,
    nodes: Sequence[Node],
    latest: int,
) -> dict[str, Pin]:
    """`latest` is the time of the latest row."""
    unfinished = destination.work.recall(_PINS, _Pins)
    known = [earlier.sources if earlier else {}, unfinished.by_source if unfinished else {}]
    ahead = dict.fromkeys(pins, 0)
    for stream in (parts_of(node) for node in nodes if node.op is AFTER):
        source = stream.lookup.params["source"]
        ahead[source] = max(ahead.get(source, 0), -stream.newest)
    chosen = dict(pins)
    for name, pin in pins.items():
        for old in (one[name] for one in known if name in one):
            if is_as_good(old, pin, selection.sources[name], log, latest + ahead[name], looks_ahead=ahead[name] > 0):
                chosen[name] = old
                break
    destination.work.note(_PINS, _Pins(chosen))
    return chosen


def was_planned_here(destination: Destination) -> bool:
    return destination.work.recall(_PINS, _Pins) is not None


def columns_to_keep(
    earlier: Manifest, pins: Mapping[str, Pin], selection: Selection, nodes: Sequence[Node]
) -> list[str]:
    stale: set[str] = set()
    for node in nodes:
        source = node.params["source"] if node.op is LOOKUP else None
        if (source and earlier.sources.get(source) != pins.get(source)) or any(one.id in stale for one in node.inputs):
            stale.add(node.id)
    return [
        name
        for name, node in selection.outputs.items()
        if (made := earlier.features.get(name)) and made.id == node.id and not made.not_ready and node.id not in stale
    ]
