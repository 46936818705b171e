"""A user's own script, package and test, each in a process of its own, on Ray."""

import subprocess
import sys
from textwrap import dedent

SHOP = """
import logging
import os
import sys
from dataclasses import dataclass

import anabranch as ab

log = logging.getLogger("shop")


@dataclass
class Order:
    total: int


@ab.step
def quote(quantity):
    return 3 * quantity


def buy(b, quantity):
    b["order"] = Order(quote(quantity))
    print("printed in a branch")
    print("complained in a branch", file=sys.stderr)
    log.warning("warned in a branch")
    log.info("noted in a branch")
    log.debug("whispered in a branch")
    return os.getpid()


def check():
    with ab.open(address="local", workers=1) as rt:
        assert rt.run(buy, 2) != os.getpid()
        assert rt.snapshot()["order"] == Order(6)
    print("checked")
"""


def python(folder, files, *args):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(dedent(text))
    run = subprocess.run(
        [sys.executable, *args], cwd=folder, capture_output=True, text=True, timeout=100
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run


def test_a_script_and_what_its_branches_say(tmp_path):
    main = 'logging.basicConfig(level=logging.INFO, format="%(name)s says %(message)s")\ncheck()'
    run = python(tmp_path, {"bin/shop.py": SHOP + main}, "bin/shop.py")
    assert run.stdout.count("printed in a branch") == run.stdout.count("checked") == 1
    assert run.stderr.count("complained in a branch") == 1
    assert run.stderr.count("warned in a branch") == 1
    assert "shop says noted in a branch" in run.stderr
    assert "whispered" not in run.stderr


def test_a_package(tmp_path):
    main = """
        import anabranch as ab
        from .orders import Order, check

        def discount(b):
            from .prices import OFF

            return Order(b["order"].total - OFF)

        check()
        with ab.open(address="local", workers=1, initial={"order": Order(6)}) as rt:
            print(rt.run(discount))
    """
    files = {"__init__": "", "__main__": main, "orders": SHOP, "prices": "OFF = 1"}
    run = python(tmp_path, {f"shop/{name}.py": text for name, text in files.items()}, "-m", "shop")
    assert "checked" in run.stdout
    assert "Order(total=5)" in run.stdout
    assert "warned in a branch" in run.stderr


def test_pytest(tmp_path):
    tests = """
def test_buying():
    check()


def test_an_assertion_in_a_branch():
    def audit(b):
        assert b.get("stock") == 7, "no stock"

    with ab.open(address="local", workers=1) as rt:
        error = rt.submit(audit).outcome().error
    assert type(error) is AssertionError and "no stock" in str(error)
"""
    run = python(tmp_path, {"checks/test_shop.py": SHOP + tests}, "-m", "pytest", "-q")
    assert "2 passed" in run.stdout
