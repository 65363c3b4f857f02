"""A driver that only starts a Ray, for `fulmen serve` to join. It answers each message with Serve's applications."""

import sys
from multiprocessing.connection import Connection
from pathlib import Path

from fulmen.platform.runtime.local_ray import start_local_ray

if __name__ == "__main__":
    test, folder = Connection(int(sys.argv[1])), Path(sys.argv[2])
    start_local_ray(folder)
    import ray
    from ray import serve

    test.send((ray.get_runtime_context().gcs_address, str(folder / "token")))
    while test.recv():
        test.send(list(serve.status().applications))
