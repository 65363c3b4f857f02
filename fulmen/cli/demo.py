"""`fulmen demo`."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from fulmen.cli.serve import interruptible


def demo(keep: Annotated[bool, typer.Option("--keep", help="Leave it serving, until Ctrl-C.")] = False) -> None:
    """Ingest, release, serve and backfill real flight data, and check that serving and backfill agree."""
    # The user's settings could point the demo at real stores or a real cluster.
    for variable in [name for name in os.environ if name.startswith("FULMEN_")]:
        del os.environ[variable]
    with interruptible(), tempfile.TemporaryDirectory(prefix="fulmen-demo-") as folder:
        from fulmen.cli.demo_steps import run_demo

        run_demo(Path(folder), keep=keep)
