import dataclasses
import decimal
from decimal import Decimal

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anabranch.model.shipping import classes, travel
from anabranch.model.values.codec import encode
from anabranch.model.values.operations import (
    ADD,
    APPEND,
    PATCH,
    Inapplicable,
    alike,
    apply,
    clashes,
    within,
)
from tests.values.samples import (
    Box,
    Level,
    Mode,
    Order,
    Pair,
    Plain,
    Store,
    exact,
    fuzz,
    keys,
    numbers,
    values,
)

ABSENT = object()
NAN = float("nan")
LONG = "x" * 70_000


@pytest.fixture(autouse=True, scope="module")
def no_user_code():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(travel, "loads", lambda _: pytest.fail("unpickled"))
        patch.setattr(classes, "find", lambda _: pytest.fail("looked up a class"))
        yield


def keep(blobs, value):
    return None if value is ABSENT else blobs.keep(value)


def check(kind, value, operand, expected):
    blobs = Store()
    assert apply(kind, keep(blobs, value), encode(operand), blobs) == Store().keep(expected)


@fuzz
@given(numbers, numbers)
def test_add_is_pythons(left, right):
    try:
        expected = left + right
    except (TypeError, ArithmeticError):
        with pytest.raises(Inapplicable):
            apply(ADD, encode(left), encode(right), Store())
    else:
        check(ADD, left, right, expected)


