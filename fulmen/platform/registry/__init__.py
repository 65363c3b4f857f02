"""The registry: every version of every feature, model and source, the queue of changes, and what is live."""

from fulmen.platform.registry.database import Registry
from fulmen.platform.registry.records import (
    Action,
    Change,
    ChangeNeeds,
    ItemKind,
    ModelColumn,
    Move,
    Place,
    RequestField,
    State,
    Submission,
    Version,
)
from fulmen.platform.registry.transactions import Reading, Writing

__all__ = [
    "Action",
    "Change",
    "ChangeNeeds",
    "ItemKind",
    "ModelColumn",
    "Move",
    "Place",
    "Reading",
    "Registry",
    "RequestField",
    "State",
    "Submission",
    "Version",
    "Writing",
]
