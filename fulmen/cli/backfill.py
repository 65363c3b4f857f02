"""`fulmen backfill`."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fulmen.cli.options import AsJson, Features, Model, open_project, split_features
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
from fulmen.errors import InputError

if TYPE_CHECKING:
    from fulmen.jobs.backfill.options import BackfillReport
    from fulmen.jobs.backfill.progress import Progress

_Labels = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Labels to add after the features.")]
_Repeat = Annotated[
    str | None, typer.Option(metavar="PATH", help="An earlier result: use its features, versions and log position.")
]
_Position = Annotated[int | None, typer.Option(metavar="N", help="Read the event log as it stood at this position.")]
_Ray = Annotated[
    bool | None, typer.Option("--ray/--no-ray", help="Run on Ray, or in this process. Default: by the job's size.")
]


def backfill(
    ctx: typer.Context,
    rows: Annotated[list[Path], typer.Argument(metavar="ROWS", help="Files with request fields and a time.")],
    out: Annotated[str, typer.Option(metavar="PATH", help="The Parquet file to write, on a disk or in S3.")],
    time: Annotated[str | None, typer.Option(metavar="COL", help="The column that holds each row's time.")] = None,
    features: Features = None,
    model: Model = None,
    labels: _Labels = None,
    draft: Annotated[bool, typer.Option("--draft", help="Use the definition files, released or not.")] = False,
    strict: Annotated[bool, typer.Option(help="Fail on a value that is not ready, rather than write null.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace whatever is at --out.")] = False,
    repeat: _Repeat = None,
    position: _Position = None,
    ray: _Ray = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run as a Ray job, which outlives the command.")] = False,
    wait: Annotated[bool, typer.Option(help="With --submit, follow the job to its end.")] = True,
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
    """Write training data: each row, with every feature as it stood at the row's time."""
    if time is None and repeat is None:
        raise InputError("Name the column that holds each row's time, as in --time ts.")
    with status_line("Backfilling") as show:
        report = open_project(ctx).write_backfill(
            rows,
            out,
            time=time or "",
            features=split_features(features),
            model=model,
            strict=strict,
            submit=submit,
            wait=wait,
            labels=split_features(labels),
            draft=draft,
            repeat=repeat,
            overwrite=overwrite,
            position=position,
            ray=ray,
            progress=lambda progress: show(describe_progress(progress)),
            rejects=rejects,
            time_format=time_format,
            timezone=timezone,
            epoch_unit=epoch_unit,
            decimal_mark=decimal_mark,
            encoding=encoding,
            null_values=split_words(null_values),
            quoting=quoting,
        )
    shown = report.out if "://" in out else out
    if as_json:
        say_json(report.to_dict() | {"out": shown})
    elif wait:
        _say_report(report, shown, rejects)
    else:
        say(f"Submitted. The job ({report.job}) will write {count(report.rows, 'row')} to {shown}.")


def _say_report(report: "BackfillReport", out: str | None, rejects: Path | None) -> None:
    size = f"{count(report.rows, 'row')} and {count(len(report.columns), 'column')}"
    say(f"Wrote {size} to {out}, as of log position {report.position:,}.")
    if report.kept:
        say(f"Computed {count(len(report.computed), 'feature')}, and kept {len(report.kept):,} that the file had.")
    if report.resumed_tasks:
        say(f"Resumed an earlier run, which had finished {count(report.resumed_tasks, 'task')}.")
    if report.rejected_rows:
        say(f"Set {count(report.rejected_rows, 'bad row')} aside in {rejects}.", "yellow")
    for note in report.notes:
        say(note, "yellow")


def describe_progress(progress: "Progress") -> str:
    if progress.total is None:
        return f"Read {count(progress.rows, 'row')}"
    text = f"{progress.rows:,} of {count(progress.total, 'row')}"
    if progress.rows_per_second is not None and progress.seconds_left is not None:
        text += f", {progress.rows_per_second:,.0f} rows/s, {timedelta(seconds=round(progress.seconds_left))} left"
    return f"{text} ({progress.activity})"
