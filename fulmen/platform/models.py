"""A model as it is declared and stored."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Self


@dataclass(frozen=True)
class ModelSpec:
    name: str
    #: As declared: names, globs and `name@3`. The registry holds the columns that they stood for.
    features: list[str]
    holdout: str | None
    time: str
    max_null_change: float
    max_shift: float
    #: A fingerprint of the `check=` function, if there is one.
    check: str | None
    #: The file to run in order to get that function.
    file: str | None = None
    #: That file and those that it imports, as they were released. Each byte is one character.
    texts: dict[str, str] = field(default_factory=dict)

    @property
    def declaration_id(self) -> str:
        """Globs expand again when this changes. An edit to the body of the check does not change it."""
        limits = self.max_null_change, self.max_shift
        return _digest([self.features, self.holdout, self.time, limits, self.check is not None])

    @property
    def digest(self) -> str:
        return _digest([self.declaration_id, self.check])

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
