"""What can be read and written in one transaction. Plain SQLAlchemy Core: nothing here is particular to SQLite."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TypeVar

from sqlalchemy import Connection, and_, delete, func, insert, select, update

from fulmen.operators.types import DType
from fulmen.platform.registry.records import NewVersion, Place, RequestField, Version
from fulmen.platform.registry.schema import (
    changes,
    feature_versions,
    head,
    live_features,
    releases,
    request_fields,
    source_versions,
)
from fulmen.platform.source import Source

#: Keeps a statement below every database's limit on parameters, and a bulk write's memory small.
_BATCH = 5_000
_IS_LIVE = and_(live_features.c.name == feature_versions.c.name, live_features.c.version == feature_versions.c.version)

T = TypeVar("T")


class Reading:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def live_release(self) -> int:
        """The number of the live release; 0 before the first."""
        return int(self._connection.execute(select(head.c.release)).scalar_one())

    def edits(self) -> int:
        """Differs between two transactions if anything was written between them."""
        return int(self._connection.execute(select(head.c.edits)).scalar_one())

    def live_configs(self) -> dict[str, str]:
        query = select(live_features.c.name, feature_versions.c.config).join(feature_versions, _IS_LIVE)
        return {row[0]: row[1] for row in self._connection.execute(query).all()}

    def versions(self, names: Sequence[str]) -> dict[str, list[Version]]:
        """Every version of these features, oldest first. A name that was never released is left out."""
        stored = feature_versions.c
        query = (
            select(stored.name, stored.version, stored.output_id, stored.digest, stored.file, stored.line)
            .add_columns(live_features.c.name.is_not(None))
            .outerjoin(live_features, _IS_LIVE)
            .order_by(stored.name, stored.version)
        )
        found: dict[str, list[Version]] = {}
        for batch in _batches(names):
            rows = self._connection.execute(query.where(stored.name.in_(batch))).all()
            for name, number, output_id, digest, file, line, live in rows:
                found.setdefault(name, []).append(Version(number, output_id, digest, Place(file, line), bool(live)))
        return found

    def sources(self) -> dict[str, Source]:
        """The newest version of each source."""
        query = select(source_versions.c.name, source_versions.c.definition).order_by(source_versions.c.version)
        newest = {row.name: row.definition for row in self._connection.execute(query)}
        return {name: Source.from_json(json.loads(definition)) for name, definition in newest.items()}

    def request_fields(self) -> dict[str, RequestField]:
        rows = self._connection.execute(select(request_fields))
        return {row.name: RequestField(DType(row.type), Place(row.file, row.line)) for row in rows}


class Writing(Reading):
    """Stores what it is given: whether a change is allowed is for the release job to judge."""

    def add_sources(self, sources: Iterable[Source]) -> None:
        """Stores each as the next version of its name."""
        for source in sources:
            query = select(func.max(source_versions.c.version)).where(source_versions.c.name == source.name)
            row = {
                "name": source.name,
                "version": (self._connection.scalar(query) or 0) + 1,
                "created_at": datetime.now(UTC),
                "definition": json.dumps(source.to_json()),
            }
            self._connection.execute(insert(source_versions), row)

    def add_request_fields(self, fields: Mapping[str, RequestField]) -> None:
        rows = [{"name": name, "type": field.type.value, **field.place._asdict()} for name, field in fields.items()]
        if rows:
            self._connection.execute(insert(request_fields), rows)

    def add_release(self, features: Sequence[NewVersion], *, author: str, forced: bool) -> int:
        """Stores each feature as its next version, makes them live together, and returns the release's number."""
        number = (self._connection.scalar(select(func.max(releases.c.number))) or 0) + 1
        row = {"number": number, "created_at": datetime.now(UTC), "author": author, "forced": forced}
        self._connection.execute(insert(releases), row)
        for batch in _batches(features):
            self._add_versions(number, batch)
        self._make_live(number)
        return number

    def _add_versions(self, release: int, features: Sequence[NewVersion]) -> None:
        history = self.versions([feature.name for feature in features])
        version_rows, change_rows = [], []
        for feature in features:
            earlier = history.get(feature.name, [])
            old = next((version.number for version in earlier if version.live), None)
            new = earlier[-1].number + 1 if earlier else 1
            version_rows.append(
                {
                    "name": feature.name,
                    "version": new,
                    "output_id": feature.output_id,
                    "digest": feature.digest,
                    "file": feature.place.file,
                    "line": feature.place.line,
                    "config": feature.config,
                }
            )
            change_rows.append({"release": release, "name": feature.name, "old_version": old, "new_version": new})
        self._connection.execute(insert(feature_versions), version_rows)
        self._connection.execute(insert(changes), change_rows)

    def _make_live(self, release: int) -> None:
        changed = select(changes.c.name).where(changes.c.release == release)
        arriving = changed.add_columns(changes.c.new_version).where(changes.c.new_version.is_not(None))
        self._connection.execute(delete(live_features).where(live_features.c.name.in_(changed)))
        self._connection.execute(insert(live_features).from_select(["name", "version"], arriving))
        self._connection.execute(update(head).values(release=release))


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
