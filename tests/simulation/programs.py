"""What simulated branches do. A program is a list of instructions, and what it sees steers it.

It runs on a worker against the real `Attempt`, and again in the referee against a plain dict.
"""

from zlib import crc32

from anabranch.model.records import RuleBook, RuleTerms
from anabranch.model.values import codec

INITIAL = {"k/0": 0, "k/1": 1, "count": 0, "stock/0": 6, "stock/1": 3}
RULES = RuleBook([RuleTerms("stock/", at_least=codec.encode(0))])

_KEYS = ["k/0", "k/1", "k/2", "k/3"]
_STOCKS = ["stock/0", "stock/1"]
_ON_KEYS = ["read", "exists", "set", "derive", "rewrite", "delete"]
_PLAIN = [*_ON_KEYS, "scan", "bump", "add", "append", "take", "drain", "step", "book", "effect"]
_KINDS = [*_PLAIN, "bump", "scan", "drain", "book", "fail", "child"]


class Failed(Exception):
    pass


def pick_kinds(dice):
    """Each seed uses only some instructions, so that those meet often."""
    return dice.sample(_KINDS, dice.randint(3, len(_KINDS)))


def invent(dice, kinds):
    program = []
    for kind in dice.choices(kinds, k=dice.randint(1, 4)):
        if kind == "child":
            program.append((kind, invent(dice, _PLAIN), 0))
        else:
            key = dice.choice(_STOCKS if kind in ("take", "drain") else _KEYS)
            program.append((kind, key, dice.randint(1, 3)))
    return program


def interpret(program, branch, scope):
    """A generator, since steps and children wait. It returns all that the program saw."""
    seen = []
    for place, (kind, key, number) in enumerate(program):
        match kind:
            case "read":
                seen.append(branch.get(key))
            case "exists":
                seen.append(branch.exists(key))
            case "scan":
                seen.append(branch.keys("k/"))
            case "set":
                branch.set(key, number)
            case "derive":
                branch.set(key, _digest(seen) % 3)
            case "rewrite":
                branch.set(key, branch.get(key))
            case "delete":
                branch.set(key, None)
            case "bump":
                seen.append(branch.get("count"))
                branch.set("count", seen[-1] + 1)
            case "add":
                branch.add("count" if number == 1 else key, number)
            case "append":
                branch.append("list", scope)
            case "take":
                seen.append(branch.at_least(key, number))
                branch.add(key, -number if seen[-1] else 1)
            case "drain":
                branch.add(key, -number)
            case "step" | "book":  # A booking is a step with an undo.
                yield from branch.step(f"{scope} {place} {_digest(seen)}", scope, kind == "book")
            case "effect":
                for each in range(number):
                    branch.effect(f"{scope} {place}.{each} {_digest(seen)}")
            case "fail" if _digest(seen) % 3 == 0:
                raise Failed
            case "child":
                seen.append((yield from branch.child(key, f"{scope}/{place}")))
    return seen


def step_key(call, undoable, runs):
    return f"{call} {runs * undoable}".encode()


def _digest(seen):
    return crc32(repr(seen).encode()) % 1000


class Serial:
    """A program run alone on a plain dict, with none of the product's code."""

    def __init__(self, state, program, id, runs=0):
        self.state, self._runs = dict(state), runs
        self.bookings, self.effects = [], []
        self.status, self.value = "merged", None
        try:
            next(interpret(program, self, id))
        except StopIteration as stop:
            self.value = stop.value
        except Failed:
            self.status = "failed"
        if self.status == "merged" and not keeps_rules(self.state):
            self.status = "rejected"

    def get(self, key):
        return self.state.get(key)

    def exists(self, key):
        return key in self.state

    def keys(self, prefix):
        return sorted(key for key in self.state if key.startswith(prefix))

    def at_least(self, key, limit):
        return self.state[key] >= limit

    def set(self, key, value):
        self.state[key] = value
        if value is None:
            del self.state[key]

    def add(self, key, amount):
        self.state[key] = self.state.get(key, 0) + amount

    def append(self, key, item):
        self.state[key] = [*self.state.get(key, ()), item]

    def effect(self, call):
        self.effects.append(call.encode())

    def step(self, call, scope, undoable):
        if undoable:
            self.bookings.append(step_key(call, undoable, self._runs))
        return ()

    def child(self, program, scope):
        return interpret(program, self, scope)


def keeps_rules(state):
    return all(state[key] >= 0 for key in _STOCKS)
