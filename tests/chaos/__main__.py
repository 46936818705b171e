"""`python -m tests.chaos --kills N`: exits 1 if a merge was lost or doubled."""

import secrets
import shutil
import statistics
import tempfile
from pathlib import Path

import click

from tests.chaos.audit import audit
from tests.chaos.storm import Storm
from tests.support import Signals

RESUME_TARGET_SECONDS = 5


@click.command()
@click.option("--kills", type=click.IntRange(1), default=20, show_default=True)
@click.option("--keys", type=click.IntRange(0), default=100_000, show_default=True)
@click.option(
    "--seed", type=int, default=lambda: secrets.randbelow(10**6), help="Orders the kills."
)
def main(kills, keys, seed):
    """SIGKILL the coordinator, workers and driver of a job under load, then audit its log."""
    folder = tempfile.mkdtemp(prefix="anabranch-chaos-")
    log, signals = str(Path(folder, "state.db")), Signals(folder)
    click.echo(f"Seed {seed}, {keys:,} keys. A failure leaves its evidence in {folder}.")
    storm = Storm(log, signals, keys, seed)
    storm.blow(kills, click.echo)
    for victim, seconds in sorted(storm.recoveries.items()):
        target = f" (target {RESUME_TARGET_SECONDS} s)" if victim == "coordinator" else ""
        click.echo(
            f"Merges resumed after a {victim} kill in {statistics.median(seconds):.1f} s "
            f"(median of {len(seconds)}), at worst {max(seconds):.1f} s{target}."
        )
    if problems := audit(log, signals):
        raise click.ClickException("\n".join([f"{len(problems)} broken promises", *problems[:20]]))
    merges = len({line.split()[0] for line in signals.lines("acknowledged")})
    click.echo(f"{kills} kills, {merges:,} acknowledged merges: none lost, none doubled.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
