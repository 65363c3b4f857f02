"""Releasing: load the definitions, judge each feature alone, and make the good ones live."""
