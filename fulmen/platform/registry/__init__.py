"""The registry: every version of every feature and source, the releases, and which one is live."""

from fulmen.platform.registry.database import Registry
from fulmen.platform.registry.records import NewVersion, Place, RequestField, Version
from fulmen.platform.registry.transactions import Reading, Writing

__all__ = ["NewVersion", "Place", "Reading", "Registry", "RequestField", "Version", "Writing"]
