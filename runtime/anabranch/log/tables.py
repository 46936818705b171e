"""The log's tables. Each row is some columns, a body, and a checksum over both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from typing import Any, Final, Generic, TypeAlias, TypeVar
from zlib import crc32

from msgspec import DecodeError, msgpack

from anabranch.log import errors
from anabranch.log.cells import Cell
from anabranch.log.database import Database, Row
from anabranch.model.errors import LogError
from anabranch.model.records import Claim, EffectRecord, Head, Record, RuleBook, StoredStep

FORMAT: Final = 1

_PAGE_ROWS: Final = 512
_PAGE_BYTES: Final = 2**20
_INDEXED_BYTES_MAX: Final = 64

T = TypeVar("T")
Chunk: TypeAlias = tuple[list[str], list[Cell]]

encode: Final = msgpack.Encoder().encode


def indexed(name: str) -> bytes:
    """A name as an index holds it. PostgreSQL takes neither NUL in text nor a long entry."""
    raw = name.encode()
    return raw if len(raw) < _INDEXED_BYTES_MAX else raw[:32] + sha256(raw).digest()


def step_id(branch: str, key: bytes) -> bytes:
    return encode((indexed(branch), key))


def _checksum(columns: Row, body: bytes) -> int:
    return crc32(body, crc32(encode(columns)))


def _marks(count: int) -> str:
    return ", ".join("?" * count)


class Table(Generic[T]):
    """Its first column is the primary key. Rows are read as `(columns, decoded body)`."""

    def __init__(self, name: str, decode: Callable[[bytes], T], /, **columns: type) -> None:
        self.name = f"anabranch_{name}"
        self.key = next(iter(columns))
        self._decode = decode
        self._types = {**columns, "checksum": int, "body": bytes}
        self._select = f"SELECT {', '.join(self._types)} FROM {self.name}"
        self.insert = f"INSERT INTO {self.name} VALUES ({_marks(len(self._types))})"
        others = list(self._types)[1:]
        self.update = f"UPDATE {self.name} SET {', '.join(f'{name} = ?' for name in others)}"
        self.upsert = f"{self.insert} ON CONFLICT ({self.key}) DO UPDATE SET " + ", ".join(
            f"{name} = excluded.{name}" for name in others
        )
        self.delete = f"DELETE FROM {self.name} WHERE {self.key} = ?"

    def create(self, database: Database) -> None:
        columns = [f"{name} {database.TYPES[kind]} NOT NULL" for name, kind in self._types.items()]
        database.create_table(self.name, f"{', '.join(columns)}, PRIMARY KEY ({self.key})")

    @staticmethod
    def row(*columns: Any, body: bytes) -> Row:
        return (*columns, _checksum(columns, body), body)

    def get(self, database: Database, key: int | bytes) -> tuple[Row, T] | None:
        rows = database.query(f"{self._select} WHERE {self.key} = ?", (key,))
        return self._open(database, rows[0]) if rows else None

    def find(self, database: Database, column: str, wanted: Row) -> Iterator[tuple[Row, T]]:
        """The rows whose `column`, which must have an index, is one of `wanted`."""
        for start in range(0, len(wanted), _PAGE_ROWS):
            for row in self._fetch(database, column, wanted[start : start + _PAGE_ROWS]):
                yield self._open(database, row)

    def scan(
        self, database: Database, where: str = "TRUE", *parameters: Any, reverse: bool = False
    ) -> Iterator[tuple[Row, T]]:
        """The matching rows in key order. No statement stays open between two of them."""
        for row in self._scan(database, where, parameters, reverse):
            yield self._open(database, row)

    def check(self, database: Database, where: str = "TRUE", *parameters: Any) -> Iterator[str]:
        """Names the matching rows that fail their checksum."""
        for row in self._scan(database, where, parameters, reverse=False):
            if not self._intact(row):
                yield self._problem(row, "fails its checksum")

    def _scan(
        self, database: Database, where: str, parameters: Row, reverse: bool
    ) -> Iterator[Row]:
        order, beyond = ("DESC", "<") if reverse else ("ASC", ">")
        limit = 1  # Pages grow from one row, so that a search can stop at its first hit.
        resume = ""
        last: Row = ()
        while True:
            # Of two bounds on one side SQLite seeks to the first, so `resume` leads.
            sizes = database.query(
                f"SELECT {self.key}, length(body) FROM {self.name} WHERE {resume}{where} "
                f"ORDER BY {self.key} {order} LIMIT {limit}",
                (*last, *parameters),
            )
            for keys in _pages(sizes):
                rows = self._fetch(database, self.key, keys, order)
                if len(rows) < len(keys):
                    raise errors.damaged(database.location, f"rows of {self.name} cannot be found")
                yield from rows
            if len(sizes) < limit:
                return
            resume, last = f"{self.key} {beyond} ? AND ", (sizes[-1][0],)
            limit = min(limit * 8, _PAGE_ROWS)

    def _fetch(self, database: Database, column: str, wanted: Row, order: str = "") -> list[Row]:
        return database.query(
            f"{self._select} WHERE {column} IN ({_marks(len(wanted))}) ORDER BY {column} {order}",
            wanted,
        )

    @staticmethod
    def _intact(row: Row) -> bool:
        return isinstance(row[-1], bytes) and row[-2] == _checksum(row[:-2], row[-1])

    def _open(self, database: Database, row: Row) -> tuple[Row, T]:
        if not self._intact(row):
            raise errors.damaged(database.location, self._problem(row, "fails its checksum"))
        try:
            return row[:-2], self._decode(row[-1])
        except DecodeError as error:
            problem = self._problem(row, f"cannot be decoded ({error})")
            raise errors.damaged(database.location, problem) from error

    def _problem(self, row: Row, what: str) -> str:
        return f"row {row[0]!r} of {self.name} {what}"


def _pages(sizes: Iterable[Row]) -> Iterator[list[Any]]:
    keys, total = [], 0
    for key, size in sizes:
        keys.append(key)
        total += size or 0
        if total >= _PAGE_BYTES:
            yield keys
            keys, total = [], 0
    if keys:
        yield keys


def _decoder(shape: Any) -> Callable[[bytes], Any]:
    return msgpack.Decoder(shape).decode


HEAD: Final[Table[Head | None]] = Table(
    "head", _decoder(Head | None), format=int, owner=bytes, holder=bytes, epoch=int
)
BATCHES: Final[Table[list[Record]]] = Table(
    "batches", _decoder(list[Record]), batch=int, revision=int, ids=bytes, keys=bytes
)
DIRECTORY: Final[Table[bytes]] = Table("directory", bytes, batch=int)
CHECKPOINT: Final[Table[Chunk]] = Table(
    "checkpoint", _decoder(Chunk), chunk=int, batch=int, first_key=bytes, next_key=bytes
)
BLOBS: Final[Table[bytes]] = Table("blobs", bytes, digest=bytes, previous=bytes)
CLAIMS: Final[Table[tuple[str, Claim]]] = Table("claims", _decoder(tuple[str, Claim]), id=bytes)
STEPS: Final[Table[tuple[str, StoredStep]]] = Table(
    "steps", _decoder(tuple[str, StoredStep]), id=bytes, branch=bytes, has_job=int
)
USED_STEPS: Final[Table[bytes]] = Table("used_steps", bytes, id=bytes)
EFFECTS: Final[Table[EffectRecord]] = Table("effects", _decoder(EffectRecord), id=bytes)
RULES: Final[Table[RuleBook]] = Table("rules", _decoder(RuleBook), id=int)
TABLES: Final[tuple[Table[Any], ...]] = (
    HEAD,
    BATCHES,
    DIRECTORY,
    CHECKPOINT,
    BLOBS,
    CLAIMS,
    STEPS,
    USED_STEPS,
    EFFECTS,
    RULES,
)


def create_tables(database: Database) -> None:
    for table in TABLES:
        table.create(database)
    database.execute(f"CREATE INDEX {STEPS.name}_branch ON {STEPS.name} (branch)")


def holds_log(database: Database) -> bool:
    """Whether the tables are there. Raises if what is there is not a log that we can read."""
    names = database.tables()
    if not names:
        return False
    if HEAD.name not in names:
        raise errors.foreign(database.location, f"it holds other tables, such as {min(names)!r}")
    formats = database.query(f"SELECT format FROM {HEAD.name}")
    if len(formats) != 1 or not isinstance(version := formats[0][0], int) or version < FORMAT:
        raise errors.damaged(database.location, "its head is lost")
    if version > FORMAT:
        raise LogError(
            f"the log {database.location} has format {version}, newer than the format {FORMAT} "
            "that this version reads. Upgrade Anabranch."
        )
    if lost := {table.name for table in TABLES} - names:
        raise errors.damaged(database.location, f"the table {min(lost)} is missing")
    return True


def read_head(database: Database) -> tuple[Row, Head | None]:
    found = HEAD.get(database, FORMAT)
    if found is None:
        raise errors.damaged(database.location, "its head is lost")
    return found


def read_rules(database: Database) -> RuleBook:
    found = RULES.get(database, 0)
    if found is None:
        raise errors.damaged(database.location, "its rules are missing")
    return found[1]
