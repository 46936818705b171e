"""A depth-3 beam search in nested branches. Every path writes freely, and the best one merges."""

import time

import anabranch as ab

TARGET, DEPTH, WIDTH = 24, 3, 2
MOVES = {"+1": lambda n: n + 1, "+5": lambda n: n + 5, "*2": lambda n: n * 2}


@ab.step
def propose(number: int) -> list[str]:
    time.sleep(0.02)  # Stands for a model call, which ranks the moves.
    return sorted(MOVES, key=lambda move: abs(TARGET - MOVES[move](number)))[:WIDTH]


def play(b: ab.Branch, move: str, depth: int) -> int:
    b["number"] = MOVES[move](b["number"])
    b.append("path", move)
    return search(b, depth + 1)


def search(b: ab.Branch, depth: int) -> int:
    if depth == DEPTH:
        return b["number"]
    beam = [ab.task(play, move, depth) for move in propose(b["number"])]
    return b.best_of(beam, score=lambda number: -abs(TARGET - number)).result()


with ab.open(initial={"number": 7}) as rt:
    found = rt.run(search, 0)
    path, revisions, calls = rt.snapshot()["path"], len(rt.history()), rt.stats().steps_run

print(f"7 {' '.join(path)} = {found}, after {calls} calls and in {revisions} revision")
assert (path, found) == (["*2", "+5", "+5"], TARGET)  # Always taking the first move gives 29.
assert (calls, revisions) == (1 + WIDTH + WIDTH**2, 1)
