"""NumPy arrays and scalars, to and from their bodies. Imported only when one turns up."""

from __future__ import annotations

from typing import Any, Final, TypeAlias

from msgspec import msgpack

from anabranch.model.errors import TravelError

try:
    import numpy as np
    from numpy.lib.format import descr_to_dtype, dtype_to_descr
except ImportError as error:
    raise TravelError("a value holds NumPy data: install numpy in this process too") from error

Array: TypeAlias = np.ndarray[Any, Any]

# An x87 long double has a 63-bit fraction and fills 10 bytes; the rest hold whatever was there.
_X87_FRACTION_BITS: Final = 63
_X87_BYTES: Final = 10


def layout_of(dtype: np.dtype[Any]) -> Any:
    """Plain data that stands for `dtype`, or None if its items are more than their bytes."""
    if dtype.hasobject or dtype.metadata or not dtype.itemsize:
        return None
    if dtype.names is None:
        return dtype.str if dtype.kind in "biufcmMSUV" and np.dtype(dtype.str) == dtype else None
    try:
        layout = msgpack.decode(msgpack.encode(dtype_to_descr(dtype)))
        return layout if descr_to_dtype(_with_tuples(layout)) == dtype else None
    except (TypeError, ValueError):  # Fields that overlap or are out of order.
        return None


def bytes_of(array: Array) -> memoryview:
    """The items in C order, without a copy unless they have to be moved or tidied."""
    if _may_be_untidy(array):
        tidy = np.zeros(array.shape, array.dtype)
        _copy_tidily(array, tidy)
        array = tidy
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _may_be_untidy(array: Array) -> bool:
    """Whether equal arrays might differ in padding, or in which NaN they hold."""
    if array.dtype.names is not None or array.dtype.char in "gG":
        return True
    if array.dtype.kind == "c":
        return _may_be_untidy(array.real) or _may_be_untidy(array.imag)
    return array.dtype.kind == "f" and bool(np.isnan(array.min(initial=0)))


def _copy_tidily(source: Array, target: Array) -> None:
    if source.dtype.names is not None:
        for name in source.dtype.names:
            _copy_tidily(source[name], target[name])
    elif source.dtype.kind == "c":
        _copy_tidily(source.real, target.real)
        _copy_tidily(source.imag, target.imag)
    else:
        target[...] = source
        if source.dtype.kind == "f":
            target[np.isnan(target)] = np.nan
            if np.finfo(source.dtype).nmant == _X87_FRACTION_BITS and source.dtype.isnative:
                target[..., np.newaxis].view(np.uint8)[..., _X87_BYTES:] = 0


def build_array(layout: Any, shape: list[int], items: memoryview) -> Array:
    return np.frombuffer(bytearray(items), descr_to_dtype(_with_tuples(layout))).reshape(shape)


def _with_tuples(layout: Any) -> Any:
    """Puts back the tuples of a structured dtype, which were stored as lists."""
    if isinstance(layout, str):
        return layout
    return [
        (name if isinstance(name, str) else tuple(name), _with_tuples(inner), *map(tuple, shape))
        for name, inner, *shape in layout
    ]


def build_object_array(shape: list[int], items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def scalar_body(scalar: np.generic) -> list[Any] | None:
    kind = type(scalar)
    if getattr(np, kind.__name__, None) is not kind:
        return None
    if isinstance(scalar, str):  # `item` would drop trailing NULs.
        return [kind.__name__, str.__str__(scalar)]
    if isinstance(scalar, bytes):
        return [kind.__name__, bytes.__bytes__(scalar)]
    exact = scalar.dtype.char not in "gGmMV"
    return [kind.__name__, scalar.item() if exact else np.asarray(scalar)]


def build_scalar(name: str, content: Any) -> Any:
    return content[()] if isinstance(content, np.ndarray) else np.dtype(name).type(content)


def add(left: Any, right: Any) -> Any:
    """As `+`, but an integer that would wrap around raises `FloatingPointError`."""
    whole = isinstance(left, int | np.integer) and isinstance(right, int | np.integer)
    with np.errstate(all="raise" if whole else "ignore"):
        return left + right
