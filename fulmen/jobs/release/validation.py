"""Whether one compiled feature fits the project's sources and request fields."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from fulmen.errors import ConfigError
from fulmen.jobs.release.loading.definitions import Definitions, FeatureDefinition, FieldDefinition, SourceDefinition
from fulmen.jobs.release.sources import settle_source
from fulmen.operators.types import DType
from fulmen.planner.config import ConfigLoader
from fulmen.planner.reader import Index
from fulmen.platform.registry import RequestField
from fulmen.platform.source import Source


class Validator:
    """Holds the sources and request fields as settled, and judges each feature against them alone."""

    def __init__(
        self, definitions: Definitions, sources: Mapping[str, Source], fields: Mapping[str, RequestField]
    ) -> None:
        by_name: dict[str, list[SourceDefinition]] = defaultdict(list)
        for definition in definitions.sources:
            by_name[definition.source.name].append(definition)
        self.settlements = {name: settle_source(group, sources.get(name)) for name, group in by_name.items()}

        self._loader = ConfigLoader()
        self._field_definitions = definitions.fields
        self._fields = dict(fields)
        # A registered type wins, and else the first declared. Any other is a newcomer.
        for field in definitions.fields:
            self._fields.setdefault(field.name, RequestField(field.type, field.place))
        #: The fields that the features which passed read.
        self.fields_read: dict[str, RequestField] = {}

    def fault(self, feature: FeatureDefinition) -> str | None:
        """Why the feature cannot ship, if it cannot. It is judged as a replica will see it: loaded from its config."""
        try:
            config, _ = self._loader.load(feature.config)
        except ConfigError as error:
            return f"its config does not load: {error}"
        needs = config.needs()
        for index, columns in needs.lookups.items():
            if cause := self._lookup_fault(feature, index, columns):
                return cause
        for name, dtype in needs.fields.items():
            if self._fields.setdefault(name, RequestField(dtype, feature.place)).type != dtype:
                return self._field_fault(self._definition_of(name, dtype, feature))
        self.fields_read.update((name, self._fields[name]) for name in needs.fields)
        return None

    def declaration_faults(self) -> Iterator[tuple[SourceDefinition | FieldDefinition, str]]:
        """Every refused declaration and its cause, whether or not a feature reads it."""
        for settlement in self.settlements.values():
            yield from ((dispute.definition, dispute.cause) for dispute in settlement.disputes)
        for field in self._field_definitions:
            if self._fields[field.name].type != field.type:
                yield field, self._field_fault(field)

    def _lookup_fault(self, feature: FeatureDefinition, index: Index, columns: Mapping[str, DType]) -> str | None:
        settlement = self.settlements.get(index.source)
        if settlement is not None:
            for dispute in settlement.disputes:
                is_read = dispute.column is None or dispute.column in columns
                if is_read and dispute.definition.source in feature.sources:
                    return dispute.cause
            source = settlement.source
            if source and index.key in source.keys and columns.items() <= source.columns.items():
                return None
        return f"it reads {index.source} as declared in a file that is rejected."

    def _definition_of(self, name: str, dtype: DType, feature: FeatureDefinition) -> FieldDefinition:
        """Where the feature most likely got the field from: a config does not say."""
        found = [field for field in self._field_definitions if (field.name, field.type) == (name, dtype)]
        own = [field for field in found if field.file == feature.file]
        return next(iter(own or found), FieldDefinition(name, dtype, feature.file, feature.place))

    def _field_fault(self, field: FieldDefinition) -> str:
        settled = self._fields[field.name]
        return (
            f'request field "{field.name}" is declared as {field.type} at {field.place}, but it is already '
            f"{settled.type}, from {settled.place}. Keep {settled.type} and use cast(), or give the field a new name."
        )
