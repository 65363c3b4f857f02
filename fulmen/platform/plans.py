"""Builds the plan of a release from the registry, and finds the earlier versions and weights that it can serve.

Given the plan before it, only the configs that have changed are loaded.
"""

import dataclasses
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

from fulmen.errors import ConfigError, InputError, NotFoundError, suggestion
from fulmen.operators.node import in_order
from fulmen.planner.config import Config, ConfigLoader, collector_paused
from fulmen.planner.plan import Plan
from fulmen.planner.program import Program
from fulmen.planner.references import split_reference
from fulmen.platform.registry.records import ItemKind, ModelColumn
from fulmen.platform.registry.registry import Registry, RegistryReader
from fulmen.platform.registry.releases import COMMITTED
from fulmen.platform.scoring import Scorer, Weights, no_weights
from fulmen.platform.source import weights_in

#: The loader forgets the nodes that left the plan once it has grown by this share, and by this many.
_GROWTH_SHARE = 0.25
_GROWTH_NODES = 1_000
#: Callers choose which earlier versions of models they ask for, so only so many of those stay loaded.
_MAX_EARLIER_SCORERS = 8

#: The scorers that some plan holds, so that a release loads no weights again that it leaves as they are.
_scorers_in_use = WeakValueDictionary[object, Scorer]()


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
    #: How many configs it could not take over from the plan before.
    loaded_configs: int = 0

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
    archive.loaded_configs = len(versions)
    return stale
