import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import logging
import operator
import os
import re
import threading
import types

import numpy as np
import pydantic
import pytest
from langchain_core.prompts import ChatPromptTemplate

from anabranch.model.identity.fingerprint import Identifier, Incomparable, digest
from anabranch.model.shipping import travel
from anabranch.model.shipping.resource import resource
from tests.values.processes import define, run_script

# A decorator that lives where `ab.step` does.
step = define(
    """
    def step(fn, version=None):
        def wrapper(*args): return fn(*args)
        wrapper.__wrapped__, wrapper.version = fn, version
        return wrapper
    """,
    __name__="anabranch.steps",
)["step"]


def inputs(fn, *args, key=None, version=None, **kwargs):
    return Identifier(fn, key, version).inputs(args, kwargs)[0]


def changed(before, after):
    return {name for name in before | after if before.get(name) != after.get(name)}


@dataclasses.dataclass
class Line:
    n: object


class Model(pydantic.BaseModel):
    n: int = 1
    _secret: int = 0


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Colour(enum.IntEnum):
    RED = 1


def distinct_values():
    secretive = Model()
    secretive._secret = 1
    return [
        *(None, 1, 1.0, True, "1", b"1", 1j, 2**80, float("nan"), "\ud800", Colour.RED),
        *([1], (1,), {1}, frozenset({1}), [[1]], [1.0], [], {}, {1: None}, bytearray(b"1")),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, ["ab", "c"], ["a", "bc"], "x" * 9999, "x" * 9998),
        *(Line(1), Line(True), Model(), Model(n=2), secretive, Box(n=1), Box(m=1)),
        *(decimal.Decimal("1"), decimal.Decimal("1.0"), datetime.date(2020, 1, 1)),
        *(datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)),
        *(collections.OrderedDict(a=1), collections.deque([1]), collections.defaultdict(list)),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, int), np.array([Line(1)]), np.float64(1)),
        *(re.compile("a"), re.compile("b"), len, abs, int, Line, os, list[int], list[str]),
        *(lambda: 1, lambda: 1.0, lambda n=1: n, lambda n=2: n, [1].count, [2].count),
        *(functools.partial(max, 1), functools.partial(max, 2), operator.itemgetter(1), np.sin),
    ]


def test_different_values_differ_and_equal_ones_do_not():
    digests = [digest(value) for value in distinct_values()]
    assert len(set(digests)) == len(digests)
    assert {len(each) for each in digests} == {16}
    assert digests == [digest(value) for value in distinct_values()]
    assert digests == [digest(travel.loads(travel.dumps(v, "it"))) for v in distinct_values()]


def test_which_fields_of_a_model_were_set_counts():
    assert digest(Model()) != digest(Model(n=1))  # `exclude_unset` tells them apart.


def test_how_a_value_was_built_does_not_count():
    shared, grid = [1], np.arange(4).reshape(2, 2)
    assert digest([shared, shared]) == digest([[1], [1]])
    assert digest({0, 8}) == digest({8, 0})
    assert digest(Box(a=1, b=2)) == digest(Box(b=2, a=1))
    assert digest(grid) == digest(np.asfortranarray(grid))


def test_cyclic_shared_and_deep_values_end():
    def ring(back_to):
        nodes = [[n] for n in range(3)]
        for node, following in zip(nodes, [*nodes[1:], nodes[back_to]], strict=True):
            node.append(following)
        return nodes[0]

    assert digest(ring(0)) == digest(ring(0)) != digest(ring(1))
    doubled, clique, deep = [], [[] for _ in range(60)], []
    for node in clique:
        doubled = [doubled, doubled]
        node.extend(clique)
    assert len({digest(doubled), digest(clique), digest(["x" * 10**7] * 10**5)}) == 3
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(Incomparable, match="too deeply"):
        digest(deep)


def test_arguments_are_bound_to_the_signature():
    missing = object()

    def fn(a, /, b=2, *rest, code=3, flag=missing, **more): ...

    first = inputs(fn, 1)
    assert set(first) == {"code", "a", "b", "rest", "flag", "more"}
    assert first == inputs(fn, 1, 2) == inputs(fn, 1, code=3, b=2)
    assert changed(first, inputs(fn, 1, 5, a=1)) == {"b", "more"}
    assert changed(first, inputs(fn, 1, code=4)) == {"code"}


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((1, 2, 3), {}), ((1,), {"z": 1})])
def test_bad_arguments_raise_as_the_call_would(args, kwargs):
    def fn(a, b=1): ...

    with pytest.raises(TypeError) as expected:
        fn(*args, **kwargs)
    with pytest.raises(TypeError) as got:
        inputs(fn, *args, **kwargs)
    assert str(got.value) == str(expected.value)


