"""A log of each format must open, whole, for good. Never regenerate a fixture."""

import datetime
import shutil
from decimal import Decimal
from pathlib import Path

import anabranch as ab
from anabranch.log import read_log


def test_format_1(tmp_path):
    log = shutil.copy(Path(__file__).parent / "fixtures" / "format-1.log", tmp_path)
    with read_log(log) as reader:
        assert reader.verify() == []
    with ab.open(log, address="inline") as rt:
        assert dict(rt.snapshot()) == {
            "stock/a": 5,
            "typed": (Decimal("1.10"), {1, 2}, datetime.date(2020, 1, 2)),
            "text": "x" * 70_000,
            "list": [*range(2000), "last"],
        }
        assert [revision.name for revision in rt.history()] == ["reserve", "fill", "notify"]
        assert rt.snapshot().provenance("stock/a") == ab.Provenance("order-1", "sales", 1)
        assert rt.snapshot(at=0)["gone"] is None
        assert rt.stats().outcomes == {"committed": 3, "stale": 1}
        assert [(effect.name, effect.status) for effect in rt.effects()] == [("truediv", "dead")]
        assert rt.run(ab.task(lambda b: "again").options(id="order-1")) is None
        assert rt.submit(lambda b: b.add("stock/a", -6)).outcome().status == "rejected"
