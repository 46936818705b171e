"""Checked by mypy, never run. Strict mode fails on an `ignore` that silences nothing."""

from typing import assert_type

import anabranch as ab


@ab.step
def quote(product: str, *, quantity: int = 1) -> float:
    return 1.5 * quantity


@ab.step(version=2)
async def describe(product: str) -> str:
    return product


class Pricer:
    @ab.step
    def price(self, product: str) -> int:
        return len(product)


def count(b: ab.Branch, key: str) -> int:
    return len(key)


async def name(b: ab.Branch, number: int) -> str:
    return str(number)


def one(b: ab.Branch) -> int:
    return 1


async def two(b: ab.Branch) -> int:
    return 2


async def steps() -> None:
    assert_type(quote("tea", quantity=2), float)
    assert_type(await describe("tea"), str)
    assert_type(Pricer().price("tea"), int)
    assert_type(ab.resource(Pricer), Pricer)
    quote("tea", 2)  # type: ignore[call-arg]
    await describe(1)  # type: ignore[arg-type]


async def branches(rt: ab.Runtime, b: ab.Branch) -> None:
    assert_type(rt.submit(count, "k").result(), int)
    assert_type(rt.submit(name, number=1).result(), str)
    assert_type(b.submit(name, 1).outcome(), ab.Outcome[str])
    assert_type(await rt.submit(count, "k"), int)
    assert_type(await b.submit(name, 1).aoutcome(), ab.Outcome[str])
    assert_type(rt.run(count, "k"), int)
    assert_type(rt.run(name, 1), str)
    rt.submit(count, 1)  # type: ignore[call-overload]
    rt.run(name, "1")  # type: ignore[call-overload]
    for handle in ab.as_completed([rt.submit(one)]):
        assert_type(handle.result(), int)


async def maps(rt: ab.Runtime) -> None:
    assert_type(rt.map(count, ["k"]), list[ab.Outcome[int]])
    assert_type(rt.map(name, [1], ordered=True), list[ab.Outcome[str]])
    assert_type(await rt.amap(name, [1]), list[ab.Outcome[str]])
    rt.map(count, [1])  # type: ignore[arg-type]


def tasks_and_groups(rt: ab.Runtime) -> None:
    task = ab.task(name, 1).options(id="once")
    assert_type(task, ab.Task[str])
    assert_type(rt.submit(task).result(), str)
    assert_type(rt.run(ab.task(count, "k")), int)
    assert_type(rt.gather([task, task]).result(), list[str])
    assert_type(rt.gather([two, two]).result(), list[int])
    assert_type(rt.race([one, one]).result(), int)
    assert_type(rt.race([two, two]).result(), int)
    assert_type(rt.best_of([task], score=lambda text: len(text)).result(), str)
    task.options(timeout="soon")  # type: ignore[arg-type]


async def opening() -> None:
    with ab.open() as rt, rt.branch() as b:
        assert_type(rt, ab.Runtime)
        assert_type(b.merge(), ab.Outcome[None])
    async with ab.open() as rt:
        assert_type(rt, ab.Runtime)
