"""`fulmen history` and `fulmen status`."""

from datetime import datetime
from typing import Annotated, Any

import typer

from fulmen.cli import completion
from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import count, say, say_json, say_table

_MOST_QUEUED_SHOWN = 30
_MOST_RECENT_SHOWN = 5


def history(
    ctx: typer.Context,
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A feature or a model.", autocompletion=completion.features_and_models)
    ],
    as_json: AsJson = False,
) -> None:
    """Show every change to a feature or model: who asked for it, when, and what came of it."""
    report = open_project(ctx).history(name)
    if as_json:
        say_json(report)
        return
    standing = "not live" if report["live"] is None else f"version {report['live']} is live"
    say(f"{report['name']}: a {report['kind']}; {standing}.", "bold")
    last = max((change["release"] or 0 for change in report["changes"]), default=0)
    rows = [("queued at", "author", "action", "version", "release", "state", "")]
    for change in report["changes"]:
        state = "replaced" if change["state"] == "live" and 0 < (change["release"] or 0) < last else change["state"]
        numbers = str(change["version"] or ""), str(change["release"] or "")
        rows.append((_when(change["queued_at"]), change["author"], _action(change), *numbers, state, _remark(change)))
    say_table(rows)


def status(ctx: typer.Context, as_json: AsJson = False) -> None:
    """Show the live release, the queue in its order, and each replica's plan."""
    report = open_project(ctx).status()
    if as_json:
        say_json(report)
        return
    say(f"Release {report['release']} is live." if report["release"] else "Nothing is released yet.", "bold")
    say(f"\n{count(report['queued'], 'change')} in the queue.")
    _describe_changes(report["queue"][:_MOST_QUEUED_SHOWN])
    if not all(change["attended"] for change in report["queue"]):
        say("Some have no process working on them. The next release, or a server, takes them over.", "yellow")
    if report["recent"]:
        say("\nLast ended:")
        _describe_changes(report["recent"][:_MOST_RECENT_SHOWN])
    say(f"\n{count(len(report['replicas']), 'replica')} serving.")
    if report["replicas"]:
        rows = [(replica["name"], str(replica["release"]), replica["plan"]) for replica in report["replicas"]]
        say_table([("replica", "release", "plan"), *rows])


def _describe_changes(changes: list[dict[str, Any]]) -> None:
    rows = [
        (
            one["name"],
            _action(one),
            one["state"],
            str(one["priority"]),
            one["author"],
            _when(one["queued_at"]),
            _remark(one),
        )
        for one in changes
    ]
    if rows:
        say_table([("name", "action", "state", "priority", "author", "queued at", ""), *rows])


def _action(change: dict[str, Any]) -> str:
    return " ".join([change["action"], *(f"--{flag}" for flag in ("force", "accept") if change[flag])])


def _remark(change: dict[str, Any]) -> str:
    if change.get("waits_for"):
        return f"waits for {change['waits_for']}"
    remark: str = change["reason"] or (f"accepted: {change['accepted']}" if change["accepted"] else "")
    return " ".join(remark.splitlines())


def _when(time: str) -> str:
    return f"{datetime.fromisoformat(time):%Y-%m-%dT%H:%M:%SZ}"
