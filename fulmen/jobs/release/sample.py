"""Samples requests from stored rows, and measures how far a feature's values shift on them.

A row's keys and columns become the request's fields, and its time gives the request's time.
"""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import StorageError
from fulmen.jobs.release.report import NOT_SAMPLED
from fulmen.jobs.release.validate import ValidationLimits
from fulmen.operators.aggregator import Aggregate
from fulmen.operators.joins import key_of, lags_of
from fulmen.operators.node import COLUMN, NOW, ROW_TIME, Node, in_order, is_field
from fulmen.operators.streams import ALL_HISTORY, LOOKUP, PREVIOUS, parts_of
from fulmen.operators.types import TIME_MAX, TIME_MIN, DType, Kind, from_micros
from fulmen.planner.arrow import arrow_type
from fulmen.planner.layout import TIME
from fulmen.platform.eventlog.files import LogFile
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.registry.replicas import Probe
from fulmen.platform.request_log import CANDIDATE_PREFIX, REQUEST_PREFIX, RequestLog
from fulmen.platform.source import Source
from fulmen.platform.versions import is_delete, part_columns

#: The newest files are read, until they hold this many rows for each request.
_ROWS_PER_REQUEST = 100
_MAX_FILES = 32
_MAX_REQUEST_LOG_FILES = 8
_PROBES = 8


class SampleOrigin(NamedTuple):
    """The stored column that gives a field its values."""

    field: str
    source: str
    column: str


class Recipe(NamedTuple):
    """Where a feature's requests come from. It depends on that feature alone, so other changes cannot affect it."""

    #: The source whose rows give the times.
    anchor: str
    #: For the fields that are keys, or have a column of their own name.
    origins: tuple[SampleOrigin, ...]
    #: The fields that decide which keys are looked up.
    keys: frozenset[str]
    #: No request is made before this time, since its windows would reach purged rows.
    earliest: int
    #: The other fields that take their values from the request log.
    logged: tuple[tuple[str, DType], ...] = ()
    #: For the remaining fields, a column that is only a guess at what callers send.
    guesses: tuple[SampleOrigin, ...] = ()


class Requests(NamedTuple):
    fields: dict[str, pa.Array]
    times: NDArray[np.int64]


