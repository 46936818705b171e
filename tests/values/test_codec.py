import contextlib
import dataclasses
import decimal
import enum
import os
import struct
import subprocess
import sys
import threading
import tracemalloc
from collections import OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import PurePosixPath
from types import ModuleType
from typing import Generic, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from anabranch.model.errors import AnabranchError, LimitError, TravelError
from anabranch.model.limits import VALUE_BYTES_MAX, VALUE_DEPTH_MAX
from anabranch.model.values import shortcut
from anabranch.model.values.codec import IMMUTABLE, baseline, decode, encode, encode_item
from tests.values.samples import Access, Box, Color, Level, Order, Pair, Plain, exact, fuzz, values

T = TypeVar("T")
ODD_NAN = struct.unpack(">d", b"\xff\xf8\0\0\0\0\0\x07")[0]


def again(value):
    return decode(encode(value))


@contextlib.contextmanager
def memory_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@fuzz
@given(values)
def test_values_come_back_exactly_and_encode_as_before(value):
    raw = encode(value)
    loaded = decode(raw)
    assert exact(loaded) == exact(value)
    assert encode(loaded) == raw == baseline(loaded, raw)


@fuzz
@given(values)
def test_the_shortcut_changes_no_bytes(value):
    wrapped = ((value, Pair(1, "a")), {"k": [value, 1.5]})
    raw = encode(wrapped)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shortcut, "attempt", lambda _: None)
        assert encode(wrapped) == raw


