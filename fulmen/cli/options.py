"""What several commands take."""

from typing import TYPE_CHECKING, Annotated

import typer

from fulmen.cli import completion

if TYPE_CHECKING:
    from fulmen.project import Project

AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Features = Annotated[
    list[str] | None,
    typer.Option(
        "--features",
        "-f",
        metavar="GLOB",
        help="Names or globs, repeated or with commas. Default: all.",
        autocompletion=completion.features,
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="A model, or a version of one, as in ranker@4.", autocompletion=completion.models
    ),
]


def open_project(ctx: typer.Context) -> "Project":
    from fulmen.project import Project

    return Project(ctx.obj)


def split_features(features: list[str] | None) -> list[str] | None:
    return [glob.strip() for option in features for glob in option.split(",")] if features else None
