"""Reads users' files and tables by their declared types, and loads them."""

from fulmen.platform.ingest.body import Body
from fulmen.platform.ingest.load import IngestReport, ingest
from fulmen.platform.ingest.options import ReadArguments, ReadOptions

__all__ = ["Body", "IngestReport", "ReadArguments", "ReadOptions", "ingest"]
