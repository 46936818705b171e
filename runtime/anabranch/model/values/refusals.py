"""Why a value cannot be written, and where in it the cause lies."""

from __future__ import annotations

from itertools import islice
from typing import Any, Final

from anabranch.model.errors import LimitError, UsageError
from anabranch.model.limits import VALUE_BYTES_MAX, VALUE_DEPTH_MAX
from anabranch.model.values import instances

HERE: Final = "<this part>"  # Stands in a message for a place that is not known yet.
_PATH_CHARACTERS_MAX: Final = 200


class Stop(Exception):
    """Ends the walk, gathering the way to the cause as it rises."""

    def __init__(self) -> None:
        self.steps: list[str] = []

    def place(self, what: str) -> str:
        path = "".join(reversed(self.steps))
        if len(path) > _PATH_CHARACTERS_MAX:
            path = path[:_PATH_CHARACTERS_MAX] + "..."
        return f"{what} at {path}" if path else what


class TooLarge(Stop): ...


class TooDeep(Stop): ...


class Cyclic(Stop): ...


class CannotTravel(Stop): ...


def explain(stop: Stop, what: str) -> Exception:
    if isinstance(stop, TooLarge):
        return LimitError(
            f"{what} takes more than {VALUE_BYTES_MAX // 2**20} MB, counting an object once for "
            "each place where it appears. Split it over several keys, or store where to find it."
        )
    if isinstance(stop, TooDeep):
        return LimitError(
            f"{stop.place(what)} is nested more than {VALUE_DEPTH_MAX} deep. Flatten it, or split "
            "it over several keys."
        )
    # The place was not known on the way down. `travel` may name a part further in.
    error = stop.__cause__
    assert isinstance(error, UsageError), stop
    place = stop.place(what)
    message = str(error).replace(f"{HERE} at ", HERE) if stop.steps else str(error)
    explained = type(error)(
        message.replace(HERE, place) if HERE in message else f"in {place}: {message}"
    )
    explained.__cause__ = error.__cause__
    return explained


def step_into(owner: Any, index: int) -> str:
    if isinstance(owner, dict):
        key = next(islice(owner, index // 2, None))
        if index % 2 == 0:
            return f".keys()[{index // 2}]"
        return f".{key}" if isinstance(owner, instances.Attributes) else f"[{key!r}]"
    if owner is None:
        return ""
    return f".{owner._fields[index]}" if hasattr(owner, "_fields") else f"[{index}]"
