"""Work that spans the stores, behind three commands.

- `compact` brings the stored rows under the registered sources, purges old rows and merges small files.
- `erase` removes an entity from every store. Each step is safe to repeat, so running it again finishes it.
- `doctor` checks the registry, the event log and the online store, each by itself and against the others.
"""

import logging
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import FulmenError, InputError, NotFoundError, StorageError, suggestion
from fulmen.masking import masked
from fulmen.operators.types import SECOND, Kind
from fulmen.planner.arrow import arrow_type
from fulmen.platform.eventlog import compaction
from fulmen.platform.eventlog.compaction import lags_behind
from fulmen.platform.eventlog.deletion import PURGE_DELAY, count_erasure, erase_rows, erasing, purge
from fulmen.platform.eventlog.files import MAX_CLOCK_SKEW, ORPHANS_FOLDER
from fulmen.platform.eventlog.log import EventLog, check_files
from fulmen.platform.eventlog.manifest import Contents
from fulmen.platform.ingest.values import read_value
from fulmen.platform.online.check import check
from fulmen.platform.online.store import NO_BATCH
from fulmen.platform.online.sync import is_synced, trim
from fulmen.platform.registry.views import served_lookups, states_otherwise
from fulmen.platform.scratch import remove_abandoned, remove_unfinished, scratch_of
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores

if TYPE_CHECKING:
    from fulmen.platform.request_log import Session


#: Stands for every value but null.
_ANY = object()
_REBUILD = "`fulmen doctor --rebuild` builds it anew from the event log."
_MAX_FILES_NAMED = 10

_logger = logging.getLogger("fulmen.storage")


@dataclass(frozen=True)
class CompactReport:
    files_before: int
    files_after: int
    #: By source, the rows that were past their retention.
    purged_rows: dict[str, int]
    #: The orphans that left the folder of the rows. Those that are whole were set aside, and only drafts are gone.
    orphans_deleted: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def compact_source(stores: Stores, source: Source, *, fully: bool) -> int:
    """Purges and merges one source, and returns how many rows it purged.

    Unless `fully`, it does only what is worth the work and disturbs no backfill.
    """
    delay = 0 if fully else PURGE_DELAY

    def is_retimed() -> bool:
        return stores.registered_sources().get(source.name, source).time != source.time

    purged = purge(stores.log, source, delay, is_retimed)
    compaction.compact(stores.log, source.name, fully=fully)
    compaction.remove_replaced(stores.log, stores.settings.log_grace_seconds, fully=fully)
    contents = stores.log.contents(source.name)
    if fully or (contents is not None and contents.purged_before is not None):
        stores.online.catch_up(stores.log, [source])
        trim(stores.online, stores.log, source.name)
    return purged


def compact_if_due(stores: Stores, source: str) -> None:
    """Runs after an ingest, for projects with no server. The rows are stored by then, so a failure is only logged."""
    try:
        compaction.compact(stores.log, source)
        compaction.remove_replaced(stores.log, stores.settings.log_grace_seconds)
    except StorageError as error:
        _logger.warning("The rows are stored, but the small files of %s could not be merged. %s", source, error)


def compact(stores: Stores) -> CompactReport:
    sources = stores.registered_sources()
    stores.apply_schema_change(sources.values())
    before = _count_files(stores)
    purged = {name: rows for name, source in sources.items() if (rows := compact_source(stores, source, fully=True))}
    compaction.forget_expired_load_keys(stores.log)
    if purged:
        stores.online.scrub()
    return CompactReport(before, _count_files(stores), purged, compaction.remove_orphans(stores.log))


def _count_files(stores: Stores) -> int:
    with stores.log.manifest.transaction() as manifest:
        return len(manifest.paths())


@dataclass(frozen=True)
class EraseReport:
    source: str
    #: How many this call removed.
    rows: int
    logged_requests: int
    #: Where the entity may still be.
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def erase(stores: Stores, name: str, entity: Mapping[str, object]) -> EraseReport:
    sources = stores.registered_sources()
    if name not in sources:
        raise NotFoundError(f'There is no registered source "{name}".{suggestion(name, sources)}')
    source = sources[name]
    values = _read_entity(source, entity)
    with erasing(stores.log, name, values):
        stores.apply_schema_change([source])
        rows = _erase_rows(stores, source, values)
        # Replicas now drop the requests that they have not yet logged, and later answers have nothing of the entity.
        count_erasure(stores.log)
        plain = {column: value.as_py() for column, value in values.items()}
        requests, kept = erase_requests(stores, plain, _shared_columns(stores.log, source, values))
        _redact_rejections(stores, plain.values())
        backfill_notes = _erase_backfill_work(stores, name)
    request_notes = [
        f"Logged requests with only the given {' and '.join(sorted(columns))} were kept, since they may be those of "
        f"others: {count:,}. An erase by that alone removes them, and every row of {name} that has it."
        for columns, count in kept.items()
    ]
    notes = [*_notes(source, sources, set(values)), *request_notes, *backfill_notes]
    return EraseReport(name, rows, requests, notes)


def _erase_rows(stores: Stores, source: Source, values: Mapping[str, pa.Scalar]) -> int:
    log, online, name = stores.log, stores.online, source.name
    rows = erase_rows(log, name, values)
    online.catch_up(log, [source])
    with online.writing(name) as writer:
        # A rebuild that was killed may have left a partial copy of the source behind.
        state = writer.state()
        writer.keep_only(None if state is None else state.space)
        writer.flush()
    online.scrub()
    return rows


