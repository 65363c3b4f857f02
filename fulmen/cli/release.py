"""`fulmen check` and `fulmen release`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated

import typer

from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import count, say, say_json, some, working
from fulmen.jobs.release.report import Options, ReleaseReport

Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="GLOB or FILE", help="Feature names, globs, or files in the project. Default: all."),
]
Force = Annotated[bool, typer.Option("--force", help="Release held definitions, and redefined sources, too.")]
Accept = Annotated[bool, typer.Option("--accept", help="Pass an intended shift in a model's feature, on record.")]

#: More features than this with one fault at one line are told of once.
_MOST_REPEATS = 3


def check(
    ctx: typer.Context,
    targets: Targets = None,
    priority: Annotated[int, typer.Option(metavar="N", help="Has no effect: nothing is queued.")] = 0,
    force: Force = False,
    accept: Accept = False,
    as_json: AsJson = False,
) -> None:
    """Show what a release would do, and store nothing. Exits 1 if any feature would be rejected."""
    # Refused as a release would refuse it.
    Options(priority=priority)
    with working("Checking"):
        report = open_project(ctx).check(*targets or (), force=force, accept=accept)
    _finish(report, "to release", as_json)


def release(
    ctx: typer.Context,
    targets: Targets = None,
    priority: Annotated[int, typer.Option(metavar="N", help="Higher goes first in the queue.")] = 0,
    force: Force = False,
    accept: Accept = False,
    wait: Annotated[bool, typer.Option(help="Return when each change is live, or as soon as it is queued.")] = True,
    as_json: AsJson = False,
) -> None:
    """Make each good feature and model live. Exits 1 if any is rejected; the rest ship all the same."""
    with working("Releasing"):
        report = open_project(ctx).release(*targets or (), priority=priority, force=force, accept=accept, wait=wait)
    _finish(report, "released", as_json)


def _finish(report: ReleaseReport, released: str, as_json: bool) -> None:
    if as_json:
        say_json(report.to_dict())
    else:
        _describe(report, released)
    if report.rejected:
        raise typer.Exit(1)


def _describe(report: ReleaseReport, released: str) -> None:
    if report.released:
        say(f"{released.capitalize()}: {some(report.released)}", "green")
    if report.queued:
        say(f"Queued: {some(report.queued)}", "green")
        say("  `fulmen status` shows how they fare.")
    if any(report.nodes.values()):
        say(f"{count(report.nodes['new'], 'new node')}, and {report.nodes['shared']:,} shared with the live plan.")
    for model, features in report.models.items():
        say(f"Touches the model {model}: {some(features)}")
    for name, shift in report.accepted.items():
        say(f"Accepted for {name}: {shift}", "yellow")
    warned: dict[str, list[str]] = defaultdict(list)
    for name, warning in report.warnings.items():
        warned[warning].append(name)
    for warning, names in warned.items():
        say(f"Warning for {some(names)}: {warning}", "yellow")
    if report.sources:
        say(f"New or extended sources: {some(report.sources)}")
    for source, how in report.redefined.items():
        say(f"{source} is redefined. {how}", "yellow")
        say(f"  Touches: {', '.join(report.touched[source]) or 'no live feature'}")
    if report.held:
        say(f"Held: {some(report.held)}", "yellow")
        say("  Each equals a version that was replaced, rolled back or retired. --force brings one back.")
    describe_rejections(report.rejected)
    queued = f"{len(report.queued):,} queued, " if report.queued else ""
    totals = (
        f"{queued}{len(report.released):,} {released}, {len(report.unchanged):,} unchanged, "
        f"{len(report.held):,} held, {len(report.rejected):,} rejected."
    )
    say(totals if report.release is None else f"{totals} Release {report.release} is live.", "bold")


def describe_rejections(rejected: Mapping[str, str]) -> None:
    if rejected:
        say("Rejected:", "red")
    # One slip in a loop rejects thousands of features, and must not bury the other faults.
    by_fault: dict[str, list[str]] = defaultdict(list)
    for name, reason in rejected.items():
        by_fault[reason.replace(f"  {name}: ", "  ", 1)].append(name)
    for names in by_fault.values():
        shown = names if len(names) <= _MOST_REPEATS else names[:1]
        for name in shown:
            say("  " + rejected[name].replace("\n", "\n  "))
        if others := names[len(shown) :]:
            say(f"    The same for {some(others)}.")
