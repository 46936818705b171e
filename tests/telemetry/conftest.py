import pytest

from tests.telemetry.shop import environment


@pytest.fixture(autouse=True)
def clean_environment():
    with environment({}):
        yield
