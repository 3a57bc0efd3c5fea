"""A fixture for the tests that leave files in a worker's cache folder."""

import os
from contextlib import contextmanager

import pytest


@contextmanager
def cache_in(folder, dev):
    def set_home(path):
        earlier = os.environ.get("XDG_CACHE_HOME", "")
        os.environ["XDG_CACHE_HOME"] = path
        return earlier

    earlier = dev.run(set_home, str(folder))
    try:
        yield dev
    finally:
        dev.run(set_home, earlier)


@pytest.fixture
def storing(dev, tmp_path_factory):
    """`dev`, with a cache folder that is not the user's."""
    with cache_in(tmp_path_factory.mktemp("cache"), dev):
        yield dev
