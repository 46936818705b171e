import pytest
from hypothesis import given
from hypothesis import strategies as st

from anabranch.model.errors import LimitError, LogError
from anabranch.model.values import large
from anabranch.model.values.codec import encode
from anabranch.model.values.large import append, digest_of, load, previous, reachable, stow, unstow
from tests.values.samples import Box, Store, fuzz


class FirstStays(Store):
    put = dict.setdefault


@pytest.mark.parametrize(
    "value", [1, "x" * 60_000, [0] * 4000, (0,) * 60_000, 2**600_000], ids=type
)
def test_small_values_and_numbers_are_stored_as_they_are(value):
    raw, blobs = encode(value), Store()
    assert stow(raw, blobs) is raw
    assert unstow(raw, blobs) is raw
    assert digest_of(raw) is None
    assert not blobs


@pytest.mark.parametrize("value", ["x" * 70_000, Box(b"x" * 70_000), list(range(70_000))], ids=type)
def test_a_large_value_is_a_short_reference_to_one_blob(value):
    blobs = Store()
    stored = blobs.keep(value)
    assert len(stored) < 600
    assert list(blobs) == [digest_of(stored)]
    assert previous(blobs[digest_of(stored)]) is None
    assert load(stored, blobs) == value
    assert large.kind_of(stored) == type(value).__name__


sizes = st.lists(st.integers(0, 700) | st.sampled_from([509, 510, 4090, 70_000]), max_size=30)


@fuzz
@given(sizes, st.sampled_from([Store, FirstStays]), st.data())
def test_a_list_is_stored_alike_whether_set_or_appended_to(sizes, store, data):
    items = [bytes([place]) * size for place, size in enumerate(sizes)]
    blobs = store()
    stored, history = encode([]), []
    for count, item in enumerate(items, 1):
        if data.draw(st.booleans()):  # Now two blobs may claim one digest.
            blobs.keep(items[:count])
        stored = append(stored, encode(item), blobs)
        assert stored == Store().keep(items[:count])
        if data.draw(st.booleans()):
            blobs.keep(items[:count])
        history.append(stored)
    for count, stored in enumerate(history, 1):
        needed = Store(reachable([stored], blobs.get))
        assert unstow(stored, needed) == encode(items[:count])


@pytest.mark.parametrize("count", [4090, 2**16 - 3])
def test_appending_across_the_threshold_and_a_longer_header(count):
    blobs = Store()
    stored = blobs.keep([0] * count)
    for more in range(1, 8):
        stored = append(stored, encode(0), blobs)
        assert stored == Store().keep([0] * (count + more))
    assert load(stored, blobs) == [0] * (count + 7)


def test_an_append_reads_no_blob_and_writes_about_its_own_size():
    stored, added = Store().keep(list(range(100_000))), Store()
    for _ in range(100):
        stored = append(stored, encode("x" * 98), added)
    assert 9000 < sum(map(len, added.values())) < 12_000
    assert len(stored) < 600


def test_an_append_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(large, "VALUE_BYTES_MAX", 10_000)
    blobs = Store()
    full = append(blobs.keep([0] * 9996), encode(0), blobs)
    assert len(unstow(full, blobs)) == 10_000
    with pytest.raises(LimitError):
        append(full, encode(0), blobs)


def test_reachable_gives_what_is_needed_as_far_as_it_is_there():
    blobs = Store()
    blobs.keep("unused" * 20_000)
    start = blobs.keep(["a" * 5000])
    longer = append(start, encode("b" * 5000), blobs)
    wanted = [None, encode(1), longer]
    assert set(reachable(wanted, blobs.get)) == {digest_of(start), digest_of(longer)}
    del blobs[digest_of(start)]
    assert set(reachable(wanted, dict(blobs).get)) == {digest_of(longer)}


@pytest.mark.parametrize("value", ["x" * 70_000, ["x" * 5000]], ids=type)
def test_a_truncated_blob_is_reported(value):
    blobs = Store()
    stored = blobs.keep(value)
    blobs[digest_of(stored)] = blobs[digest_of(stored)][:-1]
    with pytest.raises(LogError, match="damaged"):
        unstow(stored, blobs)


def test_a_chain_damaged_into_a_loop_ends():
    blobs = Store()
    stored = blobs.keep(["x" * 5000])
    digest = digest_of(stored)
    blobs[digest] = blobs[digest].replace(bytes(32), digest, 1)
    assert list(reachable([stored], blobs.get)) == [digest]
    with pytest.raises(LogError, match="damaged"):
        unstow(stored, blobs)
