"""Starts the child that runs definition files, watches it, and starts another when a file takes it down."""

import hashlib
import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from fulmen.errors import DefinitionError
from fulmen.jobs.release.loading.definitions import Definitions, FeatureDefinition, FieldDefinition, SourceDefinition
from fulmen.jobs.release.loading.files import definition_files
from fulmen.jobs.release.loading.process import receive, refuse_nesting, start_child
from fulmen.operators.types import DType
from fulmen.platform.children import Child, describe_ending
from fulmen.platform.fleet import Workers
from fulmen.platform.models import ModelSpec
from fulmen.platform.registry.records import ItemKind, Place, RequestField
from fulmen.platform.settings import Settings
from fulmen.platform.source import Source

#: A file earns its time limit again for this many declarations.
_DECLARATIONS_PER_LIMIT = 25_000
#: So a loop that declares for ever has to be ended by count, and before it fills the memory.
_MOST_DECLARATIONS = 500_000
_SECONDS_TO_START = 120
_FILES_WORTH_A_LOADER = 16
_MOST_LOADERS = 8
_CHILD = f"{__package__}.child"


@dataclass
class _Run:
    """One file, as far as it has run. Its seconds leave out those of the files that it imports."""

    file: str
    line: int | None = None
    seconds: float = 0
    declared: int = 0
    found: Definitions = field(default_factory=Definitions)

    def overrun(self, timeout: float) -> str | None:
        if self.declared > _MOST_DECLARATIONS:
            return f"declares more than {_MOST_DECLARATIONS:,} features. End the loop, or split the file."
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
        with start_child(_CHILD, request | progress) as (child, connection):
            _watch(child, connection, definitions, settings.load_timeout)
        if len(definitions.files) + len(definitions.failures) == settled:
            raise DefinitionError(
                f"The process that loads definitions {describe_ending(child)} before it ran {remaining[0]}."
            )
    return definitions


def load_in_parallel(settings: Settings, wanted: Sequence[str], workers: Workers) -> Definitions:
    """Many files are shared out in runs, so that declarations keep their order."""
    refuse_nesting()
    parts = max(1, min(_MOST_LOADERS, os.cpu_count() or 1, len(wanted) // _FILES_WORTH_A_LOADER))
    shares = [wanted[len(wanted) * part // parts : len(wanted) * (part + 1) // parts] for part in range(parts)]
    definitions = Definitions()
    for future in [workers.submit(load_definitions, settings, share) for share in shares]:
        definitions.add(future.result())
    return definitions


def _watch(child: Child, connection: Connection, definitions: Definitions, timeout: float) -> None:
    """Adds each file to `definitions` as it ends. If the child dies or overruns, the innermost file takes the blame."""
    stack: list[_Run] = []
    idle = 0.0
    while True:
        started = time.monotonic()
        try:
            message = receive(child, connection)
        except (EOFError, OSError):
            # The socket closes a moment before the exit status can be had.
            with suppress(subprocess.TimeoutExpired):
                child.wait(timeout)
            if stack:
                definitions.failures[stack[-1].file] = f"{stack[-1].file}  its process {describe_ending(child)}."
            return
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
            return
        if idle > _SECONDS_TO_START:
            return


def _apply(message: list[Any], stack: list[_Run], definitions: Definitions) -> None:
    match message:
        case ["enter", file]:
            stack.append(_Run(file))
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
