"""One try of an effect or an undo."""

from __future__ import annotations

from contextlib import nullcontext
from types import CoroutineType
from typing import TYPE_CHECKING

from anabranch.branch.attempt import CURRENT_STEP
from anabranch.branch.calls import StepCall
from anabranch.client.waiting import Mode
from anabranch.model.failure import capture
from anabranch.model.messages import EffectDone
from anabranch.model.records import EffectRecord
from anabranch.model.shipping import code
from anabranch.model.task import NO_OPTIONS, thaw_arguments, unpack_call
from anabranch.worker.run import Run

if TYPE_CHECKING:
    from anabranch.worker.worker import Worker


class EffectRun(Run):
    def __init__(self, worker: Worker, effect: EffectRecord) -> None:
        call = unpack_call(effect.call)
        super().__init__(worker, effect.id, effect.id, call.code, call.arguments, NO_OPTIONS)
        self._effect = effect

    async def go(self, mode: Mode) -> None:
        effect, worker, failure = self._effect, self.worker, None
        call = StepCall(None, effect.name, None)
        call.idempotency_key = effect.id
        token = CURRENT_STEP.set(call)
        try:
            with (
                worker.telemetry.effect(effect.span, effect) if worker.telemetry else nullcontext()
            ):
                args, kwargs = thaw_arguments(self.arguments)
                result = code.unpack(self.code)(*args, **kwargs)
                if type(result) is CoroutineType:
                    await mode.finish(result)
        except BaseException as error:
            failure = capture(error)
        CURRENT_STEP.reset(token)
        with worker.lock:
            if not self.aborted:
                worker.link.post(EffectDone(self.ticket, failure))
            worker.pool.finish(self)
