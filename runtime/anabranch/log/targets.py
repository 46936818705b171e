"""The text that names a log: a path or a URL, which may hold a password."""

import re

# Both take more than a well-formed URL would give them, since a password may be badly escaped.
PASSWORD_BEFORE_HOST = re.compile(r"(://[^:]*:)(.*)(?=@)", re.DOTALL)
_PASSWORD_IN_QUERY = re.compile(r"(password=).*?(?=&\w+=|\Z)", re.DOTALL | re.IGNORECASE)


def is_url(target: str) -> bool:
    """Whether `target` names a PostgreSQL database."""
    return target.startswith(("postgresql://", "postgres://"))


def redact(target: str) -> str:
    """`target`, fit to be shown."""
    if "://" not in target:
        return target
    hidden = {
        position
        for pattern in (PASSWORD_BEFORE_HOST, _PASSWORD_IN_QUERY)
        for match in pattern.finditer(target)
        for position in range(match.end(1), match.end())
    }
    return "".join(
        character if position not in hidden else "" if position - 1 in hidden else "***"
        for position, character in enumerate(target)
    )
