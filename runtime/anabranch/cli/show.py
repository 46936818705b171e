"""`anabranch show`."""

import json

import click

from anabranch.cli.source import REVISION, Source, json_option, log_argument, outline, reading
from anabranch.cli.terminal import note, print_json, print_table, say
from anabranch.cli.wording import brief, counted
from anabranch.log.cells import peek
from anabranch.model.errors import UsageError
from anabranch.model.records import Stored
from anabranch.model.validation import check_key


@click.command()
@log_argument
@click.argument("key", required=False)
@click.option("--at", type=REVISION, metavar="N", help="As of revision N; 0 is the initial state.")
@click.option("--prefix", default="", metavar="TEXT", help="Only the keys under this prefix.")
@json_option
def show(target: str, key: str | None, at: int | None, prefix: str, as_json: bool) -> None:
    """Show the state, or the whole value of one KEY.

    The table shortens long values. --json gives an object of key to value. Models and dataclasses
    appear as their fields, and a pickled value as the name of its class.
    """
    if key is not None and prefix:
        raise click.UsageError("give a KEY or --prefix, not both.")
    with reading(target) as source:
        revision = source.head.revision if at is None else source.kept(at)
        if key is None:
            state = _state(source, revision, check_key(prefix, "prefix"))
        else:
            state = {key: _value(source, revision, check_key(key))}
        if as_json:
            print_json({name: source.whole(stored) for name, stored in state.items()})
        elif key is not None:
            text = json.dumps(source.whole(state[key]), indent=2, ensure_ascii=False)
            for line in text.split("\n"):
                say(line)
        else:
            print_table(("KEY", "VALUE"), ((k, brief(outline(v))) for k, v in state.items()))
            note(f"{counted(len(state), 'key')} at revision {revision}.")


def _value(source: Source, revision: int, key: str) -> bytes:
    stored = source.reader.value(key, revision if revision < source.head.revision else None)
    if stored is None:
        raise UsageError(
            f"there is no key {key!r} at revision {revision}. To list keys, use --prefix."
        )
    return stored


def _state(source: Source, revision: int, prefix: str) -> dict[str, Stored]:
    cells = source.reader.load().items()
    state: dict[str, Stored] = {key: peek(it).value for key, it in cells if key.startswith(prefix)}
    state |= {key: it.before for key, it in source.reader.rewind(revision, prefix=prefix).items()}
    return {key: state[key] for key in sorted(state) if state[key] is not None}
