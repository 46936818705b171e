"""A fake chat model that behaves as a provider does: random ids, token usage, and a bill."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from anabranch.integrations.langgraph import BranchCache

TOKENS = 10


class FakeModel(BaseChatModel):
    signals: Any
    answer: Callable
    temperature: float = 0.0

    @property
    def _llm_type(self):
        return "fake"

    @property
    def _identifying_params(self):
        return {"temperature": self.temperature}

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.signals.note("paid", messages[-1].text)
        reply = self.answer(messages)
        reply = AIMessage(reply) if isinstance(reply, str) else reply
        reply.id, reply.response_metadata = str(uuid4()), {"request": str(uuid4())}
        reply.usage_metadata = {"input_tokens": 7, "output_tokens": 3, "total_tokens": TOKENS}
        return ChatResult(generations=[ChatGeneration(message=reply)])


def sample(messages):
    return str(uuid4())


def model_of(signals, answer=sample, **settings):
    return FakeModel(signals=signals, answer=answer, cache=BranchCache(), **settings)


def tool_call(name, **args):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": f"call_{uuid4()}"}])
