"""Models that do not stay on the device."""

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

from remotedev import RemoteDevice

from ..support import assert_same, counting
from ..transfer.test_narrow_links import connected


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    with connected(name="far", cache=folder, env={"HF_HUB_OFFLINE": "1"}):
        yield RemoteDevice("far")


def whole(model, dev):
    return accelerate.cpu_offload_with_hook(model, dev)[1].offload


def by_layer(model, dev):
    accelerate.cpu_offload(model, dev)


def by_group(model, dev):
    apply_group_offloading(model, torch.device(dev), offload_type="leaf_level")


@pytest.mark.parametrize("offload", [whole, by_layer, by_group])
@torch.no_grad()
def test_offloaded_weights_go_up_once_and_never_come_down(far, offload):
    torch.seed()
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    size, expected = 2 * model[0].weight.nbytes, model(x := torch.ones(1024))
    after_each = offload(model, far) or (lambda: None)
    for sent in 1, 0, 0:
        with counting(far) as grown:
            assert_same(model(x.to(far)), expected)
            after_each()
        assert model[1].weight.device != far
        assert grown["bytes_sent"] / size == pytest.approx(sent, abs=0.01)
        assert grown["bytes_received"] / size < 0.01
