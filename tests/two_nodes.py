"""A `ray.cluster_utils.Cluster` of two nodes with one CPU each, on loopback.

Run as a module under a keeper, it is connected to that cluster, and calls the functions that a test sends it.
"""

import os
import sys
import traceback
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from fulmen.platform.local_ray import local_environment
from fulmen.platform.local_ray_keeper import kept
from fulmen.serve.ports import LOOPBACK, free_address

_NODE = {"num_cpus": 1, "object_store_memory": 100 << 20}


class TwoNodes:
    def __init__(self, driver):
        self._driver = driver
        #: `variables` are those with which a command joins it.
        self.address, self.dashboard, self.variables = driver.recv()

    def call(self, function, *arguments):
        """`function(cluster, *arguments)`, in the process that is connected."""
        self._driver.send((function, arguments))
        value, failure = self._driver.recv()
        assert failure is None, failure
        return value


@contextmanager
def two_nodes():
    with kept(__name__) as driver:
        yield TwoNodes(driver)


def _main(test, folder):
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(variables := local_environment(folder))
    # The Jobs API runs `python`.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    import ray
    from ray.cluster_utils import Cluster

    port = free_address(LOOPBACK, 0)[1]
    head = {
        "include_dashboard": True,
        "dashboard_port": port,
        "dashboard_agent_listen_port": 0,
        "temp_dir": str(folder),
    }
    cluster = Cluster(initialize_head=True, head_node_args=_NODE | head)
    cluster.add_node(**_NODE, dashboard_agent_listen_port=0)
    ray.init(address=cluster.address, log_to_driver=False)
    test.send((cluster.address, f"http://{LOOPBACK}:{port}", variables))
    while True:
        function, arguments = test.recv()
        try:
            test.send((function(cluster, *arguments), None))
        except Exception:
            test.send((None, traceback.format_exc()))


if __name__ == "__main__":
    with suppress(EOFError):
        _main(Connection(int(sys.argv[1])), Path(sys.argv[2]))
    # The keeper ends the nodes, sooner than Ray's own hooks would.
    os._exit(0)
