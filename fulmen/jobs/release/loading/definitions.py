"""What definition files declared, as plain data that holds none of their code."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fulmen.platform.registry.records import ItemKind, Place, RequestField
from fulmen.platform.source import Source


class SourceDefinition(NamedTuple):
    source: Source
    #: The file whose top level was running. It differs from the place's when a helper function declares.
    file: str
    place: Place


class FieldDefinition(NamedTuple):
    name: str
    field: RequestField
    file: str

    @property
    def place(self) -> Place:
        return self.field.place


class FeatureDefinition(NamedTuple):
    """A feature, or a model, whose config is its ModelSpec."""

    name: str
    kind: ItemKind
    file: str
    place: Place
    #: These three are empty when there is a fault.
    config: str
    output_id: str
    digest: str
    #: The sources that it reads, as its file declared or imported them.
    sources: tuple[Source, ...]
    #: Why it did not compile, as a whole reason.
    fault: str | None

    def reason(self, cause: str) -> str:
        return f"{self.place}  {self.name}: {cause}"


@dataclass
class Definitions:
    """The declarations of the files that ran to their end, imported ones too."""

    files: set[str] = field(default_factory=set)
    sources: list[SourceDefinition] = field(default_factory=list)
    fields: list[FieldDefinition] = field(default_factory=list)
    features: list[FeatureDefinition] = field(default_factory=list)
    #: The other files, each with its reason.
    failures: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Definitions") -> None:
        """Takes the files that it does not have yet. Another process may have run a file that both import."""
        new = other.files - self.files - self.failures.keys()
        self.files |= new
        self.sources += [one for one in other.sources if one.file in new]
        self.fields += [one for one in other.fields if one.file in new]
        self.features += [one for one in other.features if one.file in new]
        self.failures |= {file: reason for file, reason in other.failures.items() if file not in self.files}
