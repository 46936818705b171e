import gc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import numpy as np
import pytest

from anabranch.model.errors import TravelError, UsageError
from anabranch.model.shipping import code
from anabranch.model.shipping.code import Code, pack, unpack
from tests.values.processes import define, run_script


def run(fn, *args):
    return unpack(pack(fn))(*args)


def test_code_is_a_message():
    packed = pack(lambda: 7)
    assert len(packed.digest) == 16
    assert unpack(msgspec.msgpack.decode(msgspec.msgpack.encode(packed), type=Code))() == 7


NOTEBOOK = """
import dataclasses, functools
RATE, ITEMS, TAGS, NESTED = 1, [1], {"a"}, {"a": [1]}
BOX, ARRAY = types.SimpleNamespace(n=1), np.zeros(3)
@functools.cache
def cached(): return RATE
def helper(by=1, *, extra=[]): return RATE * by + len(extra) + abs(-1)
TOOLS = {"tool": lambda: TOOL}
TOOL = 1
def fn():
    return repr((helper(), cached(), ITEMS, sorted(TAGS), NESTED, BOX, ARRAY, TOOLS["tool"]()))
"""


@pytest.mark.parametrize(
    "change",
    [
        "RATE = 2; cached.cache_clear()",
        "RATE = 1.0; cached.cache_clear()",
        "ITEMS.append(2)",
        "ITEMS[0] = True",
        "TAGS.add('b')",
        "NESTED['a'][0] = 2",
        "BOX.n = 2",
        "ARRAY[1] = 5",
        "TOOL = 2",
        "TOOLS['tool'] = lambda: 9",
        "def helper(): return 9",
        "helper.__defaults__ = (5,)",
        "helper.__kwdefaults__['extra'].append(1)",
        "helper.__code__ = (lambda by, *, extra: 9).__code__",
        "abs = lambda n: 9",
    ],
)
def test_a_function_is_pickled_again_only_after_a_change(change):
    scope = define(NOTEBOOK, types=types, np=np)
    fn = scope["fn"]
    first, before = pack(fn), fn()
    assert pack(fn) is first and pack(fn) is first
    exec(change, scope)
    assert run(fn) == fn() != before
    assert pack(fn) is pack(fn)


def test_a_closure_follows_its_cells():
    n, items = 1, []

    def fn():
        return n, len(items)

    assert pack(fn) is pack(fn) is pack(fn)
    n = 2
    assert run(fn) == (2, 0)
    items.append(1)
    assert run(fn) == (2, 1)


def test_a_method_follows_its_object():
    class Agent:
        def act(self):
            return self.n

    agent = Agent()
    for agent.n in (1, 2):
        assert run(agent.act) == agent.n
        assert pack(agent.act) is pack(agent.act)


def test_functions_made_in_a_loop_share_a_kind_and_keep_their_values():
    def add(a, b):
        return a + b

    def closure(item):
        return lambda: add(item["n"], 1)

    for make in (
        closure,
        lambda item: partial(add, item["n"], b=1),
        lambda x: lambda x=x: x["n"] + 1,
    ):
        packed = [pack(make({"n": n})) for n in range(5)]
        assert [unpack(each)() for each in packed] == [1, 2, 3, 4, 5]
        assert len({each.kind for each in packed}) == 1


def test_a_list_that_a_closure_and_its_helper_share_stays_one_list():
    seen = []

    def count():
        return len(seen)

    assert run(lambda: (seen.append(1), count())[1]) == 1
    assert seen == []


def test_a_recursive_closure_keeps_one_counter():
    calls = 0

    def descend(n):
        nonlocal calls
        calls += 1
        if n:
            descend(n - 1)
        return calls

    assert run(descend, 3) == 4


def test_names_kinds_and_async():
    class Agent:
        async def __call__(self): ...

        def act(self): ...

    async def fetch(a): ...

    one, other = lambda: 1, lambda: 2
    packed = [pack(fn) for fn in (Agent(), Agent().act, partial(fetch, 1), one, other, len)]
    assert [each.name for each in packed] == ["Agent", "act", "fetch", *["<lambda>"] * 2, "len"]
    assert [each.is_async for each in packed] == [True, False, True, False, False, False]
    assert len({each.kind for each in packed}) == 6


def test_what_cannot_be_a_branch_is_refused():
    def generate(b):
        yield

    async def stream(b):
        yield

    for fn in (generate, stream, partial(generate, 1)):
        with pytest.raises(UsageError, match="generator function"):
            pack(fn)
    with pytest.raises(UsageError, match="expected a function, not 3"):
        pack(3)
    rows = generate(1)
    with pytest.raises(TravelError, match="closed-over 'rows'"):
        pack(lambda: rows)


def test_the_cache_keeps_no_function_alive():
    scope = define("def fn(): return fn, helper, TOOLS\ndef helper(): fn\nTOOLS = [fn]")
    assert pack(scope["fn"]) is pack(scope["fn"])
    alive = weakref.ref(scope["fn"])
    del scope
    gc.collect()
    assert alive() is None


def test_loaded_functions_are_cached_but_not_for_ever():
    first = pack(partial(abs, -1))
    loaded = weakref.ref(unpack(first))
    assert unpack(first) is loaded()
    for n in range(2 * code._CACHED_MAX):
        unpack(pack(partial(abs, n)))
    assert loaded() is None


def test_threads_get_their_own_functions():
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: run(lambda: n), range(2000))) == list(range(2000))


def test_a_worker_sees_a_class_attribute_change(tmp_path):
    source = """
        class Prices:
            table = {"a": 1}
            @classmethod
            def of(cls, sku): return cls.table[sku]
        def fn(): return Prices.of("a")
        print(on_worker(fn), code.pack(fn) is code.pack(fn))
        Prices.table["a"] = 2
        print(on_worker(fn))
    """
    assert run_script(tmp_path, source) == "1 True\n2"
