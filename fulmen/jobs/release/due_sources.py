"""Which of the declared sources a release registers, and when."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from fulmen.jobs.release.loading.files import file_text
from fulmen.jobs.release.redefinition import is_redefined
from fulmen.jobs.release.selection import Selection
from fulmen.jobs.release.sources import Settlement
from fulmen.platform.source import Source


class DueSources(NamedTuple):
    """What only failed features read is in none: a type is for ever, and a wrong one may be why they failed."""

    #: All that the changes read. Each is registered with the first of them to ship.
    with_changes: dict[str, Source]
    #: New or extended, and waiting for no change.
    at_once: dict[str, Source]
    #: Those among `at_once` that are forced to another meaning, as they are registered now.
    redefined: dict[str, Source]


def due_sources(
    settlements: Mapping[str, Settlement],
    registered: Mapping[str, Source],
    *,
    read_by_changes: set[str],
    read_as_live: set[str],
    unread: Collection[str],
) -> DueSources:
    """A source that no feature reads is registered too, since a server takes rows only for those that are."""
    settled = {name: settlement.source for name, settlement in settlements.items() if settlement.source}
    free = read_as_live | {name for name in unread if not settlements[name].disputes}
    # Stored rows cannot have two meanings, so a forced one comes first and the changes are judged under it.
    known = sorted((free | read_by_changes) & settled.keys() & registered.keys())
    redefined = {name: registered[name] for name in known if is_redefined(registered[name], settled[name])}
    due = sorted((free | redefined.keys()) & settled.keys())
    return DueSources(
        with_changes={name: settled[name] for name in sorted(read_by_changes)},
        at_once={name: settled[name] for name in due if settled[name] != registered.get(name)},
        redefined=redefined,
    )


def unread_sources(selection: Selection, root: Path) -> set[str]:
    """Of the selected files. One that a broken definition may read is left out: its types may be what is wrong."""
    definitions = selection.definitions
    unread = {one.source.name for one in definitions.sources if one.file in selection.files}
    unread -= {source.name for feature in definitions.features for source in feature.sources}
    if not unread:
        return unread
    broken = {*definitions.failures, *(feature.file for feature in definitions.features if feature.fault)}
    texts = [file_text(root, file) for file in broken]
    return {name for name in unread if not any(name in text for text in texts)}
