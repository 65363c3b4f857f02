"""Telling the files from the names among a release's arguments, without loading anything."""

import os
from collections.abc import Sequence
from fnmatch import filter as matching
from pathlib import Path, PurePath

from fulmen.errors import InputError, NotFoundError, suggestion
from fulmen.jobs.release.loading.files import FOLDER, definition_files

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
