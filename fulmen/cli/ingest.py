"""`fulmen ingest`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from fulmen.cli import completion
from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import count, say, say_json
from fulmen.cli.read_options import DecimalMark, Encoding, EpochUnit, Rejects, TimeFormat, Timezone

if TYPE_CHECKING:
    from fulmen.platform.ingest import IngestReport, Progress

_SECONDS_BETWEEN_LINES = 5


def ingest(
    ctx: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A source's name.", autocompletion=completion.sources)
    ],
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="CSV, Parquet, JSON Lines or Arrow files.")],
    time_format: TimeFormat = None,
    timezone: Timezone = None,
    epoch_unit: EpochUnit = None,
    decimal_mark: DecimalMark = None,
    encoding: Encoding = None,
    rejects: Rejects = None,
    as_json: AsJson = False,
) -> None:
    """Load rows into a source, all or none. The same file twice counts once."""
    with _showing_progress() as progress:
        report = open_project(ctx).ingest(
            source,
            files,
            rejects=rejects,
            progress=progress,
            time_format=time_format,
            timezone=timezone,
            epoch_unit=epoch_unit,
            decimal_mark=decimal_mark,
            encoding=encoding,
        )
    if as_json:
        say_json(report.to_dict())
    else:
        _say_report(report, rejects)


@contextmanager
def _showing_progress() -> Iterator["Progress"]:
    """On stderr: a line that changes on a terminal, and elsewhere a new one every few seconds."""
    console = Console(stderr=True)
    last_said = time.monotonic()

    def show(rows: int, share: float) -> None:
        nonlocal last_said
        text = (
            f"Storing and indexing {count(rows, 'row')}" if share == 1 else f"Read {count(rows, 'row')} ({share:.0%})"
        )
        status.update(text)
        if not console.is_terminal and time.monotonic() - last_said >= _SECONDS_BETWEEN_LINES:
            last_said = time.monotonic()
            console.out(text, highlight=False)

    with console.status("Ingesting") as status:
        yield show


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
