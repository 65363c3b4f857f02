"""The commands for releases: `check`, `release`, `lock`, `rollback`, `retire`, `history`, `status` and `explain`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

import typer

from fulmen.cli.options import AsJson, features, features_and_models, models, open_project
from fulmen.cli.output import commit_of, say, say_json, say_table, some, working
from fulmen.cli.streams import say_streams
from fulmen.errors import counted
from fulmen.jobs.release.report import ReleaseOptions, ReleaseReport

Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="GLOB or FILE", help="Feature names, globs, or files in the project. Default: all."),
]
Force = Annotated[bool, typer.Option("--force", help="Release held definitions, and redefined sources, too.")]
Accept = Annotated[bool, typer.Option("--accept", help="Pass an intended shift in a model's feature, on record.")]
Sync = Annotated[
    bool, typer.Option("--sync", help="Also retire what no file declares, and exit 1 if anything is held.")
]

#: If more features than this have the same fault at the same line, only the first is shown in full.
_MAX_REPEATS = 3
_MAX_QUEUED_SHOWN = 30
_MAX_RECENT_SHOWN = 5


def check(
    ctx: typer.Context,
    targets: Targets = None,
    priority: Annotated[int, typer.Option(metavar="N", help="Has no effect: nothing is queued.")] = 0,
    force: Force = False,
    accept: Accept = False,
    sync: Sync = False,
    as_json: AsJson = False,
) -> None:
    """Show what a release would do, and store nothing. Exits 1 if any feature would be rejected."""
    # Refused as a release would refuse it.
    ReleaseOptions(priority=priority)
    with working("Checking"):
        report = open_project(ctx).check(*targets or (), force=force, accept=accept, sync=sync)
    if not as_json:
        for name, diff in report.diffs.items():
            _say_diff(f"{name}, against its live version:", diff)
    _finish(report, "to release", "to retire", as_json, sync)


def release(
    ctx: typer.Context,
    targets: Targets = None,
    priority: Annotated[int, typer.Option(metavar="N", help="Higher goes first in the queue.")] = 0,
    force: Force = False,
    accept: Accept = False,
    sync: Sync = False,
    wait: Annotated[bool, typer.Option(help="Return when each change is live, or as soon as it is queued.")] = True,
    as_json: AsJson = False,
) -> None:
    """Make each good feature and model live. Exits 1 if any is rejected; the rest ship all the same."""
    with working("Releasing"):
        report = open_project(ctx).release(
            *targets or (), priority=priority, force=force, accept=accept, sync=sync, wait=wait
        )
    _finish(report, "released", "retired", as_json, sync)


def _say_diff(title: str, diff: str) -> None:
    say(title, "bold")
    for line in diff.split("\n") if diff else ():
        say(f"  {line}", {"+": "green", "-": "red"}.get(line[0]))


def _finish(report: ReleaseReport, released: str, retired: str, as_json: bool, sync: bool) -> None:
    if as_json:
        say_json(report.to_dict())
    else:
        _describe(report, released, retired, sync)
    if report.rejected or (sync and report.held):
        raise typer.Exit(1)


def _describe(report: ReleaseReport, released: str, retired: str, sync: bool) -> None:
    if report.released:
        say(f"{released.capitalize()}: {some(report.released)}", "green")
    if report.retired:
        say(f"{retired.capitalize()}: {some(report.retired)}", "green")
    if report.queued:
        say(f"Queued: {some(report.queued)}", "green")
        say("  `fulmen status` shows how they fare.")
    if any(report.nodes.values()):
        say(f"{counted(report.nodes['new'], 'new node')}, and {report.nodes['shared']:,} shared with the live plan.")
    for model, names in report.models.items():
        say(f"Touches the model {model}: {some(names)}")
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
    if report.undeclared and not sync:
        say(f"Live, and declared in no file: {some(report.undeclared)}", "yellow")
        say("  `fulmen release --sync` retires them.")
    if report.held:
        say(f"Held: {some(report.held)}", "yellow")
        held: dict[str, list[str]] = defaultdict(list)
        for name, reason in report.held_reasons.items():
            held[reason].append(name)
        for reason, names in held.items():
            say(f"  {some(names)}: {reason}")
        say("  Bring the checkout up to date, with its whole history, or use --force.")
    describe_rejections(report.rejected)
    queued = f"{len(report.queued):,} queued, " if report.queued else ""
    gone = f"{len(report.retired):,} {retired}, " if sync else ""
    totals = (
        f"{queued}{len(report.released):,} {released}, {gone}{len(report.unchanged):,} unchanged, "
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
        shown = names if len(names) <= _MAX_REPEATS else names[:1]
        for name in shown:
            say("  " + rejected[name].replace("\n", "\n  "))
        if others := names[len(shown) :]:
            say(f"    The same for {some(others)}.")


def lock(
    ctx: typer.Context,
    expand: Annotated[
        list[str] | None, typer.Option(metavar="MODEL", help="Match this model's globs anew.", autocompletion=models)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write fulmen.lock, with which a commit gives the same models in any registry."""
    with working("Locking"):
        report = open_project(ctx).lock(expand=expand or ())
    if as_json:
        say_json(asdict(report))
        return
    if report.changed:
        say(f"Changed: {some(report.changed)}", "green")
    say(f"fulmen.lock has {counted(len(report.models), 'model')}.", "bold")


