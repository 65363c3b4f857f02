"""Feeds sources from their Kafka topics, so that each message counts once.

A `StreamConsumer` runs one source's stream as a series of sessions. A session:

1. takes this consumer's share of the partitions, and reads their offsets from the manifest;
2. checks that the topic is the one that was read, and still has the messages from those offsets on;
3. fetches messages, reads them as a batch, and commits the rows, the bad messages and the new offsets together.

Whatever goes wrong, the session ends and the next one starts from the stored offsets. So there is one way to recover,
be it from a broker that was down, a commit that may have failed, or another consumer that was quicker.
"""

import itertools
import logging
import math
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fulmen.errors import FulmenError, InputError, NotFoundError, StorageError, UnavailableError, listed
from fulmen.platform.background import BackgroundTasks
from fulmen.platform.eventlog.manifest import ManifestTransaction
from fulmen.platform.ingest.pipeline import commit
from fulmen.platform.maintenance import compact_if_due
from fulmen.platform.registry.views import registered_source
from fulmen.platform.runtime.executor import DaemonThreads
from fulmen.platform.runtime.process import release_free_memory
from fulmen.platform.runtime.threads import Periodic
from fulmen.platform.stores import Stores
from fulmen.platform.streams import offsets as stored
from fulmen.platform.streams import rejects
from fulmen.platform.streams.decoding import Decoder
from fulmen.platform.streams.kafka import Fetched, TopicReader
from fulmen.platform.streams.messages import MessageReader
from fulmen.platform.streams.offsets import Offsets, OffsetsMovedError, PartitionOffset

#: How often messages are committed, unless a commit takes longer. Part of its cost is the same for any number of rows.
BATCH_SECONDS = 0.1
#: How often the brokers are asked for the partitions, which also shows that they are up.
DESCRIBE_SECONDS = 2.0
#: The pause after a failure doubles from the first of these to the second.
RETRY_SECONDS = (0.25, 5.0)

_HEARTBEATS_IN_A_LEASE = 4
_SECONDS_BETWEEN_WARNINGS = 60
_NICENESS = 5

_logger = logging.getLogger("fulmen.streams")


@dataclass
class StreamReport:
    """What one call did for one source."""

    messages: int = 0
    #: Fewer than the good messages if some repeat an `id`, or change nothing.
    rows: int = 0
    #: The messages that were set aside, and the place and cause of the last.
    rejected: int = 0
    last_rejection: str | None = None
    #: The messages that were left out because an earlier row has their `id`, although their other values differ.
    differing_ids: int = 0


