"""`anabranch log` and `anabranch diff`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, Final

import click

from anabranch.cli.source import REVISION, Source, json_option, log_argument, outline, reading
from anabranch.cli.terminal import (
    Piece,
    note,
    present,
    print_json,
    print_json_list,
    print_table,
    status,
)
from anabranch.cli.wording import clipped, contrast, moment
from anabranch.log.batches import matches
from anabranch.model.history import Revision, net_changes
from anabranch.model.records import Record, Stored
from anabranch.model.validation import check_key

_CHANGES_SHOWN: Final = 3


@click.command()
@log_argument
@click.option("--key", metavar="KEY", help="Only revisions that wrote this key.")
@click.option(
    "--prefix", default="", metavar="TEXT", help="Only those that wrote under this prefix."
)
@click.option("--before", type=REVISION, metavar="N", help="Start below revision N.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    metavar="COUNT",
    help="The size of a page.",
)
@click.option("--all", "everything", is_flag=True, help="Every revision, not just one page.")
@json_option
def log(
    target: str,
    key: str | None,
    prefix: str,
    before: int | None,
    limit: int,
    everything: bool,
    as_json: bool,
) -> None:
    """List the revisions, newest first.

    Each merge that writes is a revision. To see why its branch took more than one attempt, give
    the branch to `anabranch explain`.
    """
    key, prefix = key and check_key(key), check_key(prefix, "prefix")
    with reading(target) as source:
        head = source.head
        until = None if before is None else before - 1
        found = source.reader.revisions(
            head.floor, until, key=key, prefix=prefix, newest_first=True
        )
        page = found if everything else islice(found, min(limit, head.revision))
        if as_json:
            print_json_list(_revision_json(record, source) for record in page)
        else:
            titles = "REVISION", "TIME (UTC)", "BRANCH", "NAME", "STATUS", "ATTEMPTS", "CHANGES"
            print_table(titles, (row for record in page for row in _rows(record, key, prefix)))
        if (older := next(found, None)) is not None:
            note(f"For older revisions, add --before {(older.verdict.revision or 0) + 1} or --all.")
        elif head.floor:
            note(f"Compaction has dropped the revisions up to {head.floor}.")


def _revision_json(record: Record, source: Source) -> Revision:
    revision = Revision.of(record, source.whole)
    return replace(revision, changes=changes_json(revision.changes))


def _rows(record: Record, key: str | None, prefix: str) -> Iterator[list[Piece]]:
    verdict = record.verdict
    changes = [change for change in record.changes if matches(change.key, key, prefix)]
    lines = [
        f"{clipped(it.key)}: {' -> '.join(contrast(outline(it.before), outline(it.after)))}"
        for it in changes[:_CHANGES_SHOWN]
    ]
    if len(record.changes) > len(lines):
        lines.append(f"and {len(record.changes) - len(lines):,} more")
    name = record.name if record.tag is None else f"{record.name} ({record.tag})"
    cells: list[Piece] = [str(verdict.revision), moment(record.time), verdict.id, clipped(name)]
    cells += status(verdict.status), str(verdict.attempts)
    for line in lines:
        yield [*cells, line]
        cells = [""] * len(cells)


@click.command()
@log_argument
@click.argument("a", type=REVISION)
@click.argument("b", type=REVISION)
@click.option("--prefix", default="", metavar="TEXT", help="Only the keys under this prefix.")
@json_option
def diff(target: str, a: int, b: int, prefix: str, as_json: bool) -> None:
    """Show the keys that differ between revisions A and B.

    Revision 0 is the initial state. The table shortens long values; --json gives them whole.
    """
    with reading(target) as source:
        older, newer = sorted(map(source.kept, (a, b)))
        records = source.reader.revisions(older, newer, prefix=check_key(prefix, "prefix"))
        changes = {
            k: ends for k, ends in net_changes(records, a > b).items() if k.startswith(prefix)
        }
        if as_json:
            print_json(changes_json({k: tuple(map(source.whole, v)) for k, v in changes.items()}))
        elif changes:
            print_changes(changes, f"AT {a}", f"AT {b}")
        else:
            note(f"Nothing differs between revisions {a} and {b}.")


def changes_json(changes: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    return {key: present(before=before, after=after) for key, (before, after) in changes.items()}


def print_changes(changes: Mapping[str, tuple[Stored, Stored]], before: str, after: str) -> None:
    rows = ([key, *contrast(*map(outline, ends))] for key, ends in changes.items())
    print_table(("KEY", before, after), rows)
