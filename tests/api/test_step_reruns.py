"""A job is run again on its log, under the same id, with and without an edit to its modules."""

import json
import subprocess
import sys
import textwrap

import pytest

# `EDIT` marks what the edit changes. Each step gives a result that depends on it.
FILES = {
    "job.py": """
        import json, sys
        import anabranch as ab
        import steps

        def work(b):
            results = {name: getattr(steps, name)() for name in sys.argv[1:]}
            print(json.dumps([results, steps.paid()]))
            raise KeyError("a branch that fails keeps its steps")

        with ab.open("job.db", address="inline") as rt:
            outcome = rt.submit(ab.task(work).options(id="job")).outcome()
            assert isinstance(outcome.error, KeyError), outcome.error
    """,
    "steps.py": """
        import contextlib, functools, importlib, threading, time, uuid
        import numpy, tenacity
        import anabranch as ab
        import config, tools as toolbox

        PAID = []
        def paid(): return PAID
        def pay(name, result):
            PAID.append(name)
            return result

        @ab.step
        def imported_function():
            from helpers import shout
            return pay("imported_function", shout())

        @ab.step
        def imported_data():
            import prompts
            return pay("imported_data", prompts.SYSTEM)

        @ab.step
        def imported_by_a_helper():
            import package.outer
            return pay("imported_by_a_helper", package.outer.ask())

        @ab.step
        def imported_through_a_module():
            from helpers import prompts
            return pay("imported_through_a_module", prompts.SYSTEM)

        @ab.step
        def imported_by_name():
            return pay("imported_by_name", importlib.import_module("helpers").shout())

        @ab.step
        def unedited(gpu=False):
            import colorsys
            from helpers import whisper
            if gpu:
                import explosive
            return pay("unedited", whisper())

        def suffix(): return "EDIT"

        class Base:
            def send(self): return suffix()

        class Client(Base):
            def __init__(self, model):
                self.model, self.lock, self.born = model, threading.Lock(), time.time()
                self.started = time.time()
                self.calls, self.cache, self.usage, self.session = 0, {}, {"in": []}, None
            @functools.cached_property
            def token(self): return uuid.uuid4().hex
            def ask(self):
                with self.lock:
                    self.calls += 1
                    self.session = self.session or uuid.uuid4().hex
                    self.cache[self.calls] = self.token, time.time() - self.started
                    self.usage["in"].append(len(self.cache))
                return self.model

        class Edited:
            __slots__ = ()
            def ask(self): return "EDIT"

        class Slotted:
            __slots__ = ("model",)
            def __init__(self, model): self.model = model
            def ask(self): return self.model

        class Built:
            def ask(self): return suffix()

        steady, tuned, slotted = Client("same"), Client("EDIT"), Slotted("EDIT")
        edited = Edited()
        CLIENTS, bound, built = {"a": Edited()}, Edited().ask, ab.resource(lambda: Built())

        @ab.step
        def client_method(): return pay("client_method", edited.ask())
        @ab.step
        def client_helper(): return pay("client_helper", steady.send())
        @ab.step
        def client_setting(): return pay("client_setting", tuned.ask())
        @ab.step
        def client_slot(): return pay("client_slot", slotted.ask())
        @ab.step
        def client_in_a_dict(): return pay("client_in_a_dict", CLIENTS["a"].ask())
        @ab.step
        def bound_method(): return pay("bound_method", bound())
        @ab.step(key=lambda: 1)
        def client_under_a_key(): return pay("client_under_a_key", edited.ask())
        @ab.step
        def resource_class(): return pay("resource_class", built.ask())
        @ab.step
        def busy_client(): return pay("busy_client", steady.ask())

        _pool = None
        def pool():
            global _pool
            _pool = _pool or threading.Event()
            return _pool
        @ab.step
        def lazy_client(): return pay("lazy_client", pool().is_set())

        def one_at_a_time(fn):
            lock = threading.Lock()
            @functools.wraps(fn)
            def wrapper():
                with lock: return fn()
            return wrapper

        @tenacity.retry(stop=tenacity.stop_after_attempt(2))
        def retried(): return "EDIT"
        @contextlib.contextmanager
        def managed(): yield "EDIT"
        @functools.singledispatch
        def dispatched(x): return "other"
        @dispatched.register
        def _(x: int): return "EDIT"
        vectorized = numpy.vectorize(lambda n: "EDIT")

        @ab.step
        def retried_helper(): return pay("retried_helper", retried())
        @ab.step
        @tenacity.retry(stop=tenacity.stop_after_attempt(2))
        def retried_step(): return pay("retried_step", "EDIT")
        @ab.step
        @one_at_a_time
        def locked_step(): return pay("locked_step", "EDIT")
        @ab.step
        def context_manager():
            with managed() as text: return pay("context_manager", text)
        @ab.step
        def single_dispatch(): return pay("single_dispatch", dispatched(1))
        @ab.step
        def library_object(): return pay("library_object", str(vectorized([1])[0]))
        @ab.step
        def module_data(): return pay("module_data", config.MODEL)
        @ab.step
        def chosen_tool(name="SEARCH"): return pay("chosen_tool", getattr(toolbox, name.lower())())
        @ab.step
        def tool_by_global(): return pay("tool_by_global", toolbox.call("SEARCH"))
    """,
    "config.py": "MODEL = 'EDIT'",
    "tools.py": "def search(): return 'EDIT'\ndef call(name): return globals()[name.lower()]()",
    "helpers.py": "import prompts\ndef shout(): return 'EDIT'\ndef whisper(): return 'same'",
    "prompts.py": "import pathlib\nSYSTEM = pathlib.Path('prompt.txt').read_text()",
    "prompt.txt": "EDIT",
    "explosive.py": "raise SystemExit('this module must not be imported')",
    "package/__init__.py": "",
    "package/outer.py": "def ask():\n    from . import inner\n    return inner.answer()",
    "package/inner.py": "def answer(): return 'EDIT'",
}
UNTOUCHED = ["unedited", "busy_client", "lazy_client"]
TOUCHED = [
    *("imported_function", "imported_data", "imported_by_a_helper", "imported_by_name"),
    *("imported_through_a_module", "module_data", "chosen_tool", "resource_class"),
    *("client_method", "client_helper", "client_setting", "client_slot", "client_in_a_dict"),
    *("client_under_a_key", "bound_method", "library_object", "single_dispatch"),
    *("retried_helper", "retried_step", "locked_step", "context_manager", "tool_by_global"),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The results and the steps paid for, of two runs before the edit and two after it."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "package").mkdir()

    def run(edit):
        for name, source in FILES.items():
            (folder / name).write_text(textwrap.dedent(source).replace("EDIT", edit))
        command = [sys.executable, "-B", "job.py", *UNTOUCHED, *TOUCHED]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    return [run(edit) for edit in ("old", "old", "new", "new")]


@pytest.mark.parametrize("step", TOUCHED)
def test_a_step_is_paid_once_before_the_edit_and_once_after(runs, step):
    assert [results[step] for results, _ in runs] == ["old", "old", "new", "new"]
    assert [step in paid for _, paid in runs] == [True, False, True, False]


@pytest.mark.parametrize("step", UNTOUCHED)
def test_a_step_that_the_edit_does_not_touch_is_paid_once(runs, step):
    assert [step in paid for _, paid in runs] == [True, False, False, False]
