"""Releasing: load the definitions, queue each change, judge it alone, and roll the good ones out."""
