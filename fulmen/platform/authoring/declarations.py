"""What definition files declare and where, and how a loader or a test collects it."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Literal

from fulmen.errors import FulmenError
from fulmen.operators.types import DType
from fulmen.planner.config import Config
from fulmen.platform.source import Source

Scope = Literal["request", "candidate"]


@dataclass(frozen=True)
class SourceLocation:
    file: str
    line: int


@dataclass(frozen=True)
class Declared:
    location: SourceLocation
    #: The file whose top level was running. It differs from the location's when a helper function declares.
    module_file: str


@dataclass(frozen=True)
class SourceDeclared(Declared):
    source: Source


@dataclass(frozen=True)
class FieldsDeclared(Declared):
    fields: dict[str, DType]
    scope: Scope


@dataclass(frozen=True)
class FeatureDeclared(Declared):
    """Has either a config or an error."""

    name: str
    config: Config | None
    #: Those that it reads, as they were declared.
    sources: tuple[Source, ...]
    error: str | None
    error_location: SourceLocation | None


_listeners: list[list[Declared]] = []


@contextmanager
def collecting() -> Iterator[list[Declared]]:
    """Yields a list that receives everything declared inside the block, in order."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def is_collecting() -> bool:
    return bool(_listeners)


def announce(declared: Declared) -> None:
    if _listeners:
        _listeners[-1].append(declared)


@cache
def is_user_code(file: str) -> bool:
    """Whether a file belongs neither to Fulmen nor to an installed library."""
    libraries = [str(Path(__file__).parents[2]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
    return not file.startswith("<frozen") and not any(Path(file).is_relative_to(folder) for folder in libraries)


def call_site() -> tuple[SourceLocation, str]:
    """The author's line that is running, and the file whose top level led to it."""
    location = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if is_user_code(file):
            location = location or SourceLocation(file, frame.f_lineno)
            if frame.f_code.co_name == "<module>" and not file.startswith("<"):
                return location, file
        frame = frame.f_back
    location = location or SourceLocation("<unknown>", 0)
    return location, location.file


def describe_exception(error: BaseException) -> tuple[SourceLocation | None, str]:
    """The author's line that an exception came from, and its cause."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return SourceLocation(error.filename, error.lineno), f"{type(error).__name__}: {error.msg}"
    places = [SourceLocation(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    location = next((place for place in reversed(places) if is_user_code(place.file)), None)
    if isinstance(error, FulmenError):
        return location, str(error)
    return location, f"{type(error).__name__}: {error}".removesuffix(": ")
