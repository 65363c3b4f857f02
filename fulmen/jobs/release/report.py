"""What a release did, or what a check found that it would do."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class ReleaseReport:
    """Each feature stands in exactly one of the first four, sorted by name."""

    released: list[str]
    unchanged: list[str]
    #: Equal to a version that has been replaced, so released only when forced.
    held: list[str]
    #: The reason, by the name of the feature or the path of the file.
    rejected: dict[str, str]
    #: The sources that got a new version.
    sources: list[str]
    #: The number of the release that was made; None after a check, or if no feature changed.
    release: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
