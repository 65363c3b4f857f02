"""The step that reads: all lookups of one depth go to the reader in one call, each distinct key once."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from fulmen.errors import StorageError
from fulmen.operators.aggregator import TIME_SLOT
from fulmen.operators.jit import Cells, Ints, Kernel, Statuses
from fulmen.operators.machine import address_of
from fulmen.operators.node import Node
from fulmen.operators.streams import StreamParts
from fulmen.operators.types import INT_MAX, INT_MIN, VALID, DType
from fulmen.planner.buffer import FIRST_JOIN, REQUESTS, Buffer, Frame, JoinFrame, forget_after
from fulmen.planner.chunks import KeyParts, encode_key_part, key_parts, number_keys
from fulmen.planner.config import columns_read, index_of
from fulmen.planner.layout import locate
from fulmen.planner.reader import (
    Fetch,
    FetchList,
    History,
    Index,
    RequestFetches,
    RequestHistories,
    SourceFacts,
    Unavailable,
)
from fulmen.planner.steps import Field, SlotMap
from fulmen.planner.tape import Recorder

NO_HISTORY = History(locate([]), np.zeros((0, 2), np.int64), 0)

_REMEDY = "Release the feature again, and make a new engine."


@dataclass
class TimeRange:
    """How far the windows of a lookup go from the request's time, in microseconds."""

    longest: int = 0
    #: The longest of those that need the rows themselves, and cannot work from tiles.
    by_rows: int = 0
    #: The same in a batch, where tiles cannot stand in for rows that its requests see differently.
    by_rows_in_batch: int = 0
    #: How many of the last rows before the request are likely needed, however old they are.
    last_rows: int = 0
    #: Only the windows of a label reach past the request's time.
    ahead: int = 0

    def cover(self, stream: StreamParts, by_rows: bool) -> None:
        if stream.oldest > self.longest:
            self.longest = stream.oldest
        if by_rows and stream.oldest > self.by_rows:
            self.by_rows = stream.oldest
        if -stream.newest > self.ahead:
            self.ahead = -stream.newest


class _FetchedLookup(NamedTuple):
    id: str
    by: Index
    parts: KeyParts
    #: Receives the number of each row's key among the keys fetched.
    slot: int
    reach: TimeRange
    is_table: bool
    frame: int
    is_join: bool
    has_versions: bool


@Kernel
def _time_ranges(cells: Cells, status: Statuses, slot: int, back: int, ahead: int, since: Ints, until: Ints) -> None:
    """Widens each key's range to what its rows need."""
    keys, states, times = cells[slot], status[slot], cells[TIME_SLOT]
    for row in range(len(keys)):
        if states[row] == VALID:
            key, time = np.uint64(keys[row]), times[row]
            since[key], until[key] = min(since[key], time - back), max(until[key], time + ahead)


@Kernel
def _take_codes(cells: Cells, status: Statuses, first_slot: int, codes: Ints) -> int:
    """Moves out the codes of one row's keys, since each is the first of its own fetch. Returns their worst status."""
    worst = VALID
    for number in range(len(codes)):
        codes[number], cells[first_slot + number, 0] = cells[first_slot + number, 0], 0
        worst = max(worst, status[first_slot + number, 0])
    return worst


@Kernel
def _write_histories(registers: Ints, first: int, chunks: Ints, spans: Cells, facts: Ints) -> None:
    """As `Recorder.add_histories` lays them out. This takes a fraction of the time of three assignments in NumPy."""
    count = len(spans)
    for number in range(count):
        registers[first + number] = address_of(chunks)
        registers[first + count + 2 * number] = spans[number, 0]
        registers[first + count + 2 * number + 1] = spans[number, 1]
    for word in range(len(facts)):
        registers[first + 3 * count + word] = facts[word]


