"""LangChain's model cache, kept in the current branch's memory of steps.

LangChain asks before a model call and tells after it, but says nothing of one that fails. So a call
takes its place among equal calls only once it has finished, and nothing ever waits for it.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any, Final
from weakref import WeakKeyDictionary

from langchain_core.caches import BaseCache
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, Generation

from anabranch.branch.attempt import Attempt
from anabranch.branch.calls import Measured, StepCall, current_attempt
from anabranch.client.waiting import AWAITING, BLOCKING, Mode, drive
from anabranch.integrations.langgraph.prompts import Prompt, read_prompt
from anabranch.integrations.langgraph.settings import Settings
from anabranch.model.identity.bytecode import hash_of
from anabranch.model.records import Cost
from anabranch.model.values import codec

_NAME: Final = "model"

# When and how each call under way began, by its prompt, `llm_string` and the id of its model.
_began: WeakKeyDictionary[Attempt, dict[tuple[str, str, int], list[tuple[float, Settings]]]]
_began = WeakKeyDictionary()


class BranchCache(BaseCache):
    """Makes each model call in a branch a step, named "model". Outside a branch it does nothing."""

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        attempt = current_attempt()
        if attempt is None:
            return None
        attempt.check_signal()
        asked, settings = read_prompt(prompt), Settings()
        model: list[object] = [llm_string, settings.digest()]
        for with_ids in True, False:
            call = _claim(attempt, asked, model, with_ids=with_ids)
            if (earlier := call.reuse()) is not None:
                assert earlier.result is not None
                with Measured(call):
                    return list(codec.decode(earlier.result))
            call.give_back_key()
        call.begin()
        with attempt.scope.site.lock:
            attempt.check_signal()
            attempt.steps_flying += 1
            under_way = _began.setdefault(attempt, defaultdict(list))
            under_way[prompt, llm_string, id(settings.model)].append((perf_counter(), settings))
        return None

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        drive(_record(BLOCKING, prompt, llm_string, return_val))

    def clear(self, **kwargs: Any) -> None:
        """There is nothing to clear: a branch's calls are forgotten with the branch."""

    async def alookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        return self.lookup(prompt, llm_string)

    async def aupdate(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        await _record(AWAITING, prompt, llm_string, return_val)

    def __repr__(self) -> str:
        return "BranchCache()"


async def _record(mode: Mode, prompt: str, model: str, replies: Sequence[Generation]) -> None:
    attempt = current_attempt()
    if attempt is None:
        return
    seconds, settings = _land(attempt, prompt, model)
    asked, said = read_prompt(prompt), _said(replies)
    # A reply that quotes the id of a tool call fits only a conversation with those very ids.
    quotes = any(id in said for id in asked.call_ids)
    call = _claim(attempt, asked, [model, settings.digest()], with_ids=quotes)
    call.cost = _cost(replies)
    with Measured(call, seconds):
        try:
            raw = codec.encode(list(replies), "the model's reply")
        except BaseException:
            call.fail()
            raise
        if (stored := call.finish(raw)) is not None:
            await mode.wait(stored)


def _claim(attempt: Attempt, asked: Prompt, model: list[object], *, with_ids: bool) -> StepCall:
    inputs = {"model": hash_of(model), "prompt": hash_of([asked.text])}
    if with_ids:
        inputs["tool call ids"] = hash_of(asked.call_ids)
    call = StepCall(attempt, _NAME, inputs)
    call.claim_key()
    return call


def _land(attempt: Attempt, prompt: str, model: str) -> tuple[float, Settings]:
    """How many seconds the call took, and the settings that it began with."""
    now = Settings()
    key = prompt, model, id(now.model)
    with attempt.scope.site.lock:
        under_way = _began.get(attempt, {})
        if key not in under_way:
            return 0.0, now
        attempt.steps_flying -= 1
        began, settings = under_way[key].pop()
        if not under_way[key]:
            del under_way[key]
    settings.leave_out_tallies(now)
    return perf_counter() - began, settings


def _messages(replies: Sequence[Generation]) -> list[AIMessage]:
    messages = (reply.message for reply in replies if isinstance(reply, ChatGeneration))
    return [message for message in messages if isinstance(message, AIMessage)]


def _said(replies: Sequence[Generation]) -> str:
    parts = [(message.content, message.tool_calls) for message in _messages(replies)]
    return json.dumps(parts, default=str, ensure_ascii=False)


def _cost(replies: Sequence[Generation]) -> Cost:
    """Where one request gives several replies, each carries the usage of all."""
    usages = [message.usage_metadata for message in _messages(replies)]
    totals = [usage.get("total_tokens", 0) for usage in usages if usage]
    return {"tokens": float(max(totals))} if totals else {}
