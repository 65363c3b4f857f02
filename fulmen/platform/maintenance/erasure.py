"""Removes an entity from every store. Each step is safe to take again, so running it again finishes it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fulmen.errors import InputError, NotFoundError, suggestion
from fulmen.masking import masked
from fulmen.operators.types import Kind
from fulmen.planner.arrow import arrow_type
from fulmen.platform.eventlog import removal
from fulmen.platform.maintenance.tidying import conform, registered_sources
from fulmen.platform.source import Source
from fulmen.platform.values import read_value

if TYPE_CHECKING:
    from fulmen.platform.stores import Stores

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
    with removal.erasing(stores.log, name, values):
        conform(stores, [source])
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
    rows = removal.erase(log, name, values)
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
    from fulmen.platform import request_log

    # Replicas now drop the requests that they have not yet logged, and later answers have nothing of the entity.
    removal.count_erasure(stores.log)
    column, *others = naming
    requests = request_log.erase(
        stores, column, values[column].as_py(), {name: values[name].as_py() for name in others}
    )
    with stores.registry.write(is_news=False) as registry:
        for value in values.values():
            # As a rejection spells the stored row that a feature failed on.
            registry.queue.redact(f"={value.as_py()!r:.60} ", "=(erased) ")
    stores.registry.scrub()
    return requests


def _erase_backfill_work(stores: "Stores", source: str) -> list[str]:
    """Returns notes on what had to stay."""
    from fulmen.platform import scratch, unfinished

    # A backfill that is still at work there will fail on meeting the erasure, and then removes its own.
    scratch.remove_abandoned(scratch.scratch_of(stores.settings))
    return unfinished.remove_unfinished(stores.settings, source)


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
