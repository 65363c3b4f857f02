"""The engine: the plan of a release, joined to the online store. It is what a replica holds, and `fm.Engine`.

A plan is built from the registry. Given the plan before it, only the configs that have changed are loaded.
"""

import dataclasses
import logging
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import repeat
from operator import contains
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from fulmen.errors import ConfigError, FulmenError, InputError, NotFoundError, suggestion
from fulmen.operators.node import in_order
from fulmen.operators.types import INT_MAX, INT_MIN, TIME_MAX, TIME_MIN, DType, to_micros
from fulmen.planner.config import Config, ConfigLoader, collector_paused
from fulmen.planner.outputs import RunResult, RunResults
from fulmen.planner.plan import Plan
from fulmen.planner.program import Candidates, Field, Program, ReadRequest
from fulmen.planner.reader import Reader
from fulmen.planner.references import split_reference
from fulmen.planner.requests import Rows, Times, naming_request, split_requests
from fulmen.platform.ingest.coerce import BadValue, RawColumn, read_column
from fulmen.platform.ingest.nested import ABSENT, has_field, value_at, values_at, with_nested
from fulmen.platform.ingest.readers import whole_table
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.ingest.values import NoObject, read_value
from fulmen.platform.online.histories import READ_KERNELS
from fulmen.platform.registry.records import ItemKind, ModelColumn
from fulmen.platform.registry.registry import Registry, RegistryReader
from fulmen.platform.registry.releases import COMMITTED
from fulmen.platform.scoring import Scorer, Tensors, Weights, no_weights
from fulmen.platform.source import weights_in
from fulmen.platform.udf import UdfRunner

#: The loader forgets the nodes that left the plan once it has grown by this share, and by this many.
_GROWTH_SHARE = 0.25
_GROWTH_NODES = 1_000
_PLAIN_TYPES: dict[type, DType] = {int: DType.INT, float: DType.FLOAT, str: DType.STR}
#: Callers choose which earlier versions of models they ask for, so only so many of those stay loaded.
_MAX_EARLIER_SCORERS = 8

#: The scorers that some plan holds, so that a release loads no weights again that it leaves as they are.
_scorers_in_use = WeakValueDictionary[object, Scorer]()
_logger = logging.getLogger("fulmen.plan")


class _LoadedConfig(NamedTuple):
    version: int
    #: The config, or why it could not be loaded.
    config: Config | str
    #: How many nodes it adds to `Plan.nodes_before_merge`.
    size: int = 0


class _SharedLoader:
    """One loader for a succession of plans, so that they share their nodes."""

    def __init__(self) -> None:
        self._loader = ConfigLoader()
        self._lock = threading.Lock()
        self._kept: int | None = None

    def load(self, version: int, text: str) -> _LoadedConfig:
        try:
            with self._lock:
                config, size = self._loader.load(text)
        except ConfigError as error:
            return _LoadedConfig(version, str(error))
        return _LoadedConfig(version, config, 0 if config.is_label else size)

    def trim(self, configs: Iterable[Config]) -> None:
        with self._lock:
            if self._kept is not None:
                if len(self._loader) <= self._kept * (1 + _GROWTH_SHARE) + _GROWTH_NODES:
                    return
                self._loader.keep_only(in_order(config.output for config in configs))
            self._kept = len(self._loader)


