import subprocess
import sys
import threading
import traceback
import types

import pytest

from anabranch.model.errors import LimitError, TravelError
from anabranch.model.shipping import origins, travel
from tests.values.processes import define, run_script


class Client:
    def __init__(self):
        self._lock = threading.Lock()


def test_the_error_names_the_part_that_cannot_travel():
    reserve = define("def reserve(b): return client", client=Client())["reserve"]
    with pytest.raises(TravelError) as caught:
        travel.dumps(reserve, "function reserve")
    expected = "function reserve, through its global 'client' at ._lock (a _thread.lock)"
    assert expected in str(caught.value)
    assert "ab.resource" in str(caught.value)


def test_the_error_follows_helpers_closures_and_containers():
    pool = {"clients": [1, Client()]}

    def helper():
        return pool, outer

    def outer():
        return helper()

    with pytest.raises(TravelError) as caught:
        travel.dumps(outer, "it")
    assert "'helper', through its closed-over 'pool' at ['clients'][1]._lock" in str(caught.value)


def test_loading_says_what_is_missing():
    with pytest.raises(TravelError, match="No module named 'not_installed'"):
        travel.loads(b"cnot_installed\nthing\n.")
    with pytest.raises(TravelError, match="cannot load"):
        travel.loads(travel.dumps([1, 2], "it")[:-3])


def test_deep_nesting_is_refused():
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(LimitError, match="the list is nested"):
        travel.dumps(deep, "the list")


def test_a_traceback_keeps_its_file_and_line():
    fail = travel.loads(travel.dumps(define("\n\ndef fail(): 1 / 0")["fail"], "it"))
    with pytest.raises(ZeroDivisionError) as caught:
        fail()
    assert traceback.extract_tb(caught.tb)[-1][:2] == ("cell.py", 3)


@pytest.mark.parametrize("dump", [travel.dumps, travel.dumps_code])
def test_loading_at_home_leaves_a_class_untouched(dump):
    subclasses = []

    class Base:
        def __init_subclass__(cls):
            subclasses.append(cls)

    class Order(Base):
        seen = []

        def total(self):
            return 1

    before = Order.seen, Order.total
    pickled = dump(Order(), "it")
    Order.seen.append(1)
    assert type(travel.loads(pickled)) is Order
    assert Order.seen is before[0] and Order.total is before[1]
    assert subclasses == [Order]


def test_an_exception_with_its_own_arguments_comes_back():
    class Short(Exception):
        def __init__(self, sku, *, by):
            super().__init__(f"{sku} is short by {by}")
            self.by = by

    error = travel.loads(travel.dumps(Short("a", by=2), "it"))
    assert (type(error), str(error), error.by) == (Short, "a is short by 2", 2)


def test_a_module_by_value_may_refer_to_itself():
    module = types.ModuleType("made_up")
    module.me = module
    copy = travel.loads(travel.dumps(module, "it"))
    assert copy.me is copy is not module


def test_only_modules_that_a_worker_can_import_go_by_name(tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "plugin.py").write_text("def where(): return 'hidden'")
    (tmp_path / "plugin.py").write_text("def where(): return 'decoy'")
    (tmp_path / "library.py").write_text("import os\nPID = os.getpid()\ndef pid(): return PID")
    source = """
        import importlib.util, os, library
        for name in ("plugin", "unknown", "no.such.package"):
            spec = importlib.util.spec_from_file_location(name, "hidden/plugin.py")
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            print(on_worker(module.where), on_worker(lambda: module.where()))
        print(on_worker(library.pid) != os.getpid(), on_worker(lambda: os.path.basename("a/b")))
    """
    assert run_script(tmp_path, source).split() == ["hidden"] * 6 + ["True", "b"]


def test_what_scripts_commonly_define_reaches_a_worker(tmp_path):
    source = """
        import abc, enum, functools, typing
        T = typing.TypeVar("T")
        Sku = typing.NewType("Sku", str)

        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

        class Planet(enum.Enum):
            EARTH = (6, 1)
            HOME = (6, 1)
            def __init__(self, radius, moons): self.moons = moons

        class Shape(abc.ABC, typing.Generic[T]):
            @abc.abstractmethod
            def side(self) -> T: ...
            @functools.cached_property
            def area(self): return self.side() ** 2

        class Square(Shape[int]):
            def side(self): return 3

        def work(): return fib(50), Planet["HOME"].moons, Square().area, Sku("a")
        print(on_worker(work))
        class Later: pass
        print(on_worker(work))
    """
    assert run_script(tmp_path, source).splitlines() == ["(12586269025, 1, 9, 'a')"] * 2


def test_importing_loads_nothing_heavy():
    source = (
        "import sys; from anabranch.model.shipping import travel, classes, code, resource;"
        "from anabranch.model.identity import fingerprint;"
        "print({'pydantic', 'numpy', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == "set()"


def test_a_module_s_sentinel_keeps_its_identity():
    loaded = travel.loads(travel.dumps([origins.EMPTY, object()], "the value"))
    assert loaded[0] is origins.EMPTY
    assert type(loaded[1]) is object


def test_a_tracer_of_the_application_s_provider_travels_by_name(tmp_path):
    source = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider

        trace.set_tracer_provider(TracerProvider())
        tracer = trace.get_tracer("mine", "1.2")

        def work():
            with tracer.start_as_current_span("call") as span:
                return span.instrumentation_scope.name, span.instrumentation_scope.version

        on_worker(lambda: trace.set_tracer_provider(TracerProvider()))
        print(*on_worker(work))
    """
    assert run_script(tmp_path, source) == "mine 1.2"
