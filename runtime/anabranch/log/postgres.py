"""The log in the current schema of a PostgreSQL database, beside any other tables.

No error of psycopg's is ever chained to ours, since it can hold the password.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from anabranch.log import errors
from anabranch.log.database import Database, Row
from anabranch.log.targets import PASSWORD_BEFORE_HOST, redact
from anabranch.model.errors import LogError

T = TypeVar("T")

# The URL can override these. With them, a lost server is noticed within about ten seconds.
_CONNECTION_DEFAULTS = {
    "application_name": "anabranch",
    "connect_timeout": 3,
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
_SESSION = """
    -- The server frees the lock of a holder whose machine is gone.
    SET tcp_keepalives_idle = 4; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 10000;
    -- Every query walks a primary key, whatever the statistics of a fast-growing table say.
    SET enable_seqscan = off; SET enable_sort = off; SET jit = off;
    SET lock_timeout = '10s'
"""
_LOCK_CLASS = int.from_bytes(b"anab")
_SCHEMA = "(SELECT oid FROM pg_namespace WHERE nspname = current_schema())"
_LOCK = f"{_LOCK_CLASS}, {_SCHEMA}::int"


class Postgres(Database):
    BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
    CONTAINS = "position(? IN {}) > 0"
    TYPES = {int: "BIGINT", bytes: "BYTEA"}

    def __init__(self, url: str) -> None:
        self.location = redact(url)
        self._closed = self._exclusive = False
        self._connection = self._call(lambda: psycopg.connect(autocommit=True, **self._parse(url)))
        self._cursor = self._connection.cursor(binary=True)
        with self.closed_on_error():
            self._call(lambda: self._connection.execute(_SESSION))

    def _parse(self, url: str) -> dict[str, Any]:
        # libpq would take the rest of such a password for a host or a database, and quote it.
        password = PASSWORD_BEFORE_HOST.search(url)
        if not (password and {"@", "/"} & set(password[0].removeprefix("://"))):
            with suppress(psycopg.Error, UnicodeError):
                return _CONNECTION_DEFAULTS | conninfo_to_dict(url)
        raise LogError(
            f"the URL {self.location} is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/"
            "DATABASE, with special characters percent-encoded (@ as %40, / as %2F, % as %25)."
        )

    def _run(self, sql: str, parameters: Row) -> psycopg.Cursor[Any]:
        return self._cursor.execute(sql.replace("?", "%s"), parameters)

    def query(self, sql: str, parameters: Row = ()) -> list[Row]:
        return self._call(lambda: self._run(sql, parameters).fetchall())

    def execute(self, sql: str, parameters: Row = ()) -> int:
        return self._call(lambda: self._run(sql, parameters).rowcount)

    def execute_many(self, sql: str, rows: Iterable[Row]) -> None:
        self._call(lambda: self._cursor.executemany(sql.replace("?", "%s"), rows))

    def tables(self) -> set[str]:
        rows = self.query(
            "SELECT tablename::text FROM pg_tables "
            "WHERE schemaname = current_schema() AND starts_with(tablename, 'anabranch_')"
        )
        return {name for (name,) in rows}

    def prepare(self, *, durable: bool) -> None:
        [(schema, waits)] = self.query(
            "SELECT current_schema(), current_setting('synchronous_commit') <> 'off'"
        )
        if schema is None:
            raise errors.unwritable(self.location, "no schema on its search_path can be used")
        if waits != durable:
            self.execute(f"SET synchronous_commit = {'on' if durable else 'off'}")

    def create_table(self, name: str, definition: str) -> None:
        self.execute(f"CREATE TABLE {name} ({definition})")
        # Compression would cost more than the rest of a commit.
        self.execute(f"ALTER TABLE {name} ALTER body SET STORAGE EXTERNAL")

    def try_lock(self, *, shared: bool) -> bool:
        [(taken,)] = self.query(f"SELECT pg_try_advisory_lock{'_shared' * shared}({_LOCK})")
        if taken and self._exclusive:
            self.query(f"SELECT pg_advisory_unlock({_LOCK})")
        self._exclusive = taken and not shared
        return bool(taken)

    def unlock(self) -> None:
        self.query("SELECT pg_advisory_unlock_all()")

    def evict(self) -> None:
        self.query(
            "SELECT pg_terminate_backend(pid) FROM pg_locks "
            f"WHERE locktype = 'advisory' AND classid = {_LOCK_CLASS} AND objid = {_SCHEMA} "
            "AND pid <> pg_backend_pid() "
            "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        )

    def reclaim(self) -> None:
        # VACUUM FULL would shrink the files, but stop every merge for as long as anyone reads.
        self.execute(f"VACUUM (SKIP_LOCKED, TRUNCATE false) {', '.join(self.tables())}")

    def check(self) -> list[str]:
        return []  # PostgreSQL checks each page as it is read, and `verify` reads them all.

    def close(self) -> None:
        self._closed = True
        self._connection.close()

    def _call(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except psycopg.Error as error:
            failure = self._explain(error)
        raise failure

    def _explain(self, error: psycopg.Error) -> LogError:
        cause = " ".join((error.diag.message_primary or str(error)).split())
        if self._closed:
            return LogError(f"the log {self.location} is closed.")
        if not hasattr(self, "_connection") or self._connection.closed:
            return errors.LogUnreachable(
                f"cannot reach the log {self.location}: {cause}. Check the URL, the password, and "
                "that the server is up."
            )
        match error.sqlstate:
            case "53100" | "58030":
                return errors.full(self.location, cause)
            case "42501" | "25006":
                return errors.unwritable(self.location, cause)
            case "XX001" | "XX002" | "42P01" | "42703":
                return errors.damaged(self.location, cause)
            case "55P03":
                return errors.in_use(self.location)
        return LogError(f"cannot use the log {self.location}: {cause}. See the server's own log.")
