import random

import pytest

from anabranch.state import keys
from anabranch.state.versions import Versions


@pytest.mark.parametrize("seed", range(20))
def test_each_snapshot_stays_as_it_was_taken(monkeypatch, seed):
    monkeypatch.setattr(keys, "_CHUNK", 2)
    rng = random.Random(seed)
    names = [a + b + c for a in ("", "a", "b", "\U0010ffff") for b in ("", "a", "b") for c in "ab/"]
    model = dict.fromkeys(rng.sample(names, rng.randrange(20)), b"0")
    versions, held = Versions(dict(model), 0, 0), []
    for revision in range(1, 60):
        values = [None, None, b"%d" % revision]
        changes = {name: rng.choice(values) for name in rng.sample(names, rng.randrange(12))}
        model = {name: value for name, value in (model | changes).items() if value is not None}
        versions.advance(changes, revision, 0)
        held = [pair for pair in held if rng.random() < 0.8] + [(versions.newest, model)]
        for snapshot, expected in held:
            assert [snapshot.get(name) for name in names] == [expected.get(name) for name in names]
            for prefix in "", "a", "ab", "b/", "c", "\U0010ffff":
                assert snapshot.keys(prefix) == sorted(k for k in expected if k.startswith(prefix))
