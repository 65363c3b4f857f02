"""The plan: every live config merged by node ID, from which programs are selected."""

import hashlib
import random
import sys
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple, Protocol

from fulmen.errors import ConfigError, InputError, NotFoundError, suggestion
from fulmen.operators.node import Node, in_order
from fulmen.planner.config import Config, ConfigLoader, collector_paused
from fulmen.planner.program import Program
from fulmen.planner.references import is_glob, literal_prefix, matching, split_reference

_ID_DIGITS = 16
# Callers choose the selections, so the cache of their programs is bounded. The programs for all features and for the
# live models are kept outside it.
_MAX_CACHED_PROGRAMS = 256
_MAX_CACHED_BYTES = 128 << 20
#: About what a program takes for each of its nodes, and its key for each name.
_NODE_BYTES, _NAME_BYTES = 280, 80

#: The features asked for, the name of a model, or None for all features.
_Selection = tuple[str, ...] | str | None
_next_use = count().__next__


class Archive(Protocol):
    """Holds the versions that are not live. Raises NotFoundError for one that it lacks."""

    def feature(self, name: str, version: int) -> Config: ...

    def model(self, name: str, version: int) -> Mapping[str, Config]: ...


@dataclass(slots=True)
class _CachedProgram:
    program: Program
    weight: int
    #: False for a program of an earlier plan, which is brought up to date when it is first asked for.
    is_current: bool = True
    last_use: int = field(default_factory=_next_use)


