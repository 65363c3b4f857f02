"""Reads users' files and tables by their declared types, and loads them."""

from fulmen.platform.ingest.body import Body
from fulmen.platform.ingest.load import IngestReport, Progress, ingest
from fulmen.platform.ingest.options import ReadArguments, ReadOptions
from fulmen.platform.ingest.parts import Prepared, prepare
from fulmen.platform.ingest.untrusted_arrow import TooLargeError

__all__ = [
    "Body",
    "IngestReport",
    "Prepared",
    "Progress",
    "ReadArguments",
    "ReadOptions",
    "TooLargeError",
    "ingest",
    "prepare",
]
