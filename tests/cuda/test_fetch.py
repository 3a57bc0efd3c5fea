"""`fetch` from a GPU, which must go on working meanwhile."""

import torch

import remotedev

from ..support import assert_same
from .observing import count, recording


def test_fetch_gives_its_values_without_stalling_the_gpu(gpu):
    values = torch.randn(300, 200)
    x, large = values.to(gpu), torch.empty(3_000_000, device=gpu)
    with recording(gpu) as lines:
        future = remotedev.fetch([x, x.t(), x[:0], large])
        x.copy_(torch.zeros(300, 200))
        got = future.result(60)
    assert count(lines, "copy down") > 2
    assert not count(lines, ("sync pageable", "sync stream", "sync device")), lines
    assert_same(got[:3], [values, values.t(), values[:0]])
    assert got[3].shape == large.shape