@pytest.mark.parametrize("bad", [threading.Lock(), (n for n in ()), object()])
def test_an_incomparable_input_is_named(bad):
    with pytest.raises(Incomparable, match="'client'"):
        inputs(lambda client: None, [Box(part=bad)])
    with pytest.raises(Incomparable, match="'bad'"):
        inputs(lambda: bad)


SOURCE = """
import dataclasses, functools, json, math
from math import sin as wave
MODEL, STYLE = "small", {"tone": "dry", "lock": lock}
class Settings:
    def __init__(self, heat, uses): self.heat, self.uses = heat, uses
settings = Settings(0.5, 0)
@dataclasses.dataclass
class Reply:
    text: str
class Agent:
    LIMIT = 10
    def prompt(self): return "think"
def even(n): return n == 0 or odd(n - 1)
@functools.cache
def odd(n, base=0): return n != base and even(n - 1) and STYLE
inner = step(lambda: "inner", version=1)
TOOLS = [lambda: "tool"]
def fn(agent, n=3):
    nested = lambda: n in {"p", "q", "r"}
    log.debug(json.dumps([client, MODEL, settings.heat, agent.prompt(), agent.LIMIT]))
    return Reply, even(n), nested(), inner(), wave(1.5), TOOLS
"""


def inputs_in(source, name="notebook", **options):
    extras = {"log": logging.getLogger(name), "client": resource(dict), "lock": threading.Lock()}
    scope = define(source, step=step, __name__=name, **extras)
    return inputs(scope["fn"], scope["Agent"](), **options)


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("1.5", "2.5", "code"),
        ('"r"', '"s"', "code"),
        ("n == 0", "n <= 0", "code"),
        ("n != base", "n > base", "code"),
        ('"inner"', '"other"', "code"),
        ("version=1", "version=2", "code"),
        ("sin as", "cos as", "code"),
        ('"think"', '"act"', "code"),
        ("text: str", "text: bytes", "code"),
        ("n=3", "n=4", "n"),
        ('"small"', '"large"', "MODEL"),
        ('"tool"', '"other"', "TOOLS"),
        ('"dry"', '"warm"', "even.odd.STYLE"),
        ("LIMIT = 10", "LIMIT = 11", "Agent.LIMIT"),
        ("0.5, 0", "0.7, 0", "settings.heat"),
    ],
)
def test_an_edit_changes_the_part_that_it_touches(old, new, part):
    assert changed(inputs_in(SOURCE), inputs_in(SOURCE.replace(old, new))) == {part}


def test_moving_the_code_or_changing_what_it_does_not_read_changes_nothing():
    first = inputs_in(SOURCE)
    assert first == inputs_in("\n\n" + SOURCE.replace("0.5, 0", "0.5, 9"), name="elsewhere")
    assert not {"log", "client", "json"} & set(first)


def test_a_version_stands_in_for_code_but_not_for_data():
    first = inputs_in(SOURCE, version=1)
    edited = SOURCE.replace("1.5", "2.5").replace("n == 0", "n <= 0").replace("think", "act")
    assert first == inputs_in(edited, version=1)
    assert changed(first, inputs_in(SOURCE, version=2)) == {"code"}
    assert first != inputs_in(SOURCE.replace("dry", "warm"), version=1)

    def calling(helper):
        return lambda: helper()

    assert inputs(calling(lambda: 1), version=1) != inputs(calling(lambda: 2), version=1)


def test_a_key_stands_in_for_data_but_not_for_code():
    first = inputs_in(SOURCE, key=lambda agent: 1)
    assert set(first) == {"code", "key"}
    assert first == inputs_in(SOURCE.replace("small", "large"), key=lambda agent: 1)
    assert changed(first, inputs_in(SOURCE, key=lambda agent: 2)) == {"key"}
    assert changed(first, inputs_in(SOURCE.replace("n == 0", "n"), key=lambda _: 1)) == {"code"}


def test_a_call_that_changes_its_inputs_shows_but_a_helpers_tally_does_not():
    scope = define("""
        CALLS, COUNT, BY_NAME, HISTORY = [], 0, {"a": 0}, []
        def ask():
            global COUNT
            COUNT += 1
            BY_NAME["a"] += 1
            CALLS.append(1)
            HISTORY.append(len(HISTORY))
        def fn(items): items.append(ask())
    """)
    fn, items = scope["fn"], []
    before = inputs(fn, items)
    fn(items)
    assert changed(before, inputs(fn, items)) == {"items", "ask.HISTORY"}


