"""Changes to this process that last only while Ray connects."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def attributes(owner: object, **values: object) -> Iterator[None]:
    """Replace attributes. One that Ray has renamed raises, so no safeguard lapses in silence."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


@contextmanager
def variables(**values: str | None) -> Iterator[None]:
    """Set environment variables, or unset those given as `None`."""
    before = {name: os.environ.get(name) for name in values}
    _assign(values)
    try:
        yield
    finally:
        _assign(before)


def _assign(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def do_nothing(*args: object, **kwargs: object) -> None:
    pass
