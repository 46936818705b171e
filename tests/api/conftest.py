import pytest

import anabranch as ab


@pytest.fixture(scope="module", params=["inline", "local"])
def shared_runtime(request):
    with ab.open(address=request.param, workers=2 if request.param == "local" else None) as rt:
        yield rt


@pytest.fixture
def rt(shared_runtime):
    """An empty state with no rules. Revisions and counters carry on from the module's last test."""
    shared_runtime.run(lambda b: b.clear())
    return shared_runtime
