"""A `ray.cluster_utils.Cluster` of two nodes with one CPU each, on loopback.

A supervised child is connected to that cluster, and calls the functions that a test sends it.
"""

import os
import socket
import traceback
from contextlib import contextmanager

from fulmen.platform.runtime.network import LOOPBACK
from fulmen.platform.runtime.ray_access import local_environment
from fulmen.platform.runtime.supervisor import supervised

_NODE = {"num_cpus": 1, "node_ip_address": LOOPBACK, "dashboard_agent_listen_port": 0, "include_log_monitor": False}


class TwoNodes:
    def __init__(self, driver):
        self._driver = driver

    def call(self, function, *arguments):
        """`function(cluster, *arguments)`, in the process that is connected."""
        self._driver.send((function, arguments))
        value, failure = self._driver.receive()
        assert failure is None, failure
        return value


@contextmanager
def two_nodes():
    with supervised(f"{__name__}:_main") as driver:
        yield TwoNodes(driver)


def _main(test, folder):
    for name in [name for name in os.environ if name.startswith(("RAY_", "FULMEN_"))]:
        del os.environ[name]
    # Such a cluster reports its usage even when told not to. It gets a port of ours that takes no connection.
    closed = socket.socket()
    closed.bind((LOOPBACK, 0))
    os.environ.update(
        local_environment(folder),
        RAY_USAGE_STATS_REPORT_URL=f"http://{LOOPBACK}:{closed.getsockname()[1]}",
        # These only make the tests cheaper.
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        RAY_enable_metrics_collection="0",
    )
    import ray
    from ray.cluster_utils import Cluster

    head = {"include_dashboard": False, "no_monitor": True}
    cluster = Cluster(initialize_head=True, head_node_args=_NODE | head)
    cluster.add_node(**_NODE)
    ray.init(address=cluster.address, log_to_driver=False)
    while True:
        try:
            function, arguments = test.receive()
        except EOFError:
            # The supervisor ends the nodes, sooner than Ray's own hooks would.
            os._exit(0)
        try:
            test.send((function(cluster, *arguments), None))
        except Exception:
            test.send((None, traceback.format_exc()))
