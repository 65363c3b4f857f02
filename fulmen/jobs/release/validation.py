"""The checks that need no data: a config loads, and reads only sources and fields that stand."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from fulmen.errors import ConfigError
from fulmen.jobs.release.loading.definitions import Definitions, FeatureDefinition, FieldDefinition, SourceDefinition
from fulmen.jobs.release.sources import Touched, field_conflict, settle_source
from fulmen.operators.node import Node, in_order
from fulmen.operators.types import DType
from fulmen.planner.config import ConfigLoader, needs_of
from fulmen.planner.reader import Index
from fulmen.platform.registry import ChangeNeeds, RequestField
from fulmen.platform.source import Source

#: Ends a label's type in the registry, so that a model is kept from labels as it is from a change of type.
LABEL_SUFFIX = " label"


class Sound(NamedTuple):
    """A feature that passed."""

    #: Its output comes last.
    nodes: list[Node]
    needs: ChangeNeeds
    #: As the registry records it.
    type: str


class Validator:
    """Holds the sources and fields as settled, and judges each feature against them alone."""

    def __init__(
        self,
        definitions: Definitions,
        sources: Mapping[str, Source],
        fields: Mapping[str, RequestField],
        force: bool,
        touched: Touched,
        is_purged: Callable[[str], bool],
    ) -> None:
        by_name: dict[str, list[SourceDefinition]] = defaultdict(list)
        for definition in definitions.sources:
            by_name[definition.source.name].append(definition)
        self.settlements = {
            name: settle_source(group, sources.get(name), force=force, touched=touched, is_purged=is_purged)
            for name, group in by_name.items()
        }

        self._loader = ConfigLoader()
        self._field_definitions = definitions.fields
        self.fields = dict(fields)
        # What is registered wins, and else the first declared. Any other is a newcomer.
        for declared in definitions.fields:
            self.fields.setdefault(declared.name, declared.field)

    def inspect(self, feature: FeatureDefinition) -> Sound | str:
        """Or why the feature cannot ship. It is judged as a replica will see it: loaded from its config."""
        try:
            config, _ = self._loader.load(feature.config)
        except ConfigError as error:
            return f"its config does not load: {error}"
        nodes = in_order([config.output])
        needs = needs_of(nodes)
        for index, columns in needs.lookups.items():
            if cause := self._lookup_fault(feature, index, columns):
                return cause
        for name, dtype in needs.fields.items():
            read = RequestField(dtype, "candidate" if name in needs.per_candidate else "request", feature.place)
            if field_conflict(name, read, self.fields.setdefault(name, read)):
                return str(field_conflict(name, self._as_declared(name, read, feature), self.fields[name]))
        sources = sorted({index.source for index in needs.lookups})
        whole = sorted(index.source for index in needs.lookups if not index.key)
        recorded = config.output.type.value + (LABEL_SUFFIX if config.is_label else "")
        return Sound(nodes, ChangeNeeds(tuple(sources), tuple(whole), tuple(sorted(needs.fields))), recorded)

    def declaration_faults(self) -> Iterator[tuple[SourceDefinition | FieldDefinition, str]]:
        """Every refused declaration and its cause, whether or not a feature reads it."""
        for settlement in self.settlements.values():
            yield from ((dispute.definition, dispute.cause) for dispute in settlement.disputes)
        for definition in self._field_definitions:
            if cause := field_conflict(definition.name, definition.field, self.fields[definition.name]):
                yield definition, cause

    def _lookup_fault(self, feature: FeatureDefinition, index: Index, columns: Mapping[str, DType]) -> str | None:
        settlement = self.settlements.get(index.source)
        if settlement is not None:
            for dispute in settlement.disputes:
                is_read = dispute.column is None or dispute.column in columns
                if is_read and dispute.definition.source in feature.sources:
                    return dispute.cause
            source = settlement.source
            if source and (not index.key or index.key in source.keys) and columns.items() <= source.columns.items():
                return None
        return f"it reads {index.source} as declared in a file that is rejected."

    def _as_declared(self, name: str, read: RequestField, feature: FeatureDefinition) -> RequestField:
        """Where the feature most likely got the field from: a config does not say."""
        found = [
            one for one in self._field_definitions if one.name == name and not field_conflict(name, one.field, read)
        ]
        own = [one for one in found if one.file == feature.file]
        return next((one.field for one in own or found), read)