@dataclass
class ReleaseArchive:
    """The versions that one release can serve. Those that are not live are read when they are first asked for."""

    registry: Registry
    release: int
    #: The last committed release that it includes.
    base: int
    loader: _SharedLoader
    #: The models that the plan is limited to. If it is empty, the plan has everything.
    only: Sequence[str]
    live: dict[str, _LoadedConfig] = dataclasses.field(default_factory=dict)
    #: The versions that its models pin, by reference.
    pinned: dict[str, _LoadedConfig] = dataclasses.field(default_factory=dict)
    #: For each of the plan's models, the SHA-256 of its ONNX file, or None.
    weights: dict[str, str | None] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._scorers: dict[str, Scorer] = {}
        self._earlier_scorers: LRUCache[str, Scorer] = LRUCache(_MAX_EARLIER_SCORERS)
        self._loading, self._recalling = threading.Lock(), threading.Lock()

    def scorer(self, reference: str, program: Program) -> Scorer:
        """Of the model whose program this is. Its file is loaded on first use."""
        if scorer := self._scorers.get(reference):
            return scorer
        with self._recalling:
            if scorer := self._earlier_scorers.get(reference):
                return scorer
        sha256 = self.sha256_of(reference)
        key = reference, sha256, program.names, program.types
        with self._loading:
            if (scorer := _scorers_in_use.get(key)) is None:
                with self.registry.read() as registry:
                    content = registry.model_files.get(sha256)
                columns = dict(zip(program.names, program.types, strict=True))
                scorer = _scorers_in_use[key] = Weights(reference, content, columns).load()
        with self._recalling:
            (self._scorers if reference in self.weights else self._earlier_scorers)[reference] = scorer
        return scorer

    def sha256_of(self, reference: str) -> str:
        """Of the ONNX file of a model that the plan can select."""
        if reference in self.weights:
            sha256 = self.weights[reference]
        else:
            with self.registry.read() as registry:
                sha256 = _stored_sha256(registry, reference, {})
        if sha256 is None:
            raise no_weights(reference)
        return sha256

    def feature(self, name: str, version: int) -> Config:
        if self.only and name not in {*self.live, *(split_reference(reference)[0] for reference in self.pinned)}:
            raise NotFoundError(f'this server is kept to {", ".join(self.only)}, and none of them reads "{name}"')
        with self.registry.read() as registry:
            self._require(registry, ItemKind.FEATURE, name, version)
            return _usable(f"{name}@{version}", self.load(registry, {name: version})[name])

    def model(self, name: str, version: int) -> dict[str, Config]:
        if self.only and name not in self.only:
            raise NotFoundError(f'this server is kept to {", ".join(self.only)}, so it lacks "{name}@{version}"')
        with self.registry.read() as registry:
            self._require(registry, ItemKind.MODEL, name, version)
            return self.columns(registry, registry.model_columns(name, version, self.release), {})

    def columns(
        self, registry: RegistryReader, columns: Sequence[ModelColumn], pinned: dict[str, _LoadedConfig]
    ) -> dict[str, Config]:
        """Adds the pinned versions that it loads to `pinned`."""
        lacking = [column.feature for column in columns if column.pin is None and column.feature not in self.live]
        followed = self.load(registry, registry.live_versions(ItemKind.FEATURE, lacking, self.release))
        configs = {}
        for reference, feature, pin in columns:
            if pin is None:
                loaded = self.live.get(feature) or followed[feature]
            else:
                key = f"{feature}@{pin}"
                loaded = pinned[key] = self.pinned.get(key) or self.load(registry, {feature: pin})[feature]
            configs[reference] = _usable(reference, loaded)
            if configs[reference].is_label:
                raise NotFoundError(f'its column "{reference}" is a label')
        return configs

    def load(self, registry: RegistryReader, versions: Mapping[str, int]) -> dict[str, _LoadedConfig]:
        return {name: self.loader.load(versions[name], text) for name, text in registry.configs(versions).items()}

    def _require(self, registry: RegistryReader, kind: ItemKind, name: str, version: int) -> None:
        history = registry.versions([name] if name.isprintable() else [], self.release).get(name, [])
        numbers = [entry.number for entry in history if entry.kind == kind]
        if not numbers:
            raise NotFoundError(f'there is no {kind} "{name}".{suggestion(name, registry.live_versions(kind))}')
        if version not in numbers:
            raise NotFoundError(f'the {kind} "{name}" has no version {version}: its last is {name}@{numbers[-1]}')
        if kind == ItemKind.MODEL and not registry.live_versions(kind, [name], self.release):
            raise NotFoundError(f'the model "{name}" is retired')


def _stored_sha256(registry: RegistryReader, reference: str, live: Mapping[str, int]) -> str | None:
    name, pin = split_reference(reference)
    return weights_in(registry.configs({name: pin or live[name]})[name])