@dataclass(frozen=True)
class ConsumeReport:
    streams: dict[str, StreamReport]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class StreamConsumer:
    """Any number of them may run for one source, in any processes."""

    def __init__(self, stores: Stores, source: str, stop: threading.Event, *, until_idle: bool = False) -> None:
        self.report = StreamReport()
        self._stores, self._source, self._stop, self._until_idle = stores, source, stop, until_idle
        self._stream, self._name = stores.settings.streams[source], stored.new_consumer_name()
        self._decoder: Decoder | None = None
        self._reader: MessageReader | None = None
        self._registry_edits: int | None = None
        #: With `until_idle`, the offset that each partition has to reach.
        self._goals: dict[int, int] = {}
        self._warned_at = -math.inf
        # The heartbeat's thread shares the rest.
        self._beating = threading.Lock()
        self._heartbeat: Periodic | None = None
        self._consumers = [self._name]
        self._ends: dict[int, int] = {}
        self._error: str | None = None
        self._counted, self._rate = (time.monotonic(), 0), 0.0

    def run(self, waits_for: tuple[type[Exception], ...]) -> None:
        """Runs until it is stopped or idle. Errors of these kinds are tried again, and others are raised."""
        seconds = self._stores.settings.lease_seconds / _HEARTBEATS_IN_A_LEASE
        try:
            with Periodic(self._measure_and_beat, seconds) as self._heartbeat:
                self._run_sessions(waits_for)
        finally:
            with suppress(StorageError):
                self._beat(is_leaving=True)

    def _run_sessions(self, waits_for: tuple[type[Exception], ...]) -> None:
        pause, longest = RETRY_SECONDS
        while not self._stop.is_set():
            try:
                if self._run_session():
                    return
            except OffsetsMovedError:
                self._stop.wait(random.uniform(0, BATCH_SECONDS))
            except Exception as error:
                pause = RETRY_SECONDS[0] if self._error is None else min(2 * pause, longest)
                self._set_error(error, logs=isinstance(error, waits_for))
                if not isinstance(error, waits_for):
                    raise
                self._stop.wait(pause)

    def _run_session(self) -> bool:
        """Returns whether the work is done."""
        self._beat()
        self._current_reader()
        with TopicReader(self._stream) as topic:
            description, consumers = topic.describe(), self._consumers
            offsets = self._starting_offsets(topic, *description, consumers)
            topic.assign({partition: offset.next_offset for partition, offset in offsets.items()})
            described_at = fetched_at = time.monotonic()
            while not (self._stop.is_set() or (consumers != self._consumers and not self._until_idle)):
                if self._until_idle and all(offsets[p].next_offset >= self._goals[p] for p in offsets):
                    self._stores.online.catch_up(self._stores.log, [self._current_reader().source])
                    self._set_error(None)
                    return True
                if time.monotonic() > described_at + DESCRIBE_SECONDS:
                    if topic.describe() != description:
                        break
                    described_at = time.monotonic()
                    release_free_memory()
                # Messages have been gathering since the last fetch, through its commit.
                fetched = topic.fetch(fetched_at + BATCH_SECONDS - time.monotonic())
                fetched_at = time.monotonic()
                self._ends = self._ends | topic.known_ends(offsets)
                offsets |= self._commit(fetched, offsets)
                self._goals |= {p: min(end, self._goals[p]) for p, end in fetched.ends.items() if self._until_idle}
        return False

    def _starting_offsets(
        self, topic: TopicReader, name: str, partitions: int, consumers: list[str]
    ) -> dict[int, PartitionOffset]:
        log, source = self._stores.log, self._source
        with log.manifest.transaction() as manifest:
            offsets = stored.read_offsets(manifest.connection, source)
        if other := next((offset.topic for offset in offsets.values() if offset.topic != name), None):
            raise InputError(
                f"{source} was fed from the topic {other}, and its url now names {name}. Restore the url, or run "
                f"`fulmen stream resume {source}` to read this topic from its oldest message, or with --from-end."
            )
        if added := topic.spans(p for p in range(partitions) if p not in offsets):
            # A new stream starts at the oldest message. A partition that is added later has to be read in full.
            new = {p: PartitionOffset(name, 0 if offsets else span.start, span.stop) for p, span in added.items()}
            with log.manifest.transaction(write=True) as manifest:
                stored.move_offsets(manifest.connection, source, {}, new)
            offsets |= new
        if not self._until_idle:
            offsets = {p: offsets[p] for p in stored.share_of(self._name, consumers, source, len(offsets))}
        spans = topic.spans(p for p in offsets if p < partitions)
        self._ends = {partition: span.stop for partition, span in spans.items()}
        self._goals = self._ends | self._goals
        if rewritten := topic.rewritten(offsets, spans):
            raise InputError(
                f"{topic.topic} no longer has the messages that {source} was fed, in partition {_some(rewritten)}. "
                f"If the topic was made anew, `fulmen stream resume {source}` reads it from its oldest message. If a "
                "broker lost its newest messages, add --from-end, or the older ones would count again."
            )
        if missed := _missed(offsets, spans):
            raise InputError(
                f"{source} has missed {sum(missed.values()):,} messages of {topic.topic}, which Kafka deleted before "
                f"they were read, in partition {_some(missed)}. Ingest their rows from elsewhere if you can. "
                f"`fulmen stream resume {source}` goes on without them."
            )
        return offsets

    def _current_reader(self) -> MessageReader:
        """It is asked for after each fetch, so a message that is sent after a release has its new columns read."""
        with self._stores.registry.read() as registry:
            edits = registry.edits()
            if self._reader is not None and edits == self._registry_edits:
                return self._reader
            source = registered_source(registry.sources(), self._source)
        if self._reader is None or self._reader.source != source:
            self._stores.apply_schema_change([source])
            self._reader = MessageReader(source, is_debezium=self._stream.format == "debezium")
        self._registry_edits = edits
        return self._reader

    def _commit(self, fetched: Fetched, offsets: Offsets) -> Offsets:
        """Returns the offsets that moved."""
        messages, stores = fetched.values, self._stores
        if not messages and all(end <= offsets[partition].next_offset for partition, end in fetched.ends.items()):
            if all(offset.next_offset >= self._ends[partition] for partition, offset in offsets.items()):
                self._set_error(None)
            return {}
        self._decoder = self._decoder or Decoder(self._stream)
        documents, reader = self._decoder.decode(messages), self._current_reader()
        stores.require_fit_readers(reader.source)
        batch, causes = reader.read(documents, fetched.timestamp)
        bad = [self._rejected(fetched, place, documents[place], causes[place]) for place in sorted(causes)]
        moved = self._moved(fetched, offsets, bad)

        def record(manifest: ManifestTransaction) -> None:
            stored.move_offsets(manifest.connection, self._source, offsets, moved)
            rejects.add_rejects(manifest.connection, bad)

        (committed,) = commit(reader.source, [batch], stores.log, lambda: stores.online, in_transaction=record)
        self._count(len(messages), committed.report.rows, bad)
        self._count_differing(committed.report.differing_ids)
        # The rows are safe, and the background tasks will serve them once the online store is back.
        self._set_error(committed.sync_error)
        return moved

    def _rejected(self, fetched: Fetched, place: int, document: object, cause: str) -> rejects.RejectedMessage:
        return rejects.RejectedMessage(
            self._source,
            partition=fetched.partitions[place],
            offset=fetched.offsets[place],
            timestamp=fetched.timestamp(place),
            key=fetched.keys[place],
            value=fetched.values[place],
            document=rejects.stored_document(document),
            cause=rejects.stored_cause(cause),
        )

    def _moved(self, fetched: Fetched, offsets: Offsets, bad: Sequence[rejects.RejectedMessage]) -> Offsets:
        """Offsets have gaps, where a transaction has its marker or a message was compacted away."""
        counts, lasts = Counter(fetched.partitions), dict(zip(fetched.partitions, itertools.count()))
        rejected, moved = Counter(message.partition for message in bad), {}
        for partition in offsets.keys() & {*lasts, *fetched.ends}:
            offset = offsets[partition]
            next_offset = max(offset.next_offset, fetched.ends.get(partition, 0))
            if (last := lasts.get(partition)) is not None:
                offset = replace(offset, last_offset=fetched.offsets[last], last_checksum=fetched.checksum(last))
                next_offset = max(next_offset, fetched.offsets[last] + 1)
            moved[partition] = replace(
                offset,
                next_offset=next_offset,
                end_offset=max(next_offset, self._ends[partition]),
                messages=offset.messages + counts[partition],
                rejected=offset.rejected + rejected[partition],
            )
        return moved

    def _count(self, messages: int, rows: int, bad: Sequence[rejects.RejectedMessage]) -> None:
        report = self.report
        report.messages += messages
        report.rows += rows
        report.rejected += len(bad)
        if not bad:
            return
        report.last_rejection = f"partition {bad[-1].partition}, offset {bad[-1].offset}: {bad[-1].cause}"
        if not self._until_idle and time.monotonic() > self._warned_at + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            # The cause is left out, since it quotes values, and no erase reaches a log.
            _logger.warning("Bad messages for %s are being set aside. `fulmen status` says why.", self._source)

    def _count_differing(self, count: int) -> None:
        if count and not self.report.differing_ids:
            _logger.warning(
                "Messages are left out whose id is that of an earlier row, although their other values differ. If "
                "they are corrections, declare %s with updated_at.",
                self._source,
            )
        self.report.differing_ids += count

    def _set_error(self, error: Exception | None, *, logs: bool = True) -> None:
        is_foreseen = isinstance(error, FulmenError | None)
        cause = str(error) if is_foreseen else f"It failed with {error!r}"
        text = None if error is None else rejects.stored_cause(cause)
        if text == self._error:
            return
        self._error = text
        if error is None:
            _logger.warning("The stream of %s goes on.", self._source)
        elif logs:
            _logger.warning("The stream of %s is held up. %s", self._source, text, exc_info=not is_foreseen and error)
        if self._heartbeat is not None:
            self._heartbeat.wake()

    def _measure_and_beat(self) -> None:
        (then, counted), now = self._counted, time.monotonic()
        if now - then > BATCH_SECONDS:
            self._counted = now, self.report.messages
            self._rate = (self._counted[1] - counted) / (now - then)
        self._beat()

    def _beat(self, *, is_leaving: bool = False) -> None:
        lease_seconds = 0 if is_leaving else self._stores.settings.lease_seconds
        with self._beating, self._stores.log.manifest.transaction(write=True) as manifest:
            stored.note_ends(manifest.connection, self._source, self._ends)
            self._consumers = stored.renew_consumer(
                manifest.connection, self._source, self._name, lease_seconds, self._rate, self._error
            )


