"""This process's one connection to Ray, which all of its hosts share."""

import importlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import ray
from ray._private import ray_constants, services, utils
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._private.worker import global_worker
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from anabranch_actors.errors import HostError
from anabranch_actors.overrides import attributes, do_nothing, variables
from anabranch_actors.private import private_node, private_settings

_REACH_SECONDS = 4
_USE_JOBS = "From outside a cluster, use `anabranch submit --address URL SCRIPT`."

_lock = threading.Lock()
_ours: "Connection | None" = None


class Connection:
    """The connection of this moment. Ask `alive` before using Ray from a long-lived object.

    After `ray.shutdown`, most of Ray's calls would start a new Ray, with none of our safeguards.
    """

    def __init__(self) -> None:
        self._node = global_worker.node

    def alive(self) -> bool:
        return global_worker.node is self._node


def connect(address: str | None) -> Connection:
    global _ours
    # Ray would import it at exit, which makes Python exit with 1 after Ctrl-C, and not by SIGINT.
    importlib.import_module("ray.dag")
    with _lock:
        if ray.util.client.ray.is_connected():  # type: ignore[no-untyped-call]
            raise HostError(f"Anabranch does not run over Ray Client. {_USE_JOBS}")
        if ray.is_initialized():
            _require_connected_to(address)
            return Connection()
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        if address == "local":
            _start_private()
        else:
            _join(address)
        _ours = Connection()
        return _ours


def disconnect() -> None:
    """End a connection that we made, sparing the pause that Ray's own exit handler takes."""
    if _ours is not None and _ours.alive():
        ray.shutdown()


def _require_connected_to(address: str | None) -> None:
    current = ray.get_runtime_context().gcs_address
    private = private_node() is not None
    if address == "local":
        agrees = private
    elif address == "auto":
        agrees = not private
    else:
        agrees = address is None or _resolve(address) == _resolve(current)
    if not agrees:
        raise HostError(
            f"cannot use address={address!r}: this process is already connected to "
            f"{'a private local Ray' if private else f'the Ray at {current}'}, and it can have "
            "only one. Leave `address` out to use that one, or call ray.shutdown() first."
        )


def _start_private() -> None:
    try:
        _init(private_settings())
    except Exception as error:
        raise HostError(
            f"cannot start a local Ray: {error}\nFix that, or run without Ray: address='inline'."
        ) from error


def _join(address: str) -> None:
    host, port = _resolve(address)
    try:
        socket.create_connection((host, port), _REACH_SECONDS).close()
        _greet_head(address)
        _init(_cluster_settings(address))
    except AuthenticationError as error:
        raise HostError(
            f"the token for the Ray cluster at {address} is missing or wrong. Set RAY_AUTH_TOKEN "
            "or RAY_AUTH_TOKEN_PATH to the cluster's token, or RAY_AUTH_MODE=disabled if it has "
            "none."
        ) from error
    except Exception as error:
        raise HostError(
            f"cannot join a Ray cluster at {address}: {error.__cause__ or error}\nGive the head's "
            f"host and port (usually 6379), and run on one of the cluster's nodes. {_USE_JOBS}"
        ) from error


def _greet_head(address: str) -> None:
    """Learn quickly whether what listens there is a Ray head; `ray.init` would try for minutes."""
    seconds = str(_REACH_SECONDS // 2)
    try:
        with variables(
            RAY_py_gcs_connect_timeout_s=seconds, RAY_gcs_rpc_server_connect_timeout_s=seconds
        ):
            reset_auth_token_state()  # Rereads those, and a token that was since put right.
            GcsClient(address=services.canonicalize_bootstrap_address(address))
    finally:
        reset_auth_token_state()


def _resolve(address: str) -> tuple[str, int]:
    if "://" in address:
        raise HostError(f"a Ray address is HOST:PORT, not a URL. {_USE_JOBS}")
    try:
        host, _, port = str(services.canonicalize_bootstrap_address(address)).rpartition(":")
        return str(socket.getaddrinfo(host.strip("[]"), None)[0][4][0]), int(port)
    except (OSError, ValueError) as error:
        raise HostError(
            f"cannot find a Ray cluster at {address!r}: {error}\nGive the head's HOST:PORT, "
            "'local' for a private Ray, or 'inline' for none."
        ) from error


@contextmanager
def _cluster_settings(address: str) -> Iterator[dict[str, Any]]:
    find_node = partial(services.get_node_to_connect_for_driver, timeout_seconds=_REACH_SECONDS)
    with attributes(services, get_node_to_connect_for_driver=find_node):
        yield {"address": address}


def _init(settings: AbstractContextManager[dict[str, Any]]) -> None:
    """Run `ray.init`, leaving the process's SIGTERM handler and debugger as they are."""
    with (
        settings as options,
        variables(PYTHONBREAKPOINT=os.environ.get("PYTHONBREAKPOINT")),
        attributes(utils, set_sigterm_handler=do_nothing),
        attributes(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
    ):
        try:
            ray.init(logging_level=logging.ERROR, **options)
        except BaseException:
            ray.shutdown()
            raise