class Sampler:
    """The same logs give the same sample."""

    def __init__(
        self, log: EventLog, sources: Mapping[str, Source], size: int, request_log: RequestLog | None = None
    ) -> None:
        self._log, self._sources, self._size, self._request_log = log, sources, size, request_log
        stored = {name: log.contents(name) for name in sorted(sources)}
        self._stored = {name: contents for name, contents in stored.items() if contents and contents.rows}
        self._columns: dict[tuple[str, str], pa.Array] = {}
        self._now = time.time_ns() // 1000

    def recipe(self, nodes: Sequence[Node], *, may_guess: bool = False) -> Recipe | None:
        """None if some field has nothing to come from, or there are no rows at all.

        A field comes from the key that it looks up, or from a column of its name. With `may_guess`, any other field
        comes from the request log, from the column that it is combined with, or from a column of its type. Such values
        serve to compare two versions, but a feature that fails on them may be sound.
        """
        fields = {node.params["name"]: node.type for node in nodes if is_field(node)}
        lookups = [node for node in nodes if node.op is LOOKUP and node.params["source"] in self._stored]
        keys = [
            SampleOrigin(part.params["name"], lookup.params["source"], column)
            for lookup in lookups
            for column, part in key_of(lookup).items()
            if is_field(part)
        ]
        read = [*(origin.source for origin in keys), *(lookup.params["source"] for lookup in lookups)]
        namesakes = [SampleOrigin(name, source, name) for source in (*read, *self._stored) for name in fields]
        fitting = [origin for origin in (*keys, *namesakes) if self._has(origin, fields[origin.field])]
        unstored = sorted(fields.keys() - {origin.field for origin in fitting})
        if unstored and not may_guess:
            return None
        logged = {name: fields[name] for name in unstored if self._logged_values(name, fields[name])}
        guesses = [self._guess(name, fields[name], nodes, read) for name in unstored if name not in logged]
        if None in guesses:
            return None
        guessed = tuple(filter(None, guesses))
        anchors = read or [origin.source for origin in (*fitting, *guessed)]
        if not anchors and (logged or any(node.op is NOW for node in nodes)):
            anchors = list(self._stored)
        # Events have the times at which requests come. A table's rows may have no time at all.
        anchor = min(anchors, key=lambda name: (not self._has_events(name), not self._sources[name].time), default=None)
        if anchor is None:
            return None
        origins: dict[str, SampleOrigin] = {}
        # The anchor's columns come first, so that the fields of a request come from one row.
        for origin in sorted(fitting, key=lambda origin: origin.source != anchor):
            origins.setdefault(origin.field, origin)
        streams = (parts_of(node.inputs[0]) for node in nodes if isinstance(node.op, Aggregate) or node.op is PREVIOUS)
        lags = lags_of(nodes, ALL_HISTORY)
        earliest = self.past_purges(
            (stream.lookup.params["source"], stream.oldest + lags.get(stream.lookup.id, 0)) for stream in streams
        )
        under_keys = in_order(part for lookup in lookups for part in lookup.inputs)
        key_fields = frozenset(node.params["name"] for node in under_keys if is_field(node))
        return Recipe(anchor, tuple(sorted(origins.values())), key_fields, earliest, tuple(logged.items()), guessed)

    def past_purges(self, windows: Iterable[tuple[str, int]]) -> int:
        """The first time at which no window (a source and a length) reaches purged rows, or now if they still do."""
        purges = {name: edge for name in self._stored if (edge := self._served_since(name)) is not None}
        return min(self._now, max((purges[name] + back for name, back in windows if name in purges), default=TIME_MIN))

    def _served_since(self, name: str) -> int | None:
        """From when on the online store is sure to have a source's rows. None if it has all."""
        contents, kept = self._stored[name], self._sources[name].online_retention
        if kept is None:
            return contents.purged_before
        return max(contents.whole_since, (self._now if contents.newest is None else contents.newest) - kept)

    def samples(self, recipe: Recipe) -> list[Requests]:
        """Requests that show what values a feature takes, the most realistic first.

        A request that sees the row it was made from finds no time and no distance between the two. So the first
        sample scores each event at its own time. That shows nothing where each key has one row, so the second comes
        just after the row, and takes all fields but the keys from another row.
        """
        fields, times = self.requests(recipe)
        shifted = np.roll(np.arange(len(times)), 1)
        mixed = {name: values if name in recipe.keys else values.take(shifted) for name, values in fields.items()}
        if not self._has_events(recipe.anchor):
            return [Requests(mixed, times)]
        event_times = np.maximum(self._columns[recipe.anchor, TIME].to_numpy(), recipe.earliest)
        return [Requests(fields, event_times), Requests(mixed, times)]

    def requests(self, recipe: Recipe) -> Requests:
        """Each comes at the first moment at which its row is seen, so that a row on which a feature fails is met."""
        anchor = self._sources[recipe.anchor]
        moments = anchor.available_at, anchor.updated_at
        bounds = [TIME, *(column for column in self._stored[anchor.name].columns if column in moments)]
        self._read(anchor.name, [*bounds, *(column for _, source, column in recipe.origins if source == anchor.name)])
        visible = pc.max_element_wise(*(self._columns[anchor.name, column].cast(pa.int64()) for column in bounds))
        times = np.clip(visible.to_numpy() + 1, recipe.earliest, TIME_MAX)
        if anchor.time is None:
            times = np.full(len(times), self._now)
        rows = np.arange(len(times))
        columns = {name: self._logged_values(name, dtype) for name, dtype in recipe.logged}
        fields = {name: values.take(rows % len(values)) for name, values in columns.items()}
        uses = Counter[tuple[str, str]]()
        for origin in (*recipe.origins, *recipe.guesses):
            field, source, column = origin
            self._read(source, [column])
            values = self._columns[source, column]
            if column == TIME:
                values = values.cast(arrow_type(DType.DATETIME))
            # A guess that shares its column takes another row, or the difference of the two fields would be zero.
            offset = uses[source, column] if origin in recipe.guesses else 0
            fields[field] = values.take((rows + offset) % len(values))
            uses[source, column] += 1
        return Requests(fields, times)

    def _guess(self, field: str, dtype: DType, nodes: Sequence[Node], read: Sequence[str]) -> SampleOrigin | None:
        """The column that the field is combined with, or else any of its type, first from the sources in `read`."""
        columns = list(_combined_columns(field, nodes))
        for source in (*read, *self._stored):
            keys = {column for key in self._sources[source].keys for column in key}
            others = sorted(self._stored[source].columns, key=lambda column: (column in keys, column))
            columns += [(source, column) for column in (*others, TIME)]
        origins = (SampleOrigin(field, source, column) for source, column in columns if source in self._stored)
        return next((origin for origin in origins if self._has(origin, dtype)), None)

    def _logged_values(self, field: str, dtype: DType) -> pa.Array:
        """What callers have sent lately. It is empty if the request log has nothing but nulls for the field."""
        logged = pa.large_list(arrow_type(dtype.element)) if dtype.kind is Kind.LIST else arrow_type(dtype)
        columns = [column for name, column in self._logged_fields if name == field and column.type == logged]
        columns = [column.cast(arrow_type(dtype)) for column in columns]
        values = pa.concat_arrays([pa.nulls(0, arrow_type(dtype)), *columns])
        if values.null_count == len(values):
            return values[:0]
        return values.take(np.random.default_rng(0).choice(len(values), min(self._size, len(values)), replace=False))

    @cached_property
    def _logged_fields(self) -> list[tuple[str, pa.Array]]:
        """The columns of the request log's newest files that hold a field, each with that field's name."""
        fields: list[tuple[str, pa.Array]] = []
        if self._request_log is None:
            return fields
        # A damaged request log must not stop releases. The guess that then takes its place is reported.
        with suppress(StorageError):
            newest = self._request_log.files()[::-1][:_MAX_REQUEST_LOG_FILES]
            for _, rows in filter(None, map(self._request_log.read, newest)):
                for name in rows.column_names:
                    if name.startswith(REQUEST_PREFIX):
                        fields.append((name.removeprefix(REQUEST_PREFIX), rows[name].combine_chunks()))
                    elif name.startswith(CANDIDATE_PREFIX):
                        fields.append((name.removeprefix(CANDIDATE_PREFIX), rows[name].combine_chunks().flatten()))
        return fields

    def _has_events(self, source: str) -> bool:
        return self._sources[source].kind == "events"

    def _has(self, origin: SampleOrigin, dtype: DType) -> bool:
        if origin.column == TIME:
            return dtype is DType.DATETIME and self._sources[origin.source].time is not None
        return self._stored[origin.source].columns.get(origin.column) == dtype

    def _read(self, source: str, columns: Sequence[str]) -> None:
        lacking = [column for column in columns if (source, column) not in self._columns]
        if not lacking:
            return
        contents = self._stored[source]
        types = {column: contents.columns[column] for column in lacking if column != TIME}
        declared = self._sources[source]
        rows = self._log.read(contents, self._newest_files(source), part_columns(declared, types) | types)
        # A delete has few values, or none, so it is a request only if there is nothing else.
        deletes = is_delete(declared, rows)
        usable = np.flatnonzero(~deletes | deletes.all())
        chosen = usable[np.random.default_rng(0).choice(len(usable), min(self._size, len(usable)), replace=False)]
        for column in lacking:
            self._columns[source, column] = rows[column].take(chosen).combine_chunks()

    def _newest_files(self, source: str) -> list[LogFile]:
        files: list[LogFile] = []
        for file in reversed(self._log.files(source, position=self._stored[source].latest.last_sequence)):
            files.append(file)
            if len(files) == _MAX_FILES or sum(taken.rows for taken in files) >= self._size * _ROWS_PER_REQUEST:
                break
        return files


