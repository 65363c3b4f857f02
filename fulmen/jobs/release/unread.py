"""The sources that no feature reads yet. A release registers them too, since a server takes rows for no others."""

from pathlib import Path

from fulmen.jobs.release.loading.files import file_text
from fulmen.jobs.release.selection import Selection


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
