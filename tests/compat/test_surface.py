import pytest

from tests.compat.surface import SURFACES, snapshot


@pytest.mark.parametrize("surface", SURFACES)
def test_what_was_offered_still_is(surface):
    promised, offered = snapshot(surface)[1], set(surface())
    assert not promised - offered, "released, so it must keep working"
    assert not offered - promised, "new: `python -m tests.compat.surface` records it as a promise"
