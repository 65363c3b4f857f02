"""Which served features read a source, and whether the source still means what their configs say."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fulmen.errors import ConfigError
from fulmen.operators.node import Node, in_order
from fulmen.operators.streams import LOOKUP, parts_of
from fulmen.operators.types import DType
from fulmen.planner.config import ConfigLoader
from fulmen.platform.registry import ItemKind, Reading
from fulmen.platform.source import Source


class ServedLookup(NamedTuple):
    #: A live feature's name, or `name@3` for a version that a live model pins.
    feature: str
    lookup: Node
    #: How far back the feature reads through it, in microseconds.
    reach: int


def served_lookups(registry: Reading) -> Iterator[ServedLookup]:
    configs = registry.live_configs()
    for model, version in registry.live_versions(ItemKind.MODEL).items():
        for _, feature, pin in registry.model_columns(model, version):
            if pin is not None:
                configs[f"{feature}@{pin}"] = registry.configs({feature: pin})[feature]
    loader = ConfigLoader()
    for feature, text in sorted(configs.items()):
        for lookup, reach in lookups_in(loader, text):
            yield ServedLookup(feature, lookup, reach)


def lookups_in(loader: ConfigLoader, config: str) -> Iterator[tuple[Node, int]]:
    """With the reach of each use. A config that does not load is served by nobody, and has none."""
    with suppress(ConfigError):
        for node in in_order([loader.load(config)[0].output]):
            if node.type is not DType.EVENTS and node.inputs and node.inputs[0].type is DType.EVENTS:
                stream = parts_of(node.inputs[0])
                if stream.lookup.op is LOOKUP:
                    yield stream.lookup, stream.oldest


def states_otherwise(lookup: Node, source: Source) -> str | None:
    """`available_at` is left out: it is a condition within the config, which goes on meaning what it says."""
    for option, now in (("time", source.time), ("id", source.id)):
        if (then := lookup.params.get(option)) != now:
            return f"defined when {source.name} had {option}={then!r}, and it now has {option}={now!r}"
    return None


def touched_by(registry: Reading, old: Source, new: Source) -> list[str]:
    """The served features whose values may change, or cease to be ready, when a source is redefined."""
    is_reread = (old.time, old.id, old.available_at) != (new.time, new.id, new.available_at)
    touched = (
        feature
        for feature, lookup, reach in served_lookups(registry)
        if lookup.params["source"] == old.name and (is_reread or (new.retention is not None and reach > new.retention))
    )
    return list(dict.fromkeys(touched))
