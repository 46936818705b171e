"""Makes an actor's process fit to host the driver's code."""

import contextlib
import ctypes
import gc
import os
import platform
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import ray

# What a runtime environment with packages of its own sets, to make them the ones found.
_PACKAGE_VARIABLES = frozenset({"PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX"})
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Surroundings:
    """The driver's import path, folder and variables, which mean something on its machine only."""

    machine: tuple[str, str]
    path: list[str]
    folder: str
    variables: dict[str, str] = field(repr=False)
    unset: frozenset[str]

    @classmethod
    def capture(cls, folder: str, inherited: frozenset[str]) -> Self:
        """`inherited` names the variables that actors are known to get from an earlier self."""
        path = [os.path.normpath(os.path.join(folder, entry)) for entry in sys.path]
        return cls(_machine(), path, folder, dict(os.environ), inherited - set(os.environ))

    def adopt(self, runtime_env: Mapping[str, Any]) -> None:
        """Take them on, except where `runtime_env` or Ray has decided otherwise."""
        if _machine() != self.machine:
            return
        brings_code = bool(runtime_env.keys() - {"env_vars", "config"})
        kept = set(runtime_env.get("env_vars", ())) | (_PACKAGE_VARIABLES if brings_code else set())
        if any(ray.get_runtime_context().get_accelerator_ids().values()):
            kept |= {name for name in os.environ if "VISIBLE" in name}  # The devices it was given.
        for name in (self.unset | self.variables.keys()) - kept:
            if name.startswith("RAY_"):
                continue
            if name in self.variables:
                os.environ[name] = self.variables[name]
            else:
                os.environ.pop(name, None)
        own_first = brings_code or "PYTHONPATH" in kept
        sys.path[:] = dict.fromkeys(sys.path + self.path if own_first else self.path + sys.path)
        if "working_dir" not in runtime_env:
            with contextlib.suppress(OSError):  # A named coordinator can outlive the folder.
                os.chdir(self.folder)


def _machine() -> tuple[str, str]:
    return socket.gethostname(), ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]


def tune_memory() -> None:
    """Suit the collector and malloc to a large, long-lived heap and many short-lived objects."""
    gc.freeze()
    gc.set_threshold(150_000, 10, 100)
    if platform.libc_ver()[0] == "glibc":
        # Left to itself, it keeps the space of the largest message ever, for each thread.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**21)