class FetchStep:
    """Works on all frames at once. Each lookup comes with the number of its frame, by which `slots` goes too."""

    def __init__(
        self,
        lookups: Sequence[tuple[Node, int]],
        reach: Mapping[str, TimeRange],
        slots: Sequence[SlotMap],
        joins: Collection[str],
        nodes: Sequence[Node],
    ) -> None:
        """`joins` has the IDs of the lookups whose keys come from events. Those of one index share a fetch.

        `nodes` are those of the whole program.
        """
        self._nodes = nodes
        by_fetch: dict[Index | str, list[_FetchedLookup]] = defaultdict(list)
        for node, frame in lookups:
            index, is_table, is_join = index_of(node), node.params["kind"] == "table", node.id in joins
            parts = key_parts([slots[frame][part.id] for part in node.inputs], [part.type for part in node.inputs])
            time_range = TimeRange() if is_table else reach[node.id]
            slot, has_versions = slots[frame].add([node]), "updated_at" in node.params
            by_fetch[index if is_join else node.id].append(
                _FetchedLookup(node.id, index, parts, slot, time_range, is_table, frame, is_join, has_versions)
            )
        self._by_fetch = list(by_fetch.values())

    def widened(self, reach: Mapping[str, TimeRange], nodes: Sequence[Node]) -> "FetchStep":
        """The same step for a program that has more nodes, whose windows may go further."""
        step = FetchStep([], reach, [], (), nodes)
        step._by_fetch = [
            [own if own.is_table else own._replace(reach=reach[own.id]) for own in lookups]
            for lookups in self._by_fetch
        ]
        return step

    def run(self, frame: Frame, buffer: Buffer) -> None:
        fetches, asked = [], []
        for lookups in self._by_fetch:
            if fetch := _fetch_for(lookups, buffer):
                fetches.append(fetch)
                asked.append(lookups)
        if fetches:
            self.keep(_read(fetches, buffer), asked, buffer)

    def keep(
        self, answers: Sequence[History | Unavailable], asked: Sequence[Sequence[_FetchedLookup]], buffer: Buffer
    ) -> None:
        """`asked` has the lookups of each fetch."""
        for lookups, answer in zip(asked, answers, strict=True):
            for lookup in lookups:
                if isinstance(answer, Unavailable):
                    cause: str | None = answer.cause
                elif (cause := self.disagreement(lookup, answer)) is None:
                    buffer.histories[lookup.id] = answer
                    continue
                status = buffer.frames[lookup.frame].status[lookup.slot]
                status[status == VALID] = buffer.status_for(str(cause))

    def disagreement(self, lookup: _FetchedLookup, history: History) -> str | None:
        """Why a lookup would misread the rows, if it is from before their source was declared anew."""
        source = lookup.by.source
        if history.has_versions is not lookup.has_versions and history.has_versions is not None:
            had = "had an" if lookup.has_versions else "had no"
            return f"this version of the feature is from when {source} {had} updated_at. {_REMEDY}"
        for column, stored in history.retyped:
            for dtype in self._types_read.get((source, column), ()):
                if dtype.value != stored:
                    return f'a feature of this request reads "{column}" of {source} as {dtype}, not {stored}. {_REMEDY}'
        return None

    @cached_property
    def _types_read(self) -> dict[tuple[str, str], list[DType]]:
        types = defaultdict(list)
        for source, column, dtype in sorted(columns_read(self._nodes)):
            types[source, column].append(dtype)
        return types

    def record(self, tape: Recorder) -> None:
        """Ends its step itself, since Python reads the store in any case."""
        own = [lookup for lookups in self._by_fetch for lookup in lookups if lookup.frame == REQUESTS]
        recorded = _RecordedFetch(self, own, tape)
        if len(own) < len(self._by_fetch):
            tape.end_step(recorded.run)
            return
        tape.call(forget_after, tape.keys, 0)
        for lookup in own:
            tape.call(number_keys, tape.keys, tape.strings, tape.requests, lookup.parts, lookup.slot)
        worst, *_ = tape.call(_take_codes, tape.requests, own[0].slot, recorded.codes)
        tape.require_at_most(worst, VALID)
        tape.end_step(recorded.run, recorded.read)

    def opening(self, fields: Collection[Field], tape: Recorder) -> "OpeningFetch | None":
        """Instead of `record`, if every key is made of these fields."""
        lookups = [lookup for lookups in self._by_fetch for lookup in lookups]
        by_slot = {field.slot: field for field in fields if not field.per_candidate and field.type is not DType.FLOAT}
        keys = [tuple(map(by_slot.get, lookup.parts["slot"].tolist())) for lookup in lookups]
        if any(lookup.frame != REQUESTS for lookup in lookups) or any(None in key for key in keys):
            return None
        return OpeningFetch(self, lookups, cast(list[tuple[Field, ...]], keys), tape)

    def kernels(self) -> Iterable[Kernel[Any]]:
        return [number_keys, _time_ranges, _take_codes, _write_histories]

    def describe(self) -> Iterable[tuple[str, int]]:
        indexes = sorted({lookups[0].by for lookups in self._by_fetch})
        label = "fetch " + ", ".join(f"{source}[{', '.join(key)}]" for source, key in indexes)
        return [(label, sum(map(len, self._by_fetch)))]


