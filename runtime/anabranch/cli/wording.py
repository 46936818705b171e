"""Values, costs and causes in a few words, for the terminal and the report alike."""

import json
from datetime import UTC, datetime
from typing import Any, Final

from anabranch.model.history import StepReport
from anabranch.model.outcome import ABSENT, Cause
from anabranch.model.records import Cost

_BRIEF_CHARACTERS: Final = 60
_to_json: Final = json.JSONEncoder(ensure_ascii=False).encode


def printable(text: str) -> str:
    """The text on one line, with whatever could steer a terminal or fail to encode spelt out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def clipped(text: str, most: int = _BRIEF_CHARACTERS) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def brief(value: Any) -> str:
    return "(absent)" if value is ABSENT else clipped(_to_json(value))


def differing_fields(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    # As text, since 1, 1.0 and true are different values.
    names = before | after
    return [it for it in names if repr(before.get(it, ABSENT)) != repr(after.get(it, ABSENT))]


def grew(before: Any, after: Any) -> bool:
    """Whether a list gained items at its end."""
    lists = isinstance(before, list) and isinstance(after, list)
    return lists and len(after) > len(before) and after[: len(before)] == before


def contrast(before: Any, after: Any) -> tuple[str, str]:
    """Two values in brief. What they share is left out, so that clipping keeps the difference."""
    if isinstance(before, dict) and isinstance(after, dict):
        fields = differing_fields(before, after)
        if 0 < len(fields) < len(before | after):
            return _some_fields(before, fields), _some_fields(after, fields)
    if before and grew(before, after):
        shared = counted(len(before), "item")
        return f"[{shared}]", clipped(f"[{shared}, {_to_json(after[len(before) :])[1:]}")
    return brief(before), brief(after)


def _some_fields(value: dict[str, Any], fields: list[str]) -> str:
    shown = {name: value[name] for name in fields if name in value}
    return clipped(f"{{..., {_to_json(shown)[1:]}") if shown else "{...}"


def what_changed(cause: Cause) -> str:
    """A cause as a sentence, less its rival."""
    seen, now = contrast(cause.seen, cause.now)
    match cause.kind:
        case "existence":
            return f"{cause.key} was {'deleted' if cause.seen else 'created'}"
        case "scan":
            return f"{cause.key} {'left' if cause.now is ABSENT else 'joined'} the keys it scanned"
        case "bound":
            return f"{cause.key} went from {seen} to {now}, across a bound that it tested"
        case "write":
            return f"{cause.key}, which it was to overwrite, went from {seen} to {now}"
        case "rule":
            return f"{cause.key} is now {brief(cause.now)}, so merging could break a rule"
        case "epoch":
            return f"the epoch, which its contract names, went from {seen} to {now}"
        case "provenance":
            return f"the tag of {cause.key}, which its contract names, went from {seen} to {now}"
        case "revision":
            return f"{cause.key} went from {seen} to {now}, and its contract allows no change"
        case "id":
            return f"the id {now} of one of its children had merged elsewhere"
        case "value":
            return f"{cause.key} was {seen} and is now {now}"


def step_text(step: StepReport) -> str:
    cost = cost_text(step.cost)
    if step.reused:
        return f"{step.name} was reused" + (cost and f", saving {cost}")
    ran = f"{step.name} ran{' again' if step.changed else ''}" + (cost and f" for {cost}")
    return f"{ran}, since {', '.join(step.changed)} changed" if step.changed else ran


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def amount(number: float) -> str:
    return f"{number:.4g}" if abs(number) < 1 else f"{number:,.2f}".removesuffix(".00")


def cost_text(cost: Cost) -> str:
    return ", ".join(f"{amount(number)} {unit}" for unit, number in cost.items())


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
