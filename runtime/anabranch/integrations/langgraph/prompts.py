"""What counts in a prompt: all that the model is told, but not the random ids that it carries."""

from __future__ import annotations

import json
from typing import Any, Final, NamedTuple

_SERIALIZED_MESSAGES: Final = '[{"lc": 1, '
# Never sent to a model. LangChain even rewrites the usage of a reply that it takes from a cache.
_BOOKKEEPING: Final = ("id", "response_metadata", "usage_metadata", "artifact")
_ID_FIELDS: Final = ("id", "call_id", "tool_call_id", "tool_use_id")


class Prompt(NamedTuple):
    text: str  # With each tool call's id replaced by its place in `call_ids`.
    call_ids: list[str]


def read_prompt(prompt: str) -> Prompt:
    """A chat model's prompt is its messages as JSON, and a completion model's is any text."""
    try:
        messages = json.loads(prompt) if prompt.startswith(_SERIALIZED_MESSAGES) else None
    except ValueError:
        messages = None
    if messages is None:
        return Prompt(prompt, [])
    places: dict[str, int] = {}
    for message in messages:
        if isinstance(message, dict) and isinstance(fields := message.get("kwargs"), dict):
            _renumber(fields, places)
    return Prompt(json.dumps(messages), list(places))


def _renumber(fields: dict[str, Any], places: dict[str, int]) -> None:
    for name in _BOOKKEEPING:
        fields.pop(name, None)
    calls = [
        call
        for name in ("tool_calls", "invalid_tool_calls", "tool_call_chunks")
        for call in fields.get(name) or ()
    ]
    for id in (*(call.get("id") for call in calls), fields.get("tool_call_id")):
        if isinstance(id, str):
            places.setdefault(id, len(places))
    # Providers repeat a call in their own form. An id deeper down, as in its arguments, is data.
    blocks = fields["content"] if isinstance(fields.get("content"), list) else ()
    repeats = fields.get("additional_kwargs", {}).get("tool_calls") or ()
    for part in (fields, *calls, *blocks, *repeats):
        for name in _ID_FIELDS:
            if isinstance(part, dict) and isinstance(id := part.get(name), str) and id in places:
                part[name] = places[id]
