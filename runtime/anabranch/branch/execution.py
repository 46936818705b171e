"""Runs one attempt of a function, from its arguments to its proposal."""

from __future__ import annotations

from types import CoroutineType

from anabranch.branch.attempt import CURRENT_BRANCH, Attempt, Unmerged
from anabranch.branch.branch import Branch
from anabranch.branch.closing import gather_in, judge
from anabranch.client.waiting import Mode
from anabranch.model.errors import Reject
from anabranch.model.failure import capture
from anabranch.model.proposal import Ending, Proposal
from anabranch.model.records import Failure
from anabranch.model.shipping import code
from anabranch.model.shipping.code import Code
from anabranch.model.task import Options, thaw_arguments
from anabranch.model.values import codec

_REFUSED = Ending("rejected", Failure("Reject", "verify returned false."))


async def perform(
    attempt: Attempt, function: Code, arguments: bytes, options: Options, mode: Mode
) -> Proposal | None:
    """None if the attempt was signalled, whatever the function made of that."""
    branch, raw = Branch(attempt), None
    attempt.contract = options.contract
    token = CURRENT_BRANCH.set(branch)
    try:
        args, kwargs = thaw_arguments(arguments)
        value = code.unpack(function)(branch, *args, **kwargs)
        if type(value) is CoroutineType:
            value = await (value if function.is_async else mode.finish(value))
        if attempt.wary:
            attempt.check_signal()
        if not attempt.plain or attempt.family is not None:
            await gather_in(attempt, mode)
        raw = codec.encode(value, "the branch's return value")
        ending = judge(attempt)
        if ending is None:
            attempt.scope.drafted(attempt)
            if options.verify is not None:
                passed = await mode.call(code.unpack(options.verify), branch, value)
                await gather_in(attempt, mode)
                ending = judge(attempt) if passed else _REFUSED
    except Unmerged as unmerged:
        ending = unmerged.ending
    except Reject as reject:
        ending = Ending("rejected", Failure("Reject", capture(reject).message))
    except BaseException as error:
        ending = None if attempt.signalled else Ending("failed", capture(error))
    CURRENT_BRANCH.reset(token)
    if attempt.family is not None:
        attempt.family.close()
    if attempt.signalled:
        attempt.fix_bases()
        return None
    return attempt.conclude(raw, ending)
