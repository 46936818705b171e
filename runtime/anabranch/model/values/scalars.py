"""The standard library's small types, to and from the bodies that `wire` lists for them."""

from __future__ import annotations

from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Context, Decimal
from typing import Any, Final
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from anabranch.model.errors import TravelError
from anabranch.model.values import wire

# `str` follows the caller's context, which may ask for a lower-case exponent.
_decimal_text: Final = Context(capitals=1).to_sci_string


def _moment_body(moment: datetime | time) -> list[Any]:
    zone = moment.tzinfo
    naive = moment if zone is None else moment.replace(tzinfo=None)
    return [naive.isoformat(), moment.fold, zone]


def _moment(kind: type[datetime | time], text: str, fold: int, zone: Any) -> datetime | time:
    naive = kind.fromisoformat(text)
    return naive.replace(tzinfo=zone, fold=fold) if fold or zone is not None else naive


def _zone(key: str) -> ZoneInfo:
    try:
        return ZoneInfo(key)
    except (ZoneInfoNotFoundError, OSError) as error:
        raise TravelError(f"this process has no time zone {key!r}: install tzdata") from error


def int_body(number: int) -> bytes:
    return number.to_bytes(number.bit_length() // 8 + 1, signed=True)


def text_body(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


# A body of None means that this one has to be pickled.
BODIES: Final[dict[type, tuple[int, Callable[[Any], Any]]]] = {
    complex: (wire.COMPLEX, lambda number: [number.real, number.imag]),
    Decimal: (wire.DECIMAL, lambda number: "NaN" if number.is_qnan() else _decimal_text(number)),
    datetime: (wire.DATETIME, _moment_body),
    date: (wire.DATE, date.isoformat),
    time: (wire.TIME, _moment_body),
    timedelta: (wire.TIMEDELTA, lambda span: [span.days, span.seconds, span.microseconds]),
    timezone: (wire.TIMEZONE, lambda zone: list(zone.__getinitargs__())),
    ZoneInfo: (wire.ZONEINFO, lambda zone: zone.key),
    UUID: (wire.UUID, lambda uuid: uuid.bytes),
}

BUILDERS: Final[dict[int, Callable[[Any], Any]]] = {
    wire.BIG_INT: lambda body: int.from_bytes(body, signed=True),
    wire.SURROGATES: lambda body: body.decode(errors="surrogatepass"),
    wire.BYTEARRAY: lambda body: bytearray(memoryview(body)),
    wire.COMPLEX: lambda body: complex(*body),
    wire.DECIMAL: Decimal,
    wire.DATETIME: lambda body: _moment(datetime, *body),
    wire.DATE: date.fromisoformat,
    wire.TIME: lambda body: _moment(time, *body),
    wire.TIMEDELTA: lambda body: timedelta(*body),
    wire.TIMEZONE: lambda body: timezone(*body),
    wire.ZONEINFO: _zone,
    wire.UUID: lambda body: UUID(bytes=body),
}
