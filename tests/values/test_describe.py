import contextlib
import json
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anabranch.model.errors import AnabranchError, TravelError
from anabranch.model.limits import VALUE_DEPTH_MAX
from anabranch.model.values.codec import encode
from anabranch.model.values.describe import describe
from tests.values.samples import Access, Box, Color, Order, Pair, Plain, Store, fuzz, values

EXAMPLES = [
    ({"a": [1, 2.5, None, True, "x", 2**70]}, {"a": [1, 2.5, None, True, "x", 2**70]}),
    ((1, {3, 2}, Pair(4, 5)), [1, [2, 3], [4, 5]]),
    (Box(Order(item=1)), {"content": {"item": 1, "note": None}, "label": ""}),
    ([float("nan"), float("-inf")], ["NaN", "-Infinity"]),
    ([Decimal("1.50"), UUID(int=1)], ["1.50", "00000000-0000-0000-0000-000000000001"]),
    ([date(2024, 1, 2), time(3), timedelta(hours=1)], ["2024-01-02", "03:00:00", "1:00:00"]),
    (datetime(2024, 1, 2, tzinfo=UTC), "2024-01-02T00:00:00+00:00"),
    (time(3, tzinfo=timezone(timedelta(hours=-3), "BRT")), "03:00:00-03:00"),
    (datetime(2024, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo")), "2024-01-02T00:00:00[Asia/Tokyo]"),
    ([Color.RED, Access(3)], ["Color.RED", "Access(3)"]),
    ([b"a\0", bytearray(100)], ["b'a\\x00'", "<100 bytes>"]),
    (2**20_000, "<int of 20,001 bits>"),
    (np.zeros((2, 3), np.float32), "<array of float32, shape (2, 3)>"),
    (np.array([None]), "<array of object, shape (1,)>"),
    ([np.int8(3), np.datetime64("2024")], [3, "<numpy.datetime64>"]),
    (Plain(1), "<pickled Plain>"),
    ({1: "a", "1": "b", (2, None): "c"}, {"1 <int, entry 1>": "a", "1": "b", "[2, null]": "c"}),
]


@pytest.mark.parametrize(("value", "expected"), EXAMPLES, ids=lambda value: type(value).__name__)
def test_examples(value, expected):
    assert describe(encode(value), None) == expected


def test_it_imports_neither_numpy_nor_the_values_classes():
    script = (
        "import json, sys; from anabranch.model.values.describe import describe\n"
        "print(json.dumps(describe(sys.stdin.buffer.read(), None)))\n"
        "assert not {'numpy', 'pydantic', 'tests'} & set(sys.modules)"
    )
    raw = encode([value for value, _ in EXAMPLES])
    output = subprocess.check_output([sys.executable, "-c", script], input=raw)
    assert json.loads(output) == [expected for _, expected in EXAMPLES]


def test_large_values_are_placeholders_without_blobs():
    blobs = Store()
    text, items = blobs.keep("x" * 70_000), blobs.keep([0] * 5000)
    assert describe(text, None) == "<str, 70,005 bytes>"
    assert describe(items, None) == "<list of 5,000 items, 5,000 bytes>"
    assert describe(text, blobs) == "x" * 70_000
    assert describe(items, blobs) == [0] * 5000


def test_the_deepest_value_can_be_described():
    value = expected = 0
    for _ in range(VALUE_DEPTH_MAX):
        value, expected = Box(value), {"content": expected, "label": ""}
    assert describe(encode(value), None) == expected


@fuzz
@given(values)
def test_every_description_is_strict_json(value):
    described = describe(encode(value), None)
    assert json.dumps(json.loads(json.dumps(described, allow_nan=False))) == json.dumps(described)
    if isinstance(value, dict | list | tuple | set):
        assert len(described) == len(value)


@fuzz
@given(values, st.data())
def test_damaged_bytes_give_json_or_our_error(value, data):
    raw = bytearray(encode(value))
    with pytest.raises(TravelError):
        describe(bytes(raw[:-1]), None)
    raw[data.draw(st.integers(0, len(raw) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(AnabranchError):
        json.dumps(describe(bytes(raw), None), allow_nan=False)
