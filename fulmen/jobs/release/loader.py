"""Finds a project's definition files, runs them in a child process, and holds what they declared as plain data.

A file is named by its path in the project, as in "features/ctr.py". The child runs `importer.py`. If a file hangs or
crashes it, that file fails alone, and another child takes the rest.
"""

import json
import os
import re
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from fnmatch import filter as matching
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from fulmen.errors import DefinitionError, InputError, NotFoundError, suggestion
from fulmen.operators.types import DType
from fulmen.platform.registry.records import ItemKind, Place, RequestField, config_digest
from fulmen.platform.runtime.fork_server import ForkedProcess
from fulmen.platform.runtime.process import ChildExitedError, ChildProcess, current_function
from fulmen.platform.source import ModelSpec, Source

# The child imports this module too, and starts sooner without the settings.
if TYPE_CHECKING:
    from fulmen.platform.settings import Settings

FOLDER = "features"
Target = str | os.PathLike[str]

#: The two functions that run definition files in a child process.
LOADER = "fulmen.jobs.release.importer:run_files"
MODEL_CHECKER = "fulmen.jobs.release.importer:run_check"

#: NumPy's linear algebra would otherwise start threads, which take time and do not survive a fork.
_LOADER_VARIABLES = {"OPENBLAS_NUM_THREADS": "1"}

_POLL_SECONDS = 0.1
#: A file's time limit grows by one `load_timeout` for this many declarations.
_DECLARATIONS_PER_LIMIT = 25_000
#: A loop that declares for ever would thus never time out. This ends it before it fills the memory.
_MAX_DECLARATIONS = 500_000
_SECONDS_TO_START = 120
_MIN_FILES_PER_LOADER = 16
_MAX_LOADERS = 8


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
    #: Why it did not compile, with its place and name.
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
    #: The files that did not run to their end, each with the reason.
    failures: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Definitions") -> None:
        """Takes the files that it does not have yet. Another process may have run a file that both import."""
        new = other.files - self.files - self.failures.keys()
        self.files |= new
        self.sources += [source for source in other.sources if source.file in new]
        self.fields += [declared for declared in other.fields if declared.file in new]
        self.features += [feature for feature in other.features if feature.file in new]
        self.failures |= {file: reason for file, reason in other.failures.items() if file not in self.files}


def definition_files(root: Path) -> list[str]:
    """Every features/**/*.py, sorted. Links are followed; hidden files, as editors leave them, are not definitions."""
    if not (root / FOLDER).is_dir():
        return []
    files = []
    visited = set()
    for folder, subfolders, names in os.walk(root / FOLDER, onerror=_refuse_folder, followlinks=True):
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


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"The folder {error.filename} cannot be read: {error.strerror}.")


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
    # The path is tried as written, for a file that is a link; then resolved, for a project that is reached through a
    # link; and last from the working folder, as a shell completes it.
    for spelling in (os.path.normpath(path), os.path.realpath(path), os.path.realpath(target)):
        inside = PurePath(os.path.relpath(spelling, root)).as_posix()
        found = [file for file in files if file == inside or file.startswith(f"{inside}/") or inside == "."]
        if found := found or matching(files, inside):
            return found
    hint = suggestion(f"{FOLDER}/{os.fspath(target).removeprefix(f'{FOLDER}/')}", files)
    raise NotFoundError(f'"{os.fspath(target)}" is not among the definitions, {root / FOLDER}/**/*.py.{hint}')


def refuse_nesting() -> None:
    """Keeps a definition file from starting the very work that runs it, over and over."""
    if current_function() in (LOADER, MODEL_CHECKER):
        raise DefinitionError(f"a definition file cannot ingest, check or release. Move that code out of {FOLDER}/.")


@dataclass
class _LoaderRun:
    """One file, as far as it has run. Its seconds leave out those of the files that it imports."""

    file: str
    line: int | None = None
    seconds: float = 0
    declared: int = 0
    found: Definitions = field(default_factory=Definitions)

    def overrun(self, timeout: float) -> str | None:
        if self.declared > _MAX_DECLARATIONS:
            return f"declares more than {_MAX_DECLARATIONS:,} features. End the loop, or split the file."
        limit = timeout * (1 + self.declared / _DECLARATIONS_PER_LIMIT)
        if self.seconds > limit:
            return f"still running after {limit:.3g} seconds. If it needs longer, raise the load_timeout setting."
        return None


def load_definitions(settings: "Settings", wanted: Sequence[str], *, with_features: bool = True) -> Definitions:
    """Runs the wanted files and those that they import."""
    refuse_nesting()
    definitions = Definitions()
    files = definition_files(settings.root)
    while remaining := [file for file in wanted if file not in definitions.files and file not in definitions.failures]:
        settled = len(definitions.files) + len(definitions.failures)
        arguments = settings.root, files, remaining, definitions.failures, with_features
        try:
            with ForkedProcess(LOADER, *arguments, variables=_LOADER_VARIABLES) as child:
                ending = _watch(child, definitions, settings.load_timeout)
        except ChildExitedError as error:
            ending = str(error)
        if len(definitions.files) + len(definitions.failures) == settled:
            raise DefinitionError(f"The process that loads definitions {ending} before it ran {remaining[0]}.")
    return definitions


