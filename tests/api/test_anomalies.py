"""The anomalies that Hermitage names, with branches held by hand."""

import pytest


@pytest.fixture
def pair(rt):
    rt.run(lambda b: b.update({"row/1": 10, "row/2": 20}))
    return rt.branch(), rt.branch()


def test_g0_dirty_writes(rt, pair):
    one, two = pair
    one["row/1"], two["row/1"] = 11, 12
    one["row/2"], two["row/2"] = 21, 22
    assert (one.merge().status, two.merge().status) == ("committed", "conflict")
    assert dict(rt.snapshot()) == {"row/1": 11, "row/2": 21}


def test_g1a_aborted_reads(pair):
    one, two = pair
    one["row/1"] = 101
    assert two["row/1"] == 10
    one.discard()
    assert two["row/1"] == 10
    assert two.merge().merged


def test_g1b_intermediate_reads(pair):
    one, two = pair
    one["row/1"] = 101
    assert two["row/1"] == 10
    one["row/1"] = 11
    assert one.merge().merged
    assert two.scan("row/") == {"row/1": 10, "row/2": 20}


def test_g1c_circular_information_flow(pair):
    one, two = pair
    one["row/1"], two["row/2"] = 11, 22
    assert (one["row/2"], two["row/1"]) == (20, 10)
    assert (one.merge().status, two.merge().status) == ("committed", "stale")


def test_otv_observed_transaction_vanishes(rt, pair):
    one, _ = pair
    one.update({"row/1": 11, "row/2": 19})
    one.merge()
    two, three = rt.branch(), rt.branch()
    two.update({"row/1": 12, "row/2": 18})
    assert three["row/1"] == 11
    assert two.merge().merged
    assert three["row/2"] == 19
    assert three.merge().status == "committed"


def test_pmp_predicate_many_preceders(pair):
    one, two = pair
    assert 30 not in one.scan("row/").values()
    two["row/3"] = 30
    two.merge()
    assert list(one.scan("row/")) == ["row/1", "row/2"]
    one["count"] = 2
    assert [(cause.kind, cause.key) for cause in one.merge().causes] == [("scan", "row/3")]


def test_p4_lost_update(rt, pair):
    for branch in pair:
        branch["row/1"] += 1
    assert [branch.merge().status for branch in pair] == ["committed", "stale"]
    assert rt.snapshot()["row/1"] == 11


def test_g_single_read_skew(pair):
    one, two = pair
    assert one["row/1"] == 10
    two["row/1"], two["row/2"] = two["row/1"] + 2, two["row/2"] - 2
    two.merge()
    assert one["row/2"] == 20
    del one["row/2"]
    assert one.merge().status == "stale"


def test_g2_item_write_skew(pair):
    for key, branch in zip(("row/1", "row/2"), pair, strict=True):
        branch[key] = branch["row/1"] + branch["row/2"]
    assert [branch.merge().status for branch in pair] == ["committed", "stale"]


def test_g2_anti_dependency_cycles(rt, pair):
    for key, branch in zip(("row/3", "row/4"), pair, strict=True):
        assert len(branch.scan("row/")) == 2
        branch[key] = 30
    assert [branch.merge().status for branch in pair] == ["committed", "stale"]
    assert "row/4" not in rt.snapshot()
