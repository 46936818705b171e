"""The tasks of a simulated worker. Each is a generator that yields seconds to wait, or None to be
resumed by someone else. `TopRun` decides as the real one does.
"""

from types import SimpleNamespace

from msgspec import msgpack

from anabranch.branch.attempt import Attempt
from anabranch.model import messages as m
from anabranch.model.proposal import Effect, Ending, Proposal
from anabranch.model.records import AttemptRecord, Failure, StepRecord
from anabranch.model.values import codec, operations
from anabranch.state.rebase import broken_bound, moved, rebase
from anabranch.state.views import Overlay, unmerged
from tests.simulation.programs import RULES, Failed, interpret, step_key


class ChildFailed(Exception):
    """The coordinator gave up on a child."""


class Run:
    aborted = holds_slot = durable = False
    runs = 0
    _token = None

    def __init__(self, worker, ticket, id, root):
        self.worker, self.world = worker, worker.world
        self.ticket, self.id, self.root = ticket, id, root
        self.memory, self.bases = {}, {}
        self._thread = self.go()

    def advance(self):
        if self.aborted or not self.worker.alive:
            return
        seconds = next(self._thread, None)
        if seconds is not None:
            self.world.after(seconds, self.advance)

    def release(self):
        if self.holds_slot:
            self.holds_slot = False
            self.worker.running -= 1

    def rest(self):
        self.release()
        self.worker.pump()

    def abort(self):
        self.aborted = True
        self.release()
        if self in self.worker.ready:
            self.worker.ready.remove(self)
        if self.worker.away.pop(self._token, None):
            self.worker.post(m.Cancel(self._token))

    def remember(self, resume):
        self.memory = self.worker.memory_of(self.root, self.runs)
        self.memory.update({step.key: step for step in resume.steps} if resume else {})

    def view_at(self, base):
        while True:
            try:
                return self.worker.view_at(*base)
            except ConnectionError:
                yield 0.1

    def perform(self, program, view, truth):
        scope = SimpleNamespace(site=self.worker, bases=self.bases, depth=0)
        self.attempt = Attempt(scope, view, truth, 1)
        yield self.world.random() * self.world.dice.choice([0.002, 0.05, 0.15])
        try:
            value = codec.encode((yield from interpret(program, self, self.id)))
        except (Failed, ChildFailed) as error:
            return self.attempt.conclude(None, Ending("failed", Failure(type(error).__name__, "")))
        return self.attempt.conclude(value, self.judge())

    def judge(self):
        return None

    # The branch, as a program uses it.

    def get(self, key):
        return self.attempt.value(key, None)

    def exists(self, key):
        return self.attempt.exists(key)

    def keys(self, prefix):
        return self.attempt.keys(prefix)

    def at_least(self, key, limit):
        return self.attempt.bound(key, codec.encode(limit), True)

    def set(self, key, value):
        self.attempt.write(key, None if value is None else codec.encode(value))

    def add(self, key, amount):
        self.attempt.defer_value(key, operations.ADD, amount)

    def append(self, key, item):
        self.attempt.defer_value(key, operations.APPEND, item)

    def effect(self, call):
        self.attempt.effects.append(Effect("effect", call.encode()))

    def step(self, call, scope, undoable):
        key = step_key(call, undoable, self.runs)
        self.attempt.steps[key] = None
        if key in self.memory:
            self.world.note("step reused", key)
            return
        step = StepRecord(key, "step", scope, b"", {"usd": 1.0}, undo=key if undoable else None)
        self.worker.start_step(self, step)
        yield None

    def child(self, program, scope):
        worker, view = self.worker, self.attempt.preview()
        guess = m.Guess(dict(sorted(unmerged(view).items())))
        self._token = f"{scope}#{next(worker.numbers)}"
        submit = m.Submit(self._token, b"\0", msgpack.encode(program))
        submit.base = view.revision, view.epoch
        submit.fork = m.Fork(scope, self.root, self.runs, self.durable, 1, 1, guess, {}, {})
        worker.away[self._token] = submit, self
        worker.post_task(submit)
        self.rest()
        yield None
        if self._child.ending is not None:
            raise ChildFailed
        self.world.note("child merged")
        self.attempt.absorb(self._child, None)
        return codec.decode(self._child.value)

    def child_done(self, proposal):
        self._child = proposal
        self.worker.ready.appendleft(self)


