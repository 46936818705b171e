import pytest

import anabranch as ab


@pytest.fixture
def rt():
    with ab.open(address="inline") as runtime:
        yield runtime
