"""The Ray host on a cluster of several nodes."""

import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import ray

from anabranch_actors import HostError
from tests.actors.toys import Job, node_id, open_job, running, until
from tests.services.cluster import start_cluster


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(num_cpus=0) as cluster:
        yield cluster


def spread(workers):
    return Counter(about["node"] for about in workers.values())


def test_a_wrong_token_is_named_and_can_be_put_right(cluster, monkeypatch):
    ray.shutdown()
    with monkeypatch.context() as patch, pytest.raises(HostError, match="RAY_AUTH_TOKEN"):
        patch.setenv("RAY_AUTH_TOKEN", "wrong")
        Job(address=cluster.address)
    with open_job(address=cluster.address, workers=0) as job:
        assert job.ask(lambda s: node_id()) == cluster.head.node_id


def test_a_port_that_is_not_rays_is_named(cluster):
    ray.shutdown()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(HostError, match=f"cannot join a Ray cluster at {address}"):
            Job(address=address)


def test_the_users_own_connection_is_used_and_kept(cluster):
    ray.shutdown()
    ray.init(cluster.address)
    with pytest.raises(HostError, match="already connected"):
        Job(address="local")
    with open_job(workers=None) as job:
        assert not job.host.private
        assert spread(job.workers(1)) == {cluster.head.node_id: 1}  # There is no CPU anywhere.
    assert ray.is_initialized()


def test_workers_and_pools_follow_nodes_that_join_and_leave(cluster):
    first = cluster.add_node(num_cpus=1)
    with open_job(address=cluster.address, workers=None, most_workers=3) as job:
        assert spread(job.workers(1)) == {first.node_id: 1}
        assert "{'GPU': 1}" in job.host.staff("gpu", {"GPU": 1}, 2)

        second = cluster.add_node(num_cpus=3, num_gpus=1)
        assert spread(job.workers(3)) == {first.node_id: 1, second.node_id: 2}
        assert job.host.staff("gpu", {"GPU": 1}, 2) is None
        [name] = job.workers(1, "gpu")
        assert job.on_worker(name, lambda w: os.environ["CUDA_VISIBLE_DEVICES"]) == "0"

        cluster.kill_node(second)
        until(lambda: len(job.lost) >= 3 and job.host.general_workers() == 1)
        assert spread(job.workers(1)) == {first.node_id: 1}
        assert job.host.lost_for_good() is None
    cluster.kill_node(first)


def run_driver(cluster, node, script):
    """Run a job that is attached to that node, as if it had been started there."""
    prelude = f"""
import os, signal, ray
from functools import partial
from tests.actors.toys import *
ray.init({cluster.address!r}, _temp_dir={node.temp_dir!r})
"""
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    return subprocess.run([sys.executable, "-uc", prelude + script], **options).stdout


def test_named_coordinators_outlive_their_job_and_unless_pinned_their_node(cluster):
    # Ray places an unpinned actor at random, so the job tries until it lands on the doomed node.
    # A folder of its own is what lets a driver pick that node out.
    doomed = cluster.add_node(num_cpus=1, temp_dir=f"{cluster.head.temp_dir}2")
    worker_pid = run_driver(
        cluster,
        doomed,
        f"""
service = partial(Service, ballast=bytes(200_000))
pinned = Job(name="pinned", service=service)
while (free := Job(name="free", workers=0, pin_coordinator=False)).ask(
    lambda s: node_id()
) != {doomed.node_id!r}:
    free.host.close(end_coordinator=True)
print(*(about["pid"] for about in pinned.workers(1).values()))
os.kill(os.getpid(), signal.SIGKILL)
""",
    )
    until(lambda: not running(int(worker_pid)))

    with (
        open_job(address=cluster.address, name="pinned", workers=0) as pinned,
        open_job(address=cluster.address, name="free", workers=0) as free,
    ):
        pid = pinned.ask(lambda s: os.getpid())
        os.kill(pid, signal.SIGKILL)
        until(lambda: pinned.ask(lambda s: os.getpid()) != pid)
        assert pinned.ask(lambda s: (node_id(), len(s.ballast))) == (doomed.node_id, 200_000)

        cluster.kill_node(doomed)
        until(lambda: free.ask(lambda s: node_id()) == cluster.head.node_id)
        with pytest.raises(ConnectionAbortedError):
            until(lambda: pinned.ask(lambda s: False))
