"""A Ray cluster of several nodes on this machine: loopback only, with a token, and quiet.

    with start_cluster(jobs=True) as cluster:
        node = cluster.add_node(num_cpus=2)
        ...  # cluster.address, cluster.jobs_url, cluster.token
        cluster.kill_node(node)

Within the block, `os.environ` holds what a driver needs, in this process or a child. This process
is disconnected from any Ray on the way in and out, since it can have only one.
"""

import os
import secrets
import socket
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import ray
from ray import cluster_utils
from ray._private import ray_constants
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._private.node import Node

# A lost node is noticed in about three seconds, yet a busy machine's nodes are not taken for lost.
QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 5,
}


class Cluster:
    def __init__(self, token, jobs, head):
        self.token = token
        self._nodes = cluster_utils.Cluster()
        self.head = self.add_node(
            no_monitor=True,
            include_dashboard=jobs,
            dashboard_host="127.0.0.1",
            dashboard_port=_free_port(),
            _system_config=QUICK_HEALTH_CHECKS | {"enable_metrics_collection": False},
            **head,
        )
        self.address = self._nodes.address
        self.jobs_url = f"http://{self.head.webui_url}" if jobs else None

    def add_node(self, **options):
        """Takes `num_cpus` (default 1), `num_gpus`, `resources`, ...; the node has `.node_id`."""
        return self._nodes.add_node(dashboard_agent_listen_port=0, **options)

    def kill_node(self, node):
        """End all of its processes at once, as a power cut would."""
        started = [process.pid for _, process in node.live_processes()]
        children = [it for pid in started for it in psutil.Process(pid).children(recursive=True)]
        self._nodes.remove_node(node, allow_graceful=False)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()

    def shutdown(self):
        for node in reversed(self._nodes.list_all_nodes()):
            self.kill_node(node)
        self._nodes.shutdown()


@contextmanager
def start_cluster(*, jobs=False, **head):
    """Start a head with these options, as for `add_node`, and the Jobs server if asked."""
    ray.shutdown()
    token = secrets.token_hex(32)
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        home = stack.enter_context(folder)
        # Without this file, the dashboard asks the clouds' metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        stack.callback(reset_auth_token_state)
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,  # Keeps the cluster's address from a bare `ray.init()` elsewhere.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # Even when off, Ray reports that it is off.
        }
        stack.enter_context(mock.patch.dict(os.environ, variables))
        settings = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
        stack.enter_context(mock.patch.multiple(ray_constants, **settings))
        if not jobs:
            stack.enter_context(mock.patch.object(Node, "start_api_server"))
        cluster = Cluster(token, jobs, head)
        stack.callback(cluster.shutdown)
        stack.callback(ray.shutdown)
        yield cluster


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
