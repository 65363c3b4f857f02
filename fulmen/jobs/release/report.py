"""What a command asks for, what it has queued, and what came of it."""

import getpass
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from fulmen.errors import InputError

if TYPE_CHECKING:
    from fulmen.platform.registry.records import Change
    from fulmen.platform.source import Source
    from fulmen.platform.stores import Stores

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
    sync: bool = False

    def __post_init__(self) -> None:
        if type(self.priority) is not int or abs(self.priority) > _MAX_PRIORITY:
            raise InputError(f"A priority is a whole number within {_MAX_PRIORITY:,} of 0, not {self.priority!r}.")
        if not all(isinstance(flag, bool) for flag in (self.force, self.accept, self.sync)):
            raise InputError("force=, accept= and sync= are True or False.")


@dataclass(frozen=True)
class ReleaseReport:
    """Each feature and model stands in at most one of the first six, sorted by name."""

    released: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    #: Left as they are unless forced, since they may undo something newer. A source may be among them.
    held: list[str] = field(default_factory=list)
    #: The reason, by the name of the feature or model, or by the path of the file.
    rejected: dict[str, str] = field(default_factory=dict)
    #: Still on their way, since the command did not wait.
    queued: list[str] = field(default_factory=list)
    #: Taken out by `sync`.
    retired: list[str] = field(default_factory=list)
    #: Why each is held.
    held_reasons: dict[str, str] = field(default_factory=dict)
    #: What was live and no file declares. It is known only to a command without targets.
    undeclared: list[str] = field(default_factory=list)
    #: How the first 50 changed or held definitions differ from their live versions.
    diffs: dict[str, str] = field(default_factory=dict)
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
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}


@dataclass(frozen=True)
class LockReport:
    path: str
    #: The columns of each model.
    models: dict[str, list[str]]
    #: The models that the file has gained or lost, or has with other columns.
    changed: list[str]


@dataclass(frozen=True)
class Ticket:
    #: None if nothing was queued.
    submission: int | None
    #: What was decided before anything was queued. Its `sources` are those that may yet be registered.
    report: ReleaseReport


def report_of(stores: "Stores", ticket: Ticket) -> ReleaseReport:
    """How the ticket's changes stand now."""
    if ticket.submission is None:
        return ticket.report
    with stores.registry.read() as registry:
        changes, release = registry.queue.changes_of(ticket.submission), registry.releases.last_of(ticket.submission)
        declared = registry.queue.submissions([ticket.submission])[ticket.submission].sources
        registered = [name for name, source in registry.sources().items() if _includes(source, declared.get(name))]
    return replace(completed(ticket.report, changes, registered), release=release)


def completed(first: ReleaseReport, changes: Sequence["Change"], registered: Collection[str]) -> ReleaseReport:
    """Adds what came of the changes to what was decided before they were queued."""
    unchanged, held, rejected = list(first.unchanged), dict(first.held_reasons), dict(first.rejected)
    shipped: dict[str, Change] = {}
    queued = []
    for change in changes:
        if change.is_open:
            queued.append(change.name)
        elif change.reason == change.because(HELD):
            held[change.name] = HELD
        elif change.is_rejected:
            rejected.setdefault(change.name, change.reason or "")
        elif change.reason is not None:
            unchanged.append(change.name)
        else:
            shipped[change.name] = change
    shipped = dict(sorted(shipped.items()))
    read = {name for change in shipped.values() for name in change.reads.sources}
    remarks = {name: change.accepted for name, change in shipped.items() if change.accepted}
    undeclared = set(first.undeclared)
    return replace(
        first,
        released=[name for name in shipped if name not in undeclared],
        retired=[name for name in shipped if name in undeclared],
        held_reasons=dict(sorted(held.items())),
        unchanged=sorted(unchanged),
        held=sorted(held),
        rejected=dict(sorted(rejected.items())),
        queued=sorted(queued),
        versions={name: change.version for name, change in shipped.items()},
        accepted={name: remark for name, remark in remarks.items() if not remark.startswith(WARNED)},
        warnings={name: remark.removeprefix(WARNED) for name, remark in remarks.items() if remark.startswith(WARNED)},
        sources=[name for name in first.sources if name in read or name in registered or name in first.redefined],
    )


def _includes(registered: "Source", declared: "Source | None") -> bool:
    if declared is None:
        return True
    return declared.columns.items() <= registered.columns.items() and set(declared.keys) <= set(registered.keys)
