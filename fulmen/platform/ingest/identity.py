"""What tells one file or table from another, and which earlier loads it goes on from.

An input is known by a digest of its content, by its path, and by the folder that it was found in. A text file that has
grown is found by the digests of its first 1, 2, 4... bytes: one of those is the `head` of any load that it begins with.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fulmen.platform.eventlog.erased import ErasedEntities
from fulmen.platform.eventlog.loads import Load, LoadTable, unrecorded_files
from fulmen.platform.eventlog.log import EventLog
from fulmen.platform.eventlog.manifest import ManifestTransaction, hashed
from fulmen.platform.eventlog.spans import Spans
from fulmen.platform.ingest.connectors.tables import TableInput
from fulmen.platform.ingest.folders import DUCKDB_NULL, HIVE_NULL, folder_columns
from fulmen.platform.ingest.matching import StoredRows
from fulmen.platform.ingest.readers import InputFile
from fulmen.platform.ingest.rows import ColumnSelection
from fulmen.platform.source import INGESTED, Source

#: A load is found by the longest start of its content that has one of these lengths.
_HEAD_SIZES = [2**power for power in range(48)]


class NamedInput:
    """A file or a table, and what tells it from others."""

    def __init__(
        self, file: InputFile | TableInput, wanted: ColumnSelection, folders: Mapping[Path, bytes] | None = None
    ) -> None:
        """`folders` has the hash of each folder that the call names."""
        self.file, self.name, self._wanted = file, str(file.path), wanted
        self.place: bytes | None = hashed(self.name)
        self.folder = self.version = None
        if isinstance(file, TableInput):
            self.version = file.snapshot
            by_size = {0: file.digests(wanted)}
        else:
            # A link to the latest export stays one path, and a pipe has none.
            self.place = hashed(str(file.path.parent.resolve() / file.path.name)) if _is_named(file.path) else None
            self.folder = next(
                (place for path, place in (folders or {}).items() if file.path.is_relative_to(path)), None
            )
            by_size = file.digests_by_length(wanted, _HEAD_SIZES)
        self.size = max(by_size)
        #: Of its content. The first is the one to record, and the log may know it by any of them.
        self.identities = [f"file:{digest}" for digest in by_size[self.size]]
        self.digests = [hashed(identity) for identity in self.identities]
        is_text = file.format in ("CSV", "JSON")
        #: Only text can grow at its end.
        self.heads = [hashed(by_size[size][-1]) for size in _HEAD_SIZES if size in by_size and is_text]
        self._starts: dict[int, list[bytes]] = {}
        #: The load that it is read from the end of, if a table's own log tells what has been added since.
        self.base: Load | None = None
        #: Its part of the batch, and the names of its columns, once it is read.
        self.part = -1
        self.columns: dict[str, None] = {}

    def longest_start(self, others: Iterable[tuple[int, bytes | None]]) -> bytes | None:
        """Of some contents, by size and digest, the longest that this one begins with and goes on from."""
        shorter = sorted(((size, digest) for size, digest in others if size < self.size and digest), reverse=True)
        if isinstance(self.file, InputFile) and (sizes := {size for size, _ in shorter} - self._starts.keys()):
            for size, digests in self.file.digests_by_length(self._wanted, sizes).items():
                self._starts[size] = [hashed(f"file:{digest}") for digest in digests]
        return next((digest for size, digest in shorter if digest in self._starts[size]), None)

    def unrecorded_digests(self) -> list[bytes]:
        """Format 1 may also have taken the value of a folder of nulls for text."""
        if not isinstance(self.file, InputFile) or f"={DUCKDB_NULL}/" not in (path := self.file.path.as_posix()):
            return self.digests
        as_text = InputFile(self.file.path, folder_columns(path, [HIVE_NULL]))
        return self.digests + NamedInput(as_text, self._wanted).digests


class LoadHistory:
    """What one transaction saw of a source and of the loads that some inputs may follow."""

    def __init__(
        self, manifest: ManifestTransaction, log: EventLog, source: Source, inputs: Sequence[NamedInput]
    ) -> None:
        table, contents = LoadTable(manifest, source.name), manifest.contents(source.name)
        self.stored = StoredRows(log, contents, manifest.files(source.name))
        self.erased = ErasedEntities(manifest, source.name)
        self.last_snapshot = table.last_snapshot() if source.kind == "table" else None
        self.unrecorded = unrecorded_files(manifest, source.name) if manifest.head.upgraded_at and inputs else {}
        self.unrecorded_rows = Spans([1, manifest.head.upgraded_at + 1])
        self.in_folders = table.unfollowed_in(given.folder for given in inputs)
        #: Whether a later row hides an earlier one, so that the same content may mean something new.
        self._is_ordered = source.time is None or source.updated_at == INGESTED
        self._last_batch = contents.batch_count if contents and source.kind == "events" else None
        places, digests = [given.place for given in inputs], [digest for given in inputs for digest in given.digests]
        self._seen = table.seen("place", places) | table.seen("digest", digests)
        self._by_place, self._by_digest = table.latest("place", places), table.latest("digest", digests)
        self._by_head: dict[bytes | None, list[Load]] = defaultdict(list)
        for load in table.with_heads(head for given in inputs for head in given.heads if source.kind == "events"):
            self._by_head[load.head].append(load)
        followers = (same.followed_by for given in inputs if (same := self.with_content_of(given)))
        self._followers = table.among("batch", followers)

    def has_seen(self, given: NamedInput) -> bool:
        """Whether its path or its content has been loaded, even by a batch that was undone."""
        return not self._seen.isdisjoint([given.place, *given.digests])

    def at_place_of(self, given: NamedInput) -> Load | None:
        return self._by_place.get(given.place)

    def with_content_of(self, given: NamedInput) -> Load | None:
        if (latest := self.at_place_of(given)) and latest.digest == given.digests[0]:
            return latest
        loads = (self._by_digest[digest] for digest in given.digests if digest in self._by_digest)
        return next((load for load in loads if self._stands_for(given, load)), None)

    def with_start_of(self, given: NamedInput) -> Load | None:
        loads = [load for head in given.heads for load in self._by_head[head] if self._stands_for(given, load)]
        digest = given.longest_start((load.size or 0, load.digest) for load in loads)
        return next((load for load in reversed(loads) if digest and load.digest == digest), None)

    def is_contained(self, load: Load) -> bool:
        """Whether the rows of a load are now those of a later one, as when its file has grown."""
        followers = (other for other in self._followers if other.batch == load.followed_by and other.id > load.id)
        return load.followed_by is not None and (not load.rows or any(load.rows & other.rows for other in followers))

    def _stands_for(self, given: NamedInput, load: Load) -> bool:
        latest = self.at_place_of(given)
        return not self._is_ordered or (latest is not None and latest.id == load.id) or load.batch == self._last_batch


def folders_in(data: Any) -> dict[Path, bytes]:
    """The folders among the paths of a call, each with the hash by which its loads are known."""
    paths = [Path(path) for path in (data if isinstance(data, list | tuple) else [data])]
    # Unlike `Path.is_dir`, this raises nothing for a URL that is too long to be a path.
    return {path: hashed(str(path.resolve())) for path in paths if os.path.isdir(path)}  # noqa: PTH112


def _is_named(path: Path) -> bool:
    return path.is_file() and not os.path.abspath(path).startswith(("/dev/fd/", "/dev/stdin", "/proc/"))  # noqa: PTH100
