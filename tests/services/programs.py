"""Finds what `make install-services` installs."""

import os
import shutil
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
SERVICES = CHECKOUT / ".services"


def program(name):
    """The path of a program, from `.services/bin` or else from PATH."""
    found = shutil.which(name, path=os.pathsep.join([str(SERVICES / "bin"), *os.get_exec_path()]))
    if found is None:
        raise FileNotFoundError(f"{name} is not installed: run `make install-services`")
    return found


def installed(path):
    """A file or folder under `.services`."""
    found = SERVICES / path
    if not found.exists():
        raise FileNotFoundError(f"{found} is missing: run `make install-services`")
    return found
