"""`anabranch effects`, `verify`, `revert` and `compact`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

import anabranch as ab
from anabranch.cli.explain import print_causes
from anabranch.cli.source import explanation, json_option, log_argument, reading
from anabranch.cli.terminal import note, print_json, print_table, say, status
from anabranch.cli.wording import clipped, counted
from anabranch.log.errors import LogInUse
from anabranch.model.history import EffectReport


@click.command()
@log_argument
@click.option("--status", "wanted", type=click.Choice(["pending", "dead"]), help="Only these.")
@json_option
def effects(target: str, wanted: str | None, as_json: bool) -> None:
    """List the effects and undos that have not succeeded.

    Pending ones resume when your program next opens the log. Dead ones have used up their
    attempts, and wait for rt.retry_effects().
    """
    with reading(target) as source:
        found = [
            EffectReport.of(it) for it in source.reader.effects() if wanted in (None, it.status)
        ]
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ("BRANCH", "KIND", "NAME", "STATUS", "ATTEMPTS", "LAST ERROR"),
            (
                (
                    e.branch,
                    e.kind,
                    e.name,
                    status(e.status),
                    str(e.attempts),
                    clipped(e.error or ""),
                )
                for e in found
            ),
        )
        if any(effect.status == "dead" for effect in found):
            note("To try the dead ones again, call rt.retry_effects() in your program.")
    else:
        say(f"No effect or undo is {wanted or 'pending or dead'}.")


@click.command()
@log_argument
@json_option
def verify(target: str, as_json: bool) -> None:
    """Check the whole log for damage, and exit 1 if there is any.

    Every row must match its checksum, history must have no gap and lead to the stored state, and
    every large value must be there.
    """
    try:
        with reading(target) as source:
            problems = source.reader.verify()
    except ab.LogError as error:
        if not as_json:
            raise
        problems = [str(error)]
    if as_json:
        print_json({"ok": not problems, "problems": problems})
    elif problems:
        for problem in problems:
            say(problem)
        note(f"{counted(len(problems), 'problem')}. Restore the log from a backup.")
    else:
        say(f"The log is sound, up to revision {source.head.revision}.")
    sys.exit(bool(problems))


@click.command()
@log_argument
@click.argument("revision", type=click.IntRange(min=1))
@json_option
def revert(target: str, revision: int, as_json: bool) -> None:
    """Roll REVISION back, in a new revision.

    It exits 1 and changes no value if a later revision changed the same keys (other than by add
    upon add), or if a rule would break. Effects are not undone. Asking twice reverts once.

    The log must not be in use. Its stored rules run, so their modules must be importable.
    """
    with _writing(target, "revert") as runtime:
        outcome = runtime.revert(revision)
    with reading(target) as source:
        record = source.reader.latest(outcome.id)
    # Compaction may have dropped the record of an earlier revert, whose outcome still stands.
    story = None if outcome.merged or record is None else explanation([record])
    causes = story.attempts[-1].causes if story else []
    error = story.error if story else None
    if as_json:
        ending = {"id": outcome.id, "status": outcome.status, "revision": outcome.revision}
        print_json({**ending, "causes": causes, "error": error})
    elif outcome.merged:
        say(f"Revision {revision} is rolled back, as of revision {outcome.revision}.")
    else:
        say(f"Revision {revision} was not rolled back: ", status(outcome.status))
        print_causes(causes)
        say(error or "Revert the later revisions first.")
    sys.exit(not outcome.merged)


@click.command()
@log_argument
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    metavar="COUNT",
    help="Drop all history but the last COUNT revisions, for good.",
)
@json_option
def compact(target: str, keep: int | None, as_json: bool) -> None:
    """Bump the epoch and, with --keep, drop old history.

    The state, the counters, given ids and unfinished effects stay. The log must not be in use.
    """
    with _writing(target, "compact") as runtime:
        runtime.compact(keep)
    with reading(target) as source:
        head = source.head
    if as_json:
        print_json({"epoch": head.epoch, "floor": head.floor, "revision": head.revision})
    else:
        say(f"Epoch {head.epoch}. The log has revisions {head.floor} to {head.revision}.")
        if keep is None:
            note("No history was dropped. To drop some, add --keep COUNT.")


@contextmanager
def _writing(target: str, method: str) -> Iterator[ab.Runtime]:
    with reading(target) as source:  # `ab.open` would create a log that is missing.
        location = source.reader.location
    try:
        with ab.open(target, address="inline", resume_effects=False) as runtime:
            yield runtime
    except LogInUse:
        raise ab.LogError(
            f"the log {location} is in use by a program. Call rt.{method} there, or wait until "
            "it has ended."
        ) from None
    except ab.TravelError as error:
        # Its own remedy is for a program, and its `__cause__` did not survive the worker.
        cause, has_remedy, _ = str(error).partition(". Install what is missing")
        if not has_remedy:
            raise
        raise ab.TravelError(
            f"{cause}. The log's rules need your program's modules: put their folder on PYTHONPATH."
        ) from None
