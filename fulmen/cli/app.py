"""The commands, in the order that `fulmen --help` lists them."""

from pathlib import Path
from typing import Annotated

import typer

from fulmen import __version__
from fulmen.cli.backfill import backfill, verify
from fulmen.cli.data import batches, get, ingest, init
from fulmen.cli.listing import list_live
from fulmen.cli.maintenance import compact, doctor, drop, erase, undo
from fulmen.cli.migrate import migrate
from fulmen.cli.release import check, explain, history, lock, release, retire, rollback, status
from fulmen.cli.serve import demo, serve, token
from fulmen.cli.streams import consume, stream

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fulmen {__version__}")
        raise typer.Exit


@app.callback()
def _choose_project(
    ctx: typer.Context,
    project: Annotated[Path, typer.Option(metavar="DIR", help="The project's folder.")] = Path(),
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Release each feature alone, run them all as one plan."""
    ctx.obj = project


for command in (
    demo,
    init,
    ingest,
    batches,
    consume,
    check,
    release,
    lock,
    rollback,
    retire,
    history,
    status,
    explain,
    get,
    serve,
    backfill,
    verify,
    doctor,
    compact,
    erase,
    undo,
    drop,
    migrate,
):
    app.command()(command)
app.command("list")(list_live)
app.add_typer(stream)
app.add_typer(token)
