"""`anabranch stats`."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import Final

import click

from anabranch.cli.diagnosis import Advice, Diagnosis
from anabranch.cli.explain import explain_command
from anabranch.cli.source import json_option, log_argument, reading
from anabranch.cli.terminal import heading, print_json, print_table, say
from anabranch.cli.wording import amount
from anabranch.model.history import Stats

_HOT_KEYS_SHOWN: Final = 10


@dataclass(frozen=True, slots=True)
class Figure:
    label: str
    count: int
    remark: str


@click.command()
@log_argument
@json_option
def stats(target: str, as_json: bool) -> None:
    """Diagnose replays and cost, and say what would help.

    Real divergence is work that could not stand: a conflict or a rejection. A phantom is a change
    under a branch that cost it nothing. An identical replay gave the same output as the attempt
    before, so the branch had read more than it needed.

    The counts cover the log's whole life, and the advice the history that it keeps.
    """
    diagnosis = Diagnosis()
    with reading(target) as source:
        totals = Stats.of(source.head.totals)
        for record in source.above_floor(source.reader.records()):
            diagnosis.consider(record)
    if as_json:
        counters = {field.name: getattr(totals, field.name) for field in fields(totals)}
        counters["real_divergence"] = _real_divergence(totals).total()
        counters["phantoms_absorbed"] = totals.outcomes["rebased"]
        print_json({**counters, "advice": diagnosis.advice()})
    else:
        _print_totals(totals)
        _print_advice(diagnosis.advice(), target)


def figures(totals: Stats) -> list[Figure]:
    real = _real_divergence(totals)
    return [
        Figure("Branches", totals.outcomes.total(), _listed(totals.outcomes)),
        Figure("Real divergence", real.total(), _listed(real)),
        Figure("Phantoms absorbed", totals.outcomes["rebased"], _listed(totals.phantoms)),
        Figure("Replays", totals.replays, f"{totals.identical_replays:,} identical"),
        Figure("Steps run", totals.steps_run, f"{totals.steps_reused:,} reused"),
    ]


def cost_rows(totals: Stats) -> list[tuple[str, ...]]:
    """For each unit: spent, wasted and saved."""
    columns = totals.spent, totals.wasted, totals.saved
    return [(unit, *(amount(cost[unit]) for cost in columns)) for unit in totals.spent]


def _real_divergence(totals: Stats) -> Counter[str]:
    return Counter({status: totals.outcomes[status] for status in ("conflict", "rejected")})


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def _print_totals(totals: Stats) -> None:
    width = max(len(f"{figure.count:,}") for figure in figures(totals))
    for figure in figures(totals):
        remark = figure.remark and f"  ({figure.remark})"
        say(heading(f"{figure.label:<19}"), f"{figure.count:>{width},}{remark}")
    if totals.spent:
        say()
        print_table(("COST", "SPENT", "WASTED", "SAVED"), cost_rows(totals))
    if hottest := totals.hot_keys.most_common(_HOT_KEYS_SHOWN):
        say()
        print_table(("HOT KEY", "ATTEMPTS LOST"), ((key, f"{count:,}") for key, count in hottest))


def _print_advice(advice: list[Advice], target: str) -> None:
    say()
    say(heading("What would help"))
    for number, each in enumerate(advice, 1):
        say(f"{number}. {each.evidence}")
        say(f"   {each.remedy}")
        say(f"   Example: {explain_command(target, each.example)}")
    if not advice:
        say("Nothing: the history that the log keeps shows no avoidable loss.")
