"""How a definition stands to the stored versions of its name."""

from collections.abc import Sequence
from enum import Enum, auto

from fulmen.platform.registry import Version


class Standing(Enum):
    CHANGED = auto()
    UNCHANGED = auto()
    HELD = auto()


def standing_of(output_id: str | None, digest: str | None, versions: Sequence[Version], force: bool) -> Standing:
    live = live_one(versions)
    if live and live.digest == digest:
        return Standing.UNCHANGED
    if live and live.output_id == output_id:
        # Only the description, owner, tags or the body of a check change, and those may be stale too.
        was_replaced = any(version.digest == digest for version in versions)
    else:
        was_replaced = any(version.output_id == output_id for version in versions)
    return Standing.HELD if was_replaced and not force else Standing.CHANGED


def live_one(versions: Sequence[Version]) -> Version | None:
    return next((version for version in versions if version.live), None)


def kind_conflict(kind: str, versions: Sequence[Version]) -> str | None:
    if versions and versions[-1].kind != kind:
        return f"that is the name of a {versions[-1].kind}, from {versions[-1].place}. Give the {kind} another."
    return None
