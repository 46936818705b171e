"""Runs a Python script on a cluster, through Ray's Jobs API."""

import asyncio
import io
import json
import logging
import os
import re
import shlex
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit
from zipfile import ZipFile

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

# A wrong address must fail soon. Once it has answered, an upload may take its time.
_GREETING_SECONDS: Final = 5
_REQUEST_SECONDS: Final = 300
_POLL_SECONDS: Final = 0.25

# As `sitecustomize`, this runs in Ray's own Python, which the `python` on PATH need not be.
_SURVEY: Final = """
import importlib.metadata, json, os, platform, sys

found = reversed(list(importlib.metadata.distributions()))
os.environ["SURVEY"] = json.dumps({
    "interpreter": sys.executable,
    "python": platform.python_version(),
    "packages": {each.metadata.get("Name", ""): each.version for each in found},
})
"""


class JobError(Exception):
    """A job could not be packed, started or followed. The message holds no secret."""


@dataclass(frozen=True)
class Software:
    """What a job on the cluster starts with: a path, and versions."""

    interpreter: str
    python: str
    packages: dict[str, str]


@dataclass(frozen=True)
class Job:
    """`interpreter script *arguments`, in a copy of `files`. Paths are relative to this folder."""

    id: str
    interpreter: str
    script: Path
    arguments: Sequence[str]
    files: Sequence[Path]
    packages: Sequence[Path]
    requirements: Sequence[str]
    variables: Mapping[str, str]


def new_job_id() -> str:
    return f"anabranch-{uuid.uuid4().hex[:12]}"