def test_self_closures_and_the_users_modules_count():
    class Agent(Box):
        def __call__(self):
            return self.n, limit, config.MODEL

    limit, config = 1, types.ModuleType("config")
    config.MODEL = "small"
    for make in (lambda agent: agent.__call__, lambda agent: agent):
        assert changed(inputs(make(Agent(n=1))), inputs(make(Agent(n=2)))) == {"self"}
    before = inputs(Agent.__call__, Agent(client=resource(list)))
    limit, config.MODEL = 2, "large"
    after = inputs(Agent.__call__, Agent(client=resource(dict)))
    assert changed(before, after) == {"limit", "config.MODEL"}


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("class C:\n class D: M = 'EDIT'", "C.D.M"),
        ("class M(type):\n def go(cls): return 'EDIT'\nclass C(metaclass=M): ...", "C.go()"),
        ("class C: go = functools.partialmethod(lambda self, x: x, 'EDIT')", "C().go()"),
        ("class C: 'EDIT'", "C.__doc__"),
        ("keys = {'EDIT': 1}.keys()", "list(keys)"),
        ("url = pydantic.AnyUrl('http://example.org/EDIT')", "url"),
        ("box = Box(lambda: 'EDIT')", "box.part()"),
        ("box = Box(Box('EDIT'))", "box.part.part"),
        ("box = Box('EDIT')", "vars(box)"),
        ("box = Box('EDIT')", "box.as_dict()"),
        ("box = Box('EDIT')", "'{0.part}'.format(box)"),
        ("box = Box(1); box.set('EDIT')", "box.get()"),
        ("X = 'EDIT'\nclass C(Box):\n def do_a(self): return X\nc = C(1)", "c.do('A')"),
        (
            "X = 'EDIT'\nclass C(string.Formatter):\n def get_value(*_): return X",
            "C().format('{}')",
        ),
    ],
)
def test_whatever_way_a_step_reads_the_users_code_or_data_it_counts(source, result):
    def inputs_with(edit):
        scope = define("""
            import functools, pydantic, string
            class Box:
                def __init__(self, part): self.part = part
                def get(self): return self.part
                def set(self, part): self.part = part
                def as_dict(self): return self.__dict__
                def do(self, name): return getattr(self, "do_" + name.lower())()
        """)
        exec(f"{source}\ndef fn(): return {result}".replace("EDIT", edit), scope)
        assert edit in str(scope["fn"]())
        return inputs(scope["fn"])

    assert inputs_with("old") == inputs_with("old") != inputs_with("new")


@pytest.mark.parametrize(
    "cell",
    [
        "class Client:\n def ask(self): return 2\nclient = Client()",
        "class Client:\n def ask(self): return 2\nclient.__class__ = Client",
        "Client.ask = lambda self: 2",
        "def helper(): return 2",
        "client.model = 'large'",
        "client.options['stop'].append('.')",
    ],
)
def test_a_later_cell_changes_a_client_but_using_it_does_not(cell):
    scope = define("""
        def helper(): return 1
        class Client:
            def __init__(self): self.model, self.options, self.usage = "small", {"stop": []}, 0
            def ask(self):
                self.usage = self.usage + Reply.usage
                return self.model, self.options, helper()
        class Reply: usage = 1
        client = Client()
        def fn(): return client.ask()
    """)
    identifier = Identifier(scope["fn"], None, None)
    before = identifier.inputs((), {})
    scope["fn"]()
    assert identifier.inputs((), {}) == before == (inputs(scope["fn"]), None)
    exec(cell, scope)
    assert identifier.inputs((), {}) != before


def test_what_a_library_caches_in_an_object_does_not_count():
    prompt = ChatPromptTemplate.from_messages([("system", "{x}")])
    before = inputs(lambda: prompt)
    prompt.invoke({"x": 1})
    assert inputs(lambda: prompt) == before


def test_digests_are_equal_across_processes_seeds_files_and_pickling(tmp_path):
    source = """
        import dataclasses, enum, typing, pydantic
        from anabranch.model.identity.fingerprint import Identifier, digest
        class Size(enum.Enum): S = "s"; L = "l"
        class Point(typing.NamedTuple): x: int
        class Order(pydantic.BaseModel):
            tags: set[str] = pydantic.Field(default_factory=set, description="labels")
            size: Size | None = Size.S
            def label(self): return sorted(self.tags), WORDS
        @dataclasses.dataclass(frozen=True, slots=True)
        class Line:
            sku: str = "a"
            @property
            def upper(self): return self.sku.upper()
        WORDS = {"x", "y", "z", Line()}
        def helper(n): return n in {"a", "b", "c"} or fn(Line().upper, Size.L, Point(1).x)
        def fn(order): return helper(order.label()), Order
        identifier = Identifier(fn, None, None)
        def identify():
            order = Order(tags={"p", "q", "r"})
            return identifier.inputs((order,), {})[0], digest([fn, order, Order])
        assert identify() == on_worker(identify) == code.unpack(code.pack(identify))()
        print(identify())
    """
    first, second = (
        run_script(
            tmp_path,
            "\n" * n + source,
            name=f"s{n}.py",
            env=os.environ | {"PYTHONHASHSEED": str(n)},
        )
        for n in (1, 2)
    )
    assert first == second
