"""The `anabranch` command."""

import errno
import io
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, Final

import click

from anabranch.cli.wording import printable
from anabranch.log import redact
from anabranch.model.errors import AnabranchError, UsageError

# Each command's module, which is imported only when that command runs.
_MODULES: Final = {
    "demo": "demo",
    "submit": "submit",
    "log": "history",
    "show": "show",
    "diff": "history",
    "explain": "explain",
    "stats": "stats",
    "report": "report",
    "effects": "upkeep",
    "verify": "upkeep",
    "revert": "upkeep",
    "compact": "upkeep",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(
            import_module(f"{__name__}.{_MODULES[cmd_name]}"), cmd_name
        )
        return command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            with suppress(OSError):
                sys.stdout.close()  # Or Python would try to flush it again, on its way out.
            sys.exit(
                f"Error: cannot write the output: {error.strerror}. "
                "Free some space, or send it elsewhere."
            )

    def invoke(self, ctx: click.Context) -> Any:
        # A usage error quotes its argument, which may be a log's URL in the wrong place.
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(redact(error.format_message()), error.ctx) from None
        except AnabranchError as error:
            message = redact(str(error)) if isinstance(error, UsageError) else str(error)
            raise click.ClickException(printable(message)) from None


@click.group("anabranch", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="anabranch")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Speculative branch-and-merge work for agents, on Ray.

    A command's LOG is a SQLite file or a postgresql:// URL. All but revert and compact only read
    it, and work while it is in use.
    """
    if os.environ.get("NO_COLOR"):
        ctx.color = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
