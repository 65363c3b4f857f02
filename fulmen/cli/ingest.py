"""`fulmen ingest`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fulmen.cli import completion
from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import count, say, say_json
from fulmen.cli.read_options import (
    DecimalMark,
    Encoding,
    EpochUnit,
    NullValues,
    Quoting,
    Rejects,
    TimeFormat,
    Timezone,
    split_words,
)
from fulmen.cli.status_line import status_line

if TYPE_CHECKING:
    from fulmen.platform.ingest import IngestReport


def ingest(
    ctx: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A source's name.", autocompletion=completion.sources)
    ],
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE", help="CSV, JSON Lines, Arrow or Parquet, or a folder of them.")
    ],
    time_format: TimeFormat = None,
    timezone: Timezone = None,
    epoch_unit: EpochUnit = None,
    decimal_mark: DecimalMark = None,
    encoding: Encoding = None,
    null_values: NullValues = None,
    quoting: Quoting = None,
    rejects: Rejects = None,
    as_json: AsJson = False,
) -> None:
    """Load rows into a source, all or none. The same file twice counts once."""
    with status_line("Ingesting") as show:
        report = open_project(ctx).ingest(
            source,
            files,
            rejects=rejects,
            progress=lambda rows, share: show(_describe_progress(rows, share)),
            time_format=time_format,
            timezone=timezone,
            epoch_unit=epoch_unit,
            decimal_mark=decimal_mark,
            encoding=encoding,
            null_values=split_words(null_values),
            quoting=quoting,
        )
    if as_json:
        say_json(report.to_dict())
    else:
        _say_report(report, rejects)


def _describe_progress(rows: int, share: float) -> str:
    return f"Storing and indexing {count(rows, 'row')}" if share == 1 else f"Read {count(rows, 'row')} ({share:.0%})"


def _say_report(report: "IngestReport", rejects: Path | None) -> None:
    say(f"Ingested {count(report.rows, 'row')} into {report.source}.")
    for file in report.skipped_files:
        say(f"Skipped {file}: it is already loaded.")
    if report.repeated_ids:
        say(f"Left out {count(report.repeated_ids, 'row')} with an id that had been seen before.")
    if report.differing_ids:
        examples = ", ".join(map(repr, report.differing_examples))
        say(f"{report.differing_ids:,} of them had other values than the row that counts, as for {examples}.", "yellow")
    if report.rejected_rows:
        say(f"Set {count(report.rejected_rows, 'bad row')} aside in {rejects}. Mend that file and ingest it.", "yellow")
    if report.ignored_columns:
        say(f"Ignored columns that {report.source} does not declare: {', '.join(report.ignored_columns)}", "yellow")
    if report.absent_columns:
        say(f"Stored as null, since the input lacks them: {', '.join(report.absent_columns)}", "yellow")
    for note in report.notes:
        say(note)
