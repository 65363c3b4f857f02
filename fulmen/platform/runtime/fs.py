"""Files on this machine, on a shared disk or in a bucket."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import parse_qs, urlsplit

import pyarrow as pa
from pyarrow import fs

from fulmen.errors import InputError, StorageError
from fulmen.masking import masked_url


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder durable. Windows has no such call."""
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """The file appears at `path` whole and durable, or not at all. A `private` one is for its owner alone."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            yield file
            file.flush()
            publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def publish(draft: Path, path: Path) -> None:
    """Moves a finished file into place in one step, so that its content and its name survive a power cut."""
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    sync_folder(draft.replace(path).parent)


_SCHEMES = ("s3", "file")
_FILESYSTEMS_KEPT = 16


@dataclass(frozen=True)
class Location:
    #: As its filesystem spells it.
    path: str
    #: The URL that gives the filesystem, with its options. None for a local one.
    url: str | None = field(default=None, repr=False)

    @staticmethod
    def of(given: str | os.PathLike[str], base: Path) -> "Location":
        """A URL, or a path from `base`. Links are followed, because files are replaced and not written into."""
        text = os.fspath(given)
        scheme, is_url, _ = text.partition("://")
        try:
            if not is_url:
                return Location(str((base / text).resolve()))
            if scheme not in _SCHEMES:
                raise ValueError("a URL starts with s3:// or file://")
            path = _open(text)[1]
        except (OSError, ValueError, RuntimeError, pa.ArrowException) as error:
            raise InputError(f"Cannot use {masked_url(text) if is_url else text}: {error}") from None
        return Location.of(path, base) if scheme == "file" else Location(path.rstrip("/"), text)

    @property
    def filesystem(self) -> fs.FileSystem:
        return fs.LocalFileSystem() if self.url is None else _open(self.url)[0]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self.url is None else f"s3://{self.path}"

    def is_within(self, other: "Location") -> bool:
        return f"{self}/".startswith(f"{other}/")

    def lineage(self) -> list["Location"]:
        """This place and each folder around it, up to the bucket or the root of the disk."""
        path = PurePosixPath(self.path)
        return [replace(self, path=str(place)) for place in (path, *path.parents) if place.name or self.url is None]

    def names(self) -> list[str]:
        """Of the entries of a folder. Raises OSError if it is none, or cannot be listed."""
        if self.url is None:
            # Arrow cannot take a path that is not UTF-8.
            return [entry.name for entry in Path(self.path).iterdir()]
        return [entry.base_name for entry in self.filesystem.get_file_info(fs.FileSelector(self.path))]

    def info(self) -> fs.FileInfo:
        with self.blamed("read"):
            return self.filesystem.get_file_info(self.path)

    def is_folder(self) -> bool:
        return bool(self.info().type == fs.FileType.Directory)

    def remove_folder(self) -> None:
        if self.is_folder():
            with self.blamed("remove"):
                self.filesystem.delete_dir(self.path)

    @contextmanager
    def blamed(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"Cannot {verb} {self}: {error}") from error


@lru_cache(_FILESYSTEMS_KEPT)
def _open(url: str) -> tuple[fs.FileSystem, str]:
    options = parse_qs(urlsplit(url).query)
    if "endpoint_override" in options and "region" not in options:
        # Arrow would ask Amazon for the region of a bucket that is not there.
        url += "&region=us-east-1"
    try:
        opened: tuple[fs.FileSystem, str] = fs.FileSystem.from_uri(url)
    except pa.ArrowInvalid:
        # Its own words may quote a secret.
        raise ValueError("Arrow cannot read this URL. Check its options.") from None
    return opened
