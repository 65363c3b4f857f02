"""Fulmen: release each feature alone, run them all as one plan."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fulmen.errors import (
    AccessError,
    ConfigError,
    ConflictError,
    DefinitionError,
    FulmenError,
    InputError,
    NotFoundError,
    NotReadyError,
    StorageError,
    UnavailableError,
)

if TYPE_CHECKING:
    from fulmen import testing
    from fulmen.platform.authoring.constants import vector
    from fulmen.platform.authoring.features import feature, label
    from fulmen.platform.authoring.functions import atan2, hash, now, when
    from fulmen.platform.authoring.models import model
    from fulmen.platform.authoring.sources import candidate, events, request, table
    from fulmen.platform.authoring.udf import udf
    from fulmen.platform.source import INGESTED
    from fulmen.project import Project
    from fulmen.serve.client import AsyncClient, Client

# Loaded on first use, so that a definition file pays for neither the stores nor the engine.
_HOMES = {
    "AsyncClient": "fulmen.serve.client",
    "Client": "fulmen.serve.client",
    "INGESTED": "fulmen.platform.source",
    "Project": "fulmen.project",
    "atan2": "fulmen.platform.authoring.functions",
    "candidate": "fulmen.platform.authoring.sources",
    "events": "fulmen.platform.authoring.sources",
    "feature": "fulmen.platform.authoring.features",
    "hash": "fulmen.platform.authoring.functions",
    "label": "fulmen.platform.authoring.features",
    "model": "fulmen.platform.authoring.models",
    "now": "fulmen.platform.authoring.functions",
    "request": "fulmen.platform.authoring.sources",
    "table": "fulmen.platform.authoring.sources",
    "udf": "fulmen.platform.authoring.udf",
    "vector": "fulmen.platform.authoring.constants",
    "when": "fulmen.platform.authoring.functions",
}

__all__ = [
    "INGESTED",
    "AccessError",
    "AsyncClient",
    "Client",
    "ConfigError",
    "ConflictError",
    "DefinitionError",
    "FulmenError",
    "InputError",
    "NotFoundError",
    "NotReadyError",
    "Project",
    "StorageError",
    "UnavailableError",
    "atan2",
    "candidate",
    "events",
    "feature",
    "hash",
    "label",
    "model",
    "now",
    "request",
    "table",
    "testing",
    "udf",
    "vector",
    "when",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "testing":
            return import_module("fulmen.testing")
        if name not in _HOMES:
            from fulmen.errors import suggestion

            raise AttributeError(f'fulmen has no "{name}".{suggestion(name, __all__)}')
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value
