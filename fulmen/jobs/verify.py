"""Checks that training matches serving: computes logged requests again by backfill, and compares the values.

A value that differs is then computed twice more, from the log as its replica saw it and from the whole log. If those
give the served and the backfilled value, late rows explain the difference. Otherwise it is a mismatch, unless
rows that the replica saw have left the log since.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fulmen.errors import DefinitionError, InputError, NotFoundError
from fulmen.jobs.backfill.run import replay
from fulmen.jobs.release.sample import distance
from fulmen.operators.types import INT_MAX, INT_MIN, DType, from_micros
from fulmen.planner.chunks import encode_keys
from fulmen.planner.config import Config
from fulmen.planner.layout import SEQUENCE
from fulmen.planner.plan import Plan
from fulmen.planner.program import Program
from fulmen.planner.reader import Fetch, Index
from fulmen.platform.authoring.constants import read_duration
from fulmen.platform.eventlog.deletion import DROP, Removal, removals
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.ingest.values import read_value
from fulmen.platform.memory_store import ChunkedEvents, MemoryReader, SourceStats
from fulmen.platform.plans import load_plan
from fulmen.platform.registry.served import mistyped_column
from fulmen.platform.request_log import WATERMARK, Logged, RequestLog, Session
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores
from fulmen.platform.udf import UdfRunner
from fulmen.platform.versions import log_columns, stored_rows

#: Each path adds floats up in its own order, so they agree only to this fraction of the feature's largest value.
_TOLERANCE = 1e-9
_MAX_EXAMPLES = 3
_MAX_VALUES_KEPT = 2048
#: Each replay reads the event log once, so requests are gathered up to this size first.
_BYTES_REPLAYED_AT_ONCE = 128 << 20

_Positions = NDArray[np.int64]
#: A source's removals, each with the requests that had been able to see some of its rows.
_Removed = list[tuple[Removal, NDArray[np.bool_]]]


class Period(NamedTuple):
    """A span of request times in microseconds, from `since` up to but excluding `until`."""

    since: int
    until: int

    @classmethod
    def read(cls, since: object, until: object) -> Self:
        """Each end is a time, a length before now, or None for no end."""
        now = time.time_ns() // 1000
        period = cls(_moment(since, now, INT_MIN), _moment(until, now, INT_MAX))
        if period.since >= period.until:
            raise InputError(f"The period from {since} until {until} is empty: it has to start before it ends.")
        return period

    def holds(self, times: NDArray[np.int64]) -> NDArray[np.bool_]:
        return (self.since <= times) & (times < self.until)


def _moment(given: object, now: int, default: int) -> int:
    with suppress(DefinitionError):
        return now - read_duration(given, "the length")
    try:
        moment = read_value(given, DType.DATETIME, "An end of the period")
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. Give a time, or a length before now such as 7d.") from None
    return moment if isinstance(moment, int) else default


@dataclass(frozen=True)
class Example:
    fields: dict[str, Any]
    at: datetime
    release: int
    served: Any
    backfilled: Any


@dataclass
class FeatureReport:
    #: How many values were logged: one for each request or candidate.
    values: int = 0
    #: Served and backfilled differ, and no late row explains it.
    mismatches: int = 0
    #: They differ because of rows that were stored after the request, with a time before it.
    late: int = 0
    #: They differ, and rows behind them have since been removed or given another meaning.
    unverifiable: int = 0
    null_rate: float = 0
    #: The share that was not ready.
    failure_rate: float = 0
    examples: list[Example] = field(default_factory=list)
    late_examples: list[Example] = field(default_factory=list)
    #: Against the baseline period: in its standard deviations, or for text the share that moved to other values.
    drift: float | None = None
    baseline_null_rate: float | None = None
    baseline_failure_rate: float | None = None


@dataclass
class VerifyReport:
    requests: int = 0
    baseline_requests: int = 0
    features: dict[str, FeatureReport] = field(default_factory=dict)
    #: How many requests had a value that was not ready, by its cause.
    causes: Counter[str] = field(default_factory=Counter)
    #: How many requests could not be replayed, by the reason.
    skipped: Counter[str] = field(default_factory=Counter)
    #: How many values could not be compared, by the reason.
    unverifiable: Counter[str] = field(default_factory=Counter)

    @property
    def mismatched(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature.mismatches]

    def to_dict(self) -> dict[str, Any]:
        features = {name: asdict(feature) for name, feature in self.features.items()}
        return vars(self) | {"features": features, "mismatched": self.mismatched}


class _Distribution:
    """One feature's served values in one period: counted whole, and kept as an evenly thinned sample."""

    def __init__(self) -> None:
        self.count = self._nulls = self._failures = 0
        self._sample: pa.Array | None = None
        self._stride = 1

    def add(self, values: pa.Array, ready: NDArray[np.bool_]) -> None:
        failures = len(ready) - int(ready.sum())
        self._failures += failures
        self._nulls += values.null_count - failures
        parts = [values.take(np.arange(-self.count % self._stride, len(values), self._stride))]
        self.count += len(values)
        # A release may have changed the feature's type. The values of one type are all that can be compared.
        if self._sample is not None and self._sample.type == values.type:
            parts.insert(0, self._sample)
        sample = pa.concat_arrays(parts)
        while len(sample) > _MAX_VALUES_KEPT:
            sample, self._stride = sample.take(np.arange(0, len(sample), 2)), 2 * self._stride
        self._sample = sample

    @property
    def null_rate(self) -> float:
        return self._nulls / max(self.count, 1)

    @property
    def failure_rate(self) -> float:
        return self._failures / max(self.count, 1)

    def drift_from(self, baseline: "_Distribution") -> float | None:
        old, new = baseline._sample, self._sample
        return None if old is None or new is None or old.type != new.type else distance(old, new)[0]


