"""Each stage starts on the draft before it while that is still being verified.

When a draft falls, so does all that was built on it, and the chain resumes from there.
"""

import time

import anabranch as ab

STAGES = 6


@ab.step
def draft(previous: int, careful: bool) -> int:
    time.sleep(0.02)  # Stands for a small model, which slips once.
    return 17 if previous == 8 and not careful else 2 * previous


def extend(b: ab.Branch, stage: int, careful: bool) -> int:
    b[f"stage/{stage}"] = draft(b[f"stage/{stage - 1}"], careful)
    return stage


def verify(b: ab.Branch, stage: int) -> bool:
    time.sleep(0.1)  # Stands for a large model.
    return b[f"stage/{stage}"] == 2 * b[f"stage/{stage - 1}"]


def run_chain(rt: ab.Runtime, first: int, careful: bool) -> list[ab.Outcome[int]]:
    chain: list[ab.Handle[int]] = []
    for stage in range(first, STAGES + 1):
        task = ab.task(extend, stage, careful)
        chain.append(rt.submit(task.options(verify=verify, after=chain[-1] if chain else None)))
    outcomes = [handle.outcome() for handle in chain]
    print(f"From stage {first}:", ", ".join(outcome.status for outcome in outcomes))
    return outcomes


with ab.open(initial={"stage/0": 1}) as rt:
    outcomes = run_chain(rt, 1, careful=False)
    assert [outcome.status for outcome in outcomes[3:]] == ["rejected", "cancelled", "cancelled"]

    run_chain(rt, 1 + sum(outcome.merged for outcome in outcomes), careful=True)
    assert list(rt.snapshot().scan("stage/").values()) == [1, 2, 4, 8, 16, 32, 64]
