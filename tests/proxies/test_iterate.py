"""`dev.iterate` gives the items that the iterable would give locally."""

import contextlib
import itertools
import os
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset


class Resuming(IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position


class Rewinding:
    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        self.position += 1
        return self.position


@pytest.mark.parametrize(
    "factory",
    [
        lambda: (n for n in range(99)),
        lambda: iter(DataLoader(range(99), None)),
        lambda: DataLoader(range(99), None),
        lambda: DataLoader(Resuming(), None),
        Resuming,
        Rewinding,
    ],
)
def test_loops_that_are_left_early(dev, factory):
    def parts(items):
        return [list(itertools.islice(items, 5)) for _ in range(3)]

    assert parts(dev.iterate(factory)) == parts(factory())


def test_a_pass_goes_on_after_a_bad_sample(dev):
    items, seen = iter(dev.iterate(map, lambda n: 6 // n, [1, 0, 2, 0, 3])), []
    for _ in range(5):
        with contextlib.suppress(ZeroDivisionError):
            seen.append(next(items))
    assert (seen, list(items)) == ([6, 3, 2], [])


def test_ctrl_c_loses_no_item(dev):
    class Slow:
        position, client = 0, os.getpid()

        def __iter__(self):
            return self

        def __next__(self):
            if self.position == 1 and self.client:
                client, self.client = self.client, None
                time.sleep(0.5)  # The client is waiting for this item by then.
                os.kill(client, signal.SIGINT)
                time.sleep(60)
            self.position += 1
            return self.position

    items, seen = dev.iterate(Slow), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(items)
    assert [*seen, *itertools.islice(items, 4)] == [1, 2, 3, 4, 5]


def test_items_that_read_the_devices_tensors_are_not_made_ahead(dev):
    weight, seen = torch.zeros((), device=dev), []
    for item in dev.iterate(lambda: (weight.item() for _ in range(5))):
        seen.append(item)
        weight.add_(1)
    assert seen == [0, 1, 2, 3, 4]
