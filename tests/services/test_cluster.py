"""Whole jobs on a cluster of a head and three nodes, on SQLite and on PostgreSQL."""

import os
import socket
import time
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray

import anabranch as ab
from tests.faults import jobs
from tests.faults.processes import COORDINATOR, WORKER, Driver, actors, alive, coordinator, kill
from tests.faults.work import assert_each_once, submit_orders
from tests.services.cluster import start_cluster
from tests.services.postgres import PostgresServer
from tests.support import increment, put, until

PROMPT_SECONDS = 15


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(num_cpus=0) as cluster:
        cluster.nodes = []
        yield cluster


@pytest.fixture
def nodes(cluster):
    """Three living nodes of one CPU, whatever became of the earlier ones."""
    cluster.nodes = [node for node in cluster.nodes if node.any_processes_alive()]
    cluster.nodes += [cluster.add_node() for _ in range(3 - len(cluster.nodes))]
    return cluster.nodes


@pytest.fixture
def open_runtime(cluster, nodes):
    return partial(ab.open, address=cluster.address)


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


def raylet(node):
    return psutil.Process(node.all_processes["raylet"][0].process.pid)


def node_of(process, nodes):
    return next((node for node in nodes if raylet(node) in process.parents()), None)


def coordinator_off_the_head(rt, nodes):
    """Ray places it at random, so restart it until it is on a node that can be lost."""
    while (node := node_of(process := coordinator(), nodes)) is None:
        kill(process)
        rt.snapshot()
    return process, node


@contextmanager
def cut_off(cluster, node):
    """Ray gives the node up for dead, while its actors run on."""
    raylet(node).suspend()
    try:
        yield
    finally:
        cluster.kill_node(node)


def where(b):
    return ray.get_runtime_context().get_node_id()


def nodes_in_use(rt):
    def linger(b, _):
        time.sleep(0.05)
        return where(b)

    return {outcome.value for outcome in rt.map(linger, range(24))}


def ids(nodes):
    return {node.node_id for node in nodes}


def test_a_wrong_address_or_token_is_named_promptly(cluster, monkeypatch):
    ray.shutdown()
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for address, complaint in (
            (f"127.0.0.1:{unheard.getsockname()[1]}", "cannot join a Ray cluster at 127.0.0.1"),
            (cluster.address, "token .* is missing or wrong"),
        ):
            start = time.monotonic()
            with pytest.raises(ab.AnabranchError, match=complaint):
                ab.open(address=address)
            assert time.monotonic() - start < PROMPT_SECONDS


def test_work_and_resources_follow_nodes_that_join_and_leave(cluster, nodes, open_runtime):
    needs_gpu = ab.task(where).options(resources={"GPU": 1})
    with open_runtime() as rt:
        until(lambda: nodes_in_use(rt) == ids(nodes))
        with pytest.raises(ab.AnabranchError, match=r"no node of the Ray cluster has \{'GPU': 1"):
            rt.submit(needs_gpu).result(PROMPT_SECONDS)

        joined = cluster.add_node(num_gpus=1)
        until(lambda: nodes_in_use(rt) == ids([*nodes, joined]))
        assert rt.run(needs_gpu) == joined.node_id

        cluster.kill_node(joined)
        assert nodes_in_use(rt) <= ids(nodes)
        with pytest.raises(ab.AnabranchError, match="no node of the Ray cluster has"):
            rt.submit(needs_gpu).result(30)


def test_workers_run_in_the_runtime_env(open_runtime, tmp_path):
    def look(b):
        import shipped

        return shipped.ANSWER, os.environ["FLAVOUR"], os.getcwd()

    (tmp_path / "shipped.py").write_text("ANSWER = 42")
    runtime_env = {"working_dir": str(tmp_path), "env_vars": {"FLAVOUR": "plain"}}
    with open_runtime(runtime_env=runtime_env, workers=1) as rt:
        answer, flavour, copy = rt.run(look)
        assert (answer, flavour) == (42, "plain")
        with pytest.raises(ab.AnabranchError, match="Ray's temporary copy"):
            open_runtime(Path(copy, "state.db"))


