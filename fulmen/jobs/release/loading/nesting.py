"""Keeping a definition file from starting the very work that runs it, over and over."""

import sys

from fulmen.errors import DefinitionError
from fulmen.jobs.release.loading.files import FOLDER


def refuse_nesting() -> None:
    if any(argument.startswith("fulmen.jobs.release.") and argument.endswith(".child") for argument in sys.orig_argv):
        raise DefinitionError(f"a definition file cannot ingest, check or release. Move that code out of {FOLDER}/.")
