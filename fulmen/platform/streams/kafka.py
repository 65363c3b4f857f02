"""Reads a topic's partitions from given offsets, through librdkafka.

Kafka keeps no offsets for Fulmen, and no consumer group is joined: `offsets.py` says who reads what, and from where.
"""

import re
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import filterfalse
from operator import itemgetter
from typing import Any, Self

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from fulmen.errors import InputError, NotFoundError, UnavailableError
from fulmen.platform.stream_settings import StreamSettings, expanded
from fulmen.platform.streams.offsets import PartitionOffset

#: How long the brokers may take over one answer.
ANSWER_SECONDS = 5.0

#: The limits of one batch.
_MAX_MESSAGES, _MAX_BYTES = 100_000, 64 << 20
#: Fewer than the new objects that set off a garbage collection.
_MESSAGES_AT_ONCE = 500
_DEFAULT_OPTIONS = {
    # librdkafka asks for a name, although no group is joined.
    "group.id": "fulmen",
    "client.id": "fulmen",
    "fetch.wait.max.ms": "50",
    # By default, fetching rests for a second each time that its queue is full.
    "fetch.queue.backoff.ms": "10",
    # Its errors come through a callback too, where they are masked and not repeated.
    "log_level": "0",
}
_REFUSALS = (KafkaError._AUTHENTICATION, KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED)
_ELAPSED = re.compile(r" \(after \d+ms.*")


@dataclass
class Fetched:
    """Messages as columns, in order within each partition.

    The client's own objects are dropped at once, since a large batch of them keeps Python's garbage collector busy.
    """

    partitions: list[Any] = field(default_factory=list)
    offsets: list[Any] = field(default_factory=list)
    #: In milliseconds, and negative where a message has none.
    timestamps: list[int] = field(default_factory=list)
    keys: list[bytes | None] = field(default_factory=list)
    values: list[bytes | None] = field(default_factory=list)
    #: The partitions whose end was reached, with the offset there. It is past any transaction's marker.
    ends: dict[Any, Any] = field(default_factory=dict)

    def add(self, events: list[Message]) -> None:
        """Raises the first error among them."""
        for event in (others := list(filter(Message.error, events))):
            if (error := event.error()) is not None and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            self.ends[event.partition()] = event.offset()
        messages = list(filterfalse(Message.error, events)) if others else events
        self.partitions += map(Message.partition, messages)
        self.offsets += map(Message.offset, messages)
        self.timestamps += map(itemgetter(1), map(Message.timestamp, messages))
        self.keys += map(Message.key, messages)
        self.values += map(Message.value, messages)

    def timestamp(self, place: int) -> int | None:
        return self.timestamps[place] if self.timestamps[place] >= 0 else None

    def checksum(self, place: int) -> int:
        return zlib.crc32(self.values[place] or b"", zlib.crc32(b"%d" % self.timestamps[place]))