def _missed(offsets: Offsets, spans: Mapping[int, range]) -> dict[int, int]:
    counts = {p: spans[p].start - offset.next_offset for p, offset in offsets.items() if p in spans}
    return {partition: count for partition, count in counts.items() if count > 0}


def _some(partitions: Iterable[int]) -> str:
    return listed([str(partition) for partition in sorted(partitions)])


def consume(stores: Stores, sources: Sequence[str], *, until_idle: bool, stop: threading.Event) -> ConsumeReport:
    """A stream that needs its user ends, and the others go on. Its error is raised once they have ended too."""
    # A topic may be made only with its first message, and a database may be restarted.
    waits_for = (UnavailableError,) if until_idle else (UnavailableError, NotFoundError, StorageError)
    consumers = {source: StreamConsumer(stores, source, stop, until_idle=until_idle) for source in sources}
    errors: list[BaseException] = []
    with BackgroundTasks(stores):
        runs = {DaemonThreads().submit(consumer.run, waits_for): source for source, consumer in consumers.items()}
        try:
            for run in as_completed(runs):
                if (error := run.exception()) is not None:
                    errors.append(error)
                    if not (until_idle or all(other.done() for other in runs)):
                        _logger.warning("The stream of %s has ended, and the others go on. %s", runs[run], error)
        except BaseException:
            stop.set()
            wait(runs)
            raise
    if errors:
        is_one = len(errors) == 1 or not all(isinstance(error, FulmenError) for error in errors)
        raise errors[0] if is_one else InputError("\n".join(map(str, errors)))
    for source in sources:
        compact_if_due(stores, source)
    return ConsumeReport({source: consumer.report for source, consumer in consumers.items()})


