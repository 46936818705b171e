"""An object in a branch's hands, whose key a child or a patch then changes."""

from dataclasses import dataclass

import pytest

import anabranch as ab


@dataclass
class Order:
    status: str = "new"
    qty: int = 0


def extend(b):
    b["log"].append("child")


def replace(b):
    b["log"] = b["log"][:0]
    b["log"].sort()


def after_a_child(b):
    log = b["log"]
    b.submit(extend).result()
    log.append("lost")


def in_the_middle_of_a_loop(b):
    for turn in range(4):
        log = b["log"]
        b.gather([extend]).result()
        if turn == 1:
            log.append("lost")


def written_back(b):
    log = b["log"]
    b.submit(extend).result()
    log.append("would hide the child's")
    b["log"] = log


def after_a_patch(b):
    order = b["order"]
    b.patch("order", {"status": "paid"})
    order.qty = 3


@pytest.mark.parametrize(
    "work", [after_a_child, in_the_middle_of_a_loop, written_back, after_a_patch]
)
def test_a_change_that_would_be_lost_fails_the_branch(open_runtime, work):
    initial = {"log": [], "order": Order()}
    with open_runtime(initial=initial) as rt:
        with pytest.raises(ab.UsageError, match=r"Read b\['(log|order)'\] again"):
            rt.run(work)
        assert dict(rt.snapshot()) == initial


def test_an_old_object_may_be_read_moved_or_changed_once_replaced(rt):
    def work(b):
        first = b["log"] = ["first"]
        b.gather([replace]).result()
        first.append("as with a dict, this is another list")
        second = b["log"]
        b.submit(extend).result()
        second.append("archived")
        b["archive"] = second
        third = b["log"]
        b.submit(extend).result()
        b["log"].append("parent")
        return third

    assert rt.run(work) == ["child"]
    assert dict(rt.snapshot()) == {"archive": ["archived"], "log": ["child", "child", "parent"]}
