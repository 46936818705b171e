"""Two hundred orders fight over one counter. Many are replayed, and none pays twice."""

import time

import anabranch as ab


@ab.step
def write_reply(order: int) -> str:
    time.sleep(0.05)  # Stands for a model call.
    ab.charge(usd=0.01)
    return f"Thank you for order {order}."


def fulfil(b: ab.Branch, order: int) -> bool:
    b[f"reply/{order}"] = write_reply(order)
    if b["stock"] < 1:
        return False
    b["stock"] -= 1
    return True


with ab.open(initial={"stock": 150}) as rt:
    shipped = sum(outcome.unwrap() for outcome in rt.map(fulfil, range(200), progress=True))
    stock, stats = rt.snapshot()["stock"], rt.stats()

print(f"{shipped} shipped, {stock} left")
print(f"{stats.steps_run} calls run, {stats.steps_reused} reused: ${stats.saved['usd']:.2f} saved")
assert (shipped, stock, stats.steps_run) == (150, 0, 200)
