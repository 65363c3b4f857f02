"""What a result says about itself, in its Parquet metadata: enough to extend it, or to repeat it."""

import hashlib
import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from fulmen.errors import InputError
from fulmen.jobs.backfill.output.fingerprint import Fingerprint
from fulmen.jobs.backfill.sources.pins import Pin
from fulmen.jobs.backfill.space.shelf import adapter_for
from fulmen.platform.locations import Location

MANIFEST_FORMAT = 1
MANIFEST_KEY = b"fulmen.manifest"
#: In the result's schema metadata when `strict=False`: {feature: values that were not ready}, as JSON.
NOT_READY_KEY = b"fulmen.not_ready"
#: In the file's own metadata, and not in its schema's. It is written last.
SEAL_KEY = b"fulmen.complete"

_FOOTER_LIMITS = {"thrift_string_size_limit": 2**31 - 1, "thrift_container_size_limit": 2**31 - 1}


@dataclass(frozen=True)
class Made:
    """How one column was made."""

    #: None for a draft.
    version: int | None
    #: Of its output node, which stands for its whole meaning.
    id: str
    not_ready: int = 0


@dataclass(frozen=True)
class Manifest:
    #: The values are those of the event log at this position.
    position: int
    #: None in a table that was not written anywhere.
    rows: Fingerprint | None
    features: dict[str, Made]
    sources: dict[str, Pin]
    format: int = MANIFEST_FORMAT

    def to_json(self) -> bytes:
        return adapter_for(Manifest).dump_json(self)

    @property
    def id(self) -> str:
        return hashlib.sha256(self.to_json()).hexdigest()


def open_parquet(file: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, **_FOOTER_LIMITS)


def read_manifest(place: Location) -> Manifest | None:
    """None for a file that no backfill wrote."""
    with place.blamed("read"), place.filesystem.open_input_file(place.path) as file:
        try:
            return manifest_of(open_parquet(file))
        except pa.ArrowInvalid:
            return None


def manifest_of(parquet: pq.ParquetFile) -> Manifest | None:
    try:
        text = (parquet.metadata.metadata or {})[MANIFEST_KEY]
        if (format := json.loads(text)["format"]) > MANIFEST_FORMAT:
            raise InputError(f"This result has a manifest of format {format}, from a newer Fulmen. Upgrade it.")
        manifest = adapter_for(Manifest).validate_json(text)
    except (KeyError, TypeError, ValueError):
        return None
    # Whoever filters or sorts a result and writes it again passes the schema's metadata on, but not the seal.
    return manifest if SEAL_KEY in parquet.metadata.metadata else None