class EffectRun(Run):
    def __init__(self, worker, message):
        super().__init__(worker, message.ticket, message.effect.id, message.effect.id)
        self._effect = message.effect

    def go(self):
        succeeds = self.world.chance(0.75)
        self.worker.referee.effect_tried(self._effect, succeeds)
        yield self.world.between(0, 0.02)
        self.worker.post(m.EffectDone(self.ticket, None if succeeds else Failure("OSError", "")))
        self.rest()


class ChildRun(Run):
    def __init__(self, worker, submit, resume):
        super().__init__(worker, submit.ticket, submit.fork.id, submit.fork.root)
        self._submit, self.runs, self.durable = submit, submit.fork.runs, submit.fork.durable
        self.remember(resume)

    def go(self):
        submit = self._submit
        view = Overlay((yield from self.view_at(submit.base)), submit.fork.guess.values)
        proposal = yield from self.perform(msgpack.decode(submit.arguments), view, view)
        self.worker.post(m.ChildDone(submit.id, proposal, None, self.ticket))
        self.rest()


class TopRun(Run):
    idle = proposed = merging = _leased = _awaits_lease = False
    _attempts = _setbacks = _refusals = _leases = 0
    _offer = _guess = None

    def __init__(self, worker, submit, resume):
        super().__init__(worker, submit.ticket, submit.id, submit.id)
        worker.tops[self.id] = self
        self._submit, self._options, self._follows = submit, submit.options, submit.follows
        self.durable, self._on_truth = submit.options.id is not None, not submit.options.replays
        self._followers, self._contested = [], set()
        self._setbacks_max = self.world.dice.randint(1, 3)
        if resume is not None:
            self._attempts, self.runs = resume.attempts, resume.runs
            self.bases, self._guess = resume.bases, resume.guess
        self.remember(resume)

    def go(self):
        while True:
            if self._offer is None:
                yield from self._attempt()
            if not self._decide():
                self.idle = True
                self.rest()
                yield None

    def _attempt(self):
        worker, follows = self.worker, self._follows
        view = truth = worker.replica.truth
        if self._submit.base is not None:
            view = truth = yield from self.view_at(self._submit.base)
        elif self._attempts or follows is not None or self.world.chance(0.3):
            worker.replica.borrow()
            view = self._newest()
        if self._options.timeout is not None:
            worker.post(m.Started(self.ticket))
        self._record = AttemptRecord(view.revision, self.world.now, self.world.now)
        plan = worker.referee.plans[self.id]
        if plan.deadly:
            worker.crash()
            yield None
        offer = yield from self.perform(plan.program, view, truth)
        offer.guessed |= follows is not None
        verifies = self.world.chance(0.3)
        if offer.ending is None and (verifies or (self._follows and not self._submit.lane)):
            worker.post(m.Drafted(self.ticket, m.Guess(self.attempt.changes.copy())))
            yield self.world.between(0, 0.05)
        self._attempts += 1
        self._offer = offer

    def judge(self):
        for key, stored in self.attempt.changes.items():
            if stored is not None and broken_bound(RULES.terms, key, stored):
                self.attempt.read(key)
                return Ending("rejected")
        return None

    def _newest(self):
        replica = self.worker.replica
        view = replica.truth if self._on_truth else replica.head
        return view if self._guess is None else Overlay(view, self._guess.values)

    def _rebase(self, view):
        contested = self._contested
        return rebase(self._offer, view, RULES.terms, self.attempt, lambda k: k not in contested)

    def _decide(self):
        offer = self._offer
        if offer is None:
            return True
        if self._follows is not None and not self._gate_is_ajar():
            if self._guess is None or self._on_truth:
                return False
            causes = moved(offer.reads, offer.checks, self._newest(), self.attempt)
            return bool(causes) and self._stale(causes)
        if offer.stands_alone(self.durable):
            return self._propose({})
        view = self._newest() if self._follows is None else self.worker.replica.head
        causes, changes = self._rebase(view)
        if not causes:
            return self._propose(changes)
        if not self._refusals and self.world.chance(0.5):
            return self._propose({})  # As if its replica lagged, so that the coordinator must tell.
        return self._end("conflict", causes) if causes[0].kind == "write" else self._stale(causes)

    def _gate_is_ajar(self):
        before = self.worker.tops.get(self._follows)
        if before is None or self._on_truth:
            return False
        if not before.merging and self not in before._followers:
            before._followers.append(self)
        return before.merging

    def _propose(self, changes):
        if not self._ready():
            return False
        if self._offer.guessed:
            self.world.note("proposed on a guess", self.id)
        self.proposed = self.merging = True
        if changes:
            self.worker.replica.lay(self, changes)
        self.worker.post(m.Propose(self.ticket, self._offer, self._record))
        followers, self._followers = self._followers, []
        for follower in followers:
            follower.wake()
        return False

    def _end(self, status, causes):
        self._offer, self._setbacks = Proposal(0, 0, ending=Ending(status, causes=causes)), 0
        return self._propose({})

    def _stale(self, causes):
        if not self._options.replays:
            return self._end("stale", causes)
        self.world.note("replayed", self.id)
        self._record.causes = causes
        self.worker.post(m.Retried(self.ticket, self._record, self.bases.copy()))
        self._offer, self._refusals = None, 0
        self._set_back()
        if self.world.chance(0.05):
            self.worker.hand_back(self)
            return False
        return self._ready()

    def _set_back(self):
        if self._follows is None:
            self._setbacks += 1
            self._leased = False

    def _ready(self):
        if self._setbacks < self._setbacks_max or self._leased:
            return True
        attempt, self._leases = self.attempt, self._leases + 1
        seen = Proposal(0, 0, attempt.reads, checks=list(attempt.checks.values()))
        shared = self._leases == 1 and not self._on_truth and self.world.chance(0.5)
        self._on_truth |= not shared
        keys = sorted({*seen.observed(), *attempt.changes})
        seconds = 0.05 * 2**self._leases
        self.worker.post(m.Reserve(self.ticket, keys, seen.scanned(), seconds, shared))
        self._awaits_lease = True
        return False

    def wake(self):
        waiting = self.proposed or self._awaits_lease
        if self.idle and not (self.aborted or waiting) and self._decide():
            self.idle = False
            self.worker.ready.appendleft(self)

    def hear(self, news):
        match news:
            case m.Granted():
                self._awaits_lease, self._leased = False, True
            case m.Opened():
                self._follows = self._guess = None
            case m.Redrafted(_, guess):
                self._guess = guess
                if self.idle and self._offer and not self._offer.ending and self._follows:
                    self.worker.post(m.Drafted(self.ticket, m.Guess(self.attempt.changes.copy())))
            case m.Refused(_, causes):
                self.proposed = self.merging = False
                self.worker.replica.withdraw(self)
                if causes:
                    self._on_truth |= not self._offer.written()
                    self._contested |= {cause.key for cause in causes if cause.kind == "write"}
                    if self._refusals:
                        self._set_back()
                    self._refusals += 1

    def still_applies(self, view):
        before = self.worker.tops.get(self._follows)
        if before is None or before.merging:
            causes, changes = self._rebase(view)
            if not causes:
                return changes
        self.merging = False
        return None

    def abort(self):
        super().abort()
        if self.worker.tops.get(self.id) is self:
            del self.worker.tops[self.id]
        self.worker.replica.withdraw(self)
