import sqlite3
from contextlib import closing

import pytest


@pytest.fixture
def target(tmp_path):
    return str(tmp_path / "state?#%41 é.db")


@pytest.fixture
def sql(target):
    """Runs a statement behind the log's back."""

    def run(statement, *parameters):
        with closing(sqlite3.connect(target, isolation_level=None)) as connection:
            return connection.execute(statement, parameters).fetchall()

    return run
