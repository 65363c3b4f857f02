"""Stores a group of batches, with one commit for each source. Each batch is whole, and fails alone."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

import pyarrow as pa

from fulmen.errors import ConflictError, FulmenError, InputError, NotFoundError, StorageError, listed, suggestion
from fulmen.platform.ingest import Body, Prepared, TooLargeError, prepare
from fulmen.platform.ingest.body import is_json, unpacked
from fulmen.platform.ingest.files import GZIP
from fulmen.platform.ingest.parts import essential_columns
from fulmen.platform.ingest.rows import lacks_columns, misspelling_of
from fulmen.platform.online.staleness import unacknowledged
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from fulmen.serve.api.bodies import BatchReport
from fulmen.serve.api.limits import check_json_rows, check_row_count
from fulmen.serve.api.refusals import Refusal
from fulmen.serve.rows.writer import UNSURE, Batch

#: How much larger than the largest body its rows may be once decoded: "0," becomes eight bytes, and a null as many.
_GROWTH = 8
_MAX_CHARACTERS_LOGGED = 500

_logger = logging.getLogger("fulmen.rows")


def store_batches(stores: Stores, batches: Sequence[Batch]) -> list[BatchReport | FulmenError]:
    try:
        # Read each time, since a column that was released a moment ago must not be dropped.
        with stores.registry.read() as registry:
            sources = registry.sources()
    except StorageError as error:
        return [error] * len(batches)
    outcomes: dict[int, BatchReport | FulmenError] = {}
    ready: dict[str, dict[int, Prepared]] = defaultdict(dict)
    for number, batch in enumerate(batches):
        try:
            prepared = _read(batch, _source(batch.source, sources), stores.settings)
        except Exception as error:
            outcomes[number] = _as_outcome(error)
        else:
            ready[batch.source][number] = prepared
    for name, own in ready.items():
        outcomes.update(zip(own, _commit(stores, sources[name], list(own.values())), strict=True))
    return [outcomes[number] for number in range(len(batches))]


def _source(name: str, sources: Mapping[str, Source]) -> Source:
    if name not in sources:
        hint = suggestion(name, sources)
        raise NotFoundError(f'No source "{name}" is registered.{hint} `fulmen release` registers a new one.')
    return sources[name]


def _read(batch: Batch, source: Source, settings: Settings) -> Prepared:
    most_bytes, declared = settings.max_body_megabytes << 20, source.input_columns
    optional = declared.keys() - essential_columns(source)
    try:
        body = Body(unpacked(Body(batch.body, batch.media_type, most_bytes)), batch.media_type, most_bytes * _GROWTH)
        if body.content.startswith(GZIP):
            raise InputError("The body is compressed twice.")
        if is_json(body):
            check_json_rows(body.content, settings)
        # The registry keeps every column that was ever declared, and a sender may be older or newer than any of them.
        prepared = prepare(source, body, optional=optional, idempotency_key=batch.idempotency_key)
    except TooLargeError as error:
        raise Refusal(413, f"{error} The limit follows from the server's max_body_megabytes setting.") from None
    if misspelt := [name for name in prepared.absent if misspelling_of(name, prepared.ignored, declared)]:
        raise lacks_columns("the body", misspelt, f"by {source.name}", prepared.ignored, declared)
    if isinstance(prepared.part.rows, pa.Table):
        check_row_count(prepared.part.rows.num_rows, settings)
    return prepared


def _commit(stores: Stores, source: Source, batches: Sequence[Prepared]) -> list[BatchReport | FulmenError]:
    try:
        appended = stores.log.append(source, [batch.part for batch in batches])
    except StorageError as error:
        return [Refusal(503, f"{error}{UNSURE}")] * len(batches)
    except (ConflictError, InputError) as error:
        if len(batches) == 1:
            return [error]
        # Nothing was stored, and the log does not say whose fault it was.
        return [outcome for batch in batches for outcome in _commit(stores, source, [batch])]
    except Exception as error:
        return [_as_outcome(error)] * len(batches)
    with unacknowledged(stores.log, source.name, appended.batch):
        is_served = _catch_up(stores, source)
    for batch in batches:
        if batch.ignored:
            _warn_of_ignored(source.name, listed(batch.ignored)[:_MAX_CHARACTERS_LOGGED])
    return [
        BatchReport(
            source=source.name,
            rows=part.rows if part.counted else part.first_rows,
            replayed=not part.counted,
            served=is_served,
            ignored_columns=batch.ignored,
            absent_columns=batch.absent,
            repeated_ids=part.repeated_ids,
            differing_ids=part.differing_ids,
        )
        for batch, part in zip(batches, appended.parts, strict=True)
    ]


@lru_cache(maxsize=256)
def _warn_of_ignored(source: str, columns: str) -> None:
    """Cached, so that it is logged once. Many senders never read the answer, which lists them each time."""
    _logger.warning("Rows of %s have columns that no release declares, which are not stored: %r", source, columns)


def _catch_up(stores: Stores, source: Source) -> bool:
    """The rows are durable by now, and an error would only have their sender double them."""
    try:
        stores.online.catch_up(stores.log, [source])
    except Exception as error:
        is_foreseen = isinstance(error, FulmenError)
        _logger.warning("Rows of %s are stored, but not served yet: %s", source.name, error, exc_info=not is_foreseen)
        return False
    return True


def _as_outcome(error: Exception) -> FulmenError:
    if isinstance(error, FulmenError):
        return error
    _logger.error("A batch of rows failed.", exc_info=error)
    return Refusal(500, f"The server failed with {type(error).__name__}. Its log has the details.")
