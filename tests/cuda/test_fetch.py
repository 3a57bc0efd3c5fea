"""`fetch` from a GPU, which must go on working meanwhile."""

import torch

import remotedev

from ..support import assert_same
from .observing import count, recording


def test_fetch_gives_its_values_without_stalling_the_gpu(gpu):
    values = torch.randn(300, 200)
    x, large = values.to(gpu), torch.empty(3_000_000, device=gpu)
    future = remotedev.fetch([x, x.t(), x[:0]])
    x.copy_(torch.zeros(300, 200))
    assert_same(future.result(60), [values, values.t(), values[:0]])
    with recording(gpu) as lines:
        assert remotedev.fetch(large).result(60).shape == large.shape
    assert count(lines, "copy down pinned") == 6
    assert not count(lines, ("sync pageable", "sync stream", "sync device")), lines
