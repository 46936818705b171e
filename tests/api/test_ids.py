"""Which arguments are the same under an id, when the code has been edited between two runs."""

import sys
import textwrap
import types
from functools import partial

import pytest

import anabranch as ab

PRELUDE = """
from dataclasses import dataclass, field
from typing import NamedTuple
from pydantic import BaseModel
"""
RECORDS = ["@dataclass\nclass Item:", "class Item(BaseModel):", "class Item(NamedTuple):"]


@pytest.fixture
def define(monkeypatch):
    def define(source):
        module = types.ModuleType("edited_script")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(PRELUDE + textwrap.dedent(source), vars(module))
        return module

    return define


def count(b, item):
    b.add("merges", 1)


def run(rt, items):
    outcomes = rt.map(count, items, id="job")
    outcomes.append(rt.submit(ab.task(count, items[0]).options(id="one")).outcome())
    outcomes.append(rt.gather([ab.task(count, items[0])], id="group").outcome())
    assert all(outcome.merged for outcome in outcomes)
    return rt.snapshot()["merges"] - 2


@pytest.mark.parametrize("record", RECORDS)
def test_an_item_whose_class_gained_a_field_merges_once(define, record):
    with ab.open(address="inline") as rt:
        old = define(f"{record}\n n: int\n size: float = 0.0").Item
        assert run(rt, [old(n=1), old(n=2), old(n=1, size=-0.0)]) == 3
        new = define(f"{record}\n n: int\n size: float = 0.0\n note: str = ''").Item
        assert run(rt, [new(n=1), new(n=2), new(n=1, size=-0.0)]) == 3
        assert run(rt, [new(n=1), new(n=1, note="another")]) == 4


@pytest.mark.parametrize("record", RECORDS)
def test_a_default_that_differs_between_runs_tells_items_apart(define, record):
    with ab.open(address="inline") as rt:
        rt.map(count, [define(f"{record}\n day: str = 'mon'").Item()], id="job")
        item = define(f"{record}\n day: str = 'tue'").Item
        rt.map(count, [item(day="mon"), item(), item(day="tue")], id="job")
        assert rt.snapshot()["merges"] == 2


def test_only_a_default_that_cannot_vary_is_left_out(define):
    source = """
        serials = iter(range(9))

        @dataclass
        class Item:
            serial: int = field(default_factory=serials.__next__)
    """
    with ab.open(address="inline") as rt:
        old = define(source).Item
        assert run(rt, [old(), old()]) == 2
        new = define(source + "        tags: list = field(default_factory=list)").Item
        assert run(rt, [new(), new(), new()]) == 3


def test_a_function_among_the_arguments_counts_by_its_name_if_it_has_one(define):
    with ab.open(address="inline") as rt:
        assert run(rt, [{"tool": define("def tool(x): return x").tool}]) == 1
        assert run(rt, [{"tool": define("def tool(x): return -x").tool}]) == 1
        rt.map(count, define("tools = [lambda x: x, lambda x: -x]").tools, id="job")
        rt.map(count, [{"tool": define("def tool(x=2): return x").tool}], id="job")
        assert rt.snapshot()["merges"] == 6


def test_a_child_s_arguments_compare_as_the_driver_s_do(rt, define):
    script = define("def tool(x): return x\nclass Kind: pass")
    task = ab.task(count, [script.tool, script.Kind]).options(id="one")
    rt.run(task)
    rt.run(lambda b: b.submit(task).result())
    assert rt.snapshot()["merges"] == 1


def test_the_arguments_of_a_partial_are_compared(rt):
    rt.run(ab.task(partial(count, item=5)).options(id="pay"))
    rt.run(ab.task(count, item=5).options(id="pay"))
    with pytest.raises(ab.UsageError, match="other arguments"):
        rt.run(ab.task(partial(count, item=500)).options(id="pay"))
    assert rt.snapshot()["merges"] == 1
