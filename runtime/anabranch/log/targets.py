"""The text that names a log: a path or a URL, which may hold a password."""

import re

from anabranch.model.errors import LogError

# Both take more than a well-formed URL would give them, since a password may be badly escaped.
PASSWORD_BEFORE_HOST = re.compile(r"(://[^:]*:)(.*)(?=@)", re.DOTALL)
_PASSWORD_IN_QUERY = re.compile(r"(password=).*?(?=&\w+=|\Z)", re.DOTALL | re.IGNORECASE)
# libpq's other form, `host=db password=...`, perhaps made absolute as if it were a path. A lone
# `host=db` or `user=me` may well name a folder.
_PASSWORD_KEYWORD = re.compile(r"(?<![\w?&])((?:ssl)?password\s*=).*", re.DOTALL | re.IGNORECASE)
_KEYWORDS = re.compile(r"\bdbname\s*=|\b(host|hostaddr|port|user)\s*=\s*[^\s/]+\s+\w+\s*=")


def is_url(target: str) -> bool:
    """Whether `target` names a PostgreSQL database."""
    return target.startswith(("postgresql://", "postgres://"))


def database_of(path: str) -> str:
    """The SQLite database that `path` would be a side file of, or else `path` itself."""
    return re.sub(r"-(wal|shm|journal)$", "", path)


def refuse_keywords(target: str) -> None:
    """Keeps a connection string from becoming the name of a file, or being quoted as one."""
    if not is_url(target) and (_PASSWORD_KEYWORD.search(target) or _KEYWORDS.search(target)):
        raise LogError(
            "a log cannot be named by keyword=value settings. Give a file's path, or a URL such "
            "as postgresql://user@host/database with its password in PGPASSWORD."
        )


def redact(target: str) -> str:
    """`target`, fit to be shown."""
    in_url = (PASSWORD_BEFORE_HOST, _PASSWORD_IN_QUERY) if "://" in target else ()
    hidden = {
        position
        for pattern in (_PASSWORD_KEYWORD, *in_url)
        for match in pattern.finditer(target)
        for position in range(match.end(1), match.end())
    }
    return "".join(
        character if position not in hidden else "" if position - 1 in hidden else "***"
        for position, character in enumerate(target)
    )
