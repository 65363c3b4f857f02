"""`fulmen list`: the live features and models, and the registered sources."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import commit_of, say, say_json, say_table, some
from fulmen.errors import counted


class Listed(StrEnum):
    FEATURES = "features"
    SOURCES = "sources"
    MODELS = "models"


def list_live(
    ctx: typer.Context,
    kind: Annotated[Listed | None, typer.Argument(help="Default: all three.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the live features and models, and the registered sources."""
    project = open_project(ctx)
    kinds = {
        Listed.FEATURES: (project.features, _feature_cells),
        Listed.SOURCES: (project.sources, _source_cells),
        Listed.MODELS: (project.models, _model_cells),
    }
    found = {name: read() for name, (read, _) in kinds.items() if kind in (None, name)}
    if as_json:
        say_json(found)
        return
    for position, (name, entries) in enumerate(found.items()):
        say(("\n" if position else "") + counted(len(entries), name.removesuffix("s")), "bold")
        if rows := [kinds[name][1](entry) for entry in entries]:
            say_table([list(rows[0]), *([_printable(cell) for cell in row.values()] for row in rows)])


def _feature_cells(feature: dict[str, Any]) -> dict[str, object]:
    return {
        **{key: feature[key] for key in ("name", "version", "type", "owner")},
        "commit": commit_of(feature),
        "place": feature["place"],
        "models": ", ".join(feature["models"]),
    }


def _source_cells(source: dict[str, Any]) -> dict[str, object]:
    return {
        "name": source["name"],
        "kind": source["kind"],
        "rows": f"{source['rows']:,}",
        "newest row": source["newest"],
        "last ingest": source["ingested_at"],
        "lag": "unknown" if source["lag_seconds"] is None else f"{source['lag_seconds']:g} s",
        "features": f"{len(source['features']):,}",
    }


def _model_cells(model: dict[str, Any]) -> dict[str, object]:
    return {
        "name": model["name"],
        "version": model["version"],
        "commit": commit_of(model),
        "place": model["place"],
        "columns": some(model["columns"]),
    }


def _printable(cell: object) -> str:
    """Control characters would act on a terminal."""
    text = "" if cell is None else str(cell)
    return text if text.isprintable() else ascii(text)
