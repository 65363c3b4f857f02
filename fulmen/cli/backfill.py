"""The commands for training data: `backfill` and `verify`."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fulmen.cli.options import (
    AsJson,
    Features,
    Model,
    Rejects,
    open_project,
    reads_files,
    split_features,
)
from fulmen.cli.output import say, say_json, say_table, status_line, working
from fulmen.errors import InputError, counted
from fulmen.operators.types import utc_text

if TYPE_CHECKING:
    from fulmen.jobs.backfill.options import BackfillReport, Progress
    from fulmen.jobs.verify import Example, FeatureReport, VerifyReport

_MAX_FEATURES_SHOWN = 30

_Labels = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Labels to add after the features.")]
_Repeat = Annotated[
    str | None, typer.Option(metavar="PATH", help="An earlier result: use its features, versions and log position.")
]
_Position = Annotated[int | None, typer.Option(metavar="N", help="Read the event log as it stood at this position.")]
_Ray = Annotated[
    bool | None, typer.Option("--ray/--no-ray", help="Run on Ray, or in this process. Default: by the job's size.")
]


@reads_files
def backfill(
    ctx: typer.Context,
    rows: Annotated[list[str], typer.Argument(metavar="ROWS", help="Files or a table with request fields and a time.")],
    out: Annotated[str, typer.Option(metavar="PATH", help="The Parquet file to write, on a disk or in S3.")],
    time: Annotated[str | None, typer.Option(metavar="COL", help="The column that holds each row's time.")] = None,
    features: Features = None,
    model: Model = None,
    labels: _Labels = None,
    score: Annotated[bool, typer.Option("--score", help="Add the outputs of the model's ONNX file.")] = False,
    draft: Annotated[bool, typer.Option("--draft", help="Use the definition files, released or not.")] = False,
    strict: Annotated[bool, typer.Option(help="Fail on a value that is not ready, rather than write null.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace whatever is at --out.")] = False,
    repeat: _Repeat = None,
    position: _Position = None,
    ray: _Ray = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run as a Ray job, which outlives the command.")] = False,
    wait: Annotated[bool, typer.Option(help="With --submit, follow the job to its end.")] = True,
    rejects: Rejects = None,
    as_json: AsJson = False,
    **reading: Any,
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
            score=score,
            draft=draft,
            repeat=repeat,
            overwrite=overwrite,
            position=position,
            ray=ray,
            progress=lambda progress: show(describe_progress(progress)),
            rejects=rejects,
            **reading,
        )
    shown = report.out if "://" in out else out
    if as_json:
        say_json(report.to_dict() | {"out": shown})
    elif wait:
        _say_report(report, shown, rejects)
    else:
        say(f"Submitted. The job ({report.job}) will write {counted(report.rows, 'row')} to {shown}.")


def _say_report(report: "BackfillReport", out: str | None, rejects: Path | None) -> None:
    size = f"{counted(report.rows, 'row')} and {counted(len(report.columns), 'column')}"
    say(f"Wrote {size} to {out}, as of log position {report.position:,}.")
    if report.kept:
        say(f"Computed {counted(len(report.computed), 'feature')}, and kept {len(report.kept):,} that the file had.")
    if report.resumed_tasks:
        say(f"Resumed an earlier run, which had finished {counted(report.resumed_tasks, 'task')}.")
    if report.rejected_rows:
        say(f"Set {counted(report.rejected_rows, 'bad row')} aside in {rejects}.", "yellow")
    for note in report.notes:
        say(note, "yellow")


def describe_progress(progress: "Progress") -> str:
    if progress.total is None:
        return f"Read {counted(progress.rows, 'row')}"
    text = f"{progress.rows:,} of {counted(progress.total, 'row')}"
    if progress.rows_per_second is not None and progress.seconds_left is not None:
        text += f", {progress.rows_per_second:,.0f} rows/s, {timedelta(seconds=round(progress.seconds_left))} left"
    return f"{text} ({progress.activity})"


def _time_option(what: str) -> object:
    return typer.Option(metavar="TIME", help=f"{what}: ISO text, or a length before now such as 7d.")


def verify(
    ctx: typer.Context,
    since: Annotated[str | None, _time_option("The first request time to replay")] = None,
    until: Annotated[str | None, _time_option("The end of that period")] = None,
    baseline_since: Annotated[str | None, _time_option("The start of a period to measure drift against")] = None,
    baseline_until: Annotated[str | None, _time_option("Its end")] = None,
    features: Features = None,
    as_json: AsJson = False,
) -> None:
    """Replay logged requests through backfill, and exit 1 if a value differs for any cause but late rows."""
    with working("Replaying logged requests"):
        report = open_project(ctx).verify(
            since, until, split_features(features), baseline_since=baseline_since, baseline_until=baseline_until
        )
    if as_json:
        say_json(report.to_dict())
    else:
        _say_verify_report(report)
    raise typer.Exit(1 if report.mismatched else 0)


def _say_verify_report(report: "VerifyReport") -> None:
    ranked = sorted(report.features.items(), key=lambda item: _urgency(item[1]), reverse=True)
    shown = ranked[:_MAX_FEATURES_SHOWN]
    rows = [("feature", "values", "mismatches", "late", "unverifiable", "null", "not ready", "drift")]
    for name, feature in shown:
        counts = (f"{number:,}" for number in (feature.values, feature.mismatches, feature.late, feature.unverifiable))
        rates = (
            _rate(feature.null_rate, feature.baseline_null_rate),
            _rate(feature.failure_rate, feature.baseline_failure_rate),
        )
        rows.append((name, *counts, *rates, "" if feature.drift is None else f"{feature.drift:.2f}"))  # type: ignore[arg-type]
    say_table(row if report.baseline_requests else row[:-1] for row in rows)
    if len(ranked) > len(shown):
        say(f"And {len(ranked) - len(shown):,} more, with less to report. --json lists all.")
    for name, feature in shown:
        for example in feature.examples:
            say(f"Mismatch in {name}: {_describe_example(example)}", "red")
        for example in feature.late_examples[:1]:
            say(f"Late rows changed {name}: {_describe_example(example)}")
    for cause, requests in report.causes.most_common(_MAX_FEATURES_SHOWN):
        say(f"Not ready in {counted(requests, 'request')}: {cause}")
    for why, requests in report.skipped.items():
        say(f"Skipped {counted(requests, 'request')}. {why}", "yellow")
    for why, values in report.unverifiable.items():
        say(f"Could not compare {counted(values, 'value')}: {why}.", "yellow")
    outcome = f"{counted(len(report.mismatched), 'feature')} mismatched" if report.mismatched else "no mismatch"
    say(f"Replayed {counted(report.requests, 'request')}: {outcome}.", "red" if report.mismatched else "green")


def _urgency(feature: "FeatureReport") -> tuple[float, ...]:
    return feature.mismatches, feature.failure_rate, feature.late, feature.drift or 0


def _rate(rate: float, baseline: float | None) -> str:
    return f"{rate:.1%}" if baseline is None else f"{rate:.1%} (was {baseline:.1%})"


def _describe_example(example: "Example") -> str:
    fields = " ".join(f"{name}={value!r:.60}" for name, value in example.fields.items())
    both = f"served {example.served!r:.200}, backfilled {example.backfilled!r:.200}"
    return f"{fields} at {utc_text(example.at)}, release {example.release}: {both}".lstrip()
