"""The plan: every live config merged by node ID, from which programs are selected."""

import fnmatch
import gc
import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

from fulmen.errors import ConfigError, InputError, NotFoundError, suggestion
from fulmen.operators.node import in_order
from fulmen.planner.config import Config, ConfigLoader
from fulmen.planner.program import Program

_ID_DIGITS = 16
_GLOB_CHARACTERS = frozenset("*?[")
# Callers choose the selections, so the cache is bounded. The program for all features is kept apart from it.
_MOST_CACHED_PROGRAMS = 256
_MOST_CACHED_NODES = 200_000


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Building makes many objects and no cycles, so each collection would walk the whole heap for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Plan:
    """Immutable and thread-safe."""

    def __init__(self, configs: Mapping[str, Config], skipped: Mapping[str, str] | None = None) -> None:
        self.names = tuple(sorted(configs))
        self.configs = {name: configs[name] for name in self.names}
        #: Why each config that was left out could not be loaded.
        self.skipped = dict(skipped or {})
        outputs = "\n".join([f"{name} {config.output.id}" for name, config in self.configs.items()])
        self.id = hashlib.sha256(outputs.encode()).hexdigest()[:_ID_DIGITS]
        self._programs: OrderedDict[tuple[str, ...], Program] = OrderedDict()
        self._lock = threading.Lock()

    @cached_property
    def nodes_before_merge(self) -> int:
        return sum(len(in_order([config.output])) for config in self.configs.values())

    @cached_property
    def node_count(self) -> int:
        return len(in_order(config.output for config in self.configs.values()))

    @cached_property
    def _everything(self) -> Program:
        return self._program_for(self.names)

    def select(self, features: Sequence[str] | None = None) -> Program:
        """The program for some names or globs, in their order, or else for all features by name."""
        if features is None:
            return self._everything
        patterns = _as_patterns(features)
        program = self.cached(patterns)
        if program is None:
            names = self._expand(patterns)
            program = self._everything if names == self.names else self._program_for(names)
            self._remember(patterns, program)
        return program

    def cached(self, features: Sequence[str] | None) -> Program | None:
        """The program, if `select` would return it without building it."""
        if features is None:
            return self.__dict__.get("_everything")
        patterns = _as_patterns(features)
        with self._lock:
            try:
                program = self._programs.get(patterns)
            except TypeError:
                return None
            if program is not None:
                self._programs.move_to_end(patterns)
        return program

    def config(self, name: str) -> Config:
        if name in self.configs:
            return self.configs[name]
        if name in self.skipped:
            raise NotFoundError(f'the feature "{name}" was left out of the plan: {self.skipped[name]}')
        hint = suggestion(name, self.names) if self.names else " No feature is live yet: release some first."
        raise NotFoundError(f'there is no live feature "{name}".{hint}')

    @_collector_paused()
    def _program_for(self, names: Sequence[str]) -> Program:
        return Program(self.id, {name: self.configs[name].output for name in names})

    def _expand(self, patterns: Sequence[str]) -> tuple[str, ...]:
        names: list[str] = []
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise InputError(f"features are names or globs, not {pattern!r}")
            if _GLOB_CHARACTERS.isdisjoint(pattern):
                self.config(pattern)
                names.append(pattern)
                continue
            matches = list(filter(re.compile(fnmatch.translate(pattern)).match, self.names))
            if not matches:
                raise NotFoundError(f'no live feature matches "{pattern}".{suggestion(pattern, self.names)}')
            names += matches
        return tuple(dict.fromkeys(names))

    def _remember(self, patterns: tuple[str, ...], program: Program) -> None:
        with self._lock:
            self._programs[patterns] = program
            nodes = sum(cached.node_count for cached in self._programs.values())
            while len(self._programs) > 1 and (
                len(self._programs) > _MOST_CACHED_PROGRAMS or nodes > _MOST_CACHED_NODES
            ):
                nodes -= self._programs.popitem(last=False)[1].node_count


def _as_patterns(features: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(features, Iterable):
        raise InputError(f"features is a list of names or globs, not {features!r}")
    return (features,) if isinstance(features, str) else tuple(features)


@_collector_paused()
def build_plan(configs: Mapping[str, str | bytes]) -> Plan:
    """Merges configs, given as JSON by feature name. One that cannot be loaded is left out, and the rest serve."""
    loader, loaded, skipped, total = ConfigLoader(), {}, {}, 0
    for name, text in configs.items():
        try:
            loaded[name], size = loader.load(text)
            total += size
        except ConfigError as error:
            skipped[name] = str(error)
    plan = Plan(loaded, skipped)
    plan.nodes_before_merge = total
    return plan
