"""A source as it is declared, registered and stored."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from fulmen.operators.types import DType
from fulmen.planner.reader import Index


@dataclass(frozen=True)
class Source:
    """Two declarations are the same source when they compare equal: the order of columns and keys does not count."""

    name: str
    kind: Literal["events", "table"]
    #: Every column but the time column.
    columns: dict[str, DType]
    #: None for a static table.
    time: str | None
    #: Sorted, and so are the columns of each key. The empty key is never declared: see `with_all`.
    keys: tuple[tuple[str, ...], ...]

    @property
    def indexes(self) -> list[Index]:
        return [Index(self.name, key) for key in self.keys]

    def with_all(self) -> Self:
        """With the index that `all()` reads. It copies every row, so it waits until a release needs it."""
        return replace(self, keys=tuple(sorted({*self.keys, ()})))

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "columns": {name: dtype.value for name, dtype in self.columns.items()},
            "time": self.time,
            "keys": [list(key) for key in self.keys],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        columns = {name: DType(dtype) for name, dtype in data["columns"].items()}
        return cls(data["name"], data["kind"], columns, data["time"], tuple(tuple(key) for key in data["keys"]))
