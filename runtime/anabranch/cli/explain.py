"""`anabranch explain`."""

import shlex
from collections import Counter

import click

from anabranch.cli.history import print_changes
from anabranch.cli.source import explanation, json_option, log_argument, reading
from anabranch.cli.terminal import heading, print_json, say, status
from anabranch.cli.wording import cost_text, counted, duration, step_text, what_changed
from anabranch.log import redact
from anabranch.model.errors import UsageError
from anabranch.model.history import AttemptReport, Explanation
from anabranch.model.outcome import Cause
from anabranch.model.records import Cost, Record, add_cost
from anabranch.model.validation import check_key


@click.command()
@log_argument
@click.argument("branch")
@json_option
def explain(target: str, branch: str, as_json: bool) -> None:
    """Say why a branch was replayed, by whom, and at what cost.

    BRANCH is an id, from `anabranch log`, `anabranch stats` or a handle. Each attempt is shown with
    its steps and with what made it stale.
    """
    with reading(target) as source:
        records = list(source.above_floor(source.reader.branch(check_key(branch, "branch id"))))
    if not records:
        raise UsageError(
            f"the log has no branch {branch!r}. It has not ended yet, was compacted away, or is "
            "a child. `anabranch log` lists ids."
        )
    story = explanation(records)
    if as_json:
        print_json(story)
        return
    _print_summary(story, records)
    for attempt in story.attempts:
        _print_attempt(attempt)
    _print_ending(records[-1])
    rivals = [cause.branch for it in story.attempts for cause in it.causes if cause.branch]
    if rivals:
        say()
        say(f"Its rival: {explain_command(target, rivals[-1])}")


def explain_command(target: str, branch: str) -> str:
    words = ["--", branch] if branch.startswith("-") else [branch]
    return shlex.join(["anabranch", "explain", redact(target), *words])


def _print_summary(story: Explanation, records: list[Record]) -> None:
    place = "" if story.revision is None else f" as revision {story.revision}"
    if place and not records[-1].changes:
        place = f" at revision {story.revision}, writing nothing"
    tries = counted(len(story.attempts), "attempt")
    say(heading(story.id), f" ({story.name}): ", status(story.status), f"{place}, after {tries}")
    if story.error:
        say(f"Error: {story.error}")
    if story.phantoms:
        say(f"Phantoms absorbed: {', '.join(sorted(story.phantoms))}")
    costs: dict[str, Cost] = {"spent": {}, "wasted": {}, "saved": {}}
    for step in (step for attempt in story.attempts for step in attempt.steps):
        add_cost(costs["saved" if step.reused else "spent"], step.cost)
    for record in records:
        add_cost(costs["wasted"], record.wasted)
    if parts := [f"{kind} {cost_text(cost)}" for kind, cost in costs.items() if cost]:
        say(f"Cost: {'; '.join(parts)}")


def _print_attempt(attempt: AttemptReport) -> None:
    say()
    facts = f", from revision {attempt.revision}, {duration(attempt.seconds)}"
    same = ", same output as the attempt before" if attempt.identical else ""
    say(heading(f"Attempt {attempt.number}"), ": ", status(attempt.status), facts, same)
    for text, count in Counter(map(step_text, attempt.steps)).items():
        say(f"  step   {text}", f" ({count:,} times)" if count > 1 else "")
    print_causes(attempt.causes)
    if attempt.trace_id:
        say(f"  trace  {attempt.trace_id}")


def print_causes(causes: list[Cause]) -> None:
    for cause in causes:
        say(f"  cause  {what_changed(cause)}")
        if cause.branch is not None:
            place = "" if cause.revision is None else f" in revision {cause.revision}"
            say("         changed by ", heading(cause.branch), place)


def _print_ending(record: Record) -> None:
    if record.changes:
        say()
        print_changes({it.key: (it.before, it.after) for it in record.changes}, "BEFORE", "AFTER")
    if (failure := record.verdict.failure) and failure.traceback:
        say()
        for line in failure.traceback.rstrip().split("\n"):
            say(line)
