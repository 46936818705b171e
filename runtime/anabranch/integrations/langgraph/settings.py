"""The settings of the model that is calling the cache.

LangChain tells a cache only what a model chooses to declare, and some do not declare even their
name. So the model is found on the stack, and its fields are read.
"""

from __future__ import annotations

import sys
import traceback
from itertools import islice
from typing import Final
from weakref import WeakKeyDictionary

from langchain_core.language_models import BaseChatModel, BaseLanguageModel

from anabranch.model.identity.bytecode import hash_of
from anabranch.model.identity.walk import Walk

_FRAMES_MAX: Final = 8
_BOOKKEEPING: Final = frozenset(BaseChatModel.model_fields)

# By class, the fields that a call was seen to change, such as a counter. They are no settings.
_state: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()


class Settings:
    """As they are when a call begins. Empty if the cache was not called by a model."""

    def __init__(self) -> None:
        frames = islice(traceback.walk_stack(sys._getframe()), _FRAMES_MAX)
        callers = (frame.f_locals.get("self") for frame, _ in frames)
        self.model = next((it for it in callers if isinstance(it, BaseLanguageModel)), None)
        self._state = _state.setdefault(type(self.model), set())
        self._fields = self._read()

    def digest(self) -> bytes:
        return hash_of([item for item in self._fields.items() if item[0] not in self._state])

    def leave_out_changes(self, later: Settings) -> None:
        self._state |= {name for name, it in self._fields.items() if later._fields.get(name) != it}

    def _read(self) -> dict[str, bytes]:
        model = self.model
        if model is None or (isinstance(model, BaseChatModel) and model.is_lc_serializable()):
            return {}
        names = sorted(type(model).model_fields.keys() - _BOOKKEEPING - self._state)
        return {it: hash_of([Walk().token(getattr(model, it, None), strict=False)]) for it in names}
