"""Sources and models as they are declared, registered and stored."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from fulmen.operators.types import DType
from fulmen.planner.reader import Index

#: As `available_at` or `updated_at`, the time at which the event log took the row. It is a column of the log.
INGESTED = "__ingested"
#: The column of the event log with a batch's `as_of`, in a table with no time. Null in a batch that had none.
AS_OF = "__as_of"


@dataclass(frozen=True)
class Source:
    """Two declarations are the same source when they compare equal: the order of columns and keys does not count."""

    name: str
    kind: Literal["events", "table"]
    #: Every column but the time column. INGESTED is among them if it is `available_at` or `updated_at`.
    columns: dict[str, DType]
    #: None for a static table.
    time: str | None
    #: Sorted, and so are the columns of each key. The empty key is never declared: see `with_all`.
    keys: tuple[tuple[str, ...], ...]
    #: Of the rows that have the same value in this column, only the first counts, unless there is `updated_at`.
    id: str | None = None
    #: The column that says from when on a request could see the row.
    available_at: str | None = None
    #: In microseconds. Rows older than this may be purged.
    retention: int | None = None
    #: The user's own Parquet, which backfill reads in place of the event log. A URL, or relative to the project.
    path: str | None = None
    #: The column, or INGESTED, that orders the rows of one id as versions of one event. It may be the time column.
    updated_at: str | None = None
    #: A column, and the value in it that makes a row a delete.
    deleted: tuple[str, bool | int | str] | None = None
    #: In microseconds. The online store may drop rows older than this, while the log keeps them.
    online_retention: int | None = None
    #: The columns that were once registered with another type, by which an old plan may still read them. Sorted.
    retyped: tuple[str, ...] = ()

    @property
    def indexes(self) -> list[Index]:
        return [Index(self.name, key) for key in self.keys]

    @property
    def meaning(self) -> dict[str, Any]:
        """The options that say what stored rows mean. All declarations of a source have to agree on them."""
        return {option: getattr(self, option) for option in ("time", "id", "available_at", "updated_at", "deleted")}

    @property
    def input_columns(self) -> dict[str, DType]:
        """What a row has when it arrives, its time included."""
        given = {name: dtype for name, dtype in self.columns.items() if name != INGESTED}
        return given | ({} if self.time is None else {self.time: DType.DATETIME})

    def with_all(self) -> Self:
        """With the index that `all()` reads. It copies every row, so it waits until a release needs it."""
        return replace(self, keys=tuple(sorted({*self.keys, ()})))

    def changed_types(self, columns: Mapping[str, DType]) -> dict[str, DType]:
        """Those of some columns that this source has with another type."""
        return {name: dtype for name, dtype in columns.items() if self.columns.get(name, dtype) != dtype}

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "columns": {name: dtype.value for name, dtype in self.columns.items()},
            "time": self.time,
            "keys": [list(key) for key in self.keys],
            "id": self.id,
            "available_at": self.available_at,
            "retention": self.retention,
            "path": self.path,
            "updated_at": self.updated_at,
            "deleted": None if self.deleted is None else list(self.deleted),
            "online_retention": self.online_retention,
            "retyped": list(self.retyped),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        columns = {name: DType(dtype) for name, dtype in data["columns"].items()}
        keys = tuple(tuple(key) for key in data["keys"])
        deleted = None if data.get("deleted") is None else tuple(data["deleted"])
        converted: dict[str, Any] = {"columns": columns, "keys": keys, "deleted": deleted}
        converted["retyped"] = tuple(data.get("retyped", ()))
        return cls(**data | converted)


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
    #: The path of its ONNX file, and the SHA-256 under which the registry has it. A release fills that in.
    onnx: str | None = None
    onnx_sha256: str | None = None

    @property
    def is_judged_by_score(self) -> bool:
        return bool(self.onnx and self.holdout and not self.check)

    @property
    def has_check(self) -> bool:
        """Whether a change to one of its features has to go before its holdout, after validation."""
        return bool(self.check) or self.is_judged_by_score

    @property
    def declaration_id(self) -> str:
        """Globs expand again when this changes. New weights, or an edit to the body of the check, do not change it."""
        limits = self.max_null_change, self.max_shift
        return _digest([self.features, self.holdout, self.time, limits, self.check is not None])

    @property
    def output_id(self) -> str:
        return _digest([self.declaration_id, self.onnx_sha256]) if self.onnx_sha256 else self.declaration_id

    @property
    def digest(self) -> str:
        return _digest([self.output_id, self.check])

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


def weights_in(config: str) -> str | None:
    """The `onnx_sha256` in a model's config. One that is damaged has none, and the model's columns still serve."""
    try:
        return ModelSpec.from_json(config).onnx_sha256
    except (ValueError, TypeError):
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
