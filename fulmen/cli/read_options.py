"""The options of the commands that read users' files."""

from pathlib import Path
from typing import Annotated

import typer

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