def _shared_columns(log: EventLog, source: Source, entity: Mapping[str, pa.Scalar]) -> set[frozenset[str]]:
    """The sets of columns in which rows of others have the entity's values, as `device` in `user=7, device="ios"`."""
    everything = frozenset(entity)
    if len(entity) == 1:
        return set()
    if log.contents(source.name) is None:
        # The rows may be in the user's own files, so any part of the entity may be shared.
        return {everything - {name} for name in entity}
    shared: set[frozenset[str]] = set()
    for rows in log.scan(source, {name: source.input_columns[name] for name in entity}, position=log.position()):
        agrees = [pc.equal(rows[name], value).fill_null(False).to_numpy() for name, value in entity.items()]
        shared.update(_distinct_sets(list(entity), np.column_stack(agrees)))
    return shared - {everything}


def _distinct_sets(names: list[str], flags: NDArray[np.bool_]) -> Counter[frozenset[str]]:
    """Counts the rows of a matrix by the names of the columns in which they are true. Rows with none are left out."""
    places = [str(place) for place in range(len(names))]
    table = pa.table(list(flags[flags.any(axis=1)].T), places)
    groups = table.group_by(places, use_threads=False).aggregate([([], "count_all")]).to_pylist()
    return Counter({frozenset(compress(names, map(group.get, places))): group["count_all"] for group in groups})


def erase_requests(
    stores: Stores, entity: Mapping[str, object], shared: Collection[frozenset[str]] = ()
) -> tuple[int, Counter[frozenset[str]]]:
    """Removes the logged requests that name the entity, or whose answers may quote it.

    A request with only some of the values stays if all of those are in one of the `shared` sets of columns. Returns
    how many went, and how many stayed for that reason, by the columns that they have.
    """
    # It loads the planner, which an ingest can do without.
    from fulmen.platform.request_log import RequestLog

    log, removed, kept = RequestLog(stores.settings), 0, Counter[frozenset[str]]()
    match = partial(_match_requests, entity, shared)
    # Erasures take turns at a file: two that rewrote it at once would each keep a copy of the other's entity.
    turn = partial(stores.log.manifest.transaction, write=True)
    with turn():
        log.delete_drafts()
        waiting = log.files()
    times, seen = {file.written_at for file in waiting}, set(waiting)
    while waiting:
        for file in waiting:
            if (found := log.read(file)) is None:
                continue
            going, doubtful = match(*found)
            kept += doubtful
            if not going.any():
                continue
            with turn():
                if (found := log.read(file)) is None:
                    continue
                session, rows = found
                going, _ = match(session, rows)
                if not going.all():
                    seen.add(log.write(session, rows.filter(~going), file.written_at))
                log.delete(file)
            removed += int(going.sum())
        # Another erasure's copy of a file has the same time, and stands beside that file if it was killed.
        with turn():
            waiting = [file for file in log.files() if file.written_at in times and file not in seen]
        seen.update(waiting)
    return removed, kept


def _match_requests(
    entity: Mapping[str, object], shared: Collection[frozenset[str]], session: "Session", rows: pa.Table
) -> tuple[NDArray[np.bool_], Counter[frozenset[str]]]:
    """Which requests are the entity's, and how many others have only values that it shares."""
    from fulmen.platform.request_log import VALUES

    names = list(entity)
    has_value = np.zeros((len(rows), len(names)), np.bool_)
    is_anothers = np.zeros(len(rows), np.bool_)
    for place, name in enumerate(names):
        has_field = np.zeros(len(rows), np.bool_)
        for carrier in session.carriers.get(name, []):
            values = rows[carrier].combine_chunks()
            has_value[:, place] |= _holds(values, entity[name])
            # An answer does not tell whose request it is, since it may quote any of the entity's neighbours.
            if not carrier.startswith(VALUES):
                has_field |= _holds(values, _ANY)
        is_anothers |= has_field & ~has_value[:, place]
    has_value[is_anothers] = False
    going = np.asarray(has_value.any(axis=1))
    for columns in shared:
        going &= has_value[:, [name not in columns for name in names]].any(axis=1)
    return going, _distinct_sets(names, has_value[~going])


def _holds(values: pa.Array, wanted: Any) -> NDArray[np.bool_]:
    """Which values are the wanted one, or have it among their items or keys."""
    if pa.types.is_map(values.type):
        values = pa.ListArray.from_arrays(values.offsets, values.keys)
    found = np.zeros(len(values), np.bool_)
    if pa.types.is_nested(values.type):
        found[pc.list_parent_indices(values).to_numpy()[_holds(values.flatten(), wanted)]] = True
        return found
    if wanted is _ANY:
        return np.asarray(values.is_valid())
    try:
        # A field may have been cast on its way to being a key.
        return np.asarray(pc.equal(values, pa.scalar(wanted).cast(values.type)).fill_null(False))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return found


def _redact_rejections(stores: Stores, values: Iterable[object]) -> None:
    with stores.registry.write(is_news=False) as registry:
        for value in values:
            # This is how a rejection spells the stored row that a feature failed on.
            registry.queue.redact(f"={value!r:.60} ", "=(erased) ")
    stores.registry.scrub()


def _erase_backfill_work(stores: Stores, source: str) -> list[str]:
    """Returns notes on what had to stay."""
    # A backfill that is still at work there will fail on meeting the erasure, and then removes its own.
    remove_abandoned(scratch_of(stores.settings))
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
    return DoctorReport(problems, notes, rows, rebuilt)


def _unfinished_erasures(log: EventLog) -> Iterator[str]:
    with log.manifest.transaction() as manifest:
        erasures = manifest.unfinished_erasures()
    for erasure in erasures:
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
    return state.generation == (0 if contents is None else contents.generation) and (
        state.begun == NO_BATCH or stores.log.has_batch(source.name, state.begun)
    )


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