def _combined_columns(field: str, nodes: Sequence[Node]) -> Iterator[tuple[str, str]]:
    """The source and name of each column that meets the field in some node, those that meet it sooner first."""
    columns: dict[str, dict[tuple[str, str], None]] = {}
    reading_field: set[str] = set()
    for node in nodes:
        # The value of an aggregate comes from its arguments, not from the key or the filters of its events.
        inputs = [source for source in node.inputs if source.type is not DType.EVENTS]
        columns[node.id] = dict.fromkeys(column for source in inputs for column in columns[source.id])
        if node.op is COLUMN or node.op is ROW_TIME:
            columns[node.id][node.params["source"], node.params["name"] if node.op is COLUMN else TIME] = None
        elif node.op is LOOKUP:
            columns[node.id] = dict.fromkeys((node.params["source"], column) for column in node.params["key"])
        if (is_field(node) and node.params["name"] == field) or any(source.id in reading_field for source in inputs):
            reading_field.add(node.id)
            yield from columns[node.id]


def make_probes(log: EventLog, sources: Mapping[str, Source], outputs: Sequence[Node]) -> list[Probe]:
    """A few requests for each way in which the features' fields are sampled."""
    sampler = Sampler(log, sources, _PROBES)
    # Every changed feature answers every probe, so they allow for the longest window that there can be.
    read = {node.params["source"] for node in in_order(outputs) if node.op is LOOKUP}
    earliest = sampler.past_purges(
        (name, min(sources[name].retention or ALL_HISTORY, sources[name].online_retention or ALL_HISTORY))
        for name in read & sources.keys()
    )
    recipes, probes = (sampler.recipe(in_order([output])) for output in outputs), []
    distinct = dict.fromkeys(recipe._replace(keys=frozenset(), earliest=earliest) for recipe in recipes if recipe)
    for recipe in distinct:
        fields, times = sampler.requests(recipe)
        for row, micros in enumerate(times.tolist()):
            probes.append(Probe({name: values[row].as_py() for name, values in fields.items()}, from_micros(micros)))
    return probes


