import asyncio
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from langgraph.store.base import GetOp, ListNamespacesOp, MatchCondition, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

import anabranch as ab
from anabranch.integrations.langgraph import BranchStore

store = BranchStore()

LABELS = ["a", "b", "a/b", "a%2Fb", "%", "é 中", "a.b", "", "\0", "\ud800", "*"]
FILTERS = [None, None, {"n": 1}, {"n": {"$gte": 1, "$lt": 3}}, {"deep": {"tags": ["x"]}}, {"no": 1}]


def random_op(rng):
    def path(least, most):
        labels = LABELS[:3] if rng.random() < 0.7 else LABELS
        return tuple(rng.choices(labels, k=rng.randint(least, most)))

    namespace, key = path(1, 2), path(1, 1)[0]
    value = {"n": rng.randrange(4), "deep": {"tags": rng.choice([["x"], ["x", "y"]])}}
    matches = tuple(
        MatchCondition(kind, tuple(rng.choice([label, label, "*"]) for label in path(1, 2)))
        for kind in ("prefix", "suffix")
        if rng.random() < 0.5
    )
    page = {"limit": rng.choice([0, 2, 1000]), "offset": rng.choice([0, 0, 1])}
    return rng.choice(
        [
            PutOp(namespace, key, value),
            PutOp(namespace, key, value),
            PutOp(namespace, key, None),
            GetOp(namespace, key),
            SearchOp(path(0, 2), rng.choice(FILTERS), query=rng.choice([None, "q"]), **page),
            ListNamespacesOp(matches, rng.choice([None, 1, 2]), **page),
        ]
    )


def plain(result):
    if isinstance(result, list):
        return [plain(each) for each in result]
    return (result.namespace, result.key, result.value) if hasattr(result, "key") else result


def tidied(reference):
    """It searches in order of insertion, and lists namespaces that hold nothing."""
    items = sorted(plain(reference.search((), limit=10**6)), key=lambda item: item[:2])
    tidy = InMemoryStore()
    tidy.batch([PutOp(*item) for item in items])
    return tidy


@pytest.mark.parametrize("seed", range(5))
def test_random_operations_match_the_in_memory_store(rt, seed):
    rng, reference, answered = random.Random(seed), InMemoryStore(), 0
    for _ in range(15):
        with rt.branch():
            for _ in range(15):
                ops = [random_op(rng) for _ in range(rng.randint(1, 3))]
                reference = tidied(reference)
                expected = plain(reference.batch(ops))
                got = store.batch(ops) if rng.random() < 0.5 else asyncio.run(store.abatch(ops))
                assert plain(got) == expected, ops
                answered += sum(map(bool, expected))
    assert answered > 50


def put(rt, namespace, key, value):
    with rt.branch():
        store.put(namespace, key, value)


def get_one():
    store.get(("users", "ann"), "1")


def first_page():
    store.search(("users", "ann"), limit=1)


def filtered():
    store.search(("users", "ann"), filter={"n": 1})


def namespaces():
    store.list_namespaces(prefix=("users", "*"))


@pytest.mark.parametrize(
    ("read", "namespace", "key", "status"),
    [
        (get_one, ("users", "ann"), "1", "stale"),
        (get_one, ("users", "ann"), "2", "rebased"),
        (get_one, ("users", "ann"), "new", "rebased"),
        (first_page, ("users", "ann"), "1", "stale"),
        (first_page, ("users", "ann"), "2", "rebased"),
        (first_page, ("users", "ann", "deeper"), "new", "stale"),
        (filtered, ("users", "ann"), "2", "stale"),
        (filtered, ("users", "anna"), "1", "rebased"),
        (filtered, ("users",), "ann", "rebased"),
        (filtered, ("users/ann",), "1", "rebased"),
        (namespaces, ("users", "bob"), "1", "stale"),
        (namespaces, ("users", "ann"), "1", "rebased"),
        (namespaces, ("teams",), "1", "rebased"),
    ],
)
def test_a_read_depends_on_no_more_than_it_needs(rt, read, namespace, key, status):
    for name in "12":
        put(rt, ("users", "ann"), name, {"n": 1})
    with rt.branch() as b:
        read()
        b["conclusion"] = 1
        put(rt, namespace, key, {"n": 2})
        assert b.merge().status == status


@pytest.mark.parametrize(("theirs", "status"), [(1, "rebased"), (2, "conflict")])
def test_only_unequal_puts_conflict(rt, theirs, status):
    with rt.branch() as b:
        store.put(("facts",), "k", {"n": 1})
        put(rt, ("facts",), "k", {"n": theirs})
        assert b.merge().status == status


def test_an_item_reads_the_same_whenever_it_was_put(rt):
    def show(b):
        store.put(("facts",), "k", {"n": 1})
        return repr(store.get(("facts",), "k")), repr(store.search(("facts",)))

    assert rt.run(show) == rt.run(show)


def test_only_a_put_changes_the_store(rt):
    with rt.branch():
        value = {"list": [1]}
        store.put(("facts",), "k", value)
        value["list"].append(2)
        store.get(("facts",), "k").value["list"].append(3)
        store.search(("facts",))[0].value["list"].append(4)
    assert dict(rt.snapshot()) == {"langgraph/facts/k": {"list": [1]}}


def test_threads_share_a_branch(rt):
    def write(writer):
        for number in range(100):
            store.put((str(writer),), str(number), {})
            store.search((str(writer), str(number)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with rt.branch(), ThreadPoolExecutor(4) as pool:
            for future in [pool.submit(copy_context().run, write, n) for n in range(4)]:
                future.result()
    finally:
        sys.setswitchinterval(interval)
    assert len(rt.snapshot()) == 400


def test_outside_a_branch_it_says_so():
    with pytest.raises(ab.UsageError, match="outside a branch"):
        store.get(("facts",), "k")