@contextmanager
def hosting_consumers(stores: Stores) -> Iterator[None]:
    """For a server. Every stream runs in a thread for the length of the block, and no error ends it."""
    stop = threading.Event()
    consumers = [StreamConsumer(stores, source, stop) for source in stores.settings.streams]
    # Serving comes first. Threads inherit this from the one that starts them.
    os.nice(_NICENESS)
    with BackgroundTasks(stores):
        runs = [DaemonThreads().submit(consumer.run, (Exception,)) for consumer in consumers]
        try:
            yield
        finally:
            stop.set()
            wait(runs)


@dataclass(frozen=True)
class ResumeReport:
    source: str
    #: By partition that was moved, the offset from which it will be read.
    offsets: dict[int, int]
    #: The messages that will never be read: those that Kafka has deleted, and with `from_end` those before the end.
    skipped: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def resume(stores: Stores, source: str, *, from_end: bool) -> ResumeReport:
    """Moves the partitions that cannot be read on from their offsets, or that have none. It leaves the others."""
    with stores.log.manifest.transaction() as manifest:
        before = stored.read_offsets(manifest.connection, source)
    with TopicReader(stores.settings.streams[source]) as topic:
        name, partitions = topic.describe()
        spans = topic.spans(range(partitions))
        known = {partition: offset for partition, offset in before.items() if offset.topic == name}
        rewritten = topic.rewritten(known, spans)
    known = {partition: offset for partition, offset in known.items() if partition not in rewritten}
    after, skipped = {}, 0
    for partition in sorted((spans.keys() - known.keys()) | _missed(known, spans).keys()):
        span, old = spans[partition], before.get(partition, PartitionOffset(name, 0, 0))
        start = span.stop if from_end else span.start
        skipped += start - (old.next_offset if partition in known else span.start)
        after[partition] = PartitionOffset(name, start, span.stop, messages=old.messages, rejected=old.rejected)
    with stores.log.manifest.transaction(write=True) as manifest:
        stored.move_offsets(manifest.connection, source, before, after)
        stored.forget_partitions(manifest.connection, source, first=partitions)
        if after:
            stored.forget_ended_consumers(manifest.connection, source)
    return ResumeReport(source, {partition: offset.next_offset for partition, offset in after.items()}, skipped)


@dataclass(frozen=True)
class LoadRejectsReport:
    source: str
    #: The messages that are no longer set aside because they were good now, and the rows that they added.
    loaded: int
    rows: int
    #: The lines whose messages had been loaded, discarded or erased before.
    skipped: int
    discarded: int
    #: By line, why its message is still bad, and so is still set aside.
    still_bad: dict[int, str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def load_rejects(stores: Stores, name: str, path: Path, *, discard: bool) -> LoadRejectsReport:
    source, stream = registered_source(stores.registered_sources(), name), stores.settings.streams[name]
    mended = rejects.read_mended(path, Decoder(stream))
    timestamps = {message.id: message.timestamp for message in rejects.read_rejects(stores.log, name)}
    ids = [id for id in mended if id in timestamps]
    stores.require_fit_readers(source)
    stores.apply_schema_change([source])
    reader = MessageReader(source, is_debezium=stream.format == "debezium")
    batch, causes = reader.read([mended[id][1] for id in ids], lambda place: timestamps[ids[place]])
    taken = [id for place, id in enumerate(ids) if discard or place not in causes]
    (committed,) = commit(
        source,
        [batch],
        stores.log,
        lambda: stores.online,
        in_transaction=lambda manifest: rejects.take_rejects(manifest.connection, taken),
    )
    if committed.sync_error is not None:
        raise StorageError(f"The messages are loaded, but they are not served yet. {committed.sync_error}")
    still_bad = {mended[ids[place]][0]: rejects.stored_cause(causes[place]) for place in sorted(causes) if not discard}
    loaded, skipped = len(ids) - len(causes), len(mended) - len(ids)
    return LoadRejectsReport(name, loaded, committed.report.rows, skipped, len(taken) - loaded, still_bad)