@dataclass
class Comparison:
    """A changed feature against its live version, for one model.

    It is given samples in turn, and the first on which the live version varies decides. A constant one gives no
    spread to measure by and hides a change of scale, so a shift on it counts only if no other sample varies. The
    exception is a holdout, whose requests are known to be real.
    """

    change: int
    old: Node
    new: Node
    limits: ValidationLimits
    is_decided: bool = False
    shifts: list[str] = dataclasses.field(default_factory=list)
    holdout_warning: str | None = None
    _constant_requests: int = 0
    _guessed: str = ""

    @property
    def outputs(self) -> dict[str, Node]:
        return {f"old {self.change}": self.old, f"new {self.change}": self.new}

    def add(self, table: pa.Table, *, is_holdout: bool = False, guesses: Sequence[SampleOrigin] = ()) -> None:
        """The table has the columns of `outputs`."""
        old, new = (table[name].combine_chunks() for name in self.outputs)
        self._guessed = ", ".join(
            f'"{field}" from {source}.{"<time>" if column == TIME else column}' for field, source, column in guesses
        )
        requests = "rows of the holdout" if is_holdout else "sampled requests"
        if guesses:
            requests += f" (which take {self._guessed})"
        is_left_to_the_score = is_holdout and self.limits.by_score and varies(old)
        found = [] if is_left_to_the_score else list(shifts(old, new, [self.limits], requests))
        if varies(old) or (is_holdout and found):
            self.is_decided, self.shifts = True, found
        elif is_holdout:
            self.holdout_warning = f"it is constant on the holdout of the model {self.limits.model}."
        else:
            self.shifts, self._constant_requests = self.shifts or found, len(old)

    def warnings(self) -> Iterator[str]:
        if self.holdout_warning:
            yield self.holdout_warning
        if not self.is_decided and self._constant_requests:
            yield f"it is constant on {self._constant_requests:,} sampled requests, so a shift may have gone unseen."
        elif not self.is_decided:
            yield NOT_SAMPLED
        elif self._guessed:
            yield f"its sampled requests take {self._guessed}, which is a guess, so a shift may have gone unseen."


