"""Reads users' files and tables by their declared types, and loads them."""

from fulmen.platform.ingest.load import IngestReport, ingest

__all__ = ["IngestReport", "ingest"]
