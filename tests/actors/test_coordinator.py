import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import AuthenticationError

import cloudpickle
import psutil
import pytest

from anabranch_actors import coordinator
from anabranch_actors.door import Lines
from tests.actors.toys import Service, open_job, running, until


@pytest.fixture(scope="module")
def job():
    with open_job(service=partial(Service, ballast=bytes(200_000)), workers=0) as job:
        yield job


def pid_of(job):
    return until(lambda: job.ask(lambda s: os.getpid()))


def test_it_has_a_title_and_a_tuned_collector(job):
    assert psutil.Process(pid_of(job)).cmdline()[0].startswith("ray::AnabranchCoordinator")
    assert job.ask(lambda s: gc.get_freeze_count() > 0 and gc.get_threshold()[0] > 10_000)


def test_hundreds_of_calls_can_be_parked_at_once(job):
    job.ask(lambda s: setattr(s, "gate", threading.Barrier(300)))
    with ThreadPoolExecutor(300) as threads:
        places = threads.map(job.ask, [lambda s: s.gate.wait(20)] * 300)
    assert sorted(places) == list(range(300))


def test_large_payloads_go_both_ways(job):
    payload = os.urandom(1000) * 30_000
    assert job.ask(lambda s: payload + b"!") == payload + b"!"


def test_the_services_own_exception_comes_with_its_traceback(job):
    def fail(service):
        raise ConnectionResetError("the service's own")

    with pytest.raises(RuntimeError, match=r"(?s)in fail.*ConnectionResetError: the service's own"):
        job.ask(fail)


def test_a_service_that_ends_its_process_is_built_anew_and_the_call_is_not_retried(job, tmp_path):
    def crash(service):
        with open(tmp_path / "calls", "a") as calls:
            calls.write("x")
        service.end_process()

    before = pid_of(job)
    with pytest.raises(ConnectionError) as caught:
        job.ask(crash)
    assert caught.type is ConnectionError
    assert pid_of(job) != before
    assert job.ask(lambda s: len(s.ballast)) == 200_000
    assert (tmp_path / "calls").read_text() == "x"


@pytest.mark.parametrize("same_node", [True, False])
def test_a_call_to_a_frozen_coordinator_gives_up(job, monkeypatch, same_node):
    pid = pid_of(job)
    door = job.endpoint._lines._door
    monkeypatch.setattr(coordinator, "CALL_SECONDS", 1)
    job.endpoint._lines = Lines(door, 1) if same_node else None
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(ConnectionError, match="no answer"):
            job.ask(lambda s: None)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert pid_of(job) == pid


def test_the_door_admits_only_callers_with_its_key(job):
    pid_of(job)
    door = job.endpoint._lines._door
    with pytest.raises(AuthenticationError):
        Lines(door._replace(key=b"another key"), 5)
    assert Lines(door, 5).call(cloudpickle.dumps(lambda service: 7)) == cloudpickle.dumps(7)


def test_a_failed_build_is_reported_and_tried_again(tmp_path):
    def service():
        return Service(ballast=(tmp_path / "needed").read_bytes())

    with open_job(service=service, workers=0) as job:
        with pytest.raises(RuntimeError, match="FileNotFoundError"):
            job.ask(lambda s: None)
        (tmp_path / "needed").write_bytes(b"here")
        assert job.ask(lambda s: s.ballast) == b"here"


def test_racing_hosts_share_a_name_until_one_ends_it(tmp_path):
    service = partial(Service, closed_marker=tmp_path / "closed")
    openings = [open_job(name="shared", service=service, workers=0) for _ in range(4)]
    with ThreadPoolExecutor() as threads:
        first, *others = threads.map(lambda opening: opening.__enter__(), openings)
    [pid] = {pid_of(job) for job in (first, *others)}

    for job in others:
        job.host.close(end_coordinator=False)
    assert pid_of(first) == pid
    assert not (tmp_path / "closed").exists()

    first.host.close(end_coordinator=True)
    assert (tmp_path / "closed").exists()
    with open_job(name="shared", workers=0) as later:
        assert pid_of(later) != pid
    with pytest.raises(ConnectionAbortedError):
        pid_of(first)
    until(lambda: not running(pid))
