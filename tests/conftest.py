import signal
from functools import partial

import pytest

import anabranch as ab
from tests.support import Signals

# A background shell has Ctrl-C ignored, which the programs that tests start would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["inline", "local"])
def address(request):
    """Runs the test inline, and again on a private Ray."""
    return request.param


@pytest.fixture
def open_runtime(address):
    return partial(ab.open, address=address, workers=2 if address == "local" else None)


@pytest.fixture
def signals(tmp_path):
    (tmp_path / "signals").mkdir()
    return Signals(str(tmp_path / "signals"))
