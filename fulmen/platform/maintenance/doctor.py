"""Checks the registry, the event log and the online store, each by itself and against the others."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from fulmen.errors import FulmenError
from fulmen.platform.eventlog import Contents, EventLog
from fulmen.platform.eventlog.checking import check_files
from fulmen.platform.eventlog.draft import missing_files, orphans
from fulmen.platform.eventlog.reshaping import lags_behind
from fulmen.platform.maintenance.tidying import conform, registered_sources
from fulmen.platform.online.checking import check
from fulmen.platform.online.levelling import is_level
from fulmen.platform.online.state import NO_BATCH
from fulmen.platform.source import Source
from fulmen.platform.source_users import served_lookups, states_otherwise

if TYPE_CHECKING:
    from fulmen.platform.stores import Stores

_REBUILD = "`fulmen doctor --rebuild` builds it anew from the event log."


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


def doctor(stores: "Stores", *, rebuild: bool = False) -> DoctorReport:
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
        sources = registered_sources(stores)
        with reporting():
            problems += _registry_faults(stores, sources)
        log = stores.log
        problems += _unfinished_erasures(log)
        if rebuild:
            with reporting():
                conform(stores, sources.values())
                stores.online.rebuild(log, sources.values())
                rebuilt = True
        stored = log.all_contents()
        for name in sorted(sources.keys() | stored.keys()):
            source, contents = sources.get(name), stored.get(name)
            rows[name] = 0 if contents is None else contents.rows
            with reporting():
                damage = [] if contents is None else check_files(log, name)
                problems += damage + _disagreements(source, contents)
                if source is not None and not damage:
                    if _merely_lags(stores, source, contents):
                        stores.online.catch_up(log, [source])
                        notes.append(f"The online store was behind the event log for {name}, and has caught up.")
                    problems += [f"{fault} {_REBUILD}" for fault in check(stores.online, log, source)]
        if missing := len(missing_files(log.manifest, log.folder)):
            problems.append(
                f"Files that the event log lists are missing: {missing:,}. Its manifest may be older than its files, "
                "as after a failover. Nothing is swept from its folder meanwhile, since a file that is not listed may "
                "have the only copy of their rows."
            )
        elif unlisted := len(orphans(log.manifest, log.folder)):
            notes.append(
                f"Files in the event log's folder that are not part of it: {unlisted:,}. Their writers are at work or "
                "were killed, or a failover lost their commits. They are never read, and are deleted after a day."
            )
    return DoctorReport(problems, notes, rows, rebuilt)


def _unfinished_erasures(log: EventLog) -> Iterator[str]:
    with log.manifest.transaction() as manifest:
        erasures = manifest.unfinished_erasures()
    for erasure in erasures:
        words = shlex.join([erasure.source, *(f"{column}={value}" for column, value in erasure.entity.items())])
        yield f"An erase has not finished. Run `fulmen erase {words}` again."


def _merely_lags(stores: "Stores", source: Source, contents: Contents | None) -> bool:
    """As a killed writer leaves it. That is no fault: whatever serves next would catch up by itself."""
    state = stores.online.state(source.name)
    if state is None or is_level(state, contents, source):
        return False
    return state.generation == (0 if contents is None else contents.generation) and (
        state.begun == NO_BATCH or stores.log.has_batch(source.name, state.begun)
    )


def _registry_faults(stores: "Stores", sources: Mapping[str, Source]) -> list[str]:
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
    return faults + [f"Release or retire {', '.join(features)}: {cause}." for cause, features in causes.items()]


def _disagreements(source: Source | None, contents: Contents | None) -> list[str]:
    if contents is None:
        return []
    name = contents.source
    if source is None:
        return [f"The event log has rows of {name}, which is not registered. Declare it, and release."]
    if lags_behind(contents, source):
        return [f"The rows of {name} are not yet under its new time, id or available_at. Run `fulmen compact`."]
    return [
        f'Column "{column}" of {name} is stored as {contents.columns[column]} but registered as {dtype}.'
        for column, dtype in source.columns.items()
        if contents.columns.get(column, dtype) != dtype
    ]