@pytest.mark.parametrize(
    "value",
    [
        -(2**200),
        [1, 2**64],
        {"\udfff": ["\ud800"]},
        {(1, 2): 1, None: 2, b"k": 3, 1.5: 4},
        Decimal("1.50"),
        datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        pydantic.TypeAdapter(datetime).validate_python("2024-01-01T00:00:00+02:00"),
        OrderedDict(b=1, a=2),
        defaultdict(list, a=[1]),
        deque([1], maxlen=2),
        Fraction(1, 3),
        PurePosixPath("/a"),
        range(3),
        Plain([1]),
        bytearray(70_000),
        [b"x" * 70_000, ("y" * 70_000,)],
        np.str_("a\0"),
        np.bytes_(b""),
        np.bool_(True),
        np.longlong(3),
        np.float16(0.1),
        np.complex64(1j),
        np.longdouble(1) / 3,
        np.datetime64("2024-01-01T00:00:00.000000001"),
        np.timedelta64(3, "D"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_examples_come_back(value):
    assert again(value) == value
    assert exact(again(value)) == exact(value)


def test_values_that_python_calls_equal_differ():
    ones = [1, 1.0, True, Decimal(1), 1 + 0j, Level.LOW, np.int64(1), np.float64(1)]
    others = [[], (), set(), frozenset(), {}, b"", bytearray(), "", None, (1, 2), Pair(1, 2)]
    dicts = [{"a": 1, "b": 2}, {"b": 2, "a": 1}]
    assert len({encode(value) for value in ones + others + dicts}) == len(ones + others + dicts)


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: [x],
        lambda x: [x, *range(20)],
        lambda x: {x: x},
        lambda x: {x},
        lambda x: complex(x, 1),
        lambda x: Decimal(x).copy_sign(Decimal.from_float(np.copysign(1, x))),
        np.float32,
        lambda x: np.array([1, x]),
        lambda x: np.array([1, x], np.complex64),
        lambda x: np.array([(1, x)], [("a", "i1"), ("b", "f8")]),
    ],
)
def test_every_nan_is_equal(hold):
    assert encode(hold(ODD_NAN)) == encode(hold(float("nan")))


def test_sharing_and_the_decimal_context_do_not_count():
    shared = [Box("text" * 3)]
    assert encode([shared, shared]) == encode([[Box("".join(["text"] * 3))], [Box("text" * 3)]])
    first, second = again([shared, shared])
    assert first is not second
    raw = encode(Decimal("1e30"))
    with decimal.localcontext(capitals=0, prec=1):
        assert encode(Decimal("1e30")) == raw


def test_bytes_do_not_depend_on_the_process_and_need_no_heavy_import():
    script = (
        "import sys; from anabranch.model.values import codec, describe, large, operations\n"
        "print(codec.encode({'a', 'b', 'c', 'd', frozenset('xyz'), (1, 'q')}).hex())\n"
        "assert not {'numpy', 'pydantic'} & set(sys.modules)"
    )
    expected = encode({(1, "q"), frozenset("zyx"), "d", "c", "b", "a"}).hex()
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert output.strip() == expected


def test_the_format_is_fixed():
    value = [1, (2,), {3}, Decimal("1.5"), datetime(2024, 1, 2, tzinfo=UTC), np.array([7], "<u2")]
    assert encode(value) == (
        b"\x96\x01\xd5\x00\x91\x02\xd5\x01\x91\x03\xd6\x07\xa31.5"
        b"\xc7\x20\x08\x93\xb32024-01-02T00:00:00\x00\xc7\x07\x0c\x91\xd6\x0b\x93\x00\x00\x00"
        b"\xc7\x0b\x0f\x93\xa3<u2\x91\x01\xc4\x02\x07\x00"
    )


@fuzz
@given(
    numpy_st.arrays(
        numpy_st.nested_dtypes(max_leaves=3),
        numpy_st.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_arrays_come_back_writable_whatever_their_layout(array):
    raw = encode(array)
    loaded = decode(raw)
    assert exact(loaded) == exact(array)
    assert loaded.flags.writeable
    assert encode(loaded) == encode(array.copy(order="F")) == raw
    assert encode(np.stack([array, array], axis=-1, dtype=array.dtype)[..., 0]) == raw


@pytest.mark.parametrize("kind", [np.int64, np.longdouble])
def test_padding_does_not_count(kind):
    dtype = np.dtype([("a", "i1"), ("b", kind)], align=True)
    dirty, clean = np.full(2 * dtype.itemsize, 0xFF, np.uint8).view(dtype), np.zeros(2, dtype)
    for name in dtype.names:
        np.negative(np.ones(2, dtype[name]), out=dirty[name])
        clean[name] = -1
    assert encode(dirty) == encode(clean)
    assert exact(again(dirty)) == exact(clean)


@pytest.mark.parametrize(
    "array",
    [
        np.array([[1, "a"], [None, Box([2])]], object),
        np.fromiter([[1, 2], [3, 4]], object),
        np.array(["a", "bc"], np.dtypes.StringDType()),
        np.ma.array([1, 2], mask=[0, 1]),
    ],
)
def test_unusual_arrays_come_back(array):
    assert repr(again(array)) == repr(array)


def test_a_large_array_is_copied_once_each_way():
    array = np.ones(2**20)
    with memory_under(1.2 * array.nbytes):
        raw = encode(((Box(array),), {}))
    with memory_under(1.2 * array.nbytes):
        assert decode(raw)[0][0].content.shape == array.shape


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Slotted:
    count: int
    late: int = dataclasses.field(init=False, compare=False, repr=False)


@dataclasses.dataclass
class Doubled(Generic[T]):
    count: int

    def __post_init__(self):
        self.count *= 2
        self.derived = [self.count]

    @cached_property
    def lock(self):
        return threading.Lock()


@dataclasses.dataclass
class Refusal(Exception):
    reason: str


@dataclasses.dataclass
class Guarded:
    lock: object

    def __getstate__(self):
        return {"lock": None}


def test_dataclasses_keep_their_state_and_rerun_nothing():
    assert again(Slotted(count=1)) == Slotted(count=1)
    assert not hasattr(again(Slotted(count=1)), "late")
    doubled = Doubled[int](2)
    raw = encode(doubled)
    assert vars(decode(raw)) == {"count": 4, "derived": [4]}
    assert doubled.lock and encode(doubled) == raw == encode(Doubled(2))
    assert again(Refusal("no")).args == ("no",)
    assert again(Guarded(threading.Lock())) == Guarded(None)


class Account(pydantic.BaseModel, extra="allow"):
    balance: int = pydantic.Field(alias="Balance")
    owner: str = "nobody"
    _seen: list = pydantic.PrivateAttr(default_factory=list)

    @pydantic.field_validator("balance")
    @classmethod
    def add_fee(cls, balance):
        return balance + 1


class Wrapper(pydantic.BaseModel, Generic[T], frozen=True):
    inner: T


class Names(pydantic.RootModel[list[str]]):
    _asked: int = 0


def test_models_keep_their_state_and_rerun_nothing():
    account = Account(Balance=1, z=1, a=(2,))
    account._seen.append("x")
    loaded = again(account)
    assert loaded == account
    assert (loaded.balance, loaded._seen, loaded.model_extra) == (2, ["x"], {"z": 1, "a": (2,)})
    assert loaded.model_dump(exclude_unset=True) == {"balance": 2, "z": 1, "a": (2,)}
    loaded.owner = "me"
    assert "owner" in loaded.model_fields_set


@pytest.mark.parametrize(
    "model",
    [
        Wrapper[int](inner=1),
        Wrapper[list[Order]](inner=[Order(item=1)]),
        Names(["a"]),
        pydantic.RootModel[int](3),
        Order.model_construct(note=1),
        Account.model_validate({"Balance": 1, "balance": 7}),
    ],
)
def test_unusual_models_come_back(model):
    loaded = again(model)
    assert (type(loaded), loaded, vars(loaded)) == (type(model), model, vars(model))


@pytest.fixture
def define(monkeypatch):
    """Defines `Thing` anew in one module, as a later version of a program would."""

    def define(source):
        module = ModuleType("changing_program")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        imports = "import dataclasses, enum, pydantic, typing\n"
        exec(imports + source, vars(module))
        return module.Thing

    return define


HEADS = [
    "@dataclasses.dataclass\nclass Thing:",
    "@dataclasses.dataclass(slots=True, frozen=True)\nclass Thing:",
    "@pydantic.dataclasses.dataclass\nclass Thing:",
    "class Thing(pydantic.BaseModel):",
    "class Thing(typing.NamedTuple):",
]


@pytest.mark.parametrize("head", HEADS)
def test_a_class_may_gain_a_field_with_a_default(define, head):
    raw = encode([define(f"{head}\n a: int")(a=1)])
    thing = define(f"{head}\n a: int\n b: str = 'new'")
    loaded = decode(raw)
    assert loaded == [thing(a=1)]
    assert baseline(loaded, raw) == encode(loaded) != raw


@pytest.mark.parametrize("head", HEADS)
def test_a_gained_field_without_a_default_is_named(define, head):
    raw = encode(define(f"{head}\n a: int")(a=1))
    define(f"{head}\n a: int\n b: str")
    with pytest.raises(TravelError, match=r"Thing.*'b'.*default"):
        decode(raw)


@pytest.mark.parametrize("head", HEADS[:4])
def test_a_class_may_swap_a_field_for_one_with_a_factory(define, head):
    raw = encode(define(f"{head}\n a: int\n gone: int")(a=1, gone=2))
    field = "pydantic.Field" if "pydantic" in head else "dataclasses.field"
    thing = define(f"{head}\n a: int\n b: list = {field}(default_factory=list)")
    assert decode(raw) == thing(a=1)
    assert decode(raw).b is not decode(raw).b


def test_a_lost_enum_member_is_named(define):
    raw = encode(define("class Thing(enum.Enum):\n OLD = 1").OLD)
    define("class Thing(enum.Enum):\n NEW = 1")
    with pytest.raises(TravelError, match=r"Thing\.OLD"):
        decode(raw)


def test_local_classes_and_flags_come_back():
    class Point(namedtuple("Point", "x")): ...

    bits = enum.IntFlag("bits", "A B")
    marked = Point(1)
    marked.mark = "kept"
    assert again(marked).mark == "kept"
    for value in Point(1), bits(3), bits(64), Access.READ | Access.WRITE, Color.GREEN:
        assert (type(again(value)), again(value)) == (type(value), value)


def test_baseline_tells_a_touched_pickle_from_an_untouched_one():
    # The attribute's name and its value are one string object now, and two after loading.
    raw = encode([Plain("content")])
    loaded = decode(raw)
    before = baseline(loaded, raw)
    assert encode(loaded) == before != raw
    loaded[0].content = "changed"
    assert encode(loaded) != before


def test_baseline_of_plain_data_encodes_nothing():
    raw = encode({"a": [(1, Decimal(2)), np.arange(3)]})
    assert baseline(threading.Lock(), raw) is raw


def test_containers_are_not_immutable():
    assert {int, str, type(None), Decimal, datetime} <= IMMUTABLE
    assert not {tuple, frozenset, bytearray, list} & IMMUTABLE


@pytest.mark.parametrize(
    ("hold", "place"),
    [
        (lambda x: {"a": [0, 1, Box(x)]}, " at ['a'][2].content "),
        (lambda x: (Pair(0, Order(item=x)),), " at [0].right.item "),
        (lambda x: [Plain({"b": x})], " at [0].content['b'] "),
        (lambda x: Plain(x), " at .content "),
        (lambda x: x, " "),
    ],
)
def test_errors_name_the_part(hold, place):
    with pytest.raises(TravelError, match=r"ab\.resource") as caught:
        encode(hold(threading.Lock()), "the value of 'k'")
    assert str(caught.value).startswith(f"the value of 'k'{place}(")


def nest(wrap, times, value=0):
    for _ in range(times):
        value = wrap(value)
    return value


WRAPS = [lambda x: [x], lambda x: (x,), lambda x: {"k": x}, Pair, Box, lambda x: Order(item=x)]


@pytest.mark.parametrize("wrap", WRAPS)
def test_depth_is_limited_exactly(wrap):
    deepest = nest(wrap, VALUE_DEPTH_MAX)
    assert encode(again(deepest)) == encode(deepest)
    with pytest.raises(LimitError, match="nested more than 100 deep"):
        encode(wrap(deepest))
    with pytest.raises(LimitError, match="nested more than 100 deep"):
        encode_item(deepest, "the item")


def test_a_shared_part_counts_where_it_lies_deepest():
    shared = nest(WRAPS[0], 60)
    with pytest.raises(LimitError):
        encode([shared, nest(WRAPS[0], 60, shared)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nest(lambda x: [x, x], 60),
        lambda: nest(lambda x: (x, x), 60),
        lambda: nest(lambda x: {"a": x, "b": x}, 60),
        lambda: nest(lambda x: Box(x, x), 60),
        lambda: nest(lambda x: [x, [x]], 45),
        lambda: nest(lambda x: [x] * 1000, 5),
        lambda: ["x" * 2**20] * 100_000,
        lambda: [1, *["x" * 2**20] * 100_000],
        lambda: dict.fromkeys(range(1000), b"x" * 2**20),
        lambda: np.broadcast_to(0.0, VALUE_BYTES_MAX),
    ],
)
def test_blow_ups_are_refused_before_they_are_built(make):
    value = make()
    with memory_under(16 * 2**20), pytest.raises(LimitError, match="256 MB"):
        encode(value)


def test_cyclic_values_keep_their_cycle():
    ring = [1]
    ring.append({"back": ring})
    loaded = again((ring,))[0]
    assert loaded[1]["back"] is loaded
    order = Order(item=[])
    order.item.append(order)
    loaded = again(order)
    assert loaded.item[0] is loaded


@fuzz
@given(values, st.data())
def test_damaged_bytes_load_or_raise_our_error(value, data):
    raw = bytearray(encode(value))
    with pytest.raises(TravelError):
        decode(bytes(raw[:-1]))
    raw[data.draw(st.integers(0, len(raw) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(AnabranchError):
        decode(bytes(raw))


@pytest.mark.parametrize(
    "raw",
    [b"", b"\xc1", b"\x01\x02", b"\xd4\x63\x00", b"\xdd\xff\xff\xff\xff", b"\x91" * 100_000],
    ids=len,
)
def test_garbage_raises_our_error(raw):
    with pytest.raises(TravelError, match="not a value"):
        decode(raw)
