"""The revision log, on SQLite or PostgreSQL, from which all merged state can be rebuilt.

Invariant: after any crash the log holds batches 1..n whole, less those that compaction dropped,
and n covers every `commit` that returned. A batch is one transaction, which only the newest
holder of the log can make. Not promised: that a `commit` which raised left nothing behind.
"""

from anabranch.log.errors import Fenced, LogUnreachable
from anabranch.log.reader import LogReader, read_log
from anabranch.log.targets import is_url, redact, refuse_keywords
from anabranch.log.writer import Log, open_log

__all__ = [
    "Fenced",
    "Log",
    "LogReader",
    "LogUnreachable",
    "is_url",
    "open_log",
    "read_log",
    "redact",
    "refuse_keywords",
]
