"""A process that sees the queue through when no command waits and no server runs. It ends when the queue is empty.

Usage: `python -m fulmen.jobs.release.background`, with the settings as JSON on its standard input.
"""

import json
import subprocess
import sys
import threading

from fulmen.errors import StorageError
from fulmen.jobs.release.cluster.fleet import ServerFleet
from fulmen.jobs.release.commands import resume
from fulmen.jobs.release.lease import needs_a_runner
from fulmen.jobs.release.local_workers import LocalWorkers
from fulmen.platform.children import start_module
from fulmen.platform.settings import Settings
from fulmen.platform.stores import Stores

LOG_FILE = "queue.log"


def leave_to_background(stores: Stores, *, even_if_fresh: bool) -> None:
    """Starts one if something in the queue is unattended. A fresh submission is else left to its own command."""
    if not stores.registry.exists():
        return
    with stores.registry.read() as registry:
        if not (needs_a_runner(registry, grace=0) if even_if_fresh else needs_a_runner(registry)):
            return
    settings = stores.settings
    try:
        settings.data_dir.mkdir(parents=True, exist_ok=True)
        with (settings.data_dir / LOG_FILE).open("ab") as log:
            process = start_module(f"{__package__}.background", stdin=subprocess.PIPE, log=log)
        assert process.stdin is not None
        with process.stdin:
            process.stdin.write(settings.model_dump_json().encode())
    except OSError as error:
        raise StorageError(f"The changes are queued, but no process could be started for them: {error}") from None
    threading.Thread(target=process.wait, daemon=True).start()


def main() -> None:
    settings = Settings(**json.load(sys.stdin))
    resume(Stores(settings), ServerFleet(settings), LocalWorkers())


if __name__ == "__main__":
    main()
