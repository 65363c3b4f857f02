"""What each registered source holds, how fresh that is, and which features read it."""

from collections import defaultdict
from dataclasses import dataclass

from fulmen.errors import StorageError
from fulmen.masking import masked_url
from fulmen.operators.types import from_micros, utc_text
from fulmen.platform.registry.registry import Registry
from fulmen.platform.registry.served import served_lookups
from fulmen.platform.stores import Stores
from fulmen.platform.streams.status import StreamStatus, describe_streams


@dataclass(frozen=True)
class SourceStatus:
    """Its times are ISO 8601 text in UTC, so that `dataclasses.asdict` gives JSON."""

    name: str
    #: "events" or "table".
    kind: str
    #: Where backfill reads its rows, if that is not the event log.
    path: str | None
    stream: StreamStatus | None
    #: In the event log, where each version and each delete is a row.
    rows: int = 0
    #: The time of the newest row. None if there is none, or if the source has no time.
    newest: str | None = None
    #: How many were ever ingested, and when the last one was.
    batches: int = 0
    ingested_at: str | None = None
    #: How long the oldest batch that the online store lacks has waited. None if that store cannot be read.
    lag_seconds: float | None = 0
    #: Why the lag is unknown.
    error: str | None = None


def describe_sources(stores: Stores) -> list[SourceStatus]:
    """Sorted by name. It reads no row and no config, so it is cheap enough to poll."""
    stored = stores.log.all_contents() if stores.has_rows() else {}
    streams = {stream.source: stream for stream in describe_streams(stores)} if stores.settings.streams else {}
    lags, error = _lags(stores, sorted(stored)) if stored else ({}, None)
    described = []
    for name, source in sorted(stores.registered_sources().items()):
        declared = name, source.kind, source.path and masked_url(source.path), streams.get(name)
        if (contents := stored.get(name)) is None:
            described.append(SourceStatus(*declared))
            continue
        status = SourceStatus(
            *declared,
            rows=contents.rows,
            newest=_text(contents.newest if source.time and contents.rows else None),
            batches=contents.batch_count,
            ingested_at=_text(contents.ingested_at),
            lag_seconds=lags.get(name),
            error=None if name in lags else error,
        )
        described.append(status)
    return described


def _lags(stores: Stores, names: list[str]) -> tuple[dict[str, float], str | None]:
    """It stops at the first failure, since a store that hangs would take its time-out for each source."""
    # This loads Numba, which a command can do without while the project has no rows.
    from fulmen.platform.online.sync import lag_seconds

    lags = {}
    for name in names:
        try:
            lags[name] = round(lag_seconds(stores.online, stores.log, name), 3)
        except StorageError as error:
            return lags, str(error)
    return lags, None


def _text(micros: int | None) -> str | None:
    return None if micros is None else utc_text(from_micros(micros))


def features_by_source(registry: Registry) -> dict[str, list[str]]:
    """The live features and labels that read each source, and as `name@3` the versions that live models pin.

    It loads every live config. A source that nothing reads is left out.
    """
    readers: dict[str, set[str]] = defaultdict(set)
    with registry.read() as reading:
        for served in served_lookups(reading):
            readers[served.lookup.params["source"]].add(served.feature)
    return {source: sorted(features) for source, features in readers.items()}
