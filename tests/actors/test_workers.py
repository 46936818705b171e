import gc
import importlib
import logging
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import ray

from anabranch_actors import HostError
from tests.actors.toys import open_job, running, until


@pytest.fixture(scope="module")
def job():
    with open_job() as job:
        yield job


def test_a_worker_has_a_title_and_a_tuned_collector_and_reserves_nothing(job):
    [(name, about)] = job.workers(1).items()
    assert psutil.Process(about["pid"]).cmdline()[0].startswith("ray::AnabranchWorker")
    assert job.on_worker(name, lambda w: gc.get_threshold()[0]) > 10_000
    assert ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"]


def test_a_dead_worker_is_reported_and_replaced(job):
    [(name, about)] = job.workers(1).items()
    os.kill(about["pid"], signal.SIGKILL)
    until(lambda: name in job.lost)
    assert name not in job.workers(1)
    assert job.lost.count(name) == 1
    assert job.host.lost_for_good() is None


def test_even_a_frozen_worker_can_be_dismissed(job):
    [(name, about)] = job.workers(1).items()
    os.kill(about["pid"], signal.SIGSTOP)
    job.host.dismiss(name)
    until(lambda: not running(about["pid"]))
    assert name not in job.workers(1)


def test_a_frozen_worker_does_not_hold_up_a_change_of_log_level(job, caplog):
    [(name, about)] = job.workers(1).items()
    os.kill(about["pid"], signal.SIGSTOP)
    caplog.set_level(logging.DEBUG, "agent")
    assert job.ask(lambda s: "through") == "through"
    job.host.dismiss(name)
    until(lambda: name in job.lost)
    [heir] = job.workers(1)
    assert job.on_worker(heir, lambda w: logging.getLogger("agent").level) == logging.DEBUG


def test_a_pool_holds_what_fits_and_shrinks_only_by_dismissal(job, tmp_path):
    cpus = ray.cluster_resources()["CPU"]
    assert job.host.staff("all", {"CPU": cpus}, 3) is None
    [name] = job.workers(1, "all")
    until(lambda: "CPU" not in ray.available_resources())

    job.host.staff("all", {"CPU": cpus}, 0)
    job.on_worker(name, lambda w: setattr(w, "on_close", (tmp_path / "closed").touch))
    job.host.dismiss(name)
    until(lambda: name in job.lost and ray.available_resources().get("CPU") == cpus)
    assert (tmp_path / "closed").exists()
    assert job.workers(0, "all") == {}


@pytest.mark.parametrize(
    ("resources", "reason"),
    [
        ({"abacus": 1}, "has {'abacus': 1}: the most on any node is {'abacus': 0}"),
        ({"CPU": 100_000}, "has {'CPU': 100000}"),
        ({"CPU": 1.5}, "whole number"),
        ({"CPU": -1}, "whole number"),
    ],
)
def test_an_impossible_request_gets_a_reason(job, resources, reason):
    assert reason in job.host.staff("impossible", resources, 1)


def test_workers_get_the_drivers_surroundings_as_they_are_at_open(job, tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.delenv("HOME")

    def look(_):
        answer = importlib.import_module("late_module").ANSWER
        return answer, os.getcwd(), os.environ["SET_LATE"], "HOME" in os.environ

    with open_job() as late:
        [name] = late.workers(1)
        assert late.on_worker(name, look) == late.ask(look) == (42, os.getcwd(), "yes", False)


def test_runtime_env_wins_over_the_drivers_surroundings(tmp_path, monkeypatch):
    (tmp_path / "shipped.txt").write_text("cargo")
    monkeypatch.setenv("WHOSE", "driver")
    runtime_env = {"working_dir": str(tmp_path), "env_vars": {"WHOSE": "runtime_env"}}
    with open_job(runtime_env=runtime_env) as job:
        [name] = job.workers(1)
        seen = job.on_worker(name, lambda w: (os.listdir(), os.environ["WHOSE"]))
    assert seen == (["shipped.txt"], "runtime_env")
    assert runtime_env["working_dir"] == str(tmp_path)


@pytest.mark.parametrize("bad", [{"env_vars": {"A": 1}}, {"pipp": []}, {"working_dir": "/no/such"}])
def test_a_malformed_runtime_env_is_refused(bad):
    with pytest.raises(HostError, match="runtime_env"), open_job(runtime_env=bad):
        pass


def test_a_runtime_env_that_cannot_be_set_up_is_lost_for_good(tmp_path):
    with open_job(runtime_env={"working_dir": f"file://{tmp_path}/absent.zip"}) as job:
        assert "absent.zip" in until(job.host.lost_for_good)


def test_a_factory_that_keeps_raising_is_lost_for_good():
    def worker(endpoint, name, pool):
        raise ValueError("never works")

    with open_job(worker=worker) as job:
        assert "ValueError: never works" in until(job.host.lost_for_good)


def test_all_output_arrives_by_the_end_of_close_and_a_hung_close_is_cut_short(capsys, caplog):
    def last_words():
        for _ in range(500):
            print("the same líne")
        print("trouble", file=sys.stderr)
        subprocess.run(["echo", "from a child"])
        logging.getLogger("agent").info("%d left", 3, extra={"lock": threading.Lock()})
        logging.getLogger("agent").debug("too fine")

    caplog.set_level(logging.INFO, "agent")
    with open_job(workers=2) as job:
        workers = job.workers(2)
        talker, hanger = workers
        job.on_worker(talker, lambda w: setattr(w, "on_close", last_words))
        job.on_worker(hanger, lambda w: setattr(w, "on_close", threading.Event().wait))
    assert capsys.readouterr() == ("the same líne\n" * 500 + "from a child\n", "trouble\n")
    assert caplog.record_tuples == [("agent", logging.INFO, "3 left")]
    assert job.lost == []
    until(lambda: not any(running(about["pid"]) for about in workers.values()))
