"""A private PostgreSQL server: a temporary folder, a free port on 127.0.0.1, and a password."""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg


class PostgresServer:
    """`with PostgresServer() as server:` runs one. Keywords are server settings."""

    user = "tester"

    def __init__(self, **settings):
        self.password = secrets.token_hex(12)
        self._programs = program_folder()
        self._numbers = itertools.count(1)
        self._folder = Path(tempfile.mkdtemp(prefix="anabranch-postgres-"))
        self._data = self._folder / "data"
        # The server refuses to run as root.
        self._account = "postgres" if os.geteuid() == 0 else None
        if self._account:
            shutil.chown(self._folder, self._account)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            **settings,
        }

    def __enter__(self):
        try:
            self._initialise()
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def url(self, database="postgres"):
        return f"postgresql://{self.user}:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "server.log")

    def stop(self, *, crash=False):
        """With `crash`, it stops without a checkpoint and must recover when it starts."""
        self._run("pg_ctl", "stop", "--wait", "--mode", "immediate" if crash else "fast")

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def close(self):
        if (self._data / "postmaster.pid").exists():
            self.stop(crash=True)
        shutil.rmtree(self._folder)

    def _initialise(self):
        secret = self._folder / "password"
        secret.write_text(self.password)
        secret.chmod(0o644)  # The folder is private.
        self._run(
            "initdb",
            f"--username={self.user}",
            f"--pwfile={secret}",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        )
        with (self._data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._programs / program, *arguments, "--pgdata", self._data],
            user=self._account,
            group=self._account,
            extra_groups=[] if self._account else None,
            cwd=self._folder,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            log = self._folder / "server.log"
            raise RuntimeError(f"{program}: {done.stderr}{log.read_text() if log.exists() else ''}")


def program_folder():
    # Debian keeps the server's programs off PATH.
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if found is None:
        raise FileNotFoundError("PostgreSQL is not installed: run `make install-services`")
    return Path(found).resolve().parent
