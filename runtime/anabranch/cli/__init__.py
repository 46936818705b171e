"""The `anabranch` command."""

import click

from anabranch.cli.submit import submit


@click.group()
@click.version_option(package_name="anabranch")
def main() -> None:
    """Speculative branch-and-merge work for agents, on Ray."""


main.add_command(submit)
