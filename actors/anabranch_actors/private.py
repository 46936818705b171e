"""A local Ray that only this process can use, and that leaves nothing behind.

Ray has no settings for most of this, so it rests on Ray's internals. That is why the version of
Ray is pinned, and why the tests inspect the real listeners, processes and files.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]  # Ray brings its own copy.
import ray
from ray._private import node, ray_constants, services, utils, worker
from ray._private.accelerators import tpu
from ray._private.authentication_test_utils import reset_auth_token_state

from anabranch_actors import janitor
from anabranch_actors.overrides import attributes, do_nothing, variables

# Ray puts about 75 characters after this folder's name, and a socket's path may have 103.
_TEMP_ROOT_LENGTH_MAX = 24

_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,  # With no dashboard, nothing reads metrics or events.
    "task_events_report_interval_ms": 0,
    "kill_worker_timeout_milliseconds": 1000,  # How long a frozen worker outlasts its dismissal.
}


class PrivateNode(node.Node):
    """A head node with no dashboard or monitors, whose processes a janitor ends."""

    def __init__(self, ray_params: Any, **options: Any) -> None:
        self.variables_at_start = frozenset(os.environ)
        root = tempfile.gettempdir()
        ray_params.temp_dir = tempfile.mkdtemp(
            prefix="ab-", dir=root if len(root) <= _TEMP_ROOT_LENGTH_MAX else "/tmp"
        )
        ray_params.no_monitor = True
        ray_params.include_log_monitor = False
        self._start_janitor(ray_params.temp_dir)
        try:
            with attributes(services, ConsolePopen=self._spawn):
                # Ray's own reaping would end it with the thread that happened to start it.
                super().__init__(ray_params, **options | {"spawn_reaper": False})
        except BaseException:
            self.kill_all_processes()
            raise

    def _start_janitor(self, folder: str) -> None:
        psutil_home = Path(psutil.__file__).parents[1]
        self._janitor = subprocess.Popen(
            [sys.executable, "-ISB", janitor.__file__, folder, psutil_home],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._janitor.stdin is not None
        self._lifeline = self._janitor.stdin
        os.register_at_fork(after_in_child=self._lifeline.close)  # A fork must not keep Ray up.

    def _spawn(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        # A session of its own is out of Ctrl-C's reach, and marks all of its descendants.
        options |= {"start_new_session": True, "preexec_fn": None, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(command, **options)
        self._lifeline.write(b"%d\n" % process.pid)
        return process

    def start_api_server(self, **options: Any) -> None:
        """Start no dashboard process: even when hidden, it queries cloud metadata addresses."""

    def kill_all_processes(self, *args: Any, **options: Any) -> None:
        """What `ray.shutdown` calls, whether we or the user ask for it."""
        if self._lifeline.closed:
            return
        self._lifeline.close()
        self._janitor.wait()
        for processes in getattr(self, "all_processes", {}).values():
            for started in processes:
                started.process.wait()
        reset_auth_token_state()  # Or a later `ray.init` would be handed this Ray's token.


@contextmanager
def private_settings() -> Iterator[dict[str, Any]]:
    """Within this, `ray.init` with the yielded options starts a private Ray."""
    with (
        variables(
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_ENABLE_K8S_TOKEN_AUTH=None,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_REDIS_ADDRESS=None,
            RAY_JOB_CONFIG_JSON_ENV_VAR=None,
        ),
        attributes(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        attributes(node, Node=PrivateNode),
        attributes(tpu, _get_tpu_metadata=do_nothing),
        # The node's agent then runs as under minimal Ray: no web server, and a quick start.
        attributes(utils, get_dashboard_dependency_error=ImportError),
        # The host replaces a dead worker and says what matters; Ray's own notices are noise.
        attributes(worker, listen_error_messages=do_nothing),
    ):
        reset_auth_token_state()
        yield {
            "address": "local",
            "include_dashboard": False,
            "log_to_driver": False,
            "_system_config": dict(_SYSTEM_CONFIG),
        }


def private_node() -> PrivateNode | None:
    """The private Ray that this process is connected to, if it is."""
    current = worker.global_worker.node
    return current if ray.is_initialized() and isinstance(current, PrivateNode) else None
