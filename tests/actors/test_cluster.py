from collections import Counter

import pytest

from anabranch_actors.cluster import Cluster, _autoscaling

NODES = {"head": {}, "big": {"CPU": 4, "GPU": 1}, "small": {"CPU": 2, "slot": 0.3}}
FIXED = Cluster(NODES, home="head", autoscaling=False)


@pytest.mark.parametrize(("count", "spread"), [(2, (1, 1)), (6, (4, 2)), (12, (8, 4))])
def test_general_workers_spread_by_cpus(count, spread):
    workers = Counter()
    for _ in range(count):
        workers[FIXED.emptiest(workers)] += 1
    assert workers == dict(zip(("big", "small"), spread, strict=True))


def test_with_no_cpu_anywhere_workers_stay_at_home():
    assert Cluster({"other": {}, "head": {}}, "head", False).emptiest(Counter()) == "head"


@pytest.mark.parametrize(
    ("resources", "room"),
    [
        ({}, 9),
        ({"CPU": 3}, 1),
        ({"GPU": 0.25}, 4),
        ({"slot": 0.1}, 3),
        ({"GPU": 1, "slot": 0.1}, 0),
    ],
)
def test_a_request_must_fit_on_single_nodes(resources, room):
    assert FIXED.fitting(resources, 9) == room
    assert (FIXED.refusal(resources) is None) == (room > 0)


def test_an_autoscaling_cluster_leaves_a_request_pending():
    growing = Cluster(NODES, home="head", autoscaling=True)
    assert growing.refusal({"TPU": 1}) is None
    assert growing.fitting({"TPU": 1}, 5) == 5


@pytest.mark.parametrize(
    ("kuberay", "labels", "expected"),
    [
        ("", {}, False),
        ("", {"ray.io/node-group": "head"}, True),
        ("ray start --head --block", {"ray.io/node-group": "head"}, False),
        ("ray start --head --no-monitor --block", {"ray.io/node-group": "head"}, True),
    ],
)
def test_autoscaling_is_told_by_the_launchers_marks(monkeypatch, kuberay, labels, expected):
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", kuberay)
    assert _autoscaling([{"Labels": labels}]) == expected
