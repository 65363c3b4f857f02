"""Building the plan of a release from the registry, loading only what an earlier plan lacks."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fulmen.errors import ConfigError, NotFoundError, suggestion
from fulmen.operators.node import in_order
from fulmen.planner.collector import collector_paused
from fulmen.planner.config import Config, ConfigLoader
from fulmen.planner.plan import Plan
from fulmen.planner.references import split_reference
from fulmen.platform.registry import ItemKind, ModelColumn, Reading, Registry
from fulmen.platform.registry.releases import COMMITTED

#: The loader forgets the nodes that left the plan once it has grown by this share, and by this many.
_GROWTH_SHARE = 0.25
_GROWTH_NODES = 1_000


class _Loaded(NamedTuple):
    version: int
    #: Or why it could not be loaded.
    config: Config | str
    size: int = 0


class _Nodes:
    """One loader for a succession of plans, so that they share their nodes."""

    def __init__(self) -> None:
        self._loader = ConfigLoader()
        self._lock = threading.Lock()
        self._kept: int | None = None

    def load(self, version: int, text: str) -> _Loaded:
        try:
            with self._lock:
                return _Loaded(version, *self._loader.load(text))
        except ConfigError as error:
            return _Loaded(version, str(error))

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
    nodes: _Nodes
    #: The models that it is kept to; none for all.
    only: Sequence[str]
    live: dict[str, _Loaded] = field(default_factory=dict)
    #: The versions that its models pin, by reference.
    pinned: dict[str, _Loaded] = field(default_factory=dict)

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
        self, registry: Reading, columns: Sequence[ModelColumn], pinned: dict[str, _Loaded]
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

    def load(self, registry: Reading, versions: Mapping[str, int]) -> dict[str, _Loaded]:
        return {name: self.nodes.load(versions[name], text) for name, text in registry.configs(versions).items()}

    def _require(self, registry: Reading, kind: ItemKind, name: str, version: int) -> None:
        history = registry.versions([name] if name.isprintable() else [], self.release).get(name, [])
        numbers = [one.number for one in history if one.kind == kind]
        if not numbers:
            raise NotFoundError(f'there is no {kind} "{name}".{suggestion(name, registry.live_versions(kind))}')
        if version not in numbers:
            raise NotFoundError(f'the {kind} "{name}" has no version {version}: its last is {name}@{numbers[-1]}')
        if kind == ItemKind.MODEL and not registry.live_versions(kind, [name], self.release):
            raise NotFoundError(f'the model "{name}" is retired')


def _usable(reference: str, loaded: _Loaded) -> Config:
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
        nodes = earlier.nodes if earlier else _Nodes()
        archive = ReleaseArchive(registry, release, min(release, committed), nodes, only)
        columns = _model_columns(reading, archive, must_exist=earlier is None)
        followed = {column.feature for own in columns.values() for column in own if column.pin is None}
        _load_live(reading, archive, earlier, followed if only else None)

        models, skipped = {}, {}
        pinned: dict[str, _Loaded] = {}
        for reference, own in columns.items():
            try:
                models[reference] = archive.columns(reading, own, pinned)
            except NotFoundError as error:
                skipped[reference] = str(error)
        archive.pinned = pinned

    configs, size = {}, 0
    for name, loaded in (archive.live | pinned if only else archive.live).items():
        if isinstance(loaded.config, str):
            skipped[name] = loaded.config
        else:
            configs[name] = loaded.config
            size += 0 if loaded.config.is_label else loaded.size
    nodes.trim(config for group in (configs, *models.values()) for config in group.values())
    plan = Plan(configs, skipped, models, archive)
    plan.nodes_before_merge = size
    return plan, release


def _model_columns(registry: Reading, archive: ReleaseArchive, must_exist: bool) -> dict[str, list[ModelColumn]]:
    """A server starts only with models that exist. One that is retired later just leaves its plan."""
    live = registry.live_versions(ItemKind.MODEL, release=archive.release)
    columns = {}
    for reference in archive.only or live:
        name, pin = split_reference(reference)
        if name in live and (own := registry.model_columns(name, pin or live[name], archive.release)):
            columns[reference] = own
        elif must_exist:
            known = [f"{name}@{live[name]}"] if name in live else live
            raise NotFoundError(f'There is no live model "{reference}".{suggestion(reference, known)}')
    return columns


def _load_live(
    registry: Reading, archive: ReleaseArchive, earlier: ReleaseArchive | None, names: set[str] | None
) -> None:
    stale = names
    if earlier is not None and earlier.only == archive.only:
        is_committed = registry.releases.state(earlier.release) == COMMITTED
        common = min(earlier.release if is_committed else earlier.base, archive.release)
        touched = registry.releases.touched(common, max(earlier.release, archive.release))
        kept = earlier.live.keys() - touched if names is None else (earlier.live.keys() - touched) & names
        archive.live = {name: loaded for name, loaded in earlier.live.items() if name in kept}
        archive.pinned = {key: one for key, one in earlier.pinned.items() if split_reference(key)[0] not in touched}
        stale = touched if names is None else names - kept
    versions = registry.live_versions(ItemKind.FEATURE, stale, archive.release)
    archive.live |= archive.load(registry, versions)
