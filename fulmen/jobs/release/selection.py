"""Which files and features the arguments of a release stand for."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path

from fulmen.errors import NotFoundError, suggestion
from fulmen.jobs.release.loading.definitions import Definitions
from fulmen.jobs.release.loading.files import FOLDER, definition_files, file_text
from fulmen.jobs.release.loading.loader import load_in_parallel
from fulmen.jobs.release.targets import Target, split_targets
from fulmen.platform.fleet import Workers
from fulmen.platform.settings import Settings


@dataclass(frozen=True)
class Selection:
    #: All that was loaded: what is not selected can still clash with what is.
    definitions: Definitions
    #: And models.
    features: set[str]
    #: The files whose own faults are reported.
    files: set[str]


def load_selection(settings: Settings, targets: Sequence[Target], workers: Workers) -> Selection:
    """Loads no more than the targets need. No target means everything."""
    root = settings.root
    files = definition_files(root)
    chosen, globs = split_targets(targets, root, files)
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


def _broken_files_that_mention(glob: str, root: Path, failures: Collection[str]) -> list[str]:
    """A file that did not run cannot say what it declares, so go by its words."""
    return [file for file in failures if matching(re.findall(r"\w+", file_text(root, file)), glob)]


def _nothing_matches(glob: str, names: Collection[str], files: Sequence[str], definitions: Definitions) -> str:
    file = f"{FOLDER}/{glob}.py"
    hint = f' Did you mean "{file}"?' if file in files else suggestion(glob, names)
    return f'No feature matches "{glob}".{hint}{unloaded_note(definitions)}'
