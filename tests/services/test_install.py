"""Anabranch installed as a user would, in a new environment outside the checkout."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.services.programs import CHECKOUT, installed

pytestmark = pytest.mark.timeout(240)


def run(*command, cwd):
    # With no bytecode from pip, Python keeps that of the few modules that it uses.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def pip(*arguments, cwd):
    """The wheels were fetched for this pip's interpreter."""
    offline = ["--no-index", f"--find-links={installed('wheels')}"]
    result = run(installed("bare-ray/bin/pip"), *arguments, *offline, cwd=cwd)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def home(request, tmp_path_factory):
    """A folder whose `venv` has Anabranch with no extras, and so the minimal Ray."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        pip("wheel", "--no-deps", CHECKOUT, cwd=folder)
        [source] = folder.glob("anabranch-*.whl")
    else:
        source = f"git+{CHECKOUT.as_uri()}"
    python = installed("bare-ray/bin/python")
    subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip(f"--python={folder}/venv/bin/python", "install", "--no-compile", source, cwd=folder)
    return folder


def test_both_packages_come_from_the_environment_with_their_types(home):
    code = (
        "import anabranch as a, anabranch_actors as b; print(*a.__path__, *b.__path__, sep='\\n')"
    )
    runtime, actors = run(home / "venv/bin/python", "-c", code, cwd=home).stdout.splitlines()
    for package in (Path(runtime), Path(actors)):
        assert package.is_relative_to(home)
        assert (package / "py.typed").exists()


def test_the_demo_runs(home):
    demo = run(home / "venv/bin/anabranch", "demo", cwd=home)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "40" in demo.stdout
    assert "Traceback" not in demo.stderr


def test_submit_names_the_extra_that_it_needs(home):
    (home / "job.py").touch()
    command = ["submit", "--address", "http://127.0.0.1:8265", "job.py"]
    refused = run(home / "venv/bin/anabranch", *command, cwd=home)
    assert refused.returncode == 1
    assert refused.stderr.startswith("Error: submitting needs the `jobs` extra")