@pytest.mark.parametrize(
    ("kind", "value", "operand", "expected"),
    [
        (ADD, ABSENT, Decimal("1.50"), Decimal("1.50")),
        (ADD, 2**64 - 1, 1, 2**64),
        (ADD, np.float32(1), 0.5, np.float32(1.5)),
        (ADD, ABSENT, np.int8(3), np.int8(3)),
        (APPEND, ABSENT, None, [None]),
        (APPEND, [Plain(1)], LONG, [Plain(1), LONG]),
        (PATCH, ABSENT, {"a": 1}, {"a": 1}),
        (PATCH, {"a": Plain(1), "b": 1}, {"c": 3, "b": 2}, {"a": Plain(1), "b": 2, "c": 3}),
        (PATCH, {"a": LONG}, {"b": 1}, {"a": LONG, "b": 1}),
        (PATCH, {"a": LONG}, {"a": 1}, {"a": 1}),
        (PATCH, {1: 0, "a": 0}, {Level.LOW: 1, Mode.FAST: 2}, {1: 1, "a": 2}),
        (PATCH, {(1, 2): 0, Box(1): 0}, {Pair(True, 2.0): 1, Box(1.0): 2}, {(1, 2): 1, Box(1): 2}),
        (PATCH, {Plain(1): 0}, {"a": 1}, {Plain(1): 0, "a": 1}),
        (PATCH, Box(Plain(1)), {"label": LONG}, Box(Plain(1), LONG)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_examples(kind, value, operand, expected):
    check(kind, value, operand, expected)


@pytest.mark.parametrize(
    ("kind", "value", "operand", "message"),
    [
        (ADD, "1", 1, "cannot add int to str"),
        (ADD, None, 1, "int to None"),
        (ADD, True, 1, "int to bool"),
        (ADD, 1, True, "bool to int"),
        (ADD, np.bool_(True), 1, "must be numbers"),
        (ADD, Level.LOW, 1, "int to Level"),
        (ADD, LONG, 1, "int to str"),
        (ADD, Decimal(1), 0.5, "do not mix"),
        (ADD, 10**400, 0.5, "does not fit"),
        (ADD, np.int8(127), 1, "does not fit"),
        (ADD, np.uint8(1), -2, "does not fit"),
        (APPEND, (1,), 1, "append to tuple"),
        (APPEND, {"a": LONG}, 1, "append to dict"),
        (PATCH, [LONG], {}, "patch list"),
        (PATCH, Plain(1), {"content": 2}, "patch Plain"),
        (PATCH, Pair(1), {"left": 2}, "patch Pair"),
        (PATCH, {}, [1], "must be a dict"),
        (PATCH, Box(1), {"size": 2}, "Box.*no field 'size'"),
        (PATCH, Order(item=1), {3: 2}, "Order.*no field 3"),
        (PATCH, {}, {Plain(1): 2}, "key of type Plain"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_operation_that_does_not_fit_says_why(kind, value, operand, message):
    blobs = Store()
    with pytest.raises(Inapplicable, match=message):
        apply(kind, blobs.keep(value), encode(operand), blobs)


def test_the_callers_decimal_context_does_not_count():
    with decimal.localcontext(prec=2, traps=[decimal.FloatOperation]):
        check(ADD, Decimal("100.25"), 1, Decimal("101.25"))
        assert within(encode(Decimal(1)), encode(0.5), True)


@fuzz
@given(st.lists(values, max_size=3), values)
def test_append_is_pythons(items, item):
    check(APPEND, items, item, [*items, item])


colliding = st.sampled_from([1, 1.0, True, Decimal(1), Level.LOW, "a", Mode.FAST, (1,), (1.0,)])
dicts = st.dictionaries(
    colliding | keys.filter(lambda key: "nan" not in repr(key).lower()), values, max_size=4
)


@fuzz
@given(dicts, dicts)
def test_patch_is_pythons(value, fields):
    check(PATCH, value, fields, value | fields)


class Profile(pydantic.BaseModel, extra="allow"):
    name: object = ""
    age: object = 0


@fuzz
@given(st.dictionaries(st.sampled_from(["name", "age", "extra"]), values))
def test_patching_a_model_is_setting_its_attributes(fields):
    expected = Profile(extra=1)
    for name, value in fields.items():
        setattr(expected, name, value)
    check(PATCH, Profile(extra=1), fields, expected)


@fuzz
@given(st.dictionaries(st.sampled_from(["label", "content"]), values))
def test_patching_a_dataclass_is_replace(fields):
    check(PATCH, Box(1), fields, dataclasses.replace(Box(1), **fields))


@fuzz
@given(numbers, numbers)
def test_within_is_pythons(value, limit):
    comparable = value == value and limit == limit
    assert within(encode(value), encode(limit), True) is (comparable and value >= limit)
    assert within(encode(value), encode(limit), False) is (comparable and value <= limit)


@pytest.mark.parametrize(
    ("value", "limit", "answers"),
    [
        (ABSENT, 0, (True, True)),
        (ABSENT, 1, (False, True)),
        (NAN, 0, (False, False)),
        (Decimal("sNaN"), 0, (False, False)),
        (Decimal(1), NAN, (False, False)),
        (np.float32("nan"), 0, (False, False)),
        (np.uint8(3), Decimal(-1), (True, False)),
        (2**600_000, 0.5, (True, False)),
        *[
            (value, 0, (None, None))
            for value in (None, True, "1", LONG, [LONG], np.timedelta64(1, "D"))
        ],
    ],
    ids=lambda value: type(value).__name__,
)
def test_within_examples(value, limit, answers):
    stored = keep(Store(), value)
    assert (within(stored, encode(limit), True), within(stored, encode(limit), False)) == answers


def reverse_dicts(value):
    kind = type(value)
    if kind is dict:
        return {key: reverse_dicts(item) for key, item in reversed(value.items())}
    if kind in (list, tuple):
        return kind(map(reverse_dicts, value))
    if kind is Pair:
        return Pair(*map(reverse_dicts, value))
    return kind(**reverse_dicts(vars(value))) if kind in (Box, Order) else value


def are_alike(a, b):
    blobs = Store()
    return alike(keep(blobs, a), keep(blobs, b), blobs)


@fuzz
@given(values, values)
def test_alike_ignores_dict_order_and_nothing_else(a, b):
    assert are_alike({"x": a, "y": b}, reverse_dicts({"x": a, "y": b}))
    assert are_alike([a], [b]) is (exact(a, ordered=False) == exact(b, ordered=False))


def test_alike_examples():
    assert are_alike(ABSENT, ABSENT)
    assert are_alike([{"a": LONG, "b": 1}], [{"b": 1, "a": LONG}])
    assert are_alike(Order(item=1), Order(item=1, note=None))
    assert not are_alike(ABSENT, None)
    assert not are_alike({"a": 1}, {"a": 1.0})
    assert not are_alike({1: 1}, {True: 1})
    assert not are_alike([[1, 2]], [(1, 2)])
    assert not are_alike([Box(1, 2)], [Box(2, 1)])
    assert not are_alike([LONG, 1], [LONG, 2])


@pytest.mark.parametrize(
    ("base", "live", "fields", "expected"),
    [
        ({"a": 1}, {"a": 1}, {"a": 2}, False),
        ({"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 2}, False),
        ({"a": 1}, {"a": 2}, {"a": 2}, False),
        ({"a": 1}, {"a": 2}, {"a": 2.0}, True),
        ({"a": 1}, {"a": 3}, {"a": 1}, True),
        ({"a": 1}, {}, {"a": None}, True),
        ({"a": 1}, ABSENT, {"a": 2}, True),
        ({"a": 1}, "text", {"a": 2}, True),
        (ABSENT, {"b": 1}, {"a": 2}, False),
        (ABSENT, {"a": 1}, {"a": 2}, True),
        ({}, {"a": {"x": 1, "y": 2}}, {"a": {"y": 2, "x": 1}}, False),
        ({1: 1}, {1: 2}, {1.0: 3}, True),
        (Box(1, LONG), Box(2, LONG), {"label": ""}, False),
        (Box(1, LONG), Box(2, LONG), {"content": 3}, True),
    ],
)
def test_a_patch_clashes_field_by_field(base, live, fields, expected):
    blobs = Store()
    assert clashes(keep(blobs, base), keep(blobs, live), encode(fields), blobs) is expected
