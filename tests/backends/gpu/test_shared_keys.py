"""The CPU's case of layers that share keys and values."""

from tensorlift import Mask
from tests.backends.cpu.test_shared_keys import sharing, stores


def test_shared_keys_are_stored_once(target):
    assert stores(sharing(35, [Mask(True, window=3), Mask(True)]).check(target)) == 1
