"""A storage that shrinks gives its memory back, and its views work again once it has grown."""

import pytest
import torch

from ..support import bad_lookup


def test_shrinking_frees_and_growing_keeps_views(dev):
    held = torch.get_device_module(dev.type).memory_allocated
    x = torch.arange(1000.0).to(dev)
    view, storage, before = x[1:3], x.untyped_storage(), held(dev)
    storage.resize_(12)
    assert (view.tolist(), before - held(dev)) == ([1, 2], 3988)
    storage.resize_(0)
    storage.resize_(4000)
    x.fill_(7)
    assert (view.tolist(), held(dev)) == ([7, 7], before)


def test_using_a_shrunk_tensor_raises_and_spares_the_worker(dev):
    x = torch.ones(1000, device=dev) + 1
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.sum().item()
    x.untyped_storage().resize_(4000)
    assert x.fill_(1).sum().item() == 1000


@pytest.mark.filterwarnings("ignore:in-place writes")
def test_a_late_error_loses_no_old_value_and_leaves_no_garbage(dev):
    kept, regrown = torch.ones(1, 4, device=dev), torch.ones(1, 4, device=dev)
    regrown.untyped_storage().resize_(0)
    regrown.untyped_storage().resize_(16)
    with pytest.raises(IndexError):
        regrown.copy_(bad_lookup(dev))
        kept.untyped_storage().resize_(0)
        kept.untyped_storage().resize_(16)
        dev.synchronize()
    assert kept.tolist() == [[1] * 4]
    with pytest.raises(IndexError):
        regrown.tolist()
    assert regrown.copy_(kept).tolist() == [[1] * 4]
