"""The plan: every live config merged by node ID, from which programs are selected."""

import hashlib
import sys
import threading
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from fulmen.errors import ConfigError, InputError, NotFoundError, suggestion
from fulmen.operators.node import in_order
from fulmen.planner.config import Config, ConfigLoader, collector_paused
from fulmen.planner.program import Program
from fulmen.planner.references import is_glob, literal_prefix, matching, split_reference

_ID_DIGITS = 16
# Callers choose the selections, so the cache of their programs is bounded. The programs for all features and for the
# live models are kept outside it.
_MAX_CACHED_PROGRAMS = 256
_MAX_CACHED_NODES = 200_000


class Archive(Protocol):
    """Holds the versions that are not live. Raises NotFoundError for one that it lacks."""

    def feature(self, name: str, version: int) -> Config: ...

    def model(self, name: str, version: int) -> Mapping[str, Config]: ...


class _CachedProgram(NamedTuple):
    program: Program
    weight: int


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
    ) -> None:
        self.configs = {name: configs[name] for name in sorted(configs)}
        #: Only a backfill computes labels, so they are no part of `configs`, `names` or the plan's ID.
        self.labels = {name: self.configs.pop(name) for name, config in list(self.configs.items()) if config.is_label}
        self.names = tuple(self.configs)
        #: Why each feature or model that was left out could not be loaded.
        self.skipped = dict(skipped or {})
        #: Each model's columns, in order.
        self.models = dict(sorted((models or {}).items()))
        self.archive = archive
        #: The SHA-256 of the ONNX file of each model that has one.
        self.weights = {model: sha256 for model, sha256 in sorted((weights or {}).items()) if sha256}
        outputs = [f"{name} {config.output.id}" for name, config in self.configs.items()]
        for model, columns in self.models.items():
            outputs += [f"{model} {reference} {config.output.id}" for reference, config in columns.items()]
        outputs += [f"{model} {sha256}" for model, sha256 in self.weights.items()]
        self.id = hashlib.sha256("\n".join(outputs).encode()).hexdigest()[:_ID_DIGITS]
        #: By the features asked for, or by the name of a model's version.
        self._programs: LRUCache[tuple[str, ...] | str, _CachedProgram] = LRUCache(
            _MAX_CACHED_NODES, attrgetter("weight")
        )
        self._model_programs: dict[str, Program] = {}
        self._lock = threading.Lock()

    @cached_property
    def nodes_before_merge(self) -> int:
        return sum(len(in_order([config.output])) for config in self.configs.values())

    @cached_property
    def node_count(self) -> int:
        return len(in_order(config.output for config in self.configs.values()))

    @cached_property
    def _everything(self) -> Program:
        return self._program_for(self.configs)

    def select(self, features: Sequence[str] | None = None, model: str | None = None) -> Program:
        """The program for a model; or for some names, globs and `name@3`, in their order; or for all, by name."""
        if model is not None:
            return self.cached(features, model) or self._select_model(model)
        if features is None:
            return self._everything
        patterns = _as_patterns(features)
        program = self.cached(patterns)
        if program is None:
            configs = self._expand(patterns, self.names)
            program = self._everything if tuple(configs) == self.names else self._program_for(configs)
            self._remember(patterns, program)
        return program

    def cached(self, features: Sequence[str] | None, model: str | None = None) -> Program | None:
        """The program, if `select` would return it without building it."""
        if model is not None:
            _check_model(features, model)
            return self._model_programs.get(model) or self._recall(model)
        return self.__dict__.get("_everything") if features is None else self._recall(_as_patterns(features))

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

    def _select_model(self, reference: str) -> Program:
        program = self._program_for(self._columns_of(reference))
        if reference in self.models:
            return self._model_programs.setdefault(reference, program)
        self._remember(reference, program)
        return program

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
    def _program_for(self, configs: Mapping[str, Config]) -> Program:
        if label := next((name for name, config in configs.items() if config.is_label), None):
            raise InputError(f'"{label}" is a label: it tells what happens next, so only a backfill computes it')
        return Program(self.id, {reference: config.output for reference, config in configs.items()})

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

    def _recall(self, key: tuple[str, ...] | str) -> Program | None:
        with self._lock:
            try:
                return self._programs[key].program
            except (KeyError, TypeError):  # `_expand` explains what is wrong with a key that cannot be hashed.
                return None

    def _remember(self, key: tuple[str, ...] | str, program: Program) -> None:
        # A list that repeats its names is far larger than its program. The floor bounds the number of programs.
        weight = max(program.node_count, len(key), _MAX_CACHED_NODES // _MAX_CACHED_PROGRAMS)
        with self._lock:
            self._programs[key] = _CachedProgram(program, min(weight, _MAX_CACHED_NODES))


def _with_prefix(glob: str, names: Sequence[str]) -> range:
    """The positions of the sorted names that start with the glob's literal prefix. No other name can match it."""
    prefix = literal_prefix(glob)
    return range(bisect_left(names, prefix), bisect_left(names, prefix + chr(sys.maxunicode)))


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
