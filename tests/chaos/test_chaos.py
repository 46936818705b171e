import anabranch as ab
from tests.chaos.audit import audit
from tests.chaos.load import act
from tests.chaos.storm import Storm


def test_kills_under_load_lose_and_double_nothing(tmp_path, signals):
    log = str(tmp_path / "state.db")
    Storm(log, signals, keys=1000, seed=1).blow(kills=4)
    assert audit(log, signals) == []

    # The audit can fail: double one merge, and lose another.
    doubled, lost = (line.split()[0] for line in signals.lines("acknowledged")[-2:])
    with ab.open(log, address="inline") as rt:
        rt.run(act, doubled, signals)
        rt.run(lambda b: b.pop(f"done/{lost}"))
    problems = audit(log, signals)
    assert f"{doubled} merged 2 times" in problems
    assert f"{lost} was acknowledged, and is lost" in problems
