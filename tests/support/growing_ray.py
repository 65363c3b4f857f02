"""A Ray on loopback with a dashboard and the real autoscaler, whose nodes are processes of this machine.

A supervised child is the head. Each node has one CPU.
"""

import json
import os
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fulmen.platform.runtime.network import LOOPBACK, free_address
from fulmen.platform.runtime.ray_access import local_environment
from fulmen.platform.runtime.supervisor import supervised
from fulmen.serve.server import fast_http_environment

HEAD = "f" * 51 + "00000"
_OBJECT_STORE_BYTES = 100 << 20
_COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


class GrowingRay:
    def __init__(self, head):
        self._head = head
        #: `variables` are those with which a command joins it.
        self._pid, self.address, self.dashboard, self.variables = head.receive()

    def workers(self):
        """The IDs of the worker nodes that are alive."""
        self._head.send("nodes")
        return self._head.receive() - {HEAD}

    def processes(self, word):
        """Those with that word in their command line."""
        found = []
        for process in psutil.Process(self._pid).parent().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill_node(self, node):
        """With all that runs on it, as when its machine is lost."""
        (raylet,) = [process for process in self.processes(f"--node_id={node}") if process.name() == "raylet"]
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def growing_ray(**variables):
    """Every node gets the variables."""
    with supervised(f"{__name__}:_main") as head:
        head.send(variables)
        yield GrowingRay(head)


def _autoscaler_config(address):
    node = {"resources": {"CPU": 1, "object_store_memory": _OBJECT_STORE_BYTES}, "node_config": {}}
    return {
        "cluster_name": "test",
        "max_workers": 1,
        "idle_timeout_minutes": 0.05,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": HEAD,
            "gcs_address": address,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": node | {"max_workers": 0},
            "worker": node | {"min_workers": 0, "max_workers": 1},
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in _COMMANDS},
    }


def _main(test, folder):
    for name in [name for name in os.environ if name.startswith(("RAY_", "FULMEN_"))]:
        del os.environ[name]
    # Bound and not listening. Should Ray report its usage after all, this is where it would try.
    closed = socket.socket()
    closed.bind((LOOPBACK, 0))
    local = local_environment(folder) | {"RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:{closed.getsockname()[1]}"}
    os.environ.update(local | fast_http_environment(folder, receive_timeout=10) | test.receive())
    os.environ.update(
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        RAY_CLOUD_INSTANCE_ID=HEAD,
        AUTOSCALER_UPDATE_INTERVAL_S="2",
        AUTOSCALER_METRIC_PORT=str(free_address()[1]),
        DASHBOARD_METRIC_PORT=str(free_address()[1]),
        RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="60",
        RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S="1",
        # These only make the tests quicker and cheaper.
        RAY_SERVE_CONTROL_LOOP_INTERVAL_S="0.4",
        RAY_health_check_period_ms="500",
        RAY_enable_metrics_collection="0",
    )
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    port, dashboard_port = free_address()[1], free_address()[1]
    config = folder / "autoscaler.yaml"
    config.write_text(json.dumps(_autoscaler_config(f"{LOOPBACK}:{port}")))
    # Not `ray start`, which takes fixed ports and reports usage even when told not to.
    parameters = RayParams(
        node_ip_address=LOOPBACK,
        gcs_server_port=port,
        num_cpus=1,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=True,
        dashboard_host=LOOPBACK,
        dashboard_port=dashboard_port,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
        autoscaling_config=str(config),
        temp_dir=str(folder),
        env_vars={"RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD},
    )
    head = Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False, ray_init_cluster=True)
    for_commands = {name: value for name, value in local.items() if name.startswith("RAY_")}
    test.send((os.getpid(), head.gcs_address, f"http://{LOOPBACK}:{dashboard_port}", for_commands))
    while test.receive():
        nodes = head.get_gcs_client().get_all_node_info().values()
        test.send({node.node_id.hex() for node in nodes if node.state == node.ALIVE})
