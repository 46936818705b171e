"""Checks what users pass in. Pydantic loads on first use, to keep `import anabranch` quick."""

import inspect
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

from anabranch.model.errors import LimitError, UsageError
from anabranch.model.limits import KEY_CHARACTERS_MAX
from anabranch.model.shipping import code

T = TypeVar("T")

_NEVER_NONE = {
    "revision",
    "concurrency",
    "effect_attempts",
    "resume_effects",
    "fn",
    "on",
    "on_conflict",
}
_NEVER_AWAITED = {"check", "same", "on_conflict", "fn", "key", "progress"}


def check_key(key: object, what: str = "key") -> str:
    """The key as a plain string, which a member of a string enum is not."""
    if type(key) is str and key.isascii() and len(key) <= KEY_CHARACTERS_MAX:
        return key
    if not isinstance(key, str):
        raise UsageError(f"a {what} must be a string, not {type(key).__name__}: {key!r:.80}")
    if len(key) > KEY_CHARACTERS_MAX:
        raise LimitError(
            f"the {what} {key[:40]!r}... has {len(key):,} characters and the limit is "
            f"{KEY_CHARACTERS_MAX:,}. Put long text in a value, under a digest of it."
        )
    try:
        return key.encode().decode()
    except UnicodeEncodeError:
        raise UsageError(f"the {what} {key!r} is not valid Unicode. Escape it.") from None


def check_settings(where: str, given: Mapping[str, object]) -> None:
    """Check each value against the type that its name has throughout the interface."""
    from pydantic import ValidationError

    for name, value in given.items():
        if value is None and name not in _NEVER_NONE:
            continue
        try:
            _adapter(name).validate_python(value, strict=True)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].lower()
            raise UsageError(f"{where}: bad {name}={value!r:.80}: {reason}") from None
        if name in _NEVER_AWAITED:
            check_not_async(where, name, value)


def check_not_async(where: str, name: str, value: object) -> None:
    if callable(value) and code.describe(value)[2]:
        raise UsageError(f"{where}: {name} is async, and nothing awaits it. Make it a plain `def`.")


def check_answer(answer: T, whose: str) -> T:
    """What a plain function returned, unless that is work yet to be done, which passes for true."""
    if type(answer) is bool:
        return answer
    if inspect.isawaitable(answer) or isinstance(answer, GeneratorType | AsyncGeneratorType):
        if isinstance(answer, CoroutineType):
            answer.close()
        raise UsageError(
            f"{whose} returned a {type(answer).__name__}, which nothing will run. "
            "Return the answer itself, from a plain `def`."
        )
    return answer


def check_names(where: str, given: Mapping[str, object], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise UsageError(
                f"{where}: unknown option {name!r}. {hint}The options are {', '.join(known)}."
            )


@cache
def _adapter(name: str) -> Any:
    from collections.abc import Callable
    from typing import Annotated, Literal

    from pydantic import Field, TypeAdapter

    count = Annotated[int, Field(ge=1, lt=2**31)]
    index = Annotated[int, Field(ge=0, lt=2**63)]
    text = Annotated[str, Field(min_length=1, max_length=KEY_CHARACTERS_MAX)]
    amounts = Mapping[text, Annotated[float, Field(ge=0, allow_inf_nan=False)]]
    function = Callable[..., Any]
    types: dict[tuple[str, ...], Any] = {
        ("id", "name", "tag", "address"): text,
        ("max_attempts", "workers", "concurrency", "effect_attempts"): count,
        ("revision", "at", "since", "keep"): index,
        ("resume_effects",): bool,
        ("progress",): function | bool,
        ("timeout",): Annotated[float, Field(gt=0)],
        ("budget", "resources", "cost"): amounts,
        ("verify", "score", "critic", "check", "same", "undo", "key", "fn"): function,
        ("on_stale",): Literal["replay", "report"],
        ("on_conflict",): Literal["reject", "overwrite"] | function,
        ("status",): Literal["pending", "dead"],
        ("runtime_env",): Mapping[str, Any],
        ("on",): Annotated[list[str], Field(min_length=1)],
    }
    return TypeAdapter(next(kind for names, kind in types.items() if name in names))
