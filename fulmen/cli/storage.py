"""`fulmen doctor`, `fulmen compact` and `fulmen erase`."""

from typing import Annotated

import typer

from fulmen.cli.get import read_fields
from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import count, say, say_json, say_table, working


def doctor(
    ctx: typer.Context,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="First build the online store anew from the log.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the registry, the event log and the online store against each other. Exits 1 on a problem."""
    with working("Checking the stores"):
        report = open_project(ctx).doctor(rebuild=rebuild)
    if as_json:
        say_json(report.to_dict())
    else:
        if report.rebuilt:
            say("The online store was rebuilt from the event log.", "green")
        say_table((name, count(rows, "row")) for name, rows in report.rows.items())
        for note in report.notes:
            say(note, "yellow")
        for problem in report.problems:
            say(problem, "red")
        say("The stores agree." if report.ok else f"{count(len(report.problems), 'problem')}.", "bold")
    if not report.ok:
        raise typer.Exit(1)


def compact(ctx: typer.Context, as_json: AsJson = False) -> None:
    """Merge the event log's small files, and purge the rows that are past their retention."""
    with working("Compacting"):
        report = open_project(ctx).compact()
    if as_json:
        say_json(report.to_dict())
        return
    for name, rows in report.purged_rows.items():
        say(f"Purged {count(rows, 'row')} of {name}.")
    if report.orphans_deleted:
        say(f"Deleted {count(report.orphans_deleted, 'file')} that killed writers had left.")
    say(f"The event log had {count(report.files_before, 'file')}, and has {report.files_after:,}.", "bold")


def erase(
    ctx: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The source's name.")],
    entity: Annotated[list[str], typer.Argument(metavar="KEY=VALUE", help="Rows with all these values go.")],
    as_json: AsJson = False,
) -> None:
    """Remove an entity's rows from the event log, the online store, caches and the request log, for good."""
    values = read_fields(entity)
    with working("Erasing"):
        report = open_project(ctx).erase(source, values)
    if as_json:
        say_json(report.to_dict())
        return
    requests = count(report.logged_requests, "logged request")
    say(f"Erased {count(report.rows, 'row')} of {report.source}, and {requests}.", "bold")
    for note in report.notes:
        say(note, "yellow")