def scorer_of(plan: Plan, model: object) -> Scorer:
    if not isinstance(model, str):
        raise InputError(f'a model is asked for by name, as in model="ranker" or "ranker@4", not by {model!r}')
    program = plan.select(model=model)
    if not isinstance(plan.archive, ReleaseArchive):
        raise NotFoundError(f'the model "{model}" is not released, and so has no weights.')
    return plan.archive.scorer(model, program)


def _usable(reference: str, loaded: _LoadedConfig) -> Config:
    if isinstance(loaded.config, str):
        raise NotFoundError(f'the feature "{reference}" cannot be loaded: {loaded.config}')
    return loaded.config


@collector_paused()
def load_plan(
    registry: Registry, release: int | None = None, previous: Plan | None = None, only: Sequence[str] = ()
) -> tuple[Plan, int]:
    """The plan of the committed release or of another, and that release's number. `only` keeps it to some models."""
    earlier = previous.archive if previous and isinstance(previous.archive, ReleaseArchive) else None
    with registry.read() as reading:
        committed = reading.live_release()
        release = committed if release is None else release
        loader = earlier.loader if earlier else _SharedLoader()
        archive = ReleaseArchive(registry, release, min(release, committed), loader, only)
        columns = _model_columns(reading, archive, must_exist=earlier is None)
        followed = {column.feature for listed in columns.values() for column in listed if column.pin is None}
        reloaded = _load_live(reading, archive, earlier, followed if only else None)

        models, skipped = {}, {}
        pinned: dict[str, _LoadedConfig] = {}
        for reference, listed in columns.items():
            try:
                models[reference] = archive.columns(reading, listed, pinned)
            except NotFoundError as error:
                skipped[reference] = str(error)
        archive.pinned = pinned
        live_models = reading.live_versions(ItemKind.MODEL, release=release)
        archive.weights = {reference: _stored_sha256(reading, reference, live_models) for reference in models}

    loaded = archive.live | pinned if only else archive.live
    changed, size = None, 0
    if previous and earlier and reloaded is not None and not only:
        changed = reloaded | previous.skipped.keys()
        loaded = {name: loaded[name] for name in changed if name in loaded}
        size = previous.nodes_before_merge - sum(earlier.live[name].size for name in changed if name in earlier.live)
    configs = {name: entry.config for name, entry in loaded.items() if isinstance(entry.config, Config)}
    skipped |= {
        name: cause for name in sorted(loaded.keys() - configs) if isinstance(cause := loaded[name].config, str)
    }
    plan = Plan(configs, skipped, models, archive, weights=archive.weights, previous=previous, changed=changed)
    plan.nodes_before_merge = size + sum(entry.size for entry in loaded.values())
    loader.trim(config for group in (plan.configs, plan.labels, *models.values()) for config in group.values())
    return plan, release


def _model_columns(registry: RegistryReader, archive: ReleaseArchive, must_exist: bool) -> dict[str, list[ModelColumn]]:
    """A server starts only with models that exist. One that is retired later just leaves its plan."""
    live = registry.live_versions(ItemKind.MODEL, release=archive.release)
    columns = {}
    for reference in archive.only or live:
        name, pin = split_reference(reference)
        if name in live and (listed := registry.model_columns(name, pin or live[name], archive.release)):
            columns[reference] = listed
        elif must_exist:
            known = [f"{name}@{live[name]}"] if name in live else live
            raise NotFoundError(f'There is no live model "{reference}".{suggestion(reference, known)}')
    return columns


def _load_live(
    registry: RegistryReader, archive: ReleaseArchive, earlier: ReleaseArchive | None, names: set[str] | None
) -> set[str] | None:
    """Returns the names that it looked up in the registry, or None if that is all of them."""
    stale = names
    if earlier is not None and earlier.only == archive.only:
        is_committed = registry.releases.state(earlier.release) == COMMITTED
        common = min(earlier.release if is_committed else earlier.base, archive.release)
        touched = registry.releases.touched(common, max(earlier.release, archive.release))
        archive.live = earlier.live.copy()
        for name in touched if names is None else touched | (earlier.live.keys() - names):
            archive.live.pop(name, None)
        archive.pinned = {key: pin for key, pin in earlier.pinned.items() if split_reference(key)[0] not in touched}
        stale = touched if names is None else names - archive.live.keys()
    versions = registry.live_versions(ItemKind.FEATURE, stale, archive.release)
    archive.live |= archive.load(registry, versions)
    return stale