def test_two_jobs_with_different_code_give_the_serial_result(
    cluster, open_runtime, tmp_path, signals
):
    def start(step):
        folder = tmp_path / str(step)
        folder.mkdir()
        (folder / "policy.py").write_text(f"def advance(b, _):\n    b['total'] += {step}\n")
        return Driver(jobs.tenant, cluster.address, 300, signals, PYTHONPATH=str(folder))

    with open_runtime(name="shared", initial={"total": 0}, workers=1) as rt:
        with start(1) as one, start(1000) as other:
            signals.reached("start", 2)
            signals.resume("start")
            assert [one.finish()[0], other.finish()[0]] == [0, 0]
        totals = [revision.changes["total"] for revision in rt.history()]
        rt.shutdown()
    assert sorted(after - before for before, after in totals) == [1] * 300 + [1000] * 300
    assert totals[-1][1] == 300_300


def test_a_jobs_backlog_and_its_death_leave_the_others_alone(cluster, open_runtime, signals):
    with open_runtime(name="shared", workers=1) as rt:
        own = rt.run(lambda b: os.getpid())
        with Driver(jobs.hog, cluster.address, signals) as hog:
            signals.reached("hog")
            assert [rt.run(increment, "mine") for _ in range(20)] == list(range(1, 21))
            assert rt.snapshot().get("hogged") is None
            kill(hog)
        until(lambda: [worker.pid for worker in actors(WORKER)] == [own])
        assert rt.run(increment, "mine") == 21
        rt.shutdown()


def test_a_killed_job_is_rerun_at_once_on_its_shared_coordinator(cluster, open_runtime, signals):
    with Driver(jobs.half_done, None, signals, cluster.address, "shared") as driver:
        for gate, count in ("notice", 1), ("booking", 1), ("gate", 3):
            signals.reached(gate, count)
        kill(driver)
    until(lambda: not actors(WORKER))
    signals.resume("notice")
    signals.resume("gate")

    with open_runtime(name="shared", workers=1) as rt:
        handles = submit_orders(rt, signals, range(3))
        handles += submit_orders(rt, signals, range(3, 6), "gate")
        assert_each_once(rt, signals, 6, [handle.result() for handle in handles])
        rt.shutdown()
    assert signals.count("noticed") == 1
    assert signals.lines("released") == ["room"]


def test_a_named_coordinator_keeps_its_log_and_rules_until_shut_down(open_runtime, tmp_path):
    attach = partial(open_runtime, name="shared", workers=1)
    with attach(tmp_path / "one.db", rules=[ab.Rule("stock", at_least=0)]) as rt:
        process = coordinator()
        with pytest.raises(ab.AnabranchError, match=r"keeps .*one\.db, not .*other\.db"):
            attach(tmp_path / "other.db")
        with pytest.raises(ab.AnabranchError, match="rules"):
            attach(tmp_path / "one.db", rules=[ab.Rule("stock", at_least=-5)])
        rt.run(put, "stock", 1)
    assert not (tmp_path / "other.db").exists()

    with attach() as rt:
        assert alive(process)
        assert rt.submit(put, "stock", -1).outcome().status == "rejected"
        rt.shutdown()
    until(lambda: not actors(COORDINATOR) and not actors(WORKER))
    with ab.open(tmp_path / "one.db", address="inline") as rt:
        assert dict(rt.snapshot()) == {"stock": 1}


def test_killing_a_worker_node_loses_and_doubles_nothing(cluster, nodes, open_runtime, signals):
    with open_runtime() as rt:
        handles = submit_orders(rt, signals, range(30), "gate")
        signals.reached("gate", 30)

        cluster.kill_node(node_of(psutil.Process(int(signals.lines("gate.pids")[0])), nodes))
        signals.resume("gate")

        assert_each_once(rt, signals, 30, [handle.result() for handle in handles])


def test_of_a_zombie_attempt_and_its_successor_one_merges(cluster, nodes, open_runtime, signals):
    def count(b):
        b.add("count", 1)
        signals.note("pids", os.getpid())
        signals.pause("count")
        signals.note("finished", os.getpid())

    with open_runtime(workers=1) as rt:
        handle = rt.submit(count)
        signals.reached("count")
        zombie = psutil.Process(int(signals.lines("pids")[0]))
        zombie.suspend()  # Or it would hear that it has been replaced.
        with cut_off(cluster, node_of(zombie, nodes)):
            signals.reached("count", 2)
            signals.resume("count")
            zombie.resume()
            signals.wait("finished", 2)
            assert handle.outcome().merged
            assert rt.run(increment, "later") == 1
        assert str(zombie.pid) in signals.lines("finished")
        assert dict(rt.snapshot()) == {"count": 1, "later": 1}