def varies(values: pa.Array) -> bool:
    """Whether a sample has two different values, not counting null."""
    return len(pc.unique(_plain(values))) > 1


def shifts(
    old: pa.Array, new: pa.Array, limits: Sequence[ValidationLimits], sample: str = "sampled requests"
) -> Iterator[str]:
    """What exceeds each model's thresholds."""
    before, after = old.null_count / len(old), new.null_count / len(new)
    shift, unit = distance(old, new)
    empty_before, empty_after = _count_empty(old), _count_empty(new)
    requests = f"on {len(old):,} {sample}"
    for model, max_null_change, max_shift, *_ in limits:
        if abs(new.null_count - old.null_count) > max_null_change * len(old):
            yield (
                f"its null rate goes from {before:.0%} to {after:.0%} {requests}, "
                f"and the model {model} allows a change of {max_null_change:.0%}."
            )
        if abs(empty_after - empty_before) > max_null_change * len(old):
            yield (
                f"its share of empty values goes from {empty_before / len(old):.0%} to {empty_after / len(new):.0%} "
                f"{requests}, and the model {model} allows a change of {max_null_change:.0%}."
            )
        if shift > max_shift:
            yield (
                f"its distribution shifts by {shift:.3g} {unit} {requests}, and the model {model} allows {max_shift:g}."
            )


def _count_empty(values: pa.Array) -> int:
    """Over no rows a list or a map is empty, where another value is null. It then has no items that could shift."""
    return values.to_pylist().count([]) if pa.types.is_nested(values.type) else 0


def _plain(values: pa.Array) -> pa.Array:
    """The values that are not null: of lists and vectors their items, and of maps their values."""
    values = values.drop_null()
    if pa.types.is_map(values.type):
        return pa.array([count for entries in values.to_pylist() for _, count in entries], values.type.item_type)
    return _plain(values.flatten()) if pa.types.is_nested(values.type) else values


def distance(old: pa.Array, new: pa.Array) -> tuple[float, str]:
    """How far apart two samples of a feature are, and in what unit."""
    old, new = _plain(old), _plain(new)
    if len(old) == 0 or len(new) == 0:
        # Nulls and empty values have a threshold of their own.
        return 0.0, ""
    if pa.types.is_string(old.type) or pa.types.is_large_string(old.type):
        before, after = Counter(old.to_pylist()), Counter(new.to_pylist())
        moved = sum(abs(before[text] / len(old) - after[text] / len(new)) for text in before | after) / 2
        return moved, "(the share of its values that are other texts)"
    return _wasserstein(_numbers(old), _numbers(new)), "standard deviations"


def _numbers(values: pa.Array) -> np.ndarray:
    plain = values.cast(pa.int64()) if pa.types.is_timestamp(values.type) else values
    return np.sort(plain.to_numpy(zero_copy_only=False).astype(np.float64))


def _wasserstein(old: np.ndarray, new: np.ndarray) -> float:
    """The mean distance between equal quantiles, over the old values' spread; or over their size, if all are equal.

    Unlike a distance between ranks, it overlooks a tiny change to many equal values, and sees a large one to a few.
    """
    # Scaled first, so that squares of huge values stay finite.
    largest = max(np.abs(old).max(), np.abs(new).max(), 1.0)
    count = max(len(old), len(new))
    places = (np.arange(count) + 0.5) / count
    before, after = (values[(places * len(values)).astype(np.int64)] / largest for values in (old, new))
    size = np.abs(old).max() or 1.0
    spread = size * (old / size).std() if old[0] != old[-1] else size
    return float(np.abs(after - before).mean()) * float(largest) / float(spread)
