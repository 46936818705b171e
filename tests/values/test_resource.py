import asyncio
import inspect
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from anabranch.model.errors import UsageError
from anabranch.model.identity.fingerprint import digest
from anabranch.model.shipping import travel
from anabranch.model.shipping.resource import close_resources, resource
from tests.values.processes import run_script

# Collecting this module fails if pytest's inspection builds it.
unbuildable = resource(lambda: 1 / 0)


@pytest.fixture(autouse=True)
def _closed():
    yield
    close_resources()


def test_it_is_used_as_the_object():
    prices = resource(lambda: {"a": 1})
    prices["b"] = 2
    del prices["a"]
    assert (len(prices), list(prices), prices.get("b"), "b" in prices) == (1, ["b"], 2, True)
    assert isinstance(prices, dict) and prices == {"b": 2}
    assert resource(lambda: int)("11", base=2) == 3
    with resource(io.StringIO) as file:
        assert type(file) is io.StringIO

    async def hold(lock):
        async with lock:
            return lock.locked()

    assert asyncio.run(hold(resource(asyncio.Lock)))


def test_looking_at_it_builds_nothing():
    for proxy in (unbuildable, resource(lambda: 1 / 0)):
        assert travel.loads(travel.dumps(proxy, "it")) == proxy
        assert digest([proxy]) == digest([resource(dict)])
        assert "ab.resource" in repr(proxy)
        assert not inspect.isclass(proxy) and inspect.unwrap(proxy) is proxy
        with pytest.raises(ZeroDivisionError):
            len(proxy)


def test_threads_and_copies_share_one_object():
    proxy, gate = resource(list), threading.Barrier(8)
    pickled = travel.dumps(proxy, "it")

    def use(n):
        copy = travel.loads(pickled)
        gate.wait()
        copy.append(n)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(use, range(8)))
    assert sorted(proxy) == list(range(8))


def test_a_factory_that_failed_is_tried_again():
    divisors = [1, 0]
    proxy = resource(lambda: [1 / divisors.pop()])
    with pytest.raises(ZeroDivisionError):
        len(proxy)
    assert proxy[0] == 1


@pytest.mark.parametrize("factory", [3, asyncio.sleep])
def test_a_factory_must_be_a_plain_function(factory):
    with pytest.raises(UsageError, match="plain function"):
        resource(factory)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_closing_goes_newest_first_and_past_a_failure(in_a_loop, caplog):
    closed = []

    class Plain:
        def close(self):
            closed.append("plain")

    class Broken:
        def close(self):
            raise OSError("stuck")

    class Async:
        async def close(self):
            await asyncio.sleep(0)
            closed.append("async")

    async def close():
        close_resources()

    proxies = [resource(factory) for factory in (Plain, Broken, Async)]
    for proxy in proxies:
        proxy.used = True
    asyncio.run(close()) if in_a_loop else close_resources()
    assert closed == ["async", "plain"]
    assert "stuck" in caplog.text
    assert not hasattr(proxies[0], "used")


def test_an_async_client_is_closed_on_the_loop_that_built_it():
    loops = []

    class Client:
        async def close(self):
            loops.append(asyncio.get_running_loop())

    async def main():
        resource(Client).used = True
        await asyncio.to_thread(close_resources)
        return asyncio.get_running_loop()

    assert loops == [asyncio.run(main())]


def test_a_worker_builds_it_once_and_exit_closes_it(tmp_path):
    (tmp_path / "library.py").write_text(
        "from anabranch.model.shipping.resource import resource\n"
        "shared = resource(list)\n"
        "def count(): return len(shared)"
    )
    source = """
        from anabranch.model.shipping.resource import resource
        from library import count, shared
        seen = resource(list)
        def note():
            seen.append(N)
            shared.append(N)
            return list(seen), count()
        for N in (1, 2):
            print(on_worker(note))

        class Client:
            def close(self): print("closed")
        resource(Client).used = True
    """
    assert run_script(tmp_path, source).splitlines() == ["([1], 1)", "([1, 2], 2)", "closed"]


def test_a_factory_that_gives_a_coroutine_is_refused():
    client = resource(lambda: asyncio.sleep(0))
    with pytest.raises(UsageError, match="gave a coroutine"):
        client.ask()
