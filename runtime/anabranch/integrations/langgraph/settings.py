"""The settings of the model that is calling the cache.

LangChain tells a cache only what a model chooses to declare, and some declare nothing, not even
their name. So the model is found on the stack, and such a one has its attributes read.
"""

from __future__ import annotations

import sys
import traceback
from contextlib import suppress
from itertools import islice
from typing import Any, Final
from weakref import WeakKeyDictionary

from langchain_core.language_models import BaseChatModel, BaseLanguageModel

from anabranch.model.identity.bytecode import hash_of
from anabranch.model.identity.fingerprint import Incomparable, digest
from anabranch.model.identity.kinds import is_library
from anabranch.model.identity.walk import Walk

_FRAMES_MAX: Final = 8
_BOOKKEEPING: Final = frozenset(BaseChatModel.model_fields)

# By class, the numbers and lists that a call was seen to change. They tally calls, and set nothing.
_tallies: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()


class Settings:
    """As they are when a call begins."""

    def __init__(self) -> None:
        frames = islice(traceback.walk_stack(sys._getframe()), _FRAMES_MAX)
        callers = (frame.f_locals.get("self") for frame, _ in frames)
        self.model = next((it for it in callers if isinstance(it, BaseLanguageModel)), None)
        self._tallies = _tallies.setdefault(type(self.model), set())
        found = {k: v for k, v in _undeclared(self.model).items() if k not in self._tallies}
        self._digests = {name: _digest(value) for name, value in found.items()}
        self._may_tally = [name for name in found if type(found[name]) in (int, float, list)]

    def digest(self) -> bytes:
        return hash_of(sorted(it for it in self._digests.items() if it[0] not in self._tallies))

    def leave_out_tallies(self, later: Settings) -> None:
        self._tallies |= {k for k in self._may_tally if later._digests.get(k) != self._digests[k]}


def _undeclared(model: BaseLanguageModel[Any] | None) -> dict[str, object]:
    if model is None or (isinstance(model, BaseChatModel) and model.is_lc_serializable()):
        return {}
    if model._identifying_params:
        return {}
    attributes = dict(model) | (model.__pydantic_private__ or {})
    return {name: value for name, value in attributes.items() if name not in _BOOKKEEPING}


def _digest(value: object) -> bytes:
    """A library's client is left out, as it is from a step's inputs."""
    if not is_library(type(value).__module__):
        with suppress(Incomparable):
            return digest(value)
    return hash_of([Walk().token(value, strict=False)])
