"""The log in a SQLite file, in WAL mode."""

from __future__ import annotations

import fcntl
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from weakref import WeakSet

from anabranch.log import errors
from anabranch.log.database import Database, Row
from anabranch.model.errors import LogError

_BUSY_MILLISECONDS = 5000
_PAGE_BYTES_MIN = 512
_WAL_BYTES_KEPT = 16 * 2**20
# Without tables, a database uses one page for their list and at most one for its map of pages.
_HAS_UNLISTED_PAGES = (
    "SELECT 1 FROM pragma_page_count, pragma_freelist_count "
    "WHERE page_count - freelist_count > 2 AND NOT EXISTS (SELECT 1 FROM sqlite_master)"
)

_lock_files: WeakSet[FileIO] = WeakSet()


def _drop_inherited_locks() -> None:
    """A forked child would otherwise keep the log locked after its parent's death."""
    for file in _lock_files:
        file.close()


os.register_at_fork(after_in_child=_drop_inherited_locks)


class SQLite(Database):
    BEGIN_READ = "BEGIN"
    BEGIN_WRITE = "BEGIN IMMEDIATE"
    CONTAINS = "instr({}, ?) > 0"
    TYPES = {int: "INTEGER", bytes: "BLOB"}

    def __init__(self, target: str, *, writing: bool, creating: bool) -> None:
        self.location = target
        self._lock_file: FileIO | None = None
        self._durable_file: os.stat_result | None = None
        try:
            self.location = os.path.realpath(target)
            self._path, self._wal = Path(self.location), Path(self.location + "-wal")
            self._check_wal_has_file()
            if creating:
                self._create_file()
            self._check_file()
            self._connection = sqlite3.connect(
                f"{self._path.as_uri()}?{'mode=rw' if writing else self._reading_mode()}",
                uri=True,
                timeout=_BUSY_MILLISECONDS / 1000,
                isolation_level=None,
                check_same_thread=False,
            )
        except (OSError, ValueError, sqlite3.Error) as error:
            raise self._explain(error) from error

    def _check_wal_has_file(self) -> None:
        """SQLite would discard a WAL that has no database, and with it the merges there."""
        # The WAL is looked at first, since another process may be making both.
        if self._wal_bytes() and not (self._path.exists() and self._path.stat().st_size):
            raise errors.left_over(self.location)

    def _create_file(self) -> None:
        folder = self._path.parent
        if not folder.is_dir():
            raise LogError(
                f"cannot create the log {self.location}: the folder {folder} does not exist. "
                "Create it, or choose another path."
            )
        # Closing a file that SQLite has open in this process would release SQLite's locks.
        if not self._path.exists():
            self._path.touch(0o600)
        if self._path.is_file() and not self._writable():
            raise errors.unwritable(self.location, "the file or its folder is read-only")

    def _check_file(self) -> None:
        if not self._path.exists():
            raise errors.missing(self.location)
        if not self._path.is_file():
            kind = "a directory" if self._path.is_dir() else "not a regular file"
            raise errors.foreign(self.location, f"it is {kind}")
        # SQLite would take this for an empty database, and write over it.
        if 0 < self._path.stat().st_size < _PAGE_BYTES_MIN:
            raise errors.foreign(self.location, "it is not a database, or was truncated")

    def _writable(self) -> bool:
        paths = (self._path, self._path.parent)
        return all(os.access(path, os.W_OK, effective_ids=True) for path in paths)

    def _wal_bytes(self) -> int:
        try:
            return self._wal.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def _reading_mode(self) -> str:
        if self._wal.exists():
            return "mode=ro"  # Any other connection would fold the WAL into the file on closing.
        # Reading makes side files, which a read-only connection would leave behind.
        return "mode=rw" if self._writable() else "immutable=1"

    def query(self, sql: str, parameters: Row = ()) -> list[Row]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._explain(error) from error

    def execute(self, sql: str, parameters: Row = ()) -> int:
        try:
            return self._connection.execute(sql, parameters).rowcount
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def execute_many(self, sql: str, rows: Iterable[Row]) -> None:
        try:
            self._connection.executemany(sql, rows)
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def tables(self) -> set[str]:
        names = {name for (name,) in self.query("SELECT tbl_name FROM sqlite_master")}
        [(page_bytes,)] = self.query("PRAGMA page_size")
        # SQLite would fill a partial last page with zeros.
        if self._path.stat().st_size % page_bytes and not self._wal_bytes():
            raise errors.damaged(self.location, "the file was truncated")
        if not names and self.query(_HAS_UNLISTED_PAGES):  # It would pass for a new log.
            raise errors.damaged(self.location, "its list of tables is lost")
        return names

    def prepare(self, *, durable: bool) -> None:
        self.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        self.execute("PRAGMA fullfsync = ON")  # On macOS, plain fsync stops at the drive's cache.
        self.execute("PRAGMA secure_delete = FAST")
        self.query(f"PRAGMA journal_size_limit = {_WAL_BYTES_KEPT}")
        try:
            if not self._path.stat().st_size:
                self._path.chmod(0o600)  # Side files copy this mode.
                self.execute("PRAGMA auto_vacuum = INCREMENTAL")
            self.query("PRAGMA journal_mode = WAL")
            self.tables()  # The first read makes the WAL.
            # The WAL lasts as long as any connection, and SQLite keeps no lock of its own on it.
            self._lock_file = FileIO(self._wal, "r+")
            self._durable_file = self._path.stat() if durable else None
        except OSError as error:
            raise self._explain(error) from error
        _lock_files.add(self._lock_file)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """SQLite would go on writing to a file that has lost its name, where nobody finds it."""
        if self._durable_file is not None and not self._is_named(self._durable_file):
            raise errors.moved(self.location)
        with super().transaction():
            yield

    def _is_named(self, file: os.stat_result) -> bool:
        try:
            return os.path.samestat(file, os.stat(self.location))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise self._explain(error) from error

    def create_table(self, name: str, definition: str) -> None:
        self.execute(f"CREATE TABLE {name} ({definition})")

    def try_lock(self, *, shared: bool) -> bool:
        return self._flock(fcntl.LOCK_SH if shared else fcntl.LOCK_EX)

    def unlock(self) -> None:
        self._flock(fcntl.LOCK_UN)

    def _flock(self, operation: int) -> bool:
        assert self._lock_file is not None
        try:
            fcntl.flock(self._lock_file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise self._explain(error) from error
        return True

    def evict(self) -> None:
        """SQLite cannot end another connection's transaction."""

    def reclaim(self) -> None:
        try:
            self._connection.executescript(
                "PRAGMA incremental_vacuum; PRAGMA busy_timeout = 0; "
                f"PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout = {_BUSY_MILLISECONDS}"
            )
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def check(self) -> list[str]:
        return [line for (line,) in self.query("PRAGMA integrity_check") if line != "ok"]

    def close(self) -> None:
        self._connection.close()
        if self._lock_file is not None:
            self._lock_file.close()

    def _explain(self, error: Exception) -> LogError:
        if isinstance(error, PermissionError):
            return errors.unwritable(self.location, "permission denied")
        match getattr(error, "sqlite_errorcode", 0) & 0xFF:
            case sqlite3.SQLITE_NOTADB:
                return errors.foreign(self.location, "it is not a database, or its start is lost")
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_ERROR:
                return errors.damaged(self.location, f"truncated or corrupted ({error})")
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                return errors.full(self.location, str(error))
            case sqlite3.SQLITE_BUSY:
                return errors.in_use(self.location)
            case sqlite3.SQLITE_READONLY:
                return errors.unwritable(self.location, str(error))
        return LogError(
            f"cannot use the log {self.location}: {error}. Check its path, permissions and disk."
        )
