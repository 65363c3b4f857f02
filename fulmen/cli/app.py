"""The commands. Each is imported and built only when it is asked for, since building all would delay every one."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_group

from fulmen import __version__

#: Where each command, or group of commands, is in this package. `fulmen --help` lists them in this order.
_COMMANDS = {
    "demo": "serve:demo",
    "init": "data:init",
    "ingest": "data:ingest",
    "batches": "data:batches",
    "consume": "streams:consume",
    "check": "release:check",
    "release": "release:release",
    "lock": "release:lock",
    "rollback": "release:rollback",
    "retire": "release:retire",
    "history": "release:history",
    "status": "release:status",
    "explain": "release:explain",
    "get": "data:get",
    "serve": "serve:serve",
    "backfill": "backfill:backfill",
    "verify": "backfill:verify",
    "doctor": "maintenance:doctor",
    "compact": "maintenance:compact",
    "erase": "maintenance:erase",
    "undo": "maintenance:undo",
    "drop": "maintenance:drop",
    "migrate": "migrate:migrate",
    "list": "listing:list_live",
    "stream": "streams:stream",
    "token": "serve:token",
}


@cache
def _build(name: str) -> Any:
    defined, holder = pkgutil.resolve_name(f"fulmen.cli.{_COMMANDS[name]}"), typer.Typer()
    if isinstance(defined, typer.Typer):
        holder.add_typer(defined)
    else:
        holder.command(name)(defined)
    return get_group(holder).commands[name]


class _LazyCommands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _build(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class _LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands = _LazyCommands()  # type: ignore[assignment]


app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, pretty_exceptions_enable=False)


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
