"""The arguments and options that several commands take, and their completion in the shell.

Completed names come from the registry, so no definition runs and no plan is built.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fulmen.errors import FulmenError

if TYPE_CHECKING:
    from fulmen.platform.registry.registry import RegistryReader
    from fulmen.project import Project


def features(ctx: typer.Context, incomplete: str) -> list[str]:
    """In a list with commas, it completes the last name."""
    earlier, comma, last = incomplete.rpartition(",")
    return [earlier + comma + name for name in _starting(ctx, last, lambda registry: _live(registry, "feature"))]


def models(ctx: typer.Context, incomplete: str) -> list[str]:
    return _starting(ctx, incomplete, lambda registry: _live(registry, "model"))


def features_and_models(ctx: typer.Context, incomplete: str) -> list[str]:
    return _starting(ctx, incomplete, lambda registry: [*_live(registry, "feature"), *_live(registry, "model")])


def sources(ctx: typer.Context, incomplete: str) -> list[str]:
    return _starting(ctx, incomplete, lambda registry: registry.sources())


def _live(registry: "RegistryReader", kind: str) -> Iterable[str]:
    from fulmen.platform.registry.records import ItemKind

    return registry.live_versions(ItemKind(kind))


def _starting(ctx: typer.Context, start: str, names: Callable[["RegistryReader"], Iterable[str]]) -> list[str]:
    from fulmen.platform.settings import load_settings
    from fulmen.platform.stores import Stores

    try:
        with Stores(load_settings(Path(ctx.find_root().params.get("project") or "."))).registry.read() as registry:
            return sorted(name for name in names(registry) if name.startswith(start))
    except FulmenError:
        # A message would land in the middle of the line that is being typed. The command itself will give it.
        return []


SourceName = Annotated[str, typer.Argument(metavar="SOURCE", help="A source's name.", autocompletion=sources)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Features = Annotated[
    list[str] | None,
    typer.Option(
        "--features",
        "-f",
        metavar="GLOB",
        help="Names or globs, repeated or with commas. Default: all.",
        autocompletion=features,
    ),
]
Model = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A model, or a version of one, as in ranker@4.", autocompletion=models),
]


def open_project(ctx: typer.Context) -> "Project":
    from fulmen.project import Project

    return Project(ctx.obj)


def split_features(features: list[str] | None) -> list[str] | None:
    return [glob.strip() for option in features for glob in option.split(",")] if features else None


_READING = "Reading files"
#: The metavar and the help of each field of `ReadOptions`.
_READ_OPTIONS = {
    "time_format": ("FORMAT", "day-first, month-first, or a pattern such as '%d/%m/%Y %H:%M'."),
    "timezone": ("ZONE", "Of times that name none: Europe/Paris or +02:00. Default: UTC."),
    "epoch_unit": ("UNIT", "Of times that are numbers: s, ms, us, ns or excel."),
    "decimal_mark": ("MARK", "'.' or ','. The other marks thousands."),
    "encoding": ("NAME", "Of text, such as cp1252. Default: UTF-8."),
    "null_values": ("WORDS", "The words that are null in text, as in NA,NULL. '' means none."),
    "quoting": ("STYLE", "Of CSV: standard, backslash (as Spark writes) or none."),
}

Rejects = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Set bad rows aside in this CSV or .jsonl file, and go on.", rich_help_panel=_READING
    ),
]


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options for reading files, as its `**reading`. It gets only those that the user gave."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in _READ_OPTIONS if (value := arguments.pop(name)) is not None}
        if lists := given.get("null_values"):
            given["null_values"] = [word.strip() for words in lists for word in words.split(",") if word.strip()]
        command(**arguments, **given)

    # Typer has no groups of options. It reads them from the signature.
    parameters = [*signature(command).parameters.values()][:-1]
    for name, (metavar, help) in _READ_OPTIONS.items():
        kind: Any = list[str] if name == "null_values" else str
        option = Annotated[kind | None, typer.Option(metavar=metavar, help=help, rich_help_panel=_READING)]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option))
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run