class ReadableStore(Protocol):
    def snapshot(self) -> AbstractContextManager[Reader]: ...


class Engine:
    """The live features as one plan, in this process. It is thread-safe, and sees later ingests but not releases."""

    #: The number of the release that it serves: 0 before the first.
    release: int = 0

    def __init__(self, plan: Plan, store: ReadableStore, udfs: UdfRunner | None = None, release: int = 0) -> None:
        self.plan, self.store, self.release = plan, store, release
        self.udfs = udfs or UdfRunner()

    def __repr__(self) -> str:
        return f"<engine of release {self.release}, with {len(self.plan.names):,} features>"

    def warm(self) -> None:
        """Does now what would slow the first requests: loads programs, kernels and weights, and starts UDF workers."""
        for kernel in READ_KERNELS:
            kernel.load()
        for model in (None, *self.plan.models):
            self.plan.select(model=model).warm(self.udfs)
        for model in self.plan.weights:
            try:
                scorer_of(self.plan, model)
            except FulmenError as error:
                _logger.warning("The model %s gives no scores: %s", model, error)

    def get(
        self,
        request: Mapping[str, object],
        candidates: Sequence[Mapping[str, object]] | pa.Table | None = None,
        at: datetime | str | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
    ) -> RunResult:
        """Computes a model's features, or some by name, glob or `name@3`, or all, from the rows before `at` (now).

        `candidates` is a list of dicts, an Arrow table or a DataFrame. Without it, one candidate's fields may stand in
        the request. A field that is left out makes the features that read it not ready. Other fields are ignored.
        """
        program = self.plan.select(features, model)
        values, listed = self._read_fields(program, request, candidates)
        micros = _read_at(at)
        with self.store.snapshot() as reader:
            return program.run_one(values, micros, reader, listed, self.udfs)

    def get_many(
        self,
        requests: Rows,
        candidates: Sequence[Rows | None] | None = None,
        at: Times | None = None,
        features: Sequence[str] | None = None,
        model: str | None = None,
    ) -> RunResults:
        """As `get`, for a list or a table of requests, which run as one batch on one snapshot of the store.

        `candidates` has an entry for each request: its own candidates, or None. `at` is one time, or one for each.
        """
        program, now, read = self.plan.select(features, model), _read_at(None), []
        for number, (request, own, own_time) in enumerate(split_requests(requests, candidates, at)):
            with naming_request(number):
                values, listed = self._read_fields(program, request, own)
                read.append(ReadRequest(values, listed, now if own_time is None else _read_at(own_time)))
        with self.store.snapshot() as reader:
            return program.run_many(read, reader, self.udfs)

    def predict(
        self,
        request: Mapping[str, object],
        candidates: Sequence[Mapping[str, object]] | pa.Table | None = None,
        at: datetime | str | None = None,
        model: str | None = None,
    ) -> Tensors:
        """Runs a model's ONNX file on its features: an array for each output, with a row for each candidate.

        With no candidates it has one row. It raises NotReadyError if one of the model's values is not ready.
        """
        return scorer_of(self.plan, model).predict(self.get(request, candidates, at, model=model))

    @staticmethod
    def _read_fields(
        program: Program, request: Mapping[str, object], candidates: Rows | None
    ) -> tuple[dict[Field, Any], Candidates | None]:
        if type(request) is not dict and not isinstance(request, Mapping):
            raise InputError(f'a request is a dict of fields, as in {{"user_id": 7}}, not a {type(request).__name__}')
        listed = None if candidates is None else read_candidates(candidates, program.fields, request)
        values = {}
        for field in program.fields:
            value: Any = value_at(request, field.name) if "." in field.name else request.get(field.name, ABSENT)
            if value is ABSENT:
                continue
            if not (listed and field.per_candidate):
                # The commonest values skip the general reader, whose checks would slow every request.
                kind = type(value)
                is_plain = _PLAIN_TYPES.get(kind) is field.type and (
                    value.isascii() if kind is str else INT_MIN <= value <= INT_MAX
                )
                values[field] = (
                    value if is_plain else read_value(value, field.type, f'the request field "{field.name}"')
                )
            # An older version of a feature, which a model still pins, may read that name from the request.
            elif (
                listed.size
                and _is_given(request, field.name)
                and not any(other.name == field.name and not other.per_candidate for other in program.fields)
            ):
                raise InputError(
                    f'"{field.name}" is a field of each candidate, but the request has it beside `candidates`. '
                    "Move it into every candidate, or leave `candidates` out to ask for this one alone."
                )
        return values, listed


