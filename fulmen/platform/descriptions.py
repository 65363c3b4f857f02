"""The queue, the releases, and each feature and model, as plain data that JSON can hold."""

import json
import time
from collections.abc import Sequence
from typing import Any

from fulmen.errors import InputError, NotFoundError, suggestion
from fulmen.planner.references import split_reference
from fulmen.platform.models import ModelSpec
from fulmen.platform.queue_order import OpenQueue
from fulmen.platform.registry import Change, ItemKind, Reading, Registry, State, Version
from fulmen.platform.utc_text import epoch_text

_MOST_QUEUED_LISTED = 1_000
_RECENT = 20


def describe_releases(registry: Registry, most_listed: int = _MOST_QUEUED_LISTED) -> dict[str, Any]:
    """The committed release, the queue in its order, and what ended last."""
    with registry.read() as reading:
        queue = OpenQueue.read(reading, time.time())
        listed, waits = queue.in_order()[:most_listed], queue.waits()
        alive = reading.runners.alive()
        described = _describe_changes(reading, listed)
        for change, entry in zip(listed, described, strict=True):
            entry["models"] = list(queue.readers.get(change.name, ()))
            entry["waits_for"] = waits.get(change.id) if change.state == State.QUEUED else None
            entry["attended"] = queue.submissions[change.submission].owner in alive
        releases = reading.releases.latest(_RECENT)
        submissions = reading.queue.submissions(release.submission for release in releases)
        return {
            "release": reading.live_release(),
            "queued": len(queue.changes),
            "queue": described,
            "recent": _describe_changes(reading, reading.queue.last_finished(_RECENT)),
            "releases": [
                {
                    "release": release.number,
                    "state": release.state,
                    "changes": release.size,
                    "author": submissions[release.submission].author,
                    "at": epoch_text(release.created_at),
                }
                for release in releases
            ],
        }


def describe_history(registry: Registry, name: str) -> dict[str, Any]:
    """Every version of a feature or model, and every change that was asked for, oldest first."""
    with registry.read() as reading:
        changes = reading.queue.changes_to([checked_name(name)])
        if not changes:
            raise unknown_name(reading, name)
        return _history(reading, name, reading.versions([name]).get(name, []), changes)


def describe_feature(registry: Registry, reference: str) -> dict[str, Any]:
    """The live version of a feature, or `name@3`, with its history."""
    with registry.read() as reading:
        name, version, history = _find(reading, ItemKind.FEATURE, reference)
        try:
            config = json.loads(reading.configs({name: version.number})[name])
        except ValueError:
            config = {}
        return history | {
            "version": version.number,
            "type": version.type,
            **{key: config.get(key) for key in ("description", "owner", "tags")},
            "models": reading.readers([name], pinned_too=True).get(name, []),
        }


def describe_model(registry: Registry, reference: str) -> dict[str, Any]:
    """The live version of a model, or `name@4`, with its columns and history."""
    with registry.read() as reading:
        name, version, history = _find(reading, ItemKind.MODEL, reference)
        spec = ModelSpec.from_json(reading.configs({name: version.number})[name])
        own = reading.model_columns(name, version.number)
        features = reading.versions({column.feature for column in own})
        columns = []
        for column_label, feature, pin in own:
            read = next(one for one in features[feature] if (one.live if pin is None else one.number == pin))
            pinned = pin is not None
            columns.append({"name": column_label, "type": read.type, "version": read.number, "pinned": pinned})
        return history | {
            "version": version.number,
            "features": [column.reference for column in own],
            "columns": columns,
            "declared": spec.features,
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


def unknown_name(registry: Reading, name: str) -> NotFoundError:
    return NotFoundError(f'No feature or model "{name}" was ever released.{suggestion(name, registry.names())}')


def _find(registry: Reading, kind: ItemKind, reference: str) -> tuple[str, Version, dict[str, Any]]:
    name, pin = split_reference(checked_name(reference))
    versions = [version for version in registry.versions([name]).get(name, []) if version.kind == kind]
    found = next((version for version in versions if (version.live if pin is None else version.number == pin)), None)
    if found is None:
        hint = f" Its last version is {name}@{versions[-1].number}." if versions else ""
        raise NotFoundError(
            f'There is no live {kind} "{reference}".{hint or suggestion(name, registry.live_versions(kind))}'
        )
    return name, found, _history(registry, name, versions, registry.queue.changes_to([name]))


def _history(registry: Reading, name: str, versions: Sequence[Version], changes: Sequence[Change]) -> dict[str, Any]:
    return {
        "name": name,
        "kind": versions[0].kind if versions else changes[-1].kind,
        "live": next((version.number for version in versions if version.live), None),
        "versions": [
            {"version": one.number, "live": one.live, "release": one.release, "type": one.type, "place": str(one.place)}
            for one in versions
        ],
        "changes": _describe_changes(registry, changes),
    }


def _describe_changes(registry: Reading, changes: Sequence[Change]) -> list[dict[str, Any]]:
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
            "cost": change.cost,
            "queued_at": epoch_text(submission.created_at),
            "started_at": epoch_text(change.started_at),
            "ready_at": epoch_text(change.ready_at),
            "finished_at": epoch_text(change.finished_at),
        }
        for change in changes
    ]