def verify(stores: Stores, period: Period, baseline: Period | None, features: Sequence[str] | None) -> VerifyReport:
    report = VerifyReport()
    replayer, programs = _Replayer(stores, report), _Programs(stores)
    served: dict[str, _Distribution] = defaultdict(_Distribution)
    before: dict[str, _Distribution] = defaultdict(_Distribution)
    for session, rows in _batches_by_session(RequestLog(stores.settings), [period, *([baseline] if baseline else [])]):
        times = rows["at"].cast(pa.int64()).to_numpy()
        current, earlier = rows.filter(period.holds(times)), rows.filter((baseline or Period(0, 0)).holds(times))
        try:
            program, configs = programs.of(session)
        except NotFoundError as error:
            report.skipped[str(error)] += len(current)
            continue
        configs = {name: config for name, config in configs.items() if _is_chosen(name, features)}
        report.requests += len(current)
        report.baseline_requests += len(earlier)
        report.causes.update(pc.list_flatten(current["causes"]).to_pylist())
        for per_candidate in (False, True):
            scope = {name: config for name, config in configs.items() if config.output.per_candidate == per_candidate}
            for subset, distributions in ((current, served), (earlier, before)):
                if not scope or not len(subset):
                    continue
                logged = Logged.read(subset, program, per_candidate)
                for name in scope:
                    distributions[name].add(logged.values[name], logged.ready[name])
                if subset is current and len(logged.times):
                    replayer.check(session, subset, logged, scope)
    _refuse_empty_check(report, baseline, features, served)
    report.features = {name: _feature_report(report, name, served[name], before.get(name)) for name in sorted(served)}
    return report


def _is_chosen(name: str, features: Sequence[str] | None) -> bool:
    return features is None or any(fnmatchcase(name, glob) for glob in features)


def _batches_by_session(log: RequestLog, periods: Sequence[Period]) -> Iterator[tuple[Session, pa.Table]]:
    waiting: list[tuple[Session, list[pa.Table]]] = []
    size = 0
    for session, rows in filter(None, map(log.read, log.files())):
        times = rows["at"].cast(pa.int64()).to_numpy()
        rows = rows.filter(np.logical_or.reduce([period.holds(times) for period in periods]))
        if not len(rows):
            continue
        if (tables := next((tables for known, tables in waiting if known == session), None)) is None:
            waiting.append((session, tables := []))
        tables.append(rows)
        size += rows.nbytes
        if size > _BYTES_REPLAYED_AT_ONCE:
            yield from ((session, pa.concat_tables(tables)) for session, tables in waiting)
            waiting, size = [], 0
    yield from ((session, pa.concat_tables(tables)) for session, tables in waiting)