def read_candidates(given: Any, fields: Sequence[Field], request: Mapping[str, object]) -> Candidates:
    """From a list of dicts or a table. Only the fields that features read are looked at."""
    wanted = [field for field in fields if field.per_candidate]
    nested = {field.name: field.type for field in fields if "." in field.name}
    if hasattr(given, "__arrow_c_stream__"):
        table = whole_table(given)
        if nested:
            table = with_nested(table, ColumnSelection(nested, keep_others=True))
        for field in _request_fields_among(table.columns, fields):
            _require_repeated(table.columns[field.name], field, request)
        present = [field for field in wanted if field.name in table.columns]
        return Candidates(
            table.count, {field: _read_candidate_column(table.columns[field.name], field) for field in present}, {}
        )
    if not isinstance(given, list | tuple) or not all(issubclass(kind, Mapping) for kind in set(map(type, given))):
        raise InputError('candidates is a list of dicts, as in [{"ad_id": 1}, {"ad_id": 2}], or a table')
    for field in _request_fields_among(set().union(nested, *given), fields):
        if repeats := [candidate for candidate in given if _is_given(candidate, field.name)]:
            _require_repeated(values_at(repeats, field.name), field, request)
    columns, lacking = {}, {}
    for field in wanted:
        columns[field] = _read_candidate_column(values_at(given, field.name), field)
        if columns[field].null_count:
            has = map(has_field if field.name in nested else contains, given, repeat(field.name))
            lacking[field] = ~np.fromiter(has, np.bool_, len(given))
    return Candidates(len(given), columns, lacking)


def _is_given(record: Mapping[str, object], name: str) -> bool:
    """A null parent does not count, since a request and its candidates may each have some of that object's fields."""
    if name in record:
        return True
    value = value_at(record, name)
    return not (value is None or value is ABSENT or isinstance(value, NoObject))


def _request_fields_among(names: Collection[str], fields: Sequence[Field]) -> list[Field]:
    return [field for field in fields if not field.per_candidate and field.name in names]


def _require_repeated(column: RawColumn, field: Field, request: Mapping[str, object]) -> None:
    """Candidates may hold a field of the request only if they repeat its value, as the rows of a join do."""
    if has_field(request, field.name):
        with suppress(BadValue):
            values, expected = (
                read_column(column, field.type),
                read_column(values_at([request], field.name), field.type),
            )
            if values.equals(expected.take(np.zeros(len(values), np.intp))):
                return
    raise InputError(
        f'"{field.name}" is a field of the request, and was given in candidates with a value that the request does not '
        "have. Give it once, in the request. If it differs between candidates, declare it with fm.candidate."
    )


def _read_candidate_column(column: RawColumn, field: Field) -> pa.ChunkedArray:
    try:
        return read_column(column, field.type)
    except BadValue as error:
        raise InputError(f'the field "{field.name}" of candidates[{error.row}]: {error}') from None


def _read_at(at: object) -> int:
    if at is None:
        return time.time_ns() // 1000
    # A plain datetime skips the general reader, whose checks would slow every request.
    if type(at) is datetime and TIME_MIN <= (plain := to_micros(at)) <= TIME_MAX:
        return plain
    micros = read_value(at, DType.DATETIME, '"at"')
    if not isinstance(micros, int):
        raise InputError(f'"at" is a datetime or ISO text, not {at!r}')
    return micros
