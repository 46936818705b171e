import pytest

from tests.cli.histories import write_shop


@pytest.fixture
def log(tmp_path):
    return tmp_path / "shop.db"


@pytest.fixture
def shop(log, signals):
    return write_shop(log, signals)
