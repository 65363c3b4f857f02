"""What goes into the registry and comes out of it."""

import hashlib
from typing import NamedTuple

from fulmen.operators.types import DType


class Place(NamedTuple):
    """Where something is declared. The file is relative to the project, so it reads the same on every machine."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class NewVersion(NamedTuple):
    """A compiled feature that has no number yet."""

    name: str
    config: str
    #: The ID of the output node: what the feature computes, whatever its description, owner and tags.
    output_id: str
    place: Place

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.config.encode()).hexdigest()[:32]


class Version(NamedTuple):
    """A stored version of a feature, without its config."""

    number: int
    output_id: str
    digest: str
    place: Place
    live: bool


class RequestField(NamedTuple):
    type: DType
    place: Place
