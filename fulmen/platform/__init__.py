"""Authoring, settings, the stores, and the engine that joins a plan to them."""
