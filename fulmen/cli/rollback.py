"""`fulmen rollback` and `fulmen retire`."""

from typing import Annotated

import typer

from fulmen.cli import completion
from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import say, say_json, some, working
from fulmen.cli.release import describe_rejections
from fulmen.jobs.release.report import ReleaseReport


def rollback(
    ctx: typer.Context,
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="A feature or a model.", autocompletion=completion.features_and_models),
    ] = None,
    to: Annotated[int | None, typer.Option(metavar="V", help="Default: the version before the live one.")] = None,
    release: Annotated[int | None, typer.Option(metavar="ID", help="Revert all that came with a release.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make an earlier version live again, ahead of everything in the queue."""
    with working("Rolling back"):
        report = open_project(ctx).rollback(name, to=to, release=release)
    _finish(report, as_json)


def retire(
    ctx: typer.Context,
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A feature or a model.", autocompletion=completion.features_and_models)
    ],
    as_json: AsJson = False,
) -> None:
    """Stop serving a feature or model. A feature that a model reads is refused."""
    with working("Retiring"):
        report = open_project(ctx).retire(name)
    _finish(report, as_json)


def _finish(report: ReleaseReport, as_json: bool) -> None:
    if as_json:
        say_json(report.to_dict())
    else:
        _describe(report)
    if report.rejected:
        raise typer.Exit(1)


def _describe(report: ReleaseReport) -> None:
    if back := [f"{name}@{version}" for name, version in report.versions.items() if version]:
        say(f"Live again: {some(back)}", "green")
    if gone := [name for name, version in report.versions.items() if version is None]:
        say(f"No longer live: {some(gone)}", "green")
    if report.unchanged:
        say(f"Nothing to change for {some(report.unchanged)}")
    describe_rejections(report.rejected)
    if report.same_change:
        say(f"These came with the same change, and still have it: {some(report.same_change)}", "yellow")
        say(f"  To revert them together: fulmen rollback --release {report.same_change_release}")
    if report.release is not None:
        say(f"Release {report.release} is live.", "bold")