class _Programs:
    """Selects each session's features again, at the versions that served it. One plan is held at a time."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._plan: Plan | None = None
        self._loaded_for: tuple[int, tuple[str, ...]] | None = None

    def of(self, session: Session) -> tuple[Program, dict[str, Config]]:
        if self._plan is None or self._loaded_for != (session.release, session.only):
            self._plan = load_plan(self._stores.registry, session.release, self._plan, session.only)[0]
            self._loaded_for = session.release, session.only
        program = self._plan.select(session.features, session.model)
        if (self._plan.id, program.layout) != (session.plan, session.layout):
            raise NotFoundError(f"The plan {session.plan} that served them is not release {session.release}'s here.")
        return program, self._plan.for_training(None if session.model else program.names, session.model)


def _refuse_empty_check(
    report: VerifyReport, baseline: Period | None, features: Sequence[str] | None, served: Collection[str]
) -> None:
    """A check of nothing must not look like a check that passed."""
    if not report.requests:
        skipped = "".join(f" {count} cannot be replayed: {why}" for why, count in report.skipped.items())
        raise InputError(
            "There is no logged request to verify in that period. A server logs the share of its requests that "
            f"request_log_share sets, every request_log_seconds.{skipped}"
        )
    if baseline and not report.baseline_requests:
        raise InputError("No request was logged in the baseline period, so there is nothing to measure drift against.")
    if unmatched := [glob for glob in features or () if not any(_is_chosen(name, [glob]) for name in served)]:
        raise NotFoundError(f'No logged request asked for "{unmatched[0]}".')


def _feature_report(
    report: VerifyReport, name: str, served: _Distribution, before: _Distribution | None
) -> FeatureReport:
    found = report.features.get(name, FeatureReport())
    found = replace(found, values=served.count, null_rate=served.null_rate, failure_rate=served.failure_rate)
    if before is None:
        return found
    return replace(
        found,
        drift=served.drift_from(before),
        baseline_null_rate=before.null_rate,
        baseline_failure_rate=before.failure_rate,
    )


class _Replayer:
    """Backfills logged requests, and finds out why values differ."""

    def __init__(self, stores: Stores, report: VerifyReport) -> None:
        self._stores, self._report = stores, report
        with stores.log.manifest.transaction() as manifest:
            self._position, self._contents = manifest.head.position, manifest.all_contents()
        with stores.registry.read() as registry:
            self._sources = registry.sources()

    def check(self, session: Session, rows: pa.Table, logged: Logged, configs: Mapping[str, Config]) -> None:
        """Adds what differs to the report. A value that was not ready when it was served has nothing to differ from."""
        removed = {source: self._removed(source, rows, logged) for source in session.generations}
        reasons = {name: self._why_not_replayed(config, removed) for name, config in configs.items()}
        for name, reason in reasons.items():
            if reason:
                self._count_unverifiable(name, int(logged.ready[name].sum()), reason)
        configs = {name: config for name, config in configs.items() if not reasons[name]}
        if not configs:
            return
        values, ready = replay(self._stores, configs, pa.table(logged.fields), logged.times, self._position)
        suspects: dict[str, _Positions] = {}
        for place, name in enumerate(configs):
            served = logged.values[name]
            differs = _differing(served, values[name].combine_chunks(), _magnitude(served)) | ~ready[:, place]
            if len(found := np.flatnonzero(differs & logged.ready[name])):
                for reason, is_lost in self._losses(session, configs[name], logged.times, removed):
                    self._count_unverifiable(name, int(is_lost[found].sum()), reason)
                    found = found[~is_lost[found]]
            if len(found):
                suspects[name] = found
        if not suspects:
            return
        is_late = self._explained_by_late_rows(
            rows, logged, values, {name: configs[name] for name in suspects}, suspects
        )
        for name, found in suspects.items():
            feature = self._feature(name)
            late, real = found[is_late[name]], found[~is_late[name]]
            feature.late += len(late)
            feature.mismatches += len(real)
            read = configs[name].needs().fields
            for examples, subset in ((feature.late_examples, late), (feature.examples, real)):
                for row in subset[: _MAX_EXAMPLES - len(examples)].tolist():
                    fields = {field: logged.fields[field][row].as_py() for field in read}
                    both = logged.values[name][row].as_py(), values[name][row].as_py()
                    examples.append(Example(fields, from_micros(int(logged.times[row])), session.release, *both))

    def _why_not_replayed(self, config: Config, removed: Mapping[str, _Removed]) -> str | None:
        if mistyped_column(config, self._sources):
            return "a column was given another type"
        # A source that has taken the name of a dropped one may have other columns.
        for source in sorted({index.source for index in config.needs().lookups}):
            if drop := next((gone for gone, hit in removed[source] if gone.cause == DROP and hit.all()), None):
                return f"rows of {source} were {drop.fate}"
        return None

    def _feature(self, name: str) -> FeatureReport:
        return self._report.features.setdefault(name, FeatureReport())

    def _count_unverifiable(self, name: str, count: int, reason: str) -> None:
        if count:
            self._feature(name).unverifiable += count
            self._report.unverifiable[f"{reason} after they were served"] += count

    def _removed(self, source: str, rows: pa.Table, logged: Logged) -> _Removed:
        watermarks = rows[WATERMARK + source].to_numpy()[logged.requests]
        with self._stores.log.manifest.transaction() as manifest:
            later = removals(manifest, source, int(watermarks.min()))
        return [(removal, removal.changes(watermarks)) for removal in later]

    def _losses(
        self, session: Session, config: Config, times: NDArray[np.int64], removed: Mapping[str, _Removed]
    ) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Each reason why a feature's events are no longer what they were, with the requests that it concerns."""
        for index, (back, _) in Program("", {"": config.output}).reach.items():
            source = index.source
            yield from ((f"rows of {source} were {removal.fate}", hit) for removal, hit in removed[source])
            if (stored := self._contents.get(source)) is None:
                continue
            if session.generations[source] not in (None, stored.generation):
                yield f"rows of {source} were given another meaning", np.ones(len(times), np.bool_)
            if stored.purged_before is not None:
                yield f"rows of {source} were purged", times - back < stored.purged_before

    def _explained_by_late_rows(
        self,
        rows: pa.Table,
        logged: Logged,
        values: pa.Table,
        configs: Mapping[str, Config],
        suspects: dict[str, _Positions],
    ) -> dict[str, NDArray[np.bool_]]:
        """True where the log as the replica saw it gives what was served, and the whole log what was backfilled."""
        program = Program("", {name: config.output for name, config in configs.items()})
        sources = sorted({index.source for index in program.reach})
        asked = np.unique(np.concatenate(list(suspects.values())))
        watermarks_by_source = [rows[WATERMARK + source].to_numpy()[logged.requests] for source in sources]
        by_watermarks: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for row in asked.tolist():
            by_watermarks[tuple(int(of_source[row]) for of_source in watermarks_by_source)].append(row)

        loader = _KeyLoader(self._stores.log, self._position, self._sources, program.needs.lookups)
        explained = {name: np.zeros(len(logged.times), np.bool_) for name in configs}
        with UdfRunner(self._stores.settings.udf_timeout, for_backfill=True) as udfs:

            def compute(subset: _Positions, watermarks: Mapping[str, int]) -> pa.Table:
                fields = {field: column.take(subset) for field, column in logged.fields.items()}
                results = program.run_batches(fields, logged.times[subset], loader.as_of(watermarks), udfs)
                return pa.concat_tables(result.to_arrow() for _, result in results)

            # All rows at once first, so that the reader goes through the log once for their keys.
            now, seen = compute(asked, {}), []
            for watermarks, subset in by_watermarks.items():
                seen.append(compute(np.array(subset), dict(zip(sources, watermarks, strict=True))))
        then = pa.concat_tables(seen).take(np.argsort(np.concatenate(list(by_watermarks.values()))))
        for name in configs:
            served, scale = logged.values[name], _magnitude(logged.values[name])
            as_served = ~_differing(served.take(asked), then[name].combine_chunks(), scale)
            as_backfilled = ~_differing(values[name].take(asked).combine_chunks(), now[name].combine_chunks(), scale)
            changed = _differing(then[name].combine_chunks(), now[name].combine_chunks(), scale)
            explained[name][asked] = as_served & as_backfilled & changed
        return {name: explained[name][found] for name, found in suspects.items()}


