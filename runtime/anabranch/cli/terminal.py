"""Everything that the log's commands print passes through here, and comes out as plain text."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import fields
from datetime import datetime
from itertools import chain, islice
from typing import Any, Final, NamedTuple, TypeAlias

import click
from rich.cells import cell_len

from anabranch.cli.wording import printable
from anabranch.model.outcome import ABSENT

_COLOURS: Final = {
    **dict.fromkeys(("committed", "rebased"), "green"),
    **dict.fromkeys(("stale", "lost", "pending"), "yellow"),
    **dict.fromkeys(("conflict", "rejected", "failed", "dead"), "red"),
}
# A table is laid out this many rows at a time, so that a long one starts at once.
_ROWS_AT_ONCE: Final = 1000
# One long key must not push every other row off the screen.
_PADDED_WIDTH_MAX: Final = 60


class Styled(NamedTuple):
    text: str
    colour: str | None = None
    bold: bool = False


Piece: TypeAlias = str | Styled


def heading(text: str) -> Styled:
    return Styled(text, bold=True)


def status(name: str) -> Styled:
    return Styled(name, _COLOURS.get(name))


def say(*pieces: Piece) -> None:
    click.echo("".join(map(_render, pieces)))


def note(text: str) -> None:
    """A remark that is no part of the result."""
    click.echo(printable(text), err=True)


def print_table(titles: Sequence[str], rows: Iterable[Sequence[Piece]]) -> None:
    """Cells are never cut or folded, so an id can be copied and a line can be searched for."""
    remaining = chain([[heading(title) for title in titles]], rows)
    widths = [0] * len(titles)
    while page := list(islice(remaining, _ROWS_AT_ONCE)):
        for index, column in enumerate(zip(*page, strict=True)):
            widths[index] = min(max(widths[index], *map(_width, column)), _PADDED_WIDTH_MAX)
        click.echo("\n".join(_line(row, widths) for row in page))


def _line(row: Sequence[Piece], widths: list[int]) -> str:
    cells = zip(row, widths, strict=True)
    return "  ".join(_render(cell) + " " * (width - _width(cell)) for cell, width in cells).rstrip()


def _width(piece: Piece) -> int:
    return cell_len(printable(piece if isinstance(piece, str) else piece.text))


def _render(piece: Piece) -> str:
    if isinstance(piece, str):
        return printable(piece)
    return click.style(printable(piece.text), fg=piece.colour, bold=piece.bold or None)


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2, default=_jsonable))


def print_json_list(items: Iterable[Any]) -> None:
    """One item to a line, each printed as it comes."""
    click.echo("[", nl=False)
    for index, item in enumerate(items):
        click.echo(f"{',' if index else ''}\n  {json.dumps(item, default=_jsonable)}", nl=False)
    click.echo("\n]")


def present(**values: Any) -> dict[str, Any]:
    """JSON's null is `None`, so an absent value is a field left out."""
    return {name: value for name, value in values.items() if value is not ABSENT}


def _jsonable(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, frozenset):
        return sorted(value)
    return present(**{field.name: getattr(value, field.name) for field in fields(value)})
