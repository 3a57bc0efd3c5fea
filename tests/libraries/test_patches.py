"""A patch whose target has gone is skipped without a word, so this is where that shows."""

import pytest

from ..patches.test_patches import TARGETS, assert_exists, is_of_a_library


@pytest.mark.parametrize("target", list(filter(is_of_a_library, TARGETS)))
def test_a_library_still_has_what_we_patch(target):
    assert_exists(target)
