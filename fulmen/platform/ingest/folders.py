"""A folder of Parquet files as one table, as Spark, DuckDB and pyarrow write it."""

from collections.abc import Collection
from urllib.parse import unquote

from fulmen.errors import InputError

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def data_files(folder: object, names: Collection[str]) -> list[str]:
    """Of the paths of all files below a folder, those that hold its rows, in the order of the rows."""
    for marker, kind in _TABLE_FORMATS.items():
        if any(marker in name.split("/") for name in names):
            raise InputError(
                f"{folder} holds a {kind} table, whose files also keep the rows that were deleted or replaced. "
                "Export it as plain Parquet."
            )
    # Writers keep their markers and unfinished files under such names.
    return sorted(name for name in names if not any(part.startswith(("_", ".")) for part in name.split("/")))


def folder_columns(name: str) -> dict[str, str | None]:
    """The values that the folders in a file's path give to all of its rows, as in day=2024-01-01/0.parquet."""
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, sign, value in folders if sign}