class _ProgramCache:
    """Thread-safe. Programs of no weight stay.

    To make room it drops the less recently used of two programs chosen at random. Dropping the least recently used of
    all would miss every time once callers take turns with one more list than fits.
    """

    def __init__(self) -> None:
        self._entries: dict[_Selection, _CachedProgram] = {}
        self._lock = threading.Lock()

    def for_next_plan(self, kept: Container[_Selection]) -> "_ProgramCache":
        """Of those that have no weight, it holds only the selections that are `kept`."""
        cache = _ProgramCache()
        with self._lock:
            entries = [(key, entry) for key, entry in self._entries.items() if entry.weight or key in kept]
        cache._entries = {key: replace(entry, is_current=False) for key, entry in entries}
        return cache

    def current(self, key: _Selection) -> Program | None:
        try:
            entry = self._entries[key]
        except (KeyError, TypeError):  # `Plan._expand` explains what is wrong with a key that cannot be hashed.
            return None
        entry.last_use = _next_use()
        return entry.program if entry.is_current else None

    def any(self, key: _Selection) -> Program | None:
        entry = self._entries.get(key)
        return entry.program if entry else None

    def put(self, key: _Selection, program: Program, *, stays: bool) -> Program:
        # A list that repeats its names is far larger than its program. The floor bounds the number of programs.
        size = program.node_count * _NODE_BYTES + len(key or ()) * _NAME_BYTES
        weight = 0 if stays else max(size, _MAX_CACHED_BYTES // _MAX_CACHED_PROGRAMS)
        with self._lock:
            self._entries[key] = added = _CachedProgram(program, weight)
            others = [item for item in self._entries.items() if item[1].weight and item[1] is not added]
            excess = weight + sum(entry.weight for _, entry in others) - _MAX_CACHED_BYTES
            while excess > 0 and others and not stays:
                drawn = random.sample(range(len(others)), min(2, len(others)))
                dropped, entry = others.pop(min(drawn, key=lambda place: others[place][1].last_use))
                del self._entries[dropped]
                excess -= entry.weight
        return program


class _FeatureTable(NamedTuple):
    """The served features in the order of their names, as columns, so that a release need not visit each of them."""

    names: list[str]
    configs: list[Config]
    outputs: list[Node]
    #: What each adds to the text that the plan's ID is a hash of.
    lines: list[str]

    @staticmethod
    def of(by_name: Mapping[str, Config]) -> "_FeatureTable":
        names = sorted(by_name)
        configs = [by_name[name] for name in names]
        outputs = [config.output for config in configs]
        lines = [f"{name} {output.id}" for name, output in zip(names, outputs, strict=True)]
        return _FeatureTable(names, configs, outputs, lines)

    def edited(self, changes: Mapping[str, Config | None]) -> "_FeatureTable":
        """A feature whose config is None is taken out."""
        new = _FeatureTable.of({name: config for name, config in changes.items() if config is not None})
        edited, copied, inserted = _FeatureTable([], [], [], []), 0, 0
        for name in sorted(changes):
            start, stop = bisect_left(self.names, name), bisect_right(self.names, name)
            edited.extend(self, copied, start)
            copied = stop
            if changes[name] is not None:
                edited.extend(new, inserted, inserted + 1)
                inserted += 1
        edited.extend(self, copied, len(self.names))
        return edited

    def extend(self, other: "_FeatureTable", start: int, stop: int) -> None:
        self.names.extend(other.names[start:stop])
        self.configs.extend(other.configs[start:stop])
        self.outputs.extend(other.outputs[start:stop])
        self.lines.extend(other.lines[start:stop])


class Plan:
    """Immutable and thread-safe."""

    def __init__(
        self,
        configs: Mapping[str, Config],
        skipped: Mapping[str, str] | None = None,
        models: Mapping[str, Mapping[str, Config]] | None = None,
        archive: Archive | None = None,
        *,
        weights: Mapping[str, str | None] | None = None,
        previous: "Plan | None" = None,
        changed: Collection[str] | None = None,
    ) -> None:
        """It takes over the programs of a `previous` plan, and rebuilds of each only what has changed.

        With `changed`, it also takes over the configs of all other features, which `configs` need not have.
        """
        served = {name: config for name, config in configs.items() if not config.is_label}
        #: Only a backfill computes labels, so they are no part of `configs`, `names` or the plan's ID.
        self.labels = {name: config for name, config in configs.items() if config.is_label}
        if previous is None or changed is None:
            self._features = _FeatureTable.of(served)
        else:
            self._features = previous._features.edited({name: served.get(name) for name in changed})
            self.labels |= {name: config for name, config in previous.labels.items() if name not in changed}
        self.labels = dict(sorted(self.labels.items()))
        self.names = tuple(self._features.names)
        self.configs = dict(zip(self.names, self._features.configs, strict=True))
        #: Why each feature or model that was left out could not be loaded.
        self.skipped = dict(skipped or {})
        #: Each model's columns, in order.
        self.models = dict(sorted((models or {}).items()))
        self.archive = archive
        #: The SHA-256 of the ONNX file of each model that has one.
        self.weights = {model: sha256 for model, sha256 in sorted((weights or {}).items()) if sha256}
        outputs = []
        for model, columns in self.models.items():
            outputs += [f"{model} {reference} {config.output.id}" for reference, config in columns.items()]
        outputs += [f"{model} {sha256}" for model, sha256 in self.weights.items()]
        self.id = hashlib.sha256("\n".join(self._features.lines + outputs).encode()).hexdigest()[:_ID_DIGITS]
        self._programs: _ProgramCache = (
            previous._programs.for_next_plan({None, *self.models}) if previous else _ProgramCache()
        )
        self._building_all = threading.Lock()

    @cached_property
    def nodes_before_merge(self) -> int:
        return sum(len(in_order([config.output])) for config in self.configs.values())

    @cached_property
    def node_count(self) -> int:
        return len(in_order(config.output for config in self.configs.values()))

    def select(self, features: Sequence[str] | None = None, model: str | None = None) -> Program:
        """The program for a model; or for some names, globs and `name@3`, in their order; or for all, by name."""
        key = tuple(features) if type(features) is list and model is None else _selection(features, model)
        if program := self._programs.current(key):
            return program
        if key is None:
            with self._building_all:
                return self._programs.current(key) or self._programs.put(key, self._build_all(), stays=True)
        if isinstance(key, str):
            return self._programs.put(key, self._build(key, self._columns_of(key)), stays=key in self.models)
        configs = self._expand(key, self.names)
        program = self.select() if tuple(configs) == self.names else self._build(key, configs)
        return self._programs.put(key, program, stays=False)

    def cached(self, features: Sequence[str] | None, model: str | None = None) -> Program | None:
        """The program, if `select` would return it without building it."""
        return self._programs.current(_selection(features, model))

    def names_to_match(self, globs: Iterable[str]) -> int:
        """How many comparisons of a glob with a name `select` would make."""
        return sum(len(_with_prefix(glob, self.names)) for glob in globs)

    def config(self, reference: str) -> Config:
        """Of a live feature, or of `name@3`."""
        if reference in self.configs:
            return self.configs[reference]
        if reference in self.labels:
            return self.labels[reference]
        if reference in self.skipped:
            raise NotFoundError(f'the feature "{reference}" was left out of the plan: {self.skipped[reference]}')
        name, version = split_reference(reference)
        if version is not None and self.archive is not None:
            return self.archive.feature(name, version)
        hint = suggestion(reference, self.names) if self.names else " No feature is live yet: release some first."
        raise NotFoundError(f'there is no live feature "{reference}".{hint}')

    def for_training(
        self, features: Sequence[str] | None = None, model: str | None = None, labels: Sequence[str] | None = None
    ) -> dict[str, Config]:
        """The columns of a backfill: what `select` would give, in which labels may stand too, and then `labels`."""
        names = sorted((*self.names, *self.labels))
        if model is not None:
            _check_model(features, model)
            columns = dict(self._columns_of(model))
        elif features is not None:
            columns = self._expand(_as_patterns(features), names)
        else:
            columns = {name: self.config(name) for name in (names if labels is None else self.names)}
        added = self._expand(_as_patterns(() if labels is None else labels), tuple(self.labels))
        if other := next((name for name, config in added.items() if not config.is_label), None):
            raise InputError(f'"{other}" is a feature, not a label: list it under features')
        return columns | added

    def _columns_of(self, reference: str) -> Mapping[str, Config]:
        if reference in self.models:
            return self.models[reference]
        if reference in self.skipped:
            raise NotFoundError(f'the model "{reference}" was left out of the plan: {self.skipped[reference]}')
        name, version = split_reference(reference)
        if version is None or self.archive is None:
            raise NotFoundError(f'there is no model "{reference}".{suggestion(reference, self.models)}')
        return self.archive.model(name, version)

    @collector_paused()
    def _build_all(self) -> Program:
        return self._program_for(None, dict(zip(self.names, self._features.outputs, strict=True)))

    @collector_paused()
    def _build(self, key: _Selection, configs: Mapping[str, Config]) -> Program:
        if label := next((name for name, config in configs.items() if config.is_label), None):
            raise InputError(f'"{label}" is a label: it tells what happens next, so only a backfill computes it')
        return self._program_for(key, {reference: config.output for reference, config in configs.items()})

    def _program_for(self, key: _Selection, features: Mapping[str, Node]) -> Program:
        earlier = self._programs.any(key)
        return earlier.updated(self.id, features) if earlier else Program(self.id, features)

    def _expand(self, patterns: Sequence[str], names: Sequence[str]) -> dict[str, Config]:
        """`names` are sorted."""
        configs: dict[str, Config] = {}
        seen: set[str] = set()
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise InputError(f"features are names or globs, not {pattern!r}")
            if pattern in seen:
                continue
            seen.add(pattern)
            found = (
                matching(pattern, map(names.__getitem__, _with_prefix(pattern, names)))
                if is_glob(pattern)
                else [pattern]
            )
            if not found:
                raise NotFoundError(f'no live feature matches "{pattern}".{suggestion(pattern, names)}')
            configs |= {reference: self.config(reference) for reference in found if reference not in configs}
        return configs


def _with_prefix(glob: str, names: Sequence[str]) -> range:
    """The positions of the sorted names that start with the glob's literal prefix. No other name can match it."""
    prefix = literal_prefix(glob)
    return range(bisect_left(names, prefix), bisect_left(names, prefix + chr(sys.maxunicode)))


def _selection(features: Sequence[str] | None, model: str | None) -> _Selection:
    if model is None:
        return None if features is None else _as_patterns(features)
    _check_model(features, model)
    return model


def _check_model(features: Sequence[str] | None, model: object) -> None:
    if features is not None:
        raise InputError("a model has its own features: ask for a model or for features, not both")
    if not isinstance(model, str):
        raise InputError(f'a model is asked for by name, as in "ranker" or "ranker@4", not by {model!r}')


def _as_patterns(features: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(features, Iterable):
        raise InputError(f"features is a list of names or globs, not {features!r}")
    return (features,) if isinstance(features, str) else tuple(features)


@collector_paused()
def build_plan(configs: Mapping[str, str | bytes]) -> Plan:
    """Merges configs, given as JSON by feature name. One that cannot be loaded is left out, and the rest serve."""
    loader, loaded, skipped, total = ConfigLoader(), {}, {}, 0
    for name, text in configs.items():
        try:
            loaded[name], size = loader.load(text)
            total += 0 if loaded[name].is_label else size
        except ConfigError as error:
            skipped[name] = str(error)
    plan = Plan(loaded, skipped)
    plan.nodes_before_merge = total
    return plan
