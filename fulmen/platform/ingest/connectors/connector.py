"""The one interface to a table that is read where it lies, and its adapter for plain Parquet.

A `Connector` stands for one snapshot of a table. Its splits are Parquet files in the order of the rows, and opening one
gives the rows as the table sees them. An adapter's library only reads the table's log: which files are live, what
their columns are called now, and which rows are deleted. So every table is read in row groups, in bounded memory.
"""

import hashlib
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Self

import pyarrow as pa
from pyarrow import fs

from fulmen.errors import FulmenError, InputError
from fulmen.platform.ingest.connectors.parquet import ParquetReader
from fulmen.platform.ingest.folders import data_files, folder_columns, refuse_files_of_tables
from fulmen.platform.runtime.fs import Location

_TABLES_CACHED = 4


@dataclass(frozen=True)
class Split:
    """One data file. Two that are equal give the same rows."""

    #: Relative to the table's folder, if it lies there. Empty if the path that was given is the file itself.
    name: str
    bytes: int
    #: Of a plain file. Those of Delta and Iceberg never change.
    modified_ns: int | None
    #: A digest of what else decides the rows of a table's file: the schema, and which of them are deleted.
    view: str | None = field(default=None, kw_only=True)


class Connector(ABC):
    """A table at one snapshot. `str` gives its name, which has no secret in it."""

    #: With the table's path, this opens the same rows again. None for plain Parquet, which has no log.
    snapshot: str | None

    @property
    def schema(self) -> pa.Schema | None:
        """None if each file has its own."""
        return None

    @abstractmethod
    def splits(self, whose: str = "") -> list[Split]:
        """In the order of the rows. `whose` follows the table's name in errors."""

    @abstractmethod
    def _open(self, split: Split) -> AbstractContextManager[ParquetReader]: ...

    @contextmanager
    def open(self, split: Split, whose: str = "") -> Iterator[ParquetReader]:
        try:
            with self._open(split) as reader:
                yield reader
        except FileNotFoundError:
            raise self._gone(split, whose) from None
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Cannot read {self.label(split)}{whose} as Parquet: {error}") from error

    def check_unchanged(self, split: Split, whose: str = "") -> None:
        """Raises unless a split that was listed earlier can still be read."""
        with self.open(split, whose):
            pass

    def label(self, split: Split) -> str:
        if not split.name:
            return str(self)
        return split.name if split.name.startswith("/") or ":/" in split.name else f"{self}/{split.name}"

    def appended_since(self, snapshot: str) -> list[tuple["Connector", Split]] | None:
        """The files with the rows that have come since. None if rows have changed too, or if the log cannot tell."""
        return None

    def _gone(self, split: Split, whose: str) -> InputError:
        return InputError(f"{self.label(split)}{whose} is gone since the backfill listed it.")


@dataclass(frozen=True)
class ParquetConnector(Connector):
    """A file, or the files below a folder by name."""

    root: Location
    snapshot: None = None

    def __str__(self) -> str:
        return str(self.root)

    def splits(self, whose: str = "") -> list[Split]:
        root, info = self.root, self.root.info()
        if info.type == fs.FileType.NotFound:
            raise InputError(f"The rows{whose} are read from {root}, which does not exist.")
        with root.blamed("list"):
            found = root.files() if info.type == fs.FileType.Directory else {"": info}
        names = data_files(root, found)
        # Only on a disk can a file below the root be a link to another place.
        refuse_files_of_tables([root] if root.url else map(self._place, names))
        if not names:
            raise InputError(f"The rows{whose} are read from {root}, which is a folder with no Parquet file in it.")
        return [Split(name, found[name].size, found[name].mtime_ns) for name in names]

    def check_unchanged(self, split: Split, whose: str = "") -> None:
        info = self._place(split.name).info()
        if info.type == fs.FileType.NotFound:
            raise self._gone(split, whose)
        if (info.size, info.mtime_ns) != (split.bytes, split.modified_ns):
            raise InputError(f"{self.label(split)}{whose} has changed since the backfill listed it.")

    @contextmanager
    def open(self, split: Split, whose: str = "") -> Iterator[ParquetReader]:
        with super().open(split, whose) as reader:
            self.check_unchanged(split, whose)
            yield reader

    @contextmanager
    def _open(self, split: Split) -> Iterator[ParquetReader]:
        with self.root.filesystem.open_input_file(self._place(split.name).path) as stream:
            yield ParquetReader(stream, folder_columns=folder_columns(split.name))

    def _place(self, name: str) -> Location:
        return self.root / name if name else self.root


@dataclass(frozen=True)
class LakehouseConnector(Connector):
    """A table with a log of snapshots. It is read when it is first needed, once in each process."""

    #: The table's folder, or its URL in a catalog.
    root: Location | str
    snapshot: str
    format: ClassVar[str]

    def __str__(self) -> str:
        return str(self.root)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self._instance, *(getattr(self, each.name) for each in fields(self)))

    @cached_property
    def _instance(self) -> str:
        return uuid.uuid4().hex

    @abstractmethod
    def _compactions_since(self, snapshot: str) -> list[tuple[str, str]] | None:
        """The snapshots before and after each compaction, oldest first. None if `snapshot` is no ancestor of this."""

    def appended_since(self, snapshot: str) -> list[tuple[Connector, Split]] | None:
        if snapshot.split(":")[:2] != self.snapshot.split(":")[:2]:
            return None
        try:
            if (appended := self._appended([snapshot, self.snapshot])) is not None:
                return appended
            with self.blamed(self.root):
                compactions = self._compactions_since(snapshot)
            if compactions:
                appended = self._appended([snapshot, *(end for ends in compactions for end in ends), self.snapshot])
            for connector, split in appended or ():
                connector.check_unchanged(split)
        except InputError:
            # Old snapshots expire, and compacted files are vacuumed.
            return None
        return appended

    def _appended(self, ends: list[str]) -> list[tuple[Connector, Split]] | None:
        """`ends` are pairs of snapshots, between which files may only have been added."""
        appended: list[tuple[Connector, Split]] = []
        for before, after in zip(map(self._at, ends[::2]), map(self._at, ends[1::2]), strict=True):
            old, new = set(before.splits()), after.splits()
            if not old.issubset(new) or after._view(None) != self._view(None):
                return None
            appended += [(after, split) for split in new if split not in old]
        return appended

    def _at(self, snapshot: str) -> Self:
        return self if snapshot == self.snapshot else replace(self, snapshot=snapshot)

    def _view(self, deletes: object) -> str:
        return hashlib.sha256(f"{self._schema_text} {deletes!r}".encode()).hexdigest()[:32]

    @property
    @abstractmethod
    def _schema_text(self) -> str: ...

    def _gone(self, split: Split, whose: str) -> InputError:
        return InputError(
            f"{self.label(split)}{whose} is gone, although it belongs to the snapshot of the {self.format} table that "
            "is being read. Old files are removed when a table is vacuumed, or its snapshots expire."
        )

    @classmethod
    @contextmanager
    def blamed(cls, root: Location | str) -> Iterator[None]:
        """The libraries' errors have no common base."""
        try:
            yield
        except FulmenError:
            raise
        except Exception as error:
            raise InputError(f"Cannot read the {cls.format} table {root}: {error or type(error).__name__}") from None


@lru_cache(_TABLES_CACHED)
def _unpickled(kind: type[LakehouseConnector], instance: str, *values: Any) -> LakehouseConnector:
    """The tasks of one run that a worker gets share one connector, and so read the table's log once."""
    return kind(*values)