class _AgreedFacts(NamedTuple):
    facts: SourceFacts
    words: Ints
    #: By the ID of each lookup, in their order.
    watermarks: Mapping[str, int]


class _RecordedFetch:
    """Reads for a tape, and writes into its registers what the lookups in the frame of the request have got."""

    def __init__(self, step: FetchStep, lookups: Sequence[_FetchedLookup], tape: Recorder) -> None:
        self._step, self._lookups, self._ids = step, lookups, [lookup.id for lookup in lookups]
        ranges = [([-lookup.reach.longest], [lookup.reach.ahead]) for lookup in lookups]
        self._listed = FetchList([_fetch(own, [], *times, False) for own, times in zip(lookups, ranges, strict=True)])
        #: A store gives the same facts until its rows change, so they are compared with the lookups only then.
        self._agreed: _AgreedFacts | None = None
        self._first_register = tape.add_histories(self._ids)
        self.codes, self._codes = tape.add_words(len(lookups))

    def run(self, buffer: Buffer, registers: Ints) -> None:
        self._step.run(buffer.requests, buffer)
        self._write_each(buffer, registers)

    def read(self, buffer: Buffer, registers: Ints) -> None:
        """The tape has put the keys of all lookups into one pool, and their codes into registers."""
        self.read_keys(buffer, registers, buffer.keys.take(registers[self._codes].tolist()))

    def read_keys(self, buffer: Buffer, registers: Ints, keys: list[bytes]) -> None:
        at: Any = buffer.at
        answers = _read(RequestFetches(self._listed, keys, at), buffer)
        if type(answers) is RequestHistories and not answers.outlines:
            agreed = self._agreed
            if agreed := agreed if agreed and agreed.facts is answers.facts else self._agree_with(answers.facts):
                buffer.histories.whole.append((agreed.watermarks, answers))
                chunks = answers.chunks.addresses
                _write_histories.run(registers, self._first_register, chunks, answers.spans, agreed.words)
                return
        buffer.histories.update(dict.fromkeys(self._ids, NO_HISTORY))
        self._step.keep(answers, [[lookup] for lookup in self._lookups], buffer)
        self._write_each(buffer, registers)

    def _agree_with(self, facts: SourceFacts) -> _AgreedFacts | None:
        if any(map(self._step.disagreement, self._lookups, facts.by_fetch)):
            return None
        words = np.array([_fact_words(history, 1) for history in facts.by_fetch], np.int64).ravel()
        watermarks = {id: history.watermark for id, history in zip(self._ids, facts.by_fetch, strict=True)}
        agreed = self._agreed = _AgreedFacts(facts, words, MappingProxyType(watermarks))
        return agreed

    def _write_each(self, buffer: Buffer, registers: Ints) -> None:
        addresses, spans, facts = [], list[int](), list[int]()
        for history in map(buffer.histories.__getitem__, self._ids):
            # NumPy takes several times as long to tell an address.
            addresses.append(pa.py_buffer(history.chunks.addresses).address)
            spans += history.spans[0].tolist() if len(history.spans) else (0, 0)
            facts += _fact_words(history, len(history.spans))
        words = addresses + spans + facts
        registers[self._first_register : self._first_register + len(words)] = words


