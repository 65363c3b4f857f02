"""What the live features and the models' pins read, and whether a stored version still fits its sources."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from fulmen.errors import ConfigError
from fulmen.operators.joins import lags_of
from fulmen.operators.node import Node, in_order
from fulmen.operators.streams import ALL_HISTORY, parts_of
from fulmen.operators.types import DType, spell_duration
from fulmen.planner.config import Config, ConfigLoader, columns_read
from fulmen.platform.registry.records import ItemKind
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.source import Source


class ServedLookup(NamedTuple):
    #: A live feature's name, or `name@3` for a version that a live model pins.
    feature: str
    lookup: Node
    #: How far back the feature reads through it, in microseconds.
    reach: int


def served_configs(registry: RegistryReader, without: Collection[str] = ()) -> dict[str, str]:
    """Those of the live features, and as `name@3` those that live models pin. `without` has features and models."""
    configs = {name: text for name, text in registry.live_configs().items() if name not in without}
    for model, version in registry.live_versions(ItemKind.MODEL).items():
        for _, feature, pin in () if model in without else registry.model_columns(model, version):
            if pin is not None:
                configs[f"{feature}@{pin}"] = registry.configs({feature: pin})[feature]
    return configs


def served_lookups(registry: RegistryReader, *, labels: bool = True) -> Iterator[ServedLookup]:
    loader = ConfigLoader()
    for feature, text in sorted(served_configs(registry).items()):
        for lookup, reach in lookups_in(loader, text, labels=labels):
            yield ServedLookup(feature, lookup, reach)


def lookups_in(loader: ConfigLoader, config: str, *, labels: bool = True) -> Iterator[tuple[Node, int]]:
    """With the reach of each use. A config that does not load is served by nobody, and has none."""
    with suppress(ConfigError):
        loaded = loader.load(config)[0]
        nodes = in_order([loaded.output] if labels or not loaded.is_label else [])
        lags = lags_of(nodes, unknown=0)
        for node in nodes:
            if node.type is not DType.EVENTS and node.inputs and node.inputs[0].type is DType.EVENTS:
                stream = parts_of(node.inputs[0])
                lag, is_table = lags.get(stream.lookup.id, 0), stream.lookup.params["kind"] == "table"
                yield stream.lookup, lag if lag and is_table else min(stream.oldest + lag, ALL_HISTORY)


def states_otherwise(lookup: Node, source: Source) -> str | None:
    """How a stored lookup disagrees with its source, if it does. `available_at` cannot: it is part of the config."""
    for option, now in (("time", source.time), ("id", source.id), ("updated_at", source.updated_at)):
        if (then := lookup.params.get(option)) != now:
            return f"defined when {source.name} had {option}={then!r}, and it now has {option}={now!r}"
    return None


def mistyped_column(config: Config, sources: Mapping[str, Source]) -> str | None:
    """How a version of a feature disagrees with the type that one of its columns has now, if it does."""
    for source, column, dtype in sorted(columns_read(in_order([config.output]))):
        if source in sources and (now := sources[source].columns.get(column, dtype)) != dtype:
            return f'reads "{column}" of {source} as {dtype}, and it is now {now}'
    return None


def mistyped_readers(registry: RegistryReader, source: Source, column: str) -> list[str]:
    """The served features that read a column with another type than the source gives it."""
    loader, readers = ConfigLoader(), []
    only = {source.name: replace(source, columns={column: source.input_columns[column]})}
    for feature, text in sorted(served_configs(registry).items()):
        with suppress(ConfigError):
            if mistyped_column(loader.load(text)[0], only):
                readers.append(feature)
    return readers


def passes_online_retention(source: Source, reach: int) -> str | None:
    """Why the online store cannot serve a window that reaches so far back, if it cannot."""
    # A table keeps the row that holds at each time, however old. Only `as_of` reaches back in it.
    is_current_row = source.kind == "table" and reach >= ALL_HISTORY
    if is_current_row or source.online_retention is None or reach <= source.online_retention:
        return None
    span = "all history" if reach >= ALL_HISTORY else spell_duration(reach)
    kept = spell_duration(source.online_retention)
    return f"reads {span} of {source.name}, whose online_retention is {kept}"


def reading_dropped(registry: RegistryReader, name: str, number: int) -> str | None:
    """Why a version of a feature cannot be served again, if a source that it read has been dropped since."""
    if not (dropped := registry.dropped_sources()):
        return None
    for version in registry.versions([name]).get(name, ()):
        if version.number == number and version.kind == ItemKind.FEATURE:
            for lookup, _ in lookups_in(ConfigLoader(), registry.configs({name: number})[name]):
                if version.release <= dropped.get(source := lookup.params["source"], -1):
                    return f"read the source {source}, which has been dropped since"
    return None


def touched_by(registry: RegistryReader, old: Source, new: Source) -> list[str]:
    """The served features whose values may change, or cease to be ready, when a source is redefined."""
    is_reread = old.meaning != new.meaning
    touched = (
        feature
        for feature, lookup, reach in served_lookups(registry)
        if lookup.params["source"] == old.name and (is_reread or (new.retention is not None and reach > new.retention))
    )
    cut_short = (
        feature
        for feature, lookup, reach in (served_lookups(registry, labels=False) if new.online_retention else ())
        if lookup.params["source"] == old.name and passes_online_retention(new, reach)
    )
    retyped = (
        feature for column in old.changed_types(new.columns) for feature in mistyped_readers(registry, new, column)
    )
    return sorted({*touched, *cut_short, *retyped})
