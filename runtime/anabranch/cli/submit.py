"""`anabranch submit`: what goes to the cluster with a script, and how its job is followed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata, resources, util
from pathlib import Path
from typing import TYPE_CHECKING, Final

import click
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

if TYPE_CHECKING:
    from anabranch_actors.jobs import Job, JobServer, Software

_INTERRUPTED: Final = 130
_FILE: Final = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--address",
    required=True,
    metavar="URL",
    envvar="RAY_API_SERVER_ADDRESS",
    help="The cluster's dashboard, such as http://127.0.0.1:8265.",
)
@click.option("--requirements", type=_FILE, help="A pip requirements file to install for the job.")
@click.option(
    "--env",
    multiple=True,
    metavar="NAME[=VALUE]",
    help="A variable for the job. NAME alone takes its value from this shell. May be repeated.",
)
@click.option("--no-wait", is_flag=True, help="Print the job's id and leave the job running.")
@click.argument("script", type=_FILE)
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def submit(
    address: str,
    requirements: Path | None,
    env: tuple[str, ...],
    no_wait: bool,
    script: Path,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT on a Ray cluster, show its output and exit with its code.

    The job gets the current folder, this version of Anabranch and the OTEL_* variables. Ray's
    token comes from RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token. Options go before
    SCRIPT; all that follows it is the script's own. Ctrl-C stops the job.
    """
    script = _within_this_folder(script)
    variables = _variables(env)
    if not all(map(util.find_spec, ("aiohttp", "dulwich"))):
        raise click.ClickException(
            "submitting needs the `jobs` extra: install Anabranch again with [jobs], or run "
            f"`pip install dulwich 'ray[default]=={metadata.version('ray')}'`."
        )
    from anabranch.cli.folder import paths_to_ship
    from anabranch_actors import jobs

    try:
        lines = list(_requirement_lines(requirements)) if requirements else []
        files = paths_to_ship(script)
        server = jobs.JobServer(address)
        software = server.software()
        job = jobs.Job(
            id=jobs.new_job_id(),
            interpreter=software.interpreter,
            script=script,
            arguments=args,
            files=files,
            # Always these, so that a job never meets another version that the cluster may have.
            packages=[Path(str(resources.files(p))) for p in ("anabranch", "anabranch_actors")],
            requirements=_to_install(lines, software),
            variables=variables,
        )
        sys.exit(_run(server, job, wait=not no_wait))
    except BrokenPipeError:
        raise
    except (jobs.JobError, OSError, UnicodeError) as error:
        raise click.ClickException(str(error)) from None


def _run(server: JobServer, job: Job, *, wait: bool) -> int:
    try:
        server.start(job)
        _say(f"Submitted job {job.id} to {server.address}.")
        if not wait:
            click.echo(job.id)
            _say(f"Follow it with: ray job logs --follow --address {server.address} {job.id}")
            return 0
        if job.requirements:
            _say("Installing its requirements, which can take minutes the first time...")
        if not server.relay_output(job.id, lambda text: click.echo(text, nl=False, color=True)):
            _say(
                f"The dashboard did not give all the output. It is in job-driver-{job.id}.log on "
                "the head node, by default in /tmp/ray/session_latest/logs."
            )
        code = server.exit_code(job.id)
    except KeyboardInterrupt:
        _say(f"\nStopping job {job.id}...")
        server.stop(job.id)
        _say("Stopped. What it had merged is in its log.")
        return _INTERRUPTED
    if code:
        _say(f"Job {job.id} exited with code {code}.")
    return code


def _say(message: str) -> None:
    click.echo(message, err=True)


def _within_this_folder(script: Path) -> Path:
    path = script.parent.resolve() / script.name
    if not path.is_relative_to(Path.cwd()):
        raise click.BadParameter(
            f"only the current folder is shipped, and {str(script)!r} is outside it. "
            "Submit from a folder that holds the script.",
            param_hint="SCRIPT",
        )
    return path.relative_to(Path.cwd())


def _variables(options: Sequence[str]) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
    for position, option in enumerate(options, 1):
        name, has_value, value = option.partition("=")
        # The option is not quoted back, since it may be a secret given without its name.
        if not name.isidentifier() or not (has_value or name in os.environ):
            raise click.UsageError(
                f"--env number {position} is neither NAME=VALUE nor a variable of this shell."
            )
        variables[name] = value if has_value else os.environ[name]
    return variables


def _requirement_lines(file: Path, including: tuple[Path, ...] = ()) -> Iterator[str]:
    """The file's lines, with those that it includes: the cluster's pip cannot reach them."""
    from anabranch.cli.folder import read_text

    if file.resolve() in including:
        raise click.BadParameter(f"{file} includes itself.", param_hint="--requirements")
    try:
        text = read_text(file)
    except UnicodeError:
        message = f"{file} is neither UTF-8 nor UTF-16. Save it as UTF-8."
        raise click.BadParameter(message, param_hint="--requirements") from None
    for raw in text.replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            yield from _requirement_lines(file.parent / included[1], (*including, file.resolve()))
        elif line:
            yield line


def _to_install(lines: Sequence[str], software: Software) -> list[str]:
    """The user's requirements, and those of Anabranch that the cluster does not meet.

    A line that names Anabranch, which is shipped and never fetched, only chooses its extras.
    """
    extras, theirs = {""}, []
    for line in lines:
        if ours := re.match(r"anabranch(?![\w.-])\s*(?:\[(.*?)\])?", line, re.IGNORECASE):
            extras.update(re.findall(r"[\w-]+", ours[1] or ""))
        else:
            theirs.append(line)
    lacking = _lacking(extras, software)
    if lacking:
        _say(f"The cluster lacks {', '.join(lacking)}: each node will install that for the job.")
    return theirs + lacking


def _lacking(extras: set[str], software: Software) -> list[str]:
    ours = metadata.distribution("anabranch")
    pythons = ours.metadata["Requires-Python"]
    if not SpecifierSet(pythons).contains(software.python, prereleases=True):
        raise click.ClickException(
            f"the cluster runs Python {software.python}, and Anabranch needs {pythons}."
        )
    versions = {canonicalize_name(name): version for name, version in software.packages.items()}
    lacking = []
    for need in map(Requirement, ours.requires or ()):
        if need.marker and not any(need.marker.evaluate({"extra": extra}) for extra in extras):
            continue
        version = versions.get(canonicalize_name(need.name))
        if version and need.specifier.contains(version, prereleases=True):
            continue
        if need.name == "ray":
            raise click.ClickException(
                f"the cluster runs Ray {version}, and Anabranch needs {need.specifier}."
            )
        need.marker = None
        lacking.append(str(need))
    return lacking
