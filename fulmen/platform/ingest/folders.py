"""A folder of files as one table, as Spark, DuckDB and pyarrow write it."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from fulmen.errors import InputError
from fulmen.platform.ingest.rows import misspelling_of
from fulmen.platform.runtime.fs import Location
from fulmen.platform.source import Source

#: DuckDB up to 1.4 names the folder of nulls so.
DUCKDB_NULL = "NULL"
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

#: Hadoop and EMR put an empty object with this suffix beside each folder in a bucket.
_FOLDER_MARKER = "_$folder$"


class TableFormat(NamedTuple):
    """A table whose metadata, and not its listing, says which files hold its rows."""

    name: str
    stale_rows: str = "were deleted or replaced"
    #: Matches the name of some entry of its metadata folder.
    entry: re.Pattern[str] = re.compile(".+")
    advice: str = "Export the table as plain Parquet to another folder."

    def refusal(self, where: str) -> InputError:
        return InputError(f"{where}, whose files also keep rows that {self.stale_rows}. {self.advice}")


#: Its groups are the file's number, in a table without a catalog and in one with a catalog.
ICEBERG_METADATA = re.compile(r"(?:v(\d+)|(\d{5,})(?:-.+?)?)(?:\.gz)?\.metadata\.json(?:\.gz)?")
_NAME_THE_TABLE = "Name the table's own folder."
DELTA = TableFormat("Delta Lake", advice=_NAME_THE_TABLE)
ICEBERG = TableFormat("Iceberg", entry=re.compile(rf"{ICEBERG_METADATA.pattern}|snap-.+\.avro"), advice=_NAME_THE_TABLE)
#: By the name of the metadata folder at the table's root.
_TABLE_FORMATS = {
    "_delta_log": DELTA,
    ".hoodie": TableFormat("Hudi"),
    "_spark_metadata": TableFormat("Spark streaming", "were never committed, or were written twice"),
    "metadata": ICEBERG,
}


def data_files(folder: object, names: Collection[str]) -> list[str]:
    """Of the paths of all files below a folder, those that hold its rows, in the order of the rows."""
    subfolders = set()
    for name in names:
        parts = name.split("/")
        for depth, part in enumerate(parts[:-1]):
            subfolders.add("/".join(parts[: depth + 1]))
            if (table := _TABLE_FORMATS.get(part)) and table.entry.fullmatch(parts[depth + 1]):
                root = "/".join([str(folder), *parts[:depth]])
                raise table.refusal(f"Cannot read the files of the {table.name} table {root}")
    # In a bucket, an object may stand for the folder of its own name.
    return sorted(name for name in names if name not in subfolders and not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    """Writers keep their markers and unfinished files under such names. A partition such as _day=1 is data."""
    *folders, file = name.split("/")
    if file.startswith(("_", ".")) or file.endswith(_FOLDER_MARKER):
        return True
    return any(folder.startswith(".") or (folder.startswith("_") and "=" not in folder) for folder in folders)


def refuse_files_of_tables(places: Iterable[Location]) -> None:
    """Raises if one of these files or folders lies inside a table, or is a link into one."""
    checked: set[Location] = set()
    for place in places:
        spellings = [place] if place.url else [Location(way(place.path)) for way in (os.path.abspath, os.path.realpath)]
        for parent in (spelling.parent for spelling in spellings if spelling.parent not in checked):
            for folder in parent.lineage():
                if folder not in checked and (table := table_at(folder)):
                    raise table.refusal(f"{place} lies inside the {table.name} table {folder}")
                checked.add(folder)


def table_at(folder: Location) -> TableFormat | None:
    for name, table in _TABLE_FORMATS.items():
        # Mostly there is no such folder. A user may also have no right to list what lies around the data.
        with suppress(OSError):
            if any(map(table.entry.fullmatch, (folder / name).names())):
                return table
    return None


def folder_columns(name: str, nulls: Collection[str] = (HIVE_NULL, DUCKDB_NULL)) -> dict[str, str | None]:
    """The values that the folders in a file's path give to all of its rows, as in day=2024-01-01/0.parquet."""
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(key): None if value in nulls else unquote(value) for key, sign, value in folders if sign}


def missing_columns(
    needed: Iterable[str], names: Collection[str], headers: Iterable[Collection[str]], source: Source | None = None
) -> list[str]:
    """The `needed` columns that a file with these `names` lacks, and may not. `headers` are those of its folder.

    A column that another file has was added to the table or dropped from it, and is null here. That does not hold for
    one that was renamed, nor for those without which a row of the `source` is useless.
    """
    missing = [column for column in needed if column not in names]
    if not missing:
        return []
    essential = set() if source is None else {source.time, source.id, source.available_at, source.updated_at}
    keys = [] if source is None else [key for key in source.keys if key]
    if not any(all(column in names for column in key) for key in keys):
        essential.update(*keys)
    for header in headers:
        missing = [
            column
            for column in missing
            if column in essential or column not in header or misspelling_of(column, names, header)
        ]
        if essential.issuperset(missing):
            break
    return missing
