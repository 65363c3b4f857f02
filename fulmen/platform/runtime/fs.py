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

#: Ends the name of a file that `atomic_write` has not finished.
DRAFT_SUFFIX = ".tmp"

_SCHEMES = ("s3", "file")
_FILESYSTEMS_KEPT = 16


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder durable. Windows has no such call."""
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_folder(folder: Path) -> None:
    """Creates it and the folders around it, durably."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


@contextmanager
def atomic_write(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """The file appears at `path` whole and durable, or not at all. A `private` one is for its owner alone."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}{DRAFT_SUFFIX}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def drafted(path: str) -> str | None:
    """The path that a draft of `atomic_write` was to get. None for any other file."""
    folder, slash, name = path.rpartition("/")
    return folder + slash + name[1:].rsplit(".", 2)[0] if name.startswith(".") and name.endswith(DRAFT_SUFFIX) else None


def publish(draft: Path, path: Path) -> None:
    """Moves a finished file into place in one step, so that its content and its name survive a power cut."""
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    sync_folder(draft.replace(path).parent)


@dataclass(frozen=True)
class Location:
    """A file or a folder. Methods raise StorageError unless they say OSError, which `blamed` turns into one."""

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
            if scheme == "file" and urlsplit(text).netloc:
                raise ValueError("a folder takes three slashes, as in file:///mnt/data")
            path = _open(text)[1]
        except (OSError, ValueError, RuntimeError, pa.ArrowException) as error:
            if is_url and isinstance(error, OSError):
                raise StorageError(f"Cannot reach {masked_url(text)}: {error}") from None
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
        """The names of a folder's entries. Raises OSError if it is none, or cannot be listed."""
        if self.url is None:
            # Arrow cannot take a path that is not UTF-8.
            return [entry.name for entry in Path(self.path).iterdir()]
        return [entry.base_name for entry in self.filesystem.get_file_info(fs.FileSelector(self.path))]

    def files(self) -> dict[str, fs.FileInfo]:
        """Every file below a folder, by its path from there. A missing folder has none. Raises OSError."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=True))
        return {info.path.removeprefix(f"{self.path}/"): info for info in found if info.is_file}

    def write(self, content: pa.Buffer) -> None:
        """The file appears whole and durable, or not at all. Raises OSError."""
        if self.url is None:
            _make_folder(Path(self.path).parent)
            with atomic_write(Path(self.path)) as file:
                file.write(content)
        else:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)

    def move_to(self, target: "Location") -> None:
        """Moves a file within its filesystem. A crash leaves it in at least one of the places. Raises OSError."""
        if self.url is None:
            _make_folder(Path(target.path).parent)
            publish(Path(self.path), Path(target.path))
        else:
            self.filesystem.move(self.path, target.path)

    def info(self) -> fs.FileInfo:
        with self.blamed("read"):
            return self.filesystem.get_file_info(self.path)

    def is_folder(self) -> bool:
        return bool(self.info().type == fs.FileType.Directory)

    def is_gone(self) -> bool:
        """Of a folder. Some S3 servers go on listing one for a while after its last object was deleted."""
        with self.blamed("list"):
            return not (self.files() if self.url else self.is_folder())

    def remove_folder(self) -> None:
        if self.is_folder():
            with self.blamed("remove"):
                try:
                    self.filesystem.delete_dir(self.path)
                except OSError:
                    if not self.is_gone():
                        raise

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
        # Arrow's message may quote a secret.
        raise ValueError("Arrow cannot read this URL. Check its options.") from None
    return opened
