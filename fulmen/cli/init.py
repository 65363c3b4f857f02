"""`fulmen init`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from fulmen.cli.options import AsJson
from fulmen.cli.output import say, say_json, working

_FIRST_REQUEST = {
    "ads": "user_id=7 ad_id=3",
    "flights": "tailnum=N14228 carrier=UA origin=EWR dest=IAH --at 2013-07-01T18:00Z",
}


def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to create the project in.")],
    example: Annotated[
        str, typer.Option(metavar="flights|ads", help="Real flights, or generated ads to rank.")
    ] = "ads",
    as_json: AsJson = False,
) -> None:
    """Create a working project, with definitions and data."""
    from fulmen.platform.examples import TRAINING_ROWS, create_project

    with working("Writing the example"):
        data = create_project(directory, example)
    files = {source: [str(path.relative_to(directory)) for path in paths] for source, paths in data.items()}
    commands = [
        ["cd", str(directory)],
        *(["fulmen", "ingest", source, *paths] for source, paths in files.items()),
        ["fulmen", "release"],
        ["fulmen", "get", *_FIRST_REQUEST[example].split()],
        ["fulmen", "backfill", str(TRAINING_ROWS), "--time", "ts", "--out", "training.parquet"],
        ["fulmen", "serve"],
    ]
    lines = [shlex.join(command) for command in commands]
    while_serving = [shlex.join([_python(), "rank.py"])] if example == "ads" else []
    if as_json:
        created = {"project": str(directory), "example": example, "sources": files}
        say_json(created | {"next": lines, "while_serving": while_serving})
        return
    say(f"Created the {example} example in {directory}. Next:\n")
    for line in lines:
        say(f"  {line}")
    for line in while_serving:
        say(f"\nWhile it serves, train a model and rank ads from a second terminal in that folder:\n\n  {line}")


def _python() -> str:
    """The interpreter that has Fulmen, which after an install with pipx is not the one on the PATH."""
    found = shutil.which("python")
    return "python" if found and Path(found).parent == Path(sys.executable).parent else sys.executable
