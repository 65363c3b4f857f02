"""`fulmen backfill`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fulmen.cli.options import AsJson, Features, Model, open_project, split_features
from fulmen.cli.output import count, say, say_json, working


def backfill(
    ctx: typer.Context,
    rows: Annotated[list[Path], typer.Argument(metavar="ROWS", help="Files with request fields and a time.")],
    time: Annotated[str, typer.Option(metavar="COL", help="The column that holds each row's time.")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The Parquet file to write.")],
    features: Features = None,
    model: Model = None,
    strict: Annotated[bool, typer.Option(help="Fail on a value that is not ready, rather than write null.")] = True,
    as_json: AsJson = False,
) -> None:
    """Write training data: each row, with every feature as it stood at the row's time."""
    from fulmen.jobs.backfill import NOT_READY_KEY

    with working("Backfilling"):
        table = open_project(ctx).backfill(
            rows, time=time, features=split_features(features), model=model, out=out, strict=strict
        )
    if as_json:
        not_ready = {} if strict else json.loads(table.schema.metadata[NOT_READY_KEY])
        say_json({"out": str(out), "rows": table.num_rows, "columns": table.column_names, "not_ready": not_ready})
        return
    say(f"Wrote {count(table.num_rows, 'row')} and {count(table.num_columns, 'column')} to {out}.")
