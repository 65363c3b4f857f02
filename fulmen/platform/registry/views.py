"""What is derived from the registry: the queue's order, who reads a source, and reports as plain data."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import orjson

from fulmen.errors import ConfigError, InputError, NotFoundError, suggestion
from fulmen.operators.joins import lags_of
from fulmen.operators.node import Node, in_order
from fulmen.operators.streams import ALL_HISTORY, parts_of
from fulmen.operators.types import DType, epoch_text, spell_duration
from fulmen.planner.config import Config, ConfigLoader, columns_read
from fulmen.planner.references import split_reference
from fulmen.platform.registry.diffs import VersionOutline, diff_of, stored_outline
from fulmen.platform.registry.records import Action, Change, ChangeState, GitRevision, ItemKind, Submission, Version
from fulmen.platform.registry.registry import Registry, RegistryReader
from fulmen.platform.registry.replicas import ReplicaState
from fulmen.platform.source import ModelSpec, Source

#: A change gains one point of priority each time that it has waited this long, so that nothing starves.
AGEING_SECONDS = 60
_MAX_QUEUED_LISTED = 1_000
#: How many ended changes, and how many releases, `status` shows.
RECENT = 20
#: Of how many versions, from the newest back, a history has the diff.
_MAX_DIFFS = 100


@dataclass(frozen=True)
class OpenQueue:
    """The open changes at one moment."""

    #: Oldest first.
    changes: Sequence[Change]
    submissions: Mapping[int, Submission]
    #: The live models that follow each feature.
    readers: Mapping[str, Sequence[str]]
    now: float

    @classmethod
    def read(cls, registry: RegistryReader, now: float) -> Self:
        changes = registry.queue.open_changes()
        submissions = registry.queue.submissions(change.submission for change in changes)
        return cls(changes, submissions, registry.readers({change.name for change in changes}), now)

    def priority(self, change: Change) -> int:
        submission = self.submissions[change.submission]
        return submission.priority + int(max(0, self.now - submission.created_at) // AGEING_SECONDS)

    def in_order(self) -> list[Change]:
        """Rollbacks, then priority, then more models waiting, then fewer models reading, then less cost."""
        waiting = Counter(feature for model in self._models() for feature in _features_of(model))

        def rank(change: Change) -> tuple[float, ...]:
            risk = len(self.readers.get(change.name, ())), change.cost
            return change.action != Action.ROLLBACK, -self.priority(change), -waiting[change.name], *risk, change.id

        return sorted(self.changes, key=rank)

    def waits(self) -> dict[int, str]:
        """The changes that cannot be judged yet, each with the name of one that it waits for."""
        by_name = self._by_name()
        # Changes to one name take turns, so that each is judged against what the one before left.
        waits = {
            later.id: name for name, turns in by_name.items() for later in turns[1:] if later.action == Action.RELEASE
        }

        awaited = self._awaited(by_name)
        group_of = {change.id: number for number, group in enumerate(change_groups(self.changes)) for change in group}
        for model in self._models():
            # It does not wait for the changes of its own group, but ships with them.
            own = group_of.get(model.id, -1)
            if first := next((change for change in awaited[model.id] if group_of.get(change.id) != own), None):
                waits[model.id] = first.name
        return {id: models[0] for id, models in self._going_first(awaited).items()} | waits

    def models_going_first(self) -> dict[int, list[str]]:
        """For each change, the models that drop or pin its feature before it is judged, and so do not check it."""
        return self._going_first(self._awaited(self._by_name()))

    def _by_name(self) -> dict[str, list[Change]]:
        by_name: dict[str, list[Change]] = defaultdict(list)
        for change in self.changes:
            by_name[change.name].append(change)
        return by_name

    def _awaited(self, by_name: Mapping[str, Sequence[Change]]) -> dict[int, list[Change]]:
        """A model goes after the features that came with it, or before it."""
        awaited = {}
        for model in self._models():
            needed = (change for name in _features_of(model) for change in by_name.get(name, ()))
            # A retirement comes last in its submission.
            needed = (
                change for change in needed if (change.submission, change.action) != (model.submission, Action.RETIRE)
            )
            pins = {split_reference(reference) for reference in model.reads.columns}
            awaited[model.id] = [
                change for change in needed if change.submission <= model.submission and _is_needed(change, pins)
            ]
        return awaited

    def _going_first(self, awaited: Mapping[int, Sequence[Change]]) -> dict[int, list[str]]:
        dropping: dict[int, list[Change]] = defaultdict(list)
        grouped = {change.id for group in change_groups(self.changes) for change in group}
        for model in self._models():
            followed = set(model.reads.columns)
            # If the model waits for a group or is in one, no change in a group may wait for the model.
            is_tied = not grouped.isdisjoint(change.id for change in (model, *awaited[model.id]))
            for change in self.changes:
                is_dropped = model.name in self.readers.get(change.name, ()) and change.name not in followed
                if is_dropped and change.submission == model.submission and not (is_tied and change.id in grouped):
                    dropping[change.id].append(model)
        # Without this, two models that swap features would wait for each other.
        stuck = {id for id, changes in awaited.items() if any(change.id in dropping for change in changes)}
        first = {id: [model.name for model in models if model.id not in stuck] for id, models in dropping.items()}
        return {id: names for id, names in first.items() if names}

    def _models(self) -> list[Change]:
        return [change for change in self.changes if change.kind == ItemKind.MODEL and change.action == Action.RELEASE]


def change_groups(changes: Sequence[Change]) -> list[list[Change]]:
    """The changes that go live together or not at all.

    New weights form a group with the changed features that they were trained on. So do all changes that give a field
    another type. Those take in the other groups of their submission, which might otherwise wait for each other.
    """
    retyping = {(change.submission, change.name) for change in changes if change.reads.retypes}
    groups = [{member for member in retyping if member[0] == id} for id in sorted({id for id, _ in retyping})]
    for model in changes:
        if model.kind == ItemKind.MODEL and model.reads.trained_on:
            members = {(model.submission, name) for name in (model.name, *model.reads.trained_on)}
            members |= {member for member in retyping if member[0] == model.submission}
            joined = members.union(*(group for group in groups if group & members))
            groups = [*(group for group in groups if not group & members), joined]
    return [[change for change in changes if (change.submission, change.name) in group] for group in groups]


def _features_of(model: Change) -> set[str]:
    return {split_reference(reference)[0] for reference in model.reads.columns}


def _is_needed(change: Change, pins: set[tuple[str, int | None]]) -> bool:
    """A pin needs the change only if it names a version that is yet to come."""
    if (change.name, None) in pins:
        return True
    return any(name == change.name and pin is not None and pin > (change.base or 0) for name, pin in pins)


class ServedLookup(NamedTuple):
    #: A live feature's name, or `name@3` for a version that a live model pins.
    feature: str
    lookup: Node
    #: How far back the feature reads through it, in microseconds.
    reach: int


def served_configs(registry: RegistryReader, without: Collection[str] = ()) -> dict[str, str]:
    """Those of the live features, and as `name@3` those that live models pin. `without` has features and models."""
    configs = {name: text for name, text in registry.live_configs().items() if name not in without}
    for model, version in registry.live_versions(ItemKind.MODEL).items():
        for _, feature, pin in () if model in without else registry.model_columns(model, version):
            if pin is not None:
                configs[f"{feature}@{pin}"] = registry.configs({feature: pin})[feature]
    return configs


def served_lookups(registry: RegistryReader, *, labels: bool = True) -> Iterator[ServedLookup]:
    loader = ConfigLoader()
    for feature, text in sorted(served_configs(registry).items()):
        for lookup, reach in lookups_in(loader, text, labels=labels):
            yield ServedLookup(feature, lookup, reach)


def lookups_in(loader: ConfigLoader, config: str, *, labels: bool = True) -> Iterator[tuple[Node, int]]:
    """With the reach of each use. A config that does not load is served by nobody, and has none."""
    with suppress(ConfigError):
        loaded = loader.load(config)[0]
        nodes = in_order([loaded.output] if labels or not loaded.is_label else [])
        lags = lags_of(nodes, unknown=0)
        for node in nodes:
            if node.type is not DType.EVENTS and node.inputs and node.inputs[0].type is DType.EVENTS:
                stream = parts_of(node.inputs[0])
                lag, is_table = lags.get(stream.lookup.id, 0), stream.lookup.params["kind"] == "table"
                yield stream.lookup, lag if lag and is_table else min(stream.oldest + lag, ALL_HISTORY)


def states_otherwise(lookup: Node, source: Source) -> str | None:
    """How a stored lookup disagrees with its source, if it does. `available_at` cannot: it is part of the config."""
    for option, now in (("time", source.time), ("id", source.id), ("updated_at", source.updated_at)):
        if (then := lookup.params.get(option)) != now:
            return f"defined when {source.name} had {option}={then!r}, and it now has {option}={now!r}"
    return None


def mistyped_column(config: Config, sources: Mapping[str, Source]) -> str | None:
    """How a version of a feature disagrees with the type that one of its columns has now, if it does."""
    for source, column, dtype in sorted(columns_read(in_order([config.output]))):
        if source in sources and (now := sources[source].columns.get(column, dtype)) != dtype:
            return f'reads "{column}" of {source} as {dtype}, and it is now {now}'
    return None


def mistyped_readers(registry: RegistryReader, source: Source, column: str) -> list[str]:
    """The served features that read a column with another type than the source gives it."""
    loader, readers = ConfigLoader(), []
    only = {source.name: replace(source, columns={column: source.input_columns[column]})}
    for feature, text in sorted(served_configs(registry).items()):
        with suppress(ConfigError):
            if mistyped_column(loader.load(text)[0], only):
                readers.append(feature)
    return readers


def passes_online_retention(source: Source, reach: int) -> str | None:
    """Why the online store cannot serve a window that reaches so far back, if it cannot."""
    # A table keeps the row that holds at each time, however old. Only `as_of` reaches back in it.
    is_current_row = source.kind == "table" and reach >= ALL_HISTORY
    if is_current_row or source.online_retention is None or reach <= source.online_retention:
        return None
    span = "all history" if reach >= ALL_HISTORY else spell_duration(reach)
    kept = spell_duration(source.online_retention)
    return f"reads {span} of {source.name}, whose online_retention is {kept}"


def reading_dropped(registry: RegistryReader, name: str, number: int) -> str | None:
    """Why a version of a feature cannot be served again, if a source that it read has been dropped since."""
    if not (dropped := registry.dropped_sources()):
        return None
    for version in registry.versions([name]).get(name, ()):
        if version.number == number and version.kind == ItemKind.FEATURE:
            for lookup, _ in lookups_in(ConfigLoader(), registry.configs({name: number})[name]):
                if version.release <= dropped.get(source := lookup.params["source"], -1):
                    return f"read the source {source}, which has been dropped since"
    return None


def touched_by(registry: RegistryReader, old: Source, new: Source) -> list[str]:
    """The served features whose values may change, or cease to be ready, when a source is redefined."""
    is_reread = old.meaning != new.meaning
    touched = (
        feature
        for feature, lookup, reach in served_lookups(registry)
        if lookup.params["source"] == old.name and (is_reread or (new.retention is not None and reach > new.retention))
    )
    cut_short = (
        feature
        for feature, lookup, reach in (served_lookups(registry, labels=False) if new.online_retention else ())
        if lookup.params["source"] == old.name and passes_online_retention(new, reach)
    )
    retyped = (
        feature for column in old.changed_types(new.columns) for feature in mistyped_readers(registry, new, column)
    )
    return sorted({*touched, *cut_short, *retyped})


def describe_releases(registry: Registry, limit: int = _MAX_QUEUED_LISTED) -> dict[str, Any]:
    """The committed release, the queue in its order, and what ended last."""
    with registry.read() as reading:
        queue = OpenQueue.read(reading, time.time())
        listed, waits = queue.in_order()[:limit], queue.waits()
        alive = reading.workers.alive()
        described = _describe_changes(reading, listed)
        for change, entry in zip(listed, described, strict=True):
            entry["models"] = list(queue.readers.get(change.name, ()))
            entry["waits_for"] = waits.get(change.id) if change.state == ChangeState.QUEUED else None
            entry["attended"] = queue.submissions[change.submission].owner in alive
        releases = reading.releases.latest(RECENT)
        submissions = reading.queue.submissions(release.submission for release in releases)
        return {
            "release": reading.live_release(),
            "queued": len(queue.changes),
            "queue": described,
            "recent": _describe_changes(reading, reading.queue.last_finished(RECENT)),
            "releases": [
                {
                    "release": release.number,
                    "state": release.state,
                    "reason": release.reason,
                    "changes": release.size,
                    "author": submissions[release.submission].author,
                    "at": epoch_text(release.created_at),
                }
                for release in releases
            ],
        }


def describe_finished(registry: Registry, count: int, skip: int, state: str, name_part: str) -> dict[str, Any]:
    """One page of the changes that have ended, newest first, and how many with such a name there are in each state."""
    with registry.read() as reading:
        changes = reading.queue.last_finished(count, skip=skip, state=state, name_part=name_part)
        names = {change.name for change in changes}
        live = reading.live_versions(ItemKind.FEATURE, names) | reading.live_versions(ItemKind.MODEL, names)
        return {
            "counts": reading.queue.count_finished(name_part),
            "changes": [entry | {"live": live.get(entry["name"])} for entry in _describe_changes(reading, changes)],
        }


def live_replicas(registry: Registry) -> list[ReplicaState]:
    """As each last reported, sorted by name."""
    with registry.read() as reading:
        return reading.replicas.alive()


def describe_history(registry: Registry, name: str) -> dict[str, Any]:
    """Every version of a feature or model, and every change that was asked for, oldest first.

    A definition file has a history too, of the times that it was rejected. They also show for what is live from it.
    """
    with registry.read() as reading:
        changes = reading.queue.changes_to([checked_name(name)])
        versions = reading.versions([name]).get(name, [])
        if not (changes or versions):
            raise unknown_name(reading, name)
        of_its_file = reading.queue.changes_to(version.place.file for version in versions if version.live)
        changes += [change for change in of_its_file if change.id > changes[0].id]
        history = _history(reading, name, versions, sorted(changes, key=lambda change: change.id))
        diffs = version_diffs(reading, name, versions[-_MAX_DIFFS:])
        return history | {"versions": [entry | {"diff": diffs.get(entry["version"])} for entry in history["versions"]]}


def version_diffs(registry: RegistryReader, name: str, versions: Sequence[Version]) -> dict[int, str]:
    """By number: how each differs from the version that it replaced, or from nothing."""
    replaced = {move.release: move.old_version for move in registry.releases.moves_to([name]).get(name, ())}

    @cache
    def outline(number: int | None) -> VersionOutline:
        return VersionOutline() if number is None else stored_outline(registry, name, versions[0].kind, number)

    return {
        version.number: diff_of(outline(replaced.get(version.release)), outline(version.number)) for version in versions
    }


def list_features(registry: Registry) -> list[dict[str, Any]]:
    """The live features and labels, sorted by name."""
    with registry.read() as reading:
        configs = reading.live_configs()
        readers = reading.readers(configs, pinned_too=True)
        return [
            entry | _about(configs[entry["name"]]) | {"models": readers.get(entry["name"], [])}
            for entry in _list_live(reading, ItemKind.FEATURE)
        ]


def list_models(registry: Registry) -> list[dict[str, Any]]:
    """The live models, sorted by name."""
    with registry.read() as reading:
        entries = _list_live(reading, ItemKind.MODEL)
        for entry in entries:
            del entry["type"]
            entry["columns"] = [column.reference for column in reading.model_columns(entry["name"], entry["version"])]
        return entries


def _list_live(registry: RegistryReader, kind: ItemKind) -> list[dict[str, Any]]:
    numbers = registry.live_versions(kind)
    live = {name: versions[numbers[name] - 1] for name, versions in sorted(registry.versions(numbers).items())}
    revisions = registry.releases.revisions(version.release for version in live.values())
    return [{"name": name} | _describe_version(version, revisions) for name, version in live.items()]


def _about(config: str) -> dict[str, Any]:
    try:
        document = orjson.loads(config)
    except ValueError:
        document = {}
    return {key: document.get(key) for key in ("description", "owner", "tags")}


def _describe_version(version: Version, revisions: Mapping[int, GitRevision | None]) -> dict[str, Any]:
    described = {"version": version.number, "release": version.release, "type": version.type}
    return described | {"place": str(version.place)} | _describe_revision(revisions[version.release])


def _describe_revision(revision: GitRevision | None) -> dict[str, Any]:
    return {"commit": revision and revision.commit, "dirty": bool(revision and (revision.edits or revision.weights))}


def describe_feature(registry: Registry, reference: str) -> dict[str, Any]:
    """The live version of a feature, or `name@3`, with its history."""
    with registry.read() as reading:
        name, version, history = _find(reading, ItemKind.FEATURE, reference)
        return history | {
            "version": version.number,
            "type": version.type,
            **_about(reading.configs({name: version.number})[name]),
            "models": reading.readers([name], pinned_too=True).get(name, []),
        }


def describe_model(registry: Registry, reference: str) -> dict[str, Any]:
    """The live version of a model, or `name@4`, with its columns and history."""
    with registry.read() as reading:
        name, version, history = _find(reading, ItemKind.MODEL, reference)
        spec = ModelSpec.from_json(reading.configs({name: version.number})[name])
        listed = reading.model_columns(name, version.number)
        features = reading.versions({column.feature for column in listed})
        columns = []
        for column_label, feature, pin in listed:
            read = next(
                stored for stored in features[feature] if (stored.live if pin is None else stored.number == pin)
            )
            pinned = pin is not None
            columns.append({"name": column_label, "type": read.type, "version": read.number, "pinned": pinned})
        sha256 = spec.onnx_sha256
        return history | {
            "version": version.number,
            "features": [column.reference for column in listed],
            "columns": columns,
            "declared": spec.features,
            "onnx": sha256 and {"file": spec.onnx, "sha256": sha256, "bytes": reading.model_files.size(sha256)},
            "holdout": spec.holdout,
            "time": spec.time,
            "check": spec.check is not None,
            "max_null_change": spec.max_null_change,
            "max_shift": spec.max_shift,
        }


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable()):
        raise InputError(f"A feature or model is given by its name, not by {name!r}.")
    return name


def registered_source(sources: Mapping[str, Source], name: object) -> Source:
    if not isinstance(name, str):
        raise InputError(f"A source is given by its name, as text, not by a {type(name).__name__}.")
    if name not in sources:
        hint = suggestion(name, sources)
        raise NotFoundError(f'No source "{name}" is registered.{hint} `fulmen release` registers a new one.')
    return sources[name]


def unknown_name(registry: RegistryReader, name: str) -> NotFoundError:
    return NotFoundError(f'No feature or model "{name}" was ever released.{suggestion(name, registry.names())}')


def _find(registry: RegistryReader, kind: ItemKind, reference: str) -> tuple[str, Version, dict[str, Any]]:
    name, pin = split_reference(checked_name(reference))
    versions = [version for version in registry.versions([name]).get(name, []) if version.kind == kind]
    found = next((version for version in versions if (version.live if pin is None else version.number == pin)), None)
    if found is None:
        hint = f" Its last version is {name}@{versions[-1].number}." if versions else ""
        raise NotFoundError(
            f'There is no live {kind} "{reference}".{hint or suggestion(name, registry.live_versions(kind))}'
        )
    return name, found, _history(registry, name, versions, registry.queue.changes_to([name]))


def _history(
    registry: RegistryReader, name: str, versions: Sequence[Version], changes: Sequence[Change]
) -> dict[str, Any]:
    revisions = registry.releases.revisions(version.release for version in versions)
    return {
        "name": name,
        "kind": versions[0].kind if versions else changes[-1].kind,
        "live": next((version.number for version in versions if version.live), None),
        "versions": [_describe_version(version, revisions) | {"live": version.live} for version in versions],
        "changes": _describe_changes(registry, changes),
    }


def _describe_changes(registry: RegistryReader, changes: Sequence[Change]) -> list[dict[str, Any]]:
    submissions = registry.queue.submissions(change.submission for change in changes)
    return [
        {
            **{key: getattr(change, key) for key in ("id", "name", "kind", "action", "state", "reason", "accepted")},
            "version": change.version,
            "release": change.release,
            "author": (submission := submissions[change.submission]).author,
            "priority": submission.priority,
            "force": submission.force,
            "accept": submission.accept,
            "sync": submission.sync,
            **_describe_revision(submission.revision),
            "cost": change.cost,
            "queued_at": epoch_text(submission.created_at),
            "started_at": epoch_text(change.started_at),
            "ready_at": epoch_text(change.ready_at),
            "finished_at": epoch_text(change.finished_at),
        }
        for change in changes
    ]
