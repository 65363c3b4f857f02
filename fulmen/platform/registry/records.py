"""What goes into the registry and comes out of it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from fulmen.operators.types import DType
from fulmen.platform.source import Source

#: In the project's folder. It is also the place of a version that a model brought from there.
LOCK_FILE = "fulmen.lock"
#: Ends a label's type in the registry, so that a model is kept from labels as it is from a change of type.
LABEL_SUFFIX = " label"


def config_digest(config: str) -> str:
    return hashlib.sha256(config.encode()).hexdigest()[:32]


class ItemKind(StrEnum):
    FEATURE = "feature"
    MODEL = "model"
    #: Only for the record of a rejection: a definition file that did not run, or whose declarations are refused.
    FILE = "file"


class Action(StrEnum):
    RELEASE = "release"
    ROLLBACK = "rollback"
    RETIRE = "retire"


class ChangeState(StrEnum):
    QUEUED = "queued"
    VALIDATING = "validating"
    MODEL_CHECKS = "model checks"
    #: From when it has passed its checks, so also while it waits for a rollout.
    ROLLING_OUT = "rolling out"
    LIVE = "live"
    REJECTED = "rejected"
    ROLLED_BACK = "rolled back"


OPEN_STATES = (ChangeState.QUEUED, ChangeState.VALIDATING, ChangeState.MODEL_CHECKS, ChangeState.ROLLING_OUT)


class Place(NamedTuple):
    """Where something is declared. The file is relative to the project, so it reads the same on every machine."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class GitRevision(NamedTuple):
    """What a checkout's definitions were, in git's terms."""

    commit: str
    #: The object IDs of the files that differed from the commit.
    edits: tuple[str, ...] = ()
    #: The same for ONNX files, each after the name of its model.
    weights: tuple[tuple[str, str], ...] = ()

    def edits_to(self, name: str | None) -> set[str]:
        """Those that may have changed a feature, model or source. An ONNX file changes only its own model."""
        return {*self.edits, *(content for model, content in self.weights if model == name)}

    def to_json(self) -> str:
        return json.dumps(self)


@lru_cache(maxsize=256)
def read_revision(text: str | None) -> GitRevision | None:
    if text is None:
        return None
    commit, edits, weights = json.loads(text)
    return GitRevision(commit, tuple(edits), tuple(map(tuple, weights)))


class Version(NamedTuple):
    """A stored version of a feature or model, without its config."""

    number: int
    kind: str
    #: The release that brought it.
    release: int
    #: What a feature computes, or what a model lists, whatever else is said of it.
    output_id: str
    digest: str
    type: str | None
    place: Place
    live: bool


class RequestField(NamedTuple):
    type: DType
    #: "request" or "candidate".
    scope: str
    place: Place


class ModelColumn(NamedTuple):
    #: Its name in a result: "ctr", or "ctr@3".
    reference: str
    feature: str
    #: None while it follows the feature's releases. With a lock file, it need not be the number in the reference.
    pin: int | None


class Move(NamedTuple):
    """What a release does to one name. None stands for not being live."""

    release: int
    name: str
    kind: str
    change: int
    old_version: int | None
    new_version: int | None


class PastMove(NamedTuple):
    """A committed move of one name, with what asked for it."""

    release: int
    action: str
    old_version: int | None
    new_version: int | None
    revision: GitRevision | None


@dataclass(frozen=True)
class Submission:
    """One command's request for changes."""

    author: str
    priority: int = 0
    force: bool = False
    accept: bool = False
    #: What its features read. Each is registered with the first of them to ship.
    sources: Mapping[str, Source] = field(default_factory=dict)
    fields: Mapping[str, RequestField] = field(default_factory=dict)
    #: The command's settings for validation and the gate, which stand above those of the worker.
    settings: Mapping[str, float] = field(default_factory=dict)
    #: None outside git, and for a rollback or a retirement by name.
    revision: GitRevision | None = None
    #: Whether it also retires what no file declares.
    sync: bool = False
    id: int = 0
    created_at: float = 0
    owner: str | None = None


class ChangeNeeds(NamedTuple):
    sources: tuple[str, ...] = ()
    #: Those among them that it reads with `all()`.
    whole: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    #: Of a model: its columns.
    columns: tuple[str, ...] = ()
    #: Of a model with new weights: the features whose changes come with them, and have to go live with them.
    trained_on: tuple[str, ...] = ()
    #: The config of each pinned column, in their order. If it is empty, a pin's number is that of this registry.
    pinned: tuple[str, ...] = ()
    #: The fields that get another type or scope with it. It takes out a reader of the old one, or reads the new one.
    retypes: tuple[str, ...] = ()

    @property
    def pins(self) -> dict[str, str]:
        """`pinned`, by column."""
        return dict(zip((column for column in self.columns if "@" in column), self.pinned, strict=False))

    def to_json(self) -> str:
        return json.dumps(self)


class Change(NamedTuple):
    """One feature's or model's way through the queue."""

    name: str
    kind: str
    action: str
    state: str = ChangeState.QUEUED
    reason: str | None = None
    #: The shifts that `--accept` passed.
    accepted: str | None = None
    #: The version that was live when it was submitted.
    base: int | None = None
    #: The version that it makes live. A new one is numbered when it is proposed.
    version: int | None = None
    release: int | None = None
    #: The release that was live when it was submitted, or when its validation last began.
    judged_at: int | None = None
    #: The same for changes whose model checks built on each other.
    trial: int | None = None
    #: How often it had to be judged again.
    attempts: int = 0
    #: How often its rollout broke off for a cause that was no feature's.
    faults: int = 0
    #: What it adds to the plan.
    cost: float = 0
    output_id: str | None = None
    digest: str | None = None
    type: str | None = None
    file: str | None = None
    line: int | None = None
    #: ChangeNeeds, as JSON.
    needs: str = ChangeNeeds().to_json()
    started_at: float | None = None
    ready_at: float | None = None
    finished_at: float | None = None
    id: int = 0
    submission: int = 0

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES

    @property
    def is_rejected(self) -> bool:
        return self.state == ChangeState.REJECTED

    @property
    def is_gated(self) -> bool:
        """Whether replicas try its release first. A retirement is gated only along with a field's new readers."""
        return self.action == Action.RELEASE or bool(self.reads.retypes)

    @property
    def reads(self) -> ChangeNeeds:
        return _read_needs(self.needs)

    def because(self, cause: str) -> str:
        """A whole reason, as a report shows it."""
        return f"{Place(self.file, self.line)}  {self.name}: {cause}" if self.file else f"{self.name}: {cause}"


@lru_cache(maxsize=256)
def _read_needs(text: str) -> ChangeNeeds:
    return ChangeNeeds(*map(tuple, json.loads(text)))
