"""A module that is edited and loaded again while a runtime is open."""

import colorsys
import importlib
import os
import sys

import pytest

import anabranch as ab


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes the module `edited`. Answers must differ in length, or Python may reuse its .pyc."""
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda n: (tmp_path / "edited.py").write_text(f"def answer(b): return {n}\n")
    sys.modules.pop("edited", None)


@pytest.fixture
def edited(edit):
    edit(1)
    return importlib.import_module("edited")


def pid(b):
    return os.getpid()


def test_branches_run_the_code_that_the_driver_has_loaded(open_runtime, edit, edited):
    with open_runtime() as rt:
        assert rt.run(edited.answer) == 1

        edit(22)
        importlib.reload(edited)
        outcomes = [rt.submit(edited.answer), rt.submit(lambda b: edited.answer(b))]
        assert [(it.result(), it.outcome().attempts) for it in outcomes] == [(22, 1)] * 2

        edit(333)
        del sys.modules["edited"]
        again = importlib.import_module("edited")
        with rt.branch() as b:
            assert b.submit(again.answer).result() == 333

    edit(4444)
    importlib.reload(again)
    with open_runtime() as rt:
        assert rt.run(again.answer) == 4444


def test_workers_stay_unless_new_code_was_loaded(edit):
    with ab.open(address="local", workers=1) as rt:
        first = rt.run(pid)
        edit(1)
        edited = importlib.import_module("edited")
        assert rt.run(edited.answer) == 1
        importlib.reload(colorsys)
        assert rt.run(pid) == first
        edit(22)
        assert rt.run(pid) == first


def test_a_reload_reaches_a_module_that_a_branch_imported_first(edit):
    edit(1)
    with ab.open(address="local", workers=1) as rt:
        assert rt.run(lambda b: importlib.import_module("edited").answer(b)) == 1
        edit(22)
        edited = importlib.import_module("edited")
        rt.run(pid)
        importlib.reload(edited)
        assert rt.run(edited.answer) == 22


def test_a_reload_does_not_disturb_an_unfinished_branch(edit, edited, signals):
    with ab.open(address="local", workers=1) as rt:
        slow = rt.submit(lambda b: (edited.answer(b), signals.pause("slow"))[0])
        signals.reached("slow")
        edit(22)
        importlib.reload(edited)
        try:
            for _ in range(2):
                with pytest.raises(ab.UsageError, match=r"code of edited has changed.*Wait for"):
                    rt.submit(edited.answer)
        finally:
            signals.resume("slow")
        assert slow.result() == 1
        assert rt.run(edited.answer) == 22
        assert signals.count("slow.reached") == 1


def test_a_discarded_branch_does_not_stand_in_the_way(edit, edited):
    with ab.open(address="local", workers=1) as rt:
        held = rt.branch()
        assert held.submit(edited.answer).result() == 1
        edit(22)
        importlib.reload(edited)
        held.discard()
        assert rt.run(edited.answer) == 22


def test_a_reload_is_refused_where_workers_import_from_a_copy(edit, edited, tmp_path):
    with ab.open(address="local", workers=1, runtime_env={"working_dir": str(tmp_path)}) as rt:
        edit(22)
        importlib.reload(edited)
        with pytest.raises(ab.UsageError, match=r"code of edited has changed.*open a new one"):
            rt.submit(edited.answer)
