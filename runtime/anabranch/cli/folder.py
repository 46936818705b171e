"""Which of the current folder's files go to the cluster with a submitted job."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Final, TypeAlias

import click
from dulwich.ignore import IgnoreFilter, Pattern, read_ignore_patterns

from anabranch.cli.terminal import note
from anabranch.log import read_log
from anabranch.log.targets import database_of
from anabranch.model.errors import LogError

# What Ray's dashboard takes in one request.
FOLDER_BYTES_MAX: Final = 100 * 2**20
_NEVER_SHIPPED: Final = (
    *(".git", "__pycache__", "*.log"),
    *(".env", ".env.*", "*.env", ".envrc", ".aws", ".netrc", ".ray", ".ssh"),
)

# Each pattern with the folder that it is relative to. The last that matches decides.
_Rules: TypeAlias = Sequence[tuple[Path, Pattern]]


def paths_to_ship(script: Path) -> list[Path]:
    """The script, and the files and empty folders that nothing holds back, as relative paths."""
    folder = Path.cwd()
    paths: list[Path] = []
    size = 0
    for path in _walk(folder, _inherited_rules(folder), []):
        paths.append(path.relative_to(folder))
        size += path.stat().st_size
        if size > FOLDER_BYTES_MAX:
            largest = max(paths, key=os.path.getsize)
            raise click.ClickException(
                f"{folder} holds more than the {FOLDER_BYTES_MAX >> 20} MiB that a job can take. "
                f"List what the job does not need in a .rayignore file, such as {str(largest)!r}."
            )
    if not paths:
        note(
            f"Only {script} is shipped: a .gitignore or .rayignore, here or above, lists all of "
            "this folder. Let in what the job needs with a line such as `!*.py`."
        )
    return sorted({script, *paths})


def read_text(file: Path, errors: str = "strict") -> str:
    """UTF-8, or what a byte order mark says: PowerShell writes UTF-16."""
    return file.read_text(json.detect_encoding(file.read_bytes()), errors)


def _walk(folder: Path, git: _Rules, ray: _Rules) -> Iterator[Path]:
    git = [*git, *_rules(folder, folder / ".gitignore")]
    ray = [*ray, *_rules(folder, folder / ".rayignore")]
    for path in folder.iterdir():
        if _ignored(path, git) or _ignored(path, ray) or _stays_here(path):
            continue
        if path.is_dir():
            inside = _walk(path, git, ray)
            yield next(inside, path)  # The folder itself, if nothing in it would make it.
            yield from inside
        elif path.is_file():
            yield path


def _inherited_rules(folder: Path) -> _Rules:
    """Those of the repository around `folder`. They judge what it holds, never `folder` itself."""
    root = next((it for it in (folder, *folder.parents) if (it / ".git").exists()), None)
    if root is None:
        return []
    git = root / ".git"
    if git.is_file():  # A submodule or a worktree.
        git = root / os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip()
    if (git / "commondir").is_file():
        git /= os.fsdecode((git / "commondir").read_bytes()).strip()
    rules = [*_rules(root, git / "info" / "exclude")]
    for parent in reversed(folder.parents):
        if parent.is_relative_to(root):
            rules += _rules(parent, parent / ".gitignore")
    return rules


def _rules(base: Path, file: Path) -> _Rules:
    if not file.is_file():
        return []
    lines = read_ignore_patterns(io.BytesIO(os.fsencode(read_text(file, "surrogateescape"))))
    return [(base, pattern) for pattern in IgnoreFilter(lines, path=str(file)).patterns]


def _ignored(path: Path, rules: _Rules) -> bool:
    is_dir = path.is_dir()
    names = {base: os.fsencode(path.relative_to(base).as_posix()) for base in dict(rules)}
    matching = (it for base, it in reversed(rules) if it.matches(names[base], is_dir))
    return next((pattern.is_exclude for pattern in matching), False)


def _stays_here(path: Path) -> bool:
    if any(fnmatch(path.name, pattern) for pattern in _NEVER_SHIPPED):
        return True
    if path.is_dir():
        return (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()
    database = database_of(str(path))
    try:
        read_log(database).close()
    except LogError:
        return False
    if database == str(path):
        note(f"The log {path.name} is not shipped: give the job a log that is on the cluster.")
    return True
