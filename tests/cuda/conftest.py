import pytest

import remotedev
from remotedev import RemoteDevice

from ..conftest import settled
from .null.build import environment


def null_worker(name, **variables):
    return remotedev.spawn(name, threads=1, env=environment() | variables)


@pytest.fixture
def gpu(other):
    null_worker("null")
    yield from settled(RemoteDevice("null/cuda:0"))
