"""The process that stores a replica's batches. It gets the settings, and then answers each group until it is let go."""

import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

import pyarrow as pa

from fulmen.platform.children import connection_to_parent
from fulmen.platform.maintenance import keep_level
from fulmen.platform.stores import Stores
from fulmen.serve.monitoring.logs import start_logging
from fulmen.serve.rows.storing import store_batches

# Not the lowest, since it holds locks that other writers wait for.
_NICENESS = 5


def _main(replica: Connection) -> None:
    # Serving comes first.
    os.nice(_NICENESS)
    pa.set_cpu_count(1)
    settings, name = replica.recv()
    start_logging(settings, name, to_file=False)
    stores = Stores(settings)
    threading.Thread(target=keep_level, args=(stores, threading.Event()), daemon=True).start()
    while True:
        replica.send(store_batches(stores, replica.recv()))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _main(connection_to_parent())
