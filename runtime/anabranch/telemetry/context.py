"""A span's context as it crosses processes and rests in the log: trace id, span id, flags."""

from typing import Final

TRACE: Final = slice(0, 16)
SPAN: Final = slice(16, 24)
FLAGS: Final = 24
SAMPLED: Final = 1


def trace_id(span: bytes) -> str:
    return span[TRACE].hex()


def merge_of(attempt: bytes) -> bytes:
    """The context of an attempt's merge span, so that a link to it needs nothing stored."""
    span_id = int.from_bytes(attempt[SPAN]) % (2**64 - 1) + 1  # The next id; zero is not one.
    return attempt[TRACE] + span_id.to_bytes(8) + attempt[FLAGS:]
