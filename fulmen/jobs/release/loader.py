"""Runs definition files in a child process, so that one that hangs or crashes fails alone."""

import hashlib
import json
import os
import re
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

from fulmen.errors import DefinitionError, NotFoundError, suggestion
from fulmen.jobs.release.definitions import (
    FOLDER,
    Definitions,
    FeatureDefinition,
    FieldDefinition,
    SourceDefinition,
    Target,
    definition_files,
    file_text,
    split_targets,
)
from fulmen.operators.types import DType
from fulmen.platform.registry.records import ItemKind, Place, RequestField
from fulmen.platform.runtime.process import ChildExitedError, ChildProcess, current_function
from fulmen.platform.settings import Settings
from fulmen.platform.source import ModelSpec, Source

LOADER = "fulmen.jobs.release.importer:run_files"
MODEL_CHECKER = "fulmen.jobs.release.model_check_child:run_check"

_POLL_SECONDS = 0.1


def refuse_nesting() -> None:
    """Keeps a definition file from starting the very work that runs it, over and over."""
    if current_function() in (LOADER, MODEL_CHECKER):
        raise DefinitionError(f"a definition file cannot ingest, check or release. Move that code out of {FOLDER}/.")


# Starts the child that runs definition files, watches it, and starts another when a file takes it down.

#: A file earns its time limit again for this many declarations.
_DECLARATIONS_PER_LIMIT = 25_000
#: So a loop that declares for ever has to be ended by count, and before it fills the memory.
_MAX_DECLARATIONS = 500_000
_SECONDS_TO_START = 120
_FILES_WORTH_A_LOADER = 16
_MAX_LOADERS = 8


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


def load_definitions(settings: Settings, wanted: Sequence[str], *, with_features: bool = True) -> Definitions:
    """Runs the wanted files and those that they import."""
    refuse_nesting()
    definitions = Definitions()
    request = {"root": str(settings.root), "files": definition_files(settings.root), "with_features": with_features}
    while remaining := [file for file in wanted if file not in definitions.files and file not in definitions.failures]:
        settled = len(definitions.files) + len(definitions.failures)
        progress = {"wanted": remaining, "failures": definitions.failures}
        with ChildProcess(LOADER, request | progress) as child:
            ending = _watch(child, definitions, settings.load_timeout)
        if len(definitions.files) + len(definitions.failures) == settled:
            raise DefinitionError(f"The process that loads definitions {ending} before it ran {remaining[0]}.")
    return definitions


def load_in_parallel(settings: Settings, wanted: Sequence[str], workers: Executor) -> Definitions:
    """Many files are shared out in runs, so that declarations keep their order."""
    refuse_nesting()
    parts = max(1, min(_MAX_LOADERS, os.cpu_count() or 1, len(wanted) // _FILES_WORTH_A_LOADER))
    shares = [wanted[len(wanted) * part // parts : len(wanted) * (part + 1) // parts] for part in range(parts)]
    definitions = Definitions()
    for future in [workers.submit(load_definitions, settings, share) for share in shares]:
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
        compiled = config, output_id, hashlib.sha256(config.encode()).hexdigest()[:32]
        found.features.append(FeatureDefinition(name, ItemKind.FEATURE, file, Place(*place), *compiled, sources, fault))
    for name, place, config, fault in batch["models"]:
        spec = None if fault else ModelSpec.from_json(config)
        compiled = config, spec.declaration_id if spec else "", spec.digest if spec else ""
        found.features.append(FeatureDefinition(name, ItemKind.MODEL, file, Place(*place), *compiled, (), fault))


# Which files and features the arguments of a release stand for.


@dataclass(frozen=True)
class DefinitionSelection:
    #: All that was loaded: what is not selected can still clash with what is.
    definitions: Definitions
    #: And models.
    features: set[str]
    #: The files whose own faults are reported.
    files: set[str]


def load_selection(settings: Settings, targets: Sequence[Target], workers: Executor) -> DefinitionSelection:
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
    return DefinitionSelection(definitions, features, chosen)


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