class TopicReader:
    """One connection. After any error it has to be closed, since it may have passed messages that it never gave out.

    Its methods raise UnavailableError for whatever may pass by itself.
    """

    def __init__(self, stream: StreamSettings) -> None:
        self._stream = stream
        self._brokers, self.topic = stream.address()
        errors: list[KafkaError] = []
        self._errors = errors
        options = {name: expanded(value) for name, value in stream.options.items()}
        fixed = {
            "bootstrap.servers": self._brokers,
            "enable.auto.commit": False,
            "auto.offset.reset": "error",
            "enable.partition.eof": True,
            "error_cb": errors.append,
        }
        try:
            self._consumer = Consumer(_DEFAULT_OPTIONS | options | fixed)
        except (KafkaException, TypeError, ValueError) as error:
            cause = error.args[0].str() if isinstance(error, KafkaException) else str(error)
            raise InputError(f"The options for {self.topic} cannot be used: {stream.without_secrets(cause)}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._consumer.close()

    def describe(self) -> tuple[str, int]:
        """A name that tells this topic from those of other clusters, and the number of its partitions."""
        with self._explaining():
            cluster = self._consumer.list_topics(self.topic, ANSWER_SECONDS)
            topic = cluster.topics[self.topic]
            if topic.error is not None:
                raise KafkaException(topic.error)
        self._errors.clear()
        return f"{self.topic} of the cluster {cluster.cluster_id}", len(topic.partitions)

    def spans(self, partitions: Iterable[int]) -> dict[int, range]:
        """The offsets that each partition has now."""
        with self._explaining():
            found = {p: self._consumer.get_watermark_offsets(self._at(p), ANSWER_SECONDS) for p in partitions}
        if None in found.values():
            raise self._unavailable("it gave no offsets in time")
        return {partition: range(*span) for partition, span in found.items()}

    def known_ends(self, partitions: Iterable[int]) -> dict[int, int]:
        """The ends as of the last fetch, without asking. A partition that has had no fetch is left out."""
        ends = {p: self._consumer.get_watermark_offsets(self._at(p), cached=True)[1] for p in partitions}
        return {partition: end for partition, end in ends.items() if end >= 0}

    def rewritten(self, offsets: Mapping[int, PartitionOffset], spans: Mapping[int, range]) -> set[int]:
        """The partitions that are not those that were read: they end too early, or have another last message.

        Retention or compaction may have removed that message, which is no sign of anything.
        """
        found = {p for p, offset in offsets.items() if p not in spans or spans[p].stop < offset.next_offset}
        waiting = {
            partition: offset.last_offset
            for partition, offset in offsets.items()
            if partition not in found and offset.last_offset is not None and offset.last_offset in spans[partition]
        }
        self.assign(waiting)
        deadline = time.monotonic() + 2 * ANSWER_SECONDS
        while waiting:
            if time.monotonic() > deadline:
                raise self._unavailable("it gave no messages in time")
            first = self.fetch(ANSWER_SECONDS, most=1)
            for partition in {*first.ends, *first.partitions} & waiting.keys():
                if first.offsets == [waiting[partition]] and first.checksum(0) != offsets[partition].last_checksum:
                    found.add(partition)
                del waiting[partition]
                deadline = time.monotonic() + 2 * ANSWER_SECONDS
                with self._explaining():
                    self._consumer.incremental_unassign([self._at(partition)])
        return found

    def assign(self, starts: Mapping[int, int]) -> None:
        """From now on, `fetch` also reads these partitions, from these offsets."""
        if starts:
            with self._explaining():
                self._consumer.incremental_assign([self._at(*start) for start in starts.items()])

    def fetch(self, seconds: float, most: int = _MAX_MESSAGES) -> Fetched:
        """All that comes within this time, and then whatever is waiting, since a backlog is best stored in bulk."""
        fetched, size, deadline = Fetched(), 0, time.monotonic() + seconds
        with self._explaining():
            while most > 0 and size < _MAX_BYTES:
                asked = min(most, _MESSAGES_AT_ONCE)
                events = self._consumer.consume(asked, max(0, deadline - time.monotonic()))
                fetched.add(events)
                if len(events) < asked:
                    break
                most, size = most - asked, size + sum(map(len, events))
        return fetched

    def _at(self, partition: int, offset: int = 0) -> TopicPartition:
        return TopicPartition(self.topic, partition, offset)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as failure:
            # This runs the callback, whose errors say why a call timed out.
            self._consumer.poll(0)
            errors = [*reversed(self._errors), failure.args[0]]
            if refusal := next((error for error in errors if error.code() in _REFUSALS), None):
                raise InputError(
                    f"Kafka at {self._brokers} refuses to give {self.topic}: {self._said(refusal)}. "
                    "Check the stream's options, and the rights of its user."
                ) from None
            if failure.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise NotFoundError(f'Kafka at {self._brokers} has no topic "{self.topic}".') from None
            telling = (error for error in errors if error.code() != KafkaError._ALL_BROKERS_DOWN)
            raise self._unavailable(self._said(next(telling, errors[0]))) from None

    def _said(self, error: KafkaError) -> str:
        return self._stream.without_secrets(_ELAPSED.sub("", error.str())).rstrip(".")

    def _unavailable(self, cause: str) -> UnavailableError:
        return UnavailableError(f"Waiting for {self.topic} from Kafka at {self._brokers}: {cause}.")
