"""What a result says about itself in its Parquet metadata: enough to extend it, or to repeat it."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fulmen.errors import InputError
from fulmen.jobs.backfill.shuffle import adapter_for
from fulmen.jobs.backfill.sources import SourceSnapshot
from fulmen.planner.arrow import parts_of_binary
from fulmen.platform.runtime.fs import Location

MANIFEST_FORMAT = 2
MANIFEST_KEY = b"fulmen.manifest"
#: In the result's schema metadata when `strict=False`: {feature: values that were not ready}, as JSON.
NOT_READY_KEY = b"fulmen.not_ready"
#: Marks a file that a backfill has finished. It is in the file's metadata, not in the schema's.
COMPLETE_KEY = b"fulmen.complete"

_FOOTER_LIMITS = {"thrift_string_size_limit": 2**31 - 1, "thrift_container_size_limit": 2**31 - 1}
_DIGITS = 32


@dataclass(frozen=True)
class Fingerprint:
    """Tells whether two backfills were given the same rows, however those were batched or stored."""

    count: int
    time: str
    #: A digest of each column, in their order.
    columns: dict[str, str]
    #: The columns that were read as request fields. Their digests are of the declared type.
    fields: tuple[str, ...]

    def difference(self, other: "Fingerprint") -> str | None:
        """What is different about the other's rows."""
        if other.count != self.count:
            return f"it has {other.count:,} rows, not {self.count:,}"
        if other.time != self.time:
            return f'its rows are timed by "{other.time}"'
        if lost := [name for name in other.columns if name not in self.columns]:
            return f'its rows have a column "{lost[0]}"'
        # Text takes another type once a feature reads it, so such a column cannot be compared.
        comparable = [name for name in other.columns if (name in self.fields) == (name in other.fields)]
        if changed := [name for name in comparable if self.columns[name] != other.columns[name]]:
            return f'its rows have other values in "{changed[0]}"'
        return None


class ColumnDigests:
    """Hashes each column as separate streams of bytes (validity, lengths, values), so that batching has no effect."""

    def __init__(self) -> None:
        self._streams: dict[str, dict[str, hashlib._Hash]] = defaultdict(lambda: defaultdict(hashlib.sha256))

    def add(self, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> None:
        for name, column in columns.items():
            for array in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
                if len(array):
                    _feed(self._streams[name], "", array)

    def digest(self, name: str) -> str:
        streams = sorted(self._streams[name].items())
        return hashlib.sha256(b"".join(stream.digest() for _, stream in streams)).hexdigest()[:_DIGITS]


def _feed(streams: "dict[str, hashlib._Hash]", path: str, array: pa.Array) -> None:
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _feed(streams, path, array.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType):
        return _feed(streams, path, array.storage)
    if pa.types.is_map(kind):
        return _feed(streams, path, array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view()):
        array, kind = array.cast(pa.large_binary()), pa.large_binary()
    streams[f"{path}/valid"].update(array.is_valid().to_numpy(zero_copy_only=False))
    if array.null_count == len(array):
        return None
    array = array.drop_null() if array.null_count else array
    if kind == pa.large_binary():
        offsets, data = parts_of_binary(array)
        streams[f"{path}/lengths"].update(np.diff(offsets).data)
        streams[path].update(data[offsets[0] : offsets[-1]].data)
    elif pa.types.is_struct(kind):
        for number, child in enumerate(array.flatten()):
            _feed(streams, f"{path}/{number}", child)
    elif pa.types.is_nested(kind):
        streams[f"{path}/lengths"].update(pc.list_value_length(array).cast(pa.int64()).to_numpy())
        if len(items := array.flatten()):
            _feed(streams, f"{path}/items", items)
    elif pa.types.is_boolean(kind):
        streams[path].update(array.to_numpy(zero_copy_only=False))
    else:
        streams[path].update(array.buffers()[1].slice(array.offset * kind.byte_width, len(array) * kind.byte_width))
    return None


@dataclass(frozen=True)
class ManifestFeature:
    """How one column was made."""

    #: None for a draft.
    version: int | None
    #: The ID of its output node, which changes whenever its definition does.
    id: str
    not_ready: int = 0


@dataclass(frozen=True)
class ManifestScore:
    """The weights that gave the score, and the columns that they read."""

    model: str
    sha256: str
    columns: tuple[str, ...]


@dataclass(frozen=True)
class BackfillManifest:
    #: The values are those of the event log at this position.
    position: int
    #: None in a table that was not written anywhere.
    rows: Fingerprint | None
    features: dict[str, ManifestFeature]
    sources: dict[str, SourceSnapshot]
    score: ManifestScore | None = None
    format: int = MANIFEST_FORMAT

    def to_json(self) -> bytes:
        return adapter_for(BackfillManifest).dump_json(self)

    @property
    def id(self) -> str:
        return hashlib.sha256(self.to_json()).hexdigest()


def open_parquet(file: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, **_FOOTER_LIMITS)


def read_manifest(place: Location) -> BackfillManifest | None:
    """None for a file that no backfill wrote."""
    with place.blamed("read"), place.filesystem.open_input_file(place.path) as file:
        try:
            return manifest_of(open_parquet(file))
        except pa.ArrowInvalid:
            return None


def manifest_of(parquet: pq.ParquetFile) -> BackfillManifest | None:
    try:
        text = (parquet.metadata.metadata or {})[MANIFEST_KEY]
        if (format := json.loads(text)["format"]) > MANIFEST_FORMAT:
            raise InputError(f"This result has a manifest of format {format}, from a newer Fulmen. Upgrade it.")
        manifest = adapter_for(BackfillManifest).validate_json(text)
    except (KeyError, TypeError, ValueError):
        return None
    # A result that was filtered or sorted and written again keeps its schema's metadata, but loses this key.
    return manifest if COMPLETE_KEY in parquet.metadata.metadata else None
