from anabranch.state.views import Overlay, Table


class Key(str):
    """Counts how often keys are held against a prefix."""

    looks = 0

    def startswith(self, prefix):
        Key.looks += 1
        return super().startswith(prefix)


def test_a_scan_does_not_look_through_all_of_an_overlay():
    overlay, count, before = Overlay(Table({}), {}), 1000, Key.looks
    for n in range(count):
        overlay.changes[Key(f"{n}/key")] = b"1"
        assert overlay.keys(f"{n // 2}/") == [f"{n // 2}/key"]
    assert Key.looks - before < 2 * count
