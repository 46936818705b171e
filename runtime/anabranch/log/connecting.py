"""Chooses the database that a target names."""

from anabranch.log.database import Database
from anabranch.log.sqlite import SQLite
from anabranch.log.targets import is_url, redact, refuse_keywords
from anabranch.model.errors import LogError


def connect(target: str, *, writing: bool = False, creating: bool = False) -> Database:
    refuse_keywords(target)
    if not is_url(target):
        if "://" in target:
            raise LogError(
                f"cannot use {redact(target)} as a log. Give a file's path or a postgresql:// URL."
            )
        return SQLite(target, writing=writing, creating=creating)
    try:
        from anabranch.log.postgres import Postgres
    except ImportError as error:
        raise LogError(
            f"a log on PostgreSQL needs psycopg ({error}). Install Anabranch's `postgres` extra."
        ) from None
    return Postgres(target)
