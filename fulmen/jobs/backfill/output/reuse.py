"""Decides which state of each source a run reads, and so what it can keep of an earlier run's work.

Unless a run is repeated, its values are always those of the log as it stands. An earlier state is kept only if nothing
that these rows could see has changed since.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fulmen.errors import InputError, listed
from fulmen.jobs.backfill.options import Selection
from fulmen.jobs.backfill.output.destination import Destination
from fulmen.jobs.backfill.output.fingerprint import Fingerprint
from fulmen.jobs.backfill.output.manifest import Manifest
from fulmen.jobs.backfill.sources.pins import Pin, is_as_good, pin_again, pin_source
from fulmen.operators.streams import AFTER, LOOKUP, parts_of
from fulmen.operators.types import DType
from fulmen.planner.config import Needs
from fulmen.platform.eventlog import EventLog
from fulmen.platform.settings import Settings

_ATTEMPTS = "attempts"


@dataclass(frozen=True)
class _Attempt:
    position: int
    pins: dict[str, Pin]


@dataclass(frozen=True)
class _Attempts:
    """The runs for one output that have not finished."""

    oldest_first: tuple[_Attempt, ...]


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
    position: int,
    destination: Destination,
    earlier: Manifest | None,
    log: EventLog,
    selection: Selection,
    latest: int,
) -> tuple[dict[str, Pin], list[str]]:
    """`latest` is the time of the latest row. Also returns what the user should know."""
    attempts = (destination.work.recall(_ATTEMPTS, _Attempts) or _Attempts(())).oldest_first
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
    destination.work.note(_ATTEMPTS, _Attempts((*attempts, _Attempt(position, chosen))))
    return chosen, notes


def was_planned_here(destination: Destination) -> bool:
    return destination.work.recall(_ATTEMPTS, _Attempts) is not None


def columns_to_keep(earlier: Manifest, pins: Mapping[str, Pin], selection: Selection) -> set[str]:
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