class JobServer:
    """The Jobs API at one address. Ray's token comes from where Ray itself looks for it."""

    def __init__(self, address: str) -> None:
        url = address if "://" in address else f"http://{address}"
        self.address = _without_password(url)
        # Ray prefers this variable, and then RAY_ADDRESS, to the address that it is given.
        os.environ["RAY_API_SERVER_ADDRESS"] = url
        _quieten_ray()
        try:
            self._client = _Client(url)
        except AuthenticationError:
            raise JobError(
                f"Ray's token is missing, or is not that of {self.address}. Set RAY_AUTH_TOKEN or "
                "RAY_AUTH_TOKEN_PATH to the cluster's, or RAY_AUTH_MODE=disabled if it has none."
            ) from None
        except (UnicodeEncodeError, UnicodeDecodeError):
            raise JobError(
                "Ray's token is not plain ASCII: it may start with a byte order mark. Save it as "
                "ASCII, in RAY_AUTH_TOKEN, the file at RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."
            ) from None
        except (OSError, RuntimeError, ValueError, LookupError, TypeError):
            raise JobError(
                f"no Ray Jobs server answers at {self.address}. Give the address of the "
                "cluster's dashboard, such as http://127.0.0.1:8265."
            ) from None

    def software(self) -> Software:
        """Ask the head node, with a short job that is then deleted."""
        with tempfile.TemporaryDirectory() as folder, self._explained():
            Path(folder, "sitecustomize.py").write_text(_SURVEY)
            survey = self._client.submit_job(
                entrypoint="printenv SURVEY", runtime_env={"working_dir": folder}
            )
            details = self._wait(survey)
            if details.status is not JobStatus.SUCCEEDED:
                raise JobError(f"the cluster at {self.address} cannot run a job: {details.message}")
            output = self._client.get_job_logs(survey)
            self._client.delete_job(survey)
        return Software(**json.loads(next(x for x in output.splitlines() if x.startswith("{"))))

    def start(self, job: Job) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, "folder.zip")
            with ZipFile(archive, "w", strict_timestamps=False) as packed:
                for file in job.files:
                    packed.write(file)
            runtime_env = {
                "working_dir": str(archive),
                "py_modules": [str(package) for package in job.packages],
                "excludes": ["__pycache__"],
                "env_vars": {name: _literal(value) for name, value in job.variables.items()},
            }
            python = job.interpreter
            if job.requirements:
                runtime_env["pip"] = list(job.requirements)
                python = "python"  # Ray activates the environment that it builds.
            command = shlex.join([python, f"./{job.script.as_posix()}", *job.arguments])
            with self._explained():
                self._client.submit_job(
                    submission_id=job.id, entrypoint=command, runtime_env=runtime_env
                )

    def relay_output(self, job_id: str, write: Callable[[str], None]) -> bool:
        """Pass on the job's output until the job ends. False if Ray cannot give all of it."""
        written = 0

        async def stream() -> None:
            nonlocal written
            with suppress(aiohttp.ClientError, RuntimeError):
                async for text in self._client.tail_job_logs(job_id):
                    write(text)
                    written += len(text)

        async def stream_while_running() -> None:
            streaming = asyncio.create_task(stream())
            while not streaming.done() and not await asyncio.to_thread(self._ended, job_id):
                await asyncio.wait([streaming], timeout=_POLL_SECONDS)
            if not streaming.cancel():
                streaming.result()

        # The stream takes seconds to notice the end, and can break: one request gets the rest.
        asyncio.run(stream_while_running())
        details = self._wait(job_id)
        try:
            with self._explained():
                output = self._client.whole_output(job_id, details.driver_node_id)
        except JobError:
            return False
        write(output[written:])
        return True

    def exit_code(self, job_id: str) -> int:
        """Wait for the job's end. A signal gives 128 plus its number, as in a shell."""
        details = self._wait(job_id)
        if details.status is JobStatus.STOPPED:
            raise JobError(f"job {job_id} was stopped on the cluster.")
        code: int | None = details.driver_exit_code
        if code is None:
            # Ray puts its own traceback before what pip printed.
            _, *printed = re.split(r"Last \d+ lines of stdout:\n", details.message or "")
            if printed:
                raise JobError(
                    f"job {job_id} could not install its requirements. Correct them, or check "
                    f"that the cluster can reach an index:\n{printed[-1].rstrip()}"
                )
            raise JobError(f"job {job_id} failed on the cluster: {details.message}")
        return code if code >= 0 else 128 - code

    def stop(self, job_id: str) -> None:
        """End the job, if it got as far as the cluster."""
        with self._explained():
            if job_id in (job.submission_id for job in self._client.list_jobs()):
                self._client.stop_job(job_id)
                self._wait(job_id)

    def _ended(self, job_id: str) -> JobDetails | None:
        with self._explained():
            details = self._client.get_job_info(job_id)
        return details if details.status.is_terminal() else None

    def _wait(self, job_id: str) -> JobDetails:
        while not (details := self._ended(job_id)):
            time.sleep(_POLL_SECONDS)
        return details

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (AuthenticationError, RuntimeError) as error:
            raise JobError(f"{self.address} refused: {error}") from None
        except OSError:
            raise JobError(
                f"lost touch with {self.address}. A job that had started there carries on."
            ) from None


class _Client(JobSubmissionClient):
    """Ray's client sets no timeout, so it would wait for ever on a silent port."""

    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        seconds = _GREETING_SECONDS if endpoint == "/api/version" else _REQUEST_SECONDS
        return super()._do_request(method, endpoint, timeout=seconds, **options)

    def whole_output(self, job_id: str, node_id: str | None) -> str:
        try:
            return self.get_job_logs(job_id)
        except RuntimeError:
            pass  # The Jobs API fails on a byte that is not text. The log API gives bytes.
        query = {"node_id": node_id, "submission_id": job_id, "lines": -1}
        response = self._do_request("GET", "/api/v0/logs/file", params=query)
        if not response.ok:
            self._raise_error(response)
        # Line ends are translated as the Jobs API does, so that offsets into both agree.
        return io.TextIOWrapper(io.BytesIO(response.content), "utf-8", "backslashreplace").read()


def _without_password(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if parts is None or parts.scheme not in ("http", "https"):
        raise JobError(
            "the address must be that of Ray's dashboard, such as http://127.0.0.1:8265."
        )
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _literal(value: str) -> str:
    # Ray expands $NAME in a value, and then drops each ${NAME} that is unset.
    return value.replace("$", "$${ANABRANCH_NEVER_SET}")


def _quieten_ray() -> None:
    for name in ("ray.dashboard.modules", "ray._private.runtime_env"):
        logging.getLogger(name).propagate = False
        logging.getLogger(name).addHandler(logging.NullHandler())
