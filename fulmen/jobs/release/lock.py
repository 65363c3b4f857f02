"""A model's columns, and the lock file that makes them the same in every registry.

Without the file, a glob stands for the features that a registry had when the model was released there, and `ctr@3` for
that registry's third version. The file holds the columns and the pinned configs. `ctr@3` is then only a column's name:
a registry serves it from whichever version computes the same, and stores one if it has none.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from fulmen.errors import ConfigError, DefinitionError, InputError, NotFoundError, suggestion
from fulmen.jobs.release.loader import Definitions, FeatureDefinition
from fulmen.jobs.release.report import LockReport
from fulmen.planner.config import load_config
from fulmen.planner.references import is_glob, matching, split_reference
from fulmen.platform.registry.records import LOCK_FILE, ChangeNeeds, ItemKind, Version
from fulmen.platform.registry.registry import RegistryReader
from fulmen.platform.source import ModelSpec

_FORMAT = 1
_RESTORE = "Restore it from git, or delete it and run `fulmen lock` on the registry whose versions the pins mean."


def columns_of(
    spec: ModelSpec, known: Collection[str], broken: Collection[str], training_labels: Collection[str]
) -> list[str] | str:
    """A model's columns, or why it has none. `known` features are live or queued, and `broken` were rejected."""
    names = sorted(name for name in known if name not in training_labels)
    references: list[str] = []
    for pattern in spec.features:
        name, pin = split_reference(pattern)
        # A glob that froze without a feature that was meant for it would lack the column for ever.
        if missing := matching(name, sorted(broken)) if pin is None else None:
            return f"it lists {missing[0]}, which is rejected."
        if name in training_labels:
            return f'it lists "{name}", which is a label. A model is served, and a label cannot be.'
        if is_glob(pattern):
            if not (matches := matching(pattern, names)):
                return f'no feature that is live or in this release matches "{pattern}".'
            references += matches
        elif pin is None and name not in known:
            return f'it lists "{name}", which is neither live nor in this release.{suggestion(name, names)}'
        else:
            references.append(pattern)
    return list(dict.fromkeys(references))


def with_columns(
    registry: RegistryReader, model: str, output_id: str | None, needs: ChangeNeeds, versions: Sequence[Version]
) -> list[Version]:
    """A model's versions, in which one with the same declaration and other columns no longer equals it."""

    def outputs(configs: Sequence[str]) -> list[str] | None:
        with suppress(ValueError, KeyError, TypeError):
            return [orjson.loads(config)["output"] for config in configs]
        return None

    def differs(version: Version) -> bool:
        stored = registry.model_needs(model, version.number)
        return stored.columns != needs.columns or bool(needs.pinned and outputs(stored.pinned) != outputs(needs.pinned))

    return [
        version._replace(output_id="", digest="") if version.output_id == output_id and differs(version) else version
        for version in versions
    ]


