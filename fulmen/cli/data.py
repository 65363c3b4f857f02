"""The commands for a project's data: `init`, `get`, `ingest` and `batches`."""

import gc
import json
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fulmen.cli.options import (
    AsJson,
    Features,
    Model,
    Rejects,
    SourceName,
    open_project,
    reads_files,
    split_features,
)
from fulmen.cli.output import say, say_json, say_table, some, status_line, working
from fulmen.errors import InputError, counted
from fulmen.operators.types import utc_text

if TYPE_CHECKING:
    from fulmen.platform.ingest.pipeline import IngestReport


_FIRST_REQUEST = {
    "ads": "user_id=7 ad_id=3",
    "flights": "tailnum=N14228 carrier=UA origin=EWR dest=IAH --at 2013-07-01T18:00Z",
    "fraud": "payment_id=new card=7 merchant=3 amount=250 lat=48.86 lon=2.35",
}


def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to create the project in.")],
    example: Annotated[
        str, typer.Option(metavar="flights|ads|fraud", help="Real flights, or generated ads or payments.")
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


def get(
    ctx: typer.Context,
    fields: Annotated[list[str] | None, typer.Argument(metavar="FIELD=VALUE", help="The request.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="An ISO time; UTC if no zone. Default: now.")] = None,
    features: Features = None,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """Answer one request, with no server."""
    request = read_fields(fields or [])
    # Most of this command's time goes to imports, whose objects the collector would walk again and again.
    gc.disable()
    ctx.call_on_close(gc.enable)
    from fulmen.platform.settings import load_settings
    from fulmen.platform.stores import Stores

    with working("Computing"):
        # A project's engine would also start the tasks that keep it in sync.
        engine = Stores(load_settings(ctx.obj)).engine()
        result = engine.get(request, at=at, features=split_features(features), model=model)
    values = _with_json_keys(result.to_dict())
    if as_json:
        say_json({"plan": result.plan, "at": result.at, "features": values, "errors": result.errors})
        return
    if not values:
        say("No feature is live. Run `fulmen release` first.")
    errors = result.errors
    say_table((name, "not ready" if name in errors else _value_text(value)) for name, value in values.items())
    _describe_errors(errors)


def read_fields(fields: list[str]) -> dict[str, str]:
    """The values stay text: the engine reads each by its field's declared type."""
    request: dict[str, str] = {}
    for field in fields:
        name, equals, value = field.partition("=")
        if not (name and equals):
            raise InputError(f'"{field}" is not FIELD=VALUE, as in user_id=7.')
        if name in request:
            raise InputError(f'The field "{name}" is given twice.')
        request[name] = value
    return request


def _with_json_keys(values: dict[str, object]) -> dict[str, object]:
    """Spells the datetime keys of maps, for which the json module has no hook."""

    def fit(value: object) -> object:
        if isinstance(value, dict):
            return {utc_text(key) if isinstance(key, datetime) else key: count for key, count in value.items()}
        return [fit(item) for item in value] if isinstance(value, list) else value

    return {name: fit(value) for name, value in values.items()}


def _value_text(value: object) -> str:
    if isinstance(value, datetime):
        return utc_text(value)
    return json.dumps(value, ensure_ascii=False, default=utc_text)


def _describe_errors(errors: Mapping[str, str]) -> None:
    by_cause: dict[str, list[str]] = defaultdict(list)
    for name, cause in errors.items():
        by_cause[cause].append(name)
    for cause, names in by_cause.items():
        say(f"\nNot ready: {some(names)}", "yellow")
        say(f"  {cause}")


@reads_files
def ingest(
    ctx: typer.Context,
    source: SourceName,
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE", help="CSV, JSON Lines, Arrow or Parquet, a folder of them, or a Delta or Iceberg table."
        ),
    ],
    snapshot: Annotated[
        bool, typer.Option("--snapshot", help="The rows are the whole table: delete the keys that they lack.")
    ] = False,
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="From when a table's deletes hold, and rows that have no time.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Load a file in place of its earlier load.")] = False,
    append: Annotated[bool, typer.Option("--append", help="Add only the rows that its earlier load lacked.")] = False,
    query: Annotated[
        str | None, typer.Option(metavar="SQL", help="Read a database, whose URL is given as FILE.")
    ] = None,
    rejects: Rejects = None,
    as_json: AsJson = False,
    **reading: Any,
) -> None:
    """Load rows into a source, all or none. The same file twice counts once."""
    from fulmen.cli.kernels import compile_ahead

    compile_ahead()
    with status_line("Ingesting") as show:
        report = open_project(ctx).ingest(
            source,
            files,
            snapshot=snapshot,
            as_of=as_of,
            replace=replace,
            append=append,
            query=query,
            rejects=rejects,
            progress=lambda rows, share: show(_describe_progress(rows, share)),
            **reading,
        )
    if as_json:
        say_json(report.to_dict())
    else:
        _say_report(report, rejects)


def _describe_progress(rows: int, share: float) -> str:
    return (
        f"Storing and indexing {counted(rows, 'row')}" if share == 1 else f"Read {counted(rows, 'row')} ({share:.0%})"
    )


def _say_report(report: "IngestReport", rejects: Path | None) -> None:
    say(f"Ingested {counted(report.rows, 'row')} into {report.source}.")
    if report.replaced_rows:
        say(f"Removed {counted(report.replaced_rows, 'row')} of an earlier load, whose place this one takes.")
    if report.deleted_keys:
        say(f"Deleted {counted(report.deleted_keys, 'key')} that the snapshot does not have.")
    if report.skipped_rows:
        say(f"Skipped {counted(report.skipped_rows, 'row')} that {report.source} has already.")
    if report.erased_rows:
        say(f"Left out {counted(report.erased_rows, 'row')} of erased entities. --replace brings them back.", "yellow")
    for file in report.skipped_files:
        say(f"Skipped {file}: it is already loaded.")
    if report.repeated_ids:
        say(f"Left out {counted(report.repeated_ids, 'row')} with an id that had been seen before.")
    if report.differing_ids:
        examples = ", ".join(map(repr, report.differing_examples))
        say(f"{report.differing_ids:,} of them had other values than the row that counts, as for {examples}.", "yellow")
    if report.rejected_rows:
        say(
            f"Set {counted(report.rejected_rows, 'bad row')} aside in {rejects}. Mend that file and ingest it.",
            "yellow",
        )
    if report.ignored_columns:
        say(f"Ignored columns that {report.source} does not declare: {', '.join(report.ignored_columns)}", "yellow")
    if report.absent_columns:
        say(f"Stored as null, since the input lacks them: {', '.join(report.absent_columns)}", "yellow")
    for note in report.notes:
        say(note)
    if report.batch is not None:
        say(f"This is batch {report.batch}.")


def batches(
    ctx: typer.Context,
    source: SourceName,
    as_json: AsJson = False,
) -> None:
    """List a source's batches, with the numbers that `undo` takes."""
    found = open_project(ctx).batches(source)
    if as_json:
        say_json({"source": source, "batches": found})
    elif not found:
        say(f"{source} has no batch.")
    else:
        rows = (
            (
                str(batch["batch"]),
                utc_text(batch["at"], "seconds"),
                f"{batch['rows']:,}",
                "yes" if batch["undone"] else "",
                some(batch["files"]),
            )
            for batch in found
        )
        say_table([("batch", "at", "rows", "undone", "files"), *rows])
