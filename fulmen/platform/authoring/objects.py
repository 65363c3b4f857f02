"""Features and sources that are passed as objects, to `fm.testing` or to a backfill, with no definition file."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fulmen.errors import DefinitionError, InputError, suggestion
from fulmen.planner.config import Config
from fulmen.platform.authoring.expression import Expression
from fulmen.platform.authoring.features import Feature, evaluate
from fulmen.platform.authoring.sources import source_of
from fulmen.platform.source import Source


def config_of(feature: Feature) -> Config:
    if feature._config is None:
        raise DefinitionError(f"{feature.name}: {feature._error}")
    return feature._config


def features_by_name(features: Iterable[Feature]) -> dict[str, Feature]:
    """A cell that is run twice makes two features that are the same."""
    named: dict[str, Feature] = {}
    for feature in features:
        if config_of(named.setdefault(feature.name, feature)).output.id != config_of(feature).output.id:
            raise InputError(f'Two of the features are named "{feature.name}", and they differ. Name them apart.')
    return named


def named_expressions(features: object) -> dict[str, Expression]:
    """From a list of features, or a dict from names to features and expressions."""
    if isinstance(features, Mapping) and all(isinstance(name, str) for name in features):
        return {name: _expression(given) for name, given in features.items()}
    if hasattr(features, "__arrow_c_stream__"):
        raise InputError("The first argument is the list of features, not a table. The rows come after it.")
    listed: list[Any] = (
        list(features) if isinstance(features, Iterable) and not isinstance(features, str) else [features]
    )
    if strays := [given for given in listed if not isinstance(given, Feature)]:
        if isinstance(strays[0], str):
            raise _not_a_name(strays[0])
        raise InputError("Give a list of features, or a dict from names to features and expressions.")
    return {name: feature() for name, feature in features_by_name(listed).items()}


def _expression(given: object) -> Expression:
    if isinstance(given, str):
        raise _not_a_name(given)
    if isinstance(given, Feature):
        return Expression(config_of(given).output, given._sources)
    return evaluate(given if callable(given) else lambda: given, is_label=True)


def _not_a_name(name: str) -> InputError:
    return InputError(f'Pass the feature itself, not its name. fm.testing.load(FILE)["{name}"] finds it.')


def merged_sources(declared: Iterable[Source]) -> dict[str, Source]:
    """As in a release, declarations of one source may differ in the columns and keys that they list."""
    sources: dict[str, Source] = {}
    for source in declared:
        known = sources.setdefault(source.name, source)
        if (source.kind, source.meaning) != (known.kind, known.meaning) or known.changed_types(source.columns):
            raise DefinitionError(
                f"The source {source.name} is declared twice, in ways that contradict each other. "
                "If you have changed it, declare the features that read it again too."
            )
        if known.path and source.path and known.path != source.path:
            raise DefinitionError(
                f"The source {source.name} is declared with two paths, {known.path} and {source.path}. "
                "If you have changed it, declare the features that read it again too."
            )
        keys, path = tuple(sorted({*known.keys, *source.keys})), known.path or source.path
        sources[source.name] = replace(known, columns=source.columns | known.columns, keys=keys, path=path)
    return sources


def rows_by_name(
    argument: str, given: object, sources: Mapping[str, Source], *, in_place: bool = False
) -> dict[str, object]:
    """Reads the dict from sources to rows that a caller passed. With `in_place`, one with a `path` may be left out."""
    if not isinstance(given, Mapping):
        example = '{ad_events: [{"user_id": 7, ...}]}'
        raise InputError(f"{argument}= is a dict from each source to its rows, as in {example}.")
    by_name = {key if isinstance(key, str) else source_of(key).name: rows for key, rows in given.items()}
    if len(by_name) < len(given):
        raise InputError(f"{argument}= has a source twice. Put its rows in one list.")
    merged_sources([*sources.values(), *(source_of(key) for key in given if not isinstance(key, str))])
    # Taking a source that is left out for empty would let a misspelt name pass.
    for name, source in sources.items():
        if name not in by_name and not (in_place and source.path):
            unread = by_name.keys() - sources.keys()
            near = suggestion(name, unread) and f" It has {', '.join(sorted(unread))}, which no feature reads."
            raise InputError(f'{argument}= lacks the source "{name}". Give it its rows, or [] for none.{near}')
    return {name: rows for name, rows in by_name.items() if name in sources}
