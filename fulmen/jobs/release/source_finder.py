"""Finds the source that an ingest names, in the definitions and the registry, and registers it on first use."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fulmen.errors import ConflictError, DefinitionError, NotFoundError, suggestion
from fulmen.jobs.release.checkout import Checkout
from fulmen.jobs.release.holds import LaterReleases, hold_source
from fulmen.jobs.release.loader import (
    Definitions,
    SourceDefinition,
    definition_files,
    file_text,
    load_definitions,
    unloaded_note,
)
from fulmen.jobs.release.sources import Settlement, obstacle_to_type, settle_again, settle_source
from fulmen.platform.source import Source
from fulmen.platform.stores import Stores


@dataclass(frozen=True)
class FoundSource:
    #: What is registered, and what the declarations add to it.
    source: Source
    declarations: Sequence[SourceDefinition]
    is_registered: bool
    #: The text of each file that names the source and did not load, or whose declaration of it is refused.
    doubtful: Mapping[str, str]

    @property
    def undeclared_columns(self) -> set[str]:
        """Registered, but since left out of the definitions. They are still stored, and no longer required."""
        if not self.declarations:
            return set()
        return set(self.source.columns).difference(*(declared.source.columns for declared in self.declarations))

    def register(self, stores: Stores, ignored: Collection[str]) -> None:
        """Refuses to drop a column that a broken declaration may want: the same file is never loaded again."""
        for (file, text), column in itertools.product(self.doubtful.items(), sorted(ignored)):
            if _quotes(text, column):
                raise DefinitionError(
                    f'Nothing was loaded, since the column "{column}" would be lost: {file} seems to declare it for '
                    f"{self.source.name}, and is rejected. `fulmen check {file}` says why."
                )
        name = self.source.name
        if self.is_registered:
            if stores.registry.current_sources().get(name, self.source).changed_types(self.source.columns):
                raise ConflictError(f"Nothing was loaded, since a column of {name} got another type meanwhile.")
            return
        checkout = Checkout(stores.settings.root)
        with stores.registry.write() as writing:
            # Settled again, since another process may have registered something else in the meantime.
            registered = writing.sources().get(name)
            obstacle = partial(obstacle_to_type, stores, writing, ())
            settled = settle_again(self.source, registered, self.declarations[0].file, obstacle)
            if settled.disputes:
                raise DefinitionError(settled.disputes[0].cause)
            source = _keeping_options(settled.source, registered)
            later = LaterReleases(writing, checkout).hold_source(name, {found.file for found in self.declarations})
            source = source and hold_source(source, writing.source_history(name), checkout, later)[0]
            if source is not None and source != registered:
                writing.add_sources([source], checkout.revision)


class SourceFinder:
    """Remembers what it has loaded for as long as no definition file changes."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._texts: dict[str, str] = {}
        self._loaded: dict[tuple[str, ...], Definitions] = {}

    def find(self, name: str) -> FoundSource:
        """Looks in the definitions and in the registry. Stores nothing."""
        definitions = self._load(name)
        declarations = _declarations(name, definitions)
        with self._stores.registry.read() as registry:
            registered, obstacle = registry.sources(), partial(obstacle_to_type, self._stores, registry, ())
            settlement = settle_source(declarations, registered.get(name), type_obstacle=obstacle)
        source = _accepted(settlement, declarations, registered.get(name))
        if source is None:
            # A file may have failed for a reason outside it, such as a missing module, so the next call tries again.
            self._loaded = {}
            known = {*registered, *(definition.source.name for definition in definitions.sources)}
            raise NotFoundError(f'There is no source "{name}".{suggestion(name, known)}{unloaded_note(definitions)}')
        disputed = [dispute.definition.file for dispute in settlement.disputes]
        doubtful = {file: self._texts.get(file, "") for file in (*definitions.failures, *disputed)}
        doubtful = {file: text for file, text in doubtful.items() if _quotes(text, name)}
        return FoundSource(source, declarations, source == registered.get(name), doubtful)

    def _load(self, name: str) -> Definitions:
        """Tries the files that quote the name before all of them: the rest may hold thousands of features, or hang."""
        root = self._stores.settings.root
        texts = {file: file_text(root, file) for file in definition_files(root)}
        if texts != self._texts:
            self._texts, self._loaded = texts, {}
        quoting = tuple(file for file, text in texts.items() if _quotes(text, name))
        definitions = self._load_files(quoting)
        return definitions if _declarations(name, definitions) else self._load_files(tuple(texts))

    def _load_files(self, files: tuple[str, ...]) -> Definitions:
        loaded = self._loaded
        if files not in loaded:
            loaded[files] = load_definitions(self._stores.settings, files, with_features=False)
        return loaded[files]


def _quotes(text: str, name: str) -> bool:
    return f'"{name}"' in text or f"'{name}'" in text


def _declarations(name: str, definitions: Definitions) -> list[SourceDefinition]:
    return [definition for definition in definitions.sources if definition.source.name == name]


def _accepted(
    settlement: Settlement, declarations: Sequence[SourceDefinition], registered: Source | None
) -> Source | None:
    """Rows are stored only by a declaration that is wholly accepted: otherwise some column would be lost or misread."""
    disputed = [dispute.definition.source for dispute in settlement.disputes]
    if disputed and all(declaration.source in disputed for declaration in declarations):
        raise DefinitionError(settlement.disputes[0].cause)
    return _keeping_options(settlement.source, registered)


def _keeping_options(source: Source | None, registered: Source | None) -> Source | None:
    """Only a release removes a retention or a path, since an ingest may come from a checkout that never had them.

    Only a release changes an online retention, since only it knows how far the live features read.
    """
    if source is None or registered is None:
        return source
    retention = registered.retention if source.retention is None else source.retention
    path = source.path or registered.path
    return replace(source, retention=retention, online_retention=registered.online_retention, path=path)
