"""Which files and features the arguments of a release stand for."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path, PurePath

from fulmen.errors import InputError, NotFoundError, suggestion
from fulmen.jobs.release.loading.definitions import Definitions
from fulmen.jobs.release.loading.files import FOLDER, definition_files, file_text
from fulmen.jobs.release.loading.loader import load_in_parallel
from fulmen.platform.fleet import Workers
from fulmen.platform.settings import Settings

Target = str | os.PathLike[str]


@dataclass(frozen=True)
class Selection:
    #: All that was loaded: what is not selected can still clash with what is.
    definitions: Definitions
    #: And models.
    features: set[str]
    #: The files whose own faults are reported.
    files: set[str]


def resolve_targets(root: Path, targets: Sequence[Target]) -> tuple[list[str], int]:
    """The same targets, for a process in any working folder, and how many files they need loaded."""
    files = definition_files(root)
    chosen, globs = _split(targets, root, files)
    return [*sorted(chosen), *globs] if targets else [], len(files if globs else chosen)


def _split(targets: Sequence[Target], root: Path, files: Sequence[str]) -> tuple[set[str], list[str]]:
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


def load_selection(settings: Settings, targets: Sequence[Target], workers: Workers) -> Selection:
    """Loads no more than the targets need. No target means everything."""
    root = settings.root
    files = definition_files(root)
    chosen, globs = _split(targets, root, files)
    definitions = load_in_parallel(settings, files if globs else sorted(chosen), workers)
    features = {feature.name for feature in definitions.features if feature.file in chosen}
    names = {feature.name for feature in definitions.features}
    for glob in globs:
        matched = [glob] if glob in names else matching(names, glob)
        suspects = [] if glob in names else _broken_files_that_mention(glob, root, definitions.failures)
        if not matched and not suspects:
            raise NotFoundError(_nothing_matches(glob, names, files, definitions))
        features.update(matched)
        chosen.update(suspects)
    return Selection(definitions, features, chosen)


def unloaded_note(definitions: Definitions) -> str:
    """What to add when a name is not found, since it may stand in a file that did not run."""
    if not definitions.failures:
        return ""
    return "\nThese files could not be loaded:\n" + "\n".join(definitions.failures.values())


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


def _broken_files_that_mention(glob: str, root: Path, failures: Collection[str]) -> list[str]:
    """A file that did not run cannot say what it declares, so go by its words."""
    return [file for file in failures if matching(re.findall(r"\w+", file_text(root, file)), glob)]


def _nothing_matches(glob: str, names: Collection[str], files: Sequence[str], definitions: Definitions) -> str:
    file = f"{FOLDER}/{glob}.py"
    hint = f' Did you mean "{file}"?' if file in files else suggestion(glob, names)
    return f'No feature matches "{glob}".{hint}{unloaded_note(definitions)}'
