import pytest

from tests.compat.surface import SURFACES, snapshot


@pytest.mark.parametrize("surface", SURFACES)
def test_what_was_offered_still_is(surface):
    promised = snapshot(surface)[1]
    assert promised and not promised - set(surface()), "the manual showed it, so it must keep working"