def test_on_sqlite_the_coordinator_ends_with_its_node(cluster, open_runtime, tmp_path):
    # A folder of its own is what lets a driver pick that node out.
    home = cluster.add_node(num_cpus=0, temp_dir=f"{cluster.head.temp_dir}2")
    log = tmp_path / "state.db"
    with Driver(jobs.founder, str(log), cluster.address, home.temp_dir) as founder:
        assert founder.finish()[0] == 0
    with open_runtime(name="shared", workers=1) as rt:
        assert rt.run(increment, "count") == 2
        cluster.kill_node(home)
        with pytest.raises(ab.OutcomeUnknownError, match="gone for good"):
            rt.snapshot()
    assert not actors(COORDINATOR)
    with ab.open(log, address="inline") as rt:
        assert rt.snapshot()["count"] == 2


def test_on_postgres_the_coordinator_outlives_its_node(
    cluster, nodes, open_runtime, postgres, signals
):
    with open_runtime(postgres.new_database(), workers=2) as rt:
        _, node = coordinator_off_the_head(rt, nodes)
        early = [handle.result() for handle in submit_orders(rt, signals, range(10))]
        handles = submit_orders(rt, signals, range(10, 30), "gate")
        signals.reached("gate", 20)

        cluster.kill_node(node)
        signals.resume("gate")

        assert_each_once(rt, signals, 30, early + [handle.result() for handle in handles])


def test_a_frozen_coordinator_is_fenced_even_across_a_database_restart(
    cluster, nodes, open_runtime, postgres, signals
):
    def connected(process):
        return any(it.raddr and it.raddr.port == postgres.port for it in process.net_connections())

    with open_runtime(postgres.new_database(), workers=2) as rt:
        old, node = coordinator_off_the_head(rt, nodes)
        handles = submit_orders(rt, signals, range(10), "gate")
        signals.reached("gate", 10)
        old.suspend()
        with cut_off(cluster, node):
            signals.resume("gate")  # Their proposals wait for it to wake.
            values = [handle.result() for handle in handles]
            epoch = rt.snapshot().epoch

            postgres.stop()
            old.resume()
            until(lambda: not connected(old))
            postgres.start()

            values += [submit_orders(rt, signals, [item])[0].result() for item in range(10, 60)]
            assert alive(old) and not connected(old)
            assert rt.snapshot().epoch == epoch + 1
            assert_each_once(rt, signals, 60, values)


def test_a_database_crash_under_load_loses_nothing(open_runtime, postgres):
    with open_runtime(postgres.new_database(), workers=2) as rt:
        handles = [rt.submit(increment, "count") for _ in range(200)]
        handles[0].result()
        postgres.stop(crash=True)
        handles += [rt.submit(increment, "count") for _ in range(200)]
        postgres.start()
        assert sorted(handle.result() for handle in handles) == list(range(1, 401))
        assert rt.snapshot()["count"] == 400


def test_a_wrong_database_url_is_named_promptly_and_no_password_shows(
    cluster, open_runtime, postgres, capfd
):
    url, shown = postgres.new_database(), []

    def refused(complaint, log, **options):
        start = time.monotonic()
        with pytest.raises(ab.AnabranchError, match=complaint) as caught:
            open_runtime(log, workers=1, **options)
        assert time.monotonic() - start < PROMPT_SECONDS
        shown.extend([repr(caught.value), *traceback.format_exception(caught.value)])

    refused("password authentication failed", url.replace("@", "x@"), name="shared")
    refused("does not exist", f"{url}x")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        refused("timeout", url.replace(f":{postgres.port}/", f":{silent.getsockname()[1]}/"))
    with open_runtime(url, name="shared", workers=1) as rt:
        refused("keeps postgresql://", f"{url}x", name="shared")
        shown += [repr(rt), repr(rt.snapshot()), " ".join(coordinator().cmdline())]
        rt.shutdown()

    logs = [path for path in Path(cluster.head.get_logs_dir_path()).rglob("*") if path.is_file()]
    assert logs
    shown += [*capfd.readouterr(), *(path.read_text(errors="replace") for path in logs)]
    assert not [text for text in shown if postgres.password in text]


def test_an_idle_job_takes_its_log_again_after_a_database_restart(postgres):
    url = postgres.new_database()
    with ab.open(url, address="inline") as rt:
        epoch = rt.snapshot().epoch
        postgres.restart()
        until(lambda: rt.snapshot().epoch > epoch)
        with pytest.raises(ab.LogError, match="in use"):
            ab.open(url, address="inline")
        assert rt.run(increment, "count") == 1
