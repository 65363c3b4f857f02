"""What a command asks for, what it has queued, and what came of it."""

import getpass
from dataclasses import dataclass, field, fields
from typing import Any

from fulmen.errors import InputError

HELD = "while it waited, the same definition was released and then replaced. Use --force to bring it back."
#: A change records what its checks let through: a shift that was accepted or, after these words, a warning.
WARNED = "with the warning that "
NOT_SAMPLED = "it could not be run on stored rows, so a shift may have gone unseen."
_MAX_PRIORITY = 1_000_000


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


@dataclass(frozen=True)
class ReleaseOptions:
    author: str = field(default_factory=current_user)
    priority: int = 0
    force: bool = False
    accept: bool = False

    def __post_init__(self) -> None:
        if type(self.priority) is not int or abs(self.priority) > _MAX_PRIORITY:
            raise InputError(f"A priority is a whole number within {_MAX_PRIORITY:,} of 0, not {self.priority!r}.")
        if not isinstance(self.force, bool) or not isinstance(self.accept, bool):
            raise InputError("force= and accept= are True or False.")


@dataclass(frozen=True)
class ReleaseReport:
    """Each feature and model stands in exactly one of the first five, sorted by name."""

    released: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    #: Equal to a version that was replaced, rolled back or retired, so released only when forced.
    held: list[str] = field(default_factory=list)
    #: The reason, by the name of the feature or model, or by the path of the file.
    rejected: dict[str, str] = field(default_factory=dict)
    #: Still on their way, since the command did not wait.
    queued: list[str] = field(default_factory=list)
    #: The version that each released name now has; None if it is no longer live.
    versions: dict[str, int | None] = field(default_factory=dict)
    #: The shifts that `accept` passed.
    accepted: dict[str, str] = field(default_factory=dict)
    #: The changes to models' features whose sample was constant or lacking, so that a shift may have gone unseen.
    warnings: dict[str, str] = field(default_factory=dict)
    #: The changed features that each live model reads.
    models: dict[str, list[str]] = field(default_factory=dict)
    #: Of the changed features' nodes, how many are "new" and how many are "shared" with the live plan.
    nodes: dict[str, int] = field(default_factory=dict)
    #: The sources that got a new version.
    sources: list[str] = field(default_factory=list)
    #: Those among them whose time, id or availability was changed, or retention shortened, by force: how.
    redefined: dict[str, str] = field(default_factory=dict)
    #: By source, the live features that such a change touches, whether it was forced or refused.
    touched: dict[str, list[str]] = field(default_factory=dict)
    #: The last release that was made; None after a check, or if nothing changed.
    release: int | None = None
    #: After a rollback: what else is still live of the release that brought the version, and that release.
    same_change: list[str] = field(default_factory=list)
    same_change_release: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}


@dataclass(frozen=True)
class Ticket:
    #: None if nothing was queued.
    submission: int | None
    #: What was decided before anything was queued. Its `sources` are those that may yet be registered.
    report: ReleaseReport
