"""`anabranch demo`: two stories and a contended batch, told from real outcomes on a private Ray."""

from __future__ import annotations

import shlex
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import anabranch as ab

if TYPE_CHECKING:
    from rich.console import Console

ORDERS = 200
CALL_SECONDS = 0.1
CALL_USD = 0.01
INITIAL = {"stock/bolts": 40, "stock/gears": 150, "report": "Gears sold out twice in May."}
_POLL_SECONDS = 0.005


@ab.step
def ask_model(prompt: str) -> str:
    """Stands for a slow, paid model call."""
    time.sleep(CALL_SECONDS)
    ab.charge(usd=CALL_USD)
    return f"An answer to: {prompt}"


@dataclass(frozen=True)
class Gate:
    """Holds a branch between its work and its merge, so that a rival always gets there first."""

    folder: Path

    def hold(self) -> None:
        (self.folder / "reached").touch()
        _until((self.folder / "opened").exists)


def ship(b: ab.Branch, sku: str, units: int, gate: Gate | None = None) -> str:
    note = ask_model(f"Write a delivery note for {units} {sku}.")
    in_stock = b[f"stock/{sku}"] >= units
    if gate is not None:
        gate.hold()
    if not in_stock:
        return "backorder"
    b.add(f"stock/{sku}", -units)
    b[f"note/{b.id}"] = note
    return "shipped"


def reserve(b: ab.Branch, sku: str, units: int) -> None:
    b[f"stock/{sku}"] -= units


def summarize(b: ab.Branch, gate: Gate) -> None:
    b["summary"] = ask_model(f"Summarize: {b['report']}")
    gate.hold()


def review(b: ab.Branch, report: str) -> None:
    b["report"] = report
    b["report.meta"] = {"reviewed": True}


def order(b: ab.Branch, number: int) -> str:
    note = ask_model(f"Write a reply to order {number}.")
    if b["stock/gears"] < 1:
        return "backorder"
    b["stock/gears"] -= 1
    b[f"note/{b.id}"] = note
    return "shipped"


def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(_POLL_SECONDS)


@contextmanager
def _held(rt: ab.Runtime, task: Callable[[Gate], ab.Task[Any]]) -> Iterator[ab.Handle[Any]]:
    """Start a branch, and keep it at its gate while the block runs."""
    with tempfile.TemporaryDirectory(prefix="anabranch-demo-") as name:
        folder = Path(name)
        handle = rt.submit(task(Gate(folder)))
        _until(lambda: (folder / "reached").exists() or handle.done())
        yield handle
        (folder / "opened").touch()
        handle.result()


def _wrong_merge(rt: ab.Runtime, console: Console) -> None:
    console.print("\n[bold]1. A wrong merge does not go through")
    key, planned, reserved = "stock/bolts", 30, 35
    with _held(rt, lambda gate: ab.task(ship, "bolts", planned, gate).options(id="A")) as a:
        seen = rt.snapshot()[key]
        console.print(
            f"   A sees {seen} bolts in stock, pays for a model call, plans to ship {planned}."
        )
        b = rt.submit(ab.task(reserve, "bolts", reserved).options(id="B")).outcome()
        left = rt.snapshot()[key]
        console.print(f"   B reserves {reserved} meanwhile: [green]{b.status}[/], {left} left.")
        console.print(f"   Merging A's plan now would leave [red]{left - planned}[/].")
    first, *_, last = rt.explain(a.id).attempts
    [cause] = first.causes
    console.print(
        f"   A is [yellow]{first.status}[/]: {cause.key} was {cause.seen}, "
        f"and {cause.branch} made it {cause.now} in revision {cause.revision}."
    )
    call = "reused" if last.steps[0].reused else "paid for again"
    console.print(f"   A is replayed, with its model call {call}, and answers: {a.result()}.")
    console.print(f"   Stock is [bold green]{rt.snapshot()[key]}[/].")


def _right_merge(rt: ab.Runtime, console: Console) -> None:
    console.print("\n[bold]2. A right merge is not thrown away")
    before = rt.snapshot()
    with _held(rt, lambda gate: ab.task(summarize, gate).options(id="C")) as c:
        console.print("   C reads the report and pays for a summary of it.")
        d = ab.task(review, before["report"]).options(id="D", tag="reviewer")
        status = rt.submit(d).outcome().status
        console.print(
            f"   D writes the same report under its own tag, and report.meta: [green]{status}[/]."
        )
        rt.compact()
        console.print(
            f"   A compaction bumps the epoch from {before.epoch} to {rt.snapshot().epoch}."
        )
    outcome = c.outcome()
    phantoms = ", ".join(sorted(outcome.phantoms))
    console.print(f"   C is [green]{outcome.status}[/] over {phantoms}.")
    console.print(f"   Reruns: [bold green]{outcome.attempts - 1}[/].")


def _batch(rt: ab.Runtime, console: Console) -> None:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    console.print(
        f"\n[bold]3. {ORDERS} orders at once fight over {rt.snapshot()['stock/gears']} gears"
    )
    before, started = rt.stats(), time.perf_counter()
    with Progress("  ", BarColumn(), MofNCompleteColumn(), console=console) as bar:
        row = bar.add_task("orders", total=ORDERS)
        outcomes = rt.map(order, range(ORDERS), progress=lambda n, _: bar.update(row, completed=n))
    seconds, after = time.perf_counter() - started, rt.stats()
    answers = [outcome.unwrap() for outcome in outcomes]
    console.print(
        f"   {answers.count('shipped')} shipped, {answers.count('backorder')} on backorder, "
        f"[bold green]{rt.snapshot()['stock/gears']}[/] gears left."
    )
    console.print(
        f"   Model calls: [bold green]{after.steps_run - before.steps_run}[/] run "
        f"(${after.spent['usd'] - before.spent['usd']:.2f}), "
        f"[bold green]{after.steps_reused - before.steps_reused}[/] reused by replays "
        f"(${after.saved['usd'] - before.saved['usd']:.2f} saved)."
    )
    console.print(
        f"   It took {seconds:.1f} s. In turn, the calls take {ORDERS * CALL_SECONDS:.0f} s."
    )


@click.command()
@click.option(
    "--log",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Keep the log in this new file, to try the other commands on it.",
)
def demo(log: Path | None) -> None:
    """Watch branches collide and merge, on a private local Ray."""
    from rich.console import Console

    if log is not None and log.expanduser().exists():
        message = f"{str(log)!r} exists, and the demo needs a fresh state. Name a new file."
        raise click.BadParameter(message, param_hint="--log")
    console = Console(highlight=False, soft_wrap=True)
    console.print(
        f"[dim]Starting a private Ray. The model is a stand-in: {CALL_SECONDS} s "
        f"and ${CALL_USD} a call."
    )
    try:
        with ab.open(log, address="local", initial=INITIAL) as rt:
            _wrong_merge(rt, console)
            _right_merge(rt, console)
            _batch(rt, console)
    except ab.AnabranchError as error:
        raise click.ClickException(str(error)) from None
    if log is None:
        click.echo("\nTo look inside afterwards: anabranch demo --log demo.db")
        return
    path = shlex.quote(str(log))
    click.echo("\nThe log is kept. Try:")
    for command in (f"explain {path} A", f"stats {path}", f"report {path} -o report.html"):
        click.echo(f"   anabranch {command}")
