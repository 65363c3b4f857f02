"""Keeps the stores small and sound: compaction, erasure and the doctor."""

import logging
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fulmen.errors import FulmenError, InputError, NotFoundError, StorageError, suggestion
from fulmen.masking import masked
from fulmen.operators.types import Kind
from fulmen.planner.packing import arrow_type
from fulmen.platform.eventlog import compaction
from fulmen.platform.eventlog.compaction import lags_behind, reshape
from fulmen.platform.eventlog.deletion import PURGE_DELAY, count_erasure, erase_rows, erasing, purge
from fulmen.platform.eventlog.log import EventLog, check_files, missing_files, orphans
from fulmen.platform.eventlog.records import Contents
from fulmen.platform.ingest.values import read_value
from fulmen.platform.online.check import check
from fulmen.platform.online.store import NO_BATCH
from fulmen.platform.online.sync import is_synced, trim
from fulmen.platform.registry.views import served_lookups, states_otherwise
from fulmen.platform.source import Source

if TYPE_CHECKING:
    from fulmen.platform.stores import Stores


# Brings the stored rows under the registered sources, merges small files, and purges.

_logger = logging.getLogger("fulmen.storage")


@dataclass(frozen=True)
class CompactReport:
    files_before: int
    files_after: int
    #: By source, the rows that were past their retention.
    purged_rows: dict[str, int]
    #: Left by writers that were killed.
    orphans_deleted: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def registered_sources(stores: "Stores") -> dict[str, Source]:
    with stores.registry.read() as registry:
        return registry.sources()


def apply_schema_change(stores: "Stores", sources: Iterable[Source]) -> None:
    """The log follows the registry where a source's time, id or availability has changed. Cheap where none has."""
    for source in sources:
        if lags_behind(stores.log.contents(source.name), source):
            reshape(stores.log, source.name, partial(_registered, stores, source.name))


def _registered(stores: "Stores", name: str) -> Source | None:
    return registered_sources(stores).get(name)


def tidy(stores: "Stores", source: Source, *, fully: bool) -> int:
    """Returns how many rows it purged. Unless `fully`, it does only what is worth the work and disturbs no backfill."""
    delay = 0 if fully else PURGE_DELAY
    purged = purge(stores.log, source, delay, lambda: (_registered(stores, source.name) or source).time != source.time)
    compaction.compact(stores.log, source.name, fully=fully)
    compaction.remove_replaced(stores.log, stores.settings.log_grace_seconds, fully=fully)
    contents = stores.log.contents(source.name)
    if fully or (contents is not None and contents.purged_before is not None):
        stores.online.catch_up(stores.log, [source])
        trim(stores.online, stores.log, source.name)
    return purged


def compact_if_due(stores: "Stores", source: str) -> None:
    """After an ingest, for projects that run no server. The rows are stored by then, so a failure is only told of."""
    try:
        compaction.compact(stores.log, source)
        compaction.remove_replaced(stores.log, stores.settings.log_grace_seconds)
    except StorageError as error:
        _logger.warning("The rows are stored, but the small files of %s could not be merged. %s", source, error)


def compact(stores: "Stores") -> CompactReport:
    sources = registered_sources(stores)
    apply_schema_change(stores, sources.values())
    before = _count_files(stores)
    purged = {name: rows for name, source in sources.items() if (rows := tidy(stores, source, fully=True))}
    compaction.forget_expired_receipts(stores.log)
    if purged:
        stores.online.scrub()
    return CompactReport(before, _count_files(stores), purged, compaction.remove_orphans(stores.log))


def _count_files(stores: "Stores") -> int:
    with stores.log.manifest.transaction() as manifest:
        return len(manifest.paths())


# Removes an entity from every store. Each step is safe to take again, so running it again finishes it.

#: Enough to tell which of two columns has more distinct values.
_ROWS_TO_COMPARE = 1_000_000


@dataclass(frozen=True)
class EraseReport:
    source: str
    #: Removed by this call.
    rows: int
    logged_requests: int
    #: Where the entity may still be.
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def erase(stores: "Stores", name: str, entity: Mapping[str, object]) -> EraseReport:
    sources = registered_sources(stores)
    if name not in sources:
        raise NotFoundError(f'There is no registered source "{name}".{suggestion(name, sources)}')
    source = sources[name]
    values = _read_entity(source, entity)
    with erasing(stores.log, name, values):
        apply_schema_change(stores, [source])
        naming = _naming_columns(stores, source, values)
        rows = _erase_rows(stores, source, values)
        requests = _erase_traces(stores, values, naming)
        left = _erase_backfill_work(stores, name)
    return EraseReport(name, rows, requests, [*_notes(source, sources, set(values)), *left])