class OpeningFetch(_RecordedFetch):
    """A fetch whose keys are fields of the request. It is made before the tape starts, which saves a stop."""

    def __init__(
        self, step: FetchStep, lookups: Sequence[_FetchedLookup], keys: Sequence[tuple[Field, ...]], tape: Recorder
    ) -> None:
        super().__init__(step, lookups, tape)
        self.lookup_ids, self.slots = frozenset(self._ids), [lookup.slot for lookup in lookups]
        self.fields = list(dict.fromkeys(field for key in keys for field in key))
        # The fields are encoded first, and then the keys that have several parts, or none.
        joined = list(dict.fromkeys(key for key in keys if len(key) != 1))
        self._joined = [list(map(self.fields.index, key)) for key in joined]
        places = list(map([*((field,) for field in self.fields), *joined].index, keys))
        #: The part that is each lookup's key. None if they are all the parts, in order.
        self._places = None if places == list(range(len(self.fields) + len(joined))) else places

    def keys_of(self, values: Mapping[Field, Any]) -> list[bytes] | None:
        """None if a field is null or missing."""
        parts = []
        for field in self.fields:
            if (value := values.get(field)) is None:
                return None
            parts.append(encode_key_part(value))
        for places in self._joined:
            parts.append(b"".join(map(parts.__getitem__, places)))
        return parts if self._places is None else list(map(parts.__getitem__, self._places))


def _fact_words(history: History, key_count: int) -> tuple[int, ...]:
    """As `HistoryView` has them."""
    purged_before = INT_MIN if history.purged_before is None else history.purged_before
    return history.watermark, purged_before, key_count, len(history.outlines)


def _read(fetches: Sequence[Fetch], buffer: Buffer) -> Sequence[History | Unavailable]:
    try:
        return buffer.reader.read(fetches)
    except StorageError as error:
        return [Unavailable(str(error))] * len(fetches)


def _fetch_for(lookups: Sequence[_FetchedLookup], buffer: Buffer) -> Fetch | None:
    buffer.keys.forget_after(0)
    for lookup in lookups:
        frame, buffer.histories[lookup.id] = buffer.frames[lookup.frame], NO_HISTORY
        buffer.keys.fill(number_keys.run, buffer.strings.pool, frame.cells, frame.status, lookup.parts, lookup.slot)
    keys, lookup = buffer.keys.to_list(), lookups[0]
    # Even with no key, a label has to know how far the source has come.
    if not keys and not any(other.reach.ahead for other in lookups):
        return None
    count, reach, at = len(keys), lookup.reach, buffer.at
    if lookup.frame >= FIRST_JOIN:
        at = buffer.join_frame(lookup.frame).at if len(lookups) == 1 else None
        if at is None:
            # Tiles serve either one time or the requests of a batch, and these rows are neither.
            return Fetch(lookup.by, keys, *_ranges_of(lookups, count, buffer), lookup.is_table, is_join=lookup.is_join)
    if at is None:
        since, until = _ranges_of(lookups, count, buffer)
    else:
        since, until = [at - reach.longest] * count, [at + reach.ahead] * count
    return _fetch(lookup, keys, since, until, buffer.slides)


def _fetch(lookup: _FetchedLookup, keys: list[bytes], since: list[int], until: list[int], slides: bool) -> Fetch:
    reach = lookup.reach
    span = reach.longest - max(reach.by_rows, reach.by_rows_in_batch if slides else 0)
    rows_since = None
    # Windows that slide are quicker to compute from the rows. So are short ones at times far apart, though together
    # they cover a long history.
    if span > 0 and not (reach.ahead or slides) and max(until) - min(since) <= 2 * reach.longest:
        rows_since = min(since) + span
    return Fetch(lookup.by, keys, since, until, lookup.is_table, rows_since, span, lookup.is_join, reach.last_rows)


def _ranges_of(lookups: Sequence[_FetchedLookup], count: int, buffer: Buffer) -> tuple[list[int], list[int]]:
    ranges = buffer.scratch.at_least(2 * count)
    since, until = ranges[:count], ranges[count : 2 * count]
    since[:], until[:] = INT_MAX, INT_MIN
    for lookup in lookups:
        frame = buffer.frames[lookup.frame]
        ahead = lookup.reach.ahead + (frame.span if isinstance(frame, JoinFrame) else 0)
        _time_ranges.run(frame.cells, frame.status, lookup.slot, lookup.reach.longest, ahead, since, until)
    return since.tolist(), until.tolist()
