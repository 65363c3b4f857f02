"""Erases entities from every store. Each step is safe to repeat, so running it again finishes it.

The rows are gone for every reader when `erase` returns. Clearing their bytes out of large files is left to the scrub,
so that an erase costs what it removes and several share that work.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import chain, compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import InputError, suggestion
from fulmen.masking import masked
from fulmen.operators.types import DType, Kind
from fulmen.planner.arrow import arrow_type
from fulmen.platform.eventlog.erasure import (
    Searched,
    count_erasure,
    erase_replaced,
    erase_rows,
    erase_unlisted,
    erasing,
    has_traces,
    matching,
    remove_traces,
    targets_of,
)
from fulmen.platform.eventlog.hashing import hash_rows
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.ingest.formats import ReadArguments, ReadOptions
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.ingest.values import read_value
from fulmen.platform.registry.views import registered_source
from fulmen.platform.scratch import remove_abandoned, remove_unfinished, scratch_of
from fulmen.platform.scrub import is_scrub_due, resume_scrub, scrub_after_erase
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from fulmen.platform.streams.rejects import erase_rejects

if TYPE_CHECKING:
    from fulmen.platform.request_log import Session

#: Says whether rows of others have an entity's values in some of its columns. The entity is given by its place.
_Shared = Callable[[frozenset[str], int], bool]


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


def erase(stores: Stores, name: str, given: object, keywords: Mapping[str, Any]) -> EraseReport:
    """`given` and `keywords` are one entity's values by column, or else an input with many and how to read it."""
    sources, log = stores.registered_sources(), stores.log
    source = registered_source(sources, name)
    if given is None or isinstance(given, Mapping):
        entities = _read_entity(source, {**(given or {}), **keywords})
    elif unknown := sorted(keywords.keys() - ReadArguments.__optional_keys__):
        raise InputError(
            f'erase takes either values or an input of many entities, and "{unknown[0]}" is no way to read one.'
        )
    else:
        entities = _read_entities(source, given, ReadOptions(**keywords))
    with erasing(log, name, entities):
        stores.apply_schema_change([source])
        searched: Searched = {}
        targets = targets_of(log, source, entities, searched)
        # Without versions, a listed row with such an id is a repeat, which goes with its row, or an event of its own.
        listed = targets if source.updated_at else targets[:1]
        # These go first, since the ids of the entities' events cannot be found again once the rows are gone.
        messages = erase_rejects(log, source, *listed)
        if targets[1:]:
            erase_replaced(log, source, targets[1:])
        rows = erase_rows(log, name, listed, searched)
        stores.online.catch_up(log, [source])
        scrub_after_erase(stores)
        remove_traces(log, stores.catch_up, rewrite=False)
        erase_unlisted(log, source, targets)
        # Replicas now drop the requests that they have not yet logged, and later answers have nothing of the entity.
        count_erasure(log)
        requests, kept = erase_requests(stores, entities, _shared_with_others(log, source, entities))
        _redact_rejections(stores, entities)
        backfill_notes = _erase_backfill_work(stores, name)
    request_notes = [
        f"Logged requests with only the given {' and '.join(sorted(columns))} were kept, since they may be those of "
        f"others: {count:,}. An erase by that alone removes them, and every row of {name} that has it."
        for columns, count in kept.items()
    ]
    notes = [*_notes(source, sources, set(entities.column_names), rows), *request_notes, *backfill_notes]
    if messages:
        notes.append(f"Messages of the stream that were set aside were erased: {messages:,}.")
    if name in stores.settings.streams:
        notes.append(f"The Kafka topic of {name} was not touched. Its messages that are not yet read will be stored.")
    return EraseReport(name, rows, requests, notes)


def resume_erasures(stores: Stores) -> bool:
    """Goes on where an erase was killed after its commit. Returns whether a scrub is still due. Cheap if none is."""
    if has_traces(stores.log):
        if not is_scrub_due(stores):
            stores.catch_up(stores.registered_sources())
            scrub_after_erase(stores)
        remove_traces(stores.log, stores.catch_up, rewrite=False)
    return resume_scrub(stores)