class _LockedModel(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    #: As declared when it was locked.
    features: list[str]
    columns: list[str]


class _LockFile(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    format: int = _FORMAT
    models: dict[str, _LockedModel]
    #: Configs, by references such as "ctr@3".
    pinned: dict[str, dict[str, Any]]

    def config(self, reference: str) -> str:
        """Raises ConfigError unless it has a sound one."""
        if reference not in self.pinned:
            raise ConfigError("it has no config")
        config = load_config(orjson.dumps(self.pinned[reference]))
        if config.name != split_reference(reference)[0] or config.is_label:
            raise ConfigError("the config is not that of this feature")
        return config.to_json()


def _read(root: Path) -> _LockFile | None:
    try:
        document = orjson.loads((root / LOCK_FILE).read_text(encoding="utf-8-sig"))
        if isinstance(document, dict) and document.get("format") != _FORMAT:
            raise ConfigError(
                f"{LOCK_FILE} has format {document.get('format')!r:.20}, and this Fulmen reads format {_FORMAT}: "
                "upgrade it."
            )
        return _LockFile.model_validate(document)
    except FileNotFoundError:
        return None
    except ValidationError as error:
        fault = error.errors()[0]
        raise ConfigError(f"{LOCK_FILE} is damaged at {list(fault['loc'])}: {fault['msg']}. {_RESTORE}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{LOCK_FILE} cannot be read: {error}. {_RESTORE}") from None


def locked_columns(root: Path, specs: Sequence[ModelSpec]) -> dict[str, ChangeNeeds | str]:
    """By model: its columns and pinned configs, or why the lock file does not give them. Empty if there is no file.

    A model that lists only names is left out, since it is the same everywhere.
    """
    specs = [spec for spec in specs if any(is_glob(pattern) or "@" in pattern for pattern in spec.features)]
    try:
        lock = _read(root) if specs else None
    except ConfigError as error:
        return {spec.name: str(error) for spec in specs}
    return {spec.name: _locked(lock, spec) for spec in specs} if lock else {}


def _locked(lock: _LockFile, spec: ModelSpec) -> ChangeNeeds | str:
    entry = lock.models.get(spec.name)
    if entry is None or entry.features != spec.features:
        state = "does not have it" if entry is None else "has it with another list of features"
        return f"{LOCK_FILE} {state}. Run `fulmen lock`, and commit the file."
    if not _fits(spec, entry.columns):
        return f"its columns in {LOCK_FILE} are not those that it lists. Run `fulmen lock`, and commit the file."
    configs = []
    for reference in (column for column in entry.columns if "@" in column):
        try:
            configs.append(lock.config(reference))
        except ConfigError as error:
            return f"{reference} is damaged in {LOCK_FILE}: {error}. {_RESTORE}"
    return ChangeNeeds(columns=tuple(entry.columns), pinned=tuple(configs))


def _fits(spec: ModelSpec, columns: Sequence[str]) -> bool:
    names = {column for column in columns if "@" not in column and column.isprintable() and not is_glob(column)}
    return columns_of(spec, names, (), ()) == list(columns)


def write_lock(root: Path, definitions: Definitions, registry: RegistryReader, expand: Collection[str]) -> LockReport:
    """Keeps what the file has wherever that still fits, so that the registry it is run on changes nothing there."""
    if faults := [*definitions.failures.values(), *filter(None, (declared.fault for declared in definitions.features))]:
        raise DefinitionError(f"Nothing was locked, since a definition does not load: {faults[0]}")
    declared: dict[str, FeatureDefinition] = {}
    for definition in definitions.features:
        if (first := declared.setdefault(definition.name, definition)).digest != definition.digest:
            raise DefinitionError(first.reason(f"it is declared again, differently, at {definition.place}."))
    models = {name: model for name, model in sorted(declared.items()) if model.kind == ItemKind.MODEL}
    if unknown := next((name for name in expand if name not in models), None):
        raise NotFoundError(f'No file declares a model "{unknown}".{suggestion(unknown, models)}')

    old = _read(root)
    features = {name: feature for name, feature in declared.items() if feature.kind == ItemKind.FEATURE}
    sources = {definition.source.name for definition in definitions.sources}
    locker = _Locker(old or _LockFile(models={}, pinned={}), registry, features, sources)
    new = _LockFile(models={}, pinned={})
    for name, model in models.items():
        try:
            locker.add(new, ModelSpec.from_json(model.config), expand=name in expand)
        except ConfigError as error:
            raise DefinitionError(f"Nothing was locked: {model.reason(str(error))}") from None
    if new != old:
        # This imports Arrow, which a release has no other use for.
        from fulmen.platform.runtime.fs import atomic_write

        text = orjson.dumps(new.model_dump(), option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS)
        try:
            with atomic_write(root / LOCK_FILE) as file:
                file.write(text + b"\n")
        except OSError as error:
            raise InputError(f"{root / LOCK_FILE} cannot be written: {error.strerror}.") from None
    before = old.models if old else {}
    changed = [name for name in sorted({*before, *models}) if before.get(name) != new.models.get(name)]
    return LockReport(str(root / LOCK_FILE), {name: entry.columns for name, entry in new.models.items()}, changed)


@dataclass
class _Locker:
    """Takes each thing from the old lock file, or else from the registry, or else from the definitions."""

    old: _LockFile
    registry: RegistryReader
    features: Mapping[str, FeatureDefinition]
    sources: Collection[str]

    def add(self, lock: _LockFile, spec: ModelSpec, *, expand: bool) -> None:
        number = self.registry.live_versions(ItemKind.MODEL, [spec.name]).get(spec.name)
        live = self.registry.model_needs(spec.name, number) if number else ChangeNeeds()
        columns = self._expanded(spec)
        kept: Sequence[str] = ()
        if (entry := self.old.models.get(spec.name)) is not None:
            kept = entry.columns if entry.features == spec.features else ()
        elif number:
            released = ModelSpec.from_json(self.registry.configs({spec.name: number})[spec.name])
            kept = live.columns if released.features == spec.features else ()
        if not expand and set(kept) <= set(columns) and _fits(spec, kept):
            columns = list(kept)
        lock.models[spec.name] = _LockedModel(features=spec.features, columns=columns)
        for reference in (column for column in columns if "@" in column and column not in lock.pinned):
            config = self._pinned(reference, live.pins)
            for index in load_config(config).needs().lookups:
                if index.source not in self.sources:
                    raise ConfigError(f"{reference} reads the source {index.source}, which no file declares.")
            lock.pinned[reference] = orjson.loads(config)

    def _expanded(self, spec: ModelSpec) -> list[str]:
        """Over the declared features alone, since another registry may have no others."""
        followed = [pattern for pattern in spec.features if "@" not in pattern]
        listed = set()
        for pattern in followed:
            if not (matches := matching(pattern, self.features)):
                raise ConfigError(f'no file declares a feature "{pattern}".{suggestion(pattern, self.features)}')
            listed.update(matches)
        labels = {name for name in listed if orjson.loads(self.features[name].config).get("label")}
        if isinstance(columns := columns_of(spec, listed, (), labels), str):
            raise ConfigError(columns)
        return columns

    def _pinned(self, reference: str, served: Mapping[str, str]) -> str:
        if reference in self.old.pinned:
            try:
                return self.old.config(reference)
            except ConfigError as error:
                raise ConfigError(f"{reference} is damaged in {LOCK_FILE}: {error}. {_RESTORE}") from None
        if reference in served:
            return served[reference]
        name, pin = split_reference(reference)
        versions = self.registry.versions([name]).get(name, [])
        coming = self.features.get(name)
        if pin and pin <= len(versions) and versions[0].kind == ItemKind.FEATURE:
            config = self.registry.configs({name: pin})[name]
        elif coming and pin == len(versions) + 1 and not any(v.live and v.digest == coming.digest for v in versions):
            config = coming.config
        else:
            raise ConfigError(f"it lists {reference}, and this registry has no such version. Lock on one that does.")
        if load_config(config).is_label:
            raise ConfigError(f'it lists "{name}", which is a label. A model is served, and a label cannot be.')
        return config
