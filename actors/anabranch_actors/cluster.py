"""What the cluster has, and where workers fit in it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray._private.state import state

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Cluster:
    nodes: Mapping[str, Resources]  # The totals of each living node, by id.
    home: str  # The driver's node.
    autoscaling: bool

    @classmethod
    def survey(cls) -> Self:
        known = ray.nodes()  # type: ignore[no-untyped-call]
        nodes = {node["NodeID"]: node["Resources"] for node in known if node["Alive"]}
        config = state.get_cluster_config()
        groups = config.node_group_configs if config else ()
        grows = any(group.max_count < 0 or group.max_count > group.min_count for group in groups)
        return cls(nodes, ray.get_runtime_context().get_node_id(), grows)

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


def actor_options(request: Resources) -> dict[str, Any]:
    custom = dict(request)
    return {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None) or None,
        "resources": custom,
    }
