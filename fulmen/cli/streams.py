"""The commands for a project's streams: `consume`, and those under `stream`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from fulmen.cli.options import AsJson, open_project, sources
from fulmen.cli.output import say, say_json, say_table, working
from fulmen.cli.serve import interruptible
from fulmen.errors import counted

_MAX_LINES_SHOWN = 10

stream = typer.Typer(name="stream", help="Mend a stream's bad messages, or let it go on.", no_args_is_help=True)

_Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A source that has a stream.", autocompletion=sources)]


def consume(
    ctx: typer.Context,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="SOURCE", help="Default: every stream.", autocompletion=sources)
    ] = None,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Exit at the end of every partition.")] = False,
    as_json: AsJson = False,
) -> None:
    """Feed sources from their Kafka topics, until SIGINT or SIGTERM. Each message counts once."""
    from fulmen.platform.online.lmdb_files import deferring_flushes
    from fulmen.platform.runtime.process import avoid_huge_pages

    avoid_huge_pages()
    report = None
    with suppress(KeyboardInterrupt), interruptible(), deferring_flushes():
        report = open_project(ctx).consume(*names or (), until_idle=until_idle)
    if report is None:
        # A script that waits for the end of the topics must not take an interruption for it.
        raise typer.Exit(130 if until_idle else 0)
    if as_json:
        say_json(report.to_dict())
        return
    for source, read in report.streams.items():
        say(f"Read {counted(read.messages, 'message')}, and added {counted(read.rows, 'row')} to {source}.")
        if read.rejected:
            say(f"Set {counted(read.rejected, 'bad message')} aside. The last is at {read.last_rejection}", "yellow")
            say(f"To mend them: fulmen stream rejects {source} FILE", "yellow")


@stream.command()
def rejects(
    ctx: typer.Context,
    source: _Source,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file, for JSON Lines.")],
    as_json: AsJson = False,
) -> None:
    """Write the messages that were set aside to a file, to be mended and loaded."""
    written = open_project(ctx).write_rejects(source, file)
    if as_json:
        say_json({"source": source, "messages": written})
    else:
        say(f"Wrote {counted(written, 'message')} to {file}.")


@stream.command()
def load(
    ctx: typer.Context,
    source: _Source,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `fulmen stream rejects` wrote, mended.")],
    discard: Annotated[bool, typer.Option("--discard", help="Give up the file's messages that are still bad.")] = False,
    as_json: AsJson = False,
) -> None:
    """Load mended messages, each once. Exits 1 if some are still bad."""
    with working("Loading"):
        report = open_project(ctx).load_rejects(source, file, discard=discard)
    if as_json:
        say_json(report.to_dict())
    else:
        say(f"Loaded {counted(report.loaded, 'message')}, and added {counted(report.rows, 'row')} to {source}.")
        if report.skipped:
            say(
                f"Skipped {counted(report.skipped, 'line')} with a message that is not set aside for {source} any more."
            )
        if report.discarded:
            say(f"Discarded {counted(report.discarded, 'bad message')}.")
        if report.still_bad:
            say(f"Still bad, and still set aside: {counted(len(report.still_bad), 'message')}.", "yellow")
        for line, cause in list(report.still_bad.items())[:_MAX_LINES_SHOWN]:
            say(f"{file}, line {line}: {cause}")
    if report.still_bad:
        raise typer.Exit(1)


@stream.command()
def resume(
    ctx: typer.Context,
    source: _Source,
    from_end: Annotated[bool, typer.Option("--from-end", help="From the next new message, not the oldest.")] = False,
    as_json: AsJson = False,
) -> None:
    """Go on after Kafka has deleted unread messages, or with another topic. Sound partitions are not moved."""
    with working("Asking Kafka"):
        report = open_project(ctx).resume_stream(source, from_end=from_end)
    if as_json:
        say_json(report.to_dict())
    elif report.offsets:
        say(f"Moved {counted(len(report.offsets), 'partition')}, and skipped {counted(report.skipped, 'message')}.")
    else:
        say(f"Every partition of {source} can be read on from where it is, so none was moved.")


def say_streams(streams: list[dict[str, Any]]) -> None:
    """The part of `status`."""
    if not streams:
        return
    titles = {
        "consumers": "consumers",
        "lag": "lag",
        "rate": "messages/s",
        "messages": "read",
        "set_aside": "set aside",
    }
    rows = [
        (entry["source"], *("unknown" if entry[name] is None else f"{entry[name]:,.0f}" for name in titles))
        for entry in streams
    ]
    say()
    say_table([("stream", *titles.values()), *rows])
    for entry in streams:
        if entry["error"]:
            say(f"{entry['source']} is held up. {entry['error']}", "red")
        if entry["last_rejection"]:
            say(f"The last bad message for {entry['source']} is at {entry['last_rejection']}", "yellow")
