"""A router gives each order to two executors, and a critic merges one of their plans.

The orders run side by side over one inventory. The critic sees only plans that still hold.
"""

import time

import anabranch as ab

FEES = {"north": 4, "south": 9}
ORDERS = {"o1": 30, "o2": 35, "o3": 25}


@ab.step
def quote(warehouse: str, units: int) -> int:
    time.sleep(0.05)  # Stands for a model call.
    return FEES[warehouse] * units


def execute(b: ab.Branch, order: str, warehouse: str) -> int:
    price = quote(warehouse, ORDERS[order])
    if b[f"stock/{warehouse}"] < ORDERS[order]:
        raise ab.Reject(f"{warehouse} has too little")
    b[f"stock/{warehouse}"] -= ORDERS[order]
    b[f"shipment/{order}"] = warehouse
    return price


def cheapest(candidates: list[ab.Candidate[int]]) -> ab.Candidate[int]:
    return min(candidates, key=lambda candidate: candidate.value)


with ab.open(initial={"stock/north": 40, "stock/south": 40}) as rt:
    routed = {
        order: rt.best_of([ab.task(execute, order, place) for place in FEES], critic=cheapest)
        for order in ORDERS
    }
    outcomes = {order: handle.outcome() for order, handle in routed.items()}
    state = dict(rt.snapshot())

for order, outcome in outcomes.items():
    print(f"{order}: {outcome.status}, from {state.get(f'shipment/{order}', 'nowhere')}")

# Each warehouse can fill any one order and no two, so the last to merge finds no plan.
filled = {state[f"shipment/{order}"]: order for order in ORDERS if outcomes[order].merged}
assert [outcome.status for outcome in outcomes.values()].count("rejected") == 1
assert all(state[f"stock/{place}"] == 40 - ORDERS[filled[place]] for place in FEES)
assert outcomes[filled["north"]].revision == 1  # The first got the cheaper one.