def load_in_parallel(settings: "Settings", wanted: Sequence[str], workers: Executor) -> Definitions:
    """Each loader gets consecutive files, so that the declarations keep their order."""
    refuse_nesting()
    parts = max(1, min(_MAX_LOADERS, os.cpu_count() or 1, len(wanted) // _MIN_FILES_PER_LOADER))
    splits = [wanted[len(wanted) * part // parts : len(wanted) * (part + 1) // parts] for part in range(parts)]
    definitions = Definitions()
    for future in [workers.submit(load_definitions, settings, split) for split in splits]:
        definitions.add(future.result())
    return definitions


def _watch(child: ChildProcess, definitions: Definitions, timeout: float) -> str:
    """Adds each file to `definitions` as it ends. If the child dies or overruns, the innermost file takes the blame.

    Returns how the child ended, in words that follow "its process".
    """
    stack: list[_LoaderRun] = []
    idle = 0.0
    while True:
        started = time.monotonic()
        try:
            message = json.loads(child.receive(_POLL_SECONDS))
        except TimeoutError:
            message = None
        except ChildExitedError as ending:
            if stack:
                definitions.failures[stack[-1].file] = f"{stack[-1].file}  its process {ending}."
            return str(ending)
        waited = time.monotonic() - started
        if stack:
            stack[-1].seconds += waited
        else:
            idle += waited
        if message:
            _apply(message, stack, definitions)
        if stack and (cause := stack[-1].overrun(timeout)):
            run = stack[-1]
            definitions.failures[run.file] = f"{Place(run.file, run.line)}  {cause}"
            return "stopped answering"
        if idle > _SECONDS_TO_START:
            return "stopped answering"


def _apply(message: list[Any], stack: list[_LoaderRun], definitions: Definitions) -> None:
    match message:
        case ["enter", file]:
            stack.append(_LoaderRun(file))
        case ["tick", file, line, declared] if stack and stack[-1].file == file:
            stack[-1].line, stack[-1].declared = line, declared
        case ["declared", file, batch]:
            _decode(file, batch, stack[-1].found)
        case ["leave", file, reason]:
            found = stack.pop().found
            if reason:
                definitions.failures[file] = reason
            # After a crash, a file that had already ended runs again if the remaining ones import it.
            elif file not in definitions.files:
                definitions.files.add(file)
                definitions.sources += found.sources
                definitions.fields += found.fields
                definitions.features += found.features


def _decode(file: str, batch: dict[str, list[Any]], found: Definitions) -> None:
    for source, place in batch["sources"]:
        found.sources.append(SourceDefinition(Source.from_json(source), file, Place(*place)))
    for name, dtype, scope, place in batch["fields"]:
        found.fields.append(FieldDefinition(name, RequestField(DType(dtype), scope, Place(*place)), file))
    read = [Source.from_json(source) for source in batch["read"]]
    for name, place, positions, config, output_id, fault in batch["features"]:
        sources = tuple(read[position] for position in positions)
        compiled = config, output_id, config_digest(config)
        found.features.append(FeatureDefinition(name, ItemKind.FEATURE, file, Place(*place), *compiled, sources, fault))
    for name, place, config, fault in batch["models"]:
        spec = None if fault else ModelSpec.from_json(config)
        compiled = config, spec.declaration_id if spec else "", spec.digest if spec else ""
        found.features.append(FeatureDefinition(name, ItemKind.MODEL, file, Place(*place), *compiled, (), fault))


@dataclass(frozen=True)
class DefinitionSelection:
    """The files and features that the arguments of a release stand for."""

    #: Everything that was loaded, since a definition that is not selected can still clash with one that is.
    definitions: Definitions
    #: The names of the selected features and models.
    features: set[str]
    #: The files whose own faults are reported.
    files: set[str]
    #: Whether no target was given.
    is_everything: bool


def load_selection(settings: "Settings", targets: Sequence[Target], workers: Executor) -> DefinitionSelection:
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
    return DefinitionSelection(definitions, features, chosen, not targets)


def unloaded_note(definitions: Definitions) -> str:
    """What to add when a name is not found, since it may stand in a file that did not run."""
    if not definitions.failures:
        return ""
    return "\nThese files could not be loaded:\n" + "\n".join(definitions.failures.values())


def _broken_files_that_mention(glob: str, root: Path, failures: Collection[str]) -> list[str]:
    """A file that did not run has declared nothing, so its text is searched instead."""
    return [file for file in failures if matching(re.findall(r"\w+", file_text(root, file)), glob)]


def _nothing_matches(glob: str, names: Collection[str], files: Sequence[str], definitions: Definitions) -> str:
    file = f"{FOLDER}/{glob}.py"
    hint = f' Did you mean "{file}"?' if file in files else suggestion(glob, names)
    return f'No feature matches "{glob}".{hint}{unloaded_note(definitions)}'