def rollback(
    ctx: typer.Context,
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="A feature or a model.", autocompletion=features_and_models),
    ] = None,
    to: Annotated[int | None, typer.Option(metavar="V", help="Default: the version before the live one.")] = None,
    release: Annotated[int | None, typer.Option(metavar="ID", help="Revert all that came with a release.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make an earlier version live again, ahead of everything in the queue."""
    with working("Rolling back"):
        report = open_project(ctx).rollback(name, to=to, release=release)
    _finish_revert(report, as_json)


def retire(
    ctx: typer.Context,
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A feature or a model.", autocompletion=features_and_models)
    ],
    as_json: AsJson = False,
) -> None:
    """Stop serving a feature or model. A feature that a model reads is refused."""
    with working("Retiring"):
        report = open_project(ctx).retire(name)
    _finish_revert(report, as_json)


def _finish_revert(report: ReleaseReport, as_json: bool) -> None:
    if as_json:
        say_json(report.to_dict())
    else:
        _describe_revert(report)
    if report.rejected:
        raise typer.Exit(1)


def _describe_revert(report: ReleaseReport) -> None:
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


def history(
    ctx: typer.Context,
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="A feature, a model or a rejected file.", autocompletion=features_and_models
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Show every change to a feature or model: who asked for it, when, and what came of it, with each diff."""
    report = open_project(ctx).history(name)
    if as_json:
        say_json(report)
        return
    liveness = "not live" if report["live"] is None else f"version {report['live']} is live"
    say(f"{report['name']}: a {report['kind']}" + ("." if report["kind"] == "file" else f"; {liveness}."), "bold")
    last = max((change["release"] or 0 for change in report["changes"]), default=0)
    rows = [("queued at", "author", "action", "version", "release", "commit", "state", "")]
    for change in report["changes"]:
        state = "replaced" if change["state"] == "live" and 0 < (change["release"] or 0) < last else change["state"]
        numbers = str(change["version"] or ""), str(change["release"] or ""), commit_of(change)
        rows.append((_when(change["queued_at"]), change["author"], _action(change), *numbers, state, _remark(change)))
    say_table(rows)
    for version in report["versions"]:
        if version["diff"] is not None:
            say()
            _say_diff(f"Version {version['version']}, from {version['place']}:", version["diff"])


def status(ctx: typer.Context, as_json: AsJson = False) -> None:
    """Show the live release, the queue in its order, each replica's plan, and the streams."""
    report = open_project(ctx).status()
    if as_json:
        say_json(report)
        return
    say(f"Release {report['release']} is live." if report["release"] else "Nothing is released yet.", "bold")
    say(f"\n{counted(report['queued'], 'change')} in the queue.")
    _describe_changes(report["queue"][:_MAX_QUEUED_SHOWN])
    if not all(change["attended"] for change in report["queue"]):
        say("Some have no process working on them. The next release, or a server, takes them over.", "yellow")
    if report["recent"]:
        say("\nLast ended:")
        _describe_changes(report["recent"][:_MAX_RECENT_SHOWN])
    say(f"\n{counted(len(report['replicas']), 'replica')} serving.")
    if report["replicas"]:
        rows = [(replica["name"], str(replica["release"]), replica["plan"]) for replica in report["replicas"]]
        say_table([("replica", "release", "plan"), *rows])
    say_streams(report["streams"])


def _describe_changes(changes: list[dict[str, Any]]) -> None:
    rows = [
        (
            change["name"],
            _action(change),
            change["state"],
            str(change["priority"]),
            change["author"],
            _when(change["queued_at"]),
            _remark(change),
        )
        for change in changes
    ]
    if rows:
        say_table([("name", "action", "state", "priority", "author", "queued at", ""), *rows])


def _action(change: dict[str, Any]) -> str:
    return " ".join([change["action"], *(f"--{flag}" for flag in ("force", "accept", "sync") if change[flag])])


def _remark(change: dict[str, Any]) -> str:
    if change.get("waits_for"):
        return f"waits for {change['waits_for']}"
    remark: str = change["reason"] or (f"accepted: {change['accepted']}" if change["accepted"] else "")
    return " ".join(remark.splitlines())


def _when(time: str) -> str:
    return f"{datetime.fromisoformat(time):%Y-%m-%dT%H:%M:%SZ}"


def explain(
    ctx: typer.Context,
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="A live feature. Default: the plan.", autocompletion=features),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the live plan, or one feature's graph."""
    report = open_project(ctx).explain(name)
    if as_json:
        say_json(report)
    elif name is None:
        _describe_plan(report)
    else:
        _describe_feature(report)


def _describe_plan(plan: dict[str, Any]) -> None:
    say(f"Plan {plan['plan']}", "bold")
    say(
        f"{counted(plan['features'], 'feature')}: {counted(plan['nodes_before_merge'], 'node')} before merging, "
        f"{plan['nodes']:,} after, in {counted(len(plan['steps']), 'step')}."
    )
    if plan["steps"]:
        say()
        runs = {False: "once", True: "for each candidate"}
        rows = [(step["step"], f"{step['nodes']:,}", runs[step["per_candidate"]]) for step in plan["steps"]]
        say_table([("step", "nodes", "runs"), *rows])
        say(f"Estimated cost: {_cost(plan['cost'])}, at 1,000 events a key.")
    for name, cause in plan["skipped"].items():
        say(f"Left out {name}: {cause}", "red")


def _describe_feature(feature: dict[str, Any]) -> None:
    say(f"{feature['name']}: {feature['type']}", "bold")
    if feature["description"]:
        say(feature["description"])
    say()
    short = {node["id"]: f"#{number}" for number, node in enumerate(feature["graph"], 1)}
    rows = [("node", "what", "inputs", "type", "shared with")]
    for node in feature["graph"]:
        inputs = " ".join(short[source] for source in node["inputs"])
        shared = counted(node["shared"], "feature") if node["shared"] else ""
        rows.append((short[node["id"]], node["text"], inputs, node["type"], shared))
    say_table(rows)
    scope = " for each candidate" if feature["per_candidate"] else ""
    say(
        f"Estimated cost{scope}, at 1,000 events a key: {_cost(feature['cost'])} alone. "
        f"It adds {_cost(feature['added_cost'])} to the plan."
    )
    for reason in feature["must_scan"]:
        say(f"It must scan its whole window, however long: {reason}.", "yellow")


def _cost(nanoseconds: int) -> str:
    return f"{nanoseconds / 1000:,.2f} µs"
