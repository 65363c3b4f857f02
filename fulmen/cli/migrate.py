"""The command `migrate`."""

import typer

from fulmen.cli.options import AsJson, open_project
from fulmen.cli.output import say, say_json, working
from fulmen.errors import counted


def migrate(ctx: typer.Context, as_json: AsJson = False) -> None:
    """Copy the embedded stores to the URLs in the settings."""
    with working("Migrating"):
        report = open_project(ctx).migrate()
    if as_json:
        say_json(report.to_dict())
        return
    if report.files:
        say(f"Copied {counted(report.files, 'file')} ({report.bytes / 2**20:,.1f} MB) to log_url.")
    if report.tables:
        rows = counted(sum(report.tables.values()), "row")
        say(f"Copied {rows} of the registry and the event log's manifest to registry_url.")
    if report.online:
        say(f"The online store at online_url serves {counted(len(report.online), 'source')}.")
    say("The project is migrated." if report.files or report.tables else "There was nothing left to copy.", "green")
    for note in report.notes:
        say(note)
