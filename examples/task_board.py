"""A planner fills a task board, executors work side by side, and a verifier guards each merge."""

import time

import anabranch as ab


@ab.step
def write_section(topic: str, feedback: str | None) -> str:
    time.sleep(0.05)  # Stands for a model call, which forgets one source until it is told.
    forgets = topic == "risks" and feedback is None
    return f"On {topic}." if forgets else f"On {topic}. [source]"


def plan(b: ab.Branch) -> None:
    for topic in b["brief"].split(", "):
        b[f"task/{topic}"] = {"done": False, "feedback": None}


def execute(b: ab.Branch, topic: str) -> str:
    b[f"section/{topic}"] = text = write_section(topic, b[f"task/{topic}"]["feedback"])
    b.patch(f"task/{topic}", {"done": True})
    b.add("finished", 1)
    return text


def verify(b: ab.Branch, text: str) -> bool:
    if "[source]" not in text:
        raise ab.Reject("cite a source")
    return True


def send_back(b: ab.Branch, topic: str, feedback: str) -> None:
    b.patch(f"task/{topic}", {"feedback": feedback})


def open_topics(rt: ab.Runtime) -> list[str]:
    board = rt.snapshot().scan("task/")
    return [key.removeprefix("task/") for key, task in board.items() if not task["done"]]


with ab.open(initial={"brief": "market, pricing, risks"}) as rt:
    rt.run(plan)
    while topics := open_topics(rt):
        for topic, outcome in zip(topics, rt.map(execute, topics, verify=verify), strict=True):
            print(f"{topic}: {outcome.status}")
            if outcome.status == "rejected":
                rt.run(send_back, topic, str(outcome.error))
            else:
                outcome.unwrap()

    assert rt.snapshot()["finished"] == 3
    assert "cite a source" in rt.snapshot()["task/risks"]["feedback"]
    # The draft without a source never reached the board.
    [revision] = rt.history("section/risks")
    assert revision.changes["section/risks"] == (ab.ABSENT, "On risks. [source]")
