"""What the cluster has, and where workers fit in it."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import ray

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Cluster:
    nodes: Mapping[str, Resources]  # The totals of each living node, by id.
    home: str  # The driver's node.
    autoscaling: bool

    @classmethod
    def survey(cls) -> Self:
        living = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        nodes = {node["NodeID"]: node["Resources"] for node in living}
        return cls(nodes, ray.get_runtime_context().get_node_id(), _autoscaling(living))

    def cpus(self) -> dict[str, int]:
        """The CPUs of each node that has any."""
        return {node: math.ceil(has["CPU"]) for node, has in self.nodes.items() if has.get("CPU")}

    def emptiest(self, workers: Counter[str | None]) -> str:
        """The node for one more general worker: home, if no node has a CPU."""
        cpus = self.cpus()
        return min(
            cpus,
            key=lambda node: (workers[node] / cpus[node], node != self.home),
            default=self.home,
        )

    def fitting(self, request: Resources, count: int) -> int:
        """How many of `count` workers that each hold `request` there is, or may come, room for."""
        needs = {name: amount for name, amount in request.items() if amount}
        if self.autoscaling or not needs:
            return count
        room = sum(
            # The margin is for tenths, of which floating point fits two into 0.3.
            min(int(has.get(name, 0) / amount + 1e-9) for name, amount in needs.items())
            for has in self.nodes.values()
        )
        return min(count, room)

    def refusal(self, request: Resources) -> str | None:
        """Why no worker can ever hold `request`, if that is so."""
        for name, amount in request.items():
            if not (amount == 0 or 1e-4 <= amount <= 1 or (amount > 1 and amount % 1 == 0)):
                return (
                    f"Ray cannot reserve {amount} of {name!r}. Ask for a whole number, or a "
                    "fraction from 0.0001 to 1."
                )
        if self.fitting(request, 1):
            return None
        most = {name: max(has.get(name, 0) for has in self.nodes.values()) for name in request}
        names = {name for has in self.nodes.values() for name in has if "node:" not in name}
        return (
            f"no node of the Ray cluster has {dict(request)}: the most on any node is {most}, and "
            f"the cluster's resources are {', '.join(sorted(names))}. Ask for less, or add a node."
        )


def _autoscaling(nodes: list[dict[str, Any]]) -> bool:
    """Ray has no call for this, so go by the marks that its two launchers leave."""
    if command := os.environ.get("KUBERAY_GEN_RAY_START_CMD"):
        # KubeRay swaps the head's monitor for an autoscaler. Elsewhere than there we cannot tell.
        return "--no-monitor" in command or "--head" not in command
    return any("ray.io/node-group" in node["Labels"] for node in nodes)


def actor_options(request: Resources) -> dict[str, Any]:
    custom = dict(request)
    return {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None) or None,
        "resources": custom,
    }
