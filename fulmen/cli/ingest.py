"""`fulmen ingest`."""

from pathlib import Path
from typing import Annotated

import typer

from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import count, say, say_json, working


def ingest(
    ctx: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A source's name.")],
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="CSV, Parquet, JSON Lines or Arrow files.")],
    as_json: AsJson = False,
) -> None:
    """Load rows into a source, all or none. The same file twice counts once."""
    with working("Ingesting"):
        report = open_project(ctx).ingest(source, files)
    if as_json:
        say_json(report.to_json())
        return
    say(f"Ingested {count(report.rows, 'row')} into {report.source}.")
    for file in report.skipped_files:
        say(f"Skipped {file}: it is already loaded.")
    if report.ignored_columns:
        say(f"Ignored columns that {report.source} does not declare: {', '.join(report.ignored_columns)}", "yellow")
    if report.absent_columns:
        say(f"Stored as null, since the input lacks them: {', '.join(report.absent_columns)}", "yellow")
