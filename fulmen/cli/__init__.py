"""The command line. A command imports what it needs when it runs, so that `fulmen --help` stays quick."""

import atexit
import gc
import io
import logging
import sys

from fulmen.errors import FulmenError
from fulmen.masking import MaskingFormatter
from fulmen.operators import before_first_compilation


def main() -> None:
    # Python would otherwise walk every imported object several times on its way out, while the user waits.
    atexit.register(gc.freeze)
    from fulmen.cli.app import app

    before_first_compilation.append(_compile_alongside)
    # A name that the terminal's encoding lacks must not end a report half way.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if logging.lastResort is not None:
        logging.lastResort.setFormatter(MaskingFormatter())
    try:
        app(prog_name="fulmen")
    except FulmenError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


def _compile_alongside() -> None:
    from fulmen.cli.kernels import compile_alongside

    compile_alongside()
