"""Limits on input, each far above real use. Past one, a call raises `LimitError` at once."""

from typing import Final

# Keys are held in every process and repeated in the log, so a long one is a value in disguise.
KEY_CHARACTERS_MAX: Final = 4096

# A value travels in one message and rests in one row; both databases stop near 1 GB.
VALUE_BYTES_MAX: Final = 256 * 2**20

# Encoding recurses, and must leave room on the stack for the caller.
VALUE_DEPTH_MAX: Final = 100

# A merge is one message and one transaction, during which the coordinator does nothing else.
PROPOSAL_BYTES_MAX: Final = 512 * 2**20

# Each waiting ancestor holds a thread, and each read passes through every ancestor's writes.
BRANCH_DEPTH_MAX: Final = 64
