"""The commands that check the stores or take rows out of them: `doctor`, `compact`, `erase`, `undo` and `drop`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fulmen.cli.data import read_fields
from fulmen.cli.options import (
    AsJson,
    SourceName,
    open_project,
    reads_files,
)
from fulmen.cli.output import say, say_json, say_table, working
from fulmen.errors import InputError, counted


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
        say_table((name, counted(rows, "row")) for name, rows in report.rows.items())
        for note in report.notes:
            say(note, "yellow")
        for problem in report.problems:
            say(problem, "red")
        say("The stores agree." if report.ok else f"{counted(len(report.problems), 'problem')}.", "bold")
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
        say(f"Purged {counted(rows, 'row')} of {name}.")
    if report.orphans_deleted:
        say(f"Cleared away {counted(report.orphans_deleted, 'orphan')}. `fulmen doctor` names those that were kept.")
    say(f"The event log had {counted(report.files_before, 'file')}, and has {report.files_after:,}.", "bold")


@reads_files
def erase(
    ctx: typer.Context,
    source: SourceName,
    entity: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Rows with all these values go.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", metavar="FILE", help="Many entities: a row each, under their columns' names."),
    ] = None,
    as_json: AsJson = False,
    **reading: Any,
) -> None:
    """Remove an entity's rows from the event log, the online store, caches and the request log, for good."""
    if file is not None and entity:
        raise InputError("Give either KEY=VALUE or --file, not both.")
    if file is None and reading:
        raise InputError(f"--{next(iter(reading)).replace('_', '-')} says how to read a file, and needs --file.")
    with working("Erasing"):
        report = open_project(ctx).erase(source, read_fields(entity or []) if file is None else file, **reading)
    if as_json:
        say_json(report.to_dict())
        return
    requests = counted(report.logged_requests, "logged request")
    say(f"Erased {counted(report.rows, 'row')} of {report.source}, and {requests}.", "bold")
    for note in report.notes:
        say(note, "yellow")


def undo(
    ctx: typer.Context,
    source: SourceName,
    batch: Annotated[int, typer.Argument(metavar="BATCH", help="Its number, as `ingest` and `batches` print it.")],
    as_json: AsJson = False,
) -> None:
    """Take a batch back, as if it had never been ingested. Its files can then be loaded again."""
    with working("Undoing"):
        report = open_project(ctx).undo(source, batch)
    if as_json:
        say_json(report.to_dict())
        return
    say(f"Undid batch {report.batch} of {report.source}, which removed {counted(report.rows, 'row')}.", "bold")
    for note in report.notes:
        say(note, "yellow")


def drop(ctx: typer.Context, source: SourceName, as_json: AsJson = False) -> None:
    """Remove a source and all its rows, which frees its name. Refused while anything live reads it."""
    with working("Dropping"):
        report = open_project(ctx).drop(source)
    if as_json:
        say_json(report.to_dict())
        return
    say(f"Dropped {report.source}, with {counted(report.rows, 'row')}.", "bold")
