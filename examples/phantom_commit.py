"""Forty units must not become -25: a plan made on old stock does not merge."""

import anabranch as ab


def ship(b: ab.Branch, units: int) -> str:
    if b["stock"] < units:
        return "backorder"
    b.add("stock", -units)
    return "shipped"


with ab.open(initial={"stock": 40}) as rt:
    plan = rt.branch()  # Held by hand, so that the rival is sure to get in first.
    assert ship(plan, 30) == "shipped"
    assert rt.run(ship, 35) == "shipped"

    outcome = plan.merge()
    [cause] = outcome.causes
    print(f"The plan to ship 30 is {outcome.status}: {cause}")
    assert (outcome.status, cause.seen, cause.now) == ("stale", 40, 5)
    assert rt.snapshot()["stock"] == 5

with ab.open(initial={"stock": 40}) as rt:
    # A submitted branch that turns out stale is replayed, so each order gets a true answer.
    orders = {units: rt.submit(ship, units) for units in (30, 35)}
    answers = {order.result(): units for units, order in orders.items()}
    stock = rt.snapshot()["stock"]
    print(f"Side by side: {answers['shipped']} shipped, {answers['backorder']} on backorder")
    assert stock == 40 - answers["shipped"]
