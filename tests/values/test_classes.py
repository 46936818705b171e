import dataclasses
from fractions import Fraction

import pytest

from anabranch.model.errors import TravelError
from anabranch.model.shipping import classes
from tests.values.processes import run_script


def test_an_importable_class_goes_by_its_name():
    assert classes.name_of(Fraction) == "fractions:Fraction"
    assert classes.find("fractions:Fraction") is Fraction


@pytest.mark.parametrize("name", ["fractions:Gone", "gone:Order", "os:getcwd", "a:f.<locals>.B"])
def test_a_missing_class_is_named_with_the_remedy(name):
    with pytest.raises(TravelError, match=f"{name}.*Define the class"):
        classes.find(name)


def test_local_classes_with_one_name_stay_apart():
    def make():
        @dataclasses.dataclass
        class Item:
            n: int

        return Item

    first = make()
    first_name = classes.name_of(first)
    second = make()
    assert classes.find(classes.name_of(second)) is second
    assert classes.find(first_name) is first


def test_values_and_exceptions_come_home_as_the_drivers_own(tmp_path):
    source = """
        import dataclasses, enum, typing, pydantic
        T = typing.TypeVar("T")

        @dataclasses.dataclass(slots=True, frozen=True)
        class Line: sku: str
        class Order(pydantic.BaseModel): lines: list[Line]
        class Page(pydantic.BaseModel, typing.Generic[T]): item: T
        class Colour(enum.Flag): RED = 1; BLUE = 2
        class Point(typing.NamedTuple): x: int
        class Slotted:
            __slots__ = ("n",)
            def __init__(self, n): self.n = n
            def __eq__(self, other): return self.n == other.n
        class Short(Exception): pass

        def make():
            order = Order(lines=[{"sku": "a"}])
            return [order, Page[int](item=1), Colour.RED | Colour.BLUE, Point(1), Slotted(2)]
        def fail(): raise Short("a")

        for got in on_worker(make), codec.decode(on_worker(lambda: codec.encode(make()))):
            assert got == make(), got
            assert list(map(type, got)) == list(map(type, make()))
        print(type(on_worker(fail)) is Short)
    """
    assert run_script(tmp_path, source) == "True"


def test_a_rerun_and_its_worker_read_what_the_first_run_stored(tmp_path):
    source = """
        import dataclasses, pathlib
        @dataclasses.dataclass
        class Order:
            n: int
            def run(self): return RUN
        class Plain:
            def run(self): return RUN
        RUN = sys.argv[1]

        def main():
            @dataclasses.dataclass(slots=True)
            class Local:
                def run(self): return RUN
            log = pathlib.Path("log")
            if RUN == "first":
                return log.write_bytes(codec.encode([Order(1), Plain(), Local()]))
            raw = log.read_bytes()
            print(on_worker(lambda: [value.run() for value in codec.decode(raw)]))
            print(list(map(type, codec.decode(raw))) == [Order, Plain, Local])
        main()
    """
    run_script(tmp_path, source, "first")
    assert run_script(tmp_path, source, "second") == "['second', 'second', 'second']\nTrue"


def test_a_worker_follows_redefinitions_and_rebound_globals(tmp_path):
    source = """
        def ask(): return classes.find("__main__:Order")().total()
        print(type(on_worker(ask)).__name__)
        RATE = 1
        class Order:
            def total(self): return RATE
        print(on_worker(ask))
        for RATE in (2, 3, 2):
            print(on_worker(ask), on_worker(lambda: Order().total()))
        class Order:
            def total(self): return "new"
        print(on_worker(ask), classes.find("__main__:Order") is Order)
    """
    expected = ["TravelError", "1", "2 2", "3 3", "2 2", "new True"]
    assert run_script(tmp_path, source).splitlines() == expected


def test_the_version_rests_until_there_is_news(tmp_path):
    source = """
        class Order: pass
        before = classes.version()
        classes.install(classes.shipment())
        unrelated = classes.name_of(Order)
        print(classes.version() == before, classes.find(unrelated) is Order)
        class Other: pass
        print(classes.version() > before)
    """
    assert run_script(tmp_path, source).split() == ["True"] * 3


def test_one_class_that_cannot_travel_does_not_stop_the_others(tmp_path):
    source = """
        import threading
        class Bad: lock = threading.Lock()
        class Good: pass
        print(on_worker(classes.find, "__main__:Good") is Good)
        print(on_worker(classes.find, "__main__:Bad"))
    """
    good, bad = run_script(tmp_path, source).splitlines()
    assert good == "True"
    assert bad.startswith("class Bad at .lock (a _thread.lock)")


def test_namesakes_stay_apart_on_a_worker(tmp_path):
    source = """
        import dataclasses
        def make(kind):
            @dataclasses.dataclass
            class Item:
                def kind(self): return kind
            return Item
        A = make("a")
        raw = [codec.encode(A())]
        B = make("b")
        raw.append(codec.encode(B()))
        print(on_worker(lambda: [codec.decode(item).kind() for item in raw]))
        print(codec.decode(on_worker(lambda: codec.encode([B(), A()]))) == [B(), A()])
    """
    assert run_script(tmp_path, source) == "['a', 'b']\nTrue"


def test_a_class_that_a_worker_defines_reaches_the_driver(tmp_path):
    source = """
        import dataclasses
        def branch(n):
            @dataclasses.dataclass
            class Note:
                text: str
                def number(self): return n
            return codec.encode([Note("a"), Note("a")])
        for n in (1, 2):
            first, second = codec.decode(on_worker(branch, n))
            print(first.text, first.number(), first == second)
    """
    assert run_script(tmp_path, source) == "a 1 True\na 2 True"