def _naming_columns(stores: "Stores", source: Source, values: Mapping[str, pa.Scalar]) -> list[str]:
    """The given columns by which a request would name the entity, the one with the most distinct values first.

    In `user_id=7, device="ios"` the device only narrows the rows down: other users' requests have it too.
    """
    columns = [name for name in values if any(name in key for key in source.keys)] or list(values)
    if len(columns) == 1:
        return columns
    log, types = stores.log, {name: source.input_columns[name] for name in columns}
    tables, rows = [], 0
    for table in log.scan(source, types, position=log.position()):
        tables.append(table)
        if (rows := rows + len(table)) >= _ROWS_TO_COMPARE:
            break
    if not tables:
        return columns
    sample = pa.concat_tables(tables)
    return sorted(columns, key=lambda name: -len(sample[name].unique()))


def _erase_rows(stores: "Stores", source: Source, values: Mapping[str, pa.Scalar]) -> int:
    log, online, name = stores.log, stores.online, source.name
    rows = erase_rows(log, name, values)
    online.catch_up(log, [source])
    with online.writing(name) as writer:
        # A rebuild that was killed may have left a space behind.
        state = writer.state()
        writer.keep_only(None if state is None else state.space)
        writer.flush()
    online.scrub()
    return rows


def _erase_traces(stores: "Stores", values: Mapping[str, pa.Scalar], naming: list[str]) -> int:
    """From the places that quote rows or requests. Returns how many logged requests went."""
    from fulmen.platform.request_log import erase_requests

    # Replicas now drop the requests that they have not yet logged, and later answers have nothing of the entity.
    count_erasure(stores.log)
    column, *others = naming
    requests = erase_requests(stores, column, values[column].as_py(), {name: values[name].as_py() for name in others})
    with stores.registry.write(is_news=False) as registry:
        for value in values.values():
            # As a rejection spells the stored row that a feature failed on.
            registry.queue.redact(f"={value.as_py()!r:.60} ", "=(erased) ")
    stores.registry.scrub()
    return requests


def _erase_backfill_work(stores: "Stores", source: str) -> list[str]:
    """Returns notes on what had to stay."""
    from fulmen.platform import scratch
    from fulmen.platform.scratch import remove_unfinished

    # A backfill that is still at work there will fail on meeting the erasure, and then removes its own.
    scratch.remove_abandoned(scratch.scratch_of(stores.settings))
    return remove_unfinished(stores.settings, source)


def _read_entity(source: Source, entity: Mapping[str, object]) -> dict[str, pa.Scalar]:
    columns = {name: dtype for name, dtype in source.input_columns.items() if dtype.kind is not Kind.VECTOR}
    if not entity:
        example = next((key[0] for key in source.keys if key), "KEY")
        raise InputError(f"Say whose rows of {source.name} to erase, as in {example}=VALUE.")
    values = {}
    for name, given in entity.items():
        if name not in columns:
            raise InputError(f'{source.name} has no column "{name}" to erase by.{suggestion(str(name), columns)}')
        value = read_value(given, columns[name], f'the value of "{name}"')
        if value is None:
            raise InputError(f'The value of "{name}" is null, which names no entity.')
        values[name] = pa.scalar(value, arrow_type(columns[name]))
    return values


def _notes(source: Source, sources: Mapping[str, Source], columns: set[str]) -> list[str]:
    notes = []
    if source.path is not None:
        notes.append(
            f"The files at {masked(source.path)} are yours and were not touched. Backfill reads {source.name} from "
            "them, so remove the rows there too."
        )
    if others := sorted(name for name, other in sources.items() if other != source and columns <= set(other.columns)):
        notes.append(
            f"Other sources have {' and '.join(sorted(columns))} too, and were not erased: {', '.join(others)}."
        )
    return notes


# Checks the registry, the event log and the online store, each by itself and against the others.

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
                apply_schema_change(stores, sources.values())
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
    if state is None or is_synced(state, contents, source):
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
