"""A project's streams, and what `status`, `doctor`, the metrics and the console say of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from fulmen.errors import InputError, NotFoundError, suggestion
from fulmen.masking import masked_url
from fulmen.platform.settings import SETTINGS_FILE, Settings, require_extra
from fulmen.platform.stores import Stores
from fulmen.platform.streams.offsets import read_consumers, read_offsets
from fulmen.platform.streams.rejects import summarise_rejects


def chosen_streams(settings: Settings, sources: Sequence[object]) -> list[str]:
    """The sources, checked, or else all that have a stream."""
    if not settings.streams:
        raise InputError(f"No source has a stream. Give one a [streams.SOURCE] table in {SETTINGS_FILE}, with its url.")
    for source in sources:
        if not isinstance(source, str):
            raise InputError(f"A stream goes by the name of its source, as text, not by a {type(source).__name__}.")
        if source not in settings.streams:
            raise NotFoundError(f'There is no stream for "{source}".{suggestion(source, settings.streams)}')
    require_extra("confluent_kafka", "kafka", "streams")
    return list(dict.fromkeys(map(str, sources or settings.streams)))


@dataclass(frozen=True)
class StreamStatus:
    source: str
    url: str
    format: str
    #: How many are running.
    consumers: int
    partitions: int
    #: The messages that were not yet read when a consumer last looked. None if none ever has.
    lag: int | None
    #: Messages a second, over the last few seconds.
    rate: float
    #: How many have been read in all, and how many of them were bad.
    messages: int
    rejected: int
    #: The bad ones that are not yet loaded, discarded or erased, and the place and cause of the last.
    set_aside: int
    last_rejection: str | None
    #: What holds up a consumer, or else what the last one ended with.
    error: str | None


def describe_streams(stores: Stores) -> list[StreamStatus]:
    with stores.log.manifest.transaction() as manifest:
        return [_describe(manifest.connection, stores, source) for source in sorted(stores.settings.streams)]


def _describe(connection: sa.Connection, stores: Stores, source: str) -> StreamStatus:
    stream, offsets = stores.settings.streams[source], read_offsets(connection, source).values()
    running, ended = read_consumers(connection, source)
    set_aside, last_rejection = summarise_rejects(connection, source)
    return StreamStatus(
        source,
        masked_url(stream.url),
        stream.format,
        consumers=len(running),
        partitions=len(offsets),
        lag=sum(offset.lag for offset in offsets) if offsets else None,
        rate=round(sum((consumer.rate for consumer in running), 0.0), 1),
        messages=sum(offset.messages for offset in offsets),
        rejected=sum(offset.rejected for offset in offsets),
        set_aside=set_aside,
        last_rejection=last_rejection,
        error=next((consumer.error for consumer in running or ended if consumer.error), None),
    )


def check_streams(stores: Stores) -> tuple[list[str], list[str]]:
    """For `doctor`: the problems, and the notes. It asks no broker."""
    problems, notes, sources = [], [], stores.registered_sources()
    for stream in describe_streams(stores):
        name = stream.source
        if name not in sources:
            notes.append(f"[streams.{name}] feeds a source that is not registered. Release it, or remove the stream.")
        elif stream.error is not None:
            problems.append(f"The stream of {name} is held up. {stream.error}")
        if stream.set_aside:
            notes.append(
                f"Messages for {name} that are set aside: {stream.set_aside:,}. "
                f"`fulmen stream rejects {name} FILE` writes them out."
            )
    return problems, notes
