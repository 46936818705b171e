"""Classes, strategies and an exact comparison, shared by the tests of the value layer."""

import dataclasses
import enum
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from anabranch.model.values.codec import encode
from anabranch.model.values.large import stow

fuzz = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=120,
    suppress_health_check=list(HealthCheck),
)


class Store(dict):
    """Blobs in memory."""

    get = dict.__getitem__
    put = dict.__setitem__

    def keep(self, value):
        return stow(encode(value), self)


class Color(enum.Enum):
    RED = 1
    GREEN = (2, 3)


class Level(enum.IntEnum):
    LOW = 1


class Mode(enum.StrEnum):
    FAST = "a"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    left: Any
    right: Any = None


@dataclasses.dataclass(frozen=True)
class Box:
    content: Any
    label: Any = ""


class Order(pydantic.BaseModel):
    item: Any
    note: Any = None


class Plain:
    """Has to be pickled."""

    def __init__(self, content):
        self.content = content

    def __eq__(self, other):
        return type(other) is Plain and self.content == other.content

    def __hash__(self):
        return 0


def exact(value, ordered=True):
    """Equal for two values only if their types and contents are, at every depth."""
    kind = type(value)
    if kind in (list, tuple, Pair):
        return kind, [exact(item, ordered) for item in value]
    if kind in (set, frozenset):
        return kind, sorted(repr(exact(item, ordered)) for item in value)
    if kind is dict:
        entries = [(exact(key), exact(item, ordered)) for key, item in value.items()]
        return kind, entries if ordered else sorted(entries, key=repr)
    if kind in (Box, Order, Plain):
        return kind, exact(vars(value), ordered)
    if kind is np.ndarray:
        return kind, value.dtype, value.shape, repr(value.tolist())
    return kind, "NaN" if kind is Decimal and value.is_qnan() else repr(value)


zones = st.sampled_from(
    [
        None,
        UTC,
        timezone(timedelta(hours=-3), "BRT"),
        timezone(timedelta(seconds=1)),
        ZoneInfo("Europe/Paris"),
    ]
)
texts = st.text(st.characters(), max_size=8) | st.sampled_from(["a", "b", "\ud800", "x" * 5000])
numbers = st.one_of(
    st.integers(),
    st.sampled_from([0, 1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1]),
    st.floats(),
    st.decimals().filter(lambda number: not number.is_snan()),
)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    numbers,
    texts,
    st.binary(max_size=8),
    st.complex_numbers(),
    st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1), timezones=zones),
    st.times(time.min, timezones=zones),
    st.dates(),
    st.timedeltas(),
    st.uuids(),
    st.sampled_from([*Color, *Level, *Mode, Access(0), Access(1), Access(3)]),
    st.sampled_from([np.int8(77), np.float32(0.5), np.str_("a")]),
)
keys = st.recursive(
    scalars,
    lambda inner: st.tuples(inner) | st.frozensets(inner, max_size=3) | st.builds(Box, inner),
    max_leaves=3,
)
values = st.recursive(
    scalars | st.sets(keys, max_size=4) | st.builds(bytearray, st.binary(max_size=4)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=18),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(texts, inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner, inner),
        st.builds(Order, item=inner, note=inner),
    ),
    max_leaves=12,
)
