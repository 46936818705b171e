"""Carries an exception to another process."""

import traceback
from contextlib import suppress
from typing import Any

from anabranch.model.errors import AnabranchError
from anabranch.model.records import Failure
from anabranch.model.shipping import travel

_TEXT_MAX = 20_000
_HEADING = "\nOn the worker:\n"


def capture(error: BaseException) -> Failure:
    summary = traceback.TracebackException.from_exception(error)
    trace = "".join(summary.format())[-_TEXT_MAX:] if error.__traceback__ else ""
    message = str(summary)[:_TEXT_MAX]
    return Failure(type(error).__name__, _printable(message), _printable(trace), _pickled(error))


def rebuild(failure: Failure) -> BaseException:
    """The exception itself if it can be loaded here, else one of ours that tells of it."""
    error: BaseException = AnabranchError(f"{failure.type}: {failure.message}")
    if failure.pickled is not None:
        with suppress(AnabranchError):
            error = travel.loads(failure.pickled)
    if failure.traceback:
        # The text already quotes the notes that the error's way through its children added.
        own = [note for note in getattr(error, "__notes__", ()) if not note.startswith(_HEADING)]
        error.__notes__ = [*own, _HEADING + failure.traceback.rstrip()]
    return error


def _pickled(error: BaseException) -> bytes | None:
    if not isinstance(error, Exception):
        return None  # Raised in the caller, a SystemExit or the like would end the wrong program.
    # Pickle calls __init__ with `args`, which breaks or garbles most classes that define their own.
    state = {name: value for name, value in vars(error).items() if name != "outcome"}
    for form in error, _Parts(error, error.args, state), _Parts(error, (str(error),), {}):
        with suppress(Exception):
            pickled = travel.dumps(form, "the error")
            if form is not error or str(travel.loads(pickled)) == str(error):
                return pickled
    return None


class _Parts:
    def __init__(self, error: Exception, args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self.parts = type(error), args, state

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, self.parts


def _assemble(kind: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
