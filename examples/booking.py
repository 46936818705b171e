"""Two branches each put a room on hold. The winner's is confirmed, and the loser's is released."""

import tempfile
from pathlib import Path

import anabranch as ab

PRICES = {"harbour": 180, "station": 120}


def release(hold: Path, desk: Path, hotel: str) -> None:
    hold.unlink(missing_ok=True)


@ab.step(undo=release)
def hold_room(desk: Path, hotel: str) -> Path:
    hold = desk / f"{hotel}-{ab.idempotency_key()}"  # A repeated call finds the same hold.
    hold.write_text("held")
    return hold


def confirm(hold: Path) -> None:
    hold.write_text("confirmed")


def book(b: ab.Branch, desk: Path, hotel: str) -> int:
    b.after_commit(confirm, hold_room(desk, hotel))
    b["trip/hotel"] = hotel
    b.add("trip/funds", -PRICES[hotel])
    return PRICES[hotel]


with tempfile.TemporaryDirectory() as folder:
    desk = Path(folder)  # Stands for the hotels' booking service.
    with ab.open(initial={"trip/funds": 500}) as rt:
        options = [ab.task(book, desk, hotel) for hotel in PRICES]
        rt.best_of(options, score=lambda price: -price).result()
        assert rt.stats().steps_run == 2
        assert dict(rt.snapshot()) == {"trip/funds": 380, "trip/hotel": "station"}

    # Leaving the block waited for the effect and the undo.
    rooms = {hold.name.partition("-")[0]: hold.read_text() for hold in desk.iterdir()}

print(f"The hotels now have: {rooms}")
assert rooms == {"station": "confirmed"}
