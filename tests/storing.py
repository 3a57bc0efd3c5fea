"""A fixture for the tests that leave files in a worker's cache folder."""

import os

import pytest


@pytest.fixture
def storing(dev, tmp_path_factory):
    """`dev`, with a cache folder that is not the user's."""

    def set_home(path):
        earlier = os.environ.get("XDG_CACHE_HOME", "")
        os.environ["XDG_CACHE_HOME"] = path
        return earlier

    earlier = dev.run(set_home, str(tmp_path_factory.mktemp("cache")))
    yield dev
    dev.run(set_home, earlier)
