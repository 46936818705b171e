"""`anabranch report`."""

import os
from pathlib import Path

import click

from anabranch.cli.report.page import render
from anabranch.cli.report.survey import survey
from anabranch.cli.source import json_option, log_argument, reading
from anabranch.cli.terminal import print_json, say
from anabranch.cli.wording import counted, printable
from anabranch.log import redact
from anabranch.log.targets import database_of


@click.command()
@log_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    show_default=True,
    help="The file to write.",
)
@click.option(
    "--last",
    type=click.IntRange(1, 1_000_000),
    default=200_000,
    show_default=True,
    metavar="COUNT",
    help="The most branches to put on the timeline: those that ended last.",
)
@json_option
def report(target: str, output: Path, last: int, as_json: bool) -> None:
    """Write one HTML page that shows every merge.

    It has a timeline of the branches, the cause of each replay, the hot keys and the cost. It needs
    no network. It quotes keys and values, so a new file is readable by you alone.
    """
    output = Path(os.path.expanduser(output))
    with reading(target) as source:
        log_files = (Path(source.reader.location + suffix) for suffix in ("", "-wal", "-shm"))
        if os.path.exists(output) and any(
            os.path.exists(it) and output.samefile(it) for it in log_files
        ):
            raise click.BadParameter("that is the log itself. Name another file.", param_hint="-o")
        data = survey(source, redact(target), last)
    try:
        if _is_sqlite(output):
            message = f"{output} belongs to a SQLite database. Name another file."
            raise click.BadParameter(printable(message), param_hint="-o")
        output.touch(0o600)
        output.write_bytes(render(data))
    except OSError as error:
        message = f"cannot write {output}: {error.strerror}. Name another file with -o."
        raise click.ClickException(printable(message)) from None
    shown = len(data.branches)
    if as_json:
        print_json({"output": str(output), "branches": shown, "left_out": data.left_out})
    else:
        earlier = f" --last left out {data.left_out:,} earlier ones." if data.left_out else ""
        say(f"Wrote {output}, with {counted(shown, 'branch', 'branches')}.{earlier}")


def _is_sqlite(path: Path) -> bool:
    """Whether `path` is a database, or a side file of one."""
    database = database_of(str(path))
    if not os.path.isfile(database):
        return False
    with open(database, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"
