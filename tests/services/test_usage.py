"""What needs the tools of the `dev` extra: a real Jupyter kernel, and mypy."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import PATIENCE

ROOT = Path(__file__).parents[2]


def test_types_flow():
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "tests/usage/typed_sample.py",
    ]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


class Notebook:
    def __init__(self, client):
        self.client, self.printed = client, ""

    def receive(self):
        message = self.client.get_iopub_msg(timeout=PATIENCE)
        if message["msg_type"] == "stream":
            self.printed += message["content"]["text"]
        return message

    def cell(self, source):
        """Run it, and give the text of its value."""
        request, shown = self.client.execute(dedent(source)), ""
        while True:
            message = self.receive()
            kind, content = message["msg_type"], message["content"]
            assert kind != "error", "\n".join(content["traceback"])
            if kind == "execute_result":
                shown = content["data"]["text/plain"]
            is_ours = message["parent_header"].get("msg_id") == request
            if is_ours and content.get("execution_state") == "idle":
                return shown


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    manager, client = start_new_kernel(cwd=str(tmp_path_factory.mktemp("notebook")))
    try:
        notebook = Notebook(client)
        notebook.cell("import anabranch as ab\nrt = ab.open(address='local', workers=1)")
        yield notebook
        notebook.cell("rt.close()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_blocking_and_awaiting_under_a_running_loop(notebook):
    notebook.cell("""
        import asyncio
        asyncio.get_running_loop()

        async def double(b, n):
            await asyncio.sleep(0)
            return 2 * n
    """)
    assert notebook.cell("rt.run(double, 1)") == "2"
    assert notebook.cell("await rt.submit(double, 2)") == "4"
    assert notebook.cell("[each.value for each in await rt.amap(double, [3, 4])]") == "[6, 8]"
    notebook.cell("""
        async with ab.open(address="inline") as other:
            values = other.run(double, 5), await other.submit(double, 6)
    """)
    assert notebook.cell("values") == "(10, 12)"


def test_functions_and_globals_are_redefined_between_cells(notebook):
    notebook.cell("RATE = 2\n@ab.step\ndef quote(n): return RATE * n\ndef buy(b): return quote(10)")
    assert notebook.cell("rt.run(buy)") == "20"
    notebook.cell("RATE = 3")
    assert notebook.cell("rt.run(buy)") == "30"
    notebook.cell("@ab.step\ndef quote(n): return RATE + n")
    assert notebook.cell("rt.run(buy)") == "13"
    notebook.cell("def buy(b): return -quote(10)")
    assert notebook.cell("rt.run(buy)") == "-13"


def test_classes_are_redefined_between_cells(notebook):
    notebook.cell("""
        from dataclasses import dataclass

        @dataclass
        class Order:
            total: int
            def due(self): return self.total

        def place(b): b["order"] = Order(5)
        def bill(b): return b["order"].due(), isinstance(b["order"], Order)
        rt.run(place)
    """)
    assert notebook.cell("rt.run(bill)") == "(5, True)"
    notebook.cell("""
        @dataclass
        class Order:
            total: int
            tax: int = 1
            def due(self): return self.total + self.tax
    """)
    assert notebook.cell("rt.run(bill)") == "(6, True)"
    assert notebook.cell("rt.snapshot()['order'] == Order(5, 1)") == "True"


def test_what_a_branch_says_is_shown(notebook):
    notebook.cell("""
        import logging
        from anabranch_actors import output

        rt.run(lambda b: setattr(output, "PATIENCE_SECONDS", 60))  # The machine may be slow.

        def talk(b):
            print("printed in a branch")
            logging.getLogger("shop").warning("warned in a branch")

        rt.run(talk)
    """)
    assert "printed in a branch" in notebook.printed
    assert "warned in a branch" in notebook.printed


def test_autoreload_reaches_the_workers(notebook):
    notebook.cell("""
        %load_ext autoreload
        %autoreload 2
        import os

        def edit(n):
            with open("edited.py", "w") as file:
                file.write(f"def answer(b): return {n}")
            os.utime("edited.py", (n, n))  # Autoreload goes by this alone.

        edit(1)
        import edited
    """)
    assert notebook.cell("rt.run(edited.answer)") == "1"
    for n in "22", "333":  # It reloads the module at first, and then patches the function.
        notebook.cell(f"edit({n})")
        assert notebook.cell("edited.answer(None), rt.run(edited.answer)") == f"({n}, {n})"
    notebook.cell("%autoreload 0")


@pytest.mark.parametrize(
    ("expression", "telling"),
    [
        ("rt", "Runtime"),
        ("handle", "committed"),
        ("handle.outcome()", "value='tea'"),
        ("rt.snapshot()", "revision="),
        ("rt.history('drink')", "'tea'"),
        ("rt.stats()", "committed"),
        ("rt.explain(handle.id)", "brew"),
        ("rt.branch()", "revision"),
        ("ab.task(brew, 'tea').options(tag='morning')", "morning"),
        ("ab.Rule('stock/', at_least=0)", "stock/"),
        ("ab.resource(brew)", "brew"),
    ],
)
def test_reprs_are_readable(notebook, expression, telling):
    notebook.cell("""
        def brew(b, drink):
            b["drink"] = drink
            return drink

        handle = rt.submit(brew, "tea")
        await handle
    """)
    shown = notebook.cell(expression)
    assert telling in shown
    assert " at 0x" not in shown