def _shared_with_others(log: EventLog, source: Source, entities: pa.Table) -> _Shared:
    """As `device` is in `user=7, device="ios"`. The log is read only for the columns that are asked about."""

    @cache
    def shared_in(columns: frozenset[str]) -> NDArray[np.bool_]:
        if log.contents(source.name) is None:
            # The rows may be in the user's own files, so any part of an entity may be shared.
            return np.ones(len(entities), np.bool_)
        parts = entities.select(sorted(columns))
        hashes, is_shared = hash_rows(parts, columns), np.zeros(len(entities), np.bool_)
        for rows in log.scan(source, {name: source.input_columns[name] for name in columns}, position=log.position()):
            is_shared |= np.isin(hashes, hash_rows(rows.filter(matching([parts], rows)), columns))
        return is_shared

    return lambda columns, entity: bool(shared_in(columns)[entity])


def erase_requests(
    stores: Stores, entities: pa.Table, shared: _Shared = lambda columns, entity: False
) -> tuple[int, Counter[frozenset[str]]]:
    """Removes the logged requests that name an entity, or whose answers may quote one.

    A request with only some of an entity's values stays if those are `shared`. Returns how many went, and how many
    stayed for that reason, by the columns that they have.
    """
    # It loads the planner, which an ingest can do without.
    from fulmen.platform.request_log import RequestLog

    log, removed, kept = RequestLog(stores.settings), 0, Counter[frozenset[str]]()
    match = partial(_match_requests, entities, shared)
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
    entities: pa.Table, shared: _Shared, session: "Session", rows: pa.Table
) -> tuple[NDArray[np.bool_], Counter[frozenset[str]]]:
    """Which requests are the entities', and how many others have only values that those share."""
    from fulmen.platform.request_log import VALUES

    names = entities.column_names
    #: By request and column, the entities' values that it has there, each as the first entity with that value.
    found: dict[int, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    has_field = {name: np.zeros(len(rows), np.bool_) for name in names}
    for name in names:
        for carrier in session.carriers.get(name, []):
            requests, values = _items(rows[carrier].combine_chunks())
            # An answer does not tell whose request it is, since it may quote any of the entity's neighbours.
            if not carrier.startswith(VALUES):
                has_field[name][requests] = True
            places = _places(values, entities[name])
            for request, place in zip(requests[places >= 0].tolist(), places[places >= 0].tolist(), strict=True):
                found[request][name].add(place)

    going, doubtful = np.zeros(len(rows), np.bool_), Counter[frozenset[str]]()
    firsts = {name: _places(entities[name], entities[name]) for name in names} if found else {}
    for request, places_by_name in found.items():
        if len(names) == 1:
            going[request] = True
            continue
        nowhere: set[int] = set()
        has_value = np.column_stack([np.isin(firsts[name], list(places_by_name.get(name, nowhere))) for name in names])
        is_anothers = (np.array([has_field[name][request] for name in names]) & ~has_value).any(axis=1)
        kept_with = None
        for entity in np.flatnonzero(has_value.any(axis=1) & ~is_anothers).tolist():
            kept_with = frozenset(compress(names, has_value[entity]))
            if len(kept_with) == len(names) or not shared(kept_with, entity):
                going[request] = True
                break
        if kept_with and not going[request]:
            doubtful[kept_with] += 1
    return going, doubtful


def _items(values: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """The values that are not null, with the row of each. Of lists, those are their items, and of maps their keys."""
    if pa.types.is_map(values.type):
        values = pa.ListArray.from_arrays(values.offsets, values.keys)
    if not pa.types.is_nested(values.type):
        return np.flatnonzero(np.asarray(values.is_valid())), values.drop_null()
    places, items = _items(values.flatten())
    return pc.list_parent_indices(values).to_numpy()[places], items


def _places(values: pa.Array | pa.ChunkedArray, wanted: pa.ChunkedArray) -> NDArray[np.int64]:
    """For each value, the first place at which it is wanted, or -1. A field may have been cast to become a key."""
    try:
        comparable = wanted.cast(values.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        comparable = pa.array([_cast_or_none(value, values.type) for value in wanted], values.type)
    return np.asarray(pc.index_in(values, comparable).fill_null(-1))


def _cast_or_none(value: pa.Scalar, kind: pa.DataType) -> object:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return value.cast(kind).as_py()
    return None


def _redact_rejections(stores: Stores, entities: pa.Table) -> None:
    with stores.registry.write(is_news=False) as registry:
        reasons = "\n".join(registry.queue.reasons_with("="))
        for value in chain.from_iterable(pc.unique(column).to_pylist() for column in entities.columns if reasons):
            # This is how a rejection spells the stored row that a feature failed on.
            if (quoted := f"={value!r:.60} ") in reasons:
                registry.queue.redact(quoted, "=(erased) ")
    stores.registry.scrub()


def _erase_backfill_work(stores: Stores, source: str) -> list[str]:
    """Returns notes on what had to stay."""
    # A backfill that is still at work there will fail on meeting the erasure, and then removes its own.
    remove_abandoned(scratch_of(stores.settings))
    return remove_unfinished(stores.settings, source)


def _erasable_columns(source: Source) -> dict[str, DType]:
    return {name: dtype for name, dtype in source.input_columns.items() if dtype.kind is Kind.PLAIN}


def _read_entity(source: Source, entity: Mapping[str, object]) -> pa.Table:
    columns = _erasable_columns(source)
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
        values[name] = pa.array([value], arrow_type(columns[name]))
    return pa.table(values)


def _read_entities(source: Source, data: object, options: ReadOptions) -> pa.Table:
    """No column is ignored, since an entity without one of its values would match more rows than were meant."""
    # An engine, which imports this module, can do without the readers.
    from fulmen.platform.ingest.pipeline import read_blocks
    from fulmen.platform.ingest.readers import files_in, from_memory

    columns = _erasable_columns(source)
    wanted = ColumnSelection(columns)
    files = files_in(data, wanted, options)
    tables: list[pa.Table] = []
    for given in [from_memory(data, wanted)] if files is None else [file.input(wanted, options) for file in files]:
        for block in read_blocks(given, given.blocks(), columns, (), options, None):
            raw = block.raw
            if unknown := [name for name in raw.names if name not in columns]:
                raise InputError(
                    f'{given.name} has the column "{unknown[0]}", and {source.name} has none to erase by of that name.'
                    f"{suggestion(unknown[0], columns) or ' Give a header, and only the columns that name an entity.'}"
                )
            if not raw.names or (tables and set(raw.names) != set(tables[0].column_names)):
                raise InputError(f"The entities in {given.name} have no columns, or other ones than those before them.")
            tables.append(pa.table({name: block.columns[name] for name in sorted(raw.names)}))
            for name in raw.names:
                if block.columns[name].null_count:
                    place = f"{raw.unit} {raw.number(pc.index(block.columns[name].is_null(), True).as_py())}"
                    raise InputError(f'{given.name}, {place}: the value of "{name}" is null, which names no entity.')
    if not tables:
        raise InputError(f"The input has no rows, so it names no entity of {source.name} to erase.")
    return pa.concat_tables(tables).group_by(tables[0].column_names, use_threads=False).aggregate([])


def _notes(source: Source, sources: Mapping[str, Source], columns: set[str], rows: int) -> list[str]:
    notes = []
    if source.path is not None:
        notes.append(
            f"The files at {masked(source.path)} are yours and were not touched. Backfill reads {source.name} from "
            "them, so remove the rows there too."
        )
    if source.kind == "table" and rows and not columns <= set(source.keys[-1]):
        notes.append(
            f"Other rows of the same keys stay, and an earlier one holds in place of one that was erased. An erase by "
            f"{' and '.join(source.keys[-1])} removes a key's whole history."
        )
    if others := sorted(name for name, other in sources.items() if other != source and columns <= set(other.columns)):
        notes.append(
            f"Other sources have {' and '.join(sorted(columns))} too, and were not erased: {', '.join(others)}."
        )
    return notes
