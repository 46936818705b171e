"""Sixty orders compete for forty units of stock, and the job checks that none was oversold.

    anabranch submit --address URL --env ANABRANCH_LOG=postgresql://... examples/cluster_job.py

Each branch has an id, so a second run on the same log ships nothing twice.
"""

import os
import sys
import time

import anabranch as ab

SKUS = ["bolt", "gear", "nut", "pin"]
UNITS = 10
ORDERS = 60


@ab.step
def write_confirmation(order: int, sku: str) -> str:
    time.sleep(0.05)  # Stands for a model call.
    return f"Order {order}: one {sku} is on its way."


def fulfil(b: ab.Branch, order: int) -> bool:
    sku = SKUS[order % len(SKUS)]
    if not b.at_least(f"example/stock/{sku}", 1):
        return False
    b[f"example/order/{order}"] = write_confirmation(order, sku)
    b.add(f"example/stock/{sku}", -1)
    return True


def stock_up(b: ab.Branch) -> None:
    b.update({f"example/stock/{sku}": UNITS for sku in SKUS})


def main() -> None:
    with ab.open(os.environ.get("ANABRANCH_LOG")) as rt:
        rt.run(ab.task(stock_up).options(id="example/stock-up"))
        outcomes = rt.map(fulfil, range(ORDERS), id="example/order")
        state = rt.snapshot()
        stock, confirmed = state.scan("example/stock/"), len(state.scan("example/order/"))

    merged = sum(outcome.merged for outcome in outcomes)
    shipped = sum(outcome.value is True for outcome in outcomes)
    print(f"{merged} orders merged: {shipped} shipped, {sum(stock.values())} units left")
    if merged != ORDERS or any(stock.values()) or not shipped == confirmed == UNITS * len(SKUS):
        sys.exit(f"Not what a serial run gives: {confirmed} confirmations, and stock is {stock}")


if __name__ == "__main__":
    main()
