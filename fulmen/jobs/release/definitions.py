"""These now live in `fulmen.jobs.release.loader`."""

from fulmen.jobs.release.loader import (
    FOLDER,
    Definitions,
    FeatureDefinition,
    FieldDefinition,
    SourceDefinition,
    Target,
    definition_files,
    file_text,
    resolve_targets,
    split_targets,
)

__all__ = [
    "FOLDER",
    "Definitions",
    "FeatureDefinition",
    "FieldDefinition",
    "SourceDefinition",
    "Target",
    "definition_files",
    "file_text",
    "resolve_targets",
    "split_targets",
]
