"""What definition files declared, as plain data that holds none of their code."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fulmen.operators.types import DType
from fulmen.platform.registry.records import Place
from fulmen.platform.source import Source


class SourceDefinition(NamedTuple):
    source: Source
    #: The file whose top level was running. It differs from the place's when a helper function declares.
    file: str
    place: Place


class FieldDefinition(NamedTuple):
    name: str
    type: DType
    file: str
    place: Place


class FeatureDefinition(NamedTuple):
    name: str
    file: str
    place: Place
    #: The config and the ID of its output are empty when there is a fault.
    config: str
    output_id: str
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
