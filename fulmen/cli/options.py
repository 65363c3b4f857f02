"""The arguments and options that several commands take, and their completion in the shell.

Completed names come from the registry, so no definition runs and no plan is built.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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


# The options of the commands that read users' files.

_PANEL = "Reading files"

TimeFormat = Annotated[
    str | None,
    typer.Option(
        metavar="FORMAT", help="day-first, month-first, or a pattern such as '%d/%m/%Y %H:%M'.", rich_help_panel=_PANEL
    ),
]
Timezone = Annotated[
    str | None,
    typer.Option(
        metavar="ZONE", help="Of times that name none: Europe/Paris or +02:00. Default: UTC.", rich_help_panel=_PANEL
    ),
]
EpochUnit = Annotated[
    str | None,
    typer.Option(metavar="UNIT", help="Of times that are numbers: s, ms, us, ns or excel.", rich_help_panel=_PANEL),
]
DecimalMark = Annotated[
    str | None, typer.Option(metavar="MARK", help="'.' or ','. The other marks thousands.", rich_help_panel=_PANEL)
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of text, such as cp1252. Default: UTF-8.", rich_help_panel=_PANEL)
]
NullValues = Annotated[
    list[str] | None,
    typer.Option(
        metavar="WORDS", help="The words that are null in text, as in NA,NULL. '' means none.", rich_help_panel=_PANEL
    ),
]
Quoting = Annotated[
    str | None,
    typer.Option(
        metavar="STYLE", help="Of CSV: standard, backslash (as Spark writes) or none.", rich_help_panel=_PANEL
    ),
]
Rejects = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Set bad rows aside in this CSV or .jsonl file, and go on.", rich_help_panel=_PANEL
    ),
]


def split_words(given: list[str] | None) -> list[str] | None:
    """The words of --null-values, which may be repeated or joined by commas."""
    return None if given is None else [word.strip() for words in given for word in words.split(",") if word.strip()]
