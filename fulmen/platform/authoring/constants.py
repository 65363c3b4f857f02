"""These now live in `fulmen.platform.authoring.expression`."""

from fulmen.platform.authoring.expression import read_constant, read_count, read_duration, vector

__all__ = ["read_constant", "read_count", "read_duration", "vector"]
