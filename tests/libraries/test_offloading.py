"""Models that do not fit on the device, or on this machine."""

import tracemalloc

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from remotedev import RemoteDevice
from remotedev.transfer import pending_chunks

from ..support import assert_same, counting
from ..transfer.test_weights import connected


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


def test_an_automatic_device_map_holds_only_some_chunks_here(far, tmp_path, monkeypatch):
    monkeypatch.setattr(pending_chunks, "_GROUP_BYTES", 1)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=256, n_head=1, vocab_size=40_000))
    model.save_pretrained(tmp_path)
    options = {"device_map": "auto", "max_memory": {far.index: "1GB"}}
    GPT2LMHeadModel.from_pretrained(tmp_path, **options)  # The next load waits for the cache.
    tracemalloc.start()
    try:
        loaded = GPT2LMHeadModel.from_pretrained(tmp_path, **options)
        assert tracemalloc.get_traced_memory()[1] < 0.7 * model.get_memory_footprint()
    finally:
        tracemalloc.stop()
    assert {parameter.device for parameter in loaded.parameters()} == {far}
    assert_same(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
