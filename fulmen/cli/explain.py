"""`fulmen explain`."""

from typing import Annotated, Any

import typer

from fulmen.cli import completion
from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import count, say, say_json, say_table


def explain(
    ctx: typer.Context,
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="A live feature. Default: the plan.", autocompletion=completion.features),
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
        f"{count(plan['features'], 'feature')}: {count(plan['nodes_before_merge'], 'node')} before merging, "
        f"{plan['nodes']:,} after, in {count(len(plan['steps']), 'step')}."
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
        shared = count(node["shared"], "feature") if node["shared"] else ""
        rows.append((short[node["id"]], node["text"], inputs, node["type"], shared))
    say_table(rows)
    each = " for each candidate" if feature["per_candidate"] else ""
    say(
        f"Estimated cost{each}, at 1,000 events a key: {_cost(feature['cost'])} alone. "
        f"It adds {_cost(feature['added_cost'])} to the plan."
    )
    for reason in feature["must_scan"]:
        say(f"It must scan its whole window, however long: {reason}.", "yellow")


def _cost(nanoseconds: int) -> str:
    return f"{nanoseconds / 1000:,.2f} µs"
