"""The command line. A command imports what it needs when it runs, so that `fulmen --help` stays quick."""

import atexit
import gc
import io
import logging
import os
import sys
import threading

from fulmen.errors import FulmenError
from fulmen.masking import MaskingFormatter
from fulmen.operators import before_first_compilation

#: For this long a command mostly imports, which makes objects that all stay. Collections would only walk them in vain.
_IMPORT_SECONDS = 2


def main() -> None:
    if "fulmen.cli.app" not in sys.modules:
        gc.disable()
        resuming = threading.Timer(_IMPORT_SECONDS, gc.enable)
        resuming.daemon = True
        resuming.start()
    # NumPy's idle threads then spin for 2**20 cycles, and not for a tenth of a second as soon as it is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Pydantic would otherwise read the metadata of every installed package, in search of plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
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