class _KeyLoader:
    """Loads from the event log the histories of only those keys that a `MemoryReader` is asked for."""

    def __init__(
        self, log: EventLog, position: int, sources: Mapping[str, Source], lookups: Mapping[Index, Mapping[str, DType]]
    ) -> None:
        self._log, self._position, self._sources, self._lookups = log, position, sources, lookups
        self._keys: dict[Index, set[bytes]] = defaultdict(set)
        #: The keys' rows as the log has them, in sequence order.
        self._rows: dict[Index, pa.Table] = {}
        self._derived: dict[Index, tuple[int, ChunkedEvents]] = {}

    def as_of(self, watermarks: Mapping[str, int]) -> MemoryReader:
        """A reader that hides each source's rows past its watermark. A source that has none is seen whole."""

        def load(fetch: Fetch) -> tuple[ChunkedEvents, SourceStats]:
            index = fetch.lookup
            if lacking := set(fetch.keys) - self._keys[index]:
                self._load(index, lacking)
            watermark = watermarks.get(index.source, self._position)
            return self._events(index, watermark), SourceStats(watermark=watermark)

        return MemoryReader(load)

    def _events(self, index: Index, watermark: int) -> ChunkedEvents:
        source, rows = self._sources[index.source], self._rows.get(index)
        if rows is None:
            return ChunkedEvents.of([], index.key)
        # A version that is hidden would still end the one before it, so those are derived for each watermark.
        position = self._position if source.updated_at is None else watermark
        if index not in self._derived or self._derived[index][0] != position:
            seen = rows.slice(0, rows[SEQUENCE].to_numpy().searchsorted(position, "right"))
            tables = [stored_rows(source, seen, self._lookups[index])] if len(seen) else []
            self._derived[index] = position, ChunkedEvents.of(tables, index.key)
        return self._derived[index][1]

    def _load(self, index: Index, keys: set[bytes]) -> None:
        self._keys[index] |= keys
        source, wanted = self._sources[index.source], pa.array(self._keys[index], pa.large_binary())
        scan = partial(self._log.scan, source, log_columns(source, self._lookups[index]), position=self._position)

        def has_key(rows: pa.Table) -> pa.Array:
            return pc.is_in(encode_keys([rows[name] for name in index.key]), wanted)

        tables = [rows.filter(has_key(rows)) if index.key else rows for rows in scan()]
        if tables and index.key and source.updated_at is not None:
            # Other versions of these events may have other keys, or none.
            ids = pc.unique(pa.concat_tables(tables)[source.id]).drop_null()
            tables = [rows.filter(pc.or_(has_key(rows), pc.is_in(rows[source.id], ids))) for rows in scan()]
        if tables:
            self._rows[index] = pa.concat_tables(tables)
        self._derived.pop(index, None)


def _differing(served: pa.Array, replayed: pa.Array, scale: float) -> NDArray[np.bool_]:
    """`scale` is `_magnitude(served)`, or that of a column of which `served` is a part."""
    if served.equals(replayed):
        return np.zeros(len(served), np.bool_)
    if pa.types.is_floating(served.type):
        a, b = served.to_numpy(zero_copy_only=False), replayed.to_numpy(zero_copy_only=False)
        return np.asarray(~np.isclose(a, b, rtol=_TOLERANCE, atol=_TOLERANCE * scale, equal_nan=True))
    pairs = zip(served.to_pylist(), replayed.to_pylist(), strict=True)
    return np.array([not _agree(a, b, scale) for a, b in pairs], np.bool_)


def _magnitude(values: pa.Array) -> float:
    while pa.types.is_nested(values.type) and not pa.types.is_map(values.type):
        values = values.flatten()
    if not pa.types.is_floating(values.type):
        return 0.0
    return float(np.abs(values.drop_null().to_numpy()).max(initial=0))


def _agree(a: object, b: object, scale: float) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return abs(a - b) <= _TOLERANCE * (scale + abs(b))
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_agree(*pair, scale) for pair in zip(a, b, strict=True))
    return a == b
