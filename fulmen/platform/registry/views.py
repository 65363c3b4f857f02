"""Reports on the registry as plain data, for the commands, the HTTP API and the console."""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import orjson

from fulmen.errors import InputError, NotFoundError, suggestion
from fulmen.operators.types import epoch_text
from fulmen.planner.references import split_reference
from fulmen.platform.registry.diffs import VersionOutline, diff_of, stored_outline
from fulmen.platform.registry.order import OpenQueue
from fulmen.platform.registry.records import Change, ChangeState, GitRevision, ItemKind, Version
from fulmen.platform.registry.registry import Registry, RegistryReader
from fulmen.platform.registry.replicas import ReplicaState
from fulmen.platform.source import ModelSpec, Source

_MAX_QUEUED_LISTED = 1_000
#: How many ended changes, and how many releases, `status` shows.
RECENT = 20
#: Of how many versions, from the newest back, a history has the diff.
_MAX_DIFFS = 100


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
