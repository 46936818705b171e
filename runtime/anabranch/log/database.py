"""What the log asks of a database. SQL is written once, with `?` for parameters."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, TypeAlias

from anabranch.model.errors import LogError

Row: TypeAlias = Sequence[Any]


class Database(ABC):
    """One connection, which changes nothing until `prepare`. It raises only `LogError`."""

    BEGIN_READ: ClassVar[str]
    BEGIN_WRITE: ClassVar[str]
    CONTAINS: ClassVar[str]  # Whether the column `{}` holds the bytes of a parameter.
    TYPES: ClassVar[dict[type, str]]

    location: str

    @abstractmethod
    def query(self, sql: str, parameters: Row = ()) -> list[Row]: ...

    @abstractmethod
    def execute(self, sql: str, parameters: Row = ()) -> int:
        """Returns how many rows it changed."""

    @abstractmethod
    def execute_many(self, sql: str, rows: Iterable[Row]) -> None: ...

    @abstractmethod
    def tables(self) -> set[str]:
        """The tables in the place that the log would claim for itself."""

    @abstractmethod
    def prepare(self, *, durable: bool) -> None:
        """Gets ready to lock and write."""

    @abstractmethod
    def create_table(self, name: str, definition: str) -> None: ...

    @abstractmethod
    def try_lock(self, *, shared: bool) -> bool:
        """Takes a lock that ends with this process. An exclusive one can be made shared."""

    @abstractmethod
    def unlock(self) -> None: ...

    @abstractmethod
    def evict(self) -> None:
        """Ends the transactions of the others who share the lock, as far as that can be done."""

    @abstractmethod
    def reclaim(self) -> None:
        """Frees the space of deleted rows, without waiting for readers."""

    @abstractmethod
    def check(self) -> list[str]:
        """The problems that the database finds in its own storage."""

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.execute(self.BEGIN_WRITE)
            yield
            self.execute("COMMIT")
        except BaseException:
            with suppress(LogError):  # Some failures have ended the transaction already.
                self.execute("ROLLBACK")
            raise

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise
