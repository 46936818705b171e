"""Bookkeeping costs no rerun: an epoch bump and equal writes leave a branch's work mergeable."""

import anabranch as ab


def review(b: ab.Branch) -> None:
    b["report"] = "Gears sold out twice in May."  # The same text, under another tag.
    b["report.meta"] = {"reviewed": True}
    b["status"] = "done"


with ab.open(initial={"report": "Gears sold out twice in May."}) as rt:
    executor = rt.branch(tag="executor")
    executor["summary"] = executor["report"].split()[0]
    executor["status"] = "done"

    rt.run(ab.task(review).options(tag="reviewer"))
    rt.compact()

    outcome = executor.merge()
    print(f"The executor is {outcome.status} over {', '.join(sorted(outcome.phantoms))}")
    assert outcome.status == "rebased"
    assert outcome.phantoms == {"epoch", "other_keys", "provenance", "same_value"}
    assert rt.snapshot()["summary"] == "Gears"
