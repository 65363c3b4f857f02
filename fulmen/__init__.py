"""Fulmen: release each feature alone, run them all as one plan."""

from importlib import import_module
from typing import TYPE_CHECKING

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
    from fulmen.jobs.backfill.options import BackfillReport
    from fulmen.jobs.backfill.standalone import backfill
    from fulmen.jobs.consume import ConsumeReport, LoadRejectsReport, ResumeReport
    from fulmen.jobs.migrate import MigrateReport
    from fulmen.jobs.release.report import LockReport, ReleaseReport
    from fulmen.jobs.verify import VerifyReport
    from fulmen.planner.result import Result, Results
    from fulmen.planner.tensors import to_tensors
    from fulmen.platform.authoring.constants import vector
    from fulmen.platform.authoring.expression import Expression
    from fulmen.platform.authoring.features import Feature, feature, label, model
    from fulmen.platform.authoring.functions import atan2, coalesce, greatest, hash, haversine, least, lit, now, when
    from fulmen.platform.authoring.sources import Events, Fields, Row, Table, candidate, events, request, table
    from fulmen.platform.authoring.streams import Stream
    from fulmen.platform.authoring.udf import UserFunction, udf
    from fulmen.platform.doctor import DoctorReport
    from fulmen.platform.engine import Engine
    from fulmen.platform.erase import EraseReport
    from fulmen.platform.ingest.pipeline import IngestReport
    from fulmen.platform.maintenance import CompactReport
    from fulmen.platform.settings import Settings
    from fulmen.platform.source import INGESTED
    from fulmen.platform.undo import DropReport, UndoReport
    from fulmen.project import Project
    from fulmen.serve.client import AsyncClient, Client
    from fulmen.serve.encoding import BatchReport

__version__ = "0.1.0"

# Loaded on first use, so that a definition file pays for neither the stores nor the engine.
_HOMES = {
    "fulmen.jobs.backfill.options": ["BackfillReport"],
    "fulmen.jobs.backfill.standalone": ["backfill"],
    "fulmen.jobs.consume": ["ConsumeReport", "LoadRejectsReport", "ResumeReport"],
    "fulmen.jobs.migrate": ["MigrateReport"],
    "fulmen.jobs.release.report": ["LockReport", "ReleaseReport"],
    "fulmen.jobs.verify": ["VerifyReport"],
    "fulmen.platform.authoring.constants": ["vector"],
    "fulmen.platform.authoring.expression": ["Expression"],
    "fulmen.platform.authoring.functions": [
        "atan2",
        "coalesce",
        "greatest",
        "hash",
        "haversine",
        "least",
        "lit",
        "now",
        "when",
    ],
    "fulmen.platform.authoring.features": ["Feature", "feature", "label", "model"],
    "fulmen.platform.authoring.sources": [
        "Events",
        "Fields",
        "Row",
        "Table",
        "candidate",
        "events",
        "request",
        "table",
    ],
    "fulmen.platform.authoring.streams": ["Stream"],
    "fulmen.platform.authoring.udf": ["UserFunction", "udf"],
    "fulmen.platform.doctor": ["DoctorReport"],
    "fulmen.platform.engine": ["Engine"],
    "fulmen.platform.erase": ["EraseReport"],
    "fulmen.planner.result": ["Result", "Results"],
    "fulmen.planner.tensors": ["to_tensors"],
    "fulmen.platform.ingest.pipeline": ["IngestReport"],
    "fulmen.platform.maintenance": ["CompactReport"],
    "fulmen.platform.settings": ["Settings"],
    "fulmen.platform.source": ["INGESTED"],
    "fulmen.platform.undo": ["DropReport", "UndoReport"],
    "fulmen.project": ["Project"],
    "fulmen.serve.client": ["AsyncClient", "Client"],
    "fulmen.serve.encoding": ["BatchReport"],
}
# What to write for the names that other libraries have, by those names.
_INSTEAD = {
    "col column": "take a column from its source, as in clicks.item_id",
    "literal const": "use fm.lit(value)",
    "min min_horizontal minimum": "use fm.least(a, b)",
    "max max_horizontal maximum": "use fm.greatest(a, b)",
    "concat concat_str format": "join texts with +",
    "where if_else ifelse case": "use fm.when(p).then(a).otherwise(b)",
    "count sum mean avg window": 'call it on the events, as in clicks.lookup(...).within("7d").count()',
    "log exp sqrt abs round": "call it on the value, as in x.log()",
    "distance earth_distance": "use fm.haversine(lat1, lon1, lat2, lon2)",
    "datediff": "subtract one datetime from the other, which gives seconds",
    "today": 'use fm.now().dt.floor("1d")',
    "atan": "use fm.atan2(x, 1)",
    "join": "look a source up by an event's column, as in items.lookup(item_id=clicks.item_id)",
}

__all__ = [
    "INGESTED",
    "AccessError",
    "AsyncClient",
    "BackfillReport",
    "BatchReport",
    "Client",
    "CompactReport",
    "ConfigError",
    "ConflictError",
    "ConsumeReport",
    "DefinitionError",
    "DoctorReport",
    "DropReport",
    "Engine",
    "EraseReport",
    "Events",
    "Expression",
    "Feature",
    "Fields",
    "FulmenError",
    "IngestReport",
    "InputError",
    "LoadRejectsReport",
    "LockReport",
    "MigrateReport",
    "NotFoundError",
    "NotReadyError",
    "Project",
    "ReleaseReport",
    "Result",
    "Results",
    "ResumeReport",
    "Row",
    "Settings",
    "StorageError",
    "Stream",
    "Table",
    "UnavailableError",
    "UndoReport",
    "UserFunction",
    "VerifyReport",
    "atan2",
    "backfill",
    "candidate",
    "coalesce",
    "events",
    "feature",
    "greatest",
    "hash",
    "haversine",
    "label",
    "least",
    "lit",
    "model",
    "now",
    "request",
    "table",
    "testing",
    "to_tensors",
    "udf",
    "vector",
    "when",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return import_module("fulmen.testing")
        for module, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(module), name)
                return value
        from fulmen.errors import hint

        raise AttributeError(f'fulmen has no "{name}".{hint(name, __all__, _INSTEAD)}')
