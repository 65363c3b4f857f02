"""Finds a project's definition files, and holds what they declared as plain data."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import filter as matching
from pathlib import Path, PurePath
from typing import NamedTuple

from fulmen.errors import InputError, NotFoundError, suggestion
from fulmen.platform.registry.records import ItemKind, Place, RequestField
from fulmen.platform.source import Source

# Finding a project's definition files. A file is named by its path in the project: "features/ctr.py".

FOLDER = "features"


def definition_files(root: Path) -> list[str]:
    """Every features/**/*.py, sorted. Links are followed; hidden files, as editors leave them, are not definitions."""
    if not (root / FOLDER).is_dir():
        return []
    files = []
    visited = set()
    for folder, subfolders, names in os.walk(root / FOLDER, onerror=_refuse, followlinks=True):
        if Path(folder).resolve() in visited:
            subfolders.clear()
            continue
        visited.add(Path(folder).resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        inside = Path(folder).relative_to(root).as_posix()
        files += [f"{inside}/{name}" for name in names if name.endswith(".py") and not name.startswith(".")]
    return sorted(files)


def file_text(root: Path, file: str) -> str:
    """The text of a file, for searching and comparing. One that cannot be read is reported when it is run."""
    try:
        return (root / file).read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""


def _refuse(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} cannot be read: {error.strerror}.")


# Telling the files from the names among a release's arguments, without loading anything.

Target = str | os.PathLike[str]


def resolve_targets(root: Path, targets: Sequence[Target]) -> tuple[list[str], int]:
    """The same targets, for a process in any working folder, and how many files they need loaded."""
    files = definition_files(root)
    chosen, globs = split_targets(targets, root, files)
    return [*sorted(chosen), *globs] if targets else [], len(files if globs else chosen)


def split_targets(targets: Sequence[Target], root: Path, files: Sequence[str]) -> tuple[set[str], list[str]]:
    """The files, and the names or globs."""
    chosen: set[str] = set() if targets else set(files)
    globs = []
    for target in targets:
        if not isinstance(target, str | os.PathLike):
            raise InputError(f"Give each name, glob or file as an argument of its own, not a {type(target).__name__}.")
        if isinstance(target, str) and not (target.endswith(".py") or "/" in target):
            globs.append(target)
        else:
            chosen.update(_files_of(target, root, files))
    return chosen, globs


def _files_of(target: Target, root: Path, files: Sequence[str]) -> list[str]:
    """The definition files that a file, a folder or a glob of files names."""
    path = root / target
    # As written, for a file that is a link to elsewhere; resolved, for a project that is reached through one;
    # and last from the working folder, as a shell completes it.
    for spelling in (os.path.normpath(path), os.path.realpath(path), os.path.realpath(target)):
        inside = PurePath(os.path.relpath(spelling, root)).as_posix()
        found = [file for file in files if file == inside or file.startswith(f"{inside}/") or inside == "."]
        if found := found or matching(files, inside):
            return found
    hint = suggestion(f"{FOLDER}/{os.fspath(target).removeprefix(f'{FOLDER}/')}", files)
    raise NotFoundError(f'"{os.fspath(target)}" is not among the definitions, {root / FOLDER}/**/*.py.{hint}')


# What definition files declared, as plain data that holds none of their code.


class SourceDefinition(NamedTuple):
    source: Source
    #: The file whose top level was running. It differs from the place's when a helper function declares.
    file: str
    place: Place


class FieldDefinition(NamedTuple):
    name: str
    field: RequestField
    file: str

    @property
    def place(self) -> Place:
        return self.field.place


class FeatureDefinition(NamedTuple):
    """A feature, or a model, whose config is its ModelSpec."""

    name: str
    kind: ItemKind
    file: str
    place: Place
    #: These three are empty when there is a fault.
    config: str
    output_id: str
    digest: str
    #: The sources that it reads, as its file declared or imported them.
    sources: tuple[Source, ...]
    #: Why it did not compile, as a whole reason.
    fault: str | None

    def reason(self, cause: str) -> str:
        return f"{self.place}  {self.name}: {cause}"


@dataclass
class Definitions:
    """The declarations of the files that ran to their end, imported ones too."""

    files: set[str] = field(default_factory=set)
    sources: list[SourceDefinition] = field(default_factory=list)
    fields: list[FieldDefinition] = field(default_factory=list)
    features: list[FeatureDefinition] = field(default_factory=list)
    #: The other files, each with its reason.
    failures: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Definitions") -> None:
        """Takes the files that it does not have yet. Another process may have run a file that both import."""
        new = other.files - self.files - self.failures.keys()
        self.files |= new
        self.sources += [one for one in other.sources if one.file in new]
        self.fields += [one for one in other.fields if one.file in new]
        self.features += [one for one in other.features if one.file in new]
        self.failures |= {file: reason for file, reason in other.failures.items() if file not in self.files}
