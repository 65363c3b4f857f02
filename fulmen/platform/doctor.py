"""Checks the registry, the event log and the online store, each by itself and against the others."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fulmen.errors import FulmenError
from fulmen.operators.types import SECOND
from fulmen.platform.erase import resume_erasures
from fulmen.platform.eventlog.compaction import lags_behind
from fulmen.platform.eventlog.erasure import MANY
from fulmen.platform.eventlog.files import MAX_CLOCK_SKEW, ORPHANS_FOLDER
from fulmen.platform.eventlog.log import EventLog, check_files
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.online.check import check
from fulmen.platform.online.store import NO_BATCH
from fulmen.platform.online.sync import is_synced
from fulmen.platform.registry.served import mistyped_readers, served_lookups, states_otherwise
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from fulmen.platform.streams.status import check_streams

_REBUILD = "`fulmen doctor --rebuild` builds it anew from the event log."
_MAX_FILES_NAMED = 10


@dataclass(frozen=True)
class DoctorReport:
    problems: list[str]
    #: Worth knowing, but no fault.
    notes: list[str]
    #: In the event log, by source.
    rows: dict[str, int]
    rebuilt: bool

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok} | asdict(self)


def doctor(stores: Stores, *, rebuild: bool = False) -> DoctorReport:
    """Reads every row of every store. A store that cannot be read is a problem in the report, not an exception."""
    problems: list[str] = []
    notes: list[str] = []
    rows: dict[str, int] = {}
    rebuilt = False

    @contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except FulmenError as error:
            if str(error) not in problems:
                problems.append(str(error))

    with reporting():
        sources = stores.registered_sources()
        with reporting():
            problems += _registry_faults(stores, sources)
        log = stores.log
        problems += _unfinished_erasures(log)
        if rebuild:
            with reporting():
                stores.apply_schema_change(sources.values())
                stores.online.rebuild(log, sources.values())
                rebuilt = True
        with reporting():
            if resume_erasures(stores):
                notes.append(
                    "Erased rows are being cleared out of the stores' files. `fulmen compact` does it at once."
                )
            notes += _finish_drops(stores, sources)
        stored = log.all_contents()
        for name in sorted(sources.keys() | stored.keys()):
            source, contents = sources.get(name), stored.get(name)
            rows[name] = 0 if contents is None else contents.rows
            with reporting():
                damage = [] if contents is None else check_files(log, name)
                problems += damage + _disagreements(source, contents)
                notes += _wrong_dates(log, name)
                if source is not None and not damage:
                    if _merely_lags(stores, source, contents):
                        stores.online.catch_up(log, [source])
                        notes.append(f"The online store was behind the event log for {name}, and has caught up.")
                    problems += [f"{fault} {_REBUILD}" for fault in check(stores.online, log, source)]
        if missing := len(log.missing_files()):
            problems.append(
                f"Files that the event log lists are missing: {missing:,}. Its manifest may be older than its files, "
                "as after a failover. Nothing is swept from its folder meanwhile, since a file that is not listed may "
                "have the only copy of their rows."
            )
        elif unlisted := len(log.orphans()):
            notes.append(
                f"Files in the event log's folder that are not part of it: {unlisted:,}. Their writers are at work or "
                "were killed, or a failover lost their commits. They are never read, and are set aside after a day."
            )
        notes += _files_set_aside(log)
        held_up, stream_notes = check_streams(stores)
        problems += held_up
        notes += stream_notes
    return DoctorReport(problems, notes, rows, rebuilt)


def _finish_drops(stores: Stores, sources: Mapping[str, Source]) -> Iterator[str]:
    with stores.registry.read() as registry:
        dropped = registry.dropped_sources()
    for name in sorted(dropped.keys() - sources.keys()):
        if stores.log.contents(name) is None and stores.online.state(name) is not None:
            stores.online.drop(name)
            yield f"The online store still had {name}, which was dropped, and now has not."


def _unfinished_erasures(log: EventLog) -> Iterator[str]:
    with log.manifest.transaction() as manifest:
        erasures = manifest.unfinished_erasures()
    for erasure in erasures:
        if MANY in erasure.entity:
            again = f"fulmen erase {shlex.quote(erasure.source)} --file FILE"
            yield f"An erase of many entities has not finished. Run `{again}` again, with the same entities."
            continue
        words = shlex.join([erasure.source, *(f"{column}={value}" for column, value in erasure.entity.items())])
        yield f"An erase has not finished. Run `fulmen erase {words}` again."


def _files_set_aside(log: EventLog) -> Iterator[str]:
    if paths := sorted(log.folder.listing(ORPHANS_FOLDER)):
        names = ", ".join(path.removeprefix(f"{ORPHANS_FOLDER}/") for path in paths[:_MAX_FILES_NAMED])
        rest = f" and {len(paths) - _MAX_FILES_NAMED:,} more" if len(paths) > _MAX_FILES_NAMED else ""
        yield (
            f"Files that the event log has no record of were set aside in {log.folder.root / ORPHANS_FOLDER}: "
            f"{names}{rest}. After a failover they may be the only copy of acknowledged rows: ingest those that the "
            "log lacks. Otherwise writers that were cut short left them. Delete them once they are not needed."
        )


def _wrong_dates(log: EventLog, source: str) -> Iterator[str]:
    with log.manifest.transaction() as manifest:
        contents, files = manifest.contents(source), manifest.files(source)
    times = [file.max_time for file in files if file.max_time is not None]
    if contents is not None and times and (contents.newest is None or max(times) > contents.newest + MAX_CLOCK_SKEW):
        yield (
            f"{source} has rows that are dated more than {MAX_CLOCK_SKEW // SECOND} s after their own ingest, up to "
            f"{np.datetime64(max(times) // SECOND, 's')}Z. They close no label and move no retention. Check their "
            "sender's clock and time zone."
        )


def _merely_lags(stores: Stores, source: Source, contents: Contents | None) -> bool:
    """Whether the online store is only behind, as after a writer was killed. The next reader would catch it up."""
    state = stores.online.state(source.name)
    if state is None or is_synced(state, contents, source):
        return False
    return state.begun == NO_BATCH or stores.log.has_batch(source.name, state.begun)


def _registry_faults(stores: Stores, sources: Mapping[str, Source]) -> list[str]:
    faults = [f"{name} is live but left out of the plan: {cause}" for name, cause in stores.plan().skipped.items()]
    causes: dict[str, list[str]] = {}
    with stores.registry.read() as registry:
        for feature, lookup, _ in served_lookups(registry):
            name, key = lookup.params["source"], tuple(lookup.params["key"])
            if name not in sources or key not in sources[name].keys:
                cause: str | None = f"{name} is not registered with the key ({', '.join(key)})"
            else:
                cause = states_otherwise(lookup, sources[name])
            if cause is not None and feature not in causes.setdefault(cause, [])[-1:]:
                causes[cause].append(feature)
        for name, source in sources.items():
            for column in source.retyped:
                if readers := mistyped_readers(registry, source, column):
                    causes[f'defined when "{column}" of {name} had another type'] = readers
    return faults + [f"Release or retire {', '.join(features)}: {cause}." for cause, features in causes.items()]


def _disagreements(source: Source | None, contents: Contents | None) -> list[str]:
    if contents is None:
        return []
    name = contents.source
    if source is None:
        return [f"The event log has rows of {name}, which is not registered. Declare it and release, or drop it."]
    if lags_behind(contents, source):
        return [f"The rows of {name} are not yet under its new declaration. Run `fulmen compact`."]
    return [
        f'Column "{column}" of {name} is stored as {contents.columns[column]} but registered as {dtype}.'
        for column, dtype in source.columns.items()
        if contents.has_other_type(column, dtype)
    ]
